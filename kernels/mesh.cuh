// Measures the level and the noise of a mesh's cells, fills in those that are unknown, and takes their
// medians. The CPU's version is src/stages/common/mesh.rs.
#pragma once
#include "median.cuh"
#include "block_region.cuh"

DEVICE float noise_floor(const CudaFrame& frame, MeshKind kind) {
    if (kind == MeshKind::Residual) return frame.state->params.difference_noise_floor;
    return kind == MeshKind::Score ? MIN_SCORE_NOISE : frame.state->params.noise_floor;
}

// For a warp, whose lanes each take a column. `read(i, j)` gives a pixel of the cell.
template <MeshKind KIND, class Read>
DEVICE MeshCell measure_cell(const CudaFrame& frame, Read read) {
    constexpr int STEP = KIND == MeshKind::Residual ? 1 : SPARSE_ROW_STEP;
    u32 column = lane(), row = lane() * 13 % MESH_CELL_SIDE;
    if (min(frame.width, frame.height) < MESH_CELL_SIDE) column %= frame.width, row %= frame.height;
    float sample = read(column, row / STEP * STEP), pixels[MESH_CELL_SIDE / STEP];
    int rows = lane() < frame.width ? frame.height : 0;
    for (int n = 0; n < MESH_CELL_SIDE / STEP; n++)
        pixels[n] = n * STEP < rows ? read(lane(), n * STEP) : blank();
    float least = noise_floor(frame, KIND);

    int known = __popc(__ballot_sync(ALL_LANES, !isnan(sample)));
    float level = warp_ranked(sample, known / 2), floor = fmaxf(least, FLOAT_RESOLUTION * fabsf(level));
    float noise = fmaxf(warp_ranked(fabsf(sample - level), known * 2 / 3), 2 * floor);
#pragma unroll 1
    for (int round = 0; round < 2; round++) {
        float count = 0, sum = 0, squares = 0, per_sigma = reciprocal(noise);
#pragma unroll
        for (float pixel : pixels) {
            float deviation = (pixel - level) * per_sigma;
            if (fabsf(deviation) <= CELL_CLIP_SIGMAS)
                count += 1, sum += deviation, squares += deviation * deviation;
        }
        float share = reciprocal(fmaxf(warp_sum(count), 1)), mean = warp_sum(sum) * share;
        level += mean * noise;
        noise = fmaxf(noise * sqrtf(warp_sum(squares) * share - mean * mean) * (1 / CLIPPED_SIGMA), floor);
    }
    return known < MIN_CELL_SAMPLES ? MeshCell{blank(), blank()} : MeshCell{level, noise};
}

constexpr int REGION_CELLS = REGION_WIDTH / MESH_CELL_SIDE;
static_assert(REGION_HEIGHT == MESH_CELL_SIDE);

// A region that holds whole cells, so that the kernel that makes an image can measure it too. Like the
// cells, such regions overlap a little.
DEVICE BlockRegion region_on_cells(const CudaFrame& frame, int index, u32 thread = threadIdx.x) {
    BlockRegion region(frame.width, frame.height, index, thread);
    auto start = [](MeshAxis axis, int cell, int end) {
        return cell < axis.cells ? first_pixel(axis, cell) : end;
    };
    auto [across, down] = region.place;
    region.cover(first_pixel(frame.sky.across, REGION_CELLS * across), first_pixel(frame.sky.down, down),
                 start(frame.sky.across, REGION_CELLS * (across + 1), frame.width),
                 start(frame.sky.down, down + 1, frame.height));
    return region;
}

// Such a region's pixels, in shared memory. The odd stride spreads a column over the banks.
using RegionPixels = float[REGION_HEIGHT][REGION_WIDTH + 1];

