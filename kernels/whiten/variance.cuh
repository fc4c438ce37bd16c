// How far each pixel of the residual can be trusted.
#pragma once
#include "mesh.cuh"
#include "whiten/fit.cuh"

constexpr float FIRST_PHOTON = 0.2f;
constexpr float FIRST_MISMATCH = 0.05f;
constexpr int FIT_ROUNDS = 4;
constexpr float FIT_CLIP = 16.0f;
constexpr float MISMATCH_MARGIN = 3.0f;
constexpr float LEAST_MISMATCH = 0.01f;
constexpr float EDGE_MISMATCH = 0.3f;
constexpr int GLARE_REACH = 2;
constexpr float OUTLIER_SIGMA = 5.0f;
constexpr int FITTER_THREADS = 256;

// The model at GLARE_REACH to either side of a pixel.
struct Flanks {
    float brighter, sum;

    template <class PixelReader>
    DEVICE static Flanks at(PixelReader reader, const float* model, int dy) {
        float left = reader.at_or(blank(), model, -GLARE_REACH, dy),
              right = reader.at_or(blank(), model, GLARE_REACH, dy);
        return {fmaxf(left, right), left + right};
    }
};

// The model at a pixel and its brightest nearby, in units of the noise.
struct StarLight {
    float light, glare;
    bool whole;

    // From the flanks at GLARE_REACH above and below the pixel.
    DEVICE StarLight(float model, Flanks above, Flanks below, float scale)
        : light(scale * fmaxf(model, 0)),
          glare(scale * fmaxf(fmaxf(model, 0), fmaxf(above.brighter, below.brighter))),
          whole(!isnan(above.sum + below.sum)) {}
};

// The star light at which either the frame or the history is no longer linear.
DEVICE float linear_ceiling(const FrameState& state, const Recipe& recipe) {
    return LINEAR_RANGE * (state.params.reference.saturation - state.sky) * fminf(recipe.gain, 1);
}

// One pixel of a stamp, as the variance fit sees it.
struct __align__(16) Sample {
    float excess, sky, light, glare_squared;
};
constexpr Sample NO_SAMPLE = {0, 1, 0, 0};

// MAX_ANCHORS blocks, one per stamp. It also finishes the residual's mesh, which saves a launch.
KERNEL whiten_sample_variance(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    FrameState& state = *frame.state;
    Stamp stamp(frame, blockIdx.x);
    bool has_stamp = blockIdx.x < state.params.reference.reference_stars;
    if (is_halted(frame) | (!has_stamp & (blockIdx.x * THREADS >= cell_count(stage.leftover)))) return;
    int me = threadIdx.x % STAMP_PIXELS, x = stamp.left + me % STAMP, y = stamp.top + me / STAMP;
    PixelReader<false> reader = {frame.width, frame.height, x, y};
    float residual = reader.at(stage.residual, 0, 0), model = reader.at(stage.model, 0, 0);
    Flanks above = Flanks::at(reader, stage.model, -GLARE_REACH),
           below = Flanks::at(reader, stage.model, GLARE_REACH);
    MeshFinisher leftovers(frame, stage.leftover, MeshKind::Residual);

    float per_sigma = reciprocal(leftovers.typical.noise);
    Sample sample = NO_SAMPLE;
    if (has_stamp && stamp.usable) {
        StarLight star(model, above, below, stage.recipe->gain * per_sigma);
        MeshCell leftover = leftovers.at(x, y);
        float error = (residual - leftover.level) * per_sigma, sky = square(leftover.noise * per_sigma);
        if (star.whole && star.glare < linear_ceiling(state, *stage.recipe) * per_sigma && !isnan(error))
            sample = {error * error - sky, sky, star.light, square(star.glare)};
    }
    if (threadIdx.x < STAMP_PIXELS) stage.samples[blockIdx.x * STAMP_PIXELS + me] = sample;
    leftovers.write(state);
}

