// The history: fixed-point planes on a torus that is fixed to the stars.
#pragma once
#include "generated/whiten_history.cuh"
#include "whiten/model.cuh"

// Maps between the current frame's pixels and the history's cells.
struct HistoryMap {
    int width, height;
    int left, top;  // the cell of the frame's first pixel

    DEVICE HistoryMap(const CudaFrame& frame, const WhitenKernelArgs& stage)
        : width(frame.width + HISTORY_MARGIN),
          height(frame.height + HISTORY_MARGIN),
          left(stage.model->first_cell[0]),
          top(stage.model->first_cell[1]) {}

    DEVICE usize cells() const { return usize(width) * height; }

    // For 0 <= x < width and 0 <= y < height.
    DEVICE int cell(int x, int y) const {
        return wrapped(y + top, height) * width + wrapped(x + left, width);
    }

    // The cell some rows below another.
    DEVICE int below(int cell, int rows) const { return wrapped(cell + rows * width, width * height); }

    // The frame's column that a column of the history holds. It may lie beyond the frame.
    DEVICE int frame_column(int column) const { return wrapped(column + width - left, width); }
    DEVICE int frame_row(int row) const { return wrapped(row + height - top, height); }

    // Wraps an index that is below twice the length. Below the length, the unsigned difference is huge.
    DEVICE static int wrapped(u32 place, u32 length) { return min(place, place - length); }
};

// What the value of a single frame stands for. A blank gives less than one.
DEVICE float float_quanta_of(u32 stored) {
    return __uint_as_float((((stored & 0x7fff) << DROPPED_BITS) + STORED_BIAS) | stored >> 15 << 31);
}

// The same as a whole number; 0 for a blank.
DEVICE int quanta_of(u32 stored) { return __float2int_rz(float_quanta_of(stored)); }

// The frames of one slot at a cell.
struct SlotSum {
    float quanta;
    u32 frames;

    DEVICE static SlotSum of(u32 stored, u32 count_mask) {
        return {stored ? float_quanta_of(stored & ~count_mask) : 0, (stored & count_mask) + (stored != 0)};
    }

    // Rounds it, a whole number, to what a slot stores. Only the sum of no frames gives 0.
    DEVICE u32 stored(u32 count_mask) const {
        u32 bits = __float_as_uint(fmaxf(fabsf(quanta), 1));
        u32 magnitude = (bits - STORED_BIAS + ((count_mask + 1) << (DROPPED_BITS - 1))) >> DROPPED_BITS;
        return frames == 0 ? 0
                           : (magnitude & ~count_mask) | (frames - 1) | __float_as_uint(quanta) >> 31 << 15;
    }
};

// The star coordinates of the history's first column or row, before and with this frame.
struct HistoryWindow {
    int before, now, length;

    DEVICE HistoryWindow(const CudaFrame& frame, const TemplateModel& model, int axis) {
        int offset = __double2int_rn(frame.state->pose[axis]);
        before = model.window[axis], now = clamp(before, -offset - HISTORY_MARGIN, -offset);
        length = (axis ? frame.height : frame.width) + HISTORY_MARGIN;
    }

    // The columns or rows that it moves onto.
    DEVICE int first() const { return modulo(min(before, now), length); }
    DEVICE int entering() const { return min(abs(now - before), length); }
    DEVICE bool enters(int line) const { return modulo(line - first(), length) < entering(); }
};

// The whole grid calls it. Clears the cells that have come into view, and empties a slot unless that is -1.
// One thread does both for a cell, so that they can't race.
DEVICE void clear_new_cells(const WhitenKernelArgs& stage, const HistoryWindow& across,
                            const HistoryWindow& down, int emptied_slot) {
    u32 width = across.length, height = down.length, threads = gridDim.x * blockDim.x;
    usize cells = width * height;
    auto clear = [&](u32 cell) {
        for (int slot = 0; slot < stage.slot_count; slot++) stage.slots[slot * cells + cell] = 0;
        stage.sum[cell] = stage.count[cell] = stage.masked_frames[cell] = 0;
    };
    if (emptied_slot >= 0) {
        u16* stored = stage.slots + emptied_slot * cells;
        for (u32 cell = global_thread(); cell < cells; cell += threads) {
            stage.sum[cell] -= quanta_of(stored[cell]), stage.count[cell] -= stored[cell] != 0;
            stored[cell] = 0;
            if (across.enters(cell % width) || down.enters(cell / width)) clear(cell);
        }
        return;
    }
    for (u32 n = global_thread(); n < across.entering() * height; n += threads)
        clear(n / across.entering() * width + (across.first() + n % across.entering()) % width);
    for (u32 n = global_thread(); n < down.entering() * width; n += threads)
        clear((down.first() + n / width) % height * width + n % width);
}

// Any grid. Positions the frame in the history, and starts its model.
KERNEL whiten_begin(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    TemplateModel& model = *stage.model;
    HistoryWindow across(frame, model, 0), down(frame, model, 1);
    int emptied_slot = stage.pass == Pass::Search ? frame.state->params.warm_up : -1;
    if (is_halted(frame)) return;
    if (WhitenCounters& done = *stage.counters; global_thread() == 0)
        done.averaged = done.scanned = done.cloud_measured = done.cloud_subtracted = done.rows_levelled =
            done.columns_levelled = done.remeasured = {};
    if (blockIdx.x == 0) begin_model(frame, stage);
    if (emptied_slot < 0 && across.now == across.before && down.now == down.before) return;
    clear_new_cells(stage, across, down, emptied_slot);
    // The window is moved by the last block, when all have seen where it was.
    __syncthreads();
    if (threadIdx.x == 0 && atomicInc(&stage.counters->begun, gridDim.x - 1) == gridDim.x - 1)
        model.window[0] = across.now, model.window[1] = down.now;
}
