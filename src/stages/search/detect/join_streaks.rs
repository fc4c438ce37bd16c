//! Makes one detection of each streak. It runs on the host, after either back end.
//!
//! Every peak along a streak reports it, or a piece of it, and some report only themselves.

use super::streaks::MAX_HALF_LENGTH;
use crate::core::frame::Detection;

/// Only this many pieces, the most significant, are joined, which bounds the time for a flooded frame.
const MAX_PIECES: usize = 1024;
/// What lies within this many PSF sigmas of a streak, plus a pixel, is part of it.
const STREAK_WIDTH: f32 = 2.0;
/// The error in a piece's direction is about this many pixels over its length.
const DIRECTION_ERROR: f32 = 2.0;
/// A piece must stick out this many PSF sigmas to lengthen a streak. Less is the scatter of its ends.
const MIN_GROWTH: f32 = 5.0;

/// Joins the pieces of each streak and drops the points on it. The rest keep their order.
pub fn join_streaks(detections: &mut Vec<Detection>, star_sigma: f32) {
    let mut streaks: Vec<(usize, Detection)> =
        detections.iter().copied().enumerate().filter(|(_, detection)| is_piece(detection)).collect();
    if streaks.is_empty() {
        return;
    }
    streaks.sort_by(|a, b| b.1.snr.total_cmp(&a.1.snr));
    streaks.truncate(MAX_PIECES);
    let (width, mut next) = (STREAK_WIDTH * star_sigma + 1.0, 0);
    while next < streaks.len() {
        let (mut streak, mut rest) = (streaks[next].1, streaks.split_off(next + 1));
        // Each piece that is merged may bring another within reach.
        loop {
            let before = rest.len();
            rest.retain(|(_, piece)| {
                !(is_near(&streak, piece, width) && merge_piece(&mut streak, piece, star_sigma))
            });
            if rest.len() == before {
                break;
            }
        }
        streaks[next].1 = streak;
        streaks.append(&mut rest);
        next += 1;
    }

    let mut kept = free_points(detections, streaks.iter().map(|(_, streak)| streak), width);
    kept.extend(&streaks);
    kept.sort_by_key(|&(index, _)| index);
    *detections = kept.into_iter().map(|(_, detection)| detection).collect();
}

/// Whether it is a streak as narrow as a star. A wider one has been fitted whole.
fn is_piece(detection: &Detection) -> bool {
    detection.length() > 0.0 && detection.size == 0.0
}

/// The points that are further than `width` from every streak, each with its index in the list.
fn free_points<'a>(
    detections: &[Detection],
    streaks: impl Iterator<Item = &'a Detection>,
    width: f32,
) -> Vec<(usize, Detection)> {
    let mut points: Vec<_> = detections.iter().copied().enumerate().collect();
    points.sort_by(|a, b| a.1.y.total_cmp(&b.1.y));
    let mut is_free: Vec<bool> = points.iter().map(|(_, point)| !is_piece(point)).collect();
    for streak in streaks {
        let reach = streak.reach[1].abs() + width;
        let first = points.partition_point(|(_, point)| point.y < streak.y - reach);
        let in_rows = points[first..].iter().take_while(|(_, point)| point.y <= streak.y + reach);
        for ((_, point), is_free) in in_rows.zip(&mut is_free[first..]) {
            *is_free &= point.size > 0.0 || streak.distance_to([point.x, point.y]) > width;
        }
    }
    points.into_iter().zip(is_free).filter_map(|(point, is_free)| is_free.then_some(point)).collect()
}

/// False for most of the pieces that `merge_piece` would refuse, at a small part of its cost.
fn is_near(streak: &Detection, piece: &Detection, width: f32) -> bool {
    let [half, piece_half] = [streak, piece].map(|line| 0.5 * line.length());
    let distance = (piece.x - streak.x).abs().max((piece.y - streak.y).abs());
    (distance - 1.5 * half - piece_half - width - DIRECTION_ERROR) * half <= DIRECTION_ERROR * piece_half
}

