// Shortest paths in any graph, within one resident launch. src/graph/mod.rs explains the method.
//
// A round takes the nearest pending vertices, and then follows their arcs, shared evenly among the
// warps whatever the degrees. An arc costs its own bytes, streamed, and one scattered read of a
// distance, which the L2 cache serves. Taking reads one bit per vertex.
//
// A graph has `first_arc(vertex)`, up to one past the last vertex, and `follow(arc, distance)`.
#pragma once

#include "common.cuh"
#include "generated/graph.cuh"

constexpr int ARCS_AT_ONCE = 4;   // per thread
constexpr int WORDS_AT_ONCE = 8;  // of the pending bits, per warp
// A round of this many arcs takes little longer than its barriers.
constexpr double FREE_ARCS = 50000;
constexpr double GPU_ARCS_PER_PENDING = 4;

// Where an arc leads, and how far that is from the source by way of it.
struct ArcEnd {
    u32 vertex;
    double distance;
};

DEVICE double unreached() { return infinity(); }

// Distances are not negative, so their bits sort as they do.
DEVICE void atomic_lower(double* distance, double to) {
    atomicMin(reinterpret_cast<long long*>(distance), __double_as_longlong(to));
}

// Every thread must call it.
DEVICE void lower_by_block(double* distance, double to) {
    __shared__ double least[WARP];
    to = warp_min(to);
    if (lane() == 0) least[warp()] = to;
    __syncthreads();
    if (warp() > 0) return;
    to = warp_min(lane() < SEARCH_THREADS / WARP ? least[lane()] : unreached());
    if (lane() == 0 && to < unreached()) atomic_lower(distance, to);
}

// Neighbouring warps are in different blocks, which spreads a small round over the whole GPU.
DEVICE u32 spread_warp() { return warp() * gridDim.x + blockIdx.x; }
DEVICE u32 all_warps() { return SEARCH_THREADS / WARP * gridDim.x; }

// Shares the vertices among all threads.
template <class Visit>
DEVICE void for_each_vertex(const CudaPathSearch& search, Visit visit) {
    for (u32 vertex = global_thread(); vertex < search.vertices; vertex += all_warps() * WARP) visit(vertex);
}

// Lists the vertices `first + WARP * n` for each bit n of `chosen`. Every lane must call it.
template <class Graph>
DEVICE void list_taken(const Graph& graph, const CudaPathSearch& search, PathRoundTotals* tally, u32 first,
                       u32 chosen, u32 arcs) {
    usize mine = usize(__popc(chosen)) << 32 | arcs, through = warp_running_sum(mine), start = 0;
    if (lane() == WARP - 1 && through) start = atomicAdd(&tally->taken, through);
    start = __shfl_sync(ALL_LANES, start, WARP - 1) + through - mine;
    FrontierVertex* entry = search.taken + (start >> 32);
    for (u32 before = start; chosen; chosen &= chosen - 1) {
        u32 vertex = first + WARP * lowest_bit(chosen), first_arc = graph.first_arc(vertex);
        *entry++ = {search.distances[vertex], before, first_arc - before};
        before += graph.first_arc(vertex + 1) - first_arc;
    }
}

// Takes the pending vertices up to `bound`. A warp reads 32 words; lane n looks after bit n of each.
template <class Graph>
DEVICE void take_nearest(const Graph& graph, const CudaPathSearch& search, PathRoundTotals* tally,
                         double bound) {
    u32 words = (search.vertices + WARP - 1) / WARP, pending = 0;
    double nearest_left = unreached();
    for (u32 base = spread_warp() * WARP; base < words; base += all_warps() * WARP) {
        u32 word = base + lane() < words ? search.pending[base + lane()] : 0;
        u32 in_use = __ballot_sync(ALL_LANES, word), first = base * WARP + lane(), chosen = 0, arcs = 0;
        if (!in_use) continue;
        pending += __popc(word);
        for (int group = 0; group < WARP; group += WORDS_AT_ONCE) {
            if (!(in_use >> group & (1 << WORDS_AT_ONCE) - 1)) continue;
            double distances[WORDS_AT_ONCE];
            u32 degrees[WORDS_AT_ONCE];
            for (int n = 0; n < WORDS_AT_ONCE; n++) {
                u32 vertex = first + WARP * (group + n);
                bool is_pending = __shfl_sync(ALL_LANES, word, group + n) >> lane() & 1;
                distances[n] = is_pending ? search.distances[vertex] : unreached();
                degrees[n] = is_pending ? graph.first_arc(vertex + 1) - graph.first_arc(vertex) : 0;
            }
            for (int n = 0; n < WORDS_AT_ONCE; n++) {
                bool stays = degrees[n] > 0 && distances[n] > bound;
                u32 staying = __ballot_sync(ALL_LANES, stays);
                if (lane() == group + n) word = staying;
                if (stays) nearest_left = fmin(nearest_left, distances[n]);
                if (!stays && degrees[n] > 0) chosen |= 1 << (group + n), arcs += degrees[n];
            }
        }
        if (in_use >> lane() & 1) search.pending[base + lane()] = word;
        list_taken(graph, search, tally, first, chosen, arcs);
    }
    pending = warp_sum(pending);
    if (lane() == 0 && pending) atomicAdd(&tally->pending, usize(pending));
    lower_by_block(&tally->nearest_left, nearest_left);
}

