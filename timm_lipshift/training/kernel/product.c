// One training step of `matrix @ gather(activate(x + offset))`, in bfloat16 with AVX-512. See product.py.
// Each thread takes a slice of the batch that fits its cache, so that only x and the result cross memory.

#include <immintrin.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

typedef uint16_t half;  // bfloat16
typedef uint32_t pair;  // two neighbouring terms of a sum, which one instruction multiplies and adds

typedef struct {
    int64_t images, positions, channels;  // of x
    int64_t rows, terms, outputs;         // of one image's product
    int64_t folded, sorts;                // the channels that abs folds, or whether MaxMin sorts pairs
    int64_t stride;                       // between gathered rows
    int64_t slice, threads, room;         // images at a time, and the halves of scratch for each thread
    int64_t moves;
    const int32_t (*move)[3];             // source, target and length, which is at most 32
    half *scratch;                        // zeros: padding is never written
} Unit;

#define INLINE static inline __attribute__((always_inline))

INLINE int64_t up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE uint32_t first(int64_t n) { return n <= 0 ? 0 : n >= 32 ? ~0u : (1u << n) - 1; }

INLINE __m512 load(const half *at, __mmask16 lanes) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, at)), 16));
}

INLINE void store(half *at, __mmask16 lanes, __m512 values) {
    _mm256_mask_storeu_epi16(at, lanes, (__m256i)_mm512_cvtneps_pbh(values));
}

INLINE void add_to(float *at, __mmask16 lanes, __m512 values) {
    _mm512_mask_storeu_ps(at, lanes, _mm512_maskz_loadu_ps(lanes, at) + values);
}

// Without `grad`, activate one image. With it, take that gradient back through, and add it up in `sums`.
INLINE void activate(const Unit *u, const half *x, const float *offset, const half *grad, half *out, float *sums) {
    const int64_t channels = u->channels, span = u->sorts ? channels / 2 : channels, end = u->positions * channels;
    const __m512 zero = _mm512_setzero_ps();
    for (int64_t c = 0; c < span; c += 16) {
        const __mmask16 lanes = first(span - c), folds = first(u->folded - c);
        const __m512 shift = _mm512_maskz_loadu_ps(lanes, offset + c);
        __m512 sum = zero, other_sum = zero;
        if (u->sorts) {
            const __m512 other_shift = _mm512_maskz_loadu_ps(lanes, offset + c + span);
            for (int64_t i = c; i < end; i += channels) {
                __m512 a = load(x + i, lanes) + shift, b = load(x + i + span, lanes) + other_shift;
                const __mmask16 swaps = _mm512_cmplt_ps_mask(a, b);
                if (grad) a = load(grad + i, lanes), b = load(grad + i + span, lanes);
                const __m512 high = _mm512_mask_blend_ps(swaps, a, b), low = _mm512_mask_blend_ps(swaps, b, a);
                store(out + i, lanes, high), store(out + i + span, lanes, low);
                sum += high, other_sum += low;
            }
            if (grad) add_to(sums + c + span, lanes, other_sum);
        } else {
            for (int64_t i = c; i < end; i += channels) {
                __m512 a = load(x + i, lanes) + shift;
                const __mmask16 flips = _mm512_mask_cmplt_ps_mask(folds, a, zero);
                if (grad) a = load(grad + i, lanes);
                a = _mm512_mask_sub_ps(a, flips, zero, a);
                store(out + i, lanes, a);
                sum += a;
            }
        }
        if (grad) add_to(sums + c, lanes, sum);
    }
}

// Shifting and cutting into patches both move each entry at most once, so moving back is their transpose.
INLINE void move(const Unit *u, const half *from, half *to, int back) {
    const int32_t(*moves)[3] = u->move;
    for (int64_t i = 0, count = u->moves; i < count; i++) {
        const __mmask32 lanes = ~0u >> (32 - moves[i][2]);
        _mm512_mask_storeu_epi16(to + moves[i][!back], lanes, _mm512_maskz_loadu_epi16(lanes, from + moves[i][back]));
    }
}

