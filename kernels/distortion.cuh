// The distortion that field rotation and a wide lens add to a plain shift, and resampling by it.
// The CPU's version is src/stages/common/distortion.rs.
#pragma once
#include "common.cuh"

DEVICE void terms_at(const CudaFrame& frame, float2 pixel, float (&terms)[TERMS]) {
    float x = (pixel.x + 0.5f) * __fdividef(2, frame.width) - 1,
          y = (pixel.y + 0.5f) * __fdividef(2, frame.height) - 1;
    float all[] = {1, x, y, x * x, x * y, y * y, x * x * x, x * x * y, x * y * y, y * y * y};
    for (int term = 0; term < TERMS; term++) terms[term] = all[term];
}

DEVICE float2 displacement_at(const CudaFrame& frame, const Distortion& distortion, float2 pixel) {
    float terms[TERMS];
    terms_at(frame, pixel, terms);
    float2 sum = {};
    for (int term = 1; term < TERMS; term++) {
        sum.x += distortion.coefficients[0][term] * terms[term];
        sum.y += distortion.coefficients[1][term] * terms[term];
    }
    return sum;
}

// How much the displacement grows over a step from the frame's centre.
DEVICE float2 slope_of(const CudaFrame& frame, const Distortion& distortion, float2 step) {
    float x = step.x * __fdividef(2, frame.width), y = step.y * __fdividef(2, frame.height);
    return {distortion.coefficients[0][1] * x + distortion.coefficients[0][2] * y,
            distortion.coefficients[1][1] * x + distortion.coefficients[1][2] * y};
}

// How far a distortion moves the star that would be at `place` if the field had only shifted. Newton's method
// with the slopes at the centre is exact for a rotation of any size.
DEVICE float2 displacement_from(const CudaFrame& frame, const Distortion& distortion, float2 place) {
    float2 across = slope_of(frame, distortion, {1, 0}), down = slope_of(frame, distortion, {0, 1}),
           moved = {};
    float scale = reciprocal((1 - across.x) * (1 - down.y) - down.x * across.y);
    for (int step = 0; step < 2; step++) {
        float2 there = displacement_at(frame, distortion, {place.x + moved.x, place.y + moved.y});
        float u = there.x - moved.x, v = there.y - moved.y;
        moved.x += scale * ((1 - down.y) * u + down.x * v);
        moved.y += scale * (across.y * u + (1 - across.x) * v);
    }
    return moved;
}

// Where a pixel of the resampled image is found in the original.
DEVICE float2 source_of(const CudaFrame& frame, WarpDirection direction, float x, float y) {
    if (direction == WarpDirection::Distort) {
        float2 moved = displacement_at(frame, frame.state->distortion, {x, y});
        return {x - moved.x, y - moved.y};
    }
    float2 moved = displacement_from(frame, frame.state->distortion, {x, y});
    return {x + moved.x, y + moved.y};
}

// The sine is the same at every tap but for its sign, and cancels when they are scaled to add up to one.
DEVICE void sinc_taps(float position, float (&taps)[SINC_TAPS]) {
    float fraction = clamp(position - floorf(position), 1e-6f, 1 - 1e-6f), sum = 0;
    for (int tap = 0; tap < SINC_TAPS; tap++) {
        float distance = tap - SINC_LEAD - fraction, window = 1 - square(distance * (1 / SINC_WINDOW));
        sum += taps[tap] = __fdividef((tap % 2 ? -window : window) * window * window, distance);
    }
    for (float& tap : taps) tap *= __fdividef(1, sum);
}

// A frame-sized image's value between its pixels: 64 reads, nearly all from the cache.
template <class Read>
DEVICE float sample(const CudaFrame& frame, Read read, float2 place) {
    int column = __float2int_rd(place.x + 0.5f), row = __float2int_rd(place.y + 0.5f);
    if (!image_view(frame, nullptr).holds(column, row) || isnan(read(column, row))) return blank();
    int left = __float2int_rd(place.x) - SINC_LEAD, top = __float2int_rd(place.y) - SINC_LEAD;
    float across[SINC_TAPS], down[SINC_TAPS], sum = 0;
    sinc_taps(place.x, across), sinc_taps(place.y, down);
#pragma unroll
    for (int j = 0; j < SINC_TAPS; j++) {
        float along = 0;
        int y = clamp(top + j, 0, frame.height - 1);
        for (int i = 0; i < SINC_TAPS; i++)
            along += across[i] * or_zero(read(clamp(left + i, 0, frame.width - 1), y));
        sum += down[j] * along;
    }
    return sum;
}

// `offset` is added to where the pixel is found in the image.
DEVICE float resampled(const CudaFrame& frame, const float* image, WarpDirection direction, int x, int y,
                       float2 offset = {}) {
    float2 source = source_of(frame, direction, x, y);
    return sample(frame, [&](int u, int v) { return image[v * frame.width + u]; },
                  {source.x + offset.x, source.y + offset.y});
}
