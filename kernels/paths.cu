// Mirrors src/graph and src/stages/paths.
#include "paths/graph.cuh"
#include "paths/stage.cuh"
