// Philox4x32-10. Mirrors src/stages/common/random.rs.
#pragma once
#include "common.cuh"

constexpr int PHILOX_ROUNDS = 10;

DEVICE uint4 philox(usize seed, uint4 counter) {
    uint2 key = {u32(seed), u32(seed >> 32)};
#pragma unroll
    for (int round = 0; round < PHILOX_ROUNDS; round++) {
        usize first = 0xd2511f53ull * counter.x, second = 0xcd9e8d57ull * counter.z;
        counter = {u32(second >> 32) ^ counter.y ^ key.x, u32(second), u32(first >> 32) ^ counter.w ^ key.y,
                   u32(first)};
        key.x += 0x9e3779b9, key.y += 0xbb67ae85;
    }
    return counter;
}

// A word as a number from 0 up to, but never, 1.
DEVICE float unit(u32 word) { return (word >> 8) * 0x1p-24f; }
