// Small linear systems, solved by one block.
#pragma once
#include "common.cuh"

constexpr int MOST_UNKNOWNS = 64;

// Several times quicker than a division.
DEVICE double reciprocal(double value) {
    double guess;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(value));
    double error = 1 - value * guess;
    return guess + guess * (error + error * error);
}

// Solves `n` symmetric positive-definite equations, each a row of n + 1 numbers, and gives thread k
// the k-th unknown. False when they are singular. Every thread must call it.
//
// Gauss-Jordan steps, each on two columns, from the last to the first. A thread keeps every fourth number
// of one row in registers. The pivots' rows equal their columns, so those are all that a step shares.
DEVICE bool solve(const double* system, int n, double& unknown) {
    constexpr int OWNERS = THREADS / MOST_UNKNOWNS, OWNED = MOST_UNKNOWNS / OWNERS;
    // In turn, so that one barrier per step is enough. The last row holds the pivots' right sides.
    __shared__ __align__(16) double pairs[2][MOST_UNKNOWNS + 1][2];
    int row = threadIdx.x % MOST_UNKNOWNS, me = threadIdx.x / MOST_UNKNOWNS;
    __syncthreads();
    double mine[OWNED], right = row < n ? system[row * (n + 1) + n] : 0;
    for (int k = 0, column = me; k < OWNED; k++, column += OWNERS)
        mine[k] = max(row, column) < n ? system[column * (n + 1) + row] : row == column;

    // This row of the inverse of the 2x2 block that is left on the diagonal.
    double own_share = 0, partner_share = 0;
    bool definite = true;
#pragma unroll
    for (int k = OWNED - 1; k >= 0; k--) {
#pragma unroll 1
        for (int step = min((k + 1) * OWNERS, n + n % 2) - 2; step >= k * OWNERS; step -= 2) {
            auto& pair = pairs[step / 2 % 2];
            bool is_pivot = (row & ~1) == step;
            if (k * OWNERS + (me & ~1) == step) pair[row][me % 2] = mine[k];
            if (is_pivot && me == 0) pair[MOST_UNKNOWNS][row % 2] = right;
            __syncthreads();
            double first = pair[step][0], both = pair[step + 1][0], second = pair[step + 1][1];
            double determinant = first * second - both * both, inverse = reciprocal(determinant);
            double a = is_pivot ? 0 : pair[row][0], b = is_pivot ? 0 : pair[row][1];
            double factors[] = {(a * second - b * both) * inverse, (b * first - a * both) * inverse};
            auto eliminate = [&](double& value, int column) {
                value = value - factors[0] * pair[column][0] - factors[1] * pair[column][1];
            };
            for (int left = k; left >= 0; left--) eliminate(mine[left], left * OWNERS + me);
            eliminate(right, MOST_UNKNOWNS);
            definite &= first > 0 && determinant > 0;
            if (is_pivot) own_share = (row % 2 ? first : second) * inverse, partner_share = -both * inverse;
        }
    }
    unknown = own_share * right + partner_share * __shfl_xor_sync(ALL_LANES, right, 1);
    return __syncthreads_and(definite && isfinite(unknown));
}