/// Returns whether `piece` belongs to `streak`, and lengthens the streak by it if it can.
fn merge_piece(streak: &mut Detection, piece: &Detection, star_sigma: f32) -> bool {
    let (Some(mut ends), Some(piece_ends)) = (streak.ends(), piece.ends()) else { return false };
    let (half, width) = (0.5 * streak.length(), STREAK_WIDTH * star_sigma + 1.0);
    // The piece's ends relative to the streak's middle, along it and across it.
    let [cos, sin] = streak.reach.map(|part| part / half);
    let offsets = piece_ends.map(|[x, y]| [x - streak.x, y - streak.y]);
    let positions = offsets.map(|[dx, dy]| [dx * cos + dy * sin, dy * cos - dx * sin]);
    let in_line = positions.iter().all(|[along, across]| {
        across.abs() <= width + DIRECTION_ERROR * (along.abs() - half).max(0.0) / half
    });
    let [first, last] = if positions[0][0] < positions[1][0] { [0, 1] } else { [1, 0] };
    let gap = (positions[first][0] - half).max(-half - positions[last][0]);
    if !in_line || gap > (0.5 * half.min(piece.length())).min(MAX_HALF_LENGTH) {
        return streak.distance_to([piece.x, piece.y]) <= width && piece.length() <= streak.length();
    }

    // A piece of the greatest length was cut short, so its ends are not the streak's.
    let min_growth = if half > MAX_HALF_LENGTH - 2.0 { 0.0 } else { MIN_GROWTH * star_sigma };
    let mut grown = 0.0;
    for (end, piece_end, growth) in
        [(0, first, -half - positions[first][0]), (1, last, positions[last][0] - half)]
    {
        if growth > min_growth {
            ends[end] = piece_ends[piece_end];
            grown += growth;
        }
    }
    if grown > 0.0 {
        let (new_share, [[x0, y0], [x1, y1]]) = ((grown / piece.length()).min(1.0), ends);
        *streak = Detection {
            x: 0.5 * (x0 + x1),
            y: 0.5 * (y0 + y1),
            flux: streak.flux + new_share * piece.flux,
            snr: streak.snr.hypot(new_share.sqrt() * piece.snr),
            reach: [0.5 * (x1 - x0), 0.5 * (y1 - y0)],
            ..*streak
        };
    }
    true
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_pcg::Pcg64Mcg;

    use super::*;

    fn piece(x: f32, y: f32, reach: f32, snr: f32) -> Detection {
        Detection { x, y, flux: 100.0, snr, reach: [reach, 0.0], size: 0.0 }
    }

    #[test]
    fn pieces_become_one_streak_and_its_points_are_dropped() {
        let (beside, parallel) = (piece(150.0, 70.0, 0.0, 5.0), piece(150.0, 90.0, 10.0, 9.0));
        let pieces = [(100.0, 30.0), (300.0, 29.0), (200.0, 28.0)].map(|(x, snr)| piece(x, 50.0, 64.0, snr));
        let mut detections = [&pieces[..], &[piece(222.0, 51.0, 0.0, 4.0), beside, parallel]].concat();
        join_streaks(&mut detections, 1.3);
        assert_eq!(detections[0].ends(), Some([[36.0, 50.0], [364.0, 50.0]]));
        assert_eq!(detections[1..], [beside, parallel]);
    }

    #[test]
    fn the_quick_rejections_miss_nothing() {
        let mut random = Pcg64Mcg::seed_from_u64(1);
        let mut anywhere = |longest: f32| {
            let [x, y] = [(); 2].map(|()| random.random_range(0.0..200.0));
            let size = longest * random.random::<f32>().powi(3);
            Detection {
                reach: [(); 2].map(|()| size * random.random_range(-1.0..1.0)),
                ..piece(x, y, 0.0, 9.0)
            }
        };
        let streaks: Vec<_> = (0..500).map(|_| anywhere(MAX_HALF_LENGTH)).collect();
        let points: Vec<_> = (0..500).map(|_| anywhere(0.0)).collect();
        let width = STREAK_WIDTH * 1.3 + 1.0;
        for (streak, piece) in
            streaks.iter().flat_map(|streak| streaks.iter().map(move |piece| (streak, piece)))
        {
            assert!(
                is_near(streak, piece, width) || !merge_piece(&mut { *streak }, piece, 1.3),
                "{streak:?} {piece:?}"
            );
        }
        let is_free = |point: &&Detection| {
            streaks[..50].iter().all(|streak| streak.distance_to([point.x, point.y]) > width)
        };
        let expected = points.iter().filter(is_free).count();
        assert!(expected < 450, "{expected}");
        assert_eq!(free_points(&points, streaks[..50].iter(), width).len(), expected);
    }

    #[test]
    fn of_several_views_of_a_short_streak_the_best_is_kept() {
        let best = piece(40.0, 20.0, 8.0, 11.0);
        let mut detections = vec![piece(42.0, 20.5, 9.0, 10.0), best];
        join_streaks(&mut detections, 1.3);
        assert_eq!(detections, [best]);
    }
}
