// The shelf of significance images, and its sums. Mirrors src/stages/stack.
#include "common.cuh"

constexpr float SIGNAL_UNIT = 24;
constexpr float WEIGHT_UNIT = 160;
constexpr float STACK_CLIP = 4;
constexpr float BEST_QUALITY = 1.5f;
constexpr float WIPED_SNR = 7;
constexpr float WING_SIGMAS = 4;
constexpr float WING_POWER = 0.2f;
constexpr float WIDEST_WIPE = 48;
constexpr int SWATH_WIDTH = 64;
constexpr int SWATH_HEIGHT = 32;
constexpr int PLOT = 8;
constexpr int QUARTERS = 4;
constexpr int FAN_REACH = 2;
constexpr int FRACTION_BITS = 8;
constexpr int STAMP = 32;
constexpr int MARGIN_WIDTH = 80;
constexpr int MARGIN_HEIGHT = SWATH_HEIGHT + 2 * FAN_REACH;
constexpr int LONGEST_WINDOW = 128;

struct Receipt {
    u32 slot;
    float per_sigma, quality, noise;
};

struct Corner {
    u32 slot;
    int x, y;
};

struct Stack {
    int width, height;
    u32 pitch, slots;
    u8 *signal, *weight;
    Receipt* receipt;

    DEVICE usize start(Corner corner) const {
        usize top = usize(corner.slot) * (height + MARGIN_HEIGHT) + MARGIN_HEIGHT + 1;
        return (top + clamp(corner.y, -MARGIN_HEIGHT, height)) * pitch +
               clamp(corner.x, -MARGIN_WIDTH, width);
    }
};

struct Swept {
    u32 slot;
    int lead;
};

struct Sweep {
    const Swept* frames;
    const int2 *drifts, *fans;
    u32* best;
    u32 ends[QUARTERS];
    u32 fan_count, shares;
};

struct Stamp {
    short signal[STAMP * STAMP];
    u16 weight[STAMP * STAMP];
};

struct Piles {
    const Corner* corners;
    const uint2* ranges;
    Stamp* stamps;
};

// One thread. Moves on to the next slot.
KERNEL stack_turn(CudaFrame frame, Stack stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    const FrameState& state = *frame.state;
    float scatter = frame.scatter.typical->noise;
    float depth = state.transparency / state.usual_transparency * state.usual_noise / state.noise;
    float quality = depth > 0 && isfinite(depth) ? fminf(square(depth), BEST_QUALITY) : 1;
    u32 slot = (stage.receipt->slot + 1) % stage.slots;
    *stage.receipt = {slot, 1 / scatter, quality, state.noise * scatter * sqrtf(quality)};
}

// One thread per four pixels of a row. Reads 8 bytes and writes 2 per pixel.
KERNEL stack_shelve(CudaFrame frame, Stack stage) {
    wait_for_previous_kernel();
    int across = (frame.width + 3) / 4, left = global_thread() % across * 4, y = global_thread() / across;
    if (is_halted(frame) || y >= frame.height) return;
    Receipt receipt = *stage.receipt;
    u32 signals = 0, weights = 0;
#pragma unroll
    for (int k = 0; k < 4; k++) {
        if (left + k >= frame.width) break;
        int pixel = y * frame.width + left + k;
        float weight =
            clamp(or_zero(load_read_only(frame.weight + pixel) * receipt.quality), 0.f, 255 / WEIGHT_UNIT);
        float sigmas =
            clamp(or_zero(load_read_only(frame.score + pixel) * receipt.per_sigma), -STACK_CLIP, STACK_CLIP);
        signals |= (__float2int_rn(SIGNAL_UNIT * sigmas * sqrtf(weight)) & 0xff) << 8 * k;
        weights |= __float2int_rn(WEIGHT_UNIT * weight) << 8 * k;
    }
    usize start = stage.start({receipt.slot, left, y});
    *reinterpret_cast<u32*>(stage.signal + start) = signals;
    *reinterpret_cast<u32*>(stage.weight + start) = weights;
}

