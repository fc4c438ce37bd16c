// The frame store of `stack`, and its sums. src/stages/search/stack does the same on the CPU.
#include "common.cuh"
#include "generated/stack.cuh"

// Where a rectangle starts in a plane, as `FrameStoreLayout::start`.
DEVICE usize start_of(const FrameStoreLayout& layout, StampCorner corner) {
    usize top = usize(corner.slot) * (layout.height + MARGIN_HEIGHT) + MARGIN_HEIGHT + 1;
    return (top + clamp(corner.position[1], -MARGIN_HEIGHT, layout.height)) * layout.pitch +
           clamp(corner.position[0], -MARGIN_WIDTH, layout.width);
}

// One thread. Moves on to the next slot.
KERNEL stack_next_slot(CudaFrame frame, StackKernelArgs stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    const FrameState& state = *frame.state;
    float scatter = frame.score_noise.typical->noise;
    float depth = state.transparency / state.usual_transparency * state.usual_noise / state.noise;
    float quality = depth > 0 && isfinite(depth) ? fminf(square(depth), MAX_QUALITY) : 1;
    u32 slot = (stage.info->slot + 1) % stage.layout.slots;
    *stage.info = {slot, 1 / scatter, quality, state.noise * scatter * sqrtf(quality)};
}

// One thread per four pixels of a row. Reads 8 bytes and writes 2 per pixel.
KERNEL stack_store(CudaFrame frame, StackKernelArgs stage) {
    wait_for_previous_kernel();
    int across = (frame.width + 3) / 4, left = global_thread() % across * 4, y = global_thread() / across;
    if (is_halted(frame) || y >= frame.height) return;
    StoredFrameInfo info = *stage.info;
    u32 psis = 0, phis = 0;
#pragma unroll
    for (int k = 0; k < 4; k++) {
        if (left + k >= frame.width) break;
        int pixel = y * frame.width + left + k;
        float weight =
            clamp(or_zero(load_read_only(frame.weight + pixel) * info.quality), 0.f, 255 / PHI_UNIT);
        float sigmas =
            clamp(or_zero(load_read_only(frame.score + pixel) * info.per_sigma), -STACK_CLIP, STACK_CLIP);
        psis |= (__float2int_rn(PSI_UNIT * sigmas * sqrtf(weight)) & 0xff) << 8 * k;
        phis |= __float2int_rn(PHI_UNIT * weight) << 8 * k;
    }
    usize start = start_of(stage.layout, {info.slot, {left, y}});
    *reinterpret_cast<u32*>(stage.psi + start) = psis;
    *reinterpret_cast<u32*>(stage.phi + start) = phis;
}

// Masks a bright detection with its wings. The work is shared among `threads` threads.
DEVICE void mask(const CudaFrame& frame, const StackKernelArgs& stage, Detection bright, int thread,
                 int threads) {
    float radius =
        fminf(WING_SIGMAS * fmaxf(frame.state->star_sigma, bright.size) * powf(bright.snr, WING_POWER),
              MAX_MASK_RADIUS);
    for_each_pixel_within(bright, radius, frame.width, frame.height, thread, threads, [&](int x, int y) {
        usize pixel = start_of(stage.layout, {stage.info->slot, {x, y}});
        stage.psi[pixel] = stage.phi[pixel] = 0;
    });
}

// Any grid: a thread block per detection.
KERNEL stack_mask(CudaFrame frame, StackKernelArgs stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    for (u32 index = blockIdx.x; index < min(frame.state->peaks, frame.detection_limit); index += gridDim.x) {
        Detection bright = frame.detections[index];
        if (bright.snr >= MASKED_SNR) mask(frame, stage, bright, threadIdx.x, THREADS);
    }
}

