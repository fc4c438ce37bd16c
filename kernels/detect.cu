// The matched filter, its peaks and the streaks through them. Each part mirrors the file of the
// same name in src/stages/detect.
#include "detect/filter.cuh"
#include "detect/peaks.cuh"