// Shared among `threads` threads.
DEVICE void wipe(const CudaFrame& frame, const Stack& stage, Detection bright, int thread, int threads) {
    float radius = fminf(WING_SIGMAS * frame.state->star_sigma * powf(bright.snr, WING_POWER), WIDEST_WIPE);
    for_each_pixel_within(bright, radius, frame.width, frame.height, thread, threads, [&](int x, int y) {
        usize pixel = stage.start({stage.receipt->slot, x, y});
        stage.signal[pixel] = stage.weight[pixel] = 0;
    });
}

// Any grid: a block per detection.
KERNEL stack_wipe(CudaFrame frame, Stack stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    for (u32 index = blockIdx.x; index < min(frame.state->peaks, frame.listed); index += gridDim.x) {
        Detection bright = frame.detections[index];
        if (bright.snr >= WIPED_SNR) wipe(frame, stage, bright, threadIdx.x, THREADS);
    }
}

// One thread per pixel. Wipes the bright summits: `detect` does not list those that are cosmic rays.
KERNEL stack_wipe_spikes(CudaFrame frame, Stack stage) {
    wait_for_previous_kernel();
    int pixel = global_thread(), x = pixel % frame.width, y = pixel / frame.width;
    if (is_halted(frame) || y >= frame.height) return;
    float peak = frame.score[pixel], snr = peak * stage.receipt->per_sigma;
    if (!(snr >= WIPED_SNR)) return;
    auto is_higher = [&](bool is_inside, int step) { return is_inside && frame.score[pixel + step] > peak; };
    bool is_lower = is_higher(x > 0, -1) || is_higher(x + 1 < frame.width, 1) ||
                    is_higher(y > 0, -frame.width) || is_higher(y + 1 < frame.height, frame.width);
    if (!is_lower) wipe(frame, stage, {float(x), float(y), 0, snr}, 0, 1);
}

// The sweep keeps two sums of 16 bits in each word. Every signal has 128 added, so that none is
// negative and no carry passes between the two.
constexpr int SIGNAL_BIAS = 128;
// A row of a quarter's sum, in fours of pixels; and with padding, so that a plot's start is aligned.
constexpr int FOURS = (SWATH_WIDTH + 2 * FAN_REACH) / 4;
constexpr int PADDED_FOURS = FOURS + 1;
using Quarters = uint2[QUARTERS][MARGIN_HEIGHT][PADDED_FOURS];

// Adds four neighbouring pixels over some frames. `offset` is a multiple of 4.
DEVICE uint2 add_frames(const u8* signal, const usize* starts, int first, int end, u32 offset) {
    u32 even = 0, odd = 0;
#pragma unroll 4
    for (int frame = first; frame < end; frame++) {
        usize start = starts[frame];
        const u32* words = reinterpret_cast<const u32*>(signal + offset + (start & ~3ull));
        u32 biased =
            __funnelshift_r(load_read_only(words), load_read_only(words + 1), 8 * u32(start)) ^ 0x80808080;
        even += biased & 0x00ff00ff, odd += __byte_perm(biased, 0, 0x4341);
    }
    return {__byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632)};
}

// Where a quarter's sum is read for one velocity of a fan, from FAN_REACH early: SHIFTS in sweep.rs.
DEVICE constexpr int shift(int step, int quarter) {
    int way = quarter < QUARTERS / 2 ? -1 : 1;
    bool is_outer = quarter == 0 || quarter == QUARTERS - 1;
    return FAN_REACH + way * (is_outer ? step : step / 2);
}

