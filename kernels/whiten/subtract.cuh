// residual = frame - sky - kernel * model
#pragma once
#include "cell.cuh"
#include "whiten/combine.cuh"

// In panes. Reads 9 bytes per pixel and writes 8, the model among them, and measures the residual's cells.
// A thread's rows share their reads of shared memory: 98 of them feed 392 multiply-adds.
KERNEL __launch_bounds__(THREADS, 4) whiten_subtract(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    using Around = Halo<RADIUS>;
    __shared__ Around::Pixels model;
    __shared__ __align__(16) float kernel[TAPS][TAPS + 1];
    __shared__ PanePixels pixels;
    Pane pane = pane_on_cells(frame, downward());
    float residuals[OWN_ROWS], own[OWN_ROWS], rim[Around::ROUNDS];
    pane.reading(0, [&](auto reader) {
        for (int j = 0; j < OWN_ROWS; j++) residuals[j] = reader.at(stage.input, 0, j);
    });
    bool is_in_ring = (stage.method == MATCHED) & is_mean_in_ring(frame, stage);
    reading_model(frame, stage, is_in_ring, [&](auto model) {
        for (int j = 0; j < OWN_ROWS; j++) own[j] = model(pane.x, pane.y + j);
        for (int round = 0; round < Around::ROUNDS; round++) {
            int2 place = Around::place(round);
            rim[round] = model(pane.left - RADIUS + place.x, pane.top - RADIUS + place.y);
        }
    });
    MeshColumn sky(frame.sky, pane.x, pane.y);
    if (is_halted(frame)) return;

    for_each_in_square<TAPS>([&](int i, int j) { kernel[i][j] = stage.recipe->kernel[j][i]; });
    for (int j = 0; j < OWN_ROWS; j++) {
        model[RADIUS + pane.row + j][RADIUS + pane.column] = or_zero(own[j]);
        residuals[j] = isnan(own[j]) ? blank() : residuals[j] - sky.at(j).level;
        pane.write(stage.model, j, own[j], is_in_ring);
    }
    for (int round = 0; round < Around::ROUNDS; round++) {
        int2 place = Around::place(round);
        if (Around::has(round)) model[place.y][place.x] = or_zero(rim[round]);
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
    measure_pane<MeshKind::Residual>(frame, stage.leftover, pane, pixels);
}
