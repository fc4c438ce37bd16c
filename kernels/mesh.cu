// The sky's level and noise, in 32x32 cells. Mirrors src/stages/common/mesh.rs.
#include "mesh.cuh"
#include "samples.cuh"

// One warp per cell. Reads every fourth row.
KERNEL mesh_measure_sky(Frame frame, Mesh mesh) {
    u32 index = global_thread() / WARP;
    if (index >= mesh.count()) return;
    int left = mesh.across.first_pixel(index % mesh.across.cells),
        top = mesh.down.first_pixel(index / mesh.across.cells);
    bool halted = frame.halted();
    Samples samples = Samples::of(frame);
    Reader<false> reader = {frame.width, frame.height, left, top};
    Cell cell = samples.reading([&](auto plane) {
        return measure_cell<SKY>(frame, [&](int i, int j) { return samples.at(reader, plane, i, j); });
    });
    if (lane() == 0 && !halted) mesh.measured[index] = cell;
}

// One thread per cell.
KERNEL mesh_finish_sky(Frame frame, Mesh mesh) {
    bool halted = frame.halted();
    MeshFinisher finisher(frame, mesh, SKY);
    if (!halted) finisher.write(*frame.state);
}