// The highest sum of any of a fan's velocities in one row of a plot, in the top 16 bits.
DEVICE u32 highest_sum(const Quarters& quarters, int plot, int y) {
    u32 highest = 0;
#pragma unroll
    for (int down = -FAN_REACH; down <= FAN_REACH; down++) {
        u32 rows[QUARTERS][PLOT / 2 + FAN_REACH];
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            const uint2* row = quarters[quarter][y + shift(down, quarter)] + 2 * plot;
            uint4 head = *reinterpret_cast<const uint4*>(row);
            u32* words = rows[quarter];
            words[0] = head.x, words[1] = head.y, words[2] = head.z, words[3] = head.w;
            words[4] = row[2].x, words[5] = row[2].y;
        }
#pragma unroll
        for (int across = -FAN_REACH; across <= FAN_REACH; across++) {
#pragma unroll
            for (int pair = 0; pair < PLOT / 2; pair++) {
                u32 sums = 0;
#pragma unroll
                for (int quarter = 0; quarter < QUARTERS; quarter++) {
                    int x = 2 * pair + shift(across, quarter);
                    const u32* words = rows[quarter] + x / 2;
                    sums += x % 2 ? __byte_perm(words[0], words[1], 0x5432) : words[0];
                }
                highest = max(highest, max(sums, sums << 16));
            }
        }
    }
    return highest;
}

// `shares` blocks per swath, each with its share of the fans. `best` starts as zeros.
KERNEL __launch_bounds__(THREADS) stack_sweep(Stack stage, const __grid_constant__ Sweep sweep) {
    wait_for_previous_kernel();
    __shared__ __align__(16) Quarters quarters;
    __shared__ usize starts[LONGEST_WINDOW];
    int swath = blockIdx.x / sweep.shares, across = (stage.width + SWATH_WIDTH - 1) / SWATH_WIDTH;
    int left = swath % across * SWATH_WIDTH, top = swath / across * SWATH_HEIGHT;
    int frames = sweep.ends[QUARTERS - 1];
    int plot = threadIdx.x % (SWATH_WIDTH / PLOT), y = threadIdx.x / (SWATH_WIDTH / PLOT);
    auto rounded = [](int offset) { return (offset + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS; };

    u32 best = 0;
    for (u32 number = blockIdx.x % sweep.shares; number < sweep.fan_count; number += sweep.shares) {
        if (threadIdx.x < frames) {
            Swept frame = sweep.frames[threadIdx.x];
            int2 drift = sweep.drifts[usize(swath) * frames + threadIdx.x], fan = sweep.fans[number];
            starts[threadIdx.x] =
                stage.start({frame.slot, left - FAN_REACH + rounded(drift.x + fan.x * frame.lead),
                             top - FAN_REACH + rounded(drift.y + fan.y * frame.lead)});
        }
        __syncthreads();
        for (int item = threadIdx.x; item < QUARTERS * MARGIN_HEIGHT * FOURS; item += THREADS) {
            int four = item % FOURS, row = item / FOURS % MARGIN_HEIGHT,
                quarter = item / (FOURS * MARGIN_HEIGHT);
            int first = quarter > 0 ? sweep.ends[quarter - 1] : 0;
            quarters[quarter][row][four] =
                add_frames(stage.signal, starts, first, sweep.ends[quarter], row * stage.pitch + 4 * four);
        }
        __syncthreads();
        best = max(best, (highest_sum(quarters, plot, y) & 0xffff0000) | number);
    }
    int plots_across = across * (SWATH_WIDTH / PLOT);
    u32 rebias = u32(32768 - SIGNAL_BIAS * frames) << 16;
    atomicMax(sweep.best + (top + y) / PLOT * plots_across + left / PLOT + plot, best + rebias);
}

// One block per pile.
KERNEL stack_add_up(Stack stage, Piles piles) {
    wait_for_previous_kernel();
    uint2 range = piles.ranges[blockIdx.x];
    for_each_in_square<STAMP>([&](int x, int y) {
        int signal = 0, weight = 0;
        for (u32 index = range.x; index < range.y; index++) {
            usize pixel = stage.start(piles.corners[index]) + y * stage.pitch + x;
            signal += static_cast<signed char>(load_read_only(stage.signal + pixel)),
                weight += load_read_only(stage.weight + pixel);
        }
        piles.stamps[blockIdx.x].signal[y * STAMP + x] = signal;
        piles.stamps[blockIdx.x].weight[y * STAMP + x] = weight;
    });
}