template <MeshKind KIND>
DEVICE void measure_region(const CudaFrame& frame, const CudaMesh& mesh, const BlockRegion& region,
                           const RegionPixels& pixels) {
    int column = REGION_CELLS * region.place.x + warp();
    if (warp() >= REGION_CELLS || column >= mesh.across.cells) return;
    int left = first_pixel(mesh.across, column) - region.left;
    MeshCell cell = measure_cell<KIND>(frame, [&](int i, int j) { return pixels[j][left + i]; });
    if (lane() == 0) mesh.measured[region.place.y * mesh.across.cells + column] = cell;
}

// Measures the significance image's cells on pixels that are `spacing` apart. Whole blocks call it, and may
// then read them.
DEVICE void measure_spread_scores(const CudaFrame& frame, int spacing, TaskCounter& tally) {
    const CudaMesh& mesh = frame.score_noise;
    auto start = [&](int first, int length) {
        return clamp(first - (spacing - 1) * MESH_CELL_SIDE / 2, 0, length - spacing * MESH_CELL_SIDE);
    };
    finish_by_warps(cell_count(mesh), tally, [&](int index) {
        int left = start(first_pixel(mesh.across, index % mesh.across.cells), frame.width),
            top = start(first_pixel(mesh.down, index / mesh.across.cells), frame.height);
        MeshCell cell = measure_cell<MeshKind::Score>(frame, [&](int i, int j) {
            return load_read_only(frame.score + (top + j * spacing) * frame.width + left + i * spacing);
        });
        if (lane() == 0) mesh.measured[index] = cell;
    });
}

// The median of a thread's own values, blanks aside. Batcher's network sorts them.
template <int N>
DEVICE float median_of(const float (&values)[N]) {
    float sorted[N], median = blank();
    int known = 0;
    for (int n = 0; n < N; n++) known += !isnan(values[n]), sorted[n] = fminf(values[n], infinity());
#pragma unroll
    for (int run = 0; 1 << run < N; run++) {
#pragma unroll
        for (int step = run; step >= 0; step--) {
#pragma unroll
            for (int n = 0; n < N; n++) {
                int other = n + (1 << step);
                bool is_pair = (n >> step & 1) == (step < run) && n >> (run + 1) == other >> (run + 1);
                if (other >= N || !is_pair) continue;
                float lower = fminf(sorted[n], sorted[other]);
                sorted[other] = fmaxf(sorted[n], sorted[other]), sorted[n] = lower;
            }
        }
    }
    for (int n = 0; n <= N / 2; n++) median = known > 0 && n == known / 2 ? sorted[n] : median;
    return median;
}

// The median level of the 3x3 cells around one. At the border, the sky's slope is taken off that lopsided
// square.
DEVICE float median_level_around(const CudaMesh& mesh, int column, int row) {
    int across = mesh.across.cells, down = mesh.down.cells;
    auto place = [&](int2 middle, int n) {
        return int2{clamp(middle.x + n % 3 - 1, 0, across - 1), clamp(middle.y + n / 3 - 1, 0, down - 1)};
    };
    auto level_at = [&](int2 cell) { return mesh.measured[cell.y * across + cell.x].level; };
    int2 own = {column, row}, inner = {max(min(column, across - 2), 1), max(min(row, down - 2), 1)};
    float levels[9];
    for (int n = 0; n < 9; n++) levels[n] = level_at(place(own, n));
    if (inner.x != column || inner.y != row) {
        float within[9], steps_across[6], steps_down[6];
        for (int n = 0; n < 9; n++) within[n] = level_at(place(inner, n));
        for (int n = 0; n < 6; n++) {
            steps_across[n] = within[n + n / 2 + 1] - within[n + n / 2];
            steps_down[n] = within[n + 3] - within[n];
        }
        float2 slope = {or_zero(median_of(steps_across)), or_zero(median_of(steps_down))};
        for (int n = 0; n < 9; n++)
            levels[n] += slope.x * (column - place(own, n).x) + slope.y * (row - place(own, n).y);
    }
    return median_of(levels);
}

