// Weighted least squares for the kernel's taps, or the slots' weights, on stamps around the reference stars.
#pragma once
#include "distortion.cuh"
#include "generated/whiten_psf_matching.cuh"
#include "whiten/template.cuh"

// The square that is fitted around a reference star.
struct Stamp {
    int left, top;
    bool is_usable;

    DEVICE Stamp(const CudaFrame& frame, int star) {
        const StarMatch& star_match = frame.star_matches[star];
        left = frame.reference_stars[star].corner[0] + __float2int_rn(star_match.offset[0]) +
               (STAR_PATCH_SIDE - STAMP_SIDE) / 2;
        top = frame.reference_stars[star].corner[1] + __float2int_rn(star_match.offset[1]) +
              (STAR_PATCH_SIDE - STAMP_SIDE) / 2;
        is_usable = is_found(star_match) &&
                    image_view(frame, nullptr).holds(left - KERNEL_RADIUS, top - KERNEL_RADIUS, PADDED_SIDE);
    }
};

// One term of the fit, at each pixel of a stamp.
using BasisStamp = float[STAMP_PIXELS];

// Lanes that share a column, each with every fourth group of four pixels.
constexpr int COLUMN_LANES = 4;
constexpr int LANE_GROUPS = STAMP_PIXELS / 4 / COLUMN_LANES;

