// Robust level and noise of 32x32 cells. Mirrors mesh.rs and cell.rs in src/stages/common.
#include "median.cuh"

constexpr int LEAST_SAMPLES = 6;
constexpr float CLIP = 3.0f;
constexpr float CLIPPED_SIGMA = 0.985f;
constexpr int SUMMARY_CELLS = 256;
constexpr float RESOLUTION = 1e-6f;
constexpr float LEAST_SCORE_NOISE = 0.7f;

enum Subject : int { SKY, RESIDUAL, SCORE };

struct Measurement {
    Mesh mesh;
    const float* image;
    Subject subject;

    DEVICE float floor(const Frame& frame) const {
        return subject == SCORE ? LEAST_SCORE_NOISE : frame.state->cue.noise_floor;
    }
};

// Of the warp's values, the one that has `rank` others below it. Blanks rank nowhere.
DEVICE float warp_ranked(float value, int rank) {
    int below = 0;
    for (int other = 0; other < WARP; other++) below += __shfl_sync(ALL_LANES, value, other) < value;
    return warp_max(below <= rank ? value : blank());
}

// Looks at every STEP-th row of a cell. Each lane has one column in registers.
template <int STEP>
DEVICE void measure_cell(const Frame& frame, const Measurement& job, int cell) {
    const Mesh& mesh = job.mesh;
    int left = mesh.across.first_pixel(cell % mesh.across.cells),
        top = mesh.down.first_pixel(cell / mesh.across.cells);
    Plane image = frame.plane(job.image);
    float sample = image.at(left + lane() % min(frame.width, CELL),
                            top + lane() * 13 % CELL % min(frame.height, CELL) / STEP * STEP);
    float pixels[CELL / STEP];
    for (int n = 0; n < CELL / STEP; n++) pixels[n] = image.at_or_blank(left + lane(), top + n * STEP);
    if (frame.halted()) return;

    int known = __popc(__ballot_sync(ALL_LANES, !isnan(sample)));
    float level = warp_ranked(sample, known / 2);
    float floor = fmaxf(job.floor(frame), RESOLUTION * fabsf(level));
    float noise = fmaxf(warp_ranked(fabsf(sample - level), known * 2 / 3), 2 * floor);
#pragma unroll 1
    for (int round = 0; round < 2; round++) {
        float count = 0, sum = 0, squares = 0, per_sigma = 1 / noise;
#pragma unroll
        for (float pixel : pixels) {
            float deviation = (pixel - level) * per_sigma;
            if (fabsf(deviation) <= CLIP) count += 1, sum += deviation, squares += deviation * deviation;
        }
        count = fmaxf(warp_sum(count), 1);
        float mean = warp_sum(sum) / count;
        level += mean * noise;
        noise = fmaxf(noise * sqrtf(warp_sum(squares) / count - mean * mean) / CLIPPED_SIGMA, floor);
    }
    if (lane() == 0)
        mesh.measured[cell] = known < LEAST_SAMPLES ? Cell{blank(), blank()} : Cell{level, noise};
}

// One warp per cell. Reads each pixel at most once.
KERNEL mesh_measure(Frame frame, Measurement job) {
    int cell = global_thread() / WARP;
    if (cell >= job.mesh.across.cells * job.mesh.down.cells) return;
    // Every fourth row is plenty for a rough sky, and for significances, which are smooth.
    job.subject == RESIDUAL ? measure_cell<1>(frame, job, cell) : measure_cell<4>(frame, job, cell);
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
    Cell typical = isnan(medians[0]) ? Cell{0, job.floor(frame)} : Cell{medians[0], medians[1]};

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
