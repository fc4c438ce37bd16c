// One image of the history, in the frame's own pixel grid.
#pragma once
#include "distortion.cuh"
#include "pane.cuh"
#include "whiten/ring.cuh"

// For a bent frame it passes through the residual's plane, which is still free, and `bend_model`.
DEVICE float* combined(const CudaFrame& frame, const Whiten& stage) {
    return has_distortion(frame) ? stage.residual : stage.model;
}

// The history at one cell.
struct Total {
    int sum, count;

    DEVICE static Total load(const Whiten& stage, int cell) {
        return {load_read_only(stage.sum + cell), load_read_only(stage.count + cell)};
    }

    // Takes the resting slots out.
    DEVICE Total awake(const Whiten& stage, const Ring& ring, int cell) const {
        Total rest = *this;
        for (int slot : stage.recipe->resting) {
            int value = slot >= 0 ? stage.slots[slot * ring.cells() + cell] : 0;
            rest.sum -= value, rest.count -= value != 0;
        }
        return rest;
    }

    // In quanta. An empty cell gives 0 times infinity, which is blank.
    DEVICE float mean() const { return sum * reciprocal(float(count)); }
};

// Whether the mean needs no plane of its own, but can be read from the ring. So it is for most frames.
DEVICE bool is_mean_in_ring(const CudaFrame& frame, const Whiten& stage) {
    return !has_distortion(frame) & (max(stage.recipe->resting[0], stage.recipe->resting[1]) < 0);
}

// Calls `read(model)` with a function that gives the model at a pixel, or at the nearest in the frame.
template <class Read>
DEVICE void reading_model(const CudaFrame& frame, const Whiten& stage, bool is_in_ring, Read read) {
    Ring ring(frame, stage);
    float quantum = frame.state->params.reference.quantum;
    if (!is_in_ring) return read([&](int x, int y) { return image_view(frame, stage.model).at(x, y); });
    read([&](int x, int y) {
        int cell = ring.cell(clamp(x, 0, frame.width - 1), clamp(y, 0, frame.height - 1));
        return quantum * Total::load(stage, cell).mean();
    });
}

DEVICE void bend_model(const CudaFrame& frame, const Whiten& stage) {
    for_each_pane(frame.width, frame.height, [&](const Pane& pane) {
        for_each_own(pane, [&](int x, int y) {
            stage.model[y * frame.width + x] = resampled(frame, stage.residual, WarpDirection::Distort, x, y);
        });
    });
}

// The mean of the slots that are awake, before any bend.
DEVICE float mean_at(const CudaFrame& frame, const Whiten& stage, const Ring& ring, int cell) {
    return frame.state->params.reference.quantum * Total::load(stage, cell).awake(stage, ring, cell).mean();
}

// For the whole grid, of any size. Its cost does not depend on the history's length.
DEVICE void write_mean(const CudaFrame& frame, const Whiten& stage) {
    Ring ring(frame, stage);
    finish_each(Pane::count(frame.width, frame.height), stage.tallies->combined, [&](int index) {
        Pane pane(frame, index);
        float means[OWN_ROWS];
        for (int j = 0; j < OWN_ROWS; j++)
            means[j] = mean_at(frame, stage, ring, ring.below(ring.cell(pane.x, pane.y), j));
        for (int j = 0; j < OWN_ROWS; j++) pane.write(combined(frame, stage), j, means[j]);
    });
    if (has_distortion(frame)) bend_model(frame, stage);
}

// Tiled. Reads every slot. One that is blank at a pixel takes the others' mean there.
KERNEL whiten_weighted(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    Tile tile(frame.width);
    if (is_halted(frame) || tile.x >= frame.width) return;
    Ring ring(frame, stage);
    for (int y = tile.y; y < min(tile.y + STRIP, frame.height); y++) {
        int cell = ring.cell(tile.x, y);
        float mean = Total::load(stage, cell).awake(stage, ring, cell).mean(), sum = 0;
#pragma unroll 8
        for (int slot = 0; slot < stage.history; slot++) {
            int value = stage.slots[slot * ring.cells() + cell];
            if (stage.recipe->uses(slot)) sum += stage.recipe->weights[slot] * (value == 0 ? mean : value);
        }
        combined(frame, stage)[y * frame.width + tile.x] =
            isnan(mean) ? blank() : frame.state->params.reference.quantum * sum;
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
KERNEL whiten_median(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    constexpr int SIDE = TILE + 2 * RADIUS;
    __shared__ float stored[SIDE][SIDE], taps[MAX_HISTORY][2][TAPS + 1];
    const Recipe& recipe = *stage.recipe;
    Tile tile(frame.width);
    Ring ring(frame, stage);
    for (int n = threadIdx.x; n < MAX_HISTORY * 2 * (TAPS + 1); n += THREADS) {
        int slot = n / (TAPS + 1) / 2, axis = n / (TAPS + 1) % 2;
        taps[slot][axis][n % (TAPS + 1)] = lanczos(recipe.lag(slot, axis));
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
            frame.state->params.reference.quantum * median_of(aligned[j], frames);
    }
}

// Any grid.
KERNEL whiten_bend(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    if (!is_halted(frame) && has_distortion(frame)) bend_model(frame, stage);
}
