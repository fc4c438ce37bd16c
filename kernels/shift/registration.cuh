// Fits a frame's motion to its matched stars, and decides whether the frame is fit to be searched.
#pragma once
#include "distortion.cuh"
#include "generated/shift.cuh"
#include "generated/shift_registration.cuh"
#include "median.cuh"

// The columns of the fit: the monomials, and the residuals in x and y.
constexpr int COLUMNS = TERMS + 2;

// The motion since the reference frame. It lives in shared memory.
struct FrameMotion {
    float shift[2];
    Distortion distortion;
};

DEVICE constexpr int term_count(int degree) { return (degree + 1) * (degree + 2) / 2; }

// Fits the shift and the lowest degree of distortion that is needed. One thread calls it. Every loop has
// fixed bounds, so the matrix stays in registers.
DEVICE void solve_degrees(const float (&shared_sums)[COLUMNS][COLUMNS], int star_count, FrameMotion& motion) {
    float sums[TERMS][COLUMNS], inverses[TERMS], explained[TERMS + 1] = {};
    float total_weight = shared_sums[0][0],
          squares = shared_sums[TERMS][TERMS] + shared_sums[TERMS + 1][TERMS + 1];
#pragma unroll
    for (int term = 0; term < TERMS; term++) {
#pragma unroll
        for (int column = term; column < COLUMNS; column++) {
            sums[term][column] = shared_sums[term][column];
#pragma unroll
            for (int above = 0; above < term; above++)
                sums[term][column] -= sums[above][term] * sums[above][column];
            if (column == term)
                inverses[term] = rsqrtf(fmaxf(sums[term][term] + (term > 0 ? DISTORTION_RIDGE : 0), 1e-37f));
            sums[term][column] *= inverses[term];
        }
        explained[term + 1] = explained[term] + square(sums[term][TERMS]) + square(sums[term][TERMS + 1]);
    }

    int terms = 1;
    float so_far = explained[1];
#pragma unroll
    for (int degree = 1; degree <= 3; degree++) {
        int more = term_count(degree);
        float gained = explained[more] - so_far, left = squares - explained[more];
        bool is_needed = gained > square(MIN_DISTORTION) * total_weight &&
                         gained * (star_count - more) > MIN_F_RATIO * left * (more - terms);
        if (star_count >= 2 * more + 2 && (is_needed || degree <= motion.distortion.degree)) {
            terms = more, so_far = explained[more],
            motion.distortion.degree = max(int(motion.distortion.degree), degree);
        }
    }

#pragma unroll
    for (int axis = 0; axis < 2; axis++) {
        float change[TERMS];
#pragma unroll
        for (int term = TERMS - 1; term >= 0; term--) {
            float rest = sums[term][TERMS + axis];
#pragma unroll
            for (int later = term + 1; later < TERMS; later++) rest -= sums[term][later] * change[later];
            change[term] = term < terms ? rest * inverses[term] : 0;
            (term > 0 ? motion.distortion.coefficients[axis][term] : motion.shift[axis]) += change[term];
        }
    }
}

// Improves the motion, and marks this thread's star as not found if it disagrees.
DEVICE void fit_motion(const CudaFrame& frame, int star_count, StarMatch& mine, FrameMotion& motion) {
    __shared__ float rows[MAX_REFERENCE_STARS][COLUMNS + 1], sums[COLUMNS][COLUMNS];
    int me = threadIdx.x;
    const ReferenceStar& star = frame.reference_stars[me];
    float2 position = {star.centre[0] + mine.offset[0], star.centre[1] + mine.offset[1]};
    float2 displacement = displacement_at(frame, motion.distortion, position),
           shift = {mine.offset[0] - displacement.x, mine.offset[1] - displacement.y};
    float centre[] = {if_found(mine, shift.x), if_found(mine, shift.y)};
    block_medians(centre);
    float2 residual = {shift.x - centre[0], shift.y - centre[1]};
    float distance = hypotf(residual.x, residual.y);
    float tolerance =
        clamp(OUTLIER_FACTOR * block_median(if_found(mine, distance)), MIN_TOLERANCE, MAX_TOLERANCE);
    if (distance > fmaxf(tolerance, OUTLIER_FACTOR * sqrtf(star.variance))) mine.gain = 0;

    float terms[TERMS], root = is_found(mine) ? rsqrtf(star.variance + VARIANCE_FLOOR) : 0;
    terms_at(frame, position, terms);
    for (int term = 0; term < TERMS; term++) rows[me][term] = root * terms[term];
    rows[me][TERMS] = root * or_zero(residual.x), rows[me][TERMS + 1] = root * or_zero(residual.y);
    int agreeing = __syncthreads_count(is_found(mine));
    if (me < COLUMNS * COLUMNS) {
        float sum = 0;
#pragma unroll 8
        for (int n = 0; n < star_count; n++) sum += rows[n][me / COLUMNS] * rows[n][me % COLUMNS];
        sums[me / COLUMNS][me % COLUMNS] = sum;
    }
    __syncthreads();
    if (me == 0 && agreeing > 0) {
        motion.shift[0] = centre[0], motion.shift[1] = centre[1];
        solve_degrees(sums, agreeing, motion);
    }
    __syncthreads();
}

