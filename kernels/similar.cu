// Mirrors src/stages/similar.
#include "similar/rows.cuh"
#include "similar/thumbnail.cuh"
