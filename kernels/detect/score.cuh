// Makes the significance image, with the filter that the frame's PSF asks for.
#pragma once
#include "detect/gaussian_filter.cuh"
#include "detect/measured_filter.cuh"
#include "detect/peak_list.cuh"

// One block per region. Reads 8 bytes per pixel and writes 4, and measures the mesh cells. It also clears the
// last frame's peaks.
KERNEL __launch_bounds__(THREADS, 4) detect_score(CudaFrame frame, DetectKernelArgs stage) {
    wait_for_previous_kernel();
    __shared__ union {
        GaussianFilterMemory gaussian;
        MeasuredFilterMemory measured;
    } shared;
    __shared__ RegionPixels scores;
    BlockRegion region = region_on_cells(frame, downward());
    PsfProfile psf(*frame.state);
    if (is_halted(frame)) return;
    if (psf.terms > 0) {
        score_measured(frame, region, psf, shared.measured, scores);
    } else if (psf.radius == NARROW_RADIUS) {
        score_gaussian<NARROW_RADIUS>(frame, region, psf, shared.gaussian, scores);
    } else {
        score_gaussian<WIDE_RADIUS>(frame, region, psf, shared.gaussian, scores);
    }
    float highest = blank();
    for (int j = 0; j < OWN_ROWS; j++) {
        float score = scores[region.row + j][region.column];
        region.write(frame.score, j, score), highest = fmaxf(highest, score);
    }
    highest = warp_max(highest);
    if (lane() == 0) stage.warp_maxima[region.index * WARPS + warp()] = highest;
    if (global_thread() == 0) *stage.spread_scores = {};
    if (global_thread() < frame.height) stage.row_peaks[global_thread()] = 0;
    if (global_thread() < frame.height * words_per_row(frame)) stage.peak_bits[global_thread()] = 0;
    measure_region<MeshKind::Score>(frame, frame.score_noise, region, scores);
}
