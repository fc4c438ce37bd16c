// Takes what is masked out of the frame that has just been absorbed.
#pragma once
#include "whiten/absorb.cuh"

// Bytes that one load scans, and that a block does.
constexpr int RUN = sizeof(uint4);
constexpr int STRETCH = 12288;
constexpr int RUNS_EACH = STRETCH / RUN / THREADS;
static_assert(STRETCH % (RUN * THREADS) == 0);

// For a block. Lists the runs that hold a mark, within one stretch of a plane. The arena pads its last run.
struct MarkedRuns {
    u32 count, runs[RUNS_EACH * THREADS];

    DEVICE static u32 run(u32 stretch, int n) { return (stretch * RUNS_EACH + n) * THREADS + threadIdx.x; }

    // A bit for each of the thread's runs.
    DEVICE static u32 scan(const u8* plane, u32 length, u32 stretch) {
        u32 marked = 0, last = (length - 1) / RUN;
        for (int n = 0; n < RUNS_EACH; n++) {
            auto [a, b, c, d] = reinterpret_cast<const uint4*>(plane)[min(run(stretch, n), last)];
            marked |= ((run(stretch, n) <= last) & ((a | b | c | d) != 0)) << n;
        }
        return marked;
    }

    DEVICE void add(u32 marked, u32 stretch) {
        for (; marked; marked &= marked - 1) runs[atomicAdd(&count, 1)] = run(stretch, lowest_bit(marked));
    }

    // Shares their places among the threads, in no fixed order.
    template <class Visit>
    DEVICE void for_each_place(u32 length, u32 thread, Visit visit) const {
        for (u32 n = thread; n < count * RUN; n += THREADS) {
            if (u32 place = runs[n / RUN] * RUN + n % RUN; place < length) visit(place);
        }
    }
};

// Counts a masked pixel's frames, and for the first few of those puts the prediction in its place.
DEVICE void exclude(const Frame& frame, const Whiten& stage, const Intake& intake, u32 pixel) {
    int x = pixel % frame.width, y = pixel / frame.width, cell = intake.ring.cell(x, y);
    u32 is_masked = fetch(frame.mask + pixel), frames = min(fetch(stage.held + cell) + 1, 255u);
    int old = fetch(intake.slot + cell);
    float excess = fetch(frame.image + pixel), level = frame.sky.at(x, y).level;
    float value = frame.plane(stage.input).patched(x, y) - level;
    if (!is_masked) return;
    stage.held[cell] = frames;
    if (frames > stage.hold || isnan(excess)) return;
    value -= frame.state->cue.opening >= 0 ? fmaxf(fminf(excess, value), 0) : excess;
    if (frame.bent()) {
        stage.model[pixel] = value;
    } else {
        store(stage, intake.slot, cell, old, intake.scale * value);
    }
}

// Forgets that a cell was masked, if the frame has it and no longer masks it.
DEVICE void release(const Frame& frame, const Whiten& stage, const Ring& ring, u32 cell) {
    int x = ring.frame_column(cell % ring.width), y = ring.frame_row(cell / ring.width);
    if (x < frame.width && y < frame.height && !frame.mask[y * frame.width + x]) stage.held[cell] = 0;
}

// Few pixels are masked or were, so a block first finds those of a stretch, and then shares them out.
DEVICE void amend(const Frame& frame, const Whiten& stage, const Intake& intake, u32 stretch) {
    __shared__ MarkedRuns masked, held;
    u32 pixels = frame.width * frame.height, cells = intake.ring.cells();
    u32 marks[] = {MarkedRuns::scan(frame.mask, pixels, stretch),
                   MarkedRuns::scan(stage.held, cells, stretch)};
    if (threadIdx.x == 0) masked.count = held.count = 0;
    __syncthreads();
    masked.add(marks[0], stretch), held.add(marks[1], stretch);
    __syncthreads();
    masked.for_each_place(pixels, threadIdx.x, [&](u32 pixel) { exclude(frame, stage, intake, pixel); });
    // From the other end of the block, so that the two are usually done at once.
    held.for_each_place(cells, THREADS - 1 - threadIdx.x,
                        [&](u32 cell) { release(frame, stage, intake.ring, cell); });
}

// At least one block per STRETCH of the ring's cells. Reads 2 bytes per cell. It also stores a bent frame.
KERNEL __launch_bounds__(THREADS, 4) whiten_amend(Frame frame, Whiten stage) {
    Intake intake(frame, stage);
    u32 stretches = stage.pass == SEARCH_PASS ? (intake.ring.cells() + STRETCH - 1) / STRETCH : 0;
    bool bent = frame.bent();
    if (frame.halted()) return;
    if (!bent) {
        if (blockIdx.x < stretches) amend(frame, stage, intake, blockIdx.x);
        return;
    }
    finish_each(stretches, stage.tallies->amended,
                [&](u32 stretch) { amend(frame, stage, intake, stretch); });
    store_resampled(frame, stage, intake.slot, STRAIGHTEN, intake.scale);
}
