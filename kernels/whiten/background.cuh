// Takes off what the mesh can't follow: the offsets of rows and columns, and lit cloud. Blocks read what
// others wrote in the same kernel, so those loads pass by the first cache.
#pragma once
#include "generated/whiten.cuh"
#include "generated/whiten_background.cuh"
#include "mesh.cuh"

static_assert(CLIP_SAMPLES == WARP && SURVEYED_CELLS == THREADS);

// A whole warp calls it.
template <class Read>
DEVICE float clipped_mean(int count, Read read) {
    float sample = read(lane() * count / CLIP_SAMPLES), sum = 0, kept = 0;
    int known = __popc(__ballot_sync(ALL_LANES, !isnan(sample)));
    float centre = warp_ranked(sample, known / 2);
    float limit = CLIP_DEVIATIONS * warp_ranked(fabsf(sample - centre), known / 2);
    for (int n = lane(); n < count; n += WARP) {
        if (float deviation = read(n) - centre; fabsf(deviation) <= limit) sum += deviation, kept += 1;
    }
    return centre + warp_sum(sum) / warp_sum(kept);
}

struct CloudAxis {
    int nodes;
    float spacing;

    DEVICE explicit CloudAxis(int length)
        : nodes((length + CLOUD_NODE_SIDE - 1) / CLOUD_NODE_SIDE),
          spacing(float(length - CLOUD_NODE_SIDE) / (nodes - 1)) {}

    // Unfused, so that a tie rounds as it does on the CPU.
    DEVICE int first_pixel(int node) const { return __fmul_rn(node, spacing) + 0.5f; }

    template <class Read>
    DEVICE float interpolate(int pixel, Read read) const {
        float place = (pixel - 0.5f * (CLOUD_NODE_SIDE - 1)) / spacing;
        int node = min(int(place), nodes - 2);
        float share = place - node, from = read(node), to = read(node + 1);
        float from_bend = node > 0 ? read(node - 1) - 2 * from + to : 0,
              to_bend = node + 2 < nodes ? from - 2 * to + read(node + 2) : 0;
        return from + share * (to - from - 0.5f * (1 - share) * (from_bend + share * (to_bend - from_bend)));
    }
};

DEVICE void subtract_cloud(const CudaFrame& frame, const WhitenKernelArgs& stage, float limit) {
    CloudAxis across(frame.width), down(frame.height);
    auto sky = [&](int x, int y) { return mesh_at(frame.sky, x, y).level; };
    auto with_sky = [&](int x, int y) { return stage.difference[y * frame.width + x] + sky(x, y); };
    finish_by_warps(across.nodes * down.nodes, stage.counters->cloud_measured, [&](int node) {
        constexpr int SIDE = CLOUD_NODE_SIDE;
        int left = across.first_pixel(node % across.nodes), top = down.first_pixel(node / across.nodes);
        float mean =
            clipped_mean(SIDE * SIDE, [&](int n) { return with_sky(left + n % SIDE, top + n / SIDE); });
        float level = sky(left + SIDE / 2, top + SIDE / 2);
        if (lane() == 0) stage.cloud[node] = level + clamp(or_zero(mean - level), -limit, limit);
    });
    finish_each(
        BlockRegion::count(frame.width, frame.height), stage.counters->cloud_subtracted, [&](int index) {
            for_each_own(BlockRegion(frame, index), [&](int x, int y) {
                float cloud = down.interpolate(y, [&](int row) {
                    return across.interpolate(
                        x, [&](int column) { return __ldcg(stage.cloud + row * across.nodes + column); });
                });
                stage.difference[y * frame.width + x] = with_sky(x, y) - cloud;
            });
        });
}

// Takes its offset off each of `lines`, which start `line_step` apart and have `length` pixels `step` apart.
DEVICE void subtract_offsets(float* difference, int lines, int line_step, int length, int step,
                             TaskCounter& tally) {
    finish_by_warps(lines, tally, [&](int line) {
        float* pixels = difference + line * line_step;
        float offset = or_zero(clipped_mean(length, [&](int n) { return __ldcg(pixels + n * step); }));
        for (int n = lane(); n < length; n += WARP) pixels[n * step] = __ldcg(pixels + n * step) - offset;
    });
}

// Any grid. It returns at once on an even background, and otherwise measures the mesh again.
KERNEL __launch_bounds__(THREADS, 4) whiten_background(CudaFrame frame, WhitenKernelArgs stage) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const CudaMesh& mesh = stage.background;
    WhitenCounters& counters = *stage.counters;
    int width = mesh.across.cells, squares = (width - 1) * (mesh.down.cells - 1),
        count = min(squares, SURVEYED_CELLS);
    if (count < MIN_SURVEYED_CELLS) return;
    int first = min(int(threadIdx.x), count - 1) * squares / count;
    const MeshCell* cells = mesh.measured + first / (width - 1) * width + first % (width - 1);
    MeshCell cell = cells[0];
    auto step = [&](int to) { return fabsf(cells[to].level - cell.level); };
    float along_row = step(1), along_column = step(width), diagonal = step(width + 1);
    if (is_halted(frame)) return;
    bool is_known = threadIdx.x < count && !isnan(along_row + along_column + diagonal);
    int known = __syncthreads_count(is_known);
    auto shows_offsets = [&](float along) {
        return 2 * __syncthreads_count(is_known && along < diagonal) > known + BANDING_SIGMAS * sqrtf(known);
    };
    bool is_banded = shows_offsets(along_row) | shows_offsets(along_column);
    const u32* has_offsets = frame.state->params.reference.has_offsets;
    bool has_rows = is_banded || has_offsets[0] != 0, has_columns = is_banded || has_offsets[1] != 0;
    bool has_cloud =
        2 * __syncthreads_count(is_known && fabsf(cell.level) > CLOUD_LEVEL * cell.noise) > known &&
        frame.state->star_sigma <= MAX_CLOUD_STAR_SIGMA;
    if (known < MIN_SURVEYED_CELLS || !(has_rows | has_columns | has_cloud)) return;
    // A block that starts late may have judged cells that were measured again. The fence keeps the cells'
    // loads before the counter's.
    __threadfence();
    if (__syncthreads_or(*static_cast<volatile u32*>(&counters.remeasured.taken) > 0)) return;

    if (has_cloud)
        subtract_cloud(frame, stage,
                       MAX_CLOUD_CONTRAST * block_median(is_known ? fabsf(cell.level) : blank()));
    if (has_rows)
        subtract_offsets(stage.difference, frame.height, frame.width, frame.width, 1, counters.rows_levelled);
    if (has_columns) {
        subtract_offsets(stage.difference, frame.width, 1, frame.height, frame.width,
                         counters.columns_levelled);
    }
    finish_by_warps(cell_count(mesh), counters.remeasured, [&](int index) {
        int left = first_pixel(mesh.across, index % width), top = first_pixel(mesh.down, index / width);
        MeshCell measured = measure_cell<MeshKind::Residual>(frame, [&](int i, int j) {
            return __ldcg(stage.difference + (top + j) * frame.width + left + i);
        });
        if (lane() == 0) mesh.measured[index] = measured;
    });
}
