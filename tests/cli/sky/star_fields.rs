//! Nights under a known sky: the real stars through a lens, or made-up ones through a telescope.

use std::f64::consts::TAU;
use std::fs;
use std::path::PathBuf;

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64;

use super::edit_header;
use crate::common::{Image, Night, Table};

pub type Vector = [f64; 3];

pub const WIDTH: usize = 320;
pub const HEIGHT: usize = 240;
pub const ARCSECONDS_PER_RADIAN: f64 = 206_264.8;
/// Radians a second.
const EARTH_RATE: f64 = 7.292_115e-5;
const STAR_SIGMA: f64 = 1.2;
const NOISE: f64 = 8.0;

/// What a night shows. It starts at 2000-01-01 22:00 UTC, when the pole of date is that of the catalogue.
pub struct StarField {
    /// Right ascension and declination at the start, in degrees.
    pub centre: [f64; 2],
    /// Pixels per radian.
    pub focal_length: f64,
    pub is_fixed: bool,
    /// Seconds from frame to frame.
    pub cadence: f64,
    pub zero_point: f64,
    pub mover_magnitude: f64,
    /// The share of the light that the cloud lets through in a frame.
    pub transparency: fn(usize) -> f64,
    /// The stars' sigma in a frame, in pixels.
    pub seeing: fn(usize) -> f64,
    pub stars: Vec<(Vector, f64)>,
}

pub fn toward([ra, dec]: [f64; 2]) -> Vector {
    let ((sin_ra, cos_ra), (sin_dec, cos_dec)) = (ra.to_radians().sin_cos(), dec.to_radians().sin_cos());
    [cos_dec * cos_ra, cos_dec * sin_ra, sin_dec]
}

fn dot(one: Vector, other: Vector) -> f64 {
    (0..3).map(|axis| one[axis] * other[axis]).sum()
}

impl StarField {
    /// A fixed camera with a field of 37 degrees, on Orion.
    pub fn camera() -> Self {
        let file = fs::read("src/sky/catalogue/bright_stars.bin").unwrap();
        let count = u32::from_le_bytes(file[..4].try_into().unwrap()) as usize;
        let (directions, magnitudes) =
            (file[8..].as_chunks::<12>().0, file[file.len() - 2 * count..].as_chunks::<2>().0);
        let stars = directions.iter().zip(magnitudes).take(5000).map(|(direction, &magnitude)| {
            let direction = [0, 1, 2].map(|axis| f32::from_le_bytes(direction.as_chunks().0[axis]).into());
            (direction, 1e-3 * f64::from(i16::from_le_bytes(magnitude)))
        });
        let (centre, stars) = ([85.0, 10.0], stars.collect());
        Self {
            centre,
            focal_length: 500.0,
            is_fixed: true,
            cadence: 10.0,
            zero_point: 13.5,
            mover_magnitude: 4.0,
            transparency: |_| 1.0,
            seeing: |_| STAR_SIGMA,
            stars,
        }
    }

    /// A telescope with a field of 11 arcminutes, under changing cloud.
    pub fn telescope() -> Self {
        let (centre, mut random) = ([150.0, 20.0], Pcg64::seed_from_u64(1));
        let mut star = |rank: u32| {
            let place = centre.map(|angle: f64| angle + random.random_range(-0.7..0.7));
            (toward(place), 19.0 + 1.5 * (f64::from(rank) / 9000.0).ln().max(-4.0))
        };
        let (stars, transparency) =
            ((1..=9000).map(&mut star).collect(), |frame| 0.8 + 0.2 * (frame as f64 / 3.0).cos());
        Self {
            centre,
            focal_length: 1e5,
            is_fixed: false,
            cadence: 60.0,
            zero_point: 26.0,
            mover_magnitude: 15.5,
            transparency,
            seeing: |_| STAR_SIGMA,
            stars,
        }
    }

