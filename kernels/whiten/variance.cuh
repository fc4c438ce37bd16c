// The variance of each pixel of the difference image.
#pragma once
#include "generated/whiten_variance.cuh"
#include "mesh.cuh"
#include "whiten/psf_matching.cuh"

// The template at NEARBY_RADIUS to either side of a pixel.
struct SidePixels {
    float brighter, sum;

    template <class PixelReader>
    DEVICE static SidePixels at(PixelReader reader, const float* template_image, int dy) {
        float left = reader.at_or(blank(), template_image, -NEARBY_RADIUS, dy),
              right = reader.at_or(blank(), template_image, NEARBY_RADIUS, dy);
        return {fmaxf(left, right), left + right};
    }
};

// The template at a pixel and its brightest nearby, in units of the noise.
struct StarLight {
    float light, nearby;
    bool is_complete;

    // Takes the sides at NEARBY_RADIUS above and below the pixel.
    DEVICE StarLight(float template_image, SidePixels above, SidePixels below, float scale)
        : light(scale * fmaxf(template_image, 0)),
          nearby(scale * fmaxf(fmaxf(template_image, 0), fmaxf(above.brighter, below.brighter))),
          is_complete(!isnan(above.sum + below.sum)) {}
};

// The star light at which either the frame or the history is no longer linear.
DEVICE float linear_range(const FrameState& state, const TemplateModel& model) {
    return LINEAR_RANGE * (state.params.reference.saturation - state.sky) * fminf(model.gain, 1);
}

// A sample that has no effect on the fit.
constexpr VarianceSample NO_SAMPLE = {0, 1, 0, 0};

// MAX_REFERENCE_STARS blocks, one per stamp. It also finishes the background's mesh, which saves a launch.
KERNEL whiten_sample_variance(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    FrameState& state = *frame.state;
    Stamp stamp(frame, blockIdx.x);
    bool has_stamp = blockIdx.x < state.params.reference.reference_stars;
    if (is_halted(frame) | (!has_stamp & (blockIdx.x * THREADS >= cell_count(stage.background)))) return;
    int me = threadIdx.x % STAMP_PIXELS, x = stamp.left + me % STAMP_SIDE, y = stamp.top + me / STAMP_SIDE;
    PixelReader<false> reader = {frame.width, frame.height, x, y};
    float difference = reader.at(stage.difference, 0, 0),
          template_image = reader.at(stage.template_image, 0, 0);
    SidePixels above = SidePixels::at(reader, stage.template_image, -NEARBY_RADIUS),
               below = SidePixels::at(reader, stage.template_image, NEARBY_RADIUS);
    MeshFinisher mesh(frame, stage.background, MeshKind::Residual);

    float inverse_noise = reciprocal(mesh.typical.noise);
    VarianceSample sample = NO_SAMPLE;
    if (has_stamp && stamp.is_usable) {
        StarLight star(template_image, above, below, stage.model->gain * inverse_noise);
        MeshCell background = mesh.at(x, y);
        float error = (difference - background.level) * inverse_noise,
              sky = square(background.noise * inverse_noise);
        if (star.is_complete && star.nearby < linear_range(state, *stage.model) * inverse_noise &&
            !isnan(error))
            sample = {error * error - sky, sky, star.light, square(star.nearby)};
    }
    if (threadIdx.x < STAMP_PIXELS) stage.samples[blockIdx.x * STAMP_PIXELS + me] = sample;
    mesh.write(state);
}

