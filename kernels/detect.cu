// The matched filter and its peaks. Mirrors src/stages/detect.
#include "common.cuh"

struct Detect {
    float* score;
    u32 *peak_bits, *row_peaks;
    Mesh scatter;
    float threshold;
    u32 limit;
};

// filter.rs

constexpr float NARROWEST = 0.6f;
constexpr float WIDEST = 4.0f;
constexpr int NARROW_RADIUS = 4;
constexpr int WIDE_RADIUS = 8;
constexpr float NARROW_SIGMA = 1.9f;

// A star's profile along one axis. A whole warp must build it.
struct Profile {
    float sigma, scale;
    int radius;

    DEVICE explicit Profile(float star_sigma) {
        sigma = clamp(star_sigma, NARROWEST, WIDEST);
        radius = sigma <= NARROW_SIGMA ? NARROW_RADIUS : WIDE_RADIUS;
        scale = 1;
        scale = __fdividef(1, warp_sum(lane() <= 2 * radius ? tap(lane() - radius) : 0));
    }

    DEVICE float tap(int distance) const { return scale * __expf(__fdividef(-0.5f * distance * distance, sigma * sigma)); }
};

// Residual times weight, and weight: the two planes that are filtered side by side.
using Pair = float2;

// Filters `STRIP` neighbouring places from one run of values.
template <int REACH, class Read>
DEVICE void smooth_strip(const float (&taps)[REACH + 1], Read read, Pair (&sums)[STRIP]) {
    for (Pair& sum : sums) sum = {0, 0};
#pragma unroll
    for (int n = 0; n < STRIP + 2 * REACH; n++) {
        Pair value = read(n);
#pragma unroll
        for (int j = 0; j < STRIP; j++) {
            int distance = abs(n - REACH - j);
            if (distance <= REACH) sums[j].x += taps[distance] * value.x, sums[j].y += square(taps[distance]) * value.y;
        }
    }
}

template <int REACH>
DEVICE void score_tile(const Frame& frame, const Detect& stage, const Profile& profile, Pair* shared) {
    // An odd stride lets lanes that read down a column fall into different banks.
    constexpr int SIDE = TILE + 2 * REACH, STRIDE = SIDE + 1;
    Pair *input = shared, *smoothed = shared + SIDE * STRIDE, sums[STRIP];
    Tile tile(frame.width);
    float taps[REACH + 1], per_sigma = 1 / frame.state->noise;
    for (int distance = 0; distance <= REACH; distance++) taps[distance] = profile.tap(distance);

    for_each_in_square<SIDE>([&](int i, int j) {
        int x = tile.left + i - REACH, y = tile.top + j - REACH;
        float weight = or_zero(frame.plane(frame.weight).at_or_blank(x, y));
        input[j * STRIDE + i] = {weight * or_zero(frame.plane(frame.image).at_or_blank(x, y)) * per_sigma, weight};
    });
    __syncthreads();
    for (int item = threadIdx.x; item < SIDE * (TILE / STRIP); item += THREADS) {
        int i = item % SIDE, first = item / SIDE * STRIP;
        smooth_strip<REACH>(taps, [&](int n) { return input[(first + n) * STRIDE + i]; }, sums);
        for (int j = 0; j < STRIP; j++) smoothed[(first + j) * STRIDE + i] = sums[j];
    }
    __syncthreads();
    // Here a lane takes a row, and its strip lies across.
    smooth_strip<REACH>(taps, [&](int n) { return smoothed[lane() * STRIDE + warp() * STRIP + n]; }, sums);
    float* scores = reinterpret_cast<float*>(input);
    for (int i = 0; i < STRIP; i++) {
        scores[lane() * STRIDE + warp() * STRIP + i] = sums[i].y > 0 ? sums[i].x * rsqrtf(sums[i].y) : blank();
    }
    __syncthreads();
    for (int j = 0; j < STRIP && tile.x < frame.width && tile.y + j < frame.height; j++) {
        stage.score[(tile.y + j) * frame.width + tile.x] = scores[(warp() * STRIP + j) * STRIDE + lane()];
    }
}

