// SIMD helpers, as wide as the compiler's flags allow. The other files use intrinsics through these.
#pragma once
#include <immintrin.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__  // Given a count, clang unrolls before it knows the bounds, and leaves the sums in memory.
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEILING(a, b) (((a) + (b) - 1) / (b))

#ifdef __AVX512BW__
#define LANES 16
#define OP(name) _mm512_##name
typedef __m512 Floats;
typedef __m512i Integers;
#else
#define LANES 8
#define OP(name) _mm256_##name
typedef __m256 Floats;
typedef __m256i Integers;
#endif
typedef int32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Half;

INLINE Floats splat(float x) { return OP(set1_ps)(x); }
INLINE Floats load(const float *at) { return OP(loadu_ps)(at); }
INLINE void store(float *at, Floats x) { OP(storeu_ps)(at, x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return OP(fmadd_ps)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return OP(max_ps)(a, b); }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
INLINE Integers rounded(Floats x) { return OP(cvtps_epi32)(x); }
INLINE Floats to_floats(Integers x) { return OP(cvtepi32_ps)(x); }
INLINE Half to_half(float x) { return _cvtss_sh(x, 0); }

INLINE Words lane_numbers(void) {
    Words numbers;
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

#if LANES == 16
INLINE Integers load_bytes(const uint8_t *at) { return _mm512_loadu_si512(at); }
INLINE Floats load_halves(const Half *at) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)at));
}
INLINE void store_bytes(int8_t *at, Integers x) {
    _mm_storeu_si128((__m128i *)at, _mm512_cvtsepi32_epi8(x));
}
INLINE Floats permuted(Floats x, Words from) { return _mm512_permutexvar_ps((Integers)from, x); }
#else
INLINE Integers load_bytes(const uint8_t *at) { return _mm256_loadu_si256((const Integers *)at); }
INLINE Floats load_halves(const Half *at) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at));
}
INLINE void store_bytes(int8_t *at, Integers x) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    _mm_storel_epi64((__m128i *)at, _mm_packs_epi16(shorts, shorts));
}
INLINE Floats permuted(Floats x, Words from) { return _mm256_permutevar8x32_ps(x, (Integers)from); }
#endif

// Swaps each SIMD lane with the one whose number differs in `bit`.
INLINE Floats partners(Floats x, int bit) { return permuted(x, lane_numbers() ^ bit); }

INLINE float total_of(Floats x) {
    UNROLLED for (int bit = LANES / 2; bit; bit /= 2) x += partners(x, bit);
    return x[0];
}

INLINE float largest_of(Floats x) {
    UNROLLED for (int bit = LANES / 2; bit; bit /= 2) x = larger(x, partners(x, bit));
    return x[0];
}

// Adds to each lane the inner product of four unsigned and four signed bytes. Without VNNI, pairs of products
// are summed in 16 bits, and `quantise` ensures that they fit.
INLINE Integers add_products(Integers sums, Integers weights, Integers levels) {
#if defined(__AVX512VNNI__)  // With the intrinsic, gcc 12 copies every sum and spills many of them.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(levels));
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(levels));
#else
    Integers pairs = OP(maddubs_epi16)(weights, levels);
    sums = OP(add_epi32)(sums, OP(madd_epi16)(pairs, OP(set1_epi16)(1)));
    __asm__("" : "+v"(sums));  // Otherwise the compiler regroups the sums and runs out of registers.
#endif
    return sums;
}

// Returns exp(x) to within 3 parts in a million. It is exactly 0 below -87, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
    Floats twos = OP(min_ps)(splat(127), larger(splat(-127), x * 1.44269504f));
    Integers whole = rounded(twos);
    Floats rest = (twos - to_floats(whole)) * 0.69314718f, series = splat(1.f / 120);
    const float factors[] = {1.f / 24, 1.f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 5; i++) series = multiply_add(series, rest, splat(factors[i]));
    return series * (Floats)(((Words)whole + 127) << 23);
}
