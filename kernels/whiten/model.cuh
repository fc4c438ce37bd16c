// The parameters of the current frame's template.
#pragma once
#include "generated/whiten.cuh"
#include "generated/whiten_model.cuh"
#include "block_region.cuh"
#include "whiten/solve.cuh"

static_assert(MAX_HISTORY <= MAX_UNKNOWNS);
// The monomials of two variables up to the highest degree.
constexpr int MAX_MONOMIALS = (MAX_SHIFT_DEGREE + 1) * (MAX_SHIFT_DEGREE + 2) / 2;
static_assert(MAX_MONOMIALS <= 16);

// Whether a slot is filled, and not left out.
DEVICE bool uses_slot(const TemplateModel& model, int slot) {
    return model.entries[slot].transparency > 0 && slot != model.left_out[0] && slot != model.left_out[1];
}

// Where a slot's stars lie relative to the current frame's, within a pixel.
DEVICE float offset_of(const TemplateModel& model, int slot, int axis) {
    return model.entries[slot].fraction[axis] - model.fraction[axis];
}

DEVICE int modulo(int value, int length) {
    int rest = value % length;
    return rest < 0 ? rest + length : rest;
}

// The Lanczos taps that sample a row `offset` pixels to the right of their centre. A whole warp must call it.
// Each KERNEL_SIDE + 1 lanes in a row share an offset, and get one tap each.
DEVICE float lanczos(float offset) {
    int tap = lane() % (KERNEL_SIDE + 1);
    float distance = fabsf(tap - KERNEL_RADIUS - offset);
    float lobes = 3 * sinpif(distance) * sinpif(distance * (1.f / 3)) * reciprocal(square(PI * distance));
    float value = tap == KERNEL_SIDE ? 0 : distance < LANCZOS_CENTRE ? 1 : distance < 3 ? lobes : 0;
    return value / warp_sum<KERNEL_SIDE + 1>(value);
}

// Thread k, whose slot has these offsets, gets its weight, or `otherwise` if the system is singular.
DEVICE float polynomial_weight(const WhitenKernelArgs& stage, bool is_used, const float (&offsets)[2],
                               float otherwise) {
    __shared__ double rows[MAX_HISTORY][MAX_MONOMIALS], system[MAX_MONOMIALS * (MAX_MONOMIALS + 1)];
    int me = threadIdx.x, terms = (stage.degree + 1) * (stage.degree + 2) / 2;
    if (me < MAX_HISTORY) {
        double* row = rows[me];
        row[0] = is_used;
        for (int order = 1, first = 1; order <= stage.degree; first += ++order) {
            for (int power = 0; power < order; power++)
                row[first + power] = row[first - order + power] * offsets[0];
            row[first + order] = row[first - 1] * offsets[1];
        }
    }
    __syncthreads();
    if (me < terms * (terms + 1)) {
        int i = me / (terms + 1), j = me % (terms + 1);
        double sum = j == terms ? i == 0 : i == j && i > 0 ? stage.ridge : 0;
        for (int slot = 0; slot < stage.slot_count && j < terms; slot++) sum += rows[slot][i] * rows[slot][j];
        system[me] = sum;
    }
    double unknown, weight = 0;
    if (!solve<16>(system, terms, unknown)) return otherwise;
    if (me < terms) system[me] = unknown;
    __syncthreads();
    for (int term = 0; term < terms && me < MAX_HISTORY; term++) weight += rows[me][term] * system[term];
    return weight;
}

// Sets the kernel and the weights from poses and transparencies alone. One block calls it, in which thread k
// handles slot k and tap k of the kernel.
DEVICE void begin_model(const CudaFrame& frame, const WhitenKernelArgs& stage) {
    const FrameState& state = *frame.state;
    TemplateModel& model = *stage.model;
    int me = threadIdx.x;
    HistoryEntry entry = me < MAX_HISTORY ? model.entries[me] : HistoryEntry{};
    if (me == state.params.warm_up) entry.transparency = model.entries[me].transparency = 0;
    int warm_up = state.params.warm_up;
    bool neighbour = warm_up >= 0 && abs(me - warm_up) == 1;
    bool leaves_out =
        __syncthreads_count(entry.transparency > 0 && !neighbour) >= MIN_TEMPLATE_FRAMES && warm_up >= 0;
    if (leaves_out && neighbour) entry.transparency = 0;
    float offsets[2];
    for (int axis = 0; axis < 2; axis++) {
        int whole = __double2int_rn(state.pose[axis]);
        float fraction = state.pose[axis] - whole;
        offsets[axis] = entry.fraction[axis] - fraction;
        if (me > 0) continue;
        model.first_cell[axis] = modulo(-whole, (axis ? frame.height : frame.width) + HISTORY_MARGIN);
        model.fraction[axis] = fraction;
    }

    bool is_used = entry.transparency > 0;
    float sums[] = {is_used ? float(entry.frames) : 0, entry.transparency, entry.transparency * offsets[0],
                    entry.transparency * offsets[1]};
    block_sums(sums);
    auto [frames, light, offset_x, offset_y] = sums;
    bool matched = stage.method == TemplateMethod::Matched && light > 0;
    float gain = matched ? state.transparency * frames / light : 1;
    float tap = lanczos(matched ? (lane() <= KERNEL_SIDE ? offset_x : offset_y) / light : 0);
    float across = __shfl_sync(ALL_LANES, tap, me % KERNEL_SIDE),
          down = __shfl_sync(ALL_LANES, tap, KERNEL_SIDE + 1 + me / KERNEL_SIDE);
    if (me < KERNEL_SIDE * KERNEL_SIDE)
        model.kernel[me / KERNEL_SIDE][me % KERNEL_SIDE] = gain * down * across;
    float weight = is_used ? 1 / frames : 0;
    if (stage.method == TemplateMethod::Polynomial)
        weight = polynomial_weight(stage, is_used, offsets, weight);
    if (me < MAX_HISTORY) model.weights[me] = weight;
    if (me == 0) {
        model.slot = warm_up >= 0 ? warm_up : model.head;
        u32 held = model.entries[model.slot].frames;
        model.adds = warm_up < 0 && held > 0 && held < stage.frames_per_slot;
        model.left_out[0] = leaves_out ? warm_up - 1 : -1,
        model.left_out[1] = leaves_out && warm_up + 1 < stage.slot_count ? warm_up + 1 : -1;
        model.frames = frames, model.gain = gain;
    }
}

// Notes that the current frame is now in its slot. One thread calls it.
DEVICE void commit_model(const CudaFrame& frame, const WhitenKernelArgs& stage) {
    TemplateModel& model = *stage.model;
    HistoryEntry entry = {{model.fraction[0], model.fraction[1]}, frame.state->transparency, 1};
    if (model.adds) {
        entry = model.entries[model.slot];
        entry.transparency += frame.state->transparency, entry.frames++;
        float share = frame.state->transparency / entry.transparency;
        for (int axis = 0; axis < 2; axis++)
            entry.fraction[axis] += share * (model.fraction[axis] - entry.fraction[axis]);
    }
    model.entries[model.slot] = entry;
    bool moves_on = frame.state->params.warm_up >= 0 || entry.frames == stage.frames_per_slot;
    model.head = (model.slot + moves_on) % stage.slot_count;
}
