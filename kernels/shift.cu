// Hot pixels, anchors and their consensus. Mirrors src/stages/shift.
#include "common.cuh"

struct Shift {
    u8* evidence;
    float* masked;
    u32 anchors, mask_hot_pixels;
};

// hot_pixels.rs

constexpr float SPIKE_SIGMA = 3.0f;
constexpr float SPREAD_SHARE = 0.5f;
constexpr float SHARPEST_STAR = 0.6f;
constexpr u32 HOT = 128;

DEVICE float middle_two(float a, float b, float c, float d) {
    return 0.5f * (fmaxf(fminf(a, b), fminf(c, d)) + fminf(fmaxf(a, b), fmaxf(c, d)));
}

// Tiled. Reads and writes 5 bytes per pixel; the neighbours come from the cache.
KERNEL shift_hot_pixels(Frame frame, Shift stage) {
    Tile tile(frame.width);
    if (frame.halted() || tile.x >= frame.width) return;
    const State& state = *frame.state;
    float fall = __expf(-0.5f / square(fmaxf(state.cue.reference.star_sigma, SHARPEST_STAR)));
    float most_spread = SPREAD_SHARE * fall / (1 + fall), least_height = SPIKE_SIGMA * state.noise;
    u32 lesson = state.cue.lesson, evidence[STRIP];

    float near[STRIP + 2][3];
    for (int j = 0; j < STRIP + 2; j++) {
        for (int i = 0; i < 3; i++) near[j][i] = frame.plane(frame.image).at(tile.x + i - 1, tile.y + j - 1);
    }
    for (int j = 0; j < STRIP; j++) evidence[j] = stage.evidence[min(tile.y + j, frame.height - 1) * frame.width + tile.x];
#pragma unroll
    for (int j = 0; j < STRIP; j++) {
        const float *above = near[j], *row = near[j + 1], *below = near[j + 2];
        float centre = row[1], side = middle_two(above[1], row[0], row[2], below[1]);
        float corner = middle_two(above[0], above[2], below[0], below[2]);
        bool summit = centre >= above[1] && centre >= row[0] && centre >= row[2] && centre >= below[1];
        bool spike = summit && side - corner < most_spread * (centre - corner) && centre - side > least_height;
        bool hidden = evidence[j] > HOT && fabsf(side - corner) > least_height;
        u32 after = (evidence[j] * (256 - lesson) + (spike ? 255 : hidden ? evidence[j] : 0) * lesson) >> 8;
        if (tile.y + j >= frame.height) break;
        int pixel = (tile.y + j) * frame.width + tile.x;
        if (after != evidence[j]) stage.evidence[pixel] = after;
        stage.masked[pixel] = after > HOT ? blank() : centre;
    }
}

// follow.rs

constexpr int SEARCH = 6;
constexpr float REACH = 8.0f;
constexpr int BORDER = 10;
constexpr int WINDOW = PATCH + 2 * BORDER;
constexpr int MOST_STEPS = 6;
constexpr float SETTLED = 0.02f;
constexpr float LEAST_LIKENESS = 0.5f;
constexpr float LEAST_GAIN = 0.05f;

using Window = float[WINDOW][WINDOW];

