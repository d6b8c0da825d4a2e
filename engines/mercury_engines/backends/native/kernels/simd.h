// SIMD helpers, as wide as the compiler's flags allow. The other files use intrinsics through these.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__  // Given a count, clang unrolls before it knows the bounds, and leaves the sums in memory.
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEILING(a, b) (((a) + (b) - 1) / (b))

typedef uint16_t Half;

INLINE int32_t word_at(const void *at) {
    int32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

#ifdef __aarch64__
#include "simd_arm.h"
#else
#include "simd_x86.h"
#endif

#ifndef NARROW_SUMS  // Elsewhere, int4 products are summed as int8 products are.
INLINE int32_t narrow_start(int32_t offset) { return offset; }
INLINE Integers widened(Integers sums) { return sums; }
#define add_narrow_products add_products
#endif

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

INLINE Words lane_numbers(void) {
    Words numbers;
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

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

// Returns exp(x) to within 3 parts in a million. It is exactly 0 below -87, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
    Floats twos = smaller(splat(127), larger(splat(-127), x * 1.44269504f));
    Integers whole = rounded(twos);
    Floats rest = (twos - to_floats(whole)) * 0.69314718f, series = splat(1.f / 120);
    const float factors[] = {1.f / 24, 1.f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 5; i++) series = multiply_add(series, rest, splat(factors[i]));
    return series * (Floats)(((Words)whole + 127) << 23);
}
