// From pixels to what they cost. Mirrors src/stages/paths/costs.rs, bit for bit.
#pragma once

#include "median.cuh"

constexpr int LATTICE = 32;
constexpr float SIGMAS_PER_MAD = 1.4826f;

struct Sky {
    float level, noise;

    // Every thread of a block of LATTICE * LATTICE must call it.
    DEVICE explicit Sky(const CudaFrame& frame) {
        auto along = [](int n, int length) { return usize(2 * n + 1) * length / (2 * LATTICE); };
        int x = along(threadIdx.x % LATTICE, frame.width), y = along(threadIdx.x / LATTICE, frame.height);
        float value = frame.image[y * frame.width + x];
        level = or_zero(block_median<LATTICE * LATTICE>(value));
        float spread = block_median<LATTICE * LATTICE>(fabsf(value - level));
        noise = spread > 0 ? SIGMAS_PER_MAD * spread : 1;
    }

    DEVICE float darkness(float value) const {
        float sigmas = (value - level) / noise;
        return sigmas < 0 ? 1 : 1 / (1 + __fmul_rn(sigmas, sigmas));
    }
};
