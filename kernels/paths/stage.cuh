// The stage. Mirrors src/stages/paths/{mod,scribe}.rs.
#pragma once

#include "paths/costs.cuh"
#include "paths/terrain.cuh"

static_assert(LATTICE * LATTICE == SEARCH_THREADS);

constexpr u32 NO_PIXEL = ~0u;

enum Cost : u32 { VALUE, DARKNESS };

struct Step {
    u32 pixel;
    float distance;
};

struct Findings {
    u32 negative, count;

    DEVICE Step* steps() { return reinterpret_cast<Step*>(this + 1); }
};

struct Paths {
    u32 from, to;
    Cost cost;
    u32 room;
    Search search;
    Findings* stage_output;
};

// One warp walks back from `to`, and its lanes try a way each.
DEVICE void trace_back(const Terrain& terrain, const Paths& stage) {
    const double* distances = stage.search.distances;
    u32 pixel = stage.to, count = 0, way = lane() % WAYS;
    bool goes_on = pixel != NO_PIXEL && !isnan(terrain.costs[pixel]) && distances[pixel] < unreached();
    for (; goes_on; count++) {
        if (lane() == 0 && count < stage.room)
            stage.stage_output->steps()[count] = {pixel, float(distances[pixel])};
        u32 neighbour = terrain.neighbour(pixel, way);
        u32 ways = __ballot_sync(
            ALL_LANES, terrain.after_step(distances[neighbour], neighbour, pixel, way) == distances[pixel]);
        pixel = __shfl_sync(ALL_LANES, neighbour, lowest_bit(ways));
        goes_on = ways;
    }
    if (lane() == 0) stage.stage_output->count = count;
}

// A resident launch of SEARCH_THREADS per block. The image holds the costs while the search runs. A
// path of n pixels takes about n rounds, so their barriers are the limit, and not memory.
KERNEL __launch_bounds__(SEARCH_THREADS) paths_in_frame(CudaFrame frame, Paths stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    const Search& search = stage.search;
    Sky sky(frame);
    if (global_thread() == 0) stage.stage_output->negative = NO_PIXEL;
    grid_barrier(search.arrivals);

    for_each_vertex(search, [&](u32 pixel) {
        float cost = stage.cost == DARKNESS ? sky.darkness(frame.image[pixel]) : frame.image[pixel];
        if (cost < 0) atomicMin(&stage.stage_output->negative, pixel);
        frame.image[pixel] = cost >= 0 && isfinite(cost) ? cost : blank();
    });
    Terrain terrain = {frame.image, frame.width, frame.height};
    find_distances(terrain, search);
    if (global_thread() < WARP) trace_back(terrain, stage);
    grid_barrier(search.arrivals);

    for_each_vertex(search, [&](u32 pixel) {
        float distance = search.distances[pixel];
        frame.image[pixel] = isfinite(distance) && !isnan(frame.image[pixel]) ? distance : blank();
    });
}
