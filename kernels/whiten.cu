// Prediction from the history, and its subtraction. Each part mirrors the file of the same name in
// src/stages/whiten.
#include "whiten/recipe.cuh"
#include "whiten/ring.cuh"
#include "whiten/combine.cuh"
#include "whiten/fit.cuh"
#include "whiten/subtract.cuh"
#include "whiten/variance.cuh"
#include "whiten/absorb.cuh"
#include "whiten/amend.cuh"