// One thread per SPIKE_PIXELS pixels. Masks the bright peaks: `detect` does not list those that are cosmic
// rays.
KERNEL stack_mask_spikes(CudaFrame frame, StackKernelArgs stage) {
    wait_for_previous_kernel();
    u32 first = blockIdx.x * SPIKE_PIXELS * THREADS + threadIdx.x, pixels = frame.width * frame.height;
    float peaks[SPIKE_PIXELS], per_sigma = stage.info->per_sigma;
    for (int k = 0; k < SPIKE_PIXELS; k++)
        peaks[k] = first + k * THREADS < pixels ? load_read_only(frame.score + first + k * THREADS) : 0;
    if (is_halted(frame)) return;
#pragma unroll
    for (int k = 0; k < SPIKE_PIXELS; k++) {
        float peak = peaks[k], snr = peak * per_sigma;
        if (!__any_sync(ALL_LANES, snr >= MASKED_SNR)) continue;
        int pixel = first + k * THREADS, x = pixel % frame.width, y = pixel / frame.width;
        auto is_higher = [&](bool is_inside, int step) {
            return is_inside && frame.score[pixel + step] > peak;
        };
        bool is_spike = snr >= MASKED_SNR && !is_higher(x > 0, -1) && !is_higher(x + 1 < frame.width, 1) &&
                        !is_higher(y > 0, -frame.width) && !is_higher(y + 1 < frame.height, frame.width);
        // The warp shares the work of each.
        for (u32 spikes = __ballot_sync(ALL_LANES, is_spike); spikes; spikes &= spikes - 1) {
            auto of_spike = [&](float own) { return __shfl_sync(ALL_LANES, own, lowest_bit(spikes)); };
            mask(frame, stage, {of_spike(x), of_spike(y), 0, of_spike(snr)}, lane(), WARP);
        }
    }
}

// Unfused, so that it rounds as it does on the CPU.
DEVICE float advanced(float start, float rate, float amount) {
    return __fadd_rn(start, __fmul_rn(rate, amount));
}

// Where the star is that has this pixel in the middle frame, as `SummedFrame::locate`.
DEVICE float2 locate(const FrameStoreLayout& layout, const SummedFrame& frame, float2 pixel) {
    auto scaled = [](float place, int side) {
        return clamp(__fdiv_rn(2 * place + 1, side) - 1, -MAX_EXTRAPOLATION, MAX_EXTRAPOLATION);
    };
    float x = scaled(pixel.x, layout.width), y = scaled(pixel.y, layout.height), xx = x * x, yy = y * y;
    float terms[TERMS] = {1, x, y, xx, x * y, yy, xx * x, xx * y, x * yy, yy * y};
    for (int term = 0; term < TERMS; term++) {
        pixel.x = advanced(pixel.x, frame.drift[0][term], terms[term]);
        pixel.y = advanced(pixel.y, frame.drift[1][term], terms[term]);
    }
    return pixel;
}

// The search keeps two sums of 16 bits in each word. Every psi has 128 added, so that none is negative and no
// carry passes between the two.
constexpr int PSI_BIAS = 128;
// A row of a quarter's sum, in fours of pixels; and with padding, so that a cell's start is aligned.
constexpr int FOURS = (STACK_TILE_WIDTH + 2 * BLOCK_RADIUS) / 4;
constexpr int PADDED_FOURS = FOURS + 1;
using QuarterSums = uint2[QUARTERS][MARGIN_HEIGHT][PADDED_FOURS];
constexpr int CELLS_ACROSS_TILE = STACK_TILE_WIDTH / STACK_CELL;

// The search is bound by how many cache lines its loads touch. So each lane loads eight aligned pixels of a
// row, and takes those that it lacks from the next lane.
constexpr int ROW_LANES = PADDED_FOURS / 2 + 1;
constexpr int WARP_ROWS = WARP / ROW_LANES;
static_assert(MARGIN_HEIGHT % WARP_ROWS == 0 && 8 * ROW_LANES <= MARGIN_WIDTH);

// Where a rectangle starts: in which eight pixels of psi, and after how many of their bits.
struct alignas(8) AlignedStart {
    u32 eight, bits;
};

// Four neighbouring pixels, summed over some frames.
struct FourSums {
    u32 all = 0, odd = 0;

    DEVICE void add(u32 pixels) {
        u32 biased = pixels ^ 0x80808080;
        all += biased, odd += __byte_perm(biased, 0, 0x4341);
    }

    DEVICE uint2 in_order() const {
        u32 even = all - (odd << 8);
        return {__byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632)};
    }
};

