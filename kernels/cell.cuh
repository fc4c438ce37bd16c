#include "mesh.cuh"
