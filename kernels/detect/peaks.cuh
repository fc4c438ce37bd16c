// Picks the peaks of the significance image, rejects artefacts and measures the rest.
#pragma once
#include "detect/cutouts.cuh"
#include "detect/extended.cuh"
#include "detect/peak_list.cuh"
#include "detect/profile.cuh"
#include "detect/streaks.cuh"
#include "generated/detect_peaks.cuh"
#include "mesh.cuh"

// A pixel above the threshold. Such pixels are rare, so a whole warp works on one at a time.
struct ScorePeak {
    const CudaFrame& frame;
    const DetectKernelArgs& stage;
    PsfProfile psf;
    int x, y;
    float height, scatter;

    DEVICE ScorePeak(const CudaFrame& frame, const DetectKernelArgs& stage, int x, int y, float typical_noise,
                     MeshCell local)
        : frame(frame),
          stage(stage),
          psf(*frame.state),
          x(x),
          y(y),
          height(score(0, 0)),
          scatter(fmaxf(typical_noise, LOCAL_NOISE_SHARE * local.noise)) {}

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
    DEVICE void within_psf(Visit visit) const {
        if (psf.radius == NARROW_RADIUS) return near<NARROW_RADIUS>(visit);
        int side = 2 * psf.radius + 1;
#pragma unroll 2
        for (int n = lane(); n < side * side; n += WARP)
            visit(n % side - psf.radius, n / side - psf.radius, true);
    }

    DEVICE float beside(const float* plane, int dx, int dy) const {
        return image_view(frame, plane).at_or_blank(x + dx, y + dy);
    }

    DEVICE bool is_detection() const {
        bool is_rejected = !(height >= stage.threshold * scatter);
        float depth = fmaxf(TROUGH_SHARE * height, TROUGH_SIGMA * scatter),
              own_weight = beside(frame.weight, 0, 0);
        float sharpest = fmaxf(SHARPNESS_MARGIN / (sqrtf(PI) * psf.sigma), 1) * height + SHARPNESS_NOISE;
        int separation = psf.peak_separation(frame);
        float brightest = sharpest * frame.state->noise;
        within_psf([&](int dx, int dy, bool counts) {
            float other = beside(frame.score, dx, dy), weight = beside(frame.weight, dx, dy),
                  light = beside(frame.image, dx, dy) * sqrtf(weight);
            int distance = max(abs(dx), abs(dy));
            bool higher = other > height || (other == height && (dy < 0 || (dy == 0 && dx < 0)));
            bool trough = (other < -depth) & (fminf(weight, own_weight) < STAR_WEIGHT);
            bool sharp = light > brightest && (distance <= 1 || light * psf.height(dx, dy) > brightest);
            is_rejected |= counts & (trough | sharp | (higher && distance <= separation));
        });
        return !__any_sync(ALL_LANES, is_rejected);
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
        within_psf([&](int dx, int dy, bool counts) {
            float tap = counts ? psf.height(dx, dy) : 0;
            information += square(tap) * or_zero(beside(frame.weight, dx, dy)), volume += tap;
        });
        float2 across = vertex(score(-1, 0), score(1, 0)), down = vertex(score(0, -1), score(0, 1));
        float flux_per_score = frame.state->noise * warp_sum(volume) * rsqrtf(warp_sum(information));
        StreakFinder streak_finder = {image_view(frame, frame.score), psf.sigma,
                                      frame.state->params.reference.camera != CameraMotion::FREE};
        StreakSegment line =
            stage.streaks ? streak_finder.find(x + across.x, y + down.x, scatter) : StreakSegment{};
        if (line.significance == 0)
            return {x + across.x, y + down.x, (height + across.y + down.y) * flux_per_score,
                    height / scatter};
        float flux = line.significance * sqrtf(streak_finder.light_ratio(2 * line.reach)) * flux_per_score;
        return {
            line.x, line.y, flux, line.significance / scatter, {line.reach * line.dx, line.reach * line.dy}};
    }

    // Masks the detection's pixels, with the whole block. Overlapping masks store the same byte, so their
    // order does not matter.
    DEVICE void mask(const Detection& found) const {
        float sigma = fmaxf(found.size, psf.sigma),
              radius = 1 + MASK_MARGIN * sigma * sqrtf(2 * logf(found.snr));
        if (frame.state->params.warm_up >= 0)
            radius = fminf(radius, fmaxf(WARM_UP_MASK_RADIUS, WARM_UP_MASK_SIGMAS * sigma));
        float depth = UNMASKED_DEPTH * frame.score_noise.typical->noise;
        for_each_pixel_within(found, radius, frame.width, frame.height, threadIdx.x, THREADS,
                              [&](int x, int y) {
                                  int pixel = y * frame.width + x;
                                  if (or_zero(frame.score[pixel]) > -depth) frame.mask[pixel] = 1;
                              });
    }
};