// Adds eight neighbouring pixels over some frames. A whole warp calls it.
DEVICE uint4 add_frames(const float2* psi, const AlignedStart* starts, int first, int end) {
    FourSums left, right;
#pragma unroll 4
    for (int frame = first; frame < end; frame++) {
        AlignedStart start = starts[frame];
        float2 loaded = load_read_only(psi + start.eight);
        u32 a = __float_as_uint(loaded.x), b = __float_as_uint(loaded.y);
        u32 c = __shfl_down_sync(ALL_LANES, a, 1), d = __shfl_down_sync(ALL_LANES, b, 1);
        if (start.bits >= 32) a = b, b = c, c = d;
        left.add(__funnelshift_r(a, b, start.bits)), right.add(__funnelshift_r(b, c, start.bits));
    }
    return {left.in_order().x, left.in_order().y, right.in_order().x, right.in_order().y};
}

// Raises the halves of `highest`, so that the higher one is no less than either of `pair`.
DEVICE void raise_halves(u32& highest, u32 pair) {
#if __CUDA_ARCH__ >= 900
    asm("max.u16x2 %0, %0, %1;" : "+r"(highest) : "r"(pair));
#else
    highest = max(highest, max(pair, pair << 16));
#endif
}

// Where a quarter's sum is read for one velocity of a block, from BLOCK_RADIUS early: SHIFTS in sweep.rs.
DEVICE constexpr int shift(int step, int quarter) {
    int sign = quarter < QUARTERS / 2 ? -1 : 1;
    bool is_outer = quarter == 0 || quarter == QUARTERS - 1;
    return BLOCK_RADIUS + sign * (is_outer ? step : step / 2);
}

// The highest sum of any of a block's velocities in one row of a cell, in the top 16 bits.
DEVICE u32 highest_sum(const QuarterSums& quarters, int cell, int y) {
    u32 highest = 0;
#pragma unroll
    for (int down = -BLOCK_RADIUS; down <= BLOCK_RADIUS; down++) {
        u32 rows[QUARTERS][STACK_CELL / 2 + BLOCK_RADIUS];
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            const uint2* row = quarters[quarter][y + shift(down, quarter)] + 2 * cell;
            uint4 head = *reinterpret_cast<const uint4*>(row);
            u32* words = rows[quarter];
            words[0] = head.x, words[1] = head.y, words[2] = head.z, words[3] = head.w;
            words[4] = row[2].x, words[5] = row[2].y;
        }
#pragma unroll
        for (int across = -BLOCK_RADIUS; across <= BLOCK_RADIUS; across++) {
#pragma unroll
            for (int pair = 0; pair < STACK_CELL / 2; pair++) {
                u32 sums = 0;
#pragma unroll
                for (int quarter = 0; quarter < QUARTERS; quarter++) {
                    int x = 2 * pair + shift(across, quarter);
                    const u32* words = rows[quarter] + x / 2;
                    sums += x % 2 ? __byte_perm(words[0], words[1], 0x5432) : words[0];
                }
                raise_halves(highest, sums);
            }
        }
    }
    return max(highest, highest << 16);
}

