// All that depends on the numbers that the products multiply. They are the stored ones, unless FIXED_POINT is
// defined: then float32 is rounded to int16 first, of which AVX2 multiplies twice as many at a time.

#include "numbers.h"

typedef float group;  // the bits of GROUP neighbouring terms of a sum, which one instruction multiplies and adds

#ifdef FIXED_POINT

typedef int16_t factor;
#define GROUP 2

INLINE float total(vector values) {
    __m128 half = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

// Whole blocks of 32 columns take a path without masks.
#define EACH_BLOCK(columns, body)                                                \
    do {                                                                         \
        int64_t c = 0;                                                           \
        for (const uint32_t lanes = ~0u; c + 32 <= columns; c += 32) { body }    \
        for (const uint32_t lanes = first(columns - c); c < columns; c += 32) { body } \
    } while (0)

// Give the largest squared length of a row or a column, or NaN if an entry is not finite.
static float longest(const number *matrix, int64_t rows, int64_t columns, int64_t stride) {
    vector down[up(columns, 32) / LANES];
    memset(down, 0, sizeof down);
    float most = 0, all = 0;
    for (const number *row = matrix; row < matrix + rows * stride; row += stride) {
        vector along[4] = {ZERO, ZERO, ZERO, ZERO};
        EACH_BLOCK(columns, _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++) {
            const vector values = load(row + c + LANES * v, lanes >> LANES * v);
            along[v] += values * values;
            down[(uint64_t)c / LANES + v] += values * values;
        });
        const float length = total(along[0] + along[1] + (along[2] + along[3]));
        most = length > most ? length : most, all += length;
    }
    for (int64_t c = 0; c < columns; c++) most = ((float *)down)[c] > most ? ((float *)down)[c] : most;
    return most + 0 * all;
}

// Round a matrix into `room`, with no row or column longer than 32,000. So no sum of products can overflow int32.
static const factor *factors(const number *matrix, int64_t rows, int64_t columns, int64_t *stride, factor *room,
                             float *unit) {
    const float step = _mm_sqrt_ss(_mm_set_ss(longest(matrix, rows, columns, *stride)))[0] / 32000 + 1e-30f;
    const vector scale = _mm256_set1_ps(1 / step);
    const int64_t from = *stride, to = *stride = up(columns, 32) + 32;
    for (int64_t r = 0; r < rows; r++)
        EACH_BLOCK(columns, _Pragma("GCC unroll 2") for (int at = 0; at < 32; at += PANEL) {
            const vector low = load(matrix + r * from + c + at, lanes >> at) * scale;
            const vector high = load(matrix + r * from + c + at + LANES, lanes >> (at + LANES)) * scale;
            const __m256i both = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
            _mm256_storeu_si256((__m256i *)(room + r * to + c + at), _mm256_permute4x64_epi64(both, 0xd8));
        });
    *unit *= step;
    return room;
}

// `factors` has filled the lanes past the last column with zeros.
INLINE vector interleaved(const factor *at, int64_t stride, int64_t rows_left, mask lanes) {
    const __m128i even = _mm_loadu_si128((const __m128i *)at);
    const __m128i odd = rows_left > 1 ? _mm_loadu_si128((const __m128i *)(at + stride)) : _mm_setzero_si128();
    return (vector)_mm256_set_m128i(_mm_unpackhi_epi16(even, odd), _mm_unpacklo_epi16(even, odd));
}

// In assembly, or the compiler computes all products first, and runs out of registers.
INLINE vector add_products(vector sum, vector a, vector b) {
    vector products;
    __asm__("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
}

INLINE vector sum_from(vector start) { return ZERO; }
INLINE vector value_of(vector sum, float unit, vector start) { return _mm256_cvtepi32_ps((__m256i)sum) * unit + start; }

#else

typedef number factor;

INLINE const factor *factors(const number *matrix, int64_t rows, int64_t columns, int64_t *stride, factor *room,
                             float *unit) {
    return matrix;
}

INLINE vector sum_from(vector start) { return start; }
INLINE vector value_of(vector sum, float unit, vector start) { return sum; }

#ifdef BFLOAT16

#define GROUP 2

INLINE __m512 interleaved(const factor *at, int64_t stride, int64_t rows_left, __mmask16 lanes) {
    const __m512i even = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, at));
    return _mm512_castsi512_ps(even | _mm512_castps_si512(load(at + stride, rows_left > 1 ? lanes : 0)));
}

INLINE __m512 add_products(__m512 sum, __m512 a, __m512 b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

#else

#define GROUP 1

INLINE vector interleaved(const factor *at, int64_t stride, int64_t rows_left, mask lanes) { return load(at, lanes); }
INLINE vector add_products(vector sum, vector a, vector b) { return INTRINSIC(fmadd_ps)(a, b, sum); }

#endif
#endif
