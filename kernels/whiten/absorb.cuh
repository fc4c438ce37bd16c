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

// A pixel less its sky, with the prediction in its place if it is excluded. Once per pixel and frame.
DEVICE float clean(const Frame& frame, const Whiten& stage, const Ring& ring, int x, int y) {
    int pixel = y * frame.width + x;
    u8& held = stage.held[ring.cell(x, y)];
    u32 now_held = frame.mask[pixel] ? min(held + 1, 255) : 0;
    float excess = fmaxf(or_zero(frame.image[pixel]), frame.state->cue.opening >= 0 ? 0 : -infinity());
    float value = frame.plane(stage.input).patched(x, y) - frame.sky.at(x, y).level;
    if (stage.pass != SEARCH_PASS) return value;
    held = now_held;
    return now_held > 0 && now_held <= stage.hold ? value - excess : value;
}

// One cell of one slot, as it was when this was made.
struct Stored {
    int old, sum;

    // A slot is not needed again for many frames, so it need not stay in the cache.
    DEVICE static Stored load(const Whiten& stage, const int* slot, int cell) {
        return {__ldcs(slot + cell), fetch(stage.sum + cell)};
    }

    DEVICE void replace(const Whiten& stage, int* slot, int cell, float quanta) const {
        int value = quantise(quanta);
        __stcs(slot + cell, value), stage.sum[cell] = sum + (value - old);
        if ((value != 0) != (old != 0)) stage.count[cell] += value != 0 ? 1 : -1;
    }
};

// Fills a pane of a slot with `scale` times the model's plane, resampled.
DEVICE void store_resampled(const Frame& frame, const Whiten& stage, const Ring& ring, const Pane& pane,
                            int* slot, Way way, float scale) {
    for_each_own(pane, [&](int x, int y) {
        Stored stored = Stored::load(stage, slot, ring.cell(x, y));
        bool is_seen = x < frame.width && y < frame.height;
        stored.replace(stage, slot, ring.cell(x, y),
                       is_seen ? scale * resampled(frame, stage.model, way, x, y) : blank());
    });
}

// The same with the frame itself. The few pixels that are blank or masked are left for last.
DEVICE void store_frame(const Frame& frame, const Whiten& stage, const Ring& ring, const Pane& pane,
                        int* slot, float scale) {
    int first = ring.cell(pane.x, pane.y), seen = pane.x < frame.width ? frame.height - pane.y : 0;
    Reader<false> reader = {frame.width, frame.height, pane.x, pane.y};
    Stored stored[OWN_ROWS];
    float values[OWN_ROWS];
    u32 marks[OWN_ROWS], rare = 0;
    for (int j = 0; j < OWN_ROWS; j++) {
        stored[j] = Stored::load(stage, slot, ring.below(first, j)), values[j] = reader.at(stage.input, 0, j);
        marks[j] = reader.at(frame.mask, 0, j) | fetch(stage.held + ring.below(first, j));
    }
    MeshColumn sky(frame.sky, pane.x, pane.y);
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++) {
        bool is_rare = (j < seen) & (isnan(values[j]) | (marks[j] != 0));
        float value = j < seen ? values[j] - sky.at(j).level : blank();
        if (j < pane.rows && !is_rare) stored[j].replace(stage, slot, ring.below(first, j), scale * value);
        rare |= is_rare << j;
    }
    for (; rare; rare &= rare - 1) {
        int y = pane.y + lowest_bit(rare), cell = ring.cell(pane.x, y);
        Stored::load(stage, slot, cell)
            .replace(stage, slot, cell, scale * clean(frame, stage, ring, pane.x, y));
    }
}

// In panes of the ring's shape. Reads 14 bytes per cell and writes 8. A bent frame passes through the
// model's plane.
KERNEL __launch_bounds__(THREADS, 4) whiten_absorb(Frame frame, Whiten stage) {
    Recipe& recipe = *stage.recipe;
    Ring ring(frame, stage);
    Pane pane = in_frame(Pane(ring.width, ring.height, upward()), ring);
    int* slot = stage.slots + recipe.slot * ring.cells();
    float scale = 1 / frame.state->cue.reference.quantum;
    bool bent = frame.bent();
    if (frame.halted()) return;
    if (global_thread() == 0) {
        recipe.entries[recipe.slot] = {{recipe.fraction[0], recipe.fraction[1]}, frame.state->transparency};
        recipe.head = (recipe.slot + 1) % stage.history;
    }
    if (!bent) return store_frame(frame, stage, ring, pane, slot, scale);
    finish_each_pane(frame, stage.tallies->cleaned, [&](const Pane& part) {
        for_each_own(
            part, [&](int x, int y) { stage.model[y * frame.width + x] = clean(frame, stage, ring, x, y); });
    });
    store_resampled(frame, stage, ring, pane, slot, STRAIGHTEN, scale);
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
    Ring ring(frame, stage);
    for_each_pane(ring.width, ring.height, [&](const Pane& pane) {
        store_resampled(frame, stage, ring, in_frame(pane, ring),
                        stage.slots + stage.moved_slot * ring.cells(), BEND, 1);
    });
}
