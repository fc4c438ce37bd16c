// Weighted least squares for the kernel's taps, or the slots' weights, on the anchors' stamps.
#pragma once
#include "bend.cuh"
#include "whiten/ring.cuh"

constexpr int STAMP = 12;
constexpr int STAMP_PIXELS = STAMP * STAMP;
constexpr int SURROUND = STAMP + 2 * RADIUS;
constexpr double KERNEL_STIFFNESS = 30.0;
constexpr double ROUNDING_RIDGE = 1e-6;
constexpr float LINEAR_RANGE = 0.9f;
constexpr float INTRUDER_SIGMA = 6.0f;
constexpr float INTRUDER_SHARE = 0.75f;
constexpr int SOLVER_THREADS = 1024;
constexpr int SOLVER_ROWS = 5;

// The square that is fitted around an anchor.
struct Stamp {
    int left, top;
    bool usable;

    DEVICE Stamp(const Frame& frame, int anchor) {
        const Sighting& sighting = frame.sightings[anchor];
        left = frame.anchors[anchor].corner[0] + __float2int_rn(sighting.offset[0]) + (PATCH - STAMP) / 2;
        top = frame.anchors[anchor].corner[1] + __float2int_rn(sighting.offset[1]) + (PATCH - STAMP) / 2;
        usable = sighting.found() && frame.plane(nullptr).holds(left - RADIUS, top - RADIUS, SURROUND);
    }
};

// Padded so that 16-byte reads of neighbouring columns fall into different banks.
using Column = float[STAMP_PIXELS + 4];

DEVICE float dot(const Column& left, const Column& right) {
    float4 sum = {};
#pragma unroll 6
    for (int n = 0; n < STAMP_PIXELS; n += 4) {
        float4 a = *reinterpret_cast<const float4*>(left + n),
               b = *reinterpret_cast<const float4*>(right + n);
        sum.x += a.x * b.x, sum.y += a.y * b.y, sum.z += a.z * b.z, sum.w += a.w * b.w;
    }
    return (sum.x + sum.y) + (sum.z + sum.w);
}

// MAX_ANCHORS blocks, one per stamp. Writes the upper triangle of its normal equations.
KERNEL whiten_stamp_sums(Frame frame, Whiten stage) {
    const State& state = *frame.state;
    if (frame.halted() || blockIdx.x >= state.cue.reference.anchors) return;
    __shared__ __align__(16) Column columns[MAX_HISTORY + 1], weights;
    __shared__ float model[SURROUND][SURROUND], priors[MAX_HISTORY], levels[MAX_HISTORY + 1];
    const Recipe& recipe = *stage.recipe;
    Stamp stamp(frame, blockIdx.x);
    int me = threadIdx.x, n = stage.unknowns;
    float per_sigma = 1 / state.noise,
          ceiling = LINEAR_RANGE * (state.cue.reference.saturation - state.sky) * per_sigma;

    bool linear = stamp.usable;
    for_each_in_square<SURROUND>([&](int i, int j) {
        model[j][i] =
            frame.plane(stage.model).at(stamp.left - RADIUS + i, stamp.top - RADIUS + j) * per_sigma;
        linear &= model[j][i] < ceiling;
    });
    if (me < n)
        priors[me] = stage.method == MATCHED ? recipe.kernel[me / TAPS][me % TAPS] : recipe.weights[me];
    linear = __syncthreads_and(linear);
    if (me == 0) stage.stamp_used[blockIdx.x] = linear;
    if (!linear) return;

    float total[] = {0};
    if (me < STAMP_PIXELS) {
        int i = me % STAMP, j = me / STAMP, x = stamp.left + i, y = stamp.top + j;
        float value = (stage.input[y * frame.width + x] - frame.sky.at(x, y).level) * per_sigma;
        float mean = model[j + RADIUS][i + RADIUS], light = recipe.gain * fmaxf(mean, 0), near = 0;
        for (int k = 0; k < 9; k++)
            near = fmaxf(near, recipe.gain * model[j + RADIUS - 1 + k / 3][i + RADIUS - 1 + k % 3]);
        float variance = 1 + recipe.photon * light + square(recipe.mismatch * near);
        bool ordinary =
            value < ceiling && value - light < INTRUDER_SIGMA * sqrtf(variance) + INTRUDER_SHARE * near;
        weights[me] = total[0] = ordinary ? 1 / variance : 0;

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
                float stored = frame.bent() ? sample(frame, read, source_of(frame, BEND, x, y)) : read(x, y);
                float term = !recipe.uses(slot) ? 0
                             : isnan(stored)    ? mean
                                                : stored * state.cue.reference.quantum * per_sigma;
                target -= priors[slot] * (columns[slot][me] = term);
            }
        }
        columns[n][me] = target;
    }
    block_sums(total);

    // Taking out each column's weighted mean gives the stamp a sky level of its own.
    if (me <= n) levels[me] = dot(columns[me], weights) / fmaxf(total[0], 1e-37f);
    __syncthreads();
    if (me < STAMP_PIXELS) {
        float root = sqrtf(weights[me]);
#pragma unroll 10
        for (int term = 0; term <= n; term++) columns[term][me] = (columns[term][me] - levels[term]) * root;
    }
    __syncthreads();

    // Row i of the triangle and row n - 1 - i are together n + 3 long, so the work is even.
    float* sums = stage.stamp_sums + blockIdx.x * n * (n + 1);
    for (int item = me; item < (n + 1) / 2 * (n + 3); item += THREADS) {
        int i = item / (n + 3), j = i + item % (n + 3);
        if (j > n && 2 * i + 1 == n) continue;
        if (j > n) j -= i + 2, i = n - 1 - i;
        sums[i * (n + 1) + j] = dot(columns[i], columns[j]);
    }
}

// One warp per entry of the system.
KERNEL whiten_add_stamps(Frame frame, Whiten stage) {
    int n = stage.unknowns, entry = global_thread() / WARP, i = entry / (n + 1), j = entry % (n + 1);
    if (frame.halted() || i >= n || j < i) return;
    double sum = 0;
    int used = 0;
    for (int stamp = lane(); stamp < frame.state->cue.reference.anchors; stamp += WARP) {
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

// One block of SOLVER_THREADS.
KERNEL __launch_bounds__(SOLVER_THREADS) whiten_solve(Frame frame, Whiten stage) {
    if (frame.halted()) return;
    __shared__ double system[MAX_HISTORY * (MAX_HISTORY + 1)];
    int me = threadIdx.x, n = stage.unknowns;
    for (int entry = me; entry < n * (n + 1); entry += SOLVER_THREADS) system[entry] = stage.system[entry];
    if (!solve<SOLVER_ROWS>(system, n) || me >= n) return;
    float* fitted =
        stage.method == MATCHED ? &stage.recipe->kernel[me / TAPS][me % TAPS] : &stage.recipe->weights[me];
    *fitted += float(system[me * (n + 1) + n]);
}
