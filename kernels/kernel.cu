// The copies around a user's own function. See src/stages/ops/kernel.
#include "common.cuh"
#include "generated/kernel.cuh"

// One thread per four pixels. Reads 4 bytes and writes 4 per pixel.
KERNEL kernel_fill_result(CudaFrame frame, KernelResult result) {
    wait_for_previous_kernel();
    int group = global_thread();
    if (4 * group >= frame.width * frame.height) return;
    result.pixels[group] = reinterpret_cast<const float4*>(frame.image)[group];
}

// The same, the other way.
KERNEL kernel_take_result(CudaFrame frame, KernelResult result) {
    wait_for_previous_kernel();
    int group = global_thread();
    if (4 * group >= frame.width * frame.height) return;
    float4 taken = result.pixels[group];
    if (is_halted(frame)) return;
    reinterpret_cast<float4*>(frame.image)[group] = {finite_or_blank(taken.x), finite_or_blank(taken.y),
                                                     finite_or_blank(taken.z), finite_or_blank(taken.w)};
}
