// Places a frame, and decides whether the line goes on.
#pragma once
#include "shift/consensus.cuh"
#include "shift/stage.cuh"

constexpr int QUORUM = 6;
constexpr u32 LEAST_AGE = 4;
constexpr u32 RETRY_AGE = 16;
constexpr float MOST_BEND = 8.0f;
constexpr float CLEAR_SKY = 0.6f;
constexpr float LEAST_BLUR = 0.4f;
constexpr float MOST_BLUR = 3.0f;
constexpr float CLOUDED = 0.3f;
constexpr float FLOODED = 3.0f;
constexpr float WASHED_OUT = 0.9f;
constexpr float GLOW_SIGMA = 20.0f;
constexpr float MOSTLY_CLEAR = 0.8f;
constexpr float USUAL_RATE = 0.0625f;
constexpr float BLIND_RATE = 0.01f;

DEVICE double expected_pose(const FrameState& state, int axis) {
    if (state.params.hinted) return state.params.hint[axis];
    float a = state.steps[0][axis], b = state.steps[1][axis], c = state.steps[2][axis];
    return state.pose[axis] + fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

DEVICE const Distortion& expected_bend(const FrameState& state) {
    return state.params.hinted ? state.params.distortion_hint : state.distortion;
}

DEVICE float adapted(float usual, float now, bool blind) {
    float limit = blind ? BLIND_RATE * usual : infinity();
    return usual > 0 ? usual + clamp(USUAL_RATE * (now - usual), -limit, limit) : now;
}

// The share of the sky's cells that are not flooded. Every thread must call it, and gets it.
DEVICE float clear_share(const CudaMesh& sky, const FrameState& state) {
    int cells = cell_count(sky);
    float washed_out = WASHED_OUT * state.params.reference.saturation;
    MeshCell glow = {state.sky + GLOW_SIGMA * state.noise, FLOODED * state.noise};
    float clear[1] = {};
#pragma unroll 16
    for (int n = threadIdx.x; n < cells; n += THREADS) {
        auto [level, noise] = reinterpret_cast<const float2*>(sky.measured)[n];
        clear[0] += !((level > washed_out) | ((noise > glow.noise) & (level > glow.level)));
    }
    block_sums(clear);
    return clear[0] / cells;
}

// Every thread takes part; thread 0 updates the state, and only its verdict counts.
DEVICE RegistrationStatus place(const CudaFrame& frame, FrameState& state,
                                const ReferenceFrameStats& reference) {
    __shared__ Motion motion;
    int me = threadIdx.x, reference_stars = reference.reference_stars;
    StarMatch mine = me < reference_stars ? frame.star_matches[me] : StarMatch{};
    if (me == 0) motion = {{0, 0}, expected_bend(state)};
    __syncthreads();
    agree(frame, reference_stars, mine, motion);
    if (me < reference_stars) frame.star_matches[me].gain = mine.gain;
    int in_view = __syncthreads_count(mine.in_view), agreeing = __syncthreads_count(is_found(mine));
    int share = agreeing >= QUORUM ? 4 : agreeing >= 3 && !state.params.hinted ? 3 : 2;
    if (agreeing < 2 || share * agreeing <= in_view) return RegistrationStatus::LOST;
    float medians[] = {if_found(mine, mine.gain), if_found(mine, mine.blur)};
    block_medians(medians);
    auto [gain, blur] = medians;
    float2 corner = displacement_at(frame, motion.distortion,
                                    {float(me % 2 * frame.width), float(me / 2 % 2 * frame.height)});
    bool is_distorted = __syncthreads_or(hypotf(corner.x, corner.y) > MOST_BEND);
    if (me > 0) return RegistrationStatus::REGISTERED;

    for (int axis = 0; axis < 2; axis++) {
        double pose = reference.pose[axis] + motion.shift[axis];
        state.steps[2][axis] = state.steps[1][axis], state.steps[1][axis] = state.steps[0][axis];
        state.steps[0][axis] = pose - state.pose[axis];
        state.pose[axis] = pose;
    }
    state.distortion = motion.distortion;
    float variance = square(reference.star_sigma);
    state.star_sigma = sqrtf(clamp(variance + blur, LEAST_BLUR * variance, MOST_BLUR * variance));
    state.transparency = gain * reference.transparency;
    bool clouded = state.transparency < CLOUDED * state.usual_transparency;
    state.usual_transparency = adapted(state.usual_transparency, state.transparency, clouded);

    bool moved_on = reference.age >= LEAST_AGE && (is_distorted || 3 * in_view < 2 * reference_stars);
    bool outdated = reference.age >= RETRY_AGE && 2 * agreeing < in_view && gain > CLEAR_SKY;
    return clouded                ? RegistrationStatus::BLIND
           : moved_on || outdated ? RegistrationStatus::STALE
                                  : RegistrationStatus::REGISTERED;
}

// One block, one thread per anchor.
KERNEL shift_locate(CudaFrame frame, Shift) {
    wait_for_previous_kernel();
    FrameState& state = *frame.state;
    const ReferenceFrameStats reference = state.params.reference;
    bool flooded = state.usual_noise > 0 && state.noise > FLOODED * state.usual_noise;
    float clear = clear_share(frame.sky, state);
    bool partly_flooded = clear < MOSTLY_CLEAR * state.usual_clear;
    // The barrier keeps a slow thread from reading what this kernel writes.
    if (__syncthreads_or(is_halted(frame))) return;
    bool blind = flooded || partly_flooded || state.sky > WASHED_OUT * reference.saturation;
    RegistrationStatus registration = blind                           ? RegistrationStatus::BLIND
                                      : reference.reference_stars > 0 ? place(frame, state, reference)
                                                                      : RegistrationStatus::REGISTERED;
    if (threadIdx.x > 0) return;
    if (!blind && reference.reference_stars == 0) {
        state.star_sigma = reference.star_sigma, state.transparency = reference.transparency,
        state.distortion = {};
        // Any frame may be the one in which the cloud lifts.
        if (reference.quantum == 0 || reference.age > 0) registration = RegistrationStatus::STALE;
    }
    if (reference.quantum > 0) {
        state.usual_noise = adapted(state.usual_noise, state.noise, flooded);
        state.usual_clear = adapted(state.usual_clear, clear, partly_flooded);
    }
    state.registration = registration;
}