// The last of `count` entries that starts at or before `arc`. The lanes probe 32 places at a time.
DEVICE u32 owner_of(u32 arc, const FrontierVertex* taken, u32 count) {
    u32 owner = 0;
    for (u32 span = count; span > 1;) {
        span = (span + WARP - 1) / WARP;
        u32 probe = owner + lane() * span;
        owner +=
            (__popc(__ballot_sync(ALL_LANES, probe < count && taken[probe].arcs_before <= arc)) - 1) * span;
    }
    return owner;
}

// Follows the round's arcs from `begin` to `end`, which belong to the entries that the lanes hold.
// Gives the least distance that it lowered.
template <class Graph>
DEVICE double follow_held(const Graph& graph, const CudaPathSearch& search, FrontierVertex held, u32 begin,
                          u32 end) {
    double nearest = unreached();
    for (; begin < end; begin += ARCS_AT_ONCE * WARP) {
        ArcEnd reached[ARCS_AT_ONCE];
        for (int n = 0; n < ARCS_AT_ONCE; n++) {
            // Lanes beyond the end repeat the last arc, which does no harm and saves a branch.
            u32 arc = min(begin + n * WARP + lane(), end - 1);
            int holder = 0;
            for (int step = WARP / 2; step > 0; step /= 2)
                if (__shfl_sync(ALL_LANES, held.arcs_before, holder + step) <= arc) holder += step;
            reached[n] = graph.follow(arc + __shfl_sync(ALL_LANES, held.to_graph, holder),
                                      __shfl_sync(ALL_LANES, held.distance, holder));
        }
        double known[ARCS_AT_ONCE];
        for (int n = 0; n < ARCS_AT_ONCE; n++) known[n] = search.distances[reached[n].vertex];
        for (int n = 0; n < ARCS_AT_ONCE; n++) {
            auto [vertex, distance] = reached[n];
            if (!(distance < known[n]) || begin + n * WARP + lane() >= end) continue;
            atomic_lower(search.distances + vertex, distance);
            atomicOr(search.pending + vertex / WARP, 1 << vertex % WARP);
            nearest = fmin(nearest, distance);
        }
    }
    return nearest;
}

template <class Graph>
DEVICE void follow_taken(const Graph& graph, const CudaPathSearch& search, PathRoundTotals* tally, u32 count,
                         u32 arcs) {
    u32 share = (arcs / (all_warps() * WARP) + 1) * WARP;
    u32 begin = min(spread_warp() * share, arcs), end = min(begin + share, arcs);
    double nearest = unreached();
    for (u32 owner = begin < end ? owner_of(begin, search.taken, count) : 0; begin < end; owner += WARP) {
        FrontierVertex held =
            owner + lane() < count ? search.taken[owner + lane()] : FrontierVertex{0, arcs, 0};
        u32 held_end = min(owner + WARP < count ? search.taken[owner + WARP].arcs_before : arcs, end);
        nearest = fmin(nearest, follow_held(graph, search, held, begin, held_end));
        begin = held_end;
    }
    lower_by_block(&tally->nearest_reached, nearest);
}

// As `next_width` in src/graph/cpu.rs.
DEVICE double next_width(double width, double wanted_over_done, double gap) {
    if (wanted_over_done < 1) return width * fmax(wanted_over_done, MIN_WIDTH_FACTOR);
    if (gap == unreached()) return width;
    return width > 0 ? width * fmin(wanted_over_done, MAX_WIDTH_FACTOR) : gap * FIRST_WIDTH;
}

// Every thread of a resident launch of SEARCH_THREADS per block must call it. Each round settles the
// nearest pending vertex for good, so it ends.
template <class Graph>
DEVICE void find_distances(const Graph& graph, const CudaPathSearch& search) {
    const PathRoundTotals fresh = {0, 0, unreached(), unreached()};
    for_each_vertex(search, [&](u32 vertex) {
        search.distances[vertex] = vertex == search.source ? 0 : unreached();
        u32 word = vertex / WARP;
        if (lane() == 0) search.pending[word] = word == search.source / WARP ? 1 << search.source % WARP : 0;
    });
    if (global_thread() == 0) search.tallies[0] = fresh;
    grid_barrier(search.arrivals);

    double nearest = 0, width = 0;
    for (int parity = 0; nearest < unreached(); parity ^= 1) {
        PathRoundTotals* tally = search.tallies + parity;
        take_nearest(graph, search, tally, nearest + width);
        grid_barrier(search.arrivals);

        u32 count = tally->taken >> 32, arcs = tally->taken;
        double wanted = FREE_ARCS + GPU_ARCS_PER_PENDING * tally->pending;
        width = next_width(width, wanted / arcs, tally->nearest_left - nearest);
        if (global_thread() == 0) search.tallies[parity ^ 1] = fresh;
        follow_taken(graph, search, tally, count, arcs);
        grid_barrier(search.arrivals);

        nearest = fmin(tally->nearest_left, tally->nearest_reached);
    }
}
