//! Renders a scene. Every random number is keyed by the seed and by what it is for, so frames are independent.

use std::f64::consts::TAU;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, StandardNormal};
use rand_pcg::Pcg64Mcg;

use super::Scene;
use super::canvas::{Canvas, REACH, flux_for};
use super::mover::{Mover, toward};
use crate::frame::{Origin, Pose};

/// Electrons per pixel on a clear, dark sky.
const SKY: f64 = 900.0;
/// Seconds. Each exposure begins as the last one ends.
pub(super) const EXPOSURE: f64 = 0.5;
/// 2026-01-17T22:00:00Z, as Unix time.
const START_SECONDS: f64 = 1_768_687_200.0;

/// Stars are made tile by tile, so the field has no edge however far it drifts. Pixels.
const TILE: f64 = 128.0;
const STARS_PER_TILE: usize = 30;
/// Star fluxes follow a Pareto law between these, in electrons. About one in 300 saturates.
const STAR_FLUXES: [f64; 2] = [700.0, 3e6];
const PARETO_INDEX: f64 = 0.8;

const PIXELS_PER_HOT_PIXEL: usize = 2500;
const COSMIC_RAYS_PER_FRAME: usize = 5;

/// What a stream of random numbers is for.
#[derive(Clone, Copy)]
enum Purpose {
    Mount,
    Jitter,
    Movers,
    Stars,
    Cloud,
    Seeing,
    HotPixels,
    CosmicRays,
    Noise,
}

/// The air in one frame.
struct Air {
    star_sigma: f64,
    transparency: f64,
    sky: f64,
}

/// A simulated observation.
pub struct Night {
    scene: Scene,
    movers: Vec<Mover>,
}

impl Night {
    /// Lays out the night, or says what is wrong with the scene.
    pub fn new(scene: &Scene) -> Result<Self> {
        scene.validate()?;
        let mut night = Self { scene: scene.clone(), movers: Vec::new() };
        let mut random = night.random(Purpose::Movers, [0; 2]);
        night.movers = (0..scene.movers)
            .map(|_| Mover::random(scene, |frame| night.shift(frame), &mut random))
            .collect();
        night.movers.sort_by_key(|mover| mover.first_frame);
        Ok(night)
    }

    /// What it was made from.
    pub fn scene(&self) -> &Scene {
        &self.scene
    }

    /// The movers, in order of appearance.
    pub fn movers(&self) -> &[Mover] {
        &self.movers
    }

    /// A frame's pixels, row after row. A looped night repeats itself past its last frame.
    pub fn render(&self, frame: u64) -> Vec<u16> {
        let frame = self.wrap(frame);
        let air = self.air(frame);
        let mut canvas = Canvas::new(self.scene.shape, air.sky);
        self.add_stars(&mut canvas, self.shift(frame), &air);
        let flux = flux_for(self.scene.snr, SKY, self.scene.star_sigma) * air.transparency;
        for at in self.movers.iter().filter_map(|mover| self.position(mover, frame)) {
            canvas.add_source(at, flux, air.star_sigma);
        }
        if self.scene.defects {
            self.add_defects(&mut canvas, frame);
        }
        canvas.read_out(&mut self.random(Purpose::Noise, [frame, 0]))
    }

    /// A frame's name and time, as if it had been read from a file. Time goes on rising in a looped night.
    pub fn origin(&self, frame: u64) -> Origin {
        let name = format!("sky_{frame:05}");
        Origin {
            index: frame,
            source: format!("{name}.fits"),
            name,
            time: time_at(frame as f64 + 0.5),
            exposure: Some(EXPOSURE),
            ..Origin::default()
        }
    }

    /// How far the stars have moved since frame 0.
    pub fn shift(&self, frame: u64) -> Pose {
        let frame = self.wrap(frame);
        let mut mount = self.random(Purpose::Mount, [0; 2]);
        let drift = toward(&mut mount, self.scene.drift * frame as f64);
        let knocked = frame >= self.scene.frames.div_ceil(2);
        let knock = toward(&mut mount, if knocked { self.scene.knock } else { 0.0 });
        let [mut now, mut first] = [frame, 0].map(|frame| self.random(Purpose::Jitter, [frame, 0]));
        let [dx, dy] = [0, 1].map(|axis| {
            drift[axis] + knock[axis] + self.scene.jitter * (normal(&mut now) - normal(&mut first))
        });
        Pose::shifted(dx, dy)
    }

    /// Where a mover is in a frame, if it shines then and is on the sensor.
    pub fn position(&self, mover: &Mover, frame: u64) -> Option<[f64; 2]> {
        let lap = if self.scene.looped { self.scene.frames } else { 0 };
        let age = self.wrap(frame.saturating_add(lap).checked_sub(mover.first_frame)?);
        if age >= mover.life {
            return None;
        }
        let Pose { dx, dy, .. } = self.shift(frame);
        let [x, y] = [(0, dx), (1, dy)]
            .map(|(axis, shift)| mover.start[axis] + mover.velocity[axis] * age as f64 + shift);
        let inside = |coordinate: f64, side: usize| (0.0..=(side - 1) as f64).contains(&coordinate);
        (inside(x, self.scene.shape.width) && inside(y, self.scene.shape.height)).then_some([x, y])
    }

