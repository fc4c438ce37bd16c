// The history: fixed-point planes on a torus that is fixed to the stars.
#pragma once
#include "whiten/recipe.cuh"

constexpr float LARGEST_VALUE = 16777216.0f;

// Maps between the current frame's pixels and the ring's cells.
struct Ring {
    int width, height;
    int left, top;  // the cell of the frame's first pixel

    DEVICE Ring(const Frame& frame, const Whiten& stage)
        : width(frame.width + SLACK),
          height(frame.height + SLACK),
          left(stage.recipe->first_cell[0]),
          top(stage.recipe->first_cell[1]) {}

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
// One thread does both for a cell, so that they can't race.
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

    if (stage.pass == SEARCH_PASS && frame.state->cue.opening >= 0) {
        int* own = stage.slots + recipe.slot * ring.cells();
        for (usize cell = global_thread(); cell < ring.cells(); cell += threads) {
            int column = cell % ring.width, row = cell / ring.width;
            stage.sum[cell] -= own[cell], stage.count[cell] -= own[cell] != 0, own[cell] = 0;
            if (modulo(column - first[0], ring.width) < entering[0] ||
                modulo(row - first[1], ring.height) < entering[1])
                wipe(cell);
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
