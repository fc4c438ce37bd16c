// The arguments of every kernel of `shift`.
#pragma once
#include "common.cuh"

struct Shift {
    u8* evidence;
    u32 reference_stars, mask_hot_pixels;
};
