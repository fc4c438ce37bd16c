// Fills in and sums up the cells that a kernel has measured. Mirrors src/stages/common/mesh.rs.
#pragma once
#include "cell.cuh"
#include "median.cuh"

constexpr int SUMMARY_CELLS = 256;

DEVICE float median_level_around(const Mesh& mesh, int column, int row) {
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
    const Mesh& mesh;
    Subject subject;
    Cell typical;

    // Every thread of the block must call it.
    DEVICE MeshFinisher(const Frame& frame, const Mesh& mesh, Subject subject)
        : mesh(mesh), subject(subject) {
        int cells = mesh.count(), count = min(cells, SUMMARY_CELLS), me = threadIdx.x;
        // This is me * cells / count, which might overflow.
        int run = cells / count, first = me * run + me * (cells % count) / count;
        Cell sample = me < count ? mesh.measured[first + me * 7 % run] : Cell{blank(), blank()};
        float medians[] = {sample.level, sample.noise};
        block_medians(medians);
        typical = isnan(medians[0]) ? Cell{0, least_noise(frame, subject)} : Cell{medians[0], medians[1]};
    }

    // What becomes of a cell, given what was measured there.
    DEVICE Cell finished(Cell cell, int column, int row) const {
        if (subject == SKY || isnan(cell.level)) cell.level = median_level_around(mesh, column, row);
        return {isnan(cell.level) ? typical.level : cell.level,
                isnan(cell.noise) ? typical.noise : cell.noise};
    }

    // As `Mesh::at` will have it.
    DEVICE Cell at(int x, int y) const {
        auto measured = [&](int column, int row) { return mesh.measured[row * mesh.across.cells + column]; };
        Cell plain = mesh.at(x, y, measured);
        if (subject != SKY && !isnan(plain.level)) return plain;
        return mesh.at(x, y,
                       [&](int column, int row) { return finished(measured(column, row), column, row); });
    }

    // For the whole grid, or as much of it as has a thread per cell.
    DEVICE void write(State& state) const {
        for (int index = global_thread(); index < mesh.count(); index += gridDim.x * blockDim.x)
            mesh.cells[index] =
                finished(mesh.measured[index], index % mesh.across.cells, index / mesh.across.cells);
        if (global_thread() > 0) return;
        *mesh.typical = typical;
        if (subject == SKY) state.sky = typical.level;
        if (subject != SCORE) state.noise = typical.noise;
    }
};
