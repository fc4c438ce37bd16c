// Puts a frame into the history.
#pragma once
#include "bend.cuh"
#include "pane.cuh"
#include "whiten/ring.cuh"

// A pane of the ring's columns, so that what is written is aligned, but of the frame's rows.
DEVICE Pane in_frame(Pane pane, const Ring& ring) {
    if (pane.x < ring.width) pane.x = ring.frame_column(pane.x);
    return pane;
}

// Gives a thread's pixels less their sky, each with the prediction in its place if it is excluded.
// Those beyond the frame are left alone.
DEVICE void clean(const Frame& frame, const Whiten& stage, const Ring& ring, const Pane& pane,
                  float (&values)[OWN_ROWS]) {
    u32 masked[OWN_ROWS] = {}, held[OWN_ROWS] = {};
    pane.for_each_own(frame.width, frame.height, [&](int j, int pixel) {
        values[j] = __ldcs(stage.input + pixel), masked[j] = __ldg(frame.mask + pixel);
        held[j] = stage.held[ring.cell(pane.x, pane.y + j)];
    });
    MeshColumn sky(frame.sky, pane.x, pane.y);
    pane.for_each_own(frame.width, frame.height, [&](int j, int pixel) {
        if (isnan(values[j])) values[j] = frame.plane(stage.input).estimate(pane.x, pane.y + j);
        values[j] -= sky.at(j).level;
        if (stage.pass != SEARCH_PASS || !(masked[j] | held[j])) return;
        u32 now_held = stage.held[ring.cell(pane.x, pane.y + j)] = masked[j] ? min(held[j] + 1, 255u) : 0;
        float least = frame.state->cue.opening >= 0 ? 0 : -infinity();
        if (masked[j] && now_held <= stage.hold) values[j] -= fmaxf(or_zero(frame.image[pixel]), least);
    });
}

// Replaces a thread's cells of one slot by `scale` times what `fill(values)` gives, which leaves alone
// those beyond the frame. Reads and writes 8 bytes per cell.
template <class Fill>
DEVICE void replace_slot(const Whiten& stage, const Ring& ring, const Pane& pane, int slot, float scale,
                         Fill fill) {
    int *stored = stage.slots + slot * ring.cells(), old[OWN_ROWS] = {}, sums[OWN_ROWS] = {};
    pane.for_each_own(ring.width, ring.height, [&](int j, int) {
        int cell = ring.cell(pane.x, pane.y + j);
        // A slot is not needed again for many frames, so it need not stay in the cache.
        old[j] = __ldcs(stored + cell), sums[j] = stage.sum[cell];
    });
    float values[OWN_ROWS];
    for (float& value : values) value = blank();
    fill(values);
    pane.for_each_own(ring.width, ring.height, [&](int j, int) {
        int cell = ring.cell(pane.x, pane.y + j), value = quantise(scale * values[j]);
        __stcs(stored + cell, value), stage.sum[cell] = sums[j] + (value - old[j]);
        if ((value != 0) != (old[j] != 0)) stage.count[cell] += value != 0 ? 1 : -1;
    });
}

DEVICE void replace_slot_resampled(const Frame& frame, const Whiten& stage, int slot, Way way, float scale) {
    Ring ring(frame, stage);
    for_each_pane(ring.width, ring.height, [&](int index) {
        Pane pane = in_frame(Pane(ring.width, index), ring);
        replace_slot(stage, ring, pane, slot, scale, [&](float (&values)[OWN_ROWS]) {
#pragma unroll 1
            for (int j = 0; j < min(OWN_ROWS, frame.height - pane.y) && pane.x < frame.width; j++)
                values[j] = resampled(frame, stage.model, way, pane.x, pane.y + j);
        });
    });
}

// In panes of the ring's shape. Reads 14 bytes per cell and writes 8. A bent frame is only cleaned,
// into the model's plane, for `whiten_absorb_bent`.
KERNEL __launch_bounds__(THREADS, 4) whiten_absorb(Frame frame, Whiten stage) {
    Recipe& recipe = *stage.recipe;
    Ring ring(frame, stage);
    Pane pane = in_frame(Pane::upward(ring.width), ring);
    int slot = recipe.slot;
    float quantum = frame.state->cue.reference.quantum;
    bool bent = frame.bent();
    if (frame.halted()) return;
    auto fill = [&](float (&values)[OWN_ROWS]) { clean(frame, stage, ring, pane, values); };
    if (bent) {
        float values[OWN_ROWS] = {};
        fill(values);
        pane.for_each_own(frame.width, frame.height,
                          [&](int j, int pixel) { stage.model[pixel] = values[j]; });
    } else {
        replace_slot(stage, ring, pane, slot, 1 / quantum, fill);
    }
    if (global_thread() == 0) {
        recipe.entries[slot] = {{recipe.fraction[0], recipe.fraction[1]}, frame.state->transparency};
        recipe.head = (slot + 1) % stage.history;
    }
}

// Any grid.
KERNEL whiten_absorb_bent(Frame frame, Whiten stage) {
    if (frame.halted() || !frame.bent()) return;
    replace_slot_resampled(frame, stage, stage.recipe->slot, STRAIGHTEN,
                           1 / frame.state->cue.reference.quantum);
}

// Tiled. With the next kernel, moves one slot onto the frame that is about to become the reference.
KERNEL whiten_lift_slot(Frame frame, Whiten stage) {
    Tile tile(frame.width);
    Ring ring(frame, stage);
    for (int y = tile.y; y < min(tile.y + STRIP, frame.height) && tile.x < frame.width; y++) {
        int stored = stage.slots[stage.moved_slot * ring.cells() + ring.cell(tile.x, y)];
        stage.model[y * frame.width + tile.x] = stored == 0 ? blank() : stored;
    }
}

// Any grid.
KERNEL whiten_rebase_slot(Frame frame, Whiten stage) {
    replace_slot_resampled(frame, stage, stage.moved_slot, BEND, 1);
}
