// The two ends of a frame's passage: from a slot's raw samples, and back to its results.
#include "samples.cuh"

struct Arrival {
    FrameParams params;
    RawSamples samples;
};

// One thread. It runs outside the graph, since its arguments change with every frame.
KERNEL frame_arrive(CudaFrame frame, Arrival arrival) {
    wait_for_previous_kernel();
    *frame.stored = arrival.samples;
    // A halted line keeps its frame and its cue, for the host to look at.
    if (!arrival.params.resume && is_halted(frame)) return;
    frame.state->params = arrival.params;
    frame.state->peaks = 0;
    frame.state->registration = RegistrationStatus::REGISTERED;
}

// In panes. Reads 1 to 4 bytes per pixel and writes 4.
KERNEL frame_decode(CudaFrame frame, RawSamples* stored) {
    wait_for_previous_kernel();
    Pane pane(frame, downward());
    float values[OWN_ROWS];
    RawSamples samples = *stored;
    with_plane(samples, [&](auto plane) {
        pane.reading(0, [&](auto reader) {
            for (int j = 0; j < OWN_ROWS; j++) values[j] = sample_at(samples, reader, plane, 0, j);
        });
    });
    if (is_halted(frame)) return;
    for (int j = 0; j < OWN_ROWS; j++) pane.write(frame.image, j, values[j]);
}

struct Copy {
    const uint4* from;
    uint4* into;
    usize words;
};

// One thread per four words. Reads and writes each once.
KERNEL frame_copy(CudaFrame frame, Copy copy) {
    wait_for_previous_kernel();
    usize group = global_thread();
    if (4 * group < copy.words) copy.into[group] = copy.from[group];
}
