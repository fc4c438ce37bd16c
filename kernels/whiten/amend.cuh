// Takes what is masked out of the frame that has just been absorbed.
#pragma once
#include "whiten/absorb.cuh"

// Bytes of a plane that a block scans.
constexpr int STRETCH = 12288;
constexpr int LOADS = STRETCH / sizeof(uint4) / THREADS;
static_assert(LOADS * sizeof(uint4) * THREADS == STRETCH);

// A thread's share of a stretch. The arena pads the plane, so that its end can be read whole.
struct Scan {
    uint4 loaded[LOADS];

    DEVICE Scan(const u8* plane, u32 length, u32 stretch) {
        for (int n = 0; n < LOADS; n++) {
            u32 place = stretch * STRETCH + (n * THREADS + threadIdx.x) * sizeof(uint4);
            loaded[n] = place < length ? *reinterpret_cast<const uint4*>(plane + place) : uint4{};
        }
    }
};

// For a block: the words of a stretch that are not zero.
struct MarkedWords {
    u32 count;
    u16 words[STRETCH / 4];

    DEVICE void add(const Scan& scan) {
        u32 marked = 0;
        for (int n = 0; n < LOADS; n++) {
            auto [a, b, c, d] = scan.loaded[n];
            marked |= ((a != 0) | (b != 0) << 1 | (c != 0) << 2 | (d != 0) << 3) << 4 * n;
        }
        for (; marked; marked &= marked - 1) {
            u32 bit = lowest_bit(marked);
            words[atomicAdd(&count, 1)] = (bit / 4 * THREADS + threadIdx.x) * 4 + bit % 4;
        }
    }

    // Shares their bytes among the threads, in no fixed order.
    template <class Visit>
    DEVICE void for_each_place(u32 stretch, u32 thread, Visit visit) const {
        for (u32 n = thread; n < 4 * count; n += THREADS) visit(stretch * STRETCH + 4 * words[n / 4] + n % 4);
    }
};

// Counts a masked pixel's frames, and for the first few of those puts the prediction in its place.
DEVICE void exclude(const CudaFrame& frame, const Whiten& stage, const Intake& intake, u32 pixel) {
    int x = pixel % frame.width, y = pixel / frame.width, cell = intake.ring.cell(x, y);
    u32 is_masked = fetch(frame.mask + pixel), frames = min(fetch(stage.held + cell) + 1, 255u);
    int old = fetch(intake.slot + cell);
    float excess = fetch(frame.image + pixel), input = fetch(stage.input + pixel),
          level = mesh_at(frame.sky, x, y).level;
    if (!is_masked) return;
    stage.held[cell] = frames;
    if (frames > stage.hold || isnan(excess)) return;
    // Where the residual is known, so is the input.
    float value = input - level;
    value -= frame.state->params.warm_up >= 0 ? fmaxf(fminf(excess, value), 0) : excess;
    if (has_distortion(frame)) {
        stage.model[pixel] = value;
    } else {
        store(stage, intake.slot, cell, old, intake.scale * value);
    }
}

// Forgets that a cell was masked, if the frame has it and no longer masks it.
DEVICE void release(const CudaFrame& frame, const Whiten& stage, const Ring& ring, u32 cell) {
    int x = ring.frame_column(cell % ring.width), y = ring.frame_row(cell / ring.width);
    if (x < frame.width && y < frame.height && !frame.mask[y * frame.width + x]) stage.held[cell] = 0;
}

// Few pixels are masked or were, so a block first finds those of a stretch, and then shares them out.
DEVICE void amend(const CudaFrame& frame, const Whiten& stage, const Intake& intake, u32 stretch,
                  bool is_wanted) {
    __shared__ MarkedWords masked, held;
    u32 pixels = frame.width * frame.height;
    Scan masks(frame.mask, pixels, stretch), holds(stage.held, intake.ring.cells(), stretch);
    if (threadIdx.x == 0) masked.count = held.count = 0;
    __syncthreads();
    masked.add(masks), held.add(holds);
    __syncthreads();
    if (!is_wanted) return;
    masked.for_each_place(stretch, threadIdx.x, [&](u32 pixel) {
        if (pixel < pixels) exclude(frame, stage, intake, pixel);
    });
    // From the other end of the block, so that the two are usually done at once.
    held.for_each_place(stretch, THREADS - 1 - threadIdx.x, [&](u32 cell) {
        if (cell < intake.ring.cells()) release(frame, stage, intake.ring, cell);
    });
}

// At least one block per STRETCH of the ring's cells. Reads 2 bytes per cell. It also stores a bent frame.
KERNEL __launch_bounds__(THREADS, 4) whiten_amend(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    Intake intake(frame, stage);
    u32 stretches = stage.pass == Pass::Search ? (intake.ring.cells() + STRETCH - 1) / STRETCH : 0;
    bool is_distorted = has_distortion(frame), halted = is_halted(frame);
    // The scan need not wait to hear whether it is wanted.
    if (blockIdx.x < stretches) amend(frame, stage, intake, blockIdx.x, !(halted | is_distorted));
    if (halted | !is_distorted) return;
    finish_each(stretches, stage.tallies->amended,
                [&](u32 stretch) { amend(frame, stage, intake, stretch, true); });
    store_resampled(frame, stage, intake.slot, WarpDirection::Undistort, intake.scale);
}
