// One training step of `matrix @ gather(activate(x + offset))`, in vectors. See product.py.
// Each thread takes a slice of the batch that fits its cache, so that only x and the result cross memory.

#include <omp.h>

#include "factors.h"

typedef struct {
    int64_t images, positions, channels;  // of x
    int64_t rows, terms, outputs;         // of one image's product
    int64_t folded, sorts;                // the channels that abs folds, or whether MaxMin sorts pairs
    int64_t stride;                       // between gathered rows
    int64_t slice, threads, room;         // images at a time, and the numbers of scratch for each thread
    int64_t moves;
    const int32_t (*move)[3];             // source, target and length, which is at most one vector
    number *scratch;                        // zeros: padding is never written
} Unit;

INLINE int64_t groups_of(int64_t terms) { return (terms + GROUP - 1) / GROUP; }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE void add_to(float *at, mask lanes, vector values) {
    store_floats(at, lanes, load_floats(at, lanes) + values);
}

// Without `grad`, activate one image. With it, take that gradient back through, and add it up in `sums`.
INLINE void activate(const Unit *u, const number *x, const float *offset, const number *grad, number *out, float *sums) {
    const int64_t channels = u->channels, span = u->sorts ? channels / 2 : channels, end = u->positions * channels;
    for (int64_t c = 0; c < span; c += LANES) {
        const mask lanes = first(span - c), folds = first(u->folded - c);
        const vector shift = load_floats(offset + c, lanes);
        vector sum = ZERO, other_sum = ZERO;
        if (u->sorts) {
            const vector other_shift = load_floats(offset + c + span, lanes);
            for (int64_t i = c; i < end; i += channels) {
                vector a = load(x + i, lanes) + shift, b = load(x + i + span, lanes) + other_shift;
                const choice swaps = below(a, b);
                if (grad) a = load(grad + i, lanes), b = load(grad + i + span, lanes);
                const vector high = blend(swaps, a, b), low = blend(swaps, b, a);
                store(out + i, lanes, high), store(out + i + span, lanes, low);
                sum += high, other_sum += low;
            }
            if (grad) add_to(sums + c + span, lanes, other_sum);
        } else {
            for (int64_t i = c; i < end; i += channels) {
                vector a = load(x + i, lanes) + shift;
                const choice flips = negative(a, folds);
                if (grad) a = load(grad + i, lanes);
                a = negate(flips, a);
                store(out + i, lanes, a);
                sum += a;
            }
        }
        if (grad) add_to(sums + c, lanes, sum);
    }
}

// Shifting and cutting into patches both move each entry at most once, so moving back is their transpose.
INLINE void move(const Unit *u, const number *from, number *to, int back) {
    const int32_t(*moves)[3] = u->move;
    for (int64_t i = 0, count = u->moves; i < count; i++)
        copy(to + moves[i][!back], from + moves[i][back], moves[i][2]);
}

static void gather(const Unit *u, const number *x, const float *offset, int64_t images, number *image, number *rows) {
    const int64_t size = u->positions * u->channels;
    for (int64_t n = 0; n < images; n++) {
        if (offset) {
            memcpy(image, x + n * size, sizeof(number) * size);  // in order, which the prefetcher follows
            activate(u, image, offset, 0, image, 0);
        }
        move(u, offset ? image : x + n * size, rows + n * u->rows * u->stride, 0);
    }
}

// Factors in rows, each of which stands for so many `unit`s.
typedef struct {
    const factor *at;
    int64_t rows, columns, stride;
    float unit;
} Matrix;

INLINE Matrix matrix_of(const number *numbers, int64_t rows, int64_t columns, int64_t stride, number *room) {
    Matrix m = {0, rows, columns, stride, 1};
    m.at = factors(numbers, rows, columns, &m.stride, (factor *)room, &m.unit);
    return m;
}

// The groups of row `k` and column `c` of a matrix lie at `at + c / PANEL * panel + k * step + c % PANEL`.
typedef struct {
    const group *at;
    int64_t panel, step;
} Panels;