// One block. It keeps the samples of the first 64 stamps in registers for all rounds.
KERNEL __launch_bounds__(VARIANCE_THREADS) whiten_fit_variance(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    constexpr int KEPT = 64 * STAMP_PIXELS / VARIANCE_THREADS;
    int count = frame.state->params.reference.reference_stars * STAMP_PIXELS;
    if (is_halted(frame)) return;
    VarianceSample kept[KEPT];
    for (int k = 0, n = threadIdx.x; k < KEPT; k++, n += VARIANCE_THREADS)
        kept[k] = n < count ? stage.samples[n] : NO_SAMPLE;

    float photon = INITIAL_PHOTON, mismatch = square(INITIAL_MISMATCH);
#pragma unroll 1
    for (int round = 0; round < FIT_ROUNDS; round++) {
        float sums[5] = {};
        auto add = [&](VarianceSample sample) {
            float weight = reciprocal(sample.sky + photon * sample.light + mismatch * sample.nearby_squared);
            float light = sample.light * weight, nearby = sample.nearby_squared * weight;
            float excess = fminf(sample.excess * weight, FIT_CLIP);
            sums[0] += light * light, sums[1] += light * nearby, sums[2] += nearby * nearby;
            sums[3] += light * excess, sums[4] += nearby * excess;
        };
#pragma unroll
        for (VarianceSample sample : kept) add(sample);
#pragma unroll 3
        for (int n = KEPT * VARIANCE_THREADS + threadIdx.x; n < count; n += VARIANCE_THREADS)
            add(stage.samples[n]);
        block_sums(sums);
        auto [ll, ln, nn, le, ne] = sums;
        float determinant = ll * nn - ln * ln;
        if (determinant > MIN_RELATIVE_DETERMINANT * ll * nn) {
            mismatch = fmaxf((ll * ne - ln * le) / determinant, 0);
            photon = fmaxf((le - ln * mismatch) / ll, 0);
        }
    }
    if (threadIdx.x > 0) return;
    frame.state->photon = stage.model->photon = photon;
    frame.state->mismatch = stage.model->mismatch = sqrtf(mismatch);
}

// One block per region. Subtracts the background, and sets the weight and the mask. Reads 9 bytes per pixel
// and writes 9.
KERNEL __launch_bounds__(THREADS, 3) whiten_weigh_pixels(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    BlockRegion region(frame, upward());
    const TemplateModel& model = *stage.model;
    HistoryMap history(frame, stage);
    float differences[OWN_ROWS], models[OWN_ROWS];
    SidePixels sides[OWN_ROWS + 2 * NEARBY_RADIUS];
    region.reading(NEARBY_RADIUS, [&](auto reader) {
        for (int j = 0; j < OWN_ROWS; j++)
            differences[j] = reader.at(stage.difference, 0, j),
            models[j] = reader.at(stage.template_image, 0, j);
        for (int j = 0; j < OWN_ROWS + 2 * NEARBY_RADIUS; j++)
            sides[j] = SidePixels::at(reader, stage.template_image, j - NEARBY_RADIUS);
    });
    u32 counts[OWN_ROWS];
    for (int j = 0; j < OWN_ROWS; j++)
        counts[j] = fetch(stage.count + history.below(history.cell(region.x, region.y), j));
    MeshColumn mesh(stage.background, region.x, region.y);

    float inverse_noise = reciprocal(frame.state->noise),
          linear_limit = linear_range(*frame.state, model) * inverse_noise;
    float history_factor = model.frames * reciprocal(model.frames + 1.f), photon = model.photon,
          scale = model.gain * inverse_noise;
    float mismatch = fmaxf(MISMATCH_MARGIN * model.mismatch, MIN_MISMATCH);
    if (is_halted(frame)) return;
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++) {
        StarLight star(models[j], sides[j], sides[j + 2 * NEARBY_RADIUS], scale);
        MeshCell background = mesh.at(j);
        float sky = history_factor * square(background.noise * inverse_noise) *
                    (1 + reciprocal(float(max(counts[j], 1u))));
        float error = star.nearby * (star.is_complete ? mismatch : fmaxf(mismatch, EDGE_MISMATCH));
        float weight = reciprocal(sky + photon * star.light + error * error);
        float difference = star.light < linear_limit ? differences[j] - background.level : blank();
        region.write(stage.difference, j, difference);
        region.write(frame.weight, j, isnan(difference) ? 0 : weight);
        float sigmas = difference * inverse_noise, excess = fmaxf(sigmas, fmaxf(-sigmas - star.light, 0));
        region.write(frame.mask, j, u8(square(excess) * weight > square(OUTLIER_SIGMA)));
    }
}
