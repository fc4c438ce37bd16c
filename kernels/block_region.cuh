// How the kernels that pass over every frame share its pixels among their threads.
#pragma once
#include "common.cuh"

// The rows that one thread takes. Their loads are in flight together, and share their set-up.
constexpr int OWN_ROWS = REGION_WIDTH * REGION_HEIGHT / THREADS;

// A load that stays where it is written. The compiler would put it off until its value is needed, and
// a thread would wait for each of its loads in turn.
template <class T>
DEVICE auto fetch(const T* address) {
    u32 bits;
    if constexpr (sizeof(T) == 1) {
        asm volatile("ld.global.u8 %0, [%1];" : "=r"(bits) : "l"(address));
        return bits;
    } else if constexpr (sizeof(T) == 2) {
        asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(address));
        return bits;
    } else {
        static_assert(sizeof(T) == 4);
        asm volatile("ld.global.b32 %0, [%1];" : "=r"(bits) : "l"(address));
        return reinterpret_cast<T&>(bits);
    }
}

// A store with no branch around it, into which the compiler would move the work that leads up to it.
DEVICE void store_if(bool is_wanted, float* address, float value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(u32(is_wanted)),
                 "l"(address), "f"(value));
}
DEVICE void store_if(bool is_wanted, u8* address, u32 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u8 [%1], %2; }" ::"r"(u32(is_wanted)),
                 "l"(address), "r"(value));
}

// Reads planes at places that count from a thread's first pixel, as `ImageView` does. WITHIN promises that
// they all lie within the frame, which saves most of the instructions.
template <bool WITHIN>
struct PixelReader {
    int width, height, x, y;

    template <class T>
    DEVICE auto at(const T* plane, int dx, int dy) const {
        if constexpr (WITHIN) return fetch(plane + (y * width + x) + isize(dy) * width + dx);
        return fetch(plane + u32(clamp(y + dy, 0, height - 1) * width + clamp(x + dx, 0, width - 1)));
    }

    DEVICE float at_or(float beyond, const float* plane, int dx, int dy) const {
        float nearest = at(plane, dx, dy);
        return WITHIN | ((u32(x + dx) < width) & (u32(y + dy) < height)) ? nearest : beyond;
    }
};

// Kernels take turns to go down and up the frame, so that each starts on what is still in the cache.
DEVICE int downward() { return blockIdx.x; }
DEVICE int upward() { return gridDim.x - 1 - blockIdx.x; }

// A block covers a region of a plane's pixels, and each thread OWN_ROWS of one column of it.
struct BlockRegion {
    int width, height;  // of the plane
    int index;
    int2 place;       // among the regions
    int left, top;    // of the block
    int column, row;  // of this thread's first pixel, within the region
    int x, y;         // the same within the plane
    int rows;         // how many of its pixels are its to write

    DEVICE static int across(int width) { return u32(width + REGION_WIDTH - 1) / REGION_WIDTH; }
    DEVICE static int count(int width, int height) {
        return across(width) * ((height + REGION_HEIGHT - 1) / REGION_HEIGHT);
    }

    DEVICE BlockRegion(int width, int height, int index, u32 thread = threadIdx.x)
        : width(width), height(height), index(index) {
        // Exact for any plane that fits, and a fifth of a division's work.
        place.y = (index + 0.5f) * reciprocal(float(across(width))),
        place.x = index - place.y * across(width);
        column = thread % REGION_WIDTH, row = thread / REGION_WIDTH * OWN_ROWS;
        cover(place.x * REGION_WIDTH, place.y * REGION_HEIGHT, width, height);
    }

    DEVICE BlockRegion(const CudaFrame& frame, int index) : BlockRegion(frame.width, frame.height, index) {}

    // Moves the region to a corner. What lies beyond `right` and `bottom` is left to others.
    DEVICE void cover(int new_left, int new_top, int right, int bottom) {
        left = new_left, top = new_top, x = left + column, y = top + row, rows = x < right ? bottom - y : 0;
    }

    // Calls `read(reader)`, which may go this far beyond the region.
    template <class Read>
    DEVICE void reading(int margin, Read read) const {
        bool is_within = min(left, top) >= margin && left + REGION_WIDTH + margin <= width &&
                         top + REGION_HEIGHT + margin <= height;
        is_within ? read(PixelReader<true>{width, height, x, y})
                  : read(PixelReader<false>{width, height, x, y});
    }

    // Its index is not a reader's, or the compiler would keep each load's address until the store.
    template <class T, class Value>
    DEVICE void write(T* plane, int j, Value value, bool is_wanted = true) const {
        store_if(is_wanted & (j < rows), plane + u32((y + j) * width + x), value);
    }
};

