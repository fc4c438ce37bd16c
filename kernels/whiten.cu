// Difference imaging. Each header does what the Rust file of the same name in src/stages/search/whiten does;
// history_update.cuh is the part of history.rs that stores frames.
#include "whiten/background.cuh"
#include "whiten/history.cuh"
#include "whiten/history_update.cuh"
#include "whiten/model.cuh"
#include "whiten/psf_matching.cuh"
#include "whiten/template.cuh"
#include "whiten/variance.cuh"
