// The SIMD primitives of `simd.h` for 64-bit Arm with the dot-product extension.
#pragma once
#include <arm_neon.h>

#define LANES 4
typedef float32x4_t Floats;
typedef int32x4_t Integers;
typedef int32_t Words __attribute__((vector_size(4 * LANES)));

INLINE void relax(void) { __asm__ volatile("isb"); }
INLINE Half to_half(float x) { return vget_lane_u16((uint16x4_t)vcvt_f16_f32(vdupq_n_f32(x)), 0); }
INLINE float from_half(Half x) { return vcvt_f32_f16((float16x4_t)vdup_n_u16(x))[0]; }
INLINE Floats splat(float x) { return vdupq_n_f32(x); }
INLINE Integers splat_word(int32_t x) { return vdupq_n_s32(x); }
INLINE Floats load(const float *at) { return vld1q_f32(at); }
INLINE void store(float *at, Floats x) { vst1q_f32(at, x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Integers rounded(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Floats to_floats(Integers x) { return vcvtq_f32_s32(x); }
INLINE Integers load_bytes(const void *at) { return (Integers)vld1q_u8(at); }
INLINE Floats load_halves(const void *at) { return vcvt_f32_f16((float16x4_t)vld1_u8(at)); }

INLINE Floats load_levels(const void *at) {
    return to_floats(vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(word_at(at))))));
}

INLINE void store_bytes(void *at, Integers x) {
    int16x4_t shorts = vqmovn_s32(x);
    int8x8_t bytes = vqmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(at, &bytes, LANES);
}

INLINE Floats permuted(Floats x, Words from) {
    return (Floats)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)(from * 0x04040404 + 0x03020100));
}

enum { WEIGHT_OFFSET = 0 };  // Arm multiplies signed bytes, so the stored offset is removed on loading.
INLINE Integers load_weights(const void *at) { return (Integers)(vld1q_u8(at) ^ 128); }

// Adds to each lane the inner product of two sets of four signed bytes.
INLINE Integers add_products(Integers sums, Integers weights, Integers levels) {
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)levels);
}
