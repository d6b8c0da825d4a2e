// The SIMD primitives of `simd.h` for AVX2 and AVX-512, with or without VNNI.
#pragma once
#include <immintrin.h>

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

INLINE void relax(void) { _mm_pause(); }
INLINE Half to_half(float x) { return _cvtss_sh(x, 0); }
INLINE float from_half(Half x) { return _cvtsh_ss(x); }
INLINE Floats splat(float x) { return OP(set1_ps)(x); }
INLINE Integers splat_word(int32_t x) { return OP(set1_epi32)(x); }
INLINE Floats load(const float *at) { return OP(loadu_ps)(at); }
INLINE void store(float *at, Floats x) { OP(storeu_ps)(at, x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return OP(fmadd_ps)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return OP(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return OP(min_ps)(a, b); }
INLINE Integers rounded(Floats x) { return OP(cvtps_epi32)(x); }
INLINE Floats to_floats(Integers x) { return OP(cvtepi32_ps)(x); }

#if LANES == 16
INLINE Integers load_bytes(const void *at) { return _mm512_loadu_si512(at); }
INLINE Floats load_halves(const void *at) { return _mm512_cvtph_ps(_mm256_loadu_si256(at)); }
INLINE Floats load_levels(const void *at) { return to_floats(_mm512_cvtepi8_epi32(_mm_loadu_si128(at))); }
INLINE void store_bytes(void *at, Integers x) { _mm_storeu_si128(at, _mm512_cvtsepi32_epi8(x)); }
INLINE Floats permuted(Floats x, Words from) { return _mm512_permutexvar_ps((Integers)from, x); }
#else
INLINE Integers load_bytes(const void *at) { return _mm256_loadu_si256(at); }
INLINE Floats load_halves(const void *at) { return _mm256_cvtph_ps(_mm_loadu_si128(at)); }
INLINE Floats load_levels(const void *at) { return to_floats(_mm256_cvtepi8_epi32(_mm_loadl_epi64(at))); }
INLINE void store_bytes(void *at, Integers x) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    _mm_storel_epi64(at, _mm_packs_epi16(shorts, shorts));
}
INLINE Floats permuted(Floats x, Words from) { return _mm256_permutevar8x32_ps(x, (Integers)from); }
#endif

enum { WEIGHT_OFFSET = 128 };  // x86 multiplies unsigned by signed bytes, so weights stay as they are stored.
INLINE Integers load_weights(const void *at) { return load_bytes(at); }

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

#if !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
// The products of a whole int4 group fit in 16 bits, which halves the multiplications.
#define NARROW_SUMS
INLINE int32_t narrow_start(int32_t offset) { return offset & 0xffff; }
INLINE Integers add_narrow_products(Integers sums, Integers nibbles, Integers levels) {
    __asm__("vpaddw %1, %0, %0" : "+v"(sums) : "v"(OP(maddubs_epi16)(nibbles, levels)));
    return sums;
}
INLINE Integers widened(Integers sums) { return OP(madd_epi16)(sums, OP(set1_epi16)(1)); }
#endif
