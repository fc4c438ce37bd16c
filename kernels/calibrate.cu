// Dark, flat, mask, crop and bin. Mirrors src/stages/calibrate.
#include "common.cuh"

struct Calibrate {
    const float *dark, *response;  // of the arrived frame's shape, if `corrects`
    int corrects, input_width, left, top, bin;
};

// One thread per pixel of the result. Reads 4 or 12 bytes per arrived pixel.
KERNEL calibrate(CudaFrame frame, Calibrate stage) {
    wait_for_previous_kernel();
    int pixel = global_thread();
    if (is_halted(frame) || pixel >= frame.width * frame.height) return;
    int left = stage.left + pixel % frame.width * stage.bin,
        top = stage.top + pixel / frame.width * stage.bin;
    float sum = 0, known = 0;
    for (int y = top; y < top + stage.bin; y++) {
        for (int x = left; x < left + stage.bin; x++) {
            int source = y * stage.input_width + x;
            float value = frame.source_image[source];
            if (stage.corrects) value = (value - stage.dark[source]) / stage.response[source];
            if (isfinite(value)) sum += value, known += 1;
        }
    }
    frame.image[pixel] = sum / known;
}
