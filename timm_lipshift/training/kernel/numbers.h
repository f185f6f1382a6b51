// All that depends on how the kernel's numbers are stored: as bfloat16 if BFLOAT16 is defined, else as float32.

#include "vectors.h"

typedef float group;  // the bits of GROUP neighbouring terms of a sum, which one instruction multiplies and adds

#ifdef BFLOAT16

typedef uint16_t number;
#define GROUP 2

INLINE __m512 load(const number *at, __mmask16 lanes) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, at)), 16));
}

INLINE void store(number *at, __mmask16 lanes, __m512 values) {
    _mm256_mask_storeu_epi16(at, lanes, (__m256i)_mm512_cvtneps_pbh(values));
}

INLINE void store_two(number *at, uint32_t lanes, __m512 low, __m512 high) {
    _mm512_mask_storeu_epi16(at, lanes, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}

INLINE void copy(number *to, const number *from, int count) {
    const __mmask32 lanes = ~0u >> (32 - count);
    _mm512_mask_storeu_epi16(to, lanes, _mm512_maskz_loadu_epi16(lanes, from));
}

INLINE __m512 interleaved(const number *at, int64_t stride, int64_t rows_left, __mmask16 lanes) {
    const __m512i even = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, at));
    return _mm512_castsi512_ps(even | _mm512_castps_si512(load(at + stride, rows_left > 1 ? lanes : 0)));
}

INLINE __m512 add_products(__m512 sum, __m512 a, __m512 b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

#else

typedef float number;
#define GROUP 1

INLINE vector load(const number *at, mask lanes) { return load_floats(at, lanes); }
INLINE void store(number *at, mask lanes, vector values) { store_floats(at, lanes, values); }

INLINE void store_two(number *at, uint32_t lanes, vector low, vector high) {
    store(at, lanes, low), store(at + LANES, lanes >> LANES, high);
}

INLINE void copy(number *to, const number *from, int count) { copy_floats(to, from, count); }
INLINE vector interleaved(const number *at, int64_t stride, int64_t rows_left, mask lanes) { return load(at, lanes); }
INLINE vector add_products(vector sum, vector a, vector b) { return INTRINSIC(fmadd_ps)(a, b, sum); }

#endif
