// One image of the history, in the frame's own pixel grid.
#pragma once
#include "bend.cuh"
#include "whiten/ring.cuh"

// For a bent frame it passes through the residual's plane, which is still free, and `whiten_bend`.
DEVICE float* combined(const Frame& frame, const Whiten& stage) {
    return frame.bent() ? stage.residual : stage.model;
}

// In quanta, without the resting slots.
DEVICE float mean_awake(const Whiten& stage, const Ring& ring, usize cell) {
    int sum = stage.sum[cell], count = stage.count[cell];
    for (int slot : stage.recipe->resting) {
        int value = slot >= 0 ? stage.slots[slot * ring.cells() + cell] : 0;
        sum -= value, count -= value != 0;
    }
    return count > 0 ? __fdividef(sum, count) : blank();
}

// Tiled. Reads 5 bytes per pixel and writes 4, whatever the history's length.
KERNEL whiten_mean(Frame frame, Whiten stage) {
    Tile tile(frame.width);
    if (frame.halted() || tile.x >= frame.width) return;
    Ring ring(frame, stage);
    float quantum = frame.state->cue.reference.quantum, means[STRIP];
    for (int j = 0; j < STRIP; j++)
        means[j] = quantum * mean_awake(stage, ring, ring.cell(tile.x, tile.y + j));
    float* model = combined(frame, stage);
    for (int j = 0; j < STRIP && tile.y + j < frame.height; j++)
        model[(tile.y + j) * frame.width + tile.x] = means[j];
}

// Tiled. Reads every slot. One that is blank at a pixel takes the others' mean there.
KERNEL whiten_weighted(Frame frame, Whiten stage) {
    Tile tile(frame.width);
    if (frame.halted() || tile.x >= frame.width) return;
    Ring ring(frame, stage);
    for (int y = tile.y; y < min(tile.y + STRIP, frame.height); y++) {
        usize cell = ring.cell(tile.x, y);
        float mean = mean_awake(stage, ring, cell), sum = 0;
#pragma unroll 8
        for (int slot = 0; slot < stage.history; slot++) {
            int value = stage.slots[slot * ring.cells() + cell];
            if (stage.recipe->uses(slot)) sum += stage.recipe->weights[slot] * (value == 0 ? mean : value);
        }
        combined(frame, stage)[y * frame.width + tile.x] =
            isnan(mean) ? blank() : frame.state->cue.reference.quantum * sum;
    }
}

DEVICE float median_of(const float* values, int length) {
    int known = 0;
    for (int n = 0; n < length; n++) known += !isnan(values[n]);
    float lower = blank(), upper = blank();
    for (int n = 0; n < length; n++) {
        int below = 0;
        for (int other = 0; other < length; other++) below += values[other] < values[n];
        if (2 * below < known) lower = fmaxf(lower, values[n]);
        if (2 * below <= known) upper = fmaxf(upper, values[n]);
    }
    return 0.5f * (lower + upper);
}

// Tiled. Moves each slot's tile onto the frame through shared memory, then ranks every pixel's values.
KERNEL whiten_median(Frame frame, Whiten stage) {
    if (frame.halted()) return;
    constexpr int SIDE = TILE + 2 * RADIUS;
    __shared__ float stored[SIDE][SIDE], taps[MAX_HISTORY][2][TAPS];
    const Recipe& recipe = *stage.recipe;
    Tile tile(frame.width);
    Ring ring(frame, stage);
    for (int n = threadIdx.x; n < stage.history * 2 * TAPS; n += THREADS) {
        int slot = n / (2 * TAPS), axis = n / TAPS % 2;
        taps[slot][axis][n % TAPS] = lanczos(recipe.lag(slot, axis), n % TAPS);
    }
    float aligned[STRIP][MAX_HISTORY];
    int frames = 0;
    for (int slot = 0; slot < stage.history; slot++) {
        if (!recipe.uses(slot)) continue;
        __syncthreads();
        for_each_in_square<SIDE>([&](int i, int j) {
            int x = clamp(tile.left + i - RADIUS, 0, frame.width - 1),
                y = clamp(tile.top + j - RADIUS, 0, frame.height - 1);
            stored[j][i] = stage.slots[slot * ring.cells() + ring.cell(x, y)];
        });
        __syncthreads();
        float rows[STRIP + 2 * RADIUS] = {};
        for (int j = 0; j < STRIP + 2 * RADIUS; j++) {
            for (int tap = 0; tap < TAPS; tap++)
                rows[j] += taps[slot][0][tap] * stored[warp() * STRIP + j][lane() + tap];
        }
        for (int j = 0; j < STRIP; j++) {
            float sum = 0;
            for (int tap = 0; tap < TAPS; tap++) sum += taps[slot][1][tap] * rows[j + tap];
            aligned[j][frames] = stored[warp() * STRIP + j + RADIUS][lane() + RADIUS] == 0 ? blank() : sum;
        }
        frames++;
    }
    for (int j = 0; j < STRIP && tile.x < frame.width && tile.y + j < frame.height; j++) {
        combined(frame, stage)[(tile.y + j) * frame.width + tile.x] =
            frame.state->cue.reference.quantum * median_of(aligned[j], frames);
    }
}

// Any grid.
KERNEL whiten_bend(Frame frame, Whiten stage) {
    if (frame.halted() || !frame.bent()) return;
    for_each_tile(frame.width, frame.height, [&](int index) {
        Tile tile(frame.width, index);
        for (int y = tile.y; y < min(tile.y + STRIP, frame.height) && tile.x < frame.width; y++) {
            stage.model[y * frame.width + tile.x] = resampled(frame, stage.residual, BEND, tile.x, y);
        }
    });
}
