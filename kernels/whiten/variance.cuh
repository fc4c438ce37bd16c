// How far each pixel of the residual can be trusted.
#pragma once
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

// The model at a pixel and its brightest nearby, in units of the noise.
struct StarLight {
    float light, glare;
    bool whole;

    DEVICE static StarLight at(Plane model, int x, int y, float scale) {
        float light = fmaxf(model.at(x, y), 0), glare = light, sum = 0;
        for (int n = 0; n < 4; n++) {
            float value = model.at_or_blank(x + (n % 2 ? GLARE_REACH : -GLARE_REACH),
                                            y + (n / 2 ? GLARE_REACH : -GLARE_REACH));
            glare = fmaxf(glare, value), sum += value;
        }
        return {scale * light, scale * glare, !isnan(sum)};
    }
};

DEVICE float linear_ceiling(const State& state, const Recipe& recipe) {
    return LINEAR_RANGE * (state.cue.reference.saturation - state.sky) * fminf(recipe.gain, 1) / state.noise;
}

// One pixel of a stamp, as the variance fit sees it.
struct __align__(16) Sample {
    float excess, sky, light, glare_squared;
};

// MAX_ANCHORS blocks, one per stamp.
KERNEL whiten_sample_variance(Frame frame, Whiten stage) {
    const State& state = *frame.state;
    int me = threadIdx.x;
    if (frame.halted() || blockIdx.x >= state.cue.reference.anchors || me >= STAMP_PIXELS) return;
    Stamp stamp(frame, blockIdx.x);
    Sample sample = {0, 1, 0, 0};
    if (stamp.usable) {
        int x = stamp.left + me % STAMP, y = stamp.top + me / STAMP;
        float per_sigma = 1 / state.noise;
        StarLight star = StarLight::at(frame.plane(stage.model), x, y, stage.recipe->gain * per_sigma);
        Cell leftover = stage.leftover.at(x, y);
        float error = (stage.residual[y * frame.width + x] - leftover.level) * per_sigma,
              sky = square(leftover.noise * per_sigma);
        if (star.whole && star.glare < linear_ceiling(state, *stage.recipe) && !isnan(error)) {
            sample = {error * error - sky, sky, star.light, square(star.glare)};
        }
    }
    stage.samples[blockIdx.x * STAMP_PIXELS + me] = sample;
}

// One block of SOLVER_THREADS.
KERNEL __launch_bounds__(SOLVER_THREADS) whiten_fit_variance(Frame frame, Whiten stage) {
    if (frame.halted()) return;
    int count = frame.state->cue.reference.anchors * STAMP_PIXELS;
    float photon = FIRST_PHOTON, mismatch = square(FIRST_MISMATCH);
    for (int round = 0; round < FIT_ROUNDS; round++) {
        float sums[5] = {};
#pragma unroll 3
        for (int n = threadIdx.x; n < count; n += SOLVER_THREADS) {
            Sample sample = stage.samples[n];
            float weight =
                __fdividef(1, sample.sky + photon * sample.light + mismatch * sample.glare_squared);
            float light = sample.light * weight, glare = sample.glare_squared * weight;
            float excess = fminf(sample.excess * weight, FIT_CLIP);
            sums[0] += light * light, sums[1] += light * glare, sums[2] += glare * glare;
            sums[3] += light * excess, sums[4] += glare * excess;
        }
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

// Tiled. Reads 9 bytes per pixel and writes 9.
KERNEL whiten_finish(Frame frame, Whiten stage) {
    Tile tile(frame.width);
    if (frame.halted() || tile.x >= frame.width) return;
    const Recipe& recipe = *stage.recipe;
    Ring ring(frame, stage);
    float per_sigma = 1 / frame.state->noise, ceiling = linear_ceiling(*frame.state, recipe);
    float usual = recipe.frames / (recipe.frames + 1.f), photon = recipe.photon;
    float mismatch = fmaxf(MISMATCH_MARGIN * recipe.mismatch, LEAST_MISMATCH);

    float residuals[STRIP], inverses[STRIP];
    MeshStrip leftovers(stage.leftover, tile.x, tile.y);
#pragma unroll
    for (int j = 0; j < STRIP; j++) {
        int x = tile.x, y = min(tile.y + j, frame.height - 1);
        StarLight star = StarLight::at(frame.plane(stage.model), x, y, recipe.gain * per_sigma);
        Cell leftover = leftovers.at(j);
        float sky = usual * square(leftover.noise * per_sigma) *
                    (1 + __fdividef(1, max(stage.count[ring.cell(x, y)], 1)));
        float error = star.glare * (star.whole ? mismatch : fmaxf(mismatch, EDGE_MISMATCH));
        float residual = stage.residual[y * frame.width + x] - leftover.level;
        inverses[j] = __fdividef(1, sky + photon * star.light + error * error);
        residuals[j] = star.light < ceiling ? residual : blank();
    }
#pragma unroll
    for (int j = 0; j < STRIP; j++) {
        if (tile.y + j >= frame.height) break;
        int pixel = (tile.y + j) * frame.width + tile.x;
        stage.residual[pixel] = residuals[j];
        frame.weight[pixel] = isnan(residuals[j]) ? 0 : inverses[j];
        frame.mask[pixel] = square(fmaxf(residuals[j] * per_sigma, 0)) * inverses[j] > square(OUTLIER_SIGMA);
    }
}
