// Puts a frame into the history, and takes the sources that were detected out of it again.
#pragma once
#include "distortion.cuh"
#include "block_region.cuh"
#include "whiten/history.cuh"

// A region of the frame's rows and of the history's columns, so that what is written is aligned.
DEVICE BlockRegion in_frame(BlockRegion region, const HistoryMap& history) {
    if (region.x < history.width) region.x = history.frame_column(region.x);
    return region;
}

// A pixel less the sky's `level` there, or a blank if it is padding.
DEVICE float above_sky(const CudaFrame& frame, float pixel, float level) {
    return (pixel <= 0) & (level > PADDING_SIGMAS * frame.state->noise) ? blank() : pixel - level;
}

// Gives a thread's pixels less their sky. Hot pixels are interpolated, and those beyond the frame are blank.
DEVICE void subtract_sky(const CudaFrame& frame, const WhitenKernelArgs& stage, const BlockRegion& region,
                         float (&values)[OWN_ROWS]) {
    int seen = region.x < frame.width ? frame.height - region.y : 0;
    PixelReader<false> reader = {frame.width, frame.height, region.x, region.y};
    for (int j = 0; j < OWN_ROWS; j++) values[j] = reader.at(stage.input, 0, j);
    MeshColumn sky(frame.sky, region.x, region.y);
    u32 blanks = 0;
    for (int j = 0; j < OWN_ROWS; j++) blanks |= ((j < seen) & isnan(values[j])) << j;
    for (; blanks; blanks &= blanks - 1) {
        float estimate = image_view(frame, stage.input).estimate(region.x, region.y + lowest_bit(blanks));
        for (int j = 0; j < OWN_ROWS; j++) values[j] = j == lowest_bit(blanks) ? estimate : values[j];
    }
    for (int j = 0; j < OWN_ROWS; j++)
        values[j] = j < seen ? above_sky(frame, values[j], sky.at(j).level) : blank();
}

// A sum of more sigma than this is rounded too coarsely for its last frame to be taken out again.
constexpr float COARSE_SUM_SIGMAS = 16;

// How an image goes into a slot.
struct SlotWriter {
    HistoryMap history;
    u16* slot;
    u32 frames;    // how many the image is the sum of
    float scale;   // from its units to quanta
    bool adds;     // whether it is added to what is there
    float coarse;  // the quanta beyond which such a sum is coarse

    // For the current frame.
    DEVICE SlotWriter(const CudaFrame& frame, const WhitenKernelArgs& stage)
        : history(frame, stage),
          slot(stage.slots + stage.model->slot * history.cells()),
          frames(1),
          scale(1 / frame.state->params.reference.quantum),
          adds(stage.model->adds),
          coarse(COARSE_SUM_SIGMAS * frame.state->noise * scale) {}

    // For an image in quanta that stands for as many frames as the slot did.
    DEVICE SlotWriter(const CudaFrame& frame, const WhitenKernelArgs& stage, int replaced)
        : history(frame, stage),
          slot(stage.slots + replaced * history.cells()),
          frames(stage.model->entries[replaced].frames),
          scale(1),
          adds(false),
          coarse(0) {}

    DEVICE float to_quanta(float pixel) const {
        return rintf(clamp(scale * pixel, -MAX_QUANTA * frames, MAX_QUANTA * frames));
    }

    // What a cell holds once a pixel has gone in.
    DEVICE SlotSum with(SlotSum old, float pixel) const {
        SlotSum kept = adds & (old.frames > 0) ? old : SlotSum{-0.f, 0};
        return isnan(pixel) ? kept : SlotSum{kept.quanta + to_quanta(pixel), kept.frames + frames};
    }

    DEVICE bool is_coarse(SlotSum sum) const { return adds & (fabsf(sum.quanta) > coarse); }

    // Replaces the `old` sum of a cell with this `count`, and returns the new one as it is rounded. A slot is
    // not needed again for a while, so it need not stay in the cache. No other thread has this cell: the sum
    // is atomic only so as not to wait for it.
    DEVICE SlotSum store(const WhitenKernelArgs& stage, u32 cell, u32 count, SlotSum old, SlotSum sum) const {
        u32 value = sum.stored(stage.count_mask);
        SlotSum rounded = SlotSum::of(value, stage.count_mask);
        int change = int(rounded.quanta) - int(old.quanta);
        __stcs(slot + cell, u16(value));
        asm volatile("red.global.add.s32 [%0], %1;" ::"l"(stage.sum + cell), "r"(change) : "memory");
        if (sum.frames != old.frames) stage.count[cell] = count + sum.frames - old.frames;
        return rounded;
    }
};