    /// The directions of rising columns, rising rows and the axis in a frame.
    fn axes(&self, frame: f64) -> [Vector; 3] {
        let turn = if self.is_fixed { (EARTH_RATE * self.cadence * frame).to_degrees() } else { 0.0 };
        let [ra, dec] = [self.centre[0] + turn, self.centre[1]];
        [toward([ra + 90.0, 0.0]), toward([ra, dec + 90.0]), toward([ra, dec])]
    }

    /// Through an equidistant lens.
    fn position(axes: [Vector; 3], focal_length: f64, direction: Vector) -> [f64; 2] {
        let [x, y, z] = axes.map(|axis| dot(axis, direction));
        let scale = focal_length * x.hypot(y).atan2(z) / x.hypot(y);
        [0.5 * (WIDTH - 1) as f64 + scale * x, 0.5 * (HEIGHT - 1) as f64 + scale * y]
    }

    /// It goes north by two pixels a frame, from south of the centre.
    pub fn mover(&self, frame: f64) -> Vector {
        let [east, north] =
            [30.0, 2.0 * frame - 60.0].map(|pixels: f64| (pixels / self.focal_length).to_degrees());
        toward([self.centre[0] + east, self.centre[1] + north])
    }

    pub fn night(&self, frames: usize, cards: &[&str]) -> Night {
        let mut random = Pcg64::seed_from_u64(2);
        let night = Night::of((0..frames).map(|frame| {
            let seconds = frame as f64 * self.cadence;
            let date = format!("2000-01-01T22:{:02}:{:06.3}", seconds as u32 / 60, seconds % 60.0);
            let mut image = Image { date: Some(date), ..Image::filled(WIDTH, HEIGHT, 0.0) };
            image.pixels.fill_with(|| (300.0 + NOISE * random.sample::<f64, _>(StandardNormal)) as f32);
            let axes = self.axes(frame as f64);
            for &(direction, magnitude) in
                self.stars.iter().chain([&(self.mover(frame as f64), self.mover_magnitude)])
            {
                let flux = (self.transparency)(frame) * 10f64.powf(0.4 * (self.zero_point - magnitude));
                add_star(
                    &mut image,
                    Self::position(axes, self.focal_length, direction),
                    flux,
                    (self.seeing)(frame),
                );
            }
            image
        }));
        for frame in 0..frames {
            fs::rename(night.frames().join(format!("f{frame}.fits")), night.frame(frame)).unwrap();
            edit_header(&night.frame(frame), |header| {
                header.extend(cards.iter().map(|&card| card.to_owned()))
            });
        }
        night
    }

    /// Writes its stars as the Gaia archive does.
    pub fn catalogue(&self, night: &Night) -> PathBuf {
        let row = |([x, y, z], magnitude): &(Vector, f64)| {
            format!("{},{},{magnitude}\n", y.atan2(*x).to_degrees(), z.asin().to_degrees())
        };
        let path = night.path().join("stars.csv");
        fs::write(
            &path,
            format!("ra,dec,phot_g_mean_mag\n{}", String::from_iter(self.stars.iter().map(row))),
        )
        .unwrap();
        path
    }

    /// Each point's distance from the mover, in pixels.
    pub fn errors(&self, points: &Table) -> Vec<f64> {
        let error = |[frame, ra, dec]: [f64; 3]| {
            let (found, truth) = (toward([ra, dec]), self.mover(frame));
            self.focal_length * (0..3).map(|axis| (found[axis] - truth[axis]).powi(2)).sum::<f64>().sqrt()
        };
        points.numbers(["frame", "ra", "dec"]).into_iter().map(error).collect()
    }
}

fn add_star(image: &mut Image, [x, y]: [f64; 2], flux: f64, sigma: f64) {
    let span = |centre: f64, length: usize| (centre - 7.0) as usize..((centre + 8.0) as usize).min(length);
    for row in span(y, HEIGHT) {
        for column in span(x, WIDTH) {
            let squared = ((column as f64 - x).powi(2) + (row as f64 - y).powi(2)) / sigma.powi(2);
            image.pixels[row * WIDTH + column] +=
                (flux / (TAU * sigma.powi(2)) * (-0.5 * squared).exp()) as f32;
        }
    }
}
