// Puts a frame into the history.
#pragma once
#include "distortion.cuh"
#include "pane.cuh"
#include "whiten/ring.cuh"

// A pane of the ring's columns, so that what is written is aligned, but of the frame's rows.
DEVICE Pane in_frame(Pane pane, const Ring& ring) {
    if (pane.x < ring.width) pane.x = ring.frame_column(pane.x);
    return pane;
}

// A thread's pixels less their sky, and blank beyond the frame.
DEVICE void clean(const CudaFrame& frame, const Whiten& stage, const Pane& pane, float (&values)[OWN_ROWS]) {
    int seen = pane.x < frame.width ? frame.height - pane.y : 0;
    PixelReader<false> reader = {frame.width, frame.height, pane.x, pane.y};
    for (int j = 0; j < OWN_ROWS; j++) values[j] = reader.at(stage.input, 0, j);
    MeshColumn sky(frame.sky, pane.x, pane.y);
    u32 blanks = 0;
    for (int j = 0; j < OWN_ROWS; j++) blanks |= ((j < seen) & isnan(values[j])) << j;
    for (; blanks; blanks &= blanks - 1) {
        float estimate = image_view(frame, stage.input).estimate(pane.x, pane.y + lowest_bit(blanks));
        for (int j = 0; j < OWN_ROWS; j++) values[j] = j == lowest_bit(blanks) ? estimate : values[j];
    }
    for (int j = 0; j < OWN_ROWS; j++) values[j] = j < seen ? values[j] - sky.at(j).level : blank();
}

// Replaces the `old` value of a slot's cell. A slot is not needed again for many frames, so it need not
// stay in the cache. No other thread has this cell: the sum is atomic only so as not to wait for it.
DEVICE void store(const Whiten& stage, int* slot, u32 cell, int old, float quanta) {
    int value = quantise(quanta);
    __stcs(slot + cell, value);
    asm volatile("red.global.add.s32 [%0], %1;" ::"l"(stage.sum + cell), "r"(value - old) : "memory");
    if ((value != 0) != (old != 0)) stage.count[cell] += value != 0 ? 1 : -1;
}

// For the whole grid, of any size. Fills a slot with `scale` times the model's plane, resampled.
DEVICE void store_resampled(const CudaFrame& frame, const Whiten& stage, int* slot, WarpDirection way,
                            float scale) {
    Ring ring(frame, stage);
    for_each_pane(ring.width, ring.height, [&](const Pane& pane) {
        for_each_own(in_frame(pane, ring), [&](int x, int y) {
            int cell = ring.cell(x, y);
            bool is_seen = x < frame.width && y < frame.height;
            store(stage, slot, cell, slot[cell],
                  is_seen ? scale * resampled(frame, stage.model, way, x, y) : blank());
        });
    });
}

// The frame's way into its slot.
struct Intake {
    Ring ring;
    int* slot;
    float scale;  // to quanta

    DEVICE Intake(const CudaFrame& frame, const Whiten& stage)
        : ring(frame, stage),
          slot(stage.slots + stage.recipe->slot * ring.cells()),
          scale(1 / frame.state->params.reference.quantum) {}
};

// In panes of the ring's shape. Reads 12 bytes per cell and writes 8. It ignores the mask, so that it can run
// beside the later stages; `whiten_amend` follows them. A bent frame waits for that in the model's plane.
KERNEL __launch_bounds__(THREADS, 4) whiten_absorb(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    Recipe& recipe = *stage.recipe;
    auto [ring, slot, scale] = Intake(frame, stage);
    Pane pane = in_frame(Pane(ring.width, ring.height, upward()), ring);
    bool is_distorted = has_distortion(frame);
    if (is_halted(frame)) return;
    if (global_thread() == 0) {
        recipe.entries[recipe.slot] = {{recipe.fraction[0], recipe.fraction[1]}, frame.state->transparency};
        recipe.head = (recipe.slot + 1) % stage.history;
    }
    int first = ring.cell(pane.x, pane.y), old[OWN_ROWS];
    for (int j = 0; j < OWN_ROWS; j++) old[j] = fetch(slot + ring.below(first, j));
    float values[OWN_ROWS];
    clean(frame, stage, pane, values);
    if (is_distorted) {
        for (int j = 0; j < OWN_ROWS; j++) {
            if (j < pane.rows && pane.x < frame.width && pane.y + j < frame.height)
                stage.model[(pane.y + j) * frame.width + pane.x] = values[j];
        }
        return;
    }
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++) {
        if (j < pane.rows) store(stage, slot, ring.below(first, j), old[j], scale * values[j]);
    }
}

// Tiled. With the next kernel, moves one slot onto the frame that is about to become the reference.
KERNEL whiten_lift_slot(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    Tile tile(frame.width);
    Ring ring(frame, stage);
    for (int y = tile.y; y < min(tile.y + STRIP, frame.height) && tile.x < frame.width; y++) {
        int stored = stage.slots[stage.moved_slot * ring.cells() + ring.cell(tile.x, y)];
        stage.model[y * frame.width + tile.x] = stored == 0 ? blank() : stored;
    }
}

// Any grid.
KERNEL whiten_rebase_slot(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    store_resampled(frame, stage, stage.slots + stage.moved_slot * Ring(frame, stage).cells(),
                    WarpDirection::Distort, 1);
}