static void gather(const Unit *u, const half *x, const float *offset, int64_t images, half *image, half *rows) {
    const int64_t size = u->positions * u->channels;
    for (int64_t n = 0; n < images; n++) {
        if (offset) {
            memcpy(image, x + n * size, 2 * size);  // in order, which the prefetcher follows
            activate(u, image, offset, 0, image, 0);
        }
        move(u, offset ? image : x + n * size, rows + n * u->rows * u->stride, 0);
    }
}

// Lay a matrix out for `block`: panels of 32 columns, in which each two rows are interleaved.
static void pack(const half *matrix, int64_t rows, int64_t columns, int64_t stride, pair *out) {
    const int64_t pairs = (rows + 1) / 2;
    for (int64_t r = 0; r < rows; r += 2)
        for (int64_t c = 0; c < columns; c += 16) {
            const __mmask16 lanes = first(columns - c);
            const half *at = matrix + r * stride + c;
            const __m512i even = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, at));
            const __m512i odd = _mm512_castps_si512(load(at + stride, r + 1 < rows ? lanes : 0));
            _mm512_storeu_si512(out + (c / 32 * pairs + r / 2) * 32 + c % 32, even | odd);
        }
}

// Add the products of 8 rows of `a` with one panel, or its first 16 columns.
INLINE void block(const pair *a, int64_t down, int64_t along, const pair *panel, int64_t pairs, int vectors,
                  __m512 sums[8][2]) {
    for (int64_t k = 0; k < pairs; k++) {
#pragma GCC unroll 8
        for (int r = 0; r < 8; r++) {
            const __m512bh term = (__m512bh)_mm512_set1_epi32(a[r * down + k * along]);
#pragma GCC unroll 2
            for (int v = 0; v < vectors; v++)
                sums[r][v] = _mm512_dpbf16_ps(sums[r][v], term, (__m512bh)_mm512_loadu_si512(panel + 32 * k + 16 * v));
        }
    }
}

#define EACH_SUM _Pragma("GCC unroll 8") for (int r = 0; r < 8; r++) _Pragma("GCC unroll 2") for (int v = 0; v < 2; v++)

// out = a @ packed + start
static void multiply(const half *a, int64_t rows, int64_t terms, int64_t stride, const pair *packed,
                     int64_t columns, const float *start, half *out, int64_t out_stride) {
    const int64_t pairs = (terms + 1) / 2;
    for (int64_t c = 0; c < columns; c += 32) {
        const uint32_t lanes = first(columns - c);
        for (int64_t top = 0; top < rows; top += 8) {
            __m512 sums[8][2];
            EACH_SUM sums[r][v] = start ? _mm512_maskz_loadu_ps(lanes >> 16 * v, start + c + 16 * v) : _mm512_setzero_ps();
            const pair *left = (const pair *)(a + top * stride);
            if (lanes >> 16) block(left, stride / 2, 1, packed + c * pairs, pairs, 2, sums);
            else block(left, stride / 2, 1, packed + c * pairs, pairs, 1, sums);
#pragma GCC unroll 8
            for (int r = 0; r < 8; r++)
                _mm512_mask_storeu_epi16(out + (top + r) * out_stride + c, top + r < rows ? lanes : 0,
                                         (__m512i)_mm512_cvtne2ps_pbh(sums[r][1], sums[r][0]));
        }
    }
}

// out += left.T @ right, both packed. `out` is padded to whole panels.
static void accumulate(const pair *left, int64_t rows, const pair *right, int64_t columns, int64_t pairs, float *out) {
    const int64_t stride = up(columns, 32);
    for (int64_t c = 0; c < columns; c += 32)
        for (int64_t top = 0; top < rows; top += 8) {
            __m512 sums[8][2];
            EACH_SUM sums[r][v] = _mm512_setzero_ps();
            const pair *a = left + top / 32 * 32 * pairs + top % 32;
            if (columns - c > 16) block(a, 1, 32, right + c * pairs, pairs, 2, sums);
            else block(a, 1, 32, right + c * pairs, pairs, 1, sums);
            EACH_SUM add_to(out + (top + r) * stride + c + 16 * v, 0xffff, sums[r][v]);
        }
}

