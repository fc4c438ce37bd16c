// The heat equation, several steps per launch. See src/stages/ops/diffuse.
#include "common.cuh"
#include "generated/diffuse.cuh"

// A block keeps a region of the field in registers, each thread a patch of it. Every step makes one more
// ring of the region inexact, so a region is a tile with a halo around it, and only the tile is written back.
constexpr int PATCH_WIDTH = 2;
constexpr int PATCH_HEIGHT = 8;
static_assert(DIFFUSE_TILE + 2 * DIFFUSE_HALO == WARP * PATCH_WIDTH &&
              DIFFUSE_TILE + 2 * DIFFUSE_HALO == WARPS * PATCH_HEIGHT);
static_assert(DIFFUSE_HALO % PATCH_WIDTH == 0);

// One thread per value of a field. Writes both fields, since no step writes their outer halo.
KERNEL diffuse_load(CudaFrame frame, DiffuseKernelArgs stage) {
    wait_for_previous_kernel();
    int index = global_thread(), x = index % stage.pitch - DIFFUSE_HALO,
        y = index / stage.pitch - DIFFUSE_HALO;
    if (is_halted(frame) || index >= stage.pitch * stage.rows) return;
    double value = y < 0               ? stage.edges.top
                   : y >= frame.height ? stage.edges.bottom
                   : x < 0             ? stage.edges.left
                   : x >= frame.width  ? stage.edges.right
                                       : frame.image[y * frame.width + x];
    if (stage.is_f64) {
        reinterpret_cast<double*>(stage.from)[index] = reinterpret_cast<double*>(stage.to)[index] = value;
    } else {
        reinterpret_cast<float*>(stage.from)[index] = reinterpret_cast<float*>(stage.to)[index] = value;
    }
}

