// Adaptive moments. The CPU's version is src/stages/common/moments.rs.
#pragma once
#include "common.cuh"

struct GaussianEllipse {
    float x, y, xx, xy, yy;

    // Along its longest and its shortest axis.
    DEVICE float2 variances() const {
        float mean = 0.5f * (xx + yy), excess = hypotf(0.5f * (xx - yy), xy);
        return {mean + excess, mean - excess};
    }

    DEVICE float2 direction() const {
        float half_turns = 0.5f / PI * atan2f(2 * xy, xx - yy);
        return {cospif(half_turns), sinpif(half_turns)};
    }

    DEVICE float height(float u, float v) const {
        float dx = u - x, dy = v - y;
        return __expf(-0.5f * (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) *
                      reciprocal(xx * yy - xy * xy));
    }

    // Takes one step toward the Gaussian that matches the samples, which `for_each_sample(add)` shares among
    // the block's threads. Returns their sum under the weight, or 0 if there is no patch of light.
    template <class ForEachSample>
    DEVICE float refine(ForEachSample for_each_sample) {
        float sums[6] = {};
        for_each_sample([&](float u, float v, float value) {
            float dx = u - x, dy = v - y;
            float weighted = value * height(u, v);
            float terms[] = {1, dx, dy, dx * dx, dx * dy, dy * dy};
            for (int n = 0; n < 6; n++) sums[n] += weighted * terms[n];
        });
        block_sums(sums);
        float share = 1 / sums[0], dx = share * sums[1], dy = share * sums[2];
        *this = {x + dx, y + dy, 2 * (share * sums[3] - dx * dx), 2 * (share * sums[4] - dx * dy),
                 2 * (share * sums[5] - dy * dy)};
        return sums[0] > 0 && variances().y > 0 ? sums[0] : 0;
    }
};