// `shares` thread blocks per tile, each with its share of the velocity blocks. `best` starts as zeros.
KERNEL __launch_bounds__(THREADS)
    stack_search(StackKernelArgs stage, const __grid_constant__ VelocitySearchKernelArgs search) {
    wait_for_previous_kernel();
    __shared__ __align__(16) QuarterSums quarters;
    __shared__ AlignedStart starts[MAX_WINDOW_FRAMES];
    __shared__ float2 corners[MAX_WINDOW_FRAMES];
    int tile = blockIdx.x / search.shares,
        across = (stage.layout.width + STACK_TILE_WIDTH - 1) / STACK_TILE_WIDTH;
    int left = tile % across * STACK_TILE_WIDTH, top = tile / across * STACK_TILE_HEIGHT;
    const DeviceWindow& window = search.window;
    int frames = window.eighth_ends[EIGHTHS - 1];
    int cell = threadIdx.x % CELLS_ACROSS_TILE, y = threadIdx.x / CELLS_ACROSS_TILE;
    if (threadIdx.x < frames) {
        constexpr int HALF_WIDTH = STACK_TILE_WIDTH / 2, HALF_HEIGHT = STACK_TILE_HEIGHT / 2;
        float2 centre = {float(left + HALF_WIDTH), float(top + HALF_HEIGHT)};
        centre = locate(stage.layout, window.frames[threadIdx.x], centre);
        corners[threadIdx.x] = {centre.x - (HALF_WIDTH + BLOCK_RADIUS),
                                centre.y - (HALF_HEIGHT + BLOCK_RADIUS)};
    }

    u32 best = 0;
    for (u32 number = blockIdx.x % search.shares; number < search.block_count; number += search.shares) {
        if (threadIdx.x < frames) {
            const SummedFrame& frame = window.frames[threadIdx.x];
            auto moved = [&](float corner, int steps) {
                return __float2int_rn(advanced(corner, steps * float(BLOCK_STEP), frame.share));
            };
            int2 block = search.blocks[number];
            float2 corner = corners[threadIdx.x];
            usize start =
                start_of(stage.layout, {frame.slot, {moved(corner.x, block.x), moved(corner.y, block.y)}});
            starts[threadIdx.x] = {u32(start / 8), u32(start % 8 * 8)};
        }
        __syncthreads();
        for (int rows = warp() * WARP_ROWS; rows < QUARTERS * MARGIN_HEIGHT; rows += WARPS * WARP_ROWS) {
            int quarter = rows / MARGIN_HEIGHT, eight = lane() % ROW_LANES,
                row = rows % MARGIN_HEIGHT + min(lane() / ROW_LANES, WARP_ROWS - 1);
            auto psi = reinterpret_cast<const float2*>(stage.psi) + row * (stage.layout.pitch / 8) + eight;
            int first = quarter > 0 ? window.eighth_ends[2 * quarter - 1] : 0;
            uint4 sums = add_frames(psi, starts, first, window.eighth_ends[2 * quarter + 1]);
            if (lane() < WARP_ROWS * ROW_LANES && eight < ROW_LANES - 1)
                reinterpret_cast<uint4*>(quarters[quarter][row])[eight] = sums;
        }
        __syncthreads();
        best = max(best, (highest_sum(quarters, cell, y) & 0xffff0000) | number);
    }
    int cells_across = across * CELLS_ACROSS_TILE;
    u32 rebias = u32(32768 - PSI_BIAS * frames) << 16;
    BestVelocitySum* result = search.best + (top + y) / STACK_CELL * cells_across + left / STACK_CELL + cell;
    atomicMax(&result->value, best + rebias);
}

// Where an eighth's sum is read for a step, from FIT_STEPS early.
DEVICE constexpr int eighth_shift(int step, int eighth) {
    return FIT_STEPS + (((step - FIT_STEPS) * (4 * eighth - 14) + 8) >> 4);
}

// Where the square around a seed starts in a frame.
DEVICE usize stamp_start(const FrameStoreLayout& layout, const SummedFrame& frame, const SeedPath& seed) {
    float2 centre = locate(layout, frame,
                           {advanced(seed.position[0], seed.travel[0], frame.share),
                            advanced(seed.position[1], seed.travel[1], frame.share)});
    auto edge = [](float centre) { return __float2int_rn(centre - FIT_STAMP_SIDE / 2); };
    return start_of(layout, {frame.slot, {edge(centre.x), edge(centre.y)}});
}

