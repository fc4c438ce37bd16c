// How the kernels that pass over every frame share its pixels among their threads.
#pragma once
#include "common.cuh"

constexpr int PANE_WIDTH = 64;
constexpr int PANE_HEIGHT = 32;
// The rows that one thread takes. Their loads are in flight together, and share their set-up.
constexpr int OWN_ROWS = PANE_WIDTH * PANE_HEIGHT / THREADS;

// Loads `plane[index + next]`, in a way that the compiler can't see into. It would otherwise put loads
// off until their values are needed, and so wait for each in turn; or keep their addresses for later
// stores, and run out of registers.
template <class T>
DEVICE auto fetch(const T* plane, int index, int next = 0) {
    static_assert(sizeof(T) == 1 || sizeof(T) == 4);
    const T* address;
    asm volatile("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "n"(sizeof(T)), "l"(plane));
    if constexpr (sizeof(T) == 1) {
        u32 value;
        asm volatile("ld.global.u8 %0, [%1];" : "=r"(value) : "l"(address + next));
        return value;
    } else {
        T value;
        asm volatile("ld.global.b32 %0, [%1];" : "=r"(reinterpret_cast<u32&>(value)) : "l"(address + next));
        return value;
    }
}

// Reads planes at places that count from a thread's first pixel, as `Plane` does. WITHIN promises that
// they all lie within the frame, which saves most of the instructions.
template <bool WITHIN>
struct Reader {
    int width, height, x, y;

    template <class T>
    DEVICE auto at(const T* plane, int dx, int dy) const {
        if constexpr (WITHIN) return fetch(plane, (y + dy) * width + x, dx);
        return fetch(plane, clamp(y + dy, 0, height - 1) * width + clamp(x + dx, 0, width - 1));
    }

    DEVICE float at_or_blank(const float* plane, int dx, int dy) const {
        float nearest = at(plane, dx, dy);
        return WITHIN | ((u32(x + dx) < width) & (u32(y + dy) < height)) ? nearest : blank();
    }
};

// Kernels take turns to go down and up the frame, so that each starts on what is still in the cache.
DEVICE int downward() { return blockIdx.x; }
DEVICE int upward() { return gridDim.x - 1 - blockIdx.x; }

// A block covers a pane of a plane's pixels, and each thread OWN_ROWS of one column of it.
struct Pane {
    int width, height;  // of the plane
    int index;
    int2 place;       // among the panes
    int left, top;    // of the block
    int column, row;  // of this thread's first pixel, within the pane
    int x, y;         // the same within the plane
    int rows;         // how many of its pixels are its to write

    DEVICE static int across(int width) { return (width + PANE_WIDTH - 1) / PANE_WIDTH; }
    DEVICE static int count(int width, int height) {
        return across(width) * ((height + PANE_HEIGHT - 1) / PANE_HEIGHT);
    }

    DEVICE Pane(int width, int height, int index) : width(width), height(height), index(index) {
        place = {int(u32(index) % across(width)), int(u32(index) / across(width))};
        column = threadIdx.x % PANE_WIDTH, row = threadIdx.x / PANE_WIDTH * OWN_ROWS;
        cover(place.x * PANE_WIDTH, place.y * PANE_HEIGHT, width, height);
    }

    DEVICE Pane(const Frame& frame, int index) : Pane(frame.width, frame.height, index) {}

    // Moves the pane to a corner. What lies beyond `right` and `bottom` is left to others.
    DEVICE void cover(int new_left, int new_top, int right, int bottom) {
        left = new_left, top = new_top, x = left + column, y = top + row, rows = x < right ? bottom - y : 0;
    }

    // Calls `read(reader)`, which may go this far beyond the pane.
    template <class Read>
    DEVICE void reading(int margin, Read read) const {
        bool is_within = min(left, top) >= margin && left + PANE_WIDTH + margin <= width &&
                         top + PANE_HEIGHT + margin <= height;
        is_within ? read(Reader<true>{width, height, x, y}) : read(Reader<false>{width, height, x, y});
    }

    template <class T>
    DEVICE void write(T* plane, int j, T value) const {
        if (j < rows) plane[(y + j) * width + x] = value;
    }
};

// Calls `visit(x, y)` for each of a thread's pixels in turn: for work that is too long to unroll.
template <class Visit>
DEVICE void for_each_own(const Pane& pane, Visit visit) {
#pragma unroll 1
    for (int j = 0; j < min(pane.rows, OWN_ROWS); j++) visit(pane.x, pane.y + j);
}

// Shares a plane's panes among however many blocks there are. A kernel that is seldom needed can
// then be launched with few, and costs little when it returns at once.
template <class Visit>
DEVICE void for_each_pane(int width, int height, Visit visit) {
    for (int index = blockIdx.x; index < Pane::count(width, height); index += gridDim.x)
        visit(Pane(width, height, index));
}

// Panes that have been taken and finished. It starts at zero.
struct Tally {
    u32 taken, finished;
};

// The same, and it returns when every pane is done, so that the kernel can go on with the result. Only
// running blocks take panes, so none waits for one that has no room to start.
template <class Visit>
DEVICE void finish_each_pane(const Frame& frame, Tally& tally, Visit visit) {
    __shared__ u32 next;
    u32 panes = Pane::count(frame.width, frame.height);
    while (true) {
        if (threadIdx.x == 0) next = atomicAdd(&tally.taken, 1);
        __syncthreads();
        if (next >= panes) break;
        visit(Pane(frame, next));
        __syncthreads();
        if (threadIdx.x == 0) __threadfence(), atomicAdd(&tally.finished, 1);
    }
    if (threadIdx.x == 0) {
        while (*static_cast<volatile u32*>(&tally.finished) < panes) continue;
        __threadfence();
    }
    __syncthreads();
}

// A mesh down a thread's rows. Those span at most one row of centres, so it is a line with one kink.
struct MeshColumn {
    float start, step, highest;  // in cells from `first`
    Cell first, slope, kink;

    DEVICE MeshColumn(const Mesh& mesh, int x, int top) {
        Between column = mesh.across.locate(x), row = mesh.down.locate(top);
        start = row.share, step = reciprocal(mesh.down.spacing);
        highest = max(mesh.down.cells - 1, 1) - row.before + 0.5f;
        first = mesh.along(column, row.before);
        Cell second = mesh.along(column, row.after),
             third = mesh.along(column, min(row.after + 1, mesh.down.cells - 1));
        slope = {second.level - first.level, second.noise - first.noise};
        // Beyond the last centre, the level follows its slope and the noise stays.
        kink = {row.after + 1 < mesh.down.cells ? third.level - second.level - slope.level : 0,
                third.noise - second.noise};
    }

    DEVICE Cell at(int j) const {
        float share = clamp(start + j * step, -0.5f, highest), beyond = __saturatef(share - 1);
        return {first.level + share * slope.level + beyond * kink.level,
                first.noise + __saturatef(share) * slope.noise + beyond * kink.noise};
    }
};
