// The heat equation, several steps per pass. Mirrors src/stages/diffuse.
#include "common.cuh"

// A block keeps a slab of the field in registers, each thread a patch of it. Every step spoils one
// more ring of the slab, so slabs overlap by a halo, and only their cores are written back.
constexpr int PATCH_WIDTH = 2;
constexpr int PATCH_HEIGHT = 8;
constexpr int HALO = 8;
constexpr int CORE = 48;
static_assert(CORE + 2 * HALO == WARP * PATCH_WIDTH && CORE + 2 * HALO == WARPS * PATCH_HEIGHT);
static_assert(HALO % PATCH_WIDTH == 0);

// The values just outside the frame; blank where it reflects.
struct Edges {
    double top, bottom, left, right;
};

struct Diffuse {
    void *from, *to;  // fields: whole cores with a halo around them, of doubles if `wide`
    double rate;
    Edges edges;
    int pitch, rows;  // of a field
    int wide;
    int steps;  // of this pass, up to HALO
};

// One thread per place of a field. Writes both fields, since no pass writes their outer halo.
KERNEL diffuse_enter(CudaFrame frame, Diffuse stage) {
    wait_for_previous_kernel();
    int place = global_thread(), x = place % stage.pitch - HALO, y = place / stage.pitch - HALO;
    if (is_halted(frame) || place >= stage.pitch * stage.rows) return;
    double value = y < 0               ? stage.edges.top
                   : y >= frame.height ? stage.edges.bottom
                   : x < 0             ? stage.edges.left
                   : x >= frame.width  ? stage.edges.right
                                       : frame.image[y * frame.width + x];
    if (stage.wide) {
        static_cast<double*>(stage.from)[place] = static_cast<double*>(stage.to)[place] = value;
    } else {
        static_cast<float*>(stage.from)[place] = static_cast<float*>(stage.to)[place] = value;
    }
}

// One thread per pixel.
KERNEL diffuse_leave(CudaFrame frame, Diffuse stage) {
    wait_for_previous_kernel();
    int pixel = global_thread();
    if (is_halted(frame) || pixel >= frame.width * frame.height) return;
    int place = (pixel / frame.width + HALO) * stage.pitch + pixel % frame.width + HALO;
    float value =
        stage.wide ? static_cast<double*>(stage.from)[place] : static_cast<float*>(stage.from)[place];
    frame.image[pixel] = finite_or_blank(value);
}

template <class T>
struct __align__(sizeof(T) * PATCH_WIDTH) PatchRow {
    T at[PATCH_WIDTH];
};

// Two neighbours share it, so it is worked out once for both.
template <class T>
DEVICE T rise(T from, T to) {
    T difference = to - from;
    return isnan(difference) ? 0 : difference;
}

template <class T>
DEVICE T known_mean(const T (&values)[4]) {
    T sum = 0;
    int known = 0;
    for (T value : values) sum += isnan(value) ? 0 : value, known += !isnan(value);
    // A division of doubles is a long routine, and this is unrolled over the patch.
    return sum * (known == 4 ? T(0.25) : known == 3 ? T(1.0 / 3) : known == 2 ? T(0.5) : known ? 1 : blank());
}

// What a slab holds. The fewer cases, the fewer instructions.
enum Slab {
    PLAIN,    // only known pixels, which all move
    BLOCKED,  // also blanks, or places that are held
    FILLING,  // also blanks that take a value
};

template <Slab SLAB, class T>
DEVICE T advanced(T here, T left, T right, T up, T down, T rate) {
    if (SLAB == PLAIN) return here + rate * ((left + right) + (up + down) - 4 * here);
    if (SLAB == FILLING && isnan(here)) return known_mean({left, right, up, down});
    return here + rate * ((rise(here, right) - rise(left, here)) + (rise(here, down) - rise(up, here)));
}

template <class T>
using Patch = PatchRow<T>[PATCH_HEIGHT];

// The first and last rows of every patch. Steps take turns with two of these, which saves a barrier.
template <class T>
struct Rims {
    PatchRow<T> top[WARPS][WARP], bottom[WARPS][WARP];
};