DEVICE double expected_pose(const State& state, int axis) {
    if (state.cue.hinted) return state.cue.hint[axis];
    float a = state.steps[0][axis], b = state.steps[1][axis], c = state.steps[2][axis];
    return state.pose[axis] + fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

DEVICE float spline(float t, int tap) {
    if (tap % 2 == 0) t = 1 - t;
    return tap == 0 || tap == 3 ? t * t * t / 6 : 2.f / 3 - t * t * (1 - 0.5f * t);
}

// This thread's pixel of the patch at an offset.
DEVICE float smoothed(const Window& window, float dx, float dy) {
    int left = BORDER - 1 + int(floorf(dx)) + threadIdx.x % PATCH, top = BORDER - 1 + int(floorf(dy)) + threadIdx.x / PATCH;
    float sum = 0;
    for (int j = 0; j < 4; j++) {
        float row = 0;
        for (int i = 0; i < 4; i++) row += spline(dx - floorf(dx), i) * window[top + j][left + i];
        sum += spline(dy - floorf(dy), j) * row;
    }
    return sum;
}

DEVICE float likeness(float product, float sum, float squares) {
    return product / sqrtf(fmaxf(squares - sum * sum / (PATCH * PATCH), 1));
}

// All threads see the same sums, so they all take the same branches.
DEVICE Sighting refine(const Anchor& anchor, const Window& window, float dx, float dy, float noise) {
    int me = threadIdx.x;
    float probes[] = {anchor.gain[me], anchor.offset[0][me], anchor.offset[1][me], anchor.blur[me], anchor.shape[me]};
    for (int step = 0; step < MOST_STEPS; step++) {
        float pixel = smoothed(window, dx, dy), sums[7];
        for (int n = 0; n < 5; n++) sums[n] = probes[n] * pixel;
        sums[5] = pixel, sums[6] = pixel * pixel;
        block_sums(sums);
        auto [gain, along_x, along_y, blur, product, sum, squares] = sums;
        if (!(gain * noise >= LEAST_GAIN)) break;
        dx = clamp(dx + clamp(along_x / gain, -1.f, 1.f), -REACH, REACH);
        dy = clamp(dy + clamp(along_y / gain, -1.f, 1.f), -REACH, REACH);
        if (fabsf(along_x / gain) < SETTLED && fabsf(along_y / gain) < SETTLED) {
            if (likeness(product, sum, squares) > LEAST_LIKENESS) return {{dx, dy}, gain * noise, blur / gain, 1};
            break;
        }
    }
    return {{0, 0}, 0, 0, 1};
}

// One thread per trial place.
DEVICE int2 best_match(const Anchor& anchor, const Window& window) {
    constexpr int SIDE = 2 * SEARCH + 1;
    __shared__ float shape[PATCH * PATCH];
    __shared__ unsigned long long best;
    int me = threadIdx.x;
    shape[me] = anchor.shape[me];
    if (me == 0) best = 0;
    __syncthreads();
    if (me < SIDE * SIDE) {
        float product = 0, sum = 0, squares = 0;
#pragma unroll 16
        for (int n = 0; n < PATCH * PATCH; n++) {
            float pixel = window[BORDER - SEARCH + me / SIDE + n / PATCH][BORDER - SEARCH + me % SIDE + n % PATCH];
            product += shape[n] * pixel, sum += pixel, squares += pixel * pixel;
        }
        // Positive floats order as their bits do, and the low word breaks ties toward the first place.
        atomicMax(&best, usize(__float_as_uint(fmaxf(likeness(product, sum, squares), 0))) << 32 | (THREADS - me));
    }
    __syncthreads();
    int winner = THREADS - u32(best);
    return {winner % SIDE - SEARCH, winner / SIDE - SEARCH};
}

// One block per anchor, one thread per pixel of its patch.
KERNEL shift_follow(Frame frame, Shift) {
    const State& state = *frame.state;
    if (frame.halted() || blockIdx.x >= state.cue.reference.anchors) return;
    const Anchor& anchor = frame.anchors[blockIdx.x];
    float dx = expected_pose(state, 0) - state.cue.reference.pose[0], dy = expected_pose(state, 1) - state.cue.reference.pose[1];
    int left = anchor.corner[0] + __float2int_rn(dx), top = anchor.corner[1] + __float2int_rn(dy);
    Plane image = frame.plane(frame.image);

    __shared__ Window window;
    bool hidden = !image.holds(left, top, PATCH);
    float sky = state.sky, per_sigma = 1 / state.noise;
    for_each_in_square<WINDOW>([&](int i, int j) {
        float value = image.patched(left - BORDER + i, top - BORDER + j);
        hidden |= isnan(value) && min(i, j) >= BORDER && max(i, j) < BORDER + PATCH;
        window[j][i] = or_zero((value - sky) * per_sigma);
    });
    Sighting sighting = {};
    if (!__syncthreads_or(hidden)) {
        sighting = refine(anchor, window, dx - rintf(dx), dy - rintf(dy), state.noise);
        if (!sighting.found()) {
            int2 start = best_match(anchor, window);
            sighting = refine(anchor, window, start.x, start.y, state.noise);
        }
        sighting.offset[0] += rintf(dx), sighting.offset[1] += rintf(dy);
    }
    if (threadIdx.x == 0) frame.sightings[blockIdx.x] = sighting;
}

// locate.rs

constexpr float AGREEMENT = 3.0f;
constexpr float LEAST_TOLERANCE = 0.05f;
constexpr float MOST_TOLERANCE = 1.5f;
constexpr int QUORUM = 3;
constexpr float VARIANCE_FLOOR = 2e-4f;
constexpr u32 LEAST_AGE = 4;
constexpr u32 RETRY_AGE = 16;
constexpr float CLEAR_SKY = 0.6f;
constexpr float LEAST_BLUR = 0.4f;
constexpr float MOST_BLUR = 3.0f;

// One block, one thread per anchor.
KERNEL shift_locate(Frame frame, Shift) {
    // The barrier keeps a slow thread from seeing the verdict that this kernel writes.
    if (__syncthreads_or(frame.halted())) return;
    State& state = *frame.state;
    const Reference reference = state.cue.reference;
    int me = threadIdx.x, anchors = reference.anchors;
    if (anchors == 0) {
        if (me > 0) return;
        state.star_sigma = reference.star_sigma, state.transparency = reference.transparency;
        state.verdict = reference.quantum == 0 || reference.age >= RETRY_AGE ? STALE : CLEAR;
        return;
    }

    Sighting mine = me < anchors ? frame.sightings[me] : Sighting{};
    auto median_found = [&](float value) { return block_median(mine.found() ? value : blank(), anchors); };
    float centre[] = {median_found(mine.offset[0]), median_found(mine.offset[1])};
    float away[] = {mine.offset[0] - centre[0], mine.offset[1] - centre[1]}, distance = hypotf(away[0], away[1]);
    if (distance > clamp(AGREEMENT * median_found(distance), LEAST_TOLERANCE, MOST_TOLERANCE)) mine.gain = 0;
    if (me < anchors) frame.sightings[me].gain = mine.gain;
    int in_view = __syncthreads_count(mine.in_view), agreeing = __syncthreads_count(mine.found());
    if (agreeing + (state.cue.hinted != 0) < QUORUM || 4 * agreeing < in_view) {
        if (me == 0) state.verdict = LOST;
        return;
    }

    float weight = mine.found() ? 1 / (frame.anchors[me].variance + VARIANCE_FLOOR) : 0;
    float sums[] = {weight * away[0], weight * away[1], weight};
    block_sums(sums);
    float gain = median_found(mine.gain), blur = median_found(mine.blur);
    if (me > 0) return;

    float variance = square(reference.star_sigma);
    state.star_sigma = sqrtf(clamp(variance + blur, LEAST_BLUR * variance, MOST_BLUR * variance));
    state.transparency = gain * reference.transparency;
    bool drifted_away = reference.age >= LEAST_AGE && 3 * in_view < 2 * anchors;
    bool outdated = reference.age >= RETRY_AGE && 2 * agreeing < in_view && gain > CLEAR_SKY;
    state.verdict = drifted_away || outdated ? STALE : CLEAR;
    for (int axis = 0; axis < 2; axis++) {
        double pose = reference.pose[axis] + centre[axis] + sums[axis] / sums[2];
        state.steps[2][axis] = state.steps[1][axis], state.steps[1][axis] = state.steps[0][axis];
        state.steps[0][axis] = pose - state.pose[axis];
        state.pose[axis] = pose;
    }
}
