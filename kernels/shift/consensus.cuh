// The motion that the anchors agree on. One block, one thread per anchor.
#pragma once
#include "distortion.cuh"
#include "median.cuh"

constexpr float AGREEMENT = 3.0f;
constexpr float LEAST_TOLERANCE = 0.05f;
constexpr float MOST_TOLERANCE = 2.0f;
constexpr float VARIANCE_FLOOR = 2e-4f;
constexpr float BEND_STIFFNESS = 10.0f;
constexpr float LEAST_BEND = 0.03f;
constexpr float LEAST_BEND_RATIO = 6.0f;

// The monomials, and the residuals in x and y.
constexpr int COLUMNS = TERMS + 2;

// Lives in shared memory.
struct Motion {
    float shift[2];
    Distortion distortion;
};

DEVICE constexpr int terms_of(int degree) { return (degree + 1) * (degree + 2) / 2; }

// For one thread. Every loop has fixed bounds, so the matrix stays in registers.
DEVICE void solve_nested(const float (&shared_sums)[COLUMNS][COLUMNS], int reference_stars, Motion& motion) {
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
                inverses[term] = rsqrtf(fmaxf(sums[term][term] + (term > 0 ? BEND_STIFFNESS : 0), 1e-37f));
            sums[term][column] *= inverses[term];
        }
        explained[term + 1] = explained[term] + square(sums[term][TERMS]) + square(sums[term][TERMS + 1]);
    }

    int terms = 1;
    float so_far = explained[1];
#pragma unroll
    for (int degree = 1; degree <= 3; degree++) {
        int more = terms_of(degree);
        float gained = explained[more] - so_far, left = squares - explained[more];
        bool needed = gained > square(LEAST_BEND) * total_weight &&
                      gained * (reference_stars - more) > LEAST_BEND_RATIO * left * (more - terms);
        if (reference_stars >= 2 * more + 2 && (needed || degree <= motion.distortion.degree)) {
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

// Improves the motion, and marks this thread's anchor as not found if it disagrees.
DEVICE void fit_motion(const CudaFrame& frame, int reference_stars, StarMatch& mine, Motion& motion) {
    __shared__ float rows[MAX_REFERENCE_STARS][COLUMNS + 1], sums[COLUMNS][COLUMNS];
    int me = threadIdx.x;
    const ReferenceStar& reference_star = frame.reference_stars[me];
    float2 place = {reference_star.corner[0] + PATCH / 2 + mine.offset[0],
                    reference_star.corner[1] + PATCH / 2 + mine.offset[1]};
    float2 is_distorted = displacement_at(frame, motion.distortion, place),
           shift = {mine.offset[0] - is_distorted.x, mine.offset[1] - is_distorted.y};
    float centre[] = {if_found(mine, shift.x), if_found(mine, shift.y)};
    block_medians(centre);
    float2 away = {shift.x - centre[0], shift.y - centre[1]};
    float distance = hypotf(away.x, away.y);
    float tolerance =
        clamp(AGREEMENT * block_median(if_found(mine, distance)), LEAST_TOLERANCE, MOST_TOLERANCE);
    if (distance > fmaxf(tolerance, AGREEMENT * sqrtf(reference_star.variance))) mine.gain = 0;

    float terms[TERMS], root = is_found(mine) ? rsqrtf(reference_star.variance + VARIANCE_FLOOR) : 0;
    terms_at(frame, place, terms);
    for (int term = 0; term < TERMS; term++) rows[me][term] = root * terms[term];
    rows[me][TERMS] = root * or_zero(away.x), rows[me][TERMS + 1] = root * or_zero(away.y);
    int agreeing = __syncthreads_count(is_found(mine));
    if (me < COLUMNS * COLUMNS) {
        float sum = 0;
#pragma unroll 8
        for (int n = 0; n < reference_stars; n++) sum += rows[n][me / COLUMNS] * rows[n][me % COLUMNS];
        sums[me / COLUMNS][me % COLUMNS] = sum;
    }
    __syncthreads();
    if (me == 0 && agreeing > 0) {
        motion.shift[0] = centre[0], motion.shift[1] = centre[1];
        solve_nested(sums, agreeing, motion);
    }
    __syncthreads();
}

DEVICE void agree(const CudaFrame& frame, int reference_stars, StarMatch& mine, Motion& motion) {
#pragma unroll 1
    for (int round = 0; round == 0 || (round == 1 && motion.distortion.degree > 0); round++)
        fit_motion(frame, reference_stars, mine, motion);
}