// Hand out a thread's scratch in whole cache lines.
INLINE half *take(half **scratch, int64_t count) {
    half *taken = *scratch;
    *scratch += up(count, 32);
    return taken;
}

// An upper limit on what either pass takes.
int64_t room(const Unit *u) {
    const int64_t rows = up(u->slice * u->rows, 8);
    return 2 * up(u->positions * u->channels, 32) + rows * (3 * u->stride + 2 * up(u->outputs, 32) + 32);
}

// `transposed` is [terms, outputs]. `sums` is [threads, stride], and gains the sum of the gathered rows.
void forward(const Unit *u, const half *x, const float *offset, const half *transposed, pair *packed, half *out,
             float *sums) {
    pack(transposed, u->terms, u->outputs, u->outputs, packed);
#pragma omp parallel for num_threads(u->threads) schedule(static)
    for (int64_t n = 0; n < u->images; n += u->slice) {
        const int64_t thread = omp_get_thread_num(), images = least(u->slice, u->images - n), rows = images * u->rows;
        half *scratch = u->scratch + thread * u->room, *image = take(&scratch, u->positions * u->channels);
        gather(u, x + n * u->positions * u->channels, offset, images, image, scratch);
        for (int64_t c = 0; c < u->terms; c += 16) {
            __m512 sum = _mm512_setzero_ps();
            for (int64_t r = 0; r < rows; r++) sum += load(scratch + r * u->stride + c, 0xffff);
            add_to(sums + thread * u->stride + c, 0xffff, sum);
        }
        multiply(scratch, rows, u->terms, u->stride, packed, u->outputs, 0, out + n * u->rows * u->outputs, u->outputs);
    }
}

// `row_grad` adds to the gradient of each gathered row. The last two arguments have one part for each thread.
void backward(const Unit *u, const half *x, const float *offset, const half *matrix, pair *packed, const half *grad,
              const float *row_grad, half *x_grad, float *offset_grad, float *matrix_grad) {
    const int64_t size = u->positions * u->channels, most = up(u->slice * u->rows, 8);
    const int64_t padded = up(u->outputs, 32), grad_stride = padded + 32;
    pack(matrix, u->outputs, u->terms, u->terms, packed);
#pragma omp parallel for num_threads(u->threads) schedule(static)
    for (int64_t n = 0; n < u->images; n += u->slice) {
        const int64_t thread = omp_get_thread_num(), images = least(u->slice, u->images - n), rows = images * u->rows;
        half *scratch = u->scratch + thread * u->room;
        half *image = take(&scratch, size), *image_grad = take(&scratch, size);
        half *gathered = take(&scratch, most * u->stride), *gathered_grad = take(&scratch, most * u->stride);
        half *grads = take(&scratch, most * grad_stride);
        pair *left = (pair *)take(&scratch, most * padded), *right = (pair *)take(&scratch, most * u->stride);

        gather(u, x + n * size, offset, images, image, gathered);
        for (int64_t r = 0; r < rows; r++)
            memcpy(grads + r * grad_stride, grad + (n * u->rows + r) * u->outputs, 2 * u->outputs);
        pack(grads, rows, u->outputs, grad_stride, left);
        pack(gathered, rows, u->terms, u->stride, right);
        accumulate(left, u->outputs, right, u->terms, (rows + 1) / 2, matrix_grad + thread * padded * up(u->terms, 32));
        if (!x_grad) continue;
        multiply(grads, rows, u->outputs, grad_stride, packed, u->terms, row_grad, gathered_grad, u->stride);
        for (int64_t i = 0; i < images; i++) {
            move(u, gathered_grad + i * u->rows * u->stride, image_grad, 1);
            if (offset) activate(u, x + (n + i) * size, offset, image_grad, image, offset_grad + thread * u->channels);
            memcpy(x_grad + (n + i) * size, offset ? image : image_grad, 2 * size);
        }
    }
}
