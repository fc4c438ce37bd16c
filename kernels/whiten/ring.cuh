// The history: fixed-point planes on a torus that is fixed to the stars.
#pragma once
#include "whiten/recipe.cuh"

constexpr float LARGEST_VALUE = 16777216.0f;

DEVICE int modulo(int value, int length) {
    int rest = value % length;
    return rest < 0 ? rest + length : rest;
}

// Maps between the current frame's pixels and the ring's cells.
struct Ring {
    int width, height;
    int left, top;  // the cell of the frame's first pixel

    DEVICE Ring(const Frame& frame, const Whiten& stage)
        : width(frame.width + SLACK), height(frame.height + SLACK),
          left(modulo(-stage.recipe->offset[0], width)), top(modulo(-stage.recipe->offset[1], height)) {}

    DEVICE usize cells() const { return usize(width) * height; }

    // For 0 <= x < width and 0 <= y < height.
    DEVICE usize cell(int x, int y) const {
        x += left, y += top;
        return usize(y < height ? y : y - height) * width + (x < width ? x : x - width);
    }
};

// Only a blank gives 0.
DEVICE int quantise(float quanta) {
    int rounded = __float2int_rn(clamp(quanta, -LARGEST_VALUE, LARGEST_VALUE));
    return isnan(quanta) ? 0 : rounded == 0 ? 1 : rounded;
}

// Any grid. Wipes the cells that have come into view, and takes an opening frame's own share out.
// Where the two meet they write the same zeros, so an opening frame's thread does both in turn.
KERNEL whiten_uncover(Frame frame, Whiten stage) {
    if (frame.halted()) return;
    const Recipe& recipe = *stage.recipe;
    Ring ring(frame, stage);
    int lengths[] = {ring.width, ring.height}, first[2], entering[2];
    for (int axis = 0; axis < 2; axis++) {
        first[axis] = modulo(min(recipe.window[axis], recipe.last_window[axis]), lengths[axis]);
        entering[axis] = min(abs(recipe.window[axis] - recipe.last_window[axis]), lengths[axis]);
    }
    auto wipe = [&](usize cell) {
        for (int slot = 0; slot < stage.history; slot++) stage.slots[slot * ring.cells() + cell] = 0;
        stage.sum[cell] = stage.count[cell] = stage.held[cell] = 0;
    };
    usize threads = gridDim.x * blockDim.x;

    if (stage.searched && frame.state->cue.opening >= 0) {
        int* own = stage.slots + recipe.slot * ring.cells();
        for (usize cell = global_thread(); cell < ring.cells(); cell += threads) {
            int column = cell % ring.width, row = cell / ring.width;
            stage.sum[cell] -= own[cell], stage.count[cell] -= own[cell] != 0, own[cell] = 0;
            if (modulo(column - first[0], ring.width) < entering[0] || modulo(row - first[1], ring.height) < entering[1]) wipe(cell);
        }
        return;
    }
    for (usize n = global_thread(); n < usize(entering[0]) * ring.height; n += threads) {
        wipe(n / entering[0] * ring.width + (first[0] + n % entering[0]) % ring.width);
    }
    for (usize n = global_thread(); n < usize(entering[1]) * ring.width; n += threads) {
        wipe((first[1] + n / ring.width) % ring.height * ring.width + n % ring.width);
    }
}

// Tiled over the ring's shape, in the frame's coordinates. Reads 15 bytes per cell and writes 8;
// counts and masks seldom change.
KERNEL whiten_absorb(Frame frame, Whiten stage) {
    Ring ring(frame, stage);
    Tile tile(ring.width);
    if (frame.halted() || tile.x >= ring.width) return;
    Recipe& recipe = *stage.recipe;
    if (global_thread() == 0) {
        recipe.entries[recipe.slot] = {{recipe.fraction[0], recipe.fraction[1]}, frame.state->transparency};
        recipe.head = (recipe.slot + 1) % stage.history;
    }
    Plane input = frame.plane(stage.input);
    int* slot = stage.slots + recipe.slot * ring.cells();
    float per_quantum = 1 / frame.state->cue.reference.quantum;

    float pixels[STRIP];
    int old[STRIP], sum[STRIP], held[STRIP], masked[STRIP];
    for (int j = 0; j < STRIP; j++) {
        int x = tile.x, y = min(tile.y + j, ring.height - 1);
        usize cell = ring.cell(x, y);
        old[j] = slot[cell], sum[j] = stage.sum[cell], held[j] = stage.held[cell];
        pixels[j] = input.at_or_blank(x, y);
        masked[j] = input.holds(x, y) && frame.mask[y * frame.width + x];
    }
#pragma unroll
    for (int j = 0; j < STRIP; j++) {
        int x = tile.x, y = tile.y + j, value = 0;
        if (y >= ring.height) break;
        usize cell = ring.cell(x, y);
        if (input.holds(x, y)) {
            float pixel = isnan(pixels[j]) ? input.estimate(x, y) : pixels[j];
            value = quantise((pixel - frame.sky.at(x, y).level) * per_quantum);
            int now_held = masked[j] ? min(held[j] + 1, 255) : 0;
            if (stage.searched && now_held != held[j]) stage.held[cell] = now_held;
            if (stage.searched && masked[j] && now_held <= stage.hold) {
                float residual = frame.image[y * frame.width + x];
                if (!isnan(residual)) value = quantise(value - residual * per_quantum);
            }
        }
        slot[cell] = value, stage.sum[cell] = sum[j] + (value - old[j]);
        if ((value != 0) != (old[j] != 0)) stage.count[cell] += value != 0 ? 1 : -1;
    }
}
