// Shortest paths in a graph of compressed rows. Mirrors src/graph/cuda.rs.
#pragma once

#include "paths/search.cuh"

struct Graph {
    const u32 *first_arcs, *heads;
    const double* weights;

    DEVICE u32 first_arc(u32 vertex) const { return load_read_only(first_arcs + vertex); }

    // Arcs are read about once, and should not push the distances out of the cache.
    DEVICE Reached follow(u32 arc, double distance) const {
        return {__ldcs(heads + arc), distance + __ldcs(weights + arc)};
    }
};

// A resident launch of SEARCH_THREADS per block.
KERNEL __launch_bounds__(SEARCH_THREADS) paths_in_graph(Graph graph, Search search) {
    wait_for_previous_kernel();
    find_distances(graph, search);
}
