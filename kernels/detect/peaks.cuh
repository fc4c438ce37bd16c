// Picks, vets and measures the peaks of the significance image.
#pragma once
#include "detect/filter.cuh"
#include "detect/streaks.cuh"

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
    const Frame& frame;
    const Detect& stage;
    Profile profile;
    int x, y;
    float height, scatter;

    DEVICE Peak(const Frame& frame, const Detect& stage, int x, int y)
        : frame(frame),
          stage(stage),
          profile(frame.state->star_sigma),
          x(x),
          y(y),
          height(score(0, 0)),
          scatter(fmaxf(frame.scatter.typical->noise, LOCAL_SHARE * frame.scatter.at(x, y).noise)) {}

    DEVICE float score(int dx, int dy) const { return frame.plane(frame.score).at(x + dx, y + dy); }

    // Shares the frame's pixels within `radius` among the lanes: `visit(dx, dy, pixel)`.
    template <class Visit>
    DEVICE void near(int radius, Visit visit) const {
        for (int side = 2 * radius + 1, n = lane(); n < side * side; n += WARP) {
            int dx = n % side - radius, dy = n / side - radius;
            if (frame.plane(nullptr).holds(x + dx, y + dy)) visit(dx, dy, (y + dy) * frame.width + x + dx);
        }
    }

    DEVICE bool is_real() const {
        bool refuted = !(height >= stage.threshold * scatter);
        float depth = fmaxf(TROUGH_SHARE * height, TROUGH_SIGMA * scatter);
        near(profile.radius, [&](int dx, int dy, int pixel) {
            float other = frame.score[pixel];
            bool higher = other > height || (other == height && pixel < y * frame.width + x);
            bool trough =
                other < -depth && fminf(frame.weight[pixel], frame.weight[y * frame.width + x]) < STAR_WEIGHT;
            refuted |= trough || (higher && max(abs(dx), abs(dy)) <= SEPARATION);
        });
        float sharpest = fmaxf(SHARPNESS_MARGIN / (sqrtf(PI) * profile.sigma), 1) * height + SHARPNESS_NOISE;
        near(1, [&](int, int, int pixel) {
            refuted |= frame.image[pixel] / frame.state->noise * sqrtf(frame.weight[pixel]) > sharpest;
        });
        return !__any_sync(ALL_LANES, refuted);
    }

    // Where a parabola through three values peaks, and by how much that exceeds the middle one.
    DEVICE float2 vertex(float before, float after) const {
        float slope = or_zero(0.5f * (after - before));
        float offset = clamp(or_zero(slope / (2 * height - before - after)), -0.5f, 0.5f);
        return {offset, 0.5f * slope * offset};
    }

    DEVICE Detection measure() const {
        float information = 0;
        near(profile.radius, [&](int dx, int dy, int pixel) {
            information += square(profile.tap(dx) * profile.tap(dy)) * frame.weight[pixel];
        });
        float2 across = vertex(score(-1, 0), score(1, 0)), down = vertex(score(0, -1), score(0, 1));
        float per_score = frame.state->noise * rsqrtf(warp_sum(information));
        Tracer tracer = {frame.plane(frame.score), profile.sigma};
        Segment line = stage.streaks ? tracer.trace(x + across.x, y + down.x, scatter) : Segment{};
        if (line.significance == 0)
            return {x + across.x, y + down.x, (height + across.y + down.y) * per_score, height / scatter};
        float flux = line.significance * sqrtf(tracer.stretch(2 * line.reach)) * per_score;
        return {
            line.x, line.y, flux, line.significance / scatter, {line.reach * line.dx, line.reach * line.dy}};
    }

    // Overlapping masks store the same byte, so their order does not matter.
    DEVICE void mask(const Detection& found) const {
        float radius = fminf(1 + MASK_MARGIN * profile.sigma * sqrtf(2 * logf(found.snr)), LARGEST_MASK);
        auto [rx, ry] = found.reach;
        int left = ceilf(found.x - fabsf(rx) - radius),
            columns = int(found.x + fabsf(rx) + radius) - left + 1;
        int top = ceilf(found.y - fabsf(ry) - radius), rows = int(found.y + fabsf(ry) + radius) - top + 1;
        for (int n = lane(); n < columns * rows; n += WARP) {
            int u = left + n % columns, v = top + n / columns;
            float dx = u - found.x, dy = v - found.y,
                  along = clamp(or_zero((dx * rx + dy * ry) / (rx * rx + ry * ry)), -1.f, 1.f);
            bool lit = square(dx - along * rx) + square(dy - along * ry) <= radius * radius;
            if (lit && frame.plane(nullptr).holds(u, v)) frame.mask[v * frame.width + u] = 1;
        }
    }
};