// A distorted frame is fitted twice: once the distortion is up to date, outliers stand out more clearly.
DEVICE void refine_motion(const CudaFrame& frame, int star_count, StarMatch& mine, FrameMotion& motion) {
#pragma unroll 1
    for (int round = 0; round == 0 || (round == 1 && motion.distortion.degree > 0); round++)
        fit_motion(frame, star_count, mine, motion);
}

DEVICE double expected_pose(const FrameState& state, int axis) {
    if (state.params.hinted != HintKind::NONE) return state.params.hint[axis];
    float a = state.steps[0][axis], b = state.steps[1][axis], c = state.steps[2][axis];
    return state.pose[axis] + fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

DEVICE const Distortion& expected_distortion(const FrameState& state) {
    return state.params.hinted != HintKind::NONE ? state.params.distortion_hint : state.distortion;
}

DEVICE float running_average(float usual, float now, bool blind) {
    float limit = blind ? BLIND_AVERAGING_RATE * usual : infinity();
    return usual > 0 ? usual + clamp(AVERAGING_RATE * (now - usual), -limit, limit) : now;
}

// The share of the sky's cells that are not flooded. Every thread must call it, and gets it.
DEVICE float clear_share(const CudaMesh& sky, const FrameState& state) {
    int cells = cell_count(sky);
    float saturated = SATURATED_SKY * state.params.reference.saturation;
    MeshCell stray_light = {state.sky + STRAY_LIGHT_SIGMA * state.noise, FLOODED_NOISE * state.noise};
    float clear[1] = {};
#pragma unroll 16
    for (int n = threadIdx.x; n < cells; n += THREADS) {
        auto [level, noise] = reinterpret_cast<const float2*>(sky.measured)[n];
        clear[0] += !((level > saturated) | ((noise > stray_light.noise) & (level > stray_light.level)));
    }
    block_sums(clear);
    return clear[0] / cells;
}

// Leaves the field where it was, or where the host has put it. One thread calls it.
DEVICE RegistrationStatus hold(FrameState& state) {
    const ReferenceFrameStats& reference = state.params.reference;
    if (state.params.hinted != HintKind::NONE) {
        state.pose[0] = state.params.hint[0], state.pose[1] = state.params.hint[1];
        state.distortion = state.params.distortion_hint;
    }
    state.star_sigma = reference.star_sigma, state.transparency = reference.transparency;
    bool has_expired = reference.reference_stars == 0 && reference.age >= reference.lifetime;
    return has_expired ? RegistrationStatus::STALE : RegistrationStatus::REGISTERED;
}

// Every thread must call it. Thread 0 updates the state, and only its result counts.
DEVICE RegistrationStatus update_pose(const CudaFrame& frame, FrameState& state,
                                      const ReferenceFrameStats& reference) {
    __shared__ FrameMotion motion;
    int me = threadIdx.x, star_count = reference.reference_stars;
    StarMatch mine = me < star_count ? frame.star_matches[me] : StarMatch{};
    if (me == 0) motion = {{0, 0}, expected_distortion(state)};
    __syncthreads();
    refine_motion(frame, star_count, mine, motion);
    bool is_free = reference.camera == CameraMotion::FREE;
    if (me < star_count) frame.star_matches[me].gain = is_free ? mine.gain : 0;
    int in_view = __syncthreads_count(mine.in_view), agreeing = __syncthreads_count(is_found(mine));
    HintKind hinted = state.params.hinted;
    int divisor = agreeing >= CERTAIN_MATCHES ? 4 : agreeing >= 3 && hinted == HintKind::NONE ? 3 : 2;
    if (agreeing < 2 || (divisor * agreeing <= in_view && hinted != HintKind::KNOWN))
        return me == 0 && state.params.is_held ? hold(state) : RegistrationStatus::LOST;
    float medians[] = {if_found(mine, mine.gain), if_found(mine, mine.blur)};
    block_medians(medians);
    auto [gain, blur] = medians;
    float2 corner = displacement_at(frame, motion.distortion,
                                    {float(me % 2 * frame.width), float(me / 2 % 2 * frame.height)});
    float distorted = hypotf(corner.x, corner.y);
    bool is_too_distorted = __syncthreads_or(distorted > MAX_DISTORTION);
    bool has_moved =
        __syncthreads_or(agreeing >= MOVING_MATCHES &&
                         fmaxf(hypotf(motion.shift[0], motion.shift[1]), 0.5f * distorted) > MOVING_SHIFT);
    if (me > 0) return RegistrationStatus::REGISTERED;

    bool is_still = reference.camera == CameraMotion::STILL;
    if (is_still && !has_moved) motion = {};
    for (int axis = 0; axis < 2; axis++) {
        double pose = reference.pose[axis] + motion.shift[axis];
        state.steps[2][axis] = state.steps[1][axis], state.steps[1][axis] = state.steps[0][axis];
        state.steps[0][axis] = pose - state.pose[axis];
        state.pose[axis] = pose;
    }
    state.distortion = motion.distortion;
    float variance = square(reference.star_sigma);
    state.star_sigma = sqrtf(clamp(variance + blur, MIN_BLUR * variance, MAX_BLUR * variance));
    state.transparency = gain * reference.transparency;
    state.measured_transparency = state.transparency, state.matched_stars = agreeing;
    bool clouded = is_free && state.transparency < CLOUDED_TRANSPARENCY * state.usual_transparency;
    state.usual_transparency = running_average(state.usual_transparency, state.transparency, clouded);

    bool has_changed = reference.age >= MIN_REFERENCE_AGE &&
                       (is_too_distorted || 3 * in_view < 2 * star_count || gain > CLEARED_GAIN);
    bool is_outdated = reference.age >= OUTDATED_AGE && 2 * agreeing < in_view && gain > CLEAR_TRANSPARENCY;
    if (clouded) return RegistrationStatus::CLOUDED;
    bool is_stale =
        has_changed || is_outdated || reference.age >= reference.lifetime || (is_still && has_moved);
    return is_stale ? RegistrationStatus::STALE : RegistrationStatus::REGISTERED;
}

// One block, with one thread per reference star.
KERNEL shift_register(CudaFrame frame, ShiftKernelArgs) {
    wait_for_previous_kernel();
    FrameState& state = *frame.state;
    const ReferenceFrameStats& reference = state.params.reference;
    bool resets = state.params.resets_usual;
    bool flooded = !resets && state.usual_noise > 0 && state.noise > FLOODED_NOISE * state.usual_noise;
    float clear = clear_share(frame.sky, state);
    bool partly_flooded = !resets && clear < MIN_CLEAR_SHARE * state.usual_clear;
    // The barrier keeps a slow thread from reading what this kernel writes.
    if (__syncthreads_or(is_halted(frame))) return;
    if (threadIdx.x == 0) {
        state.matched_stars = 0, state.measured_transparency = 0;
        if (resets) state.usual_noise = state.usual_clear = state.usual_transparency = 0;
    }
    bool blind = flooded || partly_flooded || state.sky > SATURATED_SKY * reference.saturation;
    RegistrationStatus registration = RegistrationStatus::FLOODED;
    if (!blind && reference.reference_stars > 0) registration = update_pose(frame, state, reference);
    if (threadIdx.x > 0) return;
    if (!blind && reference.reference_stars == 0) registration = hold(state);
    if (reference.camera != CameraMotion::FREE)
        state.star_sigma = reference.star_sigma, state.transparency = 1;
    if (reference.quantum > 0) {
        state.usual_noise = running_average(state.usual_noise, state.noise, flooded);
        state.usual_clear = running_average(state.usual_clear, clear, partly_flooded);
    }
    state.registration = registration;
}