// The whole grid calls it, whatever its size. Stores the template's plane, resampled.
DEVICE void store_resampled(const CudaFrame& frame, const WhitenKernelArgs& stage, const SlotWriter& writer,
                            WarpDirection direction, float2 offset = {}) {
    const HistoryMap& history = writer.history;
    for_each_region(history.width, history.height, [&](const BlockRegion& region) {
        for_each_own(in_frame(region, history), [&](int x, int y) {
            u32 cell = history.cell(x, y);
            SlotSum old = SlotSum::of(writer.slot[cell], stage.count_mask);
            bool is_seen = x < frame.width && y < frame.height;
            float value = is_seen ? resampled(frame, stage.template_image, direction, x, y, offset) : blank();
            writer.store(stage, cell, stage.count[cell], old, writer.with(old, value));
        });
    });
}

// One block per region of the history. Reads 11 bytes per cell and writes 7. It ignores the mask, so that it
// can run beside the later stages; `whiten_remove_sources` follows them. A distorted frame waits for that in
// the template's plane, and so does the earlier part of a coarse sum.
KERNEL __launch_bounds__(THREADS, 4) whiten_add_frame(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    SlotWriter writer(frame, stage);
    const HistoryMap& history = writer.history;
    BlockRegion region = in_frame(BlockRegion(history.width, history.height, upward()), history);
    bool is_distorted = has_distortion(frame);
    if (is_halted(frame)) return;
    if (global_thread() == 0) commit_model(frame, stage);
    int first = history.cell(region.x, region.y), old[OWN_ROWS], counts[OWN_ROWS];
    for (int j = 0; j < OWN_ROWS; j++) {
        old[j] = fetch(writer.slot + history.below(first, j));
        counts[j] = fetch(stage.count + history.below(first, j));
    }
    float values[OWN_ROWS];
    subtract_sky(frame, stage, region, values);
    if (is_distorted) {
        for (int j = 0; j < OWN_ROWS; j++) {
            if (j < region.rows && region.x < frame.width && region.y + j < frame.height)
                stage.template_image[(region.y + j) * frame.width + region.x] = values[j];
        }
        return;
    }
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++) {
        if (j >= region.rows) continue;
        SlotSum before = SlotSum::of(old[j], stage.count_mask);
        SlotSum sum =
            writer.store(stage, history.below(first, j), counts[j], before, writer.with(before, values[j]));
        if (writer.is_coarse(sum) & !isnan(values[j]))
            stage.template_image[(region.y + j) * frame.width + region.x] = before.quanta;
    }
}

// One block per tile. With the next kernel, resamples one slot onto the frame that is about to become the
// reference.
KERNEL whiten_copy_slot(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    Tile tile(frame.width);
    HistoryMap history(frame, stage);
    for (int y = tile.y; y < min(tile.y + STRIP, frame.height) && tile.x < frame.width; y++) {
        u32 stored = stage.slots[stage.rebased_slot * history.cells() + history.cell(tile.x, y)];
        auto [quanta, frames] = SlotSum::of(stored, stage.count_mask);
        // Sums of different frames can't be interpolated.
        bool is_whole = frames == stage.model->entries[stage.rebased_slot].frames;
        stage.template_image[y * frame.width + tile.x] = is_whole ? quanta : blank();
    }
}

// Any grid.
KERNEL whiten_rebase_slot(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    // The slot keeps its offset from the frame, which a rotation would otherwise turn too.
    float2 offset = {offset_of(*stage.model, stage.rebased_slot, 0),
                     offset_of(*stage.model, stage.rebased_slot, 1)};
    store_resampled(frame, stage, SlotWriter(frame, stage, stage.rebased_slot), WarpDirection::Distort,
                    slope_of(frame, frame.state->distortion, offset));
}

// A block scans SCAN_BYTES of a plane, in this many loads per thread.
constexpr int LOADS = SCAN_BYTES / sizeof(uint4) / THREADS;
static_assert(LOADS * sizeof(uint4) * THREADS == SCAN_BYTES);

// A thread's share of a scan. The arena pads the plane, so that its end can be read whole.
struct ScannedBytes {
    uint4 loaded[LOADS];

    DEVICE ScannedBytes(const u8* plane, u32 length, u32 scan_index) {
        for (int n = 0; n < LOADS; n++) {
            u32 place = scan_index * SCAN_BYTES + (n * THREADS + threadIdx.x) * sizeof(uint4);
            loaded[n] = place < length ? *reinterpret_cast<const uint4*>(plane + place) : uint4{};
        }
    }
};

// The words of a block's scan that are not zero.
struct MarkedWords {
    u32 count;
    u16 words[SCAN_BYTES / 4];

