// Learns and blanks hot pixels.
#pragma once
#include "pane.cuh"
#include "shift/stage.cuh"

constexpr float SPIKE_SIGMA = 3.0f;
constexpr float SPREAD_SHARE = 0.5f;
constexpr float SHARPEST_STAR = 0.6f;
constexpr float PIT_SIGMA = 25.0f;
constexpr u32 HOT = 128;

DEVICE float middle_two(float a, float b, float c, float d) {
    return 0.5f * (fmaxf(fminf(a, b), fminf(c, d)) + fminf(fmaxf(a, b), fmaxf(c, d)));
}

// In panes. Reads 5 bytes per pixel and writes 4; the neighbours come from the cache.
KERNEL __launch_bounds__(THREADS, 4) shift_hot_pixels(Frame frame, Shift stage) {
    Pane pane(frame, upward());
    float near[OWN_ROWS + 2][3];
    u32 evidence[OWN_ROWS];
    pane.reading(1, [&](auto reader) {
        for (int j = 0; j < OWN_ROWS + 2; j++) {
            for (int i = 0; i < 3; i++) near[j][i] = reader.at(frame.image, i - 1, j - 1);
        }
        for (int j = 0; j < OWN_ROWS; j++) evidence[j] = reader.at(stage.evidence, 0, j);
    });
    if (frame.halted()) return;

    const State& state = *frame.state;
    float fall = __expf(-0.5f * reciprocal(square(fmaxf(state.cue.reference.star_sigma, SHARPEST_STAR))));
    float most_spread = SPREAD_SHARE * fall * reciprocal(1 + fall), least_height = SPIKE_SIGMA * state.noise;
    float sky = state.sky, least_depth = PIT_SIGMA * state.noise;
    u32 lesson = state.cue.lesson;
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++) {
        const float *above = near[j], *row = near[j + 1], *below = near[j + 2];
        float centre = row[1], side = middle_two(above[1], row[0], row[2], below[1]);
        u32 before = evidence[j], shown = 0;
        if (centre - side > least_height || before > HOT) {
            float corner = middle_two(above[0], above[2], below[0], below[2]);
            bool summit = centre >= above[1] && centre >= row[0] && centre >= row[2] && centre >= below[1];
            bool spike =
                summit && side - corner < most_spread * (centre - corner) && centre - side > least_height;
            bool hidden = before > HOT && fabsf(side - corner) > least_height;
            shown = spike ? 255 : hidden ? before : 0;
        }
        u32 after = (before * (256 - lesson) + shown * lesson) >> 8;
        if (after != before) pane.write(stage.evidence, j, u8(after));
        bool pit = (side - centre > least_depth) & (sky - centre > least_depth);
        pane.write(frame.guide_image, j, after > HOT || pit ? blank() : centre);
    }
}
