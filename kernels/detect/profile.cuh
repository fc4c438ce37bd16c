// The PSF that one frame is filtered with: a Gaussian of its stars' width, or the measured terms.
#pragma once
#include "common.cuh"
#include "generated/detect_profile.cuh"

constexpr float LOG2_E = 1.44269504f;

struct PsfProfile {
    const MeasuredPsf& measured;
    // 0 for a Gaussian.
    int terms;
    float sigma, samples_per_pixel = 0;
    int radius;

    DEVICE explicit PsfProfile(const FrameState& state)
        : measured(state.params.reference.psf),
          terms(measured.terms),
          sigma(clamp(state.star_sigma, MIN_FILTER_SIGMA, MAX_FILTER_SIGMA)),
          radius(sigma <= NARROW_SIGMA ? NARROW_RADIUS : WIDE_RADIUS) {
        if (terms == 0) return;
        float stretch = clamp(state.star_sigma / measured.sigma, 1 / MAX_PSF_STRETCH, MAX_PSF_STRETCH);
        sigma = measured.sigma * stretch;
        samples_per_pixel = 1 / (stretch * ((measured.radius + PSF_TERM_RADIUS - 1) / PSF_TERM_RADIUS));
        radius = clamp(int(measured.radius * stretch + 0.5f), PEAK_SEPARATION, MAX_FILTER_RADIUS);
    }

    DEVICE float gaussian_tap(int distance) const {
        return distance == 0 ? 1
                             : two_to_the(-0.5f * LOG2_E * distance * distance * reciprocal(sigma * sigma));
    }

    DEVICE float measured_tap(int term, int axis, int offset) const {
        float place = clamp(offset * samples_per_pixel + PSF_TERM_RADIUS, 0.f, PSF_TERM_SIDE - 1.f);
        const float* samples = measured.samples[term][axis];
        float before = samples[int(place)], after = samples[int(ceilf(place))];
        return before + (place - floorf(place)) * (after - before);
    }

    DEVICE float height(int dx, int dy) const {
        float sum = terms == 0 ? gaussian_tap(dx) * gaussian_tap(dy) : 0;
#pragma unroll 1
        for (int term = 0; term < terms; term++) sum += measured_tap(term, 0, dx) * measured_tap(term, 1, dy);
        return sum;
    }

    DEVICE int spacing(const CudaFrame& frame) const {
        return max(
            min(int(sigma / SIGMA_PER_SPACING + 0.5f), min(frame.width, frame.height) / MESH_CELL_SIDE), 1);
    }

    DEVICE int peak_separation(const CudaFrame& frame) const {
        return terms == 0 ? PEAK_SEPARATION * spacing(frame) : radius;
    }
};
