// The frame plus a multiple of another image. See src/stages/ops/add.
#include "elementwise.cuh"
#include "generated/add.cuh"

// One thread per four pixels. Reads 8 bytes and writes 4 per pixel.
KERNEL add(CudaFrame frame, AddKernelArgs stage) {
    wait_for_previous_kernel();
    add_to_four(frame, [&](int group) -> float4 {
        float4 other = load_read_only(stage.with + group);
        auto scaled = [&](float value) { return __fmul_rn(stage.scale, value); };
        return {scaled(other.x), scaled(other.y), scaled(other.z), scaled(other.w)};
    });
}