// One thread block per seed.
KERNEL __launch_bounds__(THREADS)
    stack_fit_seeds(StackKernelArgs stage, const __grid_constant__ SeedFitKernelArgs fit) {
    wait_for_previous_kernel();
    __shared__ usize starts[MAX_STORED_FRAMES];
    __shared__ int stamps[EIGHTHS][FIT_STAMP_SIDE][FIT_STAMP_SIDE];
    __shared__ int best;
    int frames = fit.window.eighth_ends[EIGHTHS - 1], highest = int(SIGN);
    for (int frame = threadIdx.x; frame < frames; frame += THREADS)
        starts[frame] = stamp_start(stage.layout, fit.window.frames[frame], fit.seeds[blockIdx.x]);
    if (threadIdx.x == 0) best = highest;
    __syncthreads();

    // Each warp has an eighth.
    static_assert(WARPS == EIGHTHS);
    int first = warp() > 0 ? fit.window.eighth_ends[warp() - 1] : 0, end = fit.window.eighth_ends[warp()];
    int sums[FIT_STAMP_SIDE] = {};
    for (int frame = first; frame < end && lane() < FIT_STAMP_SIDE; frame++) {
        const u8* column = reinterpret_cast<const u8*>(stage.psi) + starts[frame] + lane();
#pragma unroll
        for (int y = 0; y < FIT_STAMP_SIDE; y++)
            sums[y] += i8(load_read_only(column + y * stage.layout.pitch));
    }
#pragma unroll
    for (int y = 0; y < FIT_STAMP_SIDE; y++)
        if (lane() < FIT_STAMP_SIDE) stamps[warp()][y][lane()] = sums[y];
    __syncthreads();

    if (int place = threadIdx.x, x = place % FIT_SIDE, y = place / FIT_SIDE; y < FIT_SIDE) {
#pragma unroll
        for (int steps = 0; steps < STEP_COUNT * STEP_COUNT; steps++) {
            int sum = 0;
#pragma unroll
            for (int eighth = 0; eighth < EIGHTHS; eighth++)
                sum += stamps[eighth][y + eighth_shift(steps / STEP_COUNT, eighth)]
                             [x + eighth_shift(steps % STEP_COUNT, eighth)];
            highest = max(highest, sum * (1 << FIT_NUMBER_BITS) + steps * FIT_SIDE * FIT_SIDE + place);
        }
        atomicMax(&best, highest);
    }
    __syncthreads();

    int number = best & ((1 << FIT_NUMBER_BITS) - 1), steps = number / (FIT_SIDE * FIT_SIDE);
    int x = number % FIT_SIDE + eighth_shift(steps % STEP_COUNT, warp());
    int y = number / FIT_SIDE % FIT_SIDE + eighth_shift(steps / STEP_COUNT, warp());
    int phi[] = {0};
    for (int frame = first + lane(); frame < end; frame += WARP)
        phi[0] += load_read_only(stage.phi + starts[frame] + y * stage.layout.pitch + x);
    block_sums(phi);
    if (threadIdx.x == 0) fit.fits[blockIdx.x] = {best >> FIT_NUMBER_BITS, phi[0], u32(number)};
}

constexpr int COADD_ROWS = COADD_SIDE / WARPS;

// Adds a few rows of one column of a stamp, interpolated. `T` is the type of the plane's bytes.
template <class T>
DEVICE void add_interpolated(const T* column, u32 pitch, const u32 (&offset)[2], int (&sums)[COADD_ROWS]) {
    auto between = [&](int from, int to, int axis) {
        return from * int(SUBPIXELS) + (to - from) * int(offset[axis]);
    };
    auto pixel = [&](int x, int y) {
        return T(load_read_only(reinterpret_cast<const u8*>(column) + y * pitch + x));
    };
    int rows[COADD_ROWS + 1];
    for (int y = 0; y <= COADD_ROWS; y++) rows[y] = between(pixel(0, y), pixel(1, y), 0);
    for (int y = 0; y < COADD_ROWS; y++) sums[y] += between(rows[y], rows[y + 1], 1);
}

// One thread block per coadd.
KERNEL stack_coadd(StackKernelArgs stage, CoaddKernelArgs coadds) {
    static_assert(COADD_SIDE == WARP);
    wait_for_previous_kernel();
    uint2 range = coadds.ranges[blockIdx.x];
    int top = warp() * COADD_ROWS, psi[COADD_ROWS] = {}, phi[COADD_ROWS] = {};
#pragma unroll 2
    for (u32 index = range.x; index < range.y; index++) {
        SubpixelCorner corner = coadds.corners[index];
        usize start = start_of(stage.layout, corner.pixel) + top * stage.layout.pitch + lane();
        add_interpolated(stage.psi + start, stage.layout.pitch, corner.offset, psi);
        add_interpolated(stage.phi + start, stage.layout.pitch, corner.offset, phi);
    }
    for (int y = 0; y < COADD_ROWS; y++) {
        reinterpret_cast<int*>(coadds.stamps[blockIdx.x].psi)[(top + y) * COADD_SIDE + lane()] = psi[y];
        reinterpret_cast<int*>(coadds.stamps[blockIdx.x].phi)[(top + y) * COADD_SIDE + lane()] = phi[y];
    }
}
