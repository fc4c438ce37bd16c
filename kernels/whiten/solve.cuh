// Small linear systems, solved by one block.
#pragma once
#include "common.cuh"

constexpr int MAX_UNKNOWNS = 64;

// Solves `n` symmetric positive-definite equations, at most MOST, each a row of n + 1 numbers, and gives
// thread k the k-th unknown. False when they are singular. Every thread must call it.
//
// Gauss-Jordan steps, from the last column to the first. A thread keeps some numbers of one
// row in registers. The pivot's row equals its column, so that is all that a step has to share.
template <int MOST, class Real>
DEVICE bool solve(const double* system, int n, Real& unknown) {
    constexpr int OWNERS = THREADS / MOST, OWNED = MOST / OWNERS;
    // The two are used in turn, so one barrier per step is enough. The last number is the pivot's right side.
    __shared__ Real columns[2][MOST + 1];
    int row = threadIdx.x % MOST, me = threadIdx.x / MOST;
    __syncthreads();
    Real mine[OWNED], right = row < n ? system[row * (n + 1) + n] : 0, scale = 0;
    for (int k = 0; k < OWNED; k++)
        mine[k] = max(row, k * OWNERS + me) < n ? system[(k * OWNERS + me) * (n + 1) + row] : 0;

    bool is_definite = true;
#pragma unroll
    for (int k = OWNED - 1; k >= 0; k--) {
#pragma unroll 1
        for (int step = min((k + 1) * OWNERS, n) - 1; step >= k * OWNERS; step--) {
            Real* column = columns[step & 1];
            if (me == step - k * OWNERS) column[row] = mine[k];
            if (threadIdx.x == step) column[MOST] = right;
            __syncthreads();
            Real inverse = 1 / column[step], factor = (row == step ? 0 : column[row]) * inverse;
            for (int left = k; left >= 0; left--) mine[left] -= factor * column[left * OWNERS + me];
            right -= factor * column[MOST];
            is_definite &= column[step] > 0, scale = row == step ? inverse : scale;
        }
    }
    unknown = right * scale;
    return __syncthreads_and(is_definite && isfinite(unknown));
}
