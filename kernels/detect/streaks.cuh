// Line filters through a peak. A whole block works on one peak, each lane on a line of its own. The
// warps share the sampling of those lines, and otherwise all do the same.
#pragma once
#include "common.cuh"

constexpr int ANGLES = 16;
constexpr int FIRST_STEPS = 6;
constexpr float FIRST_STRIDE = 1.5f;
constexpr float PROMISING = 5.0f;
constexpr float LEAST_STREAK = 6.0f;
constexpr float ELONGATION = 1.12f;
constexpr float FLANK = 4.0f;
constexpr float FLANK_SHARE = 0.4f;
constexpr float MIDDLE_SHARE = 0.75f;
constexpr float PAIR_GAP = 1.5f;
constexpr float PAIR_ADVANTAGE = 1.1f;
constexpr float PAIR_DIP = 0.8f;
constexpr float MOST_UNEVEN = 2.0f;
constexpr float UNEVEN_SIGMA = 3.0f;
constexpr int NUDGES = 5;
constexpr float COARSE_NUDGE = 0.5f;
constexpr float FINE_NUDGE = 0.2f;
constexpr int MOST_ROUNDS = 5;
constexpr float LONGEST_REACH = 64.0f;

struct Segment {
    float x, y, dx, dy, reach, significance;
};

// Of the warp's lines. Ties go to the lowest lane.
DEVICE Segment most_significant(Segment mine) {
    u32 winners = __ballot_sync(ALL_LANES, mine.significance == warp_max(mine.significance));
    auto winning = [&](float value) { return __shfl_sync(ALL_LANES, value, max(lowest_bit(winners), 0)); };
    return {winning(mine.x),  winning(mine.y),     winning(mine.dx),
            winning(mine.dy), winning(mine.reach), winning(mine.significance)};
}

struct HotPixelScan {
    float mean, highest;
};

struct Tracer {
    ImageView score;
    float sigma;

    DEVICE float sample(float x, float y) const {
        int left = int(x + 1) - 1, top = int(y + 1) - 1;
        auto blend = [](float from, float to, float share) { return from + share * (to - from); };
        auto along = [&](int row) { return blend(score.at(left, row), score.at(left + 1, row), x - left); };
        float value = blend(along(top), along(top + 1), y - top);
        return score.holds(left, top, 2) ? or_zero(value) : 0;
    }

    DEVICE float stretch(float length) const {
        return sqrtf(1 + square(__fdividef(length, 2 * sqrtf(PI) * sigma)));
    }

    DEVICE Segment best_stretch(float x, float y, float dx, float dy, int steps, float stride) const {
        constexpr int MOST_SAMPLES = 2 * int(LONGEST_REACH) + 1;
        // `worth` turns the sum over a number of steps into a significance.
        __shared__ float samples[MOST_SAMPLES][WARP], worth[MOST_SAMPLES];
        __syncthreads();
#pragma unroll 2
        for (int step = warp() - steps; step <= steps; step += WARPS)
            samples[steps + step][lane()] = sample(x + step * stride * dx, y + step * stride * dy);
        if (int count = threadIdx.x; count <= 2 * steps)
            worth[count] = __fdividef(sqrtf(stretch(count * stride)), count + 1);
        __syncthreads();

        float middle = samples[steps][lane()], sums[2] = {}, best = 0;
        int ends[2] = {};
#pragma unroll
        for (int turn = 0; turn < 3; turn++) {
            int side = turn % 2, other_end = ends[1 - side];
            float other_sum = middle + sums[1 - side], sum = 0;
            ends[side] = 0, sums[side] = 0, best = other_sum * worth[other_end];
#pragma unroll 3
            for (int step = 1; step <= steps; step++) {
                sum += samples[steps + (side ? -step : step)][lane()];
                float trial = (other_sum + sum) * worth[other_end + step];
                if (trial > best) ends[side] = step, sums[side] = sum, best = trial;
            }
        }
        float ahead = 0.5f * ends[0] * stride, behind = 0.5f * ends[1] * stride;
        return {x + (ahead - behind) * dx, y + (ahead - behind) * dy, dx, dy, ahead + behind, best};
    }

