// Philox4x32-10. See src/stages/common/random.rs.
#pragma once
#include "common.cuh"
#include "generated/random.cuh"

DEVICE uint4 philox(u64 seed, uint4 counter) {
    uint2 key = {u32(seed), u32(seed >> 32)};
#pragma unroll
    for (u32 round = 0; round < PHILOX_ROUNDS; round++) {
        u64 first = PHILOX_MULTIPLIER_0 * counter.x, second = PHILOX_MULTIPLIER_1 * counter.z;
        counter = {u32(second >> 32) ^ counter.y ^ key.x, u32(second), u32(first >> 32) ^ counter.w ^ key.y,
                   u32(first)};
        key.x += PHILOX_KEY_STEP_0, key.y += PHILOX_KEY_STEP_1;
    }
    return counter;
}

// A word as a number from 0 up to, but never, 1.
DEVICE float unit(u32 word) { return (word >> 8) * 0x1p-24f; }
