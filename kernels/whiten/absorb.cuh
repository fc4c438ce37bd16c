// Puts a frame into the history.
#pragma once
#include "bend.cuh"
#include "whiten/ring.cuh"

// A pixel of the frame on its way into the history. Loading and cleaning are apart, so that a
// thread can have a whole strip's loads in flight.
struct Intake {
    float pixel;
    int masked, held;

    DEVICE static Intake load(const Frame& frame, const Whiten& stage, const Ring& ring, int x, int y) {
        x = min(x, frame.width - 1), y = min(y, frame.height - 1);
        return {__ldg(stage.input + y * frame.width + x), __ldg(frame.mask + y * frame.width + x),
                stage.held[ring.cell(x, y)]};
    }

    // The pixel less its sky, with the prediction in its place if it is excluded.
    DEVICE float clean(const Frame& frame, const Whiten& stage, const Ring& ring, int x, int y,
                       float sky) const {
        float value = (isnan(pixel) ? frame.plane(stage.input).estimate(x, y) : pixel) - sky;
        if (stage.pass != SEARCH_PASS || !(masked | held)) return value;
        int now_held = stage.held[ring.cell(x, y)] = masked ? min(held + 1, 255) : 0;
        float least = frame.state->cue.opening >= 0 ? 0 : -infinity();
        return masked && now_held <= stage.hold
                   ? value - fmaxf(or_zero(frame.image[y * frame.width + x]), least)
                   : value;
    }
};

// Calls `store(j, value)` for the pixels of a thread's strip that lie within the frame.
template <class Store>
DEVICE void clean_strip(const Frame& frame, const Whiten& stage, const Ring& ring, const Tile& tile,
                        Store store) {
    Intake intakes[STRIP];
    for (int j = 0; j < STRIP; j++) intakes[j] = Intake::load(frame, stage, ring, tile.x, tile.y + j);
    MeshStrip sky(frame.sky, tile.x, tile.y);
#pragma unroll
    for (int j = 0; j < STRIP; j++) {
        if (tile.x < frame.width && tile.y + j < frame.height) {
            store(j, intakes[j].clean(frame, stage, ring, tile.x, tile.y + j, sky.at(j).level));
        }
    }
}

// Tiled over the ring's shape, in the frame's coordinates. `fill(tile, ring, quanta)` gives the
// strip's new values, and leaves alone those beyond the frame. Reads and writes 8 bytes per cell.
template <class Fill>
DEVICE void replace_slot(const Frame& frame, const Whiten& stage, int slot, int tile_index, Fill fill) {
    Ring ring(frame, stage);
    Tile tile(ring.width, tile_index);
    if (tile.x >= ring.width) return;
    int* stored = stage.slots + slot * ring.cells();
    int old[STRIP], sum[STRIP];
    float quanta[STRIP];
    for (int j = 0; j < STRIP; j++) {
        usize cell = ring.cell(tile.x, min(tile.y + j, ring.height - 1));
        old[j] = stored[cell], sum[j] = stage.sum[cell], quanta[j] = blank();
    }
    fill(tile, ring, quanta);
#pragma unroll
    for (int j = 0; j < STRIP; j++) {
        if (tile.y + j >= ring.height) break;
        usize cell = ring.cell(tile.x, tile.y + j);
        int value = quantise(quanta[j]);
        stored[cell] = value, stage.sum[cell] = sum[j] + (value - old[j]);
        if ((value != 0) != (old[j] != 0)) stage.count[cell] += value != 0 ? 1 : -1;
    }
}

DEVICE void replace_slot_resampled(const Frame& frame, const Whiten& stage, int slot, Way way, float scale) {
    for_each_tile(frame.width + SLACK, frame.height + SLACK, [&](int tile_index) {
        replace_slot(frame, stage, slot, tile_index,
                     [&](const Tile& tile, const Ring&, float (&quanta)[STRIP]) {
                         for (int j = 0; j < STRIP; j++) {
                             if (tile.x >= frame.width || tile.y + j >= frame.height) break;
                             quanta[j] = scale * resampled(frame, stage.model, way, tile.x, tile.y + j);
                         }
                     });
    });
}

// Tiled over the ring's shape. Reads 14 bytes per cell and writes 8. A bent frame is only cleaned,
// into the model's plane, for `whiten_absorb_bent`.
KERNEL whiten_absorb(Frame frame, Whiten stage) {
    if (frame.halted()) return;
    Recipe& recipe = *stage.recipe;
    if (global_thread() == 0) {
        recipe.entries[recipe.slot] = {{recipe.fraction[0], recipe.fraction[1]}, frame.state->transparency};
        recipe.head = (recipe.slot + 1) % stage.history;
    }
    if (frame.bent()) {
        Ring ring(frame, stage);
        Tile tile(ring.width);
        clean_strip(frame, stage, ring, tile,
                    [&](int j, float value) { stage.model[(tile.y + j) * frame.width + tile.x] = value; });
        return;
    }
    float per_quantum = 1 / frame.state->cue.reference.quantum;
    replace_slot(frame, stage, recipe.slot, blockIdx.x,
                 [&](const Tile& tile, const Ring& ring, float (&quanta)[STRIP]) {
                     clean_strip(frame, stage, ring, tile,
                                 [&](int j, float value) { quanta[j] = value * per_quantum; });
                 });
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