    DEVICE Segment refined(Segment line, float nudge) const {
        int trial = min(lane(), NUDGES * NUDGES - 1);
        float lever = fmaxf(line.reach, 2 * sigma);
        float back = (trial % NUDGES - NUDGES / 2) * nudge * sigma,
              front = (trial / NUDGES - NUDGES / 2) * nudge * sigma;
        float aside = 0.5f * (front + back), turn = 0.5f * (front - back) / lever, length = hypotf(turn, 1);
        float dx = (line.dx - line.dy * turn) / length, dy = (line.dy + line.dx * turn) / length;
        int steps = fminf(2 * lever + 4, LONGEST_REACH);
        return most_significant(
            best_stretch(line.x - line.dy * aside, line.y + line.dx * aside, dx, dy, steps, 1));
    }

    // The image over this share of a segment, moved sideways by this many filter sigmas.
    DEVICE HotPixelScan survey(Segment line, float aside, float share) const {
        float x = line.x - aside * sigma * line.dy, y = line.y + aside * sigma * line.dx, sum = 0,
              highest = 0;
        int steps = share * line.reach + 0.25f;
        for (int step = lane() - steps; step <= steps; step += WARP) {
            float value = sample(x + step * line.dx, y + step * line.dy);
            sum += value, highest = fmaxf(highest, value);
        }
        return {warp_sum(sum) / (2 * steps + 1), warp_max(highest)};
    }

    // Whether two points, one to either side of a segment's middle, explain it better.
    DEVICE bool is_pair(Segment line) const {
        float gap = PAIR_GAP * sigma, reach = 0.5f * fmaxf(line.reach - gap, 0);
        auto highest = [&](float along) {
            Segment side = {line.x + along * line.dx, line.y + along * line.dy, line.dx, line.dy, reach};
            return survey(side, 0, 1).highest;
        };
        float behind = highest(-(gap + reach)), ahead = highest(gap + reach), middle = sample(line.x, line.y);
        return hypotf(behind, ahead) > PAIR_ADVANTAGE * line.significance &&
               middle < PAIR_DIP * 0.5f * (behind + ahead);
    }

    // The streak through a peak; its significance is 0 if there is none.
    DEVICE Segment trace(float x, float y, float scatter) const {
        float turn = float(lane() % ANGLES) / ANGLES;
        Segment mine = best_stretch(x, y, cospif(turn), sinpif(turn), FIRST_STEPS, FIRST_STRIDE * sigma);
        float worst = -warp_max(-mine.significance);
        Segment best = most_significant(mine);
        if (!(best.significance >= fmaxf(PROMISING * scatter, sqrtf(ELONGATION) * worst))) return {};
        // Coarse rounds until it stops growing, and then a fine one.
#pragma unroll 1
        for (int coarse = MOST_ROUNDS; coarse >= 0; coarse--) {
            float before = best.reach;
            best = refined(best, coarse > 0 ? COARSE_NUDGE : FINE_NUDGE);
            if (best.reach < 1.2f * before + 1) coarse = min(coarse, 1);
        }
        if (!(best.significance >= fmaxf(LEAST_STREAK * scatter, ELONGATION * worst))) return {};
        auto [mean, highest] = survey(best, 0, 1);
        bool narrow = fmaxf(survey(best, -FLANK, 1).mean, survey(best, FLANK, 1).mean) < FLANK_SHARE * mean;
        bool unbroken = survey(best, 0, 1.f / 3).mean > MIDDLE_SHARE * mean;
        bool even = highest < MOST_UNEVEN * mean + UNEVEN_SIGMA * scatter;
        return narrow && unbroken && even && !is_pair(best) ? best : Segment{};
    }
};