    /// The frames that show a mover, in order, and where. Of a looped night, the first lap.
    pub fn path(&self, mover: &Mover) -> Vec<(u64, [f64; 2])> {
        let frames = (mover.first_frame..mover.first_frame + mover.life).map(|frame| self.wrap(frame));
        let mut path: Vec<_> =
            frames.filter_map(|frame| Some((frame, self.position(mover, frame)?))).collect();
        path.sort_by_key(|&(frame, _)| frame);
        path
    }

    fn wrap(&self, frame: u64) -> u64 {
        if self.scene.looped { frame % self.scene.frames } else { frame }
    }

    fn air(&self, frame: u64) -> Air {
        /// About this many frames pass from one cloud to the next.
        const CLOUD_FRAMES: u64 = 50;
        const THICKEST_CLOUD: f64 = 0.25;
        /// Standard deviation of the logarithm of the stars' width.
        const SEEING: f64 = 0.06;
        /// How much brighter the sky is at dawn.
        const TWILIGHT: f64 = 0.35;

        let Scene { star_sigma, frames, weather, looped, .. } = self.scene;
        if !weather {
            return Air { star_sigma, transparency: 1.0, sky: SKY };
        }
        let progress = frame as f64 / frames as f64;
        let phase = self.random(Purpose::Cloud, [0; 2]).random::<f64>()
            + progress * frames.div_ceil(CLOUD_FRAMES) as f64;
        let cloud = THICKEST_CLOUD * (0.5 + 0.5 * (TAU * phase).sin());
        let dawn = if looped { 0.0 } else { progress.min(1.0).powi(2) };
        Air {
            star_sigma: star_sigma * (SEEING * normal(&mut self.random(Purpose::Seeing, [frame, 0]))).exp(),
            transparency: 1.0 - cloud,
            // Cloud is lit from below.
            sky: SKY * (1.0 + TWILIGHT * dawn + 0.3 * cloud),
        }
    }

    fn add_stars(&self, canvas: &mut Canvas, shift: Pose, air: &Air) {
        let reach = REACH * air.star_sigma;
        let tiles = |shift: f64, side: usize| {
            ((-shift - reach) / TILE).floor() as i64..=((side as f64 - shift + reach) / TILE).floor() as i64
        };
        for row in tiles(shift.dy, self.scene.shape.height) {
            for column in tiles(shift.dx, self.scene.shape.width) {
                let mut random = self.random(Purpose::Stars, [column as u64, row as u64]);
                for _ in 0..STARS_PER_TILE {
                    let [x, y] = [column, row].map(|tile| (tile as f64 + random.random::<f64>()) * TILE);
                    let flux = (STAR_FLUXES[0] * random.random::<f64>().powf(-1.0 / PARETO_INDEX))
                        .min(STAR_FLUXES[1]);
                    canvas.add_source([x + shift.dx, y + shift.dy], flux * air.transparency, air.star_sigma);
                }
            }
        }
    }

    fn add_defects(&self, canvas: &mut Canvas, frame: u64) {
        let pixels = self.scene.shape.pixels();
        let mut scatter = |mut random: Pcg64Mcg, count: usize, [least, most]: [f64; 2]| {
            for _ in 0..count {
                canvas
                    .add_charge(random.random_range(0..pixels), least * (most / least).powf(random.random()));
            }
        };
        scatter(self.random(Purpose::HotPixels, [0; 2]), pixels / PIXELS_PER_HOT_PIXEL, [250.0, 25_000.0]);
        scatter(self.random(Purpose::CosmicRays, [frame, 0]), COSMIC_RAYS_PER_FRAME, [600.0, 12_000.0]);
    }

    fn random(&self, purpose: Purpose, key: [u64; 2]) -> Pcg64Mcg {
        let mix = |mut random: Pcg64Mcg, word: u64| Pcg64Mcg::seed_from_u64(random.random::<u64>() ^ word);
        [purpose as u64, key[0], key[1]].into_iter().fold(Pcg64Mcg::seed_from_u64(self.scene.seed), mix)
    }
}

/// The time so many exposures into the night, unless that is beyond the calendar.
pub(super) fn time_at(exposures: f64) -> Option<Timestamp> {
    Timestamp::from_duration(SignedDuration::try_from_secs_f64(START_SECONDS + exposures * EXPOSURE).ok()?)
        .ok()
}

fn normal(random: &mut Pcg64Mcg) -> f64 {
    StandardNormal.sample(random)
}
