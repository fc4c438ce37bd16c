// Weighted least squares for the kernel's taps, or the slots' weights, on the anchors' stamps.
#pragma once
#include "distortion.cuh"
#include "whiten/combine.cuh"

constexpr int STAMP = 12;
constexpr int STAMP_PIXELS = STAMP * STAMP;
constexpr int SURROUND = STAMP + 2 * RADIUS;
constexpr double KERNEL_STIFFNESS = 30.0;
constexpr double ROUNDING_RIDGE = 1e-6;
constexpr float LINEAR_RANGE = 0.9f;
constexpr float INTRUDER_SIGMA = 6.0f;
constexpr float INTRUDER_SHARE = 0.75f;

// The square that is fitted around an anchor.
struct Stamp {
    int left, top;
    bool usable;

    DEVICE Stamp(const CudaFrame& frame, int reference_star) {
        const StarMatch& star_match = frame.star_matches[reference_star];
        left = frame.reference_stars[reference_star].corner[0] + __float2int_rn(star_match.offset[0]) +
               (PATCH - STAMP) / 2;
        top = frame.reference_stars[reference_star].corner[1] + __float2int_rn(star_match.offset[1]) +
              (PATCH - STAMP) / 2;
        usable =
            is_found(star_match) && image_view(frame, nullptr).holds(left - RADIUS, top - RADIUS, SURROUND);
    }
};

// One term of the fit, at each pixel of a stamp.
using Column = float[STAMP_PIXELS];

// Lanes that share a column, each with every fourth group of four pixels.
constexpr int SHARERS = 4;
constexpr int SHARED_GROUPS = STAMP_PIXELS / 4 / SHARERS;

