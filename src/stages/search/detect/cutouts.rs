//! Takes the cutouts of a frame's detections.

use multiversion::multiversion;
use rayon::prelude::*;

use crate::core::cutout::CutoutPair;
use crate::core::frame::Detection;
use crate::stages::common::image_view::or_zero;
use crate::stages::common::workspace::CpuFrame;

/// Those of as many detections as there is `room` for, in the order of [`CutoutPair::slot`].
pub fn take_cutouts(frame: &CpuFrame, room: usize) -> Vec<CutoutPair> {
    let has_slot = |&(peak, _): &(usize, _)| CutoutPair::slot(peak, frame.detections.len(), room).is_some();
    let detections = frame.detections.par_iter().enumerate().with_min_len(4);
    detections
        .filter(has_slot)
        .map(|(_, found)| if found.snr > 0.0 { cut_out(frame, found) } else { CutoutPair::BLANK })
        .collect()
}

#[multiversion(targets("x86_64+avx2"))]
fn cut_out(frame: &CpuFrame, found: &Detection) -> CutoutPair {
    let (image, shape, inverse_noise) = (frame.plane(), frame.shape, 1.0 / frame.state.noise);
    let [column, row] =
        [(found.x, shape.width), (found.y, shape.height)].map(|(at, side)| (at as usize).min(side - 1));
    let sky = frame.sky.row(row).level(column);
    CutoutPair::around([found.x, found.y], found.size.max(frame.state.star_sigma), |x, y| {
        if !image.holds([x, y], 1) {
            return [f32::NAN; 2];
        }
        let pixel = y as usize * shape.width + x as usize;
        let difference = frame.image[pixel];
        [difference * inverse_noise, (frame.unsubtracted[pixel] - sky - or_zero(difference)) * inverse_noise]
    })
}
