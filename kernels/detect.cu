// Detection. Each header does what the Rust file of the same name in src/stages/search/detect does, if there
// is one.
#include "detect/extended.cuh"
#include "detect/peaks.cuh"
#include "detect/score.cuh"
