// Makes the template from the history, convolves it with the PSF-matching kernel and subtracts it.
#pragma once
#include "mesh.cuh"
#include "distortion.cuh"
#include "block_region.cuh"
#include "whiten/history.cuh"

// Where the history is combined. For a distorted frame that is the difference's plane, which is still free,
// and `distort_template` follows.
DEVICE float* undistorted_template(const CudaFrame& frame, const WhitenKernelArgs& stage) {
    return has_distortion(frame) ? stage.difference : stage.template_image;
}

// The sum and the count of the history at one cell.
struct CellTotal {
    int sum, count;

    DEVICE static CellTotal load(const WhitenKernelArgs& stage, int cell) {
        return {load_read_only(stage.sum + cell), load_read_only(stage.count + cell)};
    }

    // Takes out the slots that are left out of a warm-up frame's template.
    DEVICE CellTotal without_left_out(const WhitenKernelArgs& stage, const HistoryMap& history,
                                      int cell) const {
        CellTotal rest = *this;
        for (int slot : stage.model->left_out) {
            int value = slot >= 0 ? quanta_of(stage.slots[slot * history.cells() + cell]) : 0;
            rest.sum -= value, rest.count -= value != 0;
        }
        return rest;
    }

    // In quanta. An empty cell gives 0 times infinity, which is blank.
    DEVICE float mean() const { return sum * reciprocal(float(count)); }
};

// Whether the mean can be read straight from the history, without a plane of its own. That is so for most
// frames.
DEVICE bool is_mean_in_history(const CudaFrame& frame, const WhitenKernelArgs& stage) {
    return !has_distortion(frame) & (max(stage.model->left_out[0], stage.model->left_out[1]) < 0);
}

// Calls `read` with a function that gives the template at a pixel, or at the nearest one in the frame.
template <class Read>
DEVICE void with_template(const CudaFrame& frame, const WhitenKernelArgs& stage, bool is_in_history,
                          Read read) {
    HistoryMap history(frame, stage);
    float quantum = frame.state->params.reference.quantum;
    if (!is_in_history)
        return read([&](int x, int y) { return image_view(frame, stage.template_image).at(x, y); });
    read([&](int x, int y) {
        int cell = history.cell(clamp(x, 0, frame.width - 1), clamp(y, 0, frame.height - 1));
        return quantum * CellTotal::load(stage, cell).mean();
    });
}

DEVICE void distort_template(const CudaFrame& frame, const WhitenKernelArgs& stage) {
    for_each_region(frame.width, frame.height, [&](const BlockRegion& region) {
        for_each_own(region, [&](int x, int y) {
            stage.template_image[y * frame.width + x] =
                resampled(frame, stage.difference, WarpDirection::Distort, x, y);
        });
    });
}

// The mean of the slots in use, before any distortion.
DEVICE float mean_at(const CudaFrame& frame, const WhitenKernelArgs& stage, const HistoryMap& history,
                     int cell) {
    return frame.state->params.reference.quantum *
           CellTotal::load(stage, cell).without_left_out(stage, history, cell).mean();
}

// The whole grid calls it, whatever its size. Its cost does not depend on the history's length.
DEVICE void write_mean(const CudaFrame& frame, const WhitenKernelArgs& stage) {
    HistoryMap history(frame, stage);
    finish_each(BlockRegion::count(frame.width, frame.height), stage.counters->averaged, [&](int index) {
        BlockRegion region(frame, index);
        float means[OWN_ROWS];
        for (int j = 0; j < OWN_ROWS; j++)
            means[j] = mean_at(frame, stage, history, history.below(history.cell(region.x, region.y), j));
        for (int j = 0; j < OWN_ROWS; j++) region.write(undistorted_template(frame, stage), j, means[j]);
    });
    if (has_distortion(frame)) distort_template(frame, stage);
}