// Lay a matrix out for `block`, with the rows of each group interleaved: panel by panel, or else row by row.
static Panels pack(Matrix m, group *out, int by_panel) {
    const Panels p = by_panel ? (Panels){out, PANEL * groups_of(m.rows), PANEL} : (Panels){out, PANEL, m.stride};
    for (int64_t r = 0; r < m.rows; r += GROUP)
        for (int64_t c = 0; c < m.columns; c += LANES)
            INTRINSIC(storeu_ps)(out + c / PANEL * p.panel + r / GROUP * p.step + c % PANEL,
                                 interleaved(m.at + r * m.stride + c, m.stride, m.rows - r, first(m.columns - c)));
    return p;
}

// Add the products of HEIGHT rows of `a` with one panel, or its first half.
INLINE void block(const group *a, int64_t down, int64_t along, const group *panel, int64_t step, int64_t groups,
                  int vectors, vector sums[HEIGHT][2]) {
    for (int64_t k = 0; k < groups; k++) {
#pragma GCC unroll 8
        for (int r = 0; r < HEIGHT; r++) {
            const vector term = INTRINSIC(set1_ps)(a[r * down + k * along]);
#pragma GCC unroll 2
            for (int v = 0; v < vectors; v++)
                sums[r][v] = add_products(sums[r][v], term, INTRINSIC(loadu_ps)(panel + step * k + LANES * v));
        }
    }
}

#define EACH_SUM \
    _Pragma("GCC unroll 8") for (int r = 0; r < HEIGHT; r++) _Pragma("GCC unroll 2") for (int v = 0; v < 2; v++)

// out = a @ b + start, where `packed` holds b
static void multiply(Matrix a, Matrix b, const group *packed, const float *start, number *out, int64_t out_stride) {
    const int64_t groups = groups_of(a.columns), rows = a.rows, columns = b.columns, stride = a.stride;
    const float unit = a.unit * b.unit;
    for (int64_t c = 0; c < columns; c += PANEL) {
        const uint32_t lanes = first(columns - c);
        vector starts[2];
        for (int v = 0; v < 2; v++) starts[v] = start ? load_floats(start + c + LANES * v, lanes >> LANES * v) : ZERO;
        for (int64_t top = 0; top < rows; top += HEIGHT) {
            vector sums[HEIGHT][2];
            EACH_SUM sums[r][v] = sum_from(starts[v]);
            const group *left = (const group *)(a.at + top * stride);
            if (lanes >> LANES) block(left, stride / GROUP, 1, packed + c * groups, PANEL, groups, 2, sums);
            else block(left, stride / GROUP, 1, packed + c * groups, PANEL, groups, 1, sums);
            EACH_SUM sums[r][v] = value_of(sums[r][v], unit, starts[v]);
#pragma GCC unroll 8
            for (int r = 0; r < HEIGHT; r++)
                store_two(out + (top + r) * out_stride + c, top + r < rows ? lanes : 0, sums[r][0], sums[r][1]);
        }
    }
}

// Where a group is one number, the rows serve as they are.
INLINE Panels panels_of(Matrix m, number *room, int by_panel) {
    return GROUP == 1 ? (Panels){(const group *)m.at, PANEL, m.stride} : pack(m, (group *)room, by_panel);
}

// out += tall.T @ wide. `out` is padded to multiples of 32, which a last block of rows may overhang.
static void accumulate(Matrix tall, number *left_room, Matrix wide, number *right_room, float *out) {
    // A block's rows must lie side by side, also where they belong to two panels.
    const Panels left = panels_of(tall, left_room, PANEL % HEIGHT == 0), right = panels_of(wide, right_room, 1);
    const int64_t rows = tall.columns, columns = wide.columns, groups = groups_of(tall.rows), stride = up(columns, 32);
    const float unit = tall.unit * wide.unit;
    for (int64_t c = 0; c < columns; c += PANEL)
        for (int64_t top = 0; top < rows; top += HEIGHT) {
            vector sums[HEIGHT][2];
            EACH_SUM sums[r][v] = ZERO;
            EACH_SUM __builtin_prefetch(out + (top + r) * stride + c + LANES * v, 1);
            const group *a = left.at + top / PANEL * left.panel + top % PANEL, *b = right.at + c / PANEL * right.panel;
            if (columns - c > LANES) block(a, 1, left.step, b, right.step, groups, 2, sums);
            else block(a, 1, left.step, b, right.step, groups, 1, sums);
            EACH_SUM if (32 % HEIGHT == 0 || top + r < rows)
                add_to(out + (top + r) * stride + c + LANES * v, ALL, value_of(sums[r][v], unit, ZERO));
        }
}