// One block. It keeps the first samples in registers for all rounds: as many as 64 anchors give.
KERNEL __launch_bounds__(FITTER_THREADS) whiten_fit_variance(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    constexpr int KEPT = 64 * STAMP_PIXELS / FITTER_THREADS;
    int count = frame.state->params.reference.reference_stars * STAMP_PIXELS;
    if (is_halted(frame)) return;
    Sample kept[KEPT];
    for (int k = 0, n = threadIdx.x; k < KEPT; k++, n += FITTER_THREADS)
        kept[k] = n < count ? stage.samples[n] : NO_SAMPLE;

    float photon = FIRST_PHOTON, mismatch = square(FIRST_MISMATCH);
#pragma unroll 1
    for (int round = 0; round < FIT_ROUNDS; round++) {
        float sums[5] = {};
        auto add = [&](Sample sample) {
            float weight = reciprocal(sample.sky + photon * sample.light + mismatch * sample.glare_squared);
            float light = sample.light * weight, glare = sample.glare_squared * weight;
            float excess = fminf(sample.excess * weight, FIT_CLIP);
            sums[0] += light * light, sums[1] += light * glare, sums[2] += glare * glare;
            sums[3] += light * excess, sums[4] += glare * excess;
        };
#pragma unroll
        for (Sample sample : kept) add(sample);
#pragma unroll 3
        for (int n = KEPT * FITTER_THREADS + threadIdx.x; n < count; n += FITTER_THREADS)
            add(stage.samples[n]);
        block_sums(sums);
        auto [ll, lg, gg, le, ge] = sums;
        float determinant = ll * gg - lg * lg;
        if (determinant > 1e-4f * ll * gg) {
            mismatch = fmaxf((ll * ge - lg * le) / determinant, 0);
            photon = fmaxf((le - lg * mismatch) / ll, 0);
        }
    }
    if (threadIdx.x == 0) stage.recipe->photon = photon, stage.recipe->mismatch = sqrtf(mismatch);
}

// In panes. Reads 9 bytes per pixel and writes 9.
KERNEL __launch_bounds__(THREADS, 3) whiten_finish(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    Pane pane(frame, upward());
    const Recipe& recipe = *stage.recipe;
    Ring ring(frame, stage);
    float residuals[OWN_ROWS], models[OWN_ROWS];
    Flanks flanks[OWN_ROWS + 2 * GLARE_REACH];
    pane.reading(GLARE_REACH, [&](auto reader) {
        for (int j = 0; j < OWN_ROWS; j++)
            residuals[j] = reader.at(stage.residual, 0, j), models[j] = reader.at(stage.model, 0, j);
        for (int j = 0; j < OWN_ROWS + 2 * GLARE_REACH; j++)
            flanks[j] = Flanks::at(reader, stage.model, j - GLARE_REACH);
    });
    u32 counts[OWN_ROWS];
    for (int j = 0; j < OWN_ROWS; j++)
        counts[j] = fetch(stage.count + ring.below(ring.cell(pane.x, pane.y), j));
    MeshColumn leftovers(stage.leftover, pane.x, pane.y);

    float per_sigma = reciprocal(frame.state->noise),
          ceiling = linear_ceiling(*frame.state, recipe) * per_sigma;
    float usual = recipe.frames * reciprocal(recipe.frames + 1.f), photon = recipe.photon,
          scale = recipe.gain * per_sigma;
    float mismatch = fmaxf(MISMATCH_MARGIN * recipe.mismatch, LEAST_MISMATCH);
    if (is_halted(frame)) return;
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++) {
        StarLight star(models[j], flanks[j], flanks[j + 2 * GLARE_REACH], scale);
        MeshCell leftover = leftovers.at(j);
        float sky = usual * square(leftover.noise * per_sigma) * (1 + reciprocal(float(max(counts[j], 1u))));
        float error = star.glare * (star.whole ? mismatch : fmaxf(mismatch, EDGE_MISMATCH));
        float weight = reciprocal(sky + photon * star.light + error * error);
        float residual = star.light < ceiling ? residuals[j] - leftover.level : blank();
        pane.write(stage.residual, j, residual);
        pane.write(frame.weight, j, isnan(residual) ? 0 : weight);
        pane.write(frame.mask, j,
                   u8(square(fmaxf(residual * per_sigma, 0)) * weight > square(OUTLIER_SIGMA)));
    }
}
