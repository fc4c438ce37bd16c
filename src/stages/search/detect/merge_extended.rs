//! Makes one detection of each extended object. It runs on the host, after either back end.
//!
//! The object may have been fitted from several starts, and the PSF's filter has peaks all over it.

use super::extended::EXTENDED_RADIUS;
use crate::core::frame::Detection;

/// Only this many objects, the most significant, take in others, which bounds the time for a flooded frame.
const MAX_EXTENDED_OBJECTS: usize = 256;

/// Drops whatever lies within an extended object. The rest keep their order.
pub fn merge_extended(detections: &mut Vec<Detection>) {
    let mut objects: Vec<usize> =
        (0..detections.len()).filter(|&index| detections[index].size > 0.0).collect();
    if objects.is_empty() {
        return;
    }
    objects.sort_by(|&a, &b| detections[b].snr.total_cmp(&detections[a].snr));
    let mut is_kept = vec![true; detections.len()];
    for index in objects.into_iter().take(MAX_EXTENDED_OBJECTS) {
        if !is_kept[index] {
            continue;
        }
        let (object, radius) = (detections[index], EXTENDED_RADIUS * detections[index].size);
        for (other, is_kept) in detections.iter().zip(&mut is_kept) {
            *is_kept &= object.distance_to([other.x, other.y]) > radius;
        }
        is_kept[index] = true;
    }
    let mut is_kept = is_kept.into_iter();
    detections.retain(|_| is_kept.next() == Some(true));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_takes_in_its_other_fits_and_its_peaks_but_not_a_neighbour() {
        let at = |x, snr, size| Detection { x, y: 50.0, flux: 1.0, snr, reach: [0.0; 2], size };
        let (object, neighbour, comet) = (at(50.0, 90.0, 6.0), at(70.0, 5.0, 0.0), at(120.0, 9.0, 4.0));
        let mut detections = vec![at(40.0, 95.0, 0.0), at(50.2, 89.0, 6.1), object, neighbour, comet];
        merge_extended(&mut detections);
        assert_eq!(detections, [object, neighbour, comet]);
    }
}