// Hand out a thread's scratch in whole cache lines.
INLINE number *take(number **scratch, int64_t count) {
    number *taken = *scratch;
    *scratch += up(count, 32);
    return taken;
}

// An upper limit on what either pass takes.
int64_t room(const Unit *u) {
    const int64_t rows = up(u->slice * u->rows, HEIGHT);
    return 2 * up(u->positions * u->channels, 32) + rows * (4 * u->stride + 3 * (up(u->outputs, 32) + 32));
}

// `transposed` is [terms, outputs]. `rounded` and `packed` are room for it.
// `sums` is [threads, stride], and gains the sum of the gathered rows.
void forward(const Unit *u, const number *x, const float *offset, const number *transposed, number *rounded,
             group *packed, number *out, float *sums) {
    const Matrix weights = matrix_of(transposed, u->terms, u->outputs, u->outputs, rounded);
    pack(weights, packed, 1);
#pragma omp parallel for num_threads(u->threads) schedule(static)
    for (int64_t n = 0; n < u->images; n += u->slice) {
        const int64_t thread = omp_get_thread_num(), images = least(u->slice, u->images - n), rows = images * u->rows;
        number *scratch = u->scratch + thread * u->room, *image = take(&scratch, u->positions * u->channels);
        number *gathered = take(&scratch, up(u->slice * u->rows, HEIGHT) * u->stride);
        gather(u, x + n * u->positions * u->channels, offset, images, image, gathered);
        for (int64_t c = 0; c < u->terms; c += LANES) {
            vector sum = ZERO;
            for (int64_t r = 0; r < rows; r++) sum += load(gathered + r * u->stride + c, ALL);
            add_to(sums + thread * u->stride + c, ALL, sum);
        }
        multiply(matrix_of(gathered, rows, u->terms, u->stride, scratch), weights, packed, 0,
                 out + n * u->rows * u->outputs, u->outputs);
    }
}

// `row_grad` adds to the gradient of each gathered row. The last two arguments have one part for each thread.
void backward(const Unit *u, const number *x, const float *offset, const number *matrix, number *rounded, group *packed,
              const number *grad, const float *row_grad, number *x_grad, float *offset_grad, float *matrix_grad) {
    const int64_t size = u->positions * u->channels, most = up(u->slice * u->rows, HEIGHT);
    const int64_t padded = up(u->outputs, 32), grad_stride = padded + 32;
    const Matrix weights = matrix_of(matrix, u->outputs, u->terms, u->terms, rounded);
    pack(weights, packed, 1);
#pragma omp parallel for num_threads(u->threads) schedule(static)
    for (int64_t n = 0; n < u->images; n += u->slice) {
        const int64_t thread = omp_get_thread_num(), images = least(u->slice, u->images - n), rows = images * u->rows;
        number *scratch = u->scratch + thread * u->room;
        number *image = take(&scratch, size), *image_grad = take(&scratch, size);
        number *gathered = take(&scratch, most * u->stride), *gathered_grad = take(&scratch, most * u->stride);
        number *grads = take(&scratch, most * grad_stride);
        number *left = take(&scratch, most * grad_stride), *right = take(&scratch, most * u->stride);

        gather(u, x + n * size, offset, images, image, gathered);
        for (int64_t r = 0; r < rows; r++)
            memcpy(grads + r * grad_stride, grad + (n * u->rows + r) * u->outputs, sizeof(number) * u->outputs);
        const Matrix pulled = matrix_of(grads, rows, u->outputs, grad_stride, take(&scratch, most * grad_stride));
        accumulate(pulled, left, matrix_of(gathered, rows, u->terms, u->stride, scratch), right,
                   matrix_grad + thread * padded * up(u->terms, 32));
        if (!x_grad) continue;
        multiply(pulled, weights, packed, row_grad, gathered_grad, u->stride);
        for (int64_t i = 0; i < images; i++) {
            move(u, gathered_grad + i * u->rows * u->stride, image_grad, 1);
            if (offset) activate(u, x + (n + i) * size, offset, image_grad, image, offset_grad + thread * u->channels);
            memcpy(x_grad + (n + i) * size, offset ? image : image_grad, sizeof(number) * size);
        }
    }
}
