// Detection. Each header does what the Rust file of the same name in src/stages/search/detect does.
#include "detect/matched_filter.cuh"
#include "detect/peaks.cuh"