// The level and noise of the cells two away from one, if its level stands out from theirs by `least` and by
// more than they are uneven. Few cells need it, so it stays out of line.
__device__ __noinline__ MeshCell without_object(const MeshCell* cells, int across, int down, int column,
                                                int row, float least) {
    float levels[RING_CELLS], noises[RING_CELLS];
    for (int n = 0; n < RING_CELLS; n++) {
        int along = n % 4 - 2, dx[] = {along, 2, -along, -2}, dy[] = {-2, along, 2, -along};
        int i = column + dx[n / 4], j = row + dy[n / 4];
        MeshCell other =
            u32(i) < across && u32(j) < down ? cells[j * across + i] : MeshCell{blank(), blank()};
        levels[n] = other.level, noises[n] = other.noise;
    }
    MeshCell cell = cells[row * across + column];
    float level = median_of(levels);
    for (float& other : levels) other = fabsf(other - level);
    float noise = fminf(median_of(noises), cell.noise);
    float excess_noise = sqrtf((cell.noise - noise) * (cell.noise + noise));
    least = fmaxf(least, fmaxf(OBJECT_CONTRAST * median_of(levels), OBJECT_NOISE_SHARE * excess_noise));
    return fabsf(cell.level - level) > least ? MeshCell{level, noise} : cell;
}

// Every block works out the image's medians for itself, which saves a launch.
struct MeshFinisher {
    const CudaMesh& mesh;
    MeshKind kind;
    bool is_banded;
    MeshCell typical;

    // Every thread of the block must call it.
    DEVICE MeshFinisher(const CudaFrame& frame, const CudaMesh& mesh, MeshKind kind)
        : mesh(mesh), kind(kind), is_banded(frame.state->params.reference.has_offsets[0] != 0) {
        int cells = cell_count(mesh), count = min(cells, SUMMARY_CELLS), me = threadIdx.x;
        // This is me * cells / count, which might overflow.
        int run = cells / count, first = me * run + me * (cells % count) / count;
        MeshCell sample = me < count ? mesh.measured[first + me * 7 % run] : MeshCell{blank(), blank()};
        float medians[] = {sample.level, sample.noise};
        block_medians(medians);
        typical =
            isnan(medians[0]) ? MeshCell{0, noise_floor(frame, kind)} : MeshCell{medians[0], medians[1]};
    }

    // What becomes of a cell, given what was measured there.
    DEVICE MeshCell finished(MeshCell cell, int column, int row) const {
        if (float least = (is_banded ? BANDED_OBJECT_LEVEL : OBJECT_LEVEL) * typical.noise;
            kind == MeshKind::Residual && fabsf(cell.level - typical.level) > least)
            cell = without_object(mesh.measured, mesh.across.cells, mesh.down.cells, column, row, least);
        if (kind == MeshKind::Sky || isnan(cell.level)) cell.level = median_level_around(mesh, column, row);
        return {isnan(cell.level) ? typical.level : cell.level,
                isnan(cell.noise) ? typical.noise : cell.noise};
    }

    // As `mesh_at` will have it.
    DEVICE MeshCell at(int x, int y) const {
        auto measured = [&](int column, int row) { return mesh.measured[row * mesh.across.cells + column]; };
        MeshCell plain = mesh_at(mesh, x, y, measured);
        if (kind == MeshKind::Score && !isnan(plain.level)) return plain;
        return mesh_at(mesh, x, y,
                       [&](int column, int row) { return finished(measured(column, row), column, row); });
    }

    // For the whole grid, or as much of it as has a thread per cell.
    DEVICE void write(FrameState& state) const {
        for (int index = global_thread(); index < cell_count(mesh); index += gridDim.x * blockDim.x)
            mesh.cells[index] =
                finished(mesh.measured[index], index % mesh.across.cells, index / mesh.across.cells);
        if (global_thread() > 0) return;
        *mesh.typical = typical;
        if (kind == MeshKind::Sky) state.sky = typical.level;
        if (kind != MeshKind::Score) state.noise = typical.noise;
    }
};