// `moving` has a bit for each place of the patch. The patches beside it are in the same warp.
template <Slab SLAB, class T>
DEVICE void take_steps(const Diffuse& stage, Patch<T>& patch, u32 moving, Rims<T> (&turns)[2]) {
#pragma unroll 1
    for (int step = 0; step < stage.steps; step++) {
        Rims<T>& rims = turns[step & 1];
        rims.top[warp()][lane()] = patch[0], rims.bottom[warp()][lane()] = patch[PATCH_HEIGHT - 1];
        __syncthreads();
        PatchRow<T> above = rims.bottom[max(warp() - 1, 0)][lane()];
        PatchRow<T> beyond = rims.top[min(warp() + 1, WARPS - 1)][lane()];
#pragma unroll
        for (int j = 0; j < PATCH_HEIGHT; j++) {
            PatchRow<T> row = patch[j], below = j + 1 < PATCH_HEIGHT ? patch[j + 1] : beyond;
            T before = __shfl_up_sync(ALL_LANES, row.at[PATCH_WIDTH - 1], 1);
            T after = __shfl_down_sync(ALL_LANES, row.at[0], 1);
#pragma unroll
            for (int i = 0; i < PATCH_WIDTH; i++) {
                T left = i > 0 ? row.at[i - 1] : before, right = i + 1 < PATCH_WIDTH ? row.at[i + 1] : after;
                T next = advanced<SLAB>(row.at[i], left, right, above.at[i], below.at[i], T(stage.rate));
                if (SLAB == PLAIN || moving >> (j * PATCH_WIDTH + i) & 1) patch[j].at[i] = next;
            }
            above = row;
        }
    }
}

// A bit for each place that may change, in the patch whose first pixel is (x, y).
template <bool FILLS>
DEVICE u32 moving_places(const CudaFrame& frame, int x, int y) {
    u32 moving = 0;
#pragma unroll
    for (int place = 0; place < PATCH_WIDTH * PATCH_HEIGHT; place++) {
        u32 column = x + place % PATCH_WIDTH, row = y + place / PATCH_WIDTH;
        bool inside = column < frame.width && row < frame.height;
        moving |= u32(inside && (!FILLS || isnan(frame.image[row * frame.width + column]))) << place;
    }
    return moving;
}

// One block per core. A pass of HALO steps reads and writes the field once; the halos, which add 78%
// to the reads and the arithmetic, come from the cache. Filling skips the slabs that have no hole.
template <class T, bool FILLS>
DEVICE void pass(const CudaFrame& frame, const Diffuse& stage) {
    __shared__ Rims<T> rims[2];
    if (is_halted(frame)) return;
    int across = (stage.pitch - 2 * HALO) / CORE;
    int column = lane() * PATCH_WIDTH, row = warp() * PATCH_HEIGHT;  // in the slab
    int x = blockIdx.x % across * CORE + column, y = blockIdx.x / across * CORE + row;
    u32 moving = FILLS ? moving_places<true>(frame, x - HALO, y - HALO) : 0;
    if (FILLS && !__syncthreads_or(moving)) return;

    int stride = stage.pitch / PATCH_WIDTH, first = y * stride + x / PATCH_WIDTH;
    Patch<T> patch;
    bool blocked =
        min(x, y) < HALO || x + PATCH_WIDTH > frame.width + HALO || y + PATCH_HEIGHT > frame.height + HALO;
    for (int j = 0; j < PATCH_HEIGHT; j++) {
        patch[j] = static_cast<PatchRow<T>*>(stage.from)[first + j * stride];
        for (T value : patch[j].at) blocked |= isnan(value);
    }
    if (FILLS) {
        take_steps<FILLING>(stage, patch, moving, rims);
    } else if (__syncthreads_or(blocked)) {
        take_steps<BLOCKED>(stage, patch, moving_places<false>(frame, x - HALO, y - HALO), rims);
    } else {
        take_steps<PLAIN>(stage, patch, 0, rims);
    }
    for (int j = 0; j < PATCH_HEIGHT; j++) {
        if (u32(column - HALO) < CORE && u32(row + j - HALO) < CORE)
            static_cast<PatchRow<T>*>(stage.to)[first + j * stride] = patch[j];
    }
}

// With three blocks on a multiprocessor, some take steps while another loads.
#define PASS KERNEL __launch_bounds__(THREADS, 3)
PASS diffuse_smooth_f32(CudaFrame frame, Diffuse stage) {
    wait_for_previous_kernel();
    pass<float, false>(frame, stage);
}
PASS diffuse_smooth_f64(CudaFrame frame, Diffuse stage) {
    wait_for_previous_kernel();
    pass<double, false>(frame, stage);
}
KERNEL diffuse_fill_f32(CudaFrame frame, Diffuse stage) {
    wait_for_previous_kernel();
    pass<float, true>(frame, stage);
}
KERNEL diffuse_fill_f64(CudaFrame frame, Diffuse stage) {
    wait_for_previous_kernel();
    pass<double, true>(frame, stage);
}