    DEVICE void add(const ScannedBytes& bytes) {
        u32 marked = 0;
        for (int n = 0; n < LOADS; n++) {
            auto [a, b, c, d] = bytes.loaded[n];
            marked |= ((a != 0) | (b != 0) << 1 | (c != 0) << 2 | (d != 0) << 3) << 4 * n;
        }
        for (; marked; marked &= marked - 1) {
            u32 bit = lowest_bit(marked);
            words[atomicAdd(&count, 1)] = (bit / 4 * THREADS + threadIdx.x) * 4 + bit % 4;
        }
    }

    // Shares their bytes among the threads, in no fixed order.
    template <class Visit>
    DEVICE void for_each_place(u32 scan_index, u32 thread, Visit visit) const {
        for (u32 n = thread; n < 4 * count; n += THREADS)
            visit(scan_index * SCAN_BYTES + 4 * words[n / 4] + n % 4);
    }
};

// Counts the frames for which a pixel has been masked, and for the first `hold` stores the matched template
// in its place.
DEVICE void remove_source(const CudaFrame& frame, const WhitenKernelArgs& stage, const SlotWriter& writer,
                          u32 pixel) {
    int x = pixel % frame.width, y = pixel / frame.width, cell = writer.history.cell(x, y);
    u32 is_masked = fetch(frame.mask + pixel), frames = min(fetch(stage.masked_frames + cell) + 1, 255u);
    SlotSum old = SlotSum::of(fetch(writer.slot + cell), stage.count_mask);
    float excess = fetch(frame.image + pixel), input = fetch(stage.input + pixel),
          level = mesh_at(frame.sky, x, y).level;
    if (!is_masked) return;
    stage.masked_frames[cell] = frames;
    if (frames > stage.hold || isnan(excess)) return;
    // Where the difference is known, so is the input.
    float whole = above_sky(frame, input, level);
    float value = whole - (frame.state->params.warm_up >= 0 ? fmaxf(fminf(excess, whole), 0) : excess);
    if (has_distortion(frame)) {
        stage.template_image[pixel] = value;
        return;
    }
    if (isnan(whole)) return;
    // The slot already holds the whole pixel.
    float earlier = old.frames > 1 ? old.quanta - writer.to_quanta(whole) : -0.f;
    if (writer.is_coarse(old)) earlier = stage.template_image[pixel];
    writer.store(stage, cell, stage.count[cell], old, {earlier + writer.to_quanta(value), old.frames});
}

// Resets a cell's count of masked frames, if the frame covers it and no longer masks it.
DEVICE void reset_hold(const CudaFrame& frame, const WhitenKernelArgs& stage, const HistoryMap& history,
                       u32 cell) {
    int x = history.frame_column(cell % history.width), y = history.frame_row(cell / history.width);
    if (x < frame.width && y < frame.height && !frame.mask[y * frame.width + x])
        stage.masked_frames[cell] = 0;
}

// Few pixels are masked or were, so a block first finds those in its scan, and then shares them among its
// threads.
DEVICE void remove_sources(const CudaFrame& frame, const WhitenKernelArgs& stage, const SlotWriter& writer,
                           u32 scan_index, bool is_wanted) {
    __shared__ MarkedWords masked, held;
    u32 pixels = frame.width * frame.height;
    ScannedBytes masks(frame.mask, pixels, scan_index),
        holds(stage.masked_frames, writer.history.cells(), scan_index);
    if (threadIdx.x == 0) masked.count = held.count = 0;
    __syncthreads();
    masked.add(masks), held.add(holds);
    __syncthreads();
    if (!is_wanted) return;
    masked.for_each_place(scan_index, threadIdx.x, [&](u32 pixel) {
        if (pixel < pixels) remove_source(frame, stage, writer, pixel);
    });
    // This starts from the other end of the block, so that the two loops usually run at once.
    held.for_each_place(scan_index, THREADS - 1 - threadIdx.x, [&](u32 cell) {
        if (cell < writer.history.cells()) reset_hold(frame, stage, writer.history, cell);
    });
}

// At least one block per SCAN_BYTES of the history's cells. Reads 2 bytes per cell. Takes the masked sources
// out of the frame that was just stored, and stores a distorted frame.
KERNEL __launch_bounds__(THREADS, 4) whiten_remove_sources(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    SlotWriter writer(frame, stage);
    u32 scans = stage.pass == Pass::Search ? (writer.history.cells() + SCAN_BYTES - 1) / SCAN_BYTES : 0;
    bool is_distorted = has_distortion(frame), halted = is_halted(frame);
    // The scan's loads start before the state says whether it is wanted.
    if (blockIdx.x < scans) remove_sources(frame, stage, writer, blockIdx.x, !(halted | is_distorted));
    if (halted | !is_distorted) return;
    finish_each(scans, stage.counters->scanned,
                [&](u32 scan_index) { remove_sources(frame, stage, writer, scan_index, true); });
    store_resampled(frame, stage, writer, WarpDirection::Undistort);
}
