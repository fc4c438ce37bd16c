// Learns and blanks hot pixels.
#pragma once
#include "shift/stage.cuh"

constexpr float SPIKE_SIGMA = 3.0f;
constexpr float SPREAD_SHARE = 0.5f;
constexpr float SHARPEST_STAR = 0.6f;
constexpr float PIT_SIGMA = 25.0f;
constexpr u32 HOT = 128;

DEVICE float middle_two(float a, float b, float c, float d) {
    return 0.5f * (fmaxf(fminf(a, b), fminf(c, d)) + fminf(fmaxf(a, b), fmaxf(c, d)));
}

// Tiled. Reads and writes 5 bytes per pixel; the neighbours come from the cache.
KERNEL shift_hot_pixels(Frame frame, Shift stage) {
    Tile tile(frame.width);
    if (frame.halted() || tile.x >= frame.width) return;
    const State& state = *frame.state;
    float fall = __expf(-0.5f / square(fmaxf(state.cue.reference.star_sigma, SHARPEST_STAR)));
    float most_spread = SPREAD_SHARE * fall / (1 + fall), least_height = SPIKE_SIGMA * state.noise;
    float sky = state.sky, least_depth = PIT_SIGMA * state.noise;
    u32 lesson = state.cue.lesson, evidence[STRIP];

    float near[STRIP + 2][3];
    for (int j = 0; j < STRIP + 2; j++) {
        for (int i = 0; i < 3; i++) near[j][i] = frame.plane(frame.image).at(tile.x + i - 1, tile.y + j - 1);
    }
    for (int j = 0; j < STRIP; j++)
        evidence[j] = stage.evidence[min(tile.y + j, frame.height - 1) * frame.width + tile.x];
#pragma unroll
    for (int j = 0; j < STRIP; j++) {
        const float *above = near[j], *row = near[j + 1], *below = near[j + 2];
        float centre = row[1], side = middle_two(above[1], row[0], row[2], below[1]);
        float corner = middle_two(above[0], above[2], below[0], below[2]);
        bool summit = centre >= above[1] && centre >= row[0] && centre >= row[2] && centre >= below[1];
        bool spike =
            summit && side - corner < most_spread * (centre - corner) && centre - side > least_height;
        bool hidden = evidence[j] > HOT && fabsf(side - corner) > least_height;
        u32 after = (evidence[j] * (256 - lesson) + (spike ? 255 : hidden ? evidence[j] : 0) * lesson) >> 8;
        if (tile.y + j >= frame.height) break;
        int pixel = (tile.y + j) * frame.width + tile.x;
        if (after != evidence[j]) stage.evidence[pixel] = after;
        bool pit = side - centre > least_depth && sky - centre > least_depth;
        frame.guide_image[pixel] = after > HOT || pit ? blank() : centre;
    }
}
