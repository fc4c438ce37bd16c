// Subtracts the dark, divides by the flat, masks, crops and bins.
#include "common.cuh"
#include "generated/calibrate.cuh"

// One thread per pixel of the result. Reads 4 or 12 bytes per input pixel.
KERNEL calibrate(CudaFrame frame, CalibrateKernelArgs stage) {
    wait_for_previous_kernel();
    int pixel = global_thread();
    if (is_halted(frame) || pixel >= frame.width * frame.height) return;
    int left = stage.corner[0] + pixel % frame.width * stage.bin,
        top = stage.corner[1] + pixel / frame.width * stage.bin;
    float sum = 0, known = 0;
    for (int y = top; y < top + stage.bin; y++) {
        for (int x = left; x < left + stage.bin; x++) {
            int source = y * stage.input_width + x;
            float value = frame.source_image[source];
            if (stage.has_masters) value = (value - stage.dark[source]) / stage.response[source];
            if (isfinite(value)) sum += value, known += 1;
        }
    }
    frame.image[pixel] = sum / known;
}
