// How the current frame is to be predicted.
#pragma once
#include "pane.cuh"
#include "solve.cuh"

constexpr int MAX_HISTORY = 64;
static_assert(MAX_HISTORY <= MOST_UNKNOWNS);
constexpr int RADIUS = 3;
constexpr int TAPS = 2 * RADIUS + 1;
constexpr int SLACK = 32;
constexpr int LEAST_AWAKE = 2;
// The monomials of two variables up to the fourth degree.
constexpr int MOST_MONOMIALS = 15;

enum Method : int { MATCHED, POLYNOMIAL, REGRESSION, MEDIAN };

struct Entry {
    float fraction[2];
    float transparency;
};

struct Recipe {
    Entry entries[MAX_HISTORY];
    float weights[MAX_HISTORY];
    float kernel[TAPS][TAPS];
    int first_cell[2];
    float fraction[2];
    int window[2], last_window[2];
    u32 slot, head;
    int resting[2];
    u32 frames;
    float gain, photon, mismatch;

    DEVICE bool uses(int index) const {
        return entries[index].transparency > 0 && index != resting[0] && index != resting[1];
    }
    DEVICE float lag(int index, int axis) const { return entries[index].fraction[axis] - fraction[axis]; }
};

// How far the blocks of a kernel have got.
struct Tallies {
    u32 begun;
    TaskCounter combined, amended;
};

struct Whiten {
    Recipe* recipe;
    int *slots, *sum;
    u8 *count, *held;
    const float* input;
    float *model, *residual;
    float* stamp_sums;
    u32* stamp_used;
    Tallies* tallies;
    double* system;
    struct Sample* samples;
    CudaMesh leftover;
    double ridge;
    Method method;
    u32 history, degree, hold, unknowns;
    Pass pass;
    u32 moved_slot;
};

DEVICE int modulo(int value, int length) {
    int rest = value % length;
    return rest < 0 ? rest + length : rest;
}

// The taps that sample a row `offset` pixels to the right of their centre. A whole warp must call
// it: each TAPS + 1 lanes in a row share an offset, and get one tap each.
DEVICE float lanczos(float offset) {
    int tap = lane() % (TAPS + 1);
    float distance = fabsf(tap - RADIUS - offset);
    float lobes = 3 * sinpif(distance) * sinpif(distance * (1.f / 3)) * reciprocal(square(PI * distance));
    float value = tap == TAPS ? 0 : distance < 1e-4f ? 1 : distance < 3 ? lobes : 0;
    return value / warp_sum<TAPS + 1>(value);
}

// Thread k, whose slot has this lag, gets its weight; `otherwise` if the system is singular.
DEVICE float polynomial_weight(const Whiten& stage, bool filled, const float (&lag)[2], float otherwise) {
    __shared__ double rows[MAX_HISTORY][MOST_MONOMIALS], system[MOST_MONOMIALS * (MOST_MONOMIALS + 1)];
    int me = threadIdx.x, terms = (stage.degree + 1) * (stage.degree + 2) / 2;
    if (me < MAX_HISTORY) {
        double* row = rows[me];
        row[0] = filled;
        for (int order = 1, first = 1; order <= stage.degree; first += ++order) {
            for (int power = 0; power < order; power++)
                row[first + power] = row[first - order + power] * lag[0];
            row[first + order] = row[first - 1] * lag[1];
        }
    }
    __syncthreads();
    if (me < terms * (terms + 1)) {
        int i = me / (terms + 1), j = me % (terms + 1);
        double sum = j == terms ? i == 0 : i == j && i > 0 ? stage.ridge : 0;
        for (int slot = 0; slot < stage.history && j < terms; slot++) sum += rows[slot][i] * rows[slot][j];
        system[me] = sum;
    }
    double unknown, weight = 0;
    if (!solve(system, terms, unknown)) return otherwise;
    if (me < terms) system[me] = unknown;
    __syncthreads();
    for (int term = 0; term < terms && me < MAX_HISTORY; term++) weight += rows[me][term] * system[term];
    return weight;
}

// For one block. Thread k looks after slot k, and after tap k of the kernel.
DEVICE void write_recipe(const CudaFrame& frame, const Whiten& stage) {
    const FrameState& state = *frame.state;
    Recipe& recipe = *stage.recipe;
    int me = threadIdx.x;
    Entry entry = me < MAX_HISTORY ? recipe.entries[me] : Entry{};
    if (me == state.params.warm_up) entry.transparency = recipe.entries[me].transparency = 0;
    int warm_up = state.params.warm_up;
    bool neighbour = warm_up >= 0 && abs(me - warm_up) == 1;
    bool rests = __syncthreads_count(entry.transparency > 0 && !neighbour) >= LEAST_AWAKE && warm_up >= 0;
    if (rests && neighbour) entry.transparency = 0;
    float lag[2];
    for (int axis = 0; axis < 2; axis++) {
        int offset = __double2int_rn(state.pose[axis]);
        float fraction = state.pose[axis] - offset;
        lag[axis] = entry.fraction[axis] - fraction;
        if (me > 0) continue;
        recipe.first_cell[axis] = modulo(-offset, (axis ? frame.height : frame.width) + SLACK);
        recipe.fraction[axis] = fraction;
    }

    bool filled = entry.transparency > 0;
    float sums[] = {float(filled), entry.transparency, entry.transparency * lag[0],
                    entry.transparency * lag[1]};
    block_sums(sums);
    auto [frames, light, lag_x, lag_y] = sums;
    bool matched = stage.method == MATCHED && light > 0;
    float gain = matched ? state.transparency * frames / light : 1;
    float tap = lanczos(matched ? (lane() <= TAPS ? lag_x : lag_y) / light : 0);
    float across = __shfl_sync(ALL_LANES, tap, me % TAPS),
          down = __shfl_sync(ALL_LANES, tap, TAPS + 1 + me / TAPS);
    if (me < TAPS * TAPS) recipe.kernel[me / TAPS][me % TAPS] = gain * down * across;
    float weight = filled ? 1 / frames : 0;
    if (stage.method == POLYNOMIAL) weight = polynomial_weight(stage, filled, lag, weight);
    if (me < MAX_HISTORY) recipe.weights[me] = weight;
    if (me == 0) {
        recipe.slot = state.params.warm_up >= 0 ? state.params.warm_up : recipe.head;
        recipe.resting[0] = rests ? warm_up - 1 : -1,
        recipe.resting[1] = rests && warm_up + 1 < stage.history ? warm_up + 1 : -1;
        recipe.frames = frames, recipe.gain = gain;
    }
}