// One thread per pixel.
KERNEL diffuse_store(CudaFrame frame, DiffuseKernelArgs stage) {
    wait_for_previous_kernel();
    int pixel = global_thread();
    if (is_halted(frame) || pixel >= frame.width * frame.height) return;
    int index = (pixel / frame.width + DIFFUSE_HALO) * stage.pitch + pixel % frame.width + DIFFUSE_HALO;
    float value = stage.is_f64 ? reinterpret_cast<double*>(stage.from)[index]
                               : reinterpret_cast<float*>(stage.from)[index];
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

// What a region holds. The fewer cases, the fewer instructions.
enum RegionKind {
    PLAIN,    // only known pixels, which all change
    BLOCKED,  // also blanks, or boundary values
    FILLING,  // also blanks that take a value
};

template <RegionKind KIND, class T>
DEVICE T advanced(T here, T left, T right, T up, T down, T rate) {
    if (KIND == PLAIN) return here + rate * ((left + right) + (up + down) - 4 * here);
    if (KIND == FILLING && isnan(here)) return known_mean({left, right, up, down});
    return here + rate * ((rise(here, right) - rise(left, here)) + (rise(here, down) - rise(up, here)));
}

template <class T>
using Patch = PatchRow<T>[PATCH_HEIGHT];

// The first and last rows of every patch. Steps alternate between two of these, which saves a barrier.
template <class T>
struct EdgeRows {
    PatchRow<T> top[WARPS][WARP], bottom[WARPS][WARP];
};

// `changing` has a bit for each pixel of the patch. The patches beside it are in the same warp.
template <RegionKind KIND, class T>
DEVICE void take_steps(const DiffuseKernelArgs& stage, Patch<T>& patch, u32 changing,
                       EdgeRows<T> (&buffers)[2]) {
#pragma unroll 1
    for (int step = 0; step < stage.steps; step++) {
        EdgeRows<T>& edge_rows = buffers[step & 1];
        edge_rows.top[warp()][lane()] = patch[0], edge_rows.bottom[warp()][lane()] = patch[PATCH_HEIGHT - 1];
        __syncthreads();
        PatchRow<T> above = edge_rows.bottom[max(warp() - 1, 0)][lane()];
        PatchRow<T> beyond = edge_rows.top[min(warp() + 1, WARPS - 1)][lane()];
#pragma unroll
        for (int j = 0; j < PATCH_HEIGHT; j++) {
            PatchRow<T> row = patch[j], below = j + 1 < PATCH_HEIGHT ? patch[j + 1] : beyond;
            T before = __shfl_up_sync(ALL_LANES, row.at[PATCH_WIDTH - 1], 1);
            T after = __shfl_down_sync(ALL_LANES, row.at[0], 1);
#pragma unroll
            for (int i = 0; i < PATCH_WIDTH; i++) {
                T left = i > 0 ? row.at[i - 1] : before, right = i + 1 < PATCH_WIDTH ? row.at[i + 1] : after;
                T next = advanced<KIND>(row.at[i], left, right, above.at[i], below.at[i], T(stage.rate));
                if (KIND == PLAIN || changing >> (j * PATCH_WIDTH + i) & 1) patch[j].at[i] = next;
            }
            above = row;
        }
    }
}

// A bit for each pixel that may change, in the patch whose first pixel is (x, y).
template <bool FILLS>
DEVICE u32 changing_pixels(const CudaFrame& frame, int x, int y) {
    u32 changing = 0;
#pragma unroll
    for (int index = 0; index < PATCH_WIDTH * PATCH_HEIGHT; index++) {
        u32 column = x + index % PATCH_WIDTH, row = y + index / PATCH_WIDTH;
        bool inside = column < frame.width && row < frame.height;
        changing |= u32(inside && (!FILLS || isnan(frame.image[row * frame.width + column]))) << index;
    }
    return changing;
}

// One block per tile. A launch of DIFFUSE_HALO steps reads and writes the field once; the halos, which add
// 78% to the reads and the arithmetic, come from the cache. Filling skips the regions that have no hole.
template <class T, bool FILLS>
DEVICE void advance_tile(const CudaFrame& frame, const DiffuseKernelArgs& stage) {
    __shared__ EdgeRows<T> edge_rows[2];
    if (is_halted(frame)) return;
    int across = (stage.pitch - 2 * DIFFUSE_HALO) / DIFFUSE_TILE;
    int column = lane() * PATCH_WIDTH, row = warp() * PATCH_HEIGHT;  // in the region
    int x = blockIdx.x % across * DIFFUSE_TILE + column, y = blockIdx.x / across * DIFFUSE_TILE + row;
    u32 changing = FILLS ? changing_pixels<true>(frame, x - DIFFUSE_HALO, y - DIFFUSE_HALO) : 0;
    if (FILLS && !__syncthreads_or(changing)) return;

    int stride = stage.pitch / PATCH_WIDTH, first = y * stride + x / PATCH_WIDTH;
    Patch<T> patch;
    bool blocked = min(x, y) < DIFFUSE_HALO || x + PATCH_WIDTH > frame.width + DIFFUSE_HALO ||
                   y + PATCH_HEIGHT > frame.height + DIFFUSE_HALO;
    for (int j = 0; j < PATCH_HEIGHT; j++) {
        patch[j] = reinterpret_cast<PatchRow<T>*>(stage.from)[first + j * stride];
        for (T value : patch[j].at) blocked |= isnan(value);
    }
    if (FILLS) {
        take_steps<FILLING>(stage, patch, changing, edge_rows);
    } else if (__syncthreads_or(blocked)) {
        take_steps<BLOCKED>(stage, patch, changing_pixels<false>(frame, x - DIFFUSE_HALO, y - DIFFUSE_HALO),
                            edge_rows);
    } else {
        take_steps<PLAIN>(stage, patch, 0, edge_rows);
    }
    for (int j = 0; j < PATCH_HEIGHT; j++) {
        if (u32(column - DIFFUSE_HALO) < DIFFUSE_TILE && u32(row + j - DIFFUSE_HALO) < DIFFUSE_TILE)
            reinterpret_cast<PatchRow<T>*>(stage.to)[first + j * stride] = patch[j];
    }
}

// With three blocks on a multiprocessor, some take steps while another loads.
#define SMOOTHING_KERNEL KERNEL __launch_bounds__(THREADS, 3)
SMOOTHING_KERNEL diffuse_smooth_f32(CudaFrame frame, DiffuseKernelArgs stage) {
    wait_for_previous_kernel();
    advance_tile<float, false>(frame, stage);
}
SMOOTHING_KERNEL diffuse_smooth_f64(CudaFrame frame, DiffuseKernelArgs stage) {
    wait_for_previous_kernel();
    advance_tile<double, false>(frame, stage);
}
KERNEL diffuse_fill_f32(CudaFrame frame, DiffuseKernelArgs stage) {
    wait_for_previous_kernel();
    advance_tile<float, true>(frame, stage);
}
KERNEL diffuse_fill_f64(CudaFrame frame, DiffuseKernelArgs stage) {
    wait_for_previous_kernel();
    advance_tile<double, true>(frame, stage);
}
