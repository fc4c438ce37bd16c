// Picks, vets and measures the peaks of the significance image.
#pragma once
#include "detect/cutout.cuh"
#include "detect/filter.cuh"
#include "detect/streaks.cuh"
#include "mesh.cuh"

constexpr float LOCAL_SHARE = 0.8f;
constexpr int SEPARATION = 2;
constexpr float SHARPNESS_MARGIN = 1.25f;
constexpr float SHARPNESS_NOISE = 2.0f;
constexpr float TROUGH_SHARE = 0.9f;
constexpr float TROUGH_SIGMA = 4.0f;
constexpr float STAR_WEIGHT = 0.6f;
constexpr float MASK_MARGIN = 1.4f;
constexpr float LARGEST_MASK = 16.0f;

// A pixel above the threshold. Such pixels are rare, so a whole warp works on one at a time.
struct Peak {
    const CudaFrame& frame;
    const Detect& stage;
    Profile profile;
    int x, y;
    float height, scatter;

    DEVICE Peak(const CudaFrame& frame, const Detect& stage, int x, int y, float typical_noise,
                MeshCell local)
        : frame(frame),
          stage(stage),
          profile(frame.state->star_sigma),
          x(x),
          y(y),
          height(score(0, 0)),
          scatter(fmaxf(typical_noise, LOCAL_SHARE * local.noise)) {}

    DEVICE float score(int dx, int dy) const { return image_view(frame, frame.score).at(x + dx, y + dy); }

    // Shares the pixels within RADIUS among the lanes: `visit(dx, dy, counts)`. Lanes that are left over
    // get a pixel that does not count, so that no branch keeps the loads from being in flight together.
    template <int RADIUS, class Visit>
    DEVICE void near(Visit visit) const {
        constexpr u32 SIDE = 2 * RADIUS + 1;
#pragma unroll 3
        for (u32 first = 0; first < SIDE * SIDE; first += WARP) {
            u32 n = first + lane();
            visit(int(n % SIDE) - RADIUS, int(n / SIDE) - RADIUS, n < SIDE * SIDE);
        }
    }

    template <class Visit>
    DEVICE void within_profile(Visit visit) const {
        profile.radius == NARROW_RADIUS ? near<NARROW_RADIUS>(visit) : near<WIDE_RADIUS>(visit);
    }

    DEVICE float beside(const float* plane, int dx, int dy) const {
        return image_view(frame, plane).at_or_blank(x + dx, y + dy);
    }

    DEVICE bool is_real() const {
        bool refuted = !(height >= stage.threshold * scatter);
        float depth = fmaxf(TROUGH_SHARE * height, TROUGH_SIGMA * scatter),
              own_weight = beside(frame.weight, 0, 0);
        float sharpest = fmaxf(SHARPNESS_MARGIN / (sqrtf(PI) * profile.sigma), 1) * height + SHARPNESS_NOISE;
        near<1>([&](int dx, int dy, bool counts) {
            float significance = beside(frame.image, dx, dy) * sqrtf(beside(frame.weight, dx, dy));
            refuted |= counts & (significance > sharpest * frame.state->noise);
        });
        within_profile([&](int dx, int dy, bool counts) {
            float other = beside(frame.score, dx, dy), weight = beside(frame.weight, dx, dy);
            bool higher = other > height || (other == height && (dy < 0 || (dy == 0 && dx < 0)));
            bool trough = (other < -depth) & (fminf(weight, own_weight) < STAR_WEIGHT);
            refuted |= counts & (trough | (higher && max(abs(dx), abs(dy)) <= SEPARATION));
        });
        return !__any_sync(ALL_LANES, refuted);
    }

    // Where a parabola through three values peaks, and by how much that exceeds the middle one.
    DEVICE float2 vertex(float before, float after) const {
        float slope = or_zero(0.5f * (after - before));
        float offset = clamp(or_zero(slope / (2 * height - before - after)), -0.5f, 0.5f);
        return {offset, 0.5f * slope * offset};
    }

    // Every thread of the block must call it, and gets it.
    DEVICE Detection measure() const {
        float information = 0, volume = 0;
        within_profile([&](int dx, int dy, bool counts) {
            float tap = counts ? profile.tap(dx) * profile.tap(dy) : 0;
            information += square(tap) * or_zero(beside(frame.weight, dx, dy)), volume += tap;
        });
        float2 across = vertex(score(-1, 0), score(1, 0)), down = vertex(score(0, -1), score(0, 1));
        float per_score = frame.state->noise * warp_sum(volume) * rsqrtf(warp_sum(information));
        Tracer tracer = {image_view(frame, frame.score), profile.sigma};
        Segment line = stage.streaks ? tracer.trace(x + across.x, y + down.x, scatter) : Segment{};
        if (line.significance == 0)
            return {x + across.x, y + down.x, (height + across.y + down.y) * per_score, height / scatter};
        float flux = line.significance * sqrtf(tracer.stretch(2 * line.reach)) * per_score;
        return {
            line.x, line.y, flux, line.significance / scatter, {line.reach * line.dx, line.reach * line.dy}};
    }

