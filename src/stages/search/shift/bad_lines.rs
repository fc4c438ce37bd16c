//! Bad columns and rows, whole or in part, and the dark or bright lines along a sensor's borders.
//!
//! Their error grows with the light on them, so they are blanked.

use std::collections::BTreeSet;
use std::ops::Range;

use rayon::prelude::*;

use super::banding::has_offsets;
use super::despike::middle;
use crate::stages::common::image_view::{ImageView, at_least};
use crate::stages::common::mesh::median_of;

/// A line is compared with the median of three lines this many pixels to either side, so that a bad neighbour does not
/// hide it.
const FLANK: i32 = 2;
/// Where the light goes on falling beyond those by more than this many sigma, it is a star or a gradient.
const SLOPE_SIGMAS: f32 = 2.0;
/// A line is looked at closely if so many samples in a row, so many pixels apart, differ by this many sigma.
const SAMPLES_IN_A_ROW: usize = 3;
const SAMPLE_STEP: usize = 16;
const SAMPLE_SIGMAS: f32 = 1.0;
/// Each pixel counts for or against a bad stretch by at most this many sigma, and together they reach this sum,
/// which a star is too short for.
const MAX_PIXEL_SIGMAS: f32 = 2.0;
const MIN_STRETCH_SIGMAS: f32 = 64.0;
/// A border has at most this many lines.
const MAX_BORDER: i32 = 16;
/// On a sensor with banding, lines differ by chance, so the noise is taken as this many times its own.
const BANDED_NOISE_FACTOR: f32 = 3.0;
/// If more than one line in so many is bad, that is banding, which `whiten` takes off.
const LINES_PER_BAD_ONE: usize = 16;

/// The pixels of the lines that are bad in both of two frames, each given with its noise.
pub fn bad_line_pixels(frames: [(ImageView, f32); 2]) -> BTreeSet<u32> {
    let shape = frames[0].0.shape;
    let (width, height) = (shape.width as i32, shape.height as i32);
    let [of_rows, of_columns] = has_offsets(frames[0].0).map(|is_banded| {
        frames.map(|(image, noise)| (image, if is_banded { BANDED_NOISE_FACTOR * noise } else { noise }))
    });
    let columns = SensorLines { frames: of_columns, are_columns: true, count: width, length: shape.height };
    let rows = SensorLines { frames: of_rows, are_columns: false, count: height, length: shape.width };
    let pixels = [columns, rows].into_iter().flat_map(|lines| {
        let stretches = lines.borders().into_iter().chain(lines.bad_stretches());
        stretches.flat_map(move |(line, places)| places.map(move |place| lines.pixel(line, place)))
    });
    pixels.map(|[x, y]| (y * width + x) as u32).collect()
}

