// residual = frame - sky - kernel * model
#pragma once
#include "cell.cuh"
#include "whiten/combine.cuh"

constexpr int RIMMED_WIDTH = PANE_WIDTH + 2 * RADIUS;
constexpr int RIMMED_HEIGHT = PANE_HEIGHT + 2 * RADIUS;
constexpr int RIM = RIMMED_WIDTH * RIMMED_HEIGHT - PANE_WIDTH * PANE_HEIGHT;

// Where the n-th pixel of the rim around a pane is: first those above and below it, then those beside.
DEVICE int2 rim_place(u32 n) {
    constexpr u32 ACROSS = 2 * RADIUS * PANE_WIDTH;
    auto past = [](int place, int length) { return place < RADIUS ? place : place + length; };
    if (n < ACROSS) return {int(RADIUS + n % PANE_WIDTH), past(n / PANE_WIDTH, PANE_HEIGHT)};
    return {past((n - ACROSS) % (2 * RADIUS), PANE_WIDTH), int((n - ACROSS) / (2 * RADIUS))};
}

// In panes. Reads 9 bytes per pixel and writes 8, the model among them, and measures the residual's cells.
// A thread's rows share their reads of shared memory: 98 of them feed 392 multiply-adds.
KERNEL __launch_bounds__(THREADS, 5) whiten_subtract(Frame frame, Whiten stage) {
    constexpr int RIM_ROUNDS = (RIM + THREADS - 1) / THREADS;
    __shared__ float model[RIMMED_HEIGHT][RIMMED_WIDTH];
    __shared__ __align__(16) float kernel[TAPS][TAPS + 1];
    __shared__ PanePixels pixels;
    Pane pane = pane_on_cells(frame, downward());
    float residuals[OWN_ROWS], own[OWN_ROWS], rim[RIM_ROUNDS];
    pane.reading(0, [&](auto reader) {
        for (int j = 0; j < OWN_ROWS; j++) residuals[j] = reader.at(stage.input, 0, j);
    });
    bool is_in_ring = (stage.method == MATCHED) & is_mean_in_ring(frame, stage);
    reading_model(frame, stage, is_in_ring, [&](auto model) {
        for (int j = 0; j < OWN_ROWS; j++) own[j] = model(pane.x, pane.y + j);
        for (int round = 0; round < RIM_ROUNDS; round++) {
            int2 place = rim_place(min(round * THREADS + threadIdx.x, RIM - 1));
            rim[round] = model(pane.left - RADIUS + place.x, pane.top - RADIUS + place.y);
        }
    });
    MeshColumn sky(frame.sky, pane.x, pane.y);
    if (frame.halted()) return;

    for_each_in_square<TAPS>([&](int i, int j) { kernel[i][j] = stage.recipe->kernel[j][i]; });
    for (int j = 0; j < OWN_ROWS; j++) {
        model[RADIUS + pane.row + j][RADIUS + pane.column] = or_zero(own[j]);
        residuals[j] = isnan(own[j]) ? blank() : residuals[j] - sky.at(j).level;
        if (is_in_ring) pane.write(stage.model, j, own[j]);
    }
    for (int round = 0; round < RIM_ROUNDS; round++) {
        int2 place = rim_place(round * THREADS + threadIdx.x);
        if (round * THREADS + threadIdx.x < RIM) model[place.y][place.x] = or_zero(rim[round]);
    }
    __syncthreads();

#pragma unroll
    for (int across = 0; across < TAPS; across++) {
        float column[OWN_ROWS + 2 * RADIUS];
        for (int j = 0; j < OWN_ROWS + 2 * RADIUS; j++) column[j] = model[pane.row + j][pane.column + across];
        for (int down = 0; down < TAPS; down++) {
            for (int j = 0; j < OWN_ROWS; j++) residuals[j] -= kernel[across][down] * column[j + down];
        }
    }
    for (int j = 0; j < OWN_ROWS; j++)
        pane.write(stage.residual, j, pixels[pane.row + j][pane.column] = residuals[j]);
    __syncthreads();
    measure_pane<RESIDUAL>(frame, stage.leftover, pane, pixels);
}
