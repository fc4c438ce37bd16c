// Fills in and sums up the cells that a kernel has measured. The CPU's version is src/stages/common/mesh.rs.
#pragma once
#include "cell.cuh"
#include "median.cuh"

DEVICE float median_level_around(const CudaMesh& mesh, int column, int row) {
    float levels[9], median = blank();
    int known = 0;
    for (int n = 0; n < 9; n++) {
        int i = clamp(column + n % 3 - 1, 0, mesh.across.cells - 1),
            j = clamp(row + n / 3 - 1, 0, mesh.down.cells - 1);
        levels[n] = mesh.measured[j * mesh.across.cells + i].level;
        known += !isnan(levels[n]);
    }
    for (float level : levels) {
        int below = 0;
        for (float other : levels) below += other < level;
        if (below <= known / 2) median = fmaxf(median, level);
    }
    return median;
}

// Every block works out the image's medians for itself, which saves a launch.
struct MeshFinisher {
    const CudaMesh& mesh;
    MeshKind kind;
    MeshCell typical;

    // Every thread of the block must call it.
    DEVICE MeshFinisher(const CudaFrame& frame, const CudaMesh& mesh, MeshKind kind)
        : mesh(mesh), kind(kind) {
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
        if (kind == MeshKind::Sky || isnan(cell.level)) cell.level = median_level_around(mesh, column, row);
        return {isnan(cell.level) ? typical.level : cell.level,
                isnan(cell.noise) ? typical.noise : cell.noise};
    }

    // As `mesh_at` will have it.
    DEVICE MeshCell at(int x, int y) const {
        auto measured = [&](int column, int row) { return mesh.measured[row * mesh.across.cells + column]; };
        MeshCell plain = mesh_at(mesh, x, y, measured);
        if (kind != MeshKind::Sky && !isnan(plain.level)) return plain;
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