DEVICE int words_per_row(const Frame& frame) { return (frame.width + WARP - 1) / WARP; }

// Tiled. Reads 4 bytes per pixel and writes one bit.
KERNEL detect_peaks(Frame frame, Detect stage) {
    if (frame.halted()) return;
    Tile tile(frame.width);
    float least = stage.threshold * frame.scatter.typical->noise, scores[STRIP];
    for (int j = 0; j < STRIP; j++) scores[j] = frame.plane(frame.score).at_or_blank(tile.x, tile.y + j);
#pragma unroll
    for (int j = 0; j < STRIP; j++) {
        int y = tile.y + j;
        // Only the highest of a run of bright pixels can be a peak.
        bool beaten = __shfl_up_sync(ALL_LANES, scores[j], 1) > scores[j] |
                      __shfl_down_sync(ALL_LANES, scores[j], 1) > scores[j];
        u32 peaks = __ballot_sync(ALL_LANES, scores[j] >= least && !beaten);
        for (u32 left = peaks; left; left &= left - 1) {
            if (!Peak(frame, stage, tile.left + lowest_bit(left), y).is_real())
                peaks ^= 1u << lowest_bit(left);
        }
        if (lane() > 0 || y >= frame.height) continue;
        stage.peak_bits[y * words_per_row(frame) + tile.left / WARP] = peaks;
        if (peaks) atomicAdd(stage.row_peaks + y, __popc(peaks));
    }
}

// One warp per row. The rows above say where its detections go, so the list is in raster order.
KERNEL detect_list(Frame frame, Detect stage) {
    int y = global_thread() / WARP, words = words_per_row(frame);
    if (frame.halted() || y >= frame.height) return;
    u32 own = stage.row_peaks[y], place = 0;
    if (own == 0 && y + 1 < frame.height) return;
#pragma unroll 16
    for (int above = lane(); above < y; above += WARP) place += stage.row_peaks[above];
    place = warp_sum(place);
    if (y + 1 == frame.height && lane() == 0) frame.state->peaks = place + own;

    for (int first = 0; first < words; first += WARP) {
        u32 mine = first + lane() < words ? stage.peak_bits[y * words + first + lane()] : 0;
        for (u32 lanes = __ballot_sync(ALL_LANES, mine); lanes; lanes &= lanes - 1) {
            u32 bits = __shfl_sync(ALL_LANES, mine, lowest_bit(lanes));
            for (; bits && place < stage.limit; bits &= bits - 1, place++) {
                if (lane() == 0)
                    stage.places[place] =
                        y * frame.width + (first + lowest_bit(lanes)) * WARP + lowest_bit(bits);
            }
        }
    }
}

// Any grid; a warp takes one detection at a time.
KERNEL detect_measure(Frame frame, Detect stage) {
    if (frame.halted()) return;
    for (u32 n = global_thread() / WARP; n < min(frame.state->peaks, stage.limit);
         n += gridDim.x * blockDim.x / WARP) {
        Peak peak(frame, stage, stage.places[n] % frame.width, stage.places[n] / frame.width);
        Detection found = peak.measure();
        if (lane() == 0) frame.detections[n] = found;
        peak.mask(found);
    }
}
