// How the kernels that pass over every frame share its pixels among their threads.
#pragma once
#include "common.cuh"

constexpr int PANE_WIDTH = 64;
constexpr int PANE_HEIGHT = 32;
// The rows that one thread takes. Their loads are in flight together, and share their set-up.
constexpr int OWN_ROWS = PANE_WIDTH * PANE_HEIGHT / THREADS;

// A block covers a pane of pixels, and each thread OWN_ROWS of one column of it.
struct Pane {
    int index;
    int left, top;    // of the block
    int column, row;  // of this thread's first pixel, within the pane
    int x, y;         // the same within the plane

    DEVICE static int across(int width) { return (width + PANE_WIDTH - 1) / PANE_WIDTH; }

    DEVICE Pane(int width, int index) : index(index) {
        left = u32(index) % across(width) * PANE_WIDTH, top = u32(index) / across(width) * PANE_HEIGHT;
        column = threadIdx.x % PANE_WIDTH, row = threadIdx.x / PANE_WIDTH * OWN_ROWS;
        x = left + column, y = top + row;
    }

    // Kernels take turns to go down and up the frame, so that each starts on what is still in the cache.
    DEVICE static Pane downward(int width) { return Pane(width, blockIdx.x); }
    DEVICE static Pane upward(int width) { return Pane(width, gridDim.x - 1 - blockIdx.x); }

    // Calls `visit(j, pixel)` for each of this thread's pixels that lies within a plane of this size.
    template <class Visit>
    DEVICE void for_each_own(int width, int height, Visit visit) const {
        int rows = x < width ? height - y : 0;
#pragma unroll
        for (int j = 0; j < OWN_ROWS; j++) {
            if (j < rows) visit(j, (y + j) * width + x);
        }
    }
};

// Shares a plane's panes among however many blocks there are. A kernel that is seldom needed can
// then be launched with few, and costs little when it returns at once.
template <class Visit>
DEVICE void for_each_pane(int width, int height, Visit visit) {
    int panes = Pane::across(width) * ((height + PANE_HEIGHT - 1) / PANE_HEIGHT);
    for (int index = blockIdx.x; index < panes; index += gridDim.x) visit(index);
}

// A mesh down a thread's rows. Those span at most one row of centres, so it is a line with one kink.
struct MeshColumn {
    float start, step, highest;  // in cells from `first`
    Cell first, slope, next_slope;

    DEVICE MeshColumn(const Mesh& mesh, int x, int top) {
        Between column = mesh.across.locate(x), row = mesh.down.locate(top);
        start = row.share, step = reciprocal(mesh.down.spacing);
        highest = max(mesh.down.cells - 1, 1) - row.before + 0.5f;
        first = mesh.along(column, row.before);
        Cell second = mesh.along(column, row.after),
             third = mesh.along(column, min(row.after + 1, mesh.down.cells - 1));
        slope = {second.level - first.level, second.noise - first.noise};
        // Beyond the last centre, the level follows its slope and the noise stays.
        next_slope = {row.after + 1 < mesh.down.cells ? third.level - second.level : slope.level,
                      third.noise - second.noise};
    }

    DEVICE Cell at(int j) const {
        float share = clamp(start + j * step, -0.5f, highest), beyond = __saturatef(share - 1);
        return {first.level + (share - beyond) * slope.level + beyond * next_slope.level,
                first.noise + __saturatef(share) * slope.noise + beyond * next_slope.noise};
    }
};
