// Hot pixels, anchors and their consensus. Each part mirrors the file of the same name in
// src/stages/shift.
#include "shift/hot_pixels.cuh"
#include "shift/follow.cuh"
#include "shift/locate.cuh"