DEVICE float4& own_group(BasisStamp& column, int n) {
    return reinterpret_cast<float4*>(column)[n * COLUMN_LANES + lane() % COLUMN_LANES];
}
DEVICE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float plus_dot(float sum, float4 a, float4 b) {
    return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// Takes out each column's weighted mean if the stamp has a sky level of its own, and applies
// the roots of the weights.
DEVICE void centre_columns(BasisStamp* columns, int count, BasisStamp& roots, bool has_own_level) {
    for (int first = 0; first < count; first += THREADS / COLUMN_LANES) {
        int term = first + threadIdx.x / COLUMN_LANES;
        float4 values[LANE_GROUPS], root[LANE_GROUPS];
        float sum = 0, total = 0;
        for (int n = 0; n < LANE_GROUPS; n++) {
            values[n] = term < count ? own_group(columns[term], n) : float4{}, root[n] = own_group(roots, n);
            sum = plus_dot(sum, values[n], times(root[n], root[n])),
            total = plus_dot(total, root[n], root[n]);
        }
        float level = warp_sum<COLUMN_LANES>(sum) / fmaxf(warp_sum<COLUMN_LANES>(total), 1e-37f);
        if (!has_own_level) level = 0;
        for (int n = 0; n < LANE_GROUPS; n++) {
            auto [x, y, z, w] = values[n];
            if (term < count)
                own_group(columns[term], n) = times({x - level, y - level, z - level, w - level}, root[n]);
        }
    }
}

// The products of `n` columns with each other and with the next: the upper triangle of n rows of
// n + 1. They are taken in squares, so that a read of shared memory feeds several.
DEVICE void multiply_columns(BasisStamp* columns, int n, float* sums) {
    constexpr int EDGE = 5;
    static_assert((MAX_HISTORY + 1) % EDGE == 0);
    int across = n / EDGE + 1, squares = across * (across + 1) / 2;
    for (int first = 0; first < squares; first += THREADS / COLUMN_LANES) {
        int square = first + threadIdx.x / COLUMN_LANES, top = 0, left = min(square, squares - 1);
        while (left >= across) left -= across - ++top;
        top *= EDGE, left *= EDGE;
        float products[EDGE][EDGE] = {};
#pragma unroll 1
        for (int group = 0; group < LANE_GROUPS; group++) {
            float4 down[EDGE], along[EDGE];
            for (int k = 0; k < EDGE; k++)
                down[k] = own_group(columns[top + k], group), along[k] = own_group(columns[left + k], group);
            for (int k = 0; k < EDGE * EDGE; k++)
                products[k / EDGE][k % EDGE] =
                    plus_dot(products[k / EDGE][k % EDGE], down[k / EDGE], along[k % EDGE]);
        }
#pragma unroll
        for (int k = 0; k < EDGE * EDGE; k++) {
            int i = top + k / EDGE, j = left + k % EDGE;
            float sum = warp_sum<COLUMN_LANES>(products[k / EDGE][k % EDGE]);
            if (lane() % COLUMN_LANES == k % COLUMN_LANES && square < squares && i < n && j <= n)
                sums[i * (n + 1) + j] = sum;
        }
    }
}

// What `write_mean` will give one pixel. It is seldom needed, and too long to inline.
__device__ __noinline__ float distorted_mean_at(const CudaFrame& frame, const WhitenKernelArgs& stage, int x,
                                                int y) {
    HistoryMap history(frame, stage);
    auto mean = [&](int u, int v) { return mean_at(frame, stage, history, history.cell(u, v)); };
    return has_distortion(frame) ? sample(frame, mean, source_of(frame, WarpDirection::Distort, x, y))
                                 : mean(x, y);
}

// MAX_REFERENCE_STARS blocks, one per stamp. Writes the upper triangle of its normal equations.
KERNEL whiten_stamp_sums(const __grid_constant__ CudaFrame frame,
                         const __grid_constant__ WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const FrameState& state = *frame.state;
    Stamp stamp(frame, blockIdx.x);
    bool is_in_history = is_mean_in_history(frame, stage);
    if (is_halted(frame) | (blockIdx.x >= state.params.reference.reference_stars)) return;
    __shared__ __align__(16) BasisStamp columns[MAX_HISTORY + 1], roots;
    __shared__ float template_image[PADDED_SIDE][PADDED_SIDE], priors[MAX_HISTORY];
    const TemplateModel& model = *stage.model;
    int me = threadIdx.x, n = stage.unknowns;
    int i = me % STAMP_SIDE, j = me / STAMP_SIDE, x = stamp.left + i, y = stamp.top + j;
    float inverse_noise = 1 / state.noise,
          linear_limit = LINEAR_RANGE * (state.params.reference.saturation - state.sky) * inverse_noise;
    float value = (image_view(frame, stage.input).at(x, y) - mesh_at(frame.sky, x, y).level) * inverse_noise;

    bool is_linear = stamp.is_usable;
    auto cut_template = [&](auto mean) {
        for_each_in_square<PADDED_SIDE>([&](int i, int j) {
            template_image[j][i] =
                mean(stamp.left - KERNEL_RADIUS + i, stamp.top - KERNEL_RADIUS + j) * inverse_noise;
            is_linear &= template_image[j][i] < linear_limit;
        });
    };
    if (is_in_history) {
        with_template(frame, stage, true, cut_template);
    } else if (stamp.is_usable) {
        cut_template([&](int x, int y) { return distorted_mean_at(frame, stage, x, y); });
    }
    if (me < n)
        priors[me] = stage.method == TemplateMethod::Matched
                         ? model.kernel[me / KERNEL_SIDE][me % KERNEL_SIDE]
                         : model.weights[me];
    is_linear = __syncthreads_and(is_linear);
    if (me == 0) stage.stamp_used[blockIdx.x] = is_linear;
    if (!is_linear) return;

    if (me < STAMP_PIXELS) {
        float mean = template_image[j + KERNEL_RADIUS][i + KERNEL_RADIUS],
              light = model.gain * fmaxf(mean, 0), nearby = 0;
        for (int k = 0; k < 9; k++)
            nearby = fmaxf(
                nearby,
                model.gain * template_image[j + KERNEL_RADIUS - 1 + k / 3][i + KERNEL_RADIUS - 1 + k % 3]);
        float variance = 1 + model.photon * light + square(model.mismatch * nearby);
        bool is_usable = value < linear_limit &&
                         value - light < REJECTION_SIGMA * sqrtf(variance) + REJECTION_SHARE * nearby;
        roots[me] = is_usable ? rsqrtf(variance) : 0;

        float target = or_zero(value);
        if (stage.method == TemplateMethod::Matched) {
#pragma unroll
            for (int tap = 0; tap < KERNEL_SIDE * KERNEL_SIDE; tap++)
                target -= priors[tap] *
                          (columns[tap][me] = template_image[j + tap / KERNEL_SIDE][i + tap % KERNEL_SIDE]);
        } else {
            HistoryMap history(frame, stage);
            for (int slot = 0; slot < n; slot++) {
                auto read = [&](int u, int v) {
                    int stored = stage.slots[slot * history.cells() + history.cell(u, v)];
                    return stored == 0 ? blank() : quanta_of(stored);
                };
                float stored = has_distortion(frame)
                                   ? sample(frame, read, source_of(frame, WarpDirection::Distort, x, y))
                                   : read(x, y);
                float term = !uses_slot(model, slot) ? 0
                             : isnan(stored) ? mean
                                             : stored * state.params.reference.quantum * inverse_noise;
                target -= priors[slot] * (columns[slot][me] = term);
            }
        }
        columns[n][me] = target;
    }
    __syncthreads();
    centre_columns(columns, n + 1, roots, state.params.reference.star_sigma <= MAX_ENCLOSED_SIGMA);
    __syncthreads();
    multiply_columns(columns, n, stage.stamp_sums + blockIdx.x * n * (n + 1));
}

// One warp per entry of the system. Adds up the stamps' sums and the ridge.
KERNEL whiten_normal_equations(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    int n = stage.unknowns, entry = global_thread() / WARP, i = entry / (n + 1), j = entry % (n + 1);
    if (is_halted(frame) || i >= n || j < i) return;
    double sum = 0;
    int used = 0;
#pragma unroll 2
    for (int stamp = lane(); stamp < frame.state->params.reference.reference_stars; stamp += WARP) {
        float share = stage.stamp_sums[stamp * n * (n + 1) + entry];
        if (stage.stamp_used[stamp]) sum += share, used++;
    }
    sum = warp_sum(sum), used = warp_sum(used);
    if (i == j)
        sum += ROUNDING_RIDGE * sum + (stage.method == TemplateMethod::Matched
                                           ? KERNEL_RIDGE
                                           : stage.ridge * max(used, 1) * STAMP_PIXELS);
    if (lane() > 0) return;
    stage.system[entry] = sum;
    if (j < n) stage.system[j * (n + 1) + i] = sum;
}

// Any grid. The first block solves the system. If the mean needs a plane, the others make a start on that.
KERNEL __launch_bounds__(THREADS, 3) whiten_solve(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    bool halted = is_halted(frame),
         needs_plane = (stage.method == TemplateMethod::Matched) & !is_mean_in_history(frame, stage);
    if (blockIdx.x == 0) {
        int me = threadIdx.x, n = stage.unknowns;
        float* fitted =
            stage.method == TemplateMethod::Matched ? stage.model->kernel[0] : stage.model->weights;
        float prior = fitted[min(me, n - 1)];
        auto correct = [&](auto change) {
            if (solve<MAX_UNKNOWNS>(stage.system, n, change) && !halted && me < n)
                fitted[me] = prior + change;
        };
        // GeForce and Jetson GPUs are slow at doubles, but under wide stars the taps are too alike for
        // floats.
        frame.state->params.reference.star_sigma <= MAX_ENCLOSED_SIGMA ? correct(0.f) : correct(0.);
    }
    if (needs_plane && !halted) write_mean(frame, stage);
}