// The pixels within REACH around a region. A thread takes one in each round.
template <int REACH>
struct Halo {
    // The region with its rim.
    using Pixels = float[REGION_HEIGHT + 2 * REACH][REGION_WIDTH + 2 * REACH];
    static constexpr u32 COUNT = sizeof(Pixels) / sizeof(float) - REGION_WIDTH * REGION_HEIGHT;
    static constexpr int ROUNDS = (COUNT + THREADS - 1) / THREADS;

    DEVICE static bool has(int round) { return round * THREADS + threadIdx.x < COUNT; }

    // Within `Pixels`: first those above and below the region, then those beside. Spare threads get the last.
    DEVICE static int2 place(int round) {
        constexpr u32 ACROSS = 2 * REACH * REGION_WIDTH;
        u32 n = has(round) ? round * THREADS + threadIdx.x : COUNT - 1;
        auto past = [](int place, int length) { return place < REACH ? place : place + length; };
        if (n < ACROSS) return {int(REACH + n % REGION_WIDTH), past(n / REGION_WIDTH, REGION_HEIGHT)};
        return {past((n - ACROSS) % (2 * REACH), REGION_WIDTH), int((n - ACROSS) / (2 * REACH))};
    }
};

// Calls `visit(x, y)` for each of a thread's pixels in turn: for work that is too long to unroll.
template <class Visit>
DEVICE void for_each_own(const BlockRegion& region, Visit visit) {
#pragma unroll 1
    for (int j = 0; j < min(region.rows, OWN_ROWS); j++) visit(region.x, region.y + j);
}

// Shares a plane's regions among however many blocks there are. A kernel that is seldom needed can
// then be launched with few, and costs little when it returns at once.
template <class Visit>
DEVICE void for_each_region(int width, int height, Visit visit) {
    for (int index = blockIdx.x; index < BlockRegion::count(width, height); index += gridDim.x)
        visit(BlockRegion(width, height, index));
}

// Shares `visit(task)` among the blocks, and returns when every task is done, so that the kernel can go on
// with the result. Only running blocks take tasks, so none waits for one that has no room to start.
template <class Visit>
DEVICE void finish_each(u32 tasks, TaskCounter& tally, Visit visit) {
    __shared__ u32 next;
    while (true) {
        if (threadIdx.x == 0) next = atomicAdd(&tally.taken, 1);
        __syncthreads();
        if (next >= tasks) break;
        visit(next);
        __syncthreads();
        if (threadIdx.x == 0) __threadfence(), atomicAdd(&tally.finished, 1);
    }
    if (threadIdx.x == 0) {
        while (*static_cast<volatile u32*>(&tally.finished) < tasks) continue;
        __threadfence();
    }
    __syncthreads();
}

// Shares `visit(item)` among the warps, and returns when all are done.
template <class Visit>
DEVICE void finish_by_warps(int items, TaskCounter& tally, Visit visit) {
    finish_each((items + WARPS - 1) / WARPS, tally, [&](int task) {
        if (task * WARPS + warp() < items) visit(task * WARPS + warp());
    });
}

// A mesh down a thread's rows. Those span at most one row of centres, so it is a line with one kink.
struct MeshColumn {
    float start, step, highest;  // in cells from `first`
    MeshCell first, slope, kink;

    DEVICE MeshColumn(const CudaMesh& mesh, int x, int top) {
        CellInterpolation column = locate(mesh.across, x), row = locate(mesh.down, top);
        start = row.share, step = reciprocal(mesh.down.spacing);
        highest = max(mesh.down.cells - 1, 1) - row.before + 0.5f;
        auto along = [&](int row) {
            return column.blend(mesh_cell(mesh, column.before, row), mesh_cell(mesh, column.after, row));
        };
        first = along(row.before);
        MeshCell second = along(row.after), third = along(min(row.after + 1, mesh.down.cells - 1));
        slope = {second.level - first.level, second.noise - first.noise};
        // Beyond the last centre, the level follows its slope and the noise stays.
        kink = {row.after + 1 < mesh.down.cells ? third.level - second.level - slope.level : 0,
                third.noise - second.noise};
    }

    DEVICE MeshCell at(int j) const {
        float share = clamp(start + j * step, -0.5f, highest), beyond = __saturatef(share - 1);
        return {first.level + share * slope.level + beyond * kink.level,
                first.noise + __saturatef(share) * slope.noise + beyond * kink.noise};
    }
};
