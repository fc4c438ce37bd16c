// Takes the cutouts of a frame's detections, as `CutoutPair` does.
#pragma once
#include "common.cuh"

DEVICE i8 compressed_level(float sigmas) {
    float levels = CUTOUT_LEVELS * fabsf(sigmas);
    if (levels > LINEAR_LEVELS) levels = LINEAR_LEVELS + logf(levels / LINEAR_LEVELS) / logf(LEVEL_RATIO);
    return isnan(sigmas) ? -128 : rintf(copysignf(fminf(levels, 127), sigmas));
}

// Stores the cutouts of the detection with this index, if it has a slot. A whole block calls it, with one
// thread per pixel.
DEVICE void cut_out(const CudaFrame& frame, const Detection& found, u32 index) {
    static_assert(CUTOUT_SIDE * CUTOUT_SIDE == THREADS);
    u64 peaks = min(frame.state->peaks, frame.detection_limit), room = frame.cutout_limit, slot = index;
    if (peaks > room) {
        slot = index * room / peaks;
        if ((index + 1) * room / peaks == slot) return;
    }
    float bin =
        clamp(ceilf(fmaxf(found.size, frame.state->star_sigma) / MAX_CUTOUT_SIGMA), 1.f, MAX_CUTOUT_BIN);
    auto corner = [&](float centre) { return floorf(centre + 1 - 0.5f * bin) - CUTOUT_SIDE / 2 * bin; };
    int left = corner(found.x) + threadIdx.x % CUTOUT_SIDE * bin;
    int top = corner(found.y) + threadIdx.x / CUTOUT_SIDE * bin;
    float sky =
        mesh_at(frame.sky, clamp(int(found.x), 0, frame.width - 1), clamp(int(found.y), 0, frame.height - 1))
            .level;
    float inverse_noise = 1 / frame.state->noise, sums[2] = {}, counts[2] = {};
#pragma unroll 1
    for (int y = top; y < top + int(bin); y++)
#pragma unroll 1
        for (int x = left; x < left + int(bin); x++) {
            float difference = image_view(frame, frame.image).at_or_blank(x, y);
            float light = image_view(frame, frame.unsubtracted).at_or_blank(x, y) - sky - or_zero(difference);
            sums[0] += or_zero(difference * inverse_noise), counts[0] += !isnan(difference);
            sums[1] += or_zero(light * inverse_noise), counts[1] += !isnan(light);
        }
    CutoutPair& pair = frame.cutouts[slot];
    pair.difference_levels[threadIdx.x] = compressed_level(sums[0] / counts[0] * bin);
    pair.template_levels[threadIdx.x] = compressed_level(sums[1] / counts[1] * bin);
    if (threadIdx.x > 0) return;
    pair.centre[0] = (found.x - corner(found.x) + 0.5f) / bin - 0.5f;
    pair.centre[1] = (found.y - corner(found.y) + 0.5f) / bin - 0.5f;
    pair.bin = bin;
}