// One block per tile. Reads every slot. One that is blank at a pixel takes the others' mean there.
KERNEL whiten_weighted_sum(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    Tile tile(frame.width);
    if (is_halted(frame) || tile.x >= frame.width) return;
    HistoryMap history(frame, stage);
    for (int y = tile.y; y < min(tile.y + STRIP, frame.height); y++) {
        int cell = history.cell(tile.x, y);
        float mean = CellTotal::load(stage, cell).without_left_out(stage, history, cell).mean(), sum = 0;
#pragma unroll 8
        for (int slot = 0; slot < stage.slot_count; slot++) {
            int value = quanta_of(stage.slots[slot * history.cells() + cell]);
            if (uses_slot(*stage.model, slot))
                sum += stage.model->weights[slot] * (value == 0 ? mean : value);
        }
        undistorted_template(frame, stage)[y * frame.width + tile.x] =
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

// One block per tile. Resamples each slot's tile onto the frame in shared memory, then ranks every pixel's
// values.
KERNEL whiten_median(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    constexpr int SIDE = TILE + 2 * KERNEL_RADIUS;
    __shared__ float stored[SIDE][SIDE], taps[MAX_HISTORY][2][KERNEL_SIDE + 1];
    const TemplateModel& model = *stage.model;
    Tile tile(frame.width);
    HistoryMap history(frame, stage);
    for (int n = threadIdx.x; n < MAX_HISTORY * 2 * (KERNEL_SIDE + 1); n += THREADS) {
        int slot = n / (KERNEL_SIDE + 1) / 2, axis = n / (KERNEL_SIDE + 1) % 2;
        taps[slot][axis][n % (KERNEL_SIDE + 1)] = lanczos(offset_of(model, slot, axis));
    }
    float aligned[STRIP][MAX_HISTORY];
    int frames = 0;
    for (int slot = 0; slot < stage.slot_count; slot++) {
        if (!uses_slot(model, slot)) continue;
        __syncthreads();
        for_each_in_square<SIDE>([&](int i, int j) {
            int x = clamp(tile.left + i - KERNEL_RADIUS, 0, frame.width - 1),
                y = clamp(tile.top + j - KERNEL_RADIUS, 0, frame.height - 1);
            stored[j][i] = quanta_of(stage.slots[slot * history.cells() + history.cell(x, y)]);
        });
        __syncthreads();
        float rows[STRIP + 2 * KERNEL_RADIUS] = {};
        for (int j = 0; j < STRIP + 2 * KERNEL_RADIUS; j++) {
            for (int tap = 0; tap < KERNEL_SIDE; tap++)
                rows[j] += taps[slot][0][tap] * stored[warp() * STRIP + j][lane() + tap];
        }
        for (int j = 0; j < STRIP; j++) {
            float sum = 0;
            for (int tap = 0; tap < KERNEL_SIDE; tap++) sum += taps[slot][1][tap] * rows[j + tap];
            aligned[j][frames] =
                stored[warp() * STRIP + j + KERNEL_RADIUS][lane() + KERNEL_RADIUS] == 0 ? blank() : sum;
        }
        frames++;
    }
    for (int j = 0; j < STRIP && tile.x < frame.width && tile.y + j < frame.height; j++) {
        undistorted_template(frame, stage)[(tile.y + j) * frame.width + tile.x] =
            frame.state->params.reference.quantum * median_of(aligned[j], frames);
    }
}

// Any grid.
KERNEL whiten_distort(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    if (!is_halted(frame) && has_distortion(frame)) distort_template(frame, stage);
}

// One block per region. Sets `difference = frame - sky - kernel * template`, and measures its mesh cells.
// Reads 9 bytes per pixel and writes 8, the template among them. A thread's rows share their reads of shared
// memory: 98 of them feed 392 multiply-adds.
KERNEL __launch_bounds__(THREADS, 4) whiten_subtract(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    using Border = Halo<KERNEL_RADIUS>;
    __shared__ Border::Pixels template_image;
    __shared__ __align__(16) float kernel[KERNEL_SIDE][KERNEL_SIDE + 1];
    __shared__ RegionPixels pixels;
    BlockRegion region = region_on_cells(frame, downward());
    float differences[OWN_ROWS], own[OWN_ROWS], halo[Border::ROUNDS];
    region.reading(0, [&](auto reader) {
        for (int j = 0; j < OWN_ROWS; j++) differences[j] = reader.at(stage.input, 0, j);
    });
    bool is_in_history = (stage.method == TemplateMethod::Matched) & is_mean_in_history(frame, stage);
    with_template(frame, stage, is_in_history, [&](auto template_at) {
        for (int j = 0; j < OWN_ROWS; j++) own[j] = template_at(region.x, region.y + j);
        for (int round = 0; round < Border::ROUNDS; round++) {
            int2 place = Border::place(round);
            halo[round] =
                template_at(region.left - KERNEL_RADIUS + place.x, region.top - KERNEL_RADIUS + place.y);
        }
    });
    MeshColumn sky(frame.sky, region.x, region.y);
    if (is_halted(frame)) return;

    for_each_in_square<KERNEL_SIDE>([&](int i, int j) { kernel[i][j] = stage.model->kernel[j][i]; });
    for (int j = 0; j < OWN_ROWS; j++) {
        template_image[KERNEL_RADIUS + region.row + j][KERNEL_RADIUS + region.column] = or_zero(own[j]);
        differences[j] = isnan(own[j]) ? blank() : differences[j] - sky.at(j).level;
        region.write(stage.template_image, j, own[j], is_in_history);
    }
    for (int round = 0; round < Border::ROUNDS; round++) {
        int2 place = Border::place(round);
        if (Border::has(round)) template_image[place.y][place.x] = or_zero(halo[round]);
    }
    __syncthreads();

#pragma unroll
    for (int across = 0; across < KERNEL_SIDE; across++) {
        float column[OWN_ROWS + 2 * KERNEL_RADIUS];
        for (int j = 0; j < OWN_ROWS + 2 * KERNEL_RADIUS; j++)
            column[j] = template_image[region.row + j][region.column + across];
        for (int down = 0; down < KERNEL_SIDE; down++) {
            for (int j = 0; j < OWN_ROWS; j++) differences[j] -= kernel[across][down] * column[j + down];
        }
    }
    for (int j = 0; j < OWN_ROWS; j++)
        region.write(stage.difference, j, pixels[region.row + j][region.column] = differences[j]);
    __syncthreads();
    measure_region<MeshKind::Residual>(frame, stage.background, region, pixels);
}
