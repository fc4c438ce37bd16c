// Registration. Each header does what the Rust file of the same name in src/stages/search/shift does.
#include "shift/hot_pixels.cuh"
#include "shift/registration.cuh"
#include "shift/star_matching.cuh"