DEVICE float4& own_group(Column& column, int n) {
    return reinterpret_cast<float4*>(column)[n * SHARERS + lane() % SHARERS];
}
DEVICE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float plus_dot(float sum, float4 a, float4 b) {
    return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// Takes out each column's weighted mean, which gives the stamp a sky level of its own, and applies
// the roots of the weights.
DEVICE void centre_columns(Column* columns, int count, Column& roots) {
    for (int first = 0; first < count; first += THREADS / SHARERS) {
        int term = first + threadIdx.x / SHARERS;
        float4 values[SHARED_GROUPS], root[SHARED_GROUPS];
        float sum = 0, total = 0;
        for (int n = 0; n < SHARED_GROUPS; n++) {
            values[n] = term < count ? own_group(columns[term], n) : float4{}, root[n] = own_group(roots, n);
            sum = plus_dot(sum, values[n], times(root[n], root[n])),
            total = plus_dot(total, root[n], root[n]);
        }
        float level = warp_sum<SHARERS>(sum) / fmaxf(warp_sum<SHARERS>(total), 1e-37f);
        for (int n = 0; n < SHARED_GROUPS; n++) {
            auto [x, y, z, w] = values[n];
            if (term < count)
                own_group(columns[term], n) = times({x - level, y - level, z - level, w - level}, root[n]);
        }
    }
}

// The products of `n` columns with each other and with the next: the upper triangle of n rows of
// n + 1. They are taken in squares, so that a read of shared memory feeds several.
DEVICE void multiply_columns(Column* columns, int n, float* sums) {
    constexpr int EDGE = 5;
    static_assert((MAX_HISTORY + 1) % EDGE == 0);
    int across = n / EDGE + 1, squares = across * (across + 1) / 2;
    for (int first = 0; first < squares; first += THREADS / SHARERS) {
        int square = first + threadIdx.x / SHARERS, top = 0, left = min(square, squares - 1);
        while (left >= across) left -= across - ++top;
        top *= EDGE, left *= EDGE;
        float products[EDGE][EDGE] = {};
#pragma unroll 1
        for (int group = 0; group < SHARED_GROUPS; group++) {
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
            float sum = warp_sum<SHARERS>(products[k / EDGE][k % EDGE]);
            if (lane() % SHARERS == k % SHARERS && square < squares && i < n && j <= n)
                sums[i * (n + 1) + j] = sum;
        }
    }
}

// What `write_mean` will give one pixel. It is seldom needed, and too long to repeat.
__device__ __noinline__ float bent_mean_at(const CudaFrame& frame, const Whiten& stage, int x, int y) {
    Ring ring(frame, stage);
    auto mean = [&](int u, int v) { return mean_at(frame, stage, ring, ring.cell(u, v)); };
    return has_distortion(frame) ? sample(frame, mean, source_of(frame, WarpDirection::Distort, x, y))
                                 : mean(x, y);
}

// MAX_ANCHORS blocks, one per stamp. Writes the upper triangle of its normal equations.
KERNEL whiten_stamp_sums(const __grid_constant__ CudaFrame frame, const __grid_constant__ Whiten stage) {
    wait_for_previous_kernel();
    const FrameState& state = *frame.state;
    Stamp stamp(frame, blockIdx.x);
    bool is_in_ring = is_mean_in_ring(frame, stage);
    if (is_halted(frame) | (blockIdx.x >= state.params.reference.reference_stars)) return;
    __shared__ __align__(16) Column columns[MAX_HISTORY + 1], roots;
    __shared__ float model[SURROUND][SURROUND], priors[MAX_HISTORY];
    const Recipe& recipe = *stage.recipe;
    int me = threadIdx.x, n = stage.unknowns;
    int i = me % STAMP, j = me / STAMP, x = stamp.left + i, y = stamp.top + j;
    float per_sigma = 1 / state.noise,
          ceiling = LINEAR_RANGE * (state.params.reference.saturation - state.sky) * per_sigma;
    float value = (image_view(frame, stage.input).at(x, y) - mesh_at(frame.sky, x, y).level) * per_sigma;

    bool linear = stamp.usable;
    auto cut_model = [&](auto mean) {
        for_each_in_square<SURROUND>([&](int i, int j) {
            model[j][i] = mean(stamp.left - RADIUS + i, stamp.top - RADIUS + j) * per_sigma;
            linear &= model[j][i] < ceiling;
        });
    };
    if (is_in_ring) {
        reading_model(frame, stage, true, cut_model);
    } else if (stamp.usable) {
        cut_model([&](int x, int y) { return bent_mean_at(frame, stage, x, y); });
    }
    if (me < n)
        priors[me] = stage.method == MATCHED ? recipe.kernel[me / TAPS][me % TAPS] : recipe.weights[me];
    linear = __syncthreads_and(linear);
    if (me == 0) stage.stamp_used[blockIdx.x] = linear;
    if (!linear) return;

    if (me < STAMP_PIXELS) {
        float mean = model[j + RADIUS][i + RADIUS], light = recipe.gain * fmaxf(mean, 0), near = 0;
        for (int k = 0; k < 9; k++)
            near = fmaxf(near, recipe.gain * model[j + RADIUS - 1 + k / 3][i + RADIUS - 1 + k % 3]);
        float variance = 1 + recipe.photon * light + square(recipe.mismatch * near);
        bool ordinary =
            value < ceiling && value - light < INTRUDER_SIGMA * sqrtf(variance) + INTRUDER_SHARE * near;
        roots[me] = ordinary ? rsqrtf(variance) : 0;

        float target = or_zero(value);
        if (stage.method == MATCHED) {
#pragma unroll
            for (int tap = 0; tap < TAPS * TAPS; tap++)
                target -= priors[tap] * (columns[tap][me] = model[j + tap / TAPS][i + tap % TAPS]);
        } else {
            Ring ring(frame, stage);
            for (int slot = 0; slot < n; slot++) {
                auto read = [&](int u, int v) {
                    int stored = stage.slots[slot * ring.cells() + ring.cell(u, v)];
                    return stored == 0 ? blank() : stored;
                };
                float stored = has_distortion(frame)
                                   ? sample(frame, read, source_of(frame, WarpDirection::Distort, x, y))
                                   : read(x, y);
                float term = !recipe.uses(slot) ? 0
                             : isnan(stored)    ? mean
                                                : stored * state.params.reference.quantum * per_sigma;
                target -= priors[slot] * (columns[slot][me] = term);
            }
        }
        columns[n][me] = target;
    }
    __syncthreads();
    centre_columns(columns, n + 1, roots);
    __syncthreads();
    multiply_columns(columns, n, stage.stamp_sums + blockIdx.x * n * (n + 1));
}

// One warp per entry of the system.
KERNEL whiten_add_stamps(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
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
        sum += ROUNDING_RIDGE * sum +
               (stage.method == MATCHED ? KERNEL_STIFFNESS : stage.ridge * max(used, 1) * STAMP_PIXELS);
    if (lane() > 0) return;
    stage.system[entry] = sum;
    if (j < n) stage.system[j * (n + 1) + i] = sum;
}

// Any grid. The first block solves the system. If the mean needs a plane, the others make a start on that.
KERNEL __launch_bounds__(THREADS, 3) whiten_solve(CudaFrame frame, Whiten stage) {
    wait_for_previous_kernel();
    bool halted = is_halted(frame), needs_plane = (stage.method == MATCHED) & !is_mean_in_ring(frame, stage);
    if (blockIdx.x == 0) {
        int me = threadIdx.x, n = stage.unknowns;
        float* fitted = stage.method == MATCHED ? stage.recipe->kernel[0] : stage.recipe->weights;
        float prior = fitted[min(me, n - 1)];
        double change;
        if (solve(stage.system, n, change) && !halted && me < n) fitted[me] = prior + float(change);
    }
    if (needs_plane && !halted) write_mean(frame, stage);
}
