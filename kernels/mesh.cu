// Robust level and noise of 32x32 cells. Mirrors src/stages/common/mesh.rs.
#include "cell.cuh"
#include "median.cuh"

constexpr int SUMMARY_CELLS = 256;

struct Measurement {
    Mesh mesh;
    Subject subject;
};

// One warp per cell. Reads 1 byte per pixel.
KERNEL mesh_measure_sky(Frame frame, Mesh mesh) {
    u32 index = global_thread() / WARP;
    if (index >= mesh.across.cells * mesh.down.cells) return;
    int left = mesh.across.first_pixel(index % mesh.across.cells),
        top = mesh.down.first_pixel(index / mesh.across.cells);
    bool halted = frame.halted();
    Cell cell = measure_cell<SKY>(
        frame, [&](int i, int j) { return frame.plane(frame.image).at(left + i, top + j); });
    if (lane() == 0 && !halted) mesh.measured[index] = cell;
}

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

// One thread per cell. Every block works out the image's medians for itself, which saves a launch.
KERNEL mesh_finish(Frame frame, Measurement job) {
    const Mesh& mesh = job.mesh;
    int cells = mesh.across.cells * mesh.down.cells, count = min(cells, SUMMARY_CELLS), me = threadIdx.x;
    // This is me * cells / count, which might overflow.
    int run = cells / count, first = me * run + me * (cells % count) / count, index = global_thread();
    Cell sample = me < count ? mesh.measured[first + me * 7 % run] : Cell{blank(), blank()};
    Cell cell = mesh.measured[min(index, cells - 1)];
    if (frame.halted()) return;
    float medians[] = {sample.level, sample.noise};
    block_medians(medians);
    Cell typical =
        isnan(medians[0]) ? Cell{0, least_noise(frame, job.subject)} : Cell{medians[0], medians[1]};

    if (index >= cells) return;
    if (job.subject == SKY || isnan(cell.level)) {
        cell.level = median_level_around(mesh, index % mesh.across.cells, index / mesh.across.cells);
    }
    mesh.cells[index] = {isnan(cell.level) ? typical.level : cell.level,
                         isnan(cell.noise) ? typical.noise : cell.noise};
    if (index == 0) {
        *mesh.typical = typical;
        if (job.subject == SKY) frame.state->sky = typical.level;
        if (job.subject != SCORE) frame.state->noise = typical.noise;
    }
}
