// The arguments of every kernel of `shift`.
#pragma once
#include "common.cuh"

struct Shift {
    u8* evidence;
    float* masked;
    u32 anchors, mask_hot_pixels;
};
