// Finds each reference star in the frame.
#pragma once
#include "generated/shift_star_matching.cuh"
#include "shift/registration.cuh"

// The pixels around a star's expected position, less the sky and in units of the noise.
using SearchWindow = float[WINDOW_SIDE][WINDOW_SIDE];

DEVICE float spline(float t, int tap) {
    if (tap % 2 == 0) t = 1 - t;
    return tap == 0 || tap == 3 ? t * t * t / 6 : 2.f / 3 - t * t * (1 - 0.5f * t);
}

// This thread's pixel of the patch at an offset.
DEVICE float smoothed_patch(const SearchWindow& window, float dx, float dy) {
    int left = WINDOW_MARGIN - 1 + int(floorf(dx)) + threadIdx.x % STAR_PATCH_SIDE,
        top = WINDOW_MARGIN - 1 + int(floorf(dy)) + threadIdx.x / STAR_PATCH_SIDE;
    float sum = 0;
    for (int j = 0; j < 4; j++) {
        float row = 0;
        for (int i = 0; i < 4; i++) row += spline(dx - floorf(dx), i) * window[top + j][left + i];
        sum += spline(dy - floorf(dy), j) * row;
    }
    return sum;
}

DEVICE float correlation(float product, float sum, float squares) {
    return product / sqrtf(fmaxf(squares - sum * sum / (STAR_PATCH_SIDE * STAR_PATCH_SIDE), 1));
}

// Takes Gauss-Newton steps from an offset. All threads see the same sums, so they all take the same branches.
DEVICE StarMatch refine(const ReferenceStar& star, const SearchWindow& window, float dx, float dy,
                        float noise) {
    int me = threadIdx.x;
    float estimators[] = {star.gain[me], star.offset[0][me], star.offset[1][me], star.blur[me],
                          star.shape[me]};
    for (int step = 0; step < MAX_ITERATIONS; step++) {
        float pixel = smoothed_patch(window, dx, dy), sums[7];
        for (int n = 0; n < 5; n++) sums[n] = estimators[n] * pixel;
        sums[5] = pixel, sums[6] = pixel * pixel;
        block_sums(sums);
        auto [gain, along_x, along_y, blur, product, sum, squares] = sums;
        if (!(gain * noise >= MIN_GAIN)) break;
        dx = clamp(dx + clamp(along_x / gain, -1.f, 1.f), -MAX_OFFSET, MAX_OFFSET);
        dy = clamp(dy + clamp(along_y / gain, -1.f, 1.f), -MAX_OFFSET, MAX_OFFSET);
        if (fabsf(along_x / gain) < CONVERGED_STEP && fabsf(along_y / gain) < CONVERGED_STEP) {
            if (correlation(product, sum, squares) > MIN_CORRELATION)
                return {{dx, dy}, gain * noise, blur / gain, 1};
            break;
        }
    }
    return {{0, 0}, 0, 0, 1};
}

// One thread tries each whole-pixel offset.
DEVICE int2 best_whole_offset(const ReferenceStar& star, const SearchWindow& window) {
    constexpr int SIDE = 2 * SEARCH_RADIUS + 1;
    __shared__ float shape[STAR_PATCH_SIDE * STAR_PATCH_SIDE];
    __shared__ unsigned long long best;
    int me = threadIdx.x;
    shape[me] = star.shape[me];
    if (me == 0) best = 0;
    __syncthreads();
    if (me < SIDE * SIDE) {
        float product = 0, sum = 0, squares = 0;
#pragma unroll 16
        for (int n = 0; n < STAR_PATCH_SIDE * STAR_PATCH_SIDE; n++) {
            float pixel = window[WINDOW_MARGIN - SEARCH_RADIUS + me / SIDE + n / STAR_PATCH_SIDE]
                                [WINDOW_MARGIN - SEARCH_RADIUS + me % SIDE + n % STAR_PATCH_SIDE];
            product += shape[n] * pixel, sum += pixel, squares += pixel * pixel;
        }
        // Positive floats order as their bits do, and the low word breaks ties toward the first offset.
        atomicMax(&best, usize(__float_as_uint(fmaxf(correlation(product, sum, squares), 0))) << 32 |
                             (THREADS - me));
    }
    __syncthreads();
    int winner = THREADS - u32(best);
    return {winner % SIDE - SEARCH_RADIUS, winner / SIDE - SEARCH_RADIUS};
}

// The frame's first pixel, along one axis, in a pixel of a patch. Binning grows a patch about its centre.
DEVICE int first_pixel(int corner, int bin, int index) {
    return corner + STAR_PATCH_SIDE / 2 + (index - STAR_PATCH_SIDE / 2) * bin - bin / 2;
}

// The mean of a square of the frame's pixels, with blanks interpolated.
DEVICE float binned_pixel(const ImageView& image, int left, int top, int bin) {
    if (bin == 1) return image.patched(left, top);
    float sum = 0, known = 0;
#pragma unroll 1
    for (int n = 0; n < bin * bin; n++) {
        float value = image.patched(left + n % bin, top + n / bin);
        sum += or_zero(value), known += !isnan(value);
    }
    return sum / known;
}

// One block per reference star, with one thread per pixel of its patch.
KERNEL shift_match_stars(CudaFrame frame, ShiftKernelArgs) {
    wait_for_previous_kernel();
    const FrameState& state = *frame.state;
    if (is_halted(frame) || blockIdx.x >= state.params.reference.reference_stars) return;
    const ReferenceStar& star = frame.reference_stars[blockIdx.x];
    float dx = expected_pose(state, 0) - state.params.reference.pose[0],
          dy = expected_pose(state, 1) - state.params.reference.pose[1];
    float2 displacement =
        displacement_from(frame, expected_distortion(state), {star.centre[0] + dx, star.centre[1] + dy});
    dx += displacement.x, dy += displacement.y;
    int left = star.corner[0] + __float2int_rn(dx), top = star.corner[1] + __float2int_rn(dy);
    ImageView image = image_view(frame, frame.image);

    __shared__ SearchWindow window;
    int bin = state.params.reference.patch_bin;
    bool is_hidden = !image.holds(first_pixel(left, bin, 0), first_pixel(top, bin, 0), STAR_PATCH_SIDE * bin);
    float sky = state.sky, inverse_noise = 1 / state.noise;
    for_each_in_square<WINDOW_SIDE>([&](int i, int j) {
        float value = binned_pixel(image, first_pixel(left, bin, i - WINDOW_MARGIN),
                                   first_pixel(top, bin, j - WINDOW_MARGIN), bin);
        is_hidden |=
            isnan(value) && min(i, j) >= WINDOW_MARGIN && max(i, j) < WINDOW_MARGIN + STAR_PATCH_SIDE;
        window[j][i] = or_zero((value - sky) * inverse_noise);
    });
    StarMatch star_match = {};
    if (!__syncthreads_or(is_hidden)) {
        star_match = refine(star, window, (dx - rintf(dx)) / bin, (dy - rintf(dy)) / bin, state.noise);
        if (!is_found(star_match)) {
            int2 start = best_whole_offset(star, window);
            star_match = refine(star, window, start.x, start.y, state.noise);
        }
        star_match.offset[0] = rintf(dx) + bin * star_match.offset[0];
        star_match.offset[1] = rintf(dy) + bin * star_match.offset[1];
        star_match.blur *= bin * bin;
    }
    if (threadIdx.x == 0) frame.star_matches[blockIdx.x] = star_match;
}
