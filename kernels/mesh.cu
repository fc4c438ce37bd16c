// The sky's level and noise, in 32x32 cells.
#include "mesh.cuh"
#include "samples.cuh"

// One warp per cell. Reads every fourth row.
KERNEL mesh_measure_sky(CudaFrame frame, CudaMesh mesh) {
    wait_for_previous_kernel();
    u32 index = global_thread() / WARP;
    if (index >= cell_count(mesh)) return;
    int left = first_pixel(mesh.across, index % mesh.across.cells),
        top = first_pixel(mesh.down, index / mesh.across.cells);
    bool halted = is_halted(frame);
    RawSamples samples = samples_of(frame);
    PixelReader<false> reader = {frame.width, frame.height, left, top};
    MeshCell cell = with_plane(samples, [&](auto plane) {
        return measure_cell<MeshKind::Sky>(
            frame, [&](int i, int j) { return sample_at(samples, reader, plane, i, j); });
    });
    if (lane() == 0 && !halted) mesh.measured[index] = cell;
}

// One thread per cell.
KERNEL mesh_finish_sky(CudaFrame frame, CudaMesh mesh) {
    wait_for_previous_kernel();
    bool halted = is_halted(frame);
    MeshFinisher finisher(frame, mesh, MeshKind::Sky);
    if (!halted) finisher.write(*frame.state);
}
