// Two loops that bound any int8 decoder on this machine. `limits.py` times them on each core.
#include "simd.h"

#ifdef __aarch64__
#define IN_REGISTER "+w"
#else
#define IN_REGISTER "+v"
#endif

// Reads `size` bytes once.
int32_t stream(const uint8_t *bytes, int64_t size) {
    Words sums = {0};
    for (int64_t at = 0; at + 64 <= size; at += 64) {
        __builtin_prefetch(bytes + at + 4096, 0, 2);
        for (int part = 0; part < 64; part += 4 * LANES) sums += (Words)load_bytes(bytes + at + part);
    }
    return sums[0];
}

// Multiplies and adds `count` bytes, all in registers.
int32_t multiply(const uint8_t *bytes, int64_t count) {
    enum { CHAINS = 12 };
    Integers sums[CHAINS] = {0}, x = load_bytes(bytes);
    for (; count > 0; count -= CHAINS * 4 * LANES) {
        UNROLLED for (int i = 0; i < CHAINS; i++) {
            __asm__ volatile("" : IN_REGISTER(x));  // Or the product is computed only once.
            sums[i] = add_products(sums[i], x, x);
        }
    }
    UNROLLED for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
    return ((Words)sums[0])[0];
}