/// The columns or the rows of two frames.
#[derive(Clone, Copy)]
struct SensorLines<'a> {
    frames: [(ImageView<'a>, f32); 2],
    are_columns: bool,
    count: i32,
    length: usize,
}

impl SensorLines<'_> {
    fn pixel(self, line: i32, place: usize) -> [i32; 2] {
        if self.are_columns { [line, place as i32] } else { [place as i32, line] }
    }

    /// Each line that is brighter or darker than those on both sides, with the stretch on which it is.
    fn bad_stretches(self) -> Vec<(i32, Range<usize>)> {
        let of_line = |line: i32| Some((line, self.worst_stretch(line, &[-1, 1])?));
        let bad: Vec<_> = self.suspects().into_par_iter().filter_map(of_line).collect();
        if bad.len() * LINES_PER_BAD_ONE > self.count as usize { Vec::new() } else { bad }
    }

    /// The lines whose samples stand out often enough in a row for a stretch. Testing all lines at once is far quicker
    /// than following each.
    fn suspects(self) -> Vec<i32> {
        let places = (0..self.length).into_par_iter().step_by(SAMPLE_STEP);
        let signs: Vec<Vec<i8>> = places.map(|place| self.signs_at(place)).collect();
        let stands_out = |line: usize, samples: &[Vec<i8>]| {
            samples.iter().map(|signs| signs[line]).sum::<i8>().unsigned_abs() == SAMPLES_IN_A_ROW as u8
        };
        let is_suspect =
            |&line: &i32| signs.windows(SAMPLES_IN_A_ROW).any(|samples| stands_out(line as usize, samples));
        (0..self.count).into_par_iter().filter(is_suspect).collect()
    }

    /// For each line, 1 if it is brighter there than both its flanks in both frames, -1 if it is darker, and else 0.
    fn signs_at(self, place: usize) -> Vec<i8> {
        const REACH: usize = FLANK as usize + 1;
        let mut votes = vec![0; self.count as usize];
        for (image, noise) in self.frames {
            let lines = -(REACH as i32)..self.count + REACH as i32;
            let section =
                Vec::from_iter(lines.map(|line| self.pixel(line, place)).map(|[x, y]| image.at(x, y)));
            for (votes, &[a, b, c, own, d, e, f]) in
                votes.iter_mut().zip(section.array_windows::<{ 2 * REACH + 1 }>())
            {
                for flank in [middle(a, b, c), middle(d, e, f)] {
                    *votes += i8::from(own - flank > SAMPLE_SIGMAS * noise)
                        - i8::from(flank - own > SAMPLE_SIGMAS * noise);
                }
            }
        }
        votes.into_iter().map(|votes| votes / 4).collect()
    }

    /// The lines outside a step that runs along most of a border.
    fn borders(self) -> Vec<(i32, Range<usize>)> {
        let from = |edge: i32, inward: i32| {
            let line = move |depth: i32| edge + inward * depth;
            let is_step = |&depth: &i32| {
                // A bad line near the border makes steps too.
                self.worst_stretch(line(depth), &[inward])
                    .is_some_and(|places| 2 * places.len() > self.length)
                    && [depth, depth + FLANK]
                        .iter()
                        .all(|&at| self.worst_stretch(line(at), &[-1, 1]).is_none())
            };
            let innermost = (0..MAX_BORDER.min(self.count / LINES_PER_BAD_ONE as i32)).rfind(is_step);
            (0..innermost.map_or(0, |depth| depth + 1)).map(move |depth| (line(depth), 0..self.length))
        };
        from(0, 1).chain(from(self.count - 1, -1)).collect()
    }

    /// The stretch on which a line differs most from those on these `sides`, if it clearly does.
    fn worst_stretch(self, line: i32, sides: &[i32]) -> Option<Range<usize>> {
        [1.0, -1.0].into_iter().find_map(|sign: f32| {
            let excesses = |place: usize| self.excesses(line, place, sides, sign);
            let mut in_a_row = 0;
            (0..self.length).step_by(SAMPLE_STEP).find(|&place| {
                in_a_row =
                    if excesses(place).all(|excess| excess > SAMPLE_SIGMAS) { in_a_row + 1 } else { 0 };
                in_a_row == SAMPLES_IN_A_ROW
            })?;
            let (mut start, mut sum, mut best) = (0, 0.0, (MIN_STRETCH_SIGMAS, None));
            for place in 0..self.length {
                sum += excesses(place).fold(MAX_PIXEL_SIGMAS, f32::min);
                if sum <= 0.0 {
                    (start, sum) = (place + 1, 0.0);
                } else if sum > best.0 {
                    best = (sum, Some(start..place + 1));
                }
            }
            best.1
        })
    }

    /// By how many sigma a pixel is brighter than each of its flanks in each frame, or darker if `sign` is -1.
    fn excesses(self, line: i32, place: usize, sides: &[i32], sign: f32) -> impl Iterator<Item = f32> {
        let excess = move |(image, noise): (ImageView, f32), side: i32| {
            let at = |offset: i32| {
                let [x, y] = self.pixel(line + side * offset, place);
                sign * image.at(x, y) / noise
            };
            let [flank, beyond] =
                [FLANK, 2 * FLANK].map(|offset| median_of([offset - 1, offset, offset + 1].map(at)));
            at_least(at(0) - flank - at_least(flank - beyond - SLOPE_SIGMAS, 0.0), -MAX_PIXEL_SIGMAS)
        };
        self.frames.into_iter().flat_map(move |frame| sides.iter().map(move |&side| excess(frame, side)))
    }
}
