// The level and the noise of one cell of a mesh. Mirrors src/stages/common/cell.rs.
#pragma once
#include "median.cuh"
#include "pane.cuh"

constexpr int LEAST_SAMPLES = 6;
constexpr float CLIP = 3.0f;
constexpr float CLIPPED_SIGMA = 0.985f;
constexpr float RESOLUTION = 1e-6f;
constexpr float LEAST_SCORE_NOISE = 0.7f;

enum Subject : int { SKY, RESIDUAL, SCORE };

DEVICE float least_noise(const Frame& frame, Subject subject) {
    return subject == SCORE ? LEAST_SCORE_NOISE : frame.state->params.noise_floor;
}

// For a warp, whose lanes each take a column. `read(i, j)` gives a pixel of the cell.
template <Subject SUBJECT, class Read>
DEVICE Cell measure_cell(const Frame& frame, Read read) {
    // Every fourth row is plenty for a rough sky, and for significances, which are smooth.
    constexpr int STEP = SUBJECT == RESIDUAL ? 1 : 4;
    u32 column = lane(), row = lane() * 13 % CELL;
    if (min(frame.width, frame.height) < CELL) column %= frame.width, row %= frame.height;
    float sample = read(column, row / STEP * STEP), pixels[CELL / STEP];
    int rows = lane() < frame.width ? frame.height : 0;
    for (int n = 0; n < CELL / STEP; n++) pixels[n] = n * STEP < rows ? read(lane(), n * STEP) : blank();
    float least = least_noise(frame, SUBJECT);

    int known = __popc(__ballot_sync(ALL_LANES, !isnan(sample)));
    float level = warp_ranked(sample, known / 2), floor = fmaxf(least, RESOLUTION * fabsf(level));
    float noise = fmaxf(warp_ranked(fabsf(sample - level), known * 2 / 3), 2 * floor);
#pragma unroll 1
    for (int round = 0; round < 2; round++) {
        float count = 0, sum = 0, squares = 0, per_sigma = reciprocal(noise);
#pragma unroll
        for (float pixel : pixels) {
            float deviation = (pixel - level) * per_sigma;
            if (fabsf(deviation) <= CLIP) count += 1, sum += deviation, squares += deviation * deviation;
        }
        float share = reciprocal(fmaxf(warp_sum(count), 1)), mean = warp_sum(sum) * share;
        level += mean * noise;
        noise = fmaxf(noise * sqrtf(warp_sum(squares) * share - mean * mean) * (1 / CLIPPED_SIGMA), floor);
    }
    return known < LEAST_SAMPLES ? Cell{blank(), blank()} : Cell{level, noise};
}

constexpr int PANE_CELLS = PANE_WIDTH / CELL;
static_assert(PANE_HEIGHT == CELL);

// A pane that holds whole cells, so that the kernel that makes an image can measure it too. Like the
// cells, such panes overlap a little.
DEVICE Pane pane_on_cells(const Frame& frame, int index, u32 thread = threadIdx.x) {
    Pane pane(frame.width, frame.height, index, thread);
    auto start = [](Axis axis, int cell, int end) {
        return cell < axis.cells ? axis.first_pixel(cell) : end;
    };
    auto [across, down] = pane.place;
    pane.cover(frame.sky.across.first_pixel(PANE_CELLS * across), frame.sky.down.first_pixel(down),
               start(frame.sky.across, PANE_CELLS * (across + 1), frame.width),
               start(frame.sky.down, down + 1, frame.height));
    return pane;
}

// Such a pane's pixels, in shared memory. The odd stride spreads a column over the banks.
using PanePixels = float[PANE_HEIGHT][PANE_WIDTH + 1];

template <Subject SUBJECT>
DEVICE void measure_pane(const Frame& frame, const Mesh& mesh, const Pane& pane, const PanePixels& pixels) {
    int column = PANE_CELLS * pane.place.x + warp();
    if (warp() >= PANE_CELLS || column >= mesh.across.cells) return;
    int left = mesh.across.first_pixel(column) - pane.left;
    Cell cell = measure_cell<SUBJECT>(frame, [&](int i, int j) { return pixels[j][left + i]; });
    if (lane() == 0) mesh.measured[pane.place.y * mesh.across.cells + column] = cell;
}