// A whole warp calls it. Lists the peaks of its part of a region in any order, and marks them.
DEVICE void pick_peaks(const CudaFrame& frame, const DetectKernelArgs& stage, const MeshFinisher& scatter,
                       const BlockRegion& region) {
    float threshold = stage.threshold * scatter.typical.noise;
    float scores[OWN_ROWS + 2];
    for (int j = 0; j < OWN_ROWS + 2; j++)
        scores[j] = image_view(frame, frame.score).at_or_blank(region.x, region.y + j - 1);
    u32 candidates = 0;
    for (int j = 0; j < OWN_ROWS; j++) {
        float score = scores[j + 1];
        float beside = fmaxf(__shfl_up_sync(ALL_LANES, score, 1), __shfl_down_sync(ALL_LANES, score, 1));
        candidates |= (j < region.rows && score >= threshold &&
                       !(fmaxf(beside, fmaxf(scores[j], scores[j + 2])) > score))
                      << j;
    }
    while (u32 lanes = __ballot_sync(ALL_LANES, candidates)) {
        int owner = lowest_bit(lanes), x = region.x - lane() + owner;
        int y = region.y + lowest_bit(__shfl_sync(ALL_LANES, candidates, owner));
        bool is_detection =
            ScorePeak(frame, stage, x, y, scatter.typical.noise, scatter.at(x, y)).is_detection();
        if (lane() != owner) continue;
        candidates &= candidates - 1;
        if (is_detection) list_peak(frame, stage, x, y);
    }
}

// The first blocks take PARTS_PER_BLOCK of the `warp_maxima` each. Their warps share the few parts of the
// significance image whose maximum passes the threshold. They also finish that image's mesh, which saves a
// launch. Each further block takes a tile of the wide filter, and reads 2 bytes per pixel.
KERNEL __launch_bounds__(THREADS, 4) detect_peaks(CudaFrame frame, DetectKernelArgs stage) {
    static_assert(PARTS_PER_BLOCK == 2 * WARP);
    wait_for_previous_kernel();
    let_next_kernel_start();
    u32 parts = BlockRegion::count(frame.width, frame.height) * WARPS,
        blocks = (parts + PARTS_PER_BLOCK - 1) / PARTS_PER_BLOCK;
    u32 first = (blocks - 1 - blockIdx.x) * PARTS_PER_BLOCK;
    auto maximum = [&](u32 part) { return part < parts ? fetch(stage.warp_maxima + part) : blank(); };
    float highest[] = {maximum(first + lane()), maximum(first + WARP + lane())};
    PsfProfile psf(*frame.state);
    if (is_halted(frame)) return;
    if (blockIdx.x >= blocks) return ExtendedFinder(frame, stage, psf).pick_peaks(blockIdx.x - blocks);
    if (int spacing = psf.spacing(frame); spacing > 1)
        measure_spread_scores(frame, spacing, *stage.spread_scores);
    MeshFinisher scatter(frame, frame.score_noise, MeshKind::Score);
    auto passing = [&](float score) -> u64 {
        return __ballot_sync(ALL_LANES, score >= stage.threshold * scatter.typical.noise);
    };
    u64 high = passing(highest[0]) | passing(highest[1]) << WARP;
    for (int rank = 0; high; high &= high - 1, rank++) {
        u32 part = first + __ffsll(high) - 1;
        if (rank % WARPS == warp())
            pick_peaks(frame, stage, scatter,
                       region_on_cells(frame, part / WARPS, part % WARPS * WARP + lane()));
    }
    scatter.write(*frame.state);
}

// Any grid. A block measures one peak at a time, and puts it into the list in raster order.
KERNEL __launch_bounds__(THREADS, 4) detect_measure(CudaFrame frame, DetectKernelArgs stage) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (u32 n = blockIdx.x; n < frame.state->peaks; n += gridDim.x) {
        u32 entry = stage.peak_pixels[n], kind = entry & WIDE_PEAK, pixel = entry - kind;
        int x = pixel % frame.width, y = pixel / frame.width;
        ScorePeak peak(frame, stage, x, y, frame.score_noise.typical->noise,
                       mesh_at(frame.score_noise, x, y));
        u32 index = peaks_before(frame, stage, bit_in_row(frame, x, kind), y);
        if (index >= stage.limit) continue;
        Detection found =
            kind == WIDE_PEAK ? ExtendedFinder(frame, stage, peak.psf).measure(x, y) : peak.measure();
        if (threadIdx.x == 0) frame.detections[index] = found;
        if (found.snr == 0) continue;
        cut_out(frame, found, index);
        peak.mask(found);
    }
}
