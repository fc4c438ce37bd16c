// Line filters through a peak. A whole block works on one peak, each lane on a line of its own. The warps
// share the sampling of those lines, and otherwise all do the same.
#pragma once
#include "common.cuh"
#include "generated/detect_streaks.cuh"

struct StreakSegment {
    float x, y, dx, dy, reach, significance;
};

// The most significant of the warp's segments. Ties go to the lowest lane.
DEVICE StreakSegment most_significant(StreakSegment mine) {
    u32 winners = __ballot_sync(ALL_LANES, mine.significance == warp_max(mine.significance));
    auto winning = [&](float value) { return __shfl_sync(ALL_LANES, value, max(lowest_bit(winners), 0)); };
    return {winning(mine.x),  winning(mine.y),     winning(mine.dx),
            winning(mine.dy), winning(mine.reach), winning(mine.significance)};
}

struct MeanAndMax {
    float mean, highest;
};

struct StreakFinder {
    ImageView score;
    float sigma;
    bool joins_neighbours;

    DEVICE float sample(float x, float y) const {
        int left = int(x + 1) - 1, top = int(y + 1) - 1;
        auto blend = [](float from, float to, float share) { return from + share * (to - from); };
        auto along = [&](int row) { return blend(score.at(left, row), score.at(left + 1, row), x - left); };
        float value = blend(along(top), along(top + 1), y - top);
        return score.holds(left, top, 2) ? or_zero(value) : 0;
    }

    DEVICE float light_ratio(float length) const {
        return sqrtf(1 + square(__fdividef(length, 2 * sqrtf(PI) * sigma)));
    }

    DEVICE StreakSegment best_segment(float x, float y, float dx, float dy, int steps, float stride) const {
        constexpr int MAX_SAMPLES = 2 * int(MAX_HALF_LENGTH) + 1;
        // `scales` turns the sum over a number of steps into a significance.
        __shared__ float samples[MAX_SAMPLES][WARP], scales[MAX_SAMPLES];
        __syncthreads();
#pragma unroll 2
        for (int step = warp() - steps; step <= steps; step += WARPS)
            samples[steps + step][lane()] = sample(x + step * stride * dx, y + step * stride * dy);
        if (int count = threadIdx.x; count <= 2 * steps)
            scales[count] = __fdividef(sqrtf(light_ratio(count * stride)), count + 1);
        __syncthreads();

        float middle = samples[steps][lane()], sums[2] = {}, best = 0;
        int ends[2] = {};
#pragma unroll
        for (int turn = 0; turn < 3; turn++) {
            int side = turn % 2, other_end = ends[1 - side];
            float other_sum = middle + sums[1 - side], sum = 0;
            ends[side] = 0, sums[side] = 0, best = other_sum * scales[other_end];
#pragma unroll 3
            for (int step = 1; step <= steps; step++) {
                sum += samples[steps + (side ? -step : step)][lane()];
                float trial = (other_sum + sum) * scales[other_end + step];
                if (trial > best) ends[side] = step, sums[side] = sum, best = trial;
            }
        }
        float ahead = 0.5f * ends[0] * stride, behind = 0.5f * ends[1] * stride;
        return {x + (ahead - behind) * dx, y + (ahead - behind) * dy, dx, dy, ahead + behind, best};
    }

    DEVICE StreakSegment refined(StreakSegment line, float end_step) const {
        int trial = min(lane(), END_TRIALS * END_TRIALS - 1);
        float half_length = fmaxf(line.reach, 2 * sigma);
        float back = (trial % END_TRIALS - END_TRIALS / 2) * end_step * sigma,
              front = (trial / END_TRIALS - END_TRIALS / 2) * end_step * sigma;
        float sideways = 0.5f * (front + back), turn = 0.5f * (front - back) / half_length,
              length = hypotf(turn, 1);
        float dx = (line.dx - line.dy * turn) / length, dy = (line.dy + line.dx * turn) / length;
        int steps = fminf(2 * half_length + 4, MAX_HALF_LENGTH);
        return most_significant(
            best_segment(line.x - line.dy * sideways, line.y + line.dx * sideways, dx, dy, steps, 1));
    }

    // The image's mean and maximum over a segment, moved sideways by this many PSF sigmas.
    DEVICE MeanAndMax mean_and_max(StreakSegment line, float sideways) const {
        float x = line.x - sideways * sigma * line.dy, y = line.y + sideways * sigma * line.dx, sum = 0,
              highest = 0;
        int steps = line.reach + STEP_ROUNDING;
        for (int step = lane() - steps; step <= steps; step += WARP) {
            float value = sample(x + step * line.dx, y + step * line.dy);
            sum += value, highest = fmaxf(highest, value);
        }
        return {warp_sum(sum) / (2 * steps + 1), warp_max(highest)};
    }

    // Whether a gap lies between a peak and a segment.
    DEVICE bool is_apart(float x, float y, StreakSegment line) const {
        float u = line.x - x, v = line.y - y,
              along = clamp(u * line.dx + v * line.dy, -line.reach, line.reach);
        u -= along * line.dx, v -= along * line.dy;
        float share = GAP_DISTANCE * sigma / hypotf(u, v);
        return share < 1 && sample(x + share * u, y + share * v) < GAP_SHARE * sample(x, y);
    }

    // Whether two points, one to either side of a segment's middle, explain it better.
    DEVICE bool is_pair(StreakSegment line) const {
        float gap = PAIR_GAP * sigma, reach = 0.5f * fmaxf(line.reach - gap, 0);
        auto highest = [&](float along) {
            StreakSegment side = {line.x + along * line.dx, line.y + along * line.dy, line.dx, line.dy,
                                  reach};
            return mean_and_max(side, 0).highest;
        };
        float behind = highest(-(gap + reach)), ahead = highest(gap + reach), middle = sample(line.x, line.y);
        return hypotf(behind, ahead) > PAIR_ADVANTAGE * line.significance &&
               middle < PAIR_DIP * 0.5f * (behind + ahead);
    }

    // The streak through a peak; its significance is 0 if there is none.
    DEVICE StreakSegment find(float x, float y, float scatter) const {
        float turn = float(lane() % LINE_ANGLES) / LINE_ANGLES;
        StreakSegment mine =
            best_segment(x, y, cospif(turn), sinpif(turn), COARSE_STEPS, COARSE_STRIDE * sigma);
        float worst = -warp_max(-mine.significance);
        StreakSegment best = most_significant(mine);
        if (!(best.significance >= fmaxf(MIN_CANDIDATE_SNR * scatter, sqrtf(MIN_ELONGATION) * worst)))
            return {};
        // The ends move in coarse steps until the segment stops growing, and then once in fine ones.
#pragma unroll 1
        for (int coarse = MAX_REFINEMENTS; coarse >= 0; coarse--) {
            float before = best.reach;
            best = refined(best, coarse > 0 ? COARSE_END_STEP : FINE_END_STEP);
            if (best.reach < MIN_REFINED_GROWTH * before + 1) coarse = min(coarse, 1);
        }
        if (!(best.significance >= fmaxf(MIN_STREAK_SNR * scatter, MIN_ELONGATION * worst))) return {};
        if (!joins_neighbours && is_apart(x, y, best)) return {};
        float mean = mean_and_max(best, 0).mean;
        bool is_narrow = fmaxf(mean_and_max(best, -FLANK_DISTANCE).mean,
                               mean_and_max(best, FLANK_DISTANCE).mean) < FLANK_SHARE * mean;
        return is_narrow && !is_pair(best) ? best : StreakSegment{};
    }
};
