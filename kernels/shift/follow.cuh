// Finds each anchor in the frame.
#pragma once
#include "shift/locate.cuh"

constexpr int SEARCH = 6;
constexpr float REACH = 8.0f;
constexpr int BORDER = 10;
constexpr int WINDOW = PATCH + 2 * BORDER;
constexpr int MOST_STEPS = 6;
constexpr float SETTLED = 0.02f;
constexpr float LEAST_LIKENESS = 0.5f;
constexpr float LEAST_GAIN = 0.05f;

using Window = float[WINDOW][WINDOW];

DEVICE float spline(float t, int tap) {
    if (tap % 2 == 0) t = 1 - t;
    return tap == 0 || tap == 3 ? t * t * t / 6 : 2.f / 3 - t * t * (1 - 0.5f * t);
}

// This thread's pixel of the patch at an offset.
DEVICE float smoothed(const Window& window, float dx, float dy) {
    int left = BORDER - 1 + int(floorf(dx)) + threadIdx.x % PATCH,
        top = BORDER - 1 + int(floorf(dy)) + threadIdx.x / PATCH;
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
DEVICE StarMatch refine(const ReferenceStar& reference_star, const Window& window, float dx, float dy,
                        float noise) {
    int me = threadIdx.x;
    float probes[] = {reference_star.gain[me], reference_star.offset[0][me], reference_star.offset[1][me],
                      reference_star.blur[me], reference_star.shape[me]};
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
            if (likeness(product, sum, squares) > LEAST_LIKENESS)
                return {{dx, dy}, gain * noise, blur / gain, 1};
            break;
        }
    }
    return {{0, 0}, 0, 0, 1};
}

// One thread per trial place.
DEVICE int2 best_match(const ReferenceStar& reference_star, const Window& window) {
    constexpr int SIDE = 2 * SEARCH + 1;
    __shared__ float shape[PATCH * PATCH];
    __shared__ unsigned long long best;
    int me = threadIdx.x;
    shape[me] = reference_star.shape[me];
    if (me == 0) best = 0;
    __syncthreads();
    if (me < SIDE * SIDE) {
        float product = 0, sum = 0, squares = 0;
#pragma unroll 16
        for (int n = 0; n < PATCH * PATCH; n++) {
            float pixel =
                window[BORDER - SEARCH + me / SIDE + n / PATCH][BORDER - SEARCH + me % SIDE + n % PATCH];
            product += shape[n] * pixel, sum += pixel, squares += pixel * pixel;
        }
        // Positive floats order as their bits do, and the low word breaks ties toward the first place.
        atomicMax(&best,
                  usize(__float_as_uint(fmaxf(likeness(product, sum, squares), 0))) << 32 | (THREADS - me));
    }
    __syncthreads();
    int winner = THREADS - u32(best);
    return {winner % SIDE - SEARCH, winner / SIDE - SEARCH};
}

// One block per anchor, one thread per pixel of its patch.
KERNEL shift_follow(CudaFrame frame, Shift) {
    wait_for_previous_kernel();
    const FrameState& state = *frame.state;
    if (is_halted(frame) || blockIdx.x >= state.params.reference.reference_stars) return;
    const ReferenceStar& reference_star = frame.reference_stars[blockIdx.x];
    float dx = expected_pose(state, 0) - state.params.reference.pose[0],
          dy = expected_pose(state, 1) - state.params.reference.pose[1];
    float2 is_distorted = displacement_at(
        frame, expected_bend(state),
        {reference_star.corner[0] + PATCH / 2 + dx, reference_star.corner[1] + PATCH / 2 + dy});
    dx += is_distorted.x, dy += is_distorted.y;
    int left = reference_star.corner[0] + __float2int_rn(dx),
        top = reference_star.corner[1] + __float2int_rn(dy);
    ImageView image = image_view(frame, frame.image);

    __shared__ Window window;
    bool hidden = !image.holds(left, top, PATCH);
    float sky = state.sky, per_sigma = 1 / state.noise;
    for_each_in_square<WINDOW>([&](int i, int j) {
        float value = image.patched(left - BORDER + i, top - BORDER + j);
        hidden |= isnan(value) && min(i, j) >= BORDER && max(i, j) < BORDER + PATCH;
        window[j][i] = or_zero((value - sky) * per_sigma);
    });
    StarMatch star_match = {};
    if (!__syncthreads_or(hidden)) {
        star_match = refine(reference_star, window, dx - rintf(dx), dy - rintf(dy), state.noise);
        if (!is_found(star_match)) {
            int2 start = best_match(reference_star, window);
            star_match = refine(reference_star, window, start.x, start.y, state.noise);
        }
        star_match.offset[0] += rintf(dx), star_match.offset[1] += rintf(dy);
    }
    if (threadIdx.x == 0) frame.star_matches[blockIdx.x] = star_match;
}
