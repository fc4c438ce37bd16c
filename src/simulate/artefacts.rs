//! What cloud, a poor sensor and other programs do to a frame's pixels.

use std::f64::consts::TAU;

use rand::{Rng, RngExt};
use rand_distr::StandardNormal;

use super::motion::{SensorProjection, random_vector};
use super::sensor::ElectronImage;

impl ElectronImage {
    /// Dims the sources and brightens the `sky` under cloud that has been blown along for so many `frames`.
    pub fn add_lit_cloud(&mut self, sky: f64, frames: f64, random: &mut impl Rng) {
        /// Pixels per frame, and pixels.
        const WIND: f64 = 11.0;
        const WAVELENGTHS: [f64; 6] = [420.0, 310.0, 230.0, 170.0, 120.0, 90.0];
        /// The share of the stars' light that the thickest cloud takes, and of the sky's that it adds.
        const EXTINCTION: f64 = 0.4;
        const GLOW: f64 = 0.5;

        let blown = random_vector(random, WIND * frames);
        let waves = WAVELENGTHS
            .map(|length| (length, random_vector(random, TAU / length), random.random_range(0.0..TAU)));
        for (y, row) in self.light.chunks_mut(self.shape.width).enumerate() {
            for (x, light) in row.iter_mut().enumerate() {
                let [x, y] = [x as f64 - blown[0], y as f64 - blown[1]];
                let swell: f64 =
                    waves.iter().map(|(length, [u, v], phase)| length * (u * x + v * y + phase).sin()).sum();
                let thickness = 0.5 + 0.5 * (swell / WAVELENGTHS[0]).tanh();
                let sources = (f64::from(*light) - sky) * (1.0 - EXTINCTION * thickness);
                *light = (sources + sky * (1.0 + GLOW * thickness)) as f32;
            }
        }
    }

    /// Gives each row and each column an offset.
    pub fn add_banding(&mut self, random: &mut impl Rng) {
        /// Standard deviations, in electrons. A dark sky's noise is 30.
        const ROWS: f32 = 24.0;
        const COLUMNS: f32 = 12.0;

        let mut offset = |deviation: f32| deviation * random.sample::<f32, _>(StandardNormal);
        let columns = Vec::from_iter((0..self.shape.width).map(|_| offset(COLUMNS)));
        for row in self.light.chunks_mut(self.shape.width) {
            let of_row = offset(ROWS);
            row.iter_mut().zip(&columns).for_each(|(light, of_column)| *light += of_row + of_column);
        }
    }

    /// Lets the charge that a pixel can't hold run along its column, half of it each way.
    pub fn bleed(&mut self) {
        const FULL_WELL: f32 = 58_000.0;

        let (width, height) = (self.shape.width, self.shape.height);
        let overflow = Vec::from_iter(self.light.iter().map(|light| 0.5 * (light - FULL_WELL).max(0.0)));
        self.light.iter_mut().for_each(|light| *light = light.min(FULL_WELL));
        for rows in [Vec::from_iter(0..height), Vec::from_iter((0..height).rev())] {
            let mut running = vec![0.0_f32; width];
            for row in rows {
                for (pixel, running) in (row * width..).zip(&mut running) {
                    let charge = self.light[pixel] + overflow[pixel] + *running;
                    self.light[pixel] = charge.min(FULL_WELL);
                    *running = charge - self.light[pixel];
                }
            }
        }
    }
}

/// The frame as a stacking program saves it: interpolated onto the first frame's stars, and 0 where it has no data.
pub fn aligned(counts: &[u16], projection: SensorProjection) -> Vec<u16> {
    let (width, height) = (projection.shape.width, projection.shape.height);
    let sample = |pixel: usize| {
        let [x, y] = projection.to_sensor([(pixel % width) as f64, (pixel / width) as f64]);
        if !(0.0..(width - 1) as f64).contains(&x) || !(0.0..(height - 1) as f64).contains(&y) {
            return 0;
        }
        let between = |[from, to]: [f64; 2], share: f64| from + share * (to - from);
        let along = |row: usize| {
            between([0, 1].map(|step| counts[row * width + x as usize + step].into()), x.fract())
        };
        between([y as usize, y as usize + 1].map(along), y.fract()).round() as u16
    };
    (0..counts.len()).map(sample).collect()
}
