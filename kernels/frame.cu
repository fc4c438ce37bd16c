// The executor's kernels: they take in a frame's raw samples, and copy its results out.
#include "generated/executor.cuh"
#include "samples.cuh"

// One thread. It runs outside the graph, since its arguments change with every frame.
KERNEL frame_arrive(CudaFrame frame, FrameUpload upload) {
    wait_for_previous_kernel();
    *frame.raw_samples = upload.samples;
    // A halted executor keeps its frame and that frame's parameters, for the host to examine.
    if (!upload.params.resume && is_halted(frame)) return;
    frame.state->params = upload.params;
    frame.state->peaks = 0;
    frame.state->registration = RegistrationStatus::REGISTERED;
}

// One block per region. Reads 1 to 4 bytes per pixel and writes 4.
KERNEL frame_decode(CudaFrame frame, RawSamples* stored) {
    wait_for_previous_kernel();
    BlockRegion region(frame, downward());
    float values[OWN_ROWS];
    RawSamples samples = *stored;
    with_plane(samples, [&](auto plane) {
        region.reading(0, [&](auto reader) {
            for (int j = 0; j < OWN_ROWS; j++) values[j] = sample_at(samples, reader, plane, 0, j);
        });
    });
    if (is_halted(frame)) return;
    for (int j = 0; j < OWN_ROWS; j++) region.write(frame.image, j, values[j]);
}

// One thread per four words. Reads and writes each once.
KERNEL frame_copy(CudaFrame frame, DeviceCopy copy) {
    wait_for_previous_kernel();
    usize group = global_thread();
    if (4 * group < copy.words) copy.into[group] = copy.from[group];
}
