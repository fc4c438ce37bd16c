// The history: fixed-point planes on a torus that is fixed to the stars.
#pragma once
#include "whiten/recipe.cuh"

constexpr float LARGEST_VALUE = 16777216.0f;

// Maps between the current frame's pixels and the ring's cells.
struct Ring {
    int width, height;
    int left, top;  // the cell of the frame's first pixel

    DEVICE Ring(const CudaFrame& frame, const Whiten& stage)
        : width(frame.width + SLACK),
          height(frame.height + SLACK),
          left(stage.recipe->first_cell[0]),
          top(stage.recipe->first_cell[1]) {}

    DEVICE usize cells() const { return usize(width) * height; }

    // For 0 <= x < width and 0 <= y < height.
    DEVICE int cell(int x, int y) const {
        return wrapped(y + top, height) * width + wrapped(x + left, width);
    }

    // The cell some rows below another.
    DEVICE int below(int cell, int rows) const { return wrapped(cell + rows * width, width * height); }

    // The frame's column that one of the ring's holds. It may lie beyond the frame.
    DEVICE int frame_column(int column) const { return wrapped(column + width - left, width); }
    DEVICE int frame_row(int row) const { return wrapped(row + height - top, height); }

    // For less than twice the length. Below the length, the unsigned difference is huge.
    DEVICE static int wrapped(u32 place, u32 length) { return min(place, place - length); }
};

// Only a blank gives 0.
DEVICE int quantise(float quanta) {
    int rounded = __float2int_rn(clamp(quanta, -LARGEST_VALUE, LARGEST_VALUE));
    return isnan(quanta) ? 0 : rounded == 0 ? 1 : rounded;
}

// The star coordinates of the ring's first column or row, before and with this frame.
struct Window {
    int before, now, length;

    DEVICE Window(const CudaFrame& frame, const Recipe& recipe, int axis) {
        int offset = __double2int_rn(frame.state->pose[axis]);
        before = recipe.window[axis], now = clamp(before, -offset - SLACK, -offset);
        length = (axis ? frame.height : frame.width) + SLACK;
    }

    // The columns or rows that it moves onto.
    DEVICE int first() const { return modulo(min(before, now), length); }
    DEVICE int entering() const { return min(abs(now - before), length); }
    DEVICE bool enters(int line) const { return modulo(line - first(), length) < entering(); }
};

// For the whole grid. Wipes the cells that have come into view, and takes the slot `own` out if there
// is one. One thread does both for a cell, so that they can't race.
DEVICE void uncover(const Whiten& stage, const Window& across, const Window& down, int own) {
    u32 width = across.length, height = down.length, threads = gridDim.x * blockDim.x;
    usize cells = width * height;
    auto wipe = [&](u32 cell) {
        for (int slot = 0; slot < stage.history; slot++) stage.slots[slot * cells + cell] = 0;
        stage.sum[cell] = stage.count[cell] = stage.held[cell] = 0;
    };
    if (own >= 0) {
        int* stored = stage.slots + own * cells;
        for (u32 cell = global_thread(); cell < cells; cell += threads) {
            stage.sum[cell] -= stored[cell], stage.count[cell] -= stored[cell] != 0, stored[cell] = 0;
            if (across.enters(cell % width) || down.enters(cell / width)) wipe(cell);
        }
        return;
    }
    for (u32 n = global_thread(); n < across.entering() * height; n += threads)
        wipe(n / across.entering() * width + (across.first() + n % across.entering()) % width);
    for (u32 n = global_thread(); n < down.entering() * width; n += threads)
        wipe((down.first() + n / width) % height * width + n % width);
}

// Any grid. Places the frame in the ring.
KERNEL whiten_begin(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    Recipe& recipe = *stage.recipe;
    Window across(frame, recipe, 0), down(frame, recipe, 1);
    int own = stage.pass == Pass::Search ? frame.state->params.warm_up : -1;
    if (is_halted(frame)) return;
    if (global_thread() == 0) stage.tallies->combined = stage.tallies->amended = {};
    if (blockIdx.x == 0) write_recipe(frame, stage);
    if (own < 0 && across.now == across.before && down.now == down.before) return;
    uncover(stage, across, down, own);
    // The window is moved by the last block, when all have seen where it was.
    __syncthreads();
    if (threadIdx.x == 0 && atomicInc(&stage.tallies->begun, gridDim.x - 1) == gridDim.x - 1)
        recipe.window[0] = across.now, recipe.window[1] = down.now;
}
