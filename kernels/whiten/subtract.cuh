// residual = frame - sky - kernel * model
#pragma once
#include "whiten/recipe.cuh"

// Tiled. Reads 8 bytes per pixel and writes 4. A thread's strip shares its reads of shared memory:
// 70 of them feed 196 multiply-adds.
KERNEL whiten_subtract(Frame frame, Whiten stage) {
    if (frame.halted()) return;
    constexpr int SIDE = TILE + 2 * RADIUS;
    __shared__ float model[SIDE][SIDE];
    __shared__ __align__(16) float kernel[TAPS][TAPS + 1];
    Tile tile(frame.width);
    Plane source = frame.plane(stage.model);
    float pixels[STRIP];
    for (int j = 0; j < STRIP; j++) {
        bool modelled = !isnan(source.at(tile.x, tile.y + j));
        float pixel = frame.plane(stage.input).at(tile.x, tile.y + j);
        pixels[j] = modelled ? pixel : blank();
    }
    for_each_in_square<SIDE>([&](int i, int j) {
        model[j][i] = or_zero(source.at(tile.left + i - RADIUS, tile.top + j - RADIUS));
    });
    for_each_in_square<TAPS>([&](int i, int j) { kernel[i][j] = stage.recipe->kernel[j][i]; });
    __syncthreads();

    float predictions[STRIP] = {};
#pragma unroll
    for (int across = 0; across < TAPS; across++) {
        float column[STRIP + 2 * RADIUS];
        for (int j = 0; j < STRIP + 2 * RADIUS; j++) column[j] = model[warp() * STRIP + j][lane() + across];
        for (int down = 0; down < TAPS; down++) {
            for (int j = 0; j < STRIP; j++) predictions[j] += kernel[across][down] * column[j + down];
        }
    }
    MeshStrip sky(frame.sky, tile.x, tile.y);
#pragma unroll
    for (int j = 0; j < STRIP; j++) {
        int x = tile.x, y = tile.y + j;
        if (source.holds(x, y))
            stage.residual[y * frame.width + x] = pixels[j] - sky.at(j).level - predictions[j];
    }
}