// Tiled. Reads 8 bytes per pixel and writes 4.
KERNEL detect_score(Frame frame, Detect stage) {
    if (frame.halted()) return;
    constexpr int SIDE = TILE + 2 * WIDE_RADIUS;
    __shared__ Pair shared[(SIDE + TILE) * (SIDE + 1)];
    for (int row = global_thread(); row < frame.height; row += gridDim.x * THREADS) stage.row_peaks[row] = 0;
    Profile profile(frame.state->star_sigma);
    if (profile.radius == NARROW_RADIUS) {
        score_tile<NARROW_RADIUS>(frame, stage, profile, shared);
    } else {
        score_tile<WIDE_RADIUS>(frame, stage, profile, shared);
    }
}

// peaks.rs

constexpr float LOCAL_SHARE = 0.8f;
constexpr int SEPARATION = 2;
constexpr float SHARPNESS_MARGIN = 1.25f;
constexpr float SHARPNESS_NOISE = 2.0f;
constexpr float TROUGH_SHARE = 0.9f;
constexpr float TROUGH_SIGMA = 4.0f;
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
        : frame(frame), stage(stage), profile(frame.state->star_sigma), x(x), y(y), height(score(0, 0)),
          scatter(fmaxf(stage.scatter.typical->noise, LOCAL_SHARE * stage.scatter.at(x, y).noise)) {}

    DEVICE float score(int dx, int dy) const { return frame.plane(stage.score).at(x + dx, y + dy); }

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
            float other = stage.score[pixel];
            bool higher = other > height || (other == height && pixel < y * frame.width + x);
            refuted |= other < -depth || (higher && max(abs(dx), abs(dy)) <= SEPARATION);
        });
        float sharpest = fmaxf(SHARPNESS_MARGIN / (sqrtf(PI) * profile.sigma), 1) * height + SHARPNESS_NOISE;
        near(1, [&](int, int, int pixel) { refuted |= frame.image[pixel] / frame.state->noise * sqrtf(frame.weight[pixel]) > sharpest; });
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
        near(profile.radius, [&](int dx, int dy, int pixel) { information += square(profile.tap(dx) * profile.tap(dy)) * frame.weight[pixel]; });
        float2 across = vertex(score(-1, 0), score(1, 0)), down = vertex(score(0, -1), score(0, 1));
        float flux = (height + across.y + down.y) / sqrtf(warp_sum(information)) * frame.state->noise;
        return {x + across.x, y + down.x, flux, height / scatter};
    }

    // Overlapping discs store the same byte, so their order does not matter.
    DEVICE void mask(const Detection& found) const {
        float radius = fminf(1 + MASK_MARGIN * profile.sigma * sqrtf(2 * logf(found.snr)), LARGEST_MASK);
        near(int(radius) + 1, [&](int dx, int dy, int pixel) {
            if (square(x + dx - found.x) + square(y + dy - found.y) <= radius * radius) frame.mask[pixel] = 1;
        });
    }
};

DEVICE int words_per_row(const Frame& frame) { return (frame.width + WARP - 1) / WARP; }
DEVICE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }

// Tiled. Reads 4 bytes per pixel and writes one bit.
KERNEL detect_peaks(Frame frame, Detect stage) {
    if (frame.halted()) return;
    Tile tile(frame.width);
    float least = stage.threshold * stage.scatter.typical->noise, scores[STRIP];
    for (int j = 0; j < STRIP; j++) scores[j] = frame.plane(stage.score).at_or_blank(tile.x, tile.y + j);
#pragma unroll
    for (int j = 0; j < STRIP; j++) {
        int y = tile.y + j;
        // Only the highest of a run of bright pixels can be a peak.
        bool beaten = __shfl_up_sync(ALL_LANES, scores[j], 1) > scores[j] | __shfl_down_sync(ALL_LANES, scores[j], 1) > scores[j];
        u32 peaks = __ballot_sync(ALL_LANES, scores[j] >= least && !beaten);
        for (u32 left = peaks; left; left &= left - 1) {
            if (!Peak(frame, stage, tile.left + lowest_bit(left), y).is_real()) peaks ^= 1u << lowest_bit(left);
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
                Peak peak(frame, stage, (first + lowest_bit(lanes)) * WARP + lowest_bit(bits), y);
                Detection found = peak.measure();
                if (lane() == 0) frame.detections[place] = found;
                peak.mask(found);
            }
        }
    }
}
