// Updates the evidence for hot pixels, blanks them, and subtracts the larger defects.
#pragma once
#include "generated/shift.cuh"
#include "generated/shift_hot_pixels.cuh"
#include "block_region.cuh"
#include "samples.cuh"

// The lesser and the greater value. Unlike `fminf` and `fmaxf`, they treat a blank as the CPU's do.
DEVICE float low(float a, float b) { return a < b ? a : b; }
DEVICE float high(float a, float b) { return a > b ? a : b; }

// The mean of the middle two values, which a second hot pixel next door does not move.
DEVICE float middle_two(float a, float b, float c, float d) {
    return 0.5f * (high(low(a, b), low(c, d)) + low(high(a, b), high(c, d)));
}

// The mean of the lowest two values.
DEVICE float lowest_two(float a, float b, float c, float d) {
    return 0.5f * low(low(a, b) + low(c, d), low(a + b, c + d));
}

// Takes the defects' light off a region that its block has just written. A thread takes one row.
DEVICE void subtract_defects(const CudaFrame& frame, const BlockRegion& region, u32 count, float scale) {
    __syncthreads();
    int y = region.top + threadIdx.x;
    if (threadIdx.x >= REGION_HEIGHT || y >= frame.height) return;
    u32 start = y * frame.width + region.left,
        end = y * frame.width + min(region.left + int(REGION_WIDTH), frame.width);
    u32 first = 0;
    for (u32 beyond = count; first < beyond;) {
        u32 middle = (first + beyond) / 2;
        if (frame.defects[middle].pixel < start) {
            first = middle + 1;
        } else {
            beyond = middle;
        }
    }
    for (; first < count && frame.defects[first].pixel < end; first++) {
        // Unfused, as on the CPU.
        frame.registration_image[frame.defects[first].pixel] -= __fmul_rn(scale, frame.defects[first].light);
    }
}

// Turing runs 1,024 threads per SM, and later GPUs at least 1,536.
constexpr int HOT_PIXEL_BLOCKS = (__CUDA_ARCH__ > 750 ? 1536 : 1024) / THREADS;

// One block per region. It also decodes the frame. With 16-bit samples it reads 3 bytes per pixel and
// writes 4.
KERNEL __launch_bounds__(THREADS, HOT_PIXEL_BLOCKS) shift_hot_pixels(CudaFrame frame, ShiftKernelArgs stage) {
    wait_for_previous_kernel();
    using Border = Halo<1>;
    static_assert(Border::ROUNDS == 1);
    __shared__ Border::Pixels pixels;
    BlockRegion region(frame, upward());
    RawSamples samples = samples_of(frame);
    u32 evidence[OWN_ROWS];
    int2 place = Border::place(0);
    float own[OWN_ROWS], halo;
    region.reading(1, [&](auto reader) {
        for (int j = 0; j < OWN_ROWS; j++) evidence[j] = reader.at(stage.evidence, 0, j);
        with_plane(samples, [&](auto plane) {
            halo = sample_at(samples, reader, plane, place.x - 1 - region.column, place.y - 1 - region.row);
            for (int j = 0; j < OWN_ROWS; j++) own[j] = sample_at(samples, reader, plane, 0, j);
        });
    });
    for (int j = 0; j < OWN_ROWS; j++) pixels[1 + region.row + j][1 + region.column] = own[j];
    if (Border::has(0)) pixels[place.y][place.x] = halo;
    __syncthreads();
    if (is_halted(frame)) return;

    const FrameState& state = *frame.state;
    float falloff = state.params.reference.falloff;
    float max_spread = SPREAD_SHARE * falloff * reciprocal(1 + falloff),
          min_height = SPIKE_SIGMA * state.noise;
    float sky = state.sky, min_depth = DEAD_SIGMA * state.noise;
    u32 hot_pixel_weight = state.params.hot_pixel_weight;
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++) {
        auto near = [&](int down) { return &pixels[region.row + j + down][region.column]; };
        const float *above = near(0), *row = near(1), *below = near(2);
        float centre = row[1], side = middle_two(above[1], row[0], row[2], below[1]);
        u32 before = evidence[j], target = 0;
        if (centre - side > min_height || before > HOT_EVIDENCE) {
            float corner = middle_two(above[0], above[2], below[0], below[2]);
            bool is_peak = centre >= above[1] && centre >= row[0] && centre >= row[2] && centre >= below[1];
            float floor = is_peak ? corner : lowest_two(above[0], above[2], below[0], below[2]);
            bool is_spike = side - floor < max_spread * (centre - floor) && centre - side > min_height;
            bool is_hidden = before > HOT_EVIDENCE && fabsf(side - corner) > min_height;
            target = is_spike ? 255 : is_hidden ? before : 0;
        }
        u32 after = (before * (256 - hot_pixel_weight) + target * hot_pixel_weight) >> 8;
        region.write(stage.evidence, j, after, after != before);
        bool is_dead = (side - centre > min_depth) & (sky - centre > min_depth);
        region.write(frame.registration_image, j, after > HOT_EVIDENCE || is_dead ? blank() : centre);
    }
    if (u32 count = state.params.defect_pixels; count > 0)
        subtract_defects(frame, region, count, state.params.defect_scale);
}