    // Shared among the block. Overlapping masks store the same byte, so their order does not matter.
    DEVICE void mask(const Detection& found) const {
        float radius = fminf(1 + MASK_MARGIN * profile.sigma * sqrtf(2 * logf(found.snr)), LARGEST_MASK);
        for_each_pixel_within(found, radius, frame.width, frame.height, threadIdx.x, THREADS,
                              [&](int x, int y) { frame.mask[y * frame.width + x] = 1; });
    }
};

// For a warp. Lists the peaks of its part of a pane in any order, and marks them.
DEVICE void pick_peaks(const CudaFrame& frame, const Detect& stage, const MeshFinisher& scatter,
                       const Pane& pane) {
    float least = stage.threshold * scatter.typical.noise;
    float scores[OWN_ROWS + 2];
    for (int j = 0; j < OWN_ROWS + 2; j++)
        scores[j] = image_view(frame, frame.score).at_or_blank(pane.x, pane.y + j - 1);
    u32 candidates = 0;
    for (int j = 0; j < OWN_ROWS; j++) {
        float score = scores[j + 1];
        float beside = fmaxf(__shfl_up_sync(ALL_LANES, score, 1), __shfl_down_sync(ALL_LANES, score, 1));
        candidates |=
            (j < pane.rows && score >= least && !(fmaxf(beside, fmaxf(scores[j], scores[j + 2])) > score))
            << j;
    }
    while (u32 lanes = __ballot_sync(ALL_LANES, candidates)) {
        int owner = lowest_bit(lanes), x = pane.x - lane() + owner;
        int y = pane.y + lowest_bit(__shfl_sync(ALL_LANES, candidates, owner));
        bool is_real = Peak(frame, stage, x, y, scatter.typical.noise, scatter.at(x, y)).is_real();
        if (lane() != owner) continue;
        candidates &= candidates - 1;
        if (!is_real) continue;
        atomicOr(&stage.peak_bits[y * words_per_row(frame) + x / WARP], 1u << x % WARP);
        atomicAdd(&stage.row_peaks[y], 1);
        stage.places[atomicAdd(&frame.state->peaks, 1)] = y * frame.width + x;
    }
}

// One block per WARP summits. Its warps share the few parts of the significance image whose summit passes the
// threshold. It also finishes that image's mesh, which saves a launch.
KERNEL __launch_bounds__(THREADS, 4) detect_peaks(CudaFrame frame, Detect stage) {
    wait_for_previous_kernel();
    u32 first = upward() * WARP, parts = Pane::count(frame.width, frame.height) * WARPS;
    float summit = first + lane() < parts ? fetch(stage.summits + first + lane()) : blank();
    bool halted = is_halted(frame);
    MeshFinisher scatter(frame, frame.scatter, MeshKind::Score);
    if (halted) return;
    u32 high = __ballot_sync(ALL_LANES, summit >= stage.threshold * scatter.typical.noise);
    for (int rank = 0; high; high &= high - 1, rank++) {
        u32 part = first + lowest_bit(high);
        if (rank % WARPS == warp())
            pick_peaks(frame, stage, scatter,
                       pane_on_cells(frame, part / WARPS, part % WARPS * WARP + lane()));
    }
    scatter.write(*frame.state);
}

// How many peaks come before this one in raster order. Every thread must call it, and gets it.
DEVICE u32 peaks_before(const CudaFrame& frame, const Detect& stage, int x, int y) {
    u32 count[] = {0};
#pragma unroll 4
    for (int above = threadIdx.x; above < y; above += THREADS) count[0] += stage.row_peaks[above];
    for (int word = threadIdx.x; word <= x / WARP; word += THREADS)
        count[0] += __popc(stage.peak_bits[y * words_per_row(frame) + word] &
                           (word < x / WARP ? ~0u : (1u << x % WARP) - 1));
    block_sums(count);
    return count[0];
}

// Any grid; a block takes one peak at a time, and puts it in its place in the list.
KERNEL __launch_bounds__(THREADS, 4) detect_measure(CudaFrame frame, Detect stage) {
    wait_for_previous_kernel();
    for (u32 n = blockIdx.x; n < frame.state->peaks; n += gridDim.x) {
        int x = stage.places[n] % frame.width, y = stage.places[n] / frame.width;
        Peak peak(frame, stage, x, y, frame.scatter.typical->noise, mesh_at(frame.scatter, x, y));
        u32 place = peaks_before(frame, stage, x, y);
        if (place >= stage.limit) continue;
        Detection found = peak.measure();
        if (threadIdx.x == 0) frame.detections[place] = found;
        if (place < frame.most_cutouts) cut_out(frame, found, frame.cutouts[place]);
        peak.mask(found);
    }
}
