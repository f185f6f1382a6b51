// All that depends on the instructions: AVX-512 where it is enabled, else AVX2. Bit i of a mask stands for lane i.

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

INLINE int64_t up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }
INLINE uint32_t first(int64_t n) { return n <= 0 ? 0 : n >= 32 ? ~0u : (1u << n) - 1; }

#ifdef __AVX512F__

#define LANES 16
#define HEIGHT 8  // rows of sums that stay in registers, two vectors each
#define INTRINSIC(name) _mm512_##name
typedef __m512 vector;
typedef __mmask16 mask, choice;

INLINE vector load_floats(const float *at, mask lanes) { return _mm512_maskz_loadu_ps(lanes, at); }
INLINE void store_floats(float *at, mask lanes, vector values) { _mm512_mask_storeu_ps(at, lanes, values); }

INLINE void copy_floats(float *to, const float *from, int count) {
    const mask lanes = ~0u >> (32 - count);
    store_floats(to, lanes, load_floats(from, lanes));
}

INLINE choice below(vector a, vector b) { return _mm512_cmplt_ps_mask(a, b); }
INLINE choice negative(vector a, mask lanes) { return _mm512_mask_cmplt_ps_mask(lanes, a, _mm512_setzero_ps()); }
INLINE vector blend(choice takes_b, vector a, vector b) { return _mm512_mask_blend_ps(takes_b, a, b); }
INLINE vector negate(choice which, vector a) { return _mm512_mask_sub_ps(a, which, _mm512_setzero_ps(), a); }

#else

#define LANES 8
#define HEIGHT 6
#define INTRINSIC(name) _mm256_##name
typedef __m256 vector, choice;
typedef uint8_t mask;

INLINE __m256i spread(mask lanes) {
    const __m256i bits = _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128);
    return _mm256_cmpeq_epi32(_mm256_set1_epi32(lanes) & bits, bits);
}

INLINE vector load_floats(const float *at, mask lanes) {
    return lanes == 0xff ? _mm256_loadu_ps(at) : _mm256_maskload_ps(at, spread(lanes));
}

// In pieces, because a masked store takes tens of cycles on AMD.
INLINE void copy_floats(float *to, const float *from, int count) {
    if (count == 8) return _mm256_storeu_ps(to, _mm256_loadu_ps(from));
    if (count & 4) memcpy(to, from, 16), to += 4, from += 4;
    if (count & 2) memcpy(to, from, 8), to += 2, from += 2;
    if (count & 1) *to = *from;
}

// `lanes` must be the first ones.
INLINE void store_floats(float *at, mask lanes, vector values) {
    if (lanes == 0xff) return _mm256_storeu_ps(at, values);
    float held[8];
    _mm256_storeu_ps(held, values);
    copy_floats(at, held, __builtin_popcount(lanes));
}

INLINE choice below(vector a, vector b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }
INLINE choice negative(vector a, mask lanes) { return _mm256_and_ps(below(a, _mm256_setzero_ps()), (vector)spread(lanes)); }
INLINE vector blend(choice takes_b, vector a, vector b) { return _mm256_blendv_ps(a, b, takes_b); }
INLINE vector negate(choice which, vector a) { return blend(which, a, -a); }

#endif

#define PANEL (2 * LANES)
#define ALL ((mask)~0u)
#define ZERO INTRINSIC(setzero_ps)()
