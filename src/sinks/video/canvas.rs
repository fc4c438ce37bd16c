//! One frame of the movie, in the planes that an encoder takes, and the drawing of marks on it.

use super::part::TrackMarker;
use crate::core::frame::{Detection, Shape};
use crate::formats::picture::GreyPicture;

/// Luma in the limited range.
const BLACK: u8 = 16;
const WHITE: u8 = 235;
/// The U and V of every grey.
const NEUTRAL: u8 = 128;
/// The Y, U and V of a bright green.
const INK: [u8; 3] = [175, 75, 55];
/// How far an outline keeps from its object, and half its width, in the movie's pixels.
const RADIUS: f32 = 11.0;
const HALF_STROKE: f32 = 0.9;
/// Digits of three by five dots: an octal digit for each row, from the top.
const DIGITS: [u16; 10] =
    [0o75557, 0o26227, 0o71747, 0o71717, 0o55711, 0o74717, 0o74757, 0o71111, 0o75757, 0o75717];
/// The side of a dot, in pixels.
const DOT: usize = 2;

pub struct MovieFrame {
    shape: Shape,
    /// The picture's.
    bin: f32,
    luma: Vec<u8>,
    /// U and V, with one sample for two by two pixels.
    chroma: [Vec<u8>; 2],
}

impl MovieFrame {
    /// A black canvas with `picture`, which must fit, in its top left corner.
    pub fn showing(picture: &GreyPicture, shape: Shape) -> Self {
        let limited = |grey: u8| BLACK + (u16::from(grey) * u16::from(WHITE - BLACK) / 255) as u8;
        let mut luma = vec![BLACK; shape.pixels()];
        for (row, greys) in luma.chunks_mut(shape.width).zip(picture.greys.chunks(picture.shape.width.max(1)))
        {
            row.iter_mut().zip(greys).for_each(|(luma, &grey)| *luma = limited(grey));
        }
        let chroma = [(); 2].map(|()| vec![NEUTRAL; shape.pixels() / 4]);
        Self { shape, bin: picture.bin as f32, luma, chroma }
    }

    pub fn planes(&self) -> [&[u8]; 3] {
        [&self.luma, &self.chroma[0], &self.chroma[1]]
    }

    /// Outlines a point or a streak, leaving the object itself clear, and writes its track's number beside it.
    pub fn draw(&mut self, TrackMarker { track, detection, .. }: &TrackMarker) {
        let [x, y] = [detection.x, detection.y].map(|place| (place + 0.5) / self.bin - 0.5);
        let shown = Detection { x, y, reach: detection.reach.map(|part| part / self.bin), ..*detection };
        let [from, to] = shown.ends().unwrap_or([[x, y]; 2]);
        let span = |axis: usize, length: usize| {
            let (low, high) = (from[axis].min(to[axis]), from[axis].max(to[axis]));
            (low - RADIUS - 1.0) as usize..((high + RADIUS + 2.0) as usize).min(length)
        };
        for y in span(1, self.shape.height) {
            for x in span(0, self.shape.width) {
                if (shown.distance_to([x as f32, y as f32]) - RADIUS).abs() <= HALF_STROKE {
                    self.ink(x, y);
                }
            }
        }
        let [x, y] = if from[0] > to[0] { from } else { to };
        self.write(*track, (x + RADIUS) as usize, (y + RADIUS) as usize);
    }

    /// Writes a number from its top left corner, moved as far as it must be to stay in view.
    fn write(&mut self, number: u64, left: usize, top: usize) {
        let text = number.to_string();
        let left = left.min(self.shape.width.saturating_sub(4 * DOT * text.len()));
        let top = top.min(self.shape.height.saturating_sub(5 * DOT));
        for (place, digit) in text.bytes().enumerate() {
            let dots = DIGITS[usize::from(digit - b'0')];
            for y in 0..5 * DOT {
                for x in (0..3 * DOT).filter(|x| (dots >> (14 - 3 * (y / DOT) - x / DOT)) & 1 == 1) {
                    self.ink(left + 4 * DOT * place + x, top + y);
                }
            }
        }
    }

    fn ink(&mut self, x: usize, y: usize) {
        let Shape { width, height } = self.shape;
        if x < width && y < height {
            let cell = y / 2 * (width / 2) + x / 2;
            [self.luma[y * width + x], self.chroma[0][cell], self.chroma[1][cell]] = INK;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(x: f32, y: f32, reach: [f32; 2]) -> MovieFrame {
        let mut canvas = MovieFrame::showing(
            &GreyPicture { bin: 2, ..GreyPicture::NONE },
            Shape { width: 100, height: 60 },
        );
        canvas.draw(&TrackMarker {
            frame: 0,
            track: 1234,
            detection: Detection { x, y, reach, ..Detection::default() },
        });
        canvas
    }

    #[test]
    fn a_streak_is_outlined_from_end_to_end_and_stays_clear() {
        let canvas = marked(100.5, 60.5, [40.0, 0.0]);
        let inked: Vec<usize> = (0..100).filter(|x| canvas.luma[30 * 100 + x] != BLACK).collect();
        assert_eq!(inked, [19, 81]);
        assert!((30..=70).all(|x| canvas.luma[19 * 100 + x] == INK[0]));
    }

    #[test]
    fn a_mark_on_or_beyond_the_edge_keeps_its_number_in_view() {
        for (x, y) in [(0.0, 0.0), (199.0, 119.0), (-1e9, 1e30), (f32::NAN, 5.0)] {
            assert!(marked(x, y, [0.0; 2]).luma.contains(&INK[0]));
        }
    }
}
