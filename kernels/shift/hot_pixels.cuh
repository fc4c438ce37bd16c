// Learns and blanks hot pixels.
#pragma once
#include "pane.cuh"
#include "samples.cuh"
#include "shift/stage.cuh"

constexpr float SPIKE_SIGMA = 3.0f;
constexpr float SPREAD_SHARE = 0.5f;
constexpr float SHARPEST_STAR = 0.6f;
constexpr float PIT_SIGMA = 25.0f;
constexpr u32 HOT = 128;

DEVICE float middle_two(float a, float b, float c, float d) {
    return 0.5f * (fmaxf(fminf(a, b), fminf(c, d)) + fminf(fmaxf(a, b), fmaxf(c, d)));
}

// In panes. It decodes the frame on the way: of 16-bit samples, it reads 3 bytes per pixel and writes 4.
KERNEL __launch_bounds__(THREADS, 6) shift_hot_pixels(CudaFrame frame, Shift stage) {
    wait_for_previous_kernel();
    using Around = Halo<1>;
    static_assert(Around::ROUNDS == 1);
    __shared__ Around::Pixels pixels;
    Pane pane(frame, upward());
    RawSamples samples = samples_of(frame);
    u32 evidence[OWN_ROWS];
    int2 place = Around::place(0);
    float own[OWN_ROWS], rim;
    pane.reading(1, [&](auto reader) {
        for (int j = 0; j < OWN_ROWS; j++) evidence[j] = reader.at(stage.evidence, 0, j);
        with_plane(samples, [&](auto plane) {
            rim = sample_at(samples, reader, plane, place.x - 1 - pane.column, place.y - 1 - pane.row);
            for (int j = 0; j < OWN_ROWS; j++) own[j] = sample_at(samples, reader, plane, 0, j);
        });
    });
    for (int j = 0; j < OWN_ROWS; j++) pixels[1 + pane.row + j][1 + pane.column] = own[j];
    if (Around::has(0)) pixels[place.y][place.x] = rim;
    __syncthreads();
    if (is_halted(frame)) return;

    const FrameState& state = *frame.state;
    float fall = __expf(-0.5f * reciprocal(square(fmaxf(state.params.reference.star_sigma, SHARPEST_STAR))));
    float most_spread = SPREAD_SHARE * fall * reciprocal(1 + fall), least_height = SPIKE_SIGMA * state.noise;
    float sky = state.sky, least_depth = PIT_SIGMA * state.noise;
    u32 hot_pixel_weight = state.params.hot_pixel_weight;
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++) {
        auto near = [&](int down) { return &pixels[pane.row + j + down][pane.column]; };
        const float *above = near(0), *row = near(1), *below = near(2);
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
        u32 after = (before * (256 - hot_pixel_weight) + shown * hot_pixel_weight) >> 8;
        pane.write(stage.evidence, j, after, after != before);
        bool pit = (side - centre > least_depth) & (sky - centre > least_depth);
        pane.write(frame.registration_image, j, after > HOT || pit ? blank() : centre);
    }
}
