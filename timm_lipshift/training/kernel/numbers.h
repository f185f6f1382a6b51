// All that depends on how the kernel's numbers are stored: as bfloat16 if BFLOAT16 is defined, else as float32.

#include "vectors.h"

#ifdef BFLOAT16

typedef uint16_t number;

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

#else

typedef float number;

INLINE vector load(const number *at, mask lanes) { return load_floats(at, lanes); }
INLINE void store(number *at, mask lanes, vector values) { store_floats(at, lanes, values); }

INLINE void store_two(number *at, uint32_t lanes, vector low, vector high) {
    store(at, lanes, low), store(at + LANES, lanes >> LANES, high);
}

INLINE void copy(number *to, const number *from, int count) { copy_floats(to, from, count); }

#endif
