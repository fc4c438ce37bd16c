// Adding to every pixel of the frame, at the speed of memory.
#pragma once
#include "common.cuh"

// One thread per group of four pixels, to which it adds `terms(group)`. The last group may be short;
// the arena pads every image, so that it can be read and written whole.
template <class Terms>
DEVICE void add_to_four(const CudaFrame& frame, Terms terms) {
    int group = global_thread();
    if (4 * group >= frame.width * frame.height) return;
    float4* pixels = reinterpret_cast<float4*>(frame.image) + group;
    // The loads are issued before the wait for the registration status.
    float4 old = *pixels, added = terms(group);
    if (is_halted(frame)) return;
    *pixels = {finite_or_blank(old.x + added.x), finite_or_blank(old.y + added.y),
               finite_or_blank(old.z + added.z), finite_or_blank(old.w + added.w)};
}
