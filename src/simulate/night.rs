//! Renders a scene. Every random number is keyed by the seed and by what it is for, so frames are independent.

use std::f64::consts::TAU;
use std::ops::RangeInclusive;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, StandardNormal};
use rand_pcg::Pcg64Mcg;

use super::motion::{SensorProjection, SimulatedMover, WideAngleLens, random_vector};
use super::scene::Scene;
use super::sensor::{ElectronImage, MAX_RADIUS_SIGMAS, flux_for_snr, lit_columns};
use crate::core::frame::{FrameOrigin, Pose};

/// Electrons per pixel on a clear, dark sky.
const DARK_SKY: f64 = 900.0;
/// Seconds from frame to frame.
const CADENCE: f64 = 0.5;
/// 2026-01-17T22:00:00Z, as Unix time.
const START_SECONDS: f64 = 1_768_687_200.0;

/// Stars are made tile by tile, so the field has no edge however far it drifts. Pixels.
const STAR_TILE_SIDE: f64 = 128.0;
const STARS_PER_TILE: usize = 30;
/// Star fluxes follow a Pareto law between these, in electrons. About one in 300 saturates.
const STAR_FLUXES: [f64; 2] = [700.0, 3e6];
const PARETO_INDEX: f64 = 0.8;

const PIXELS_PER_HOT_PIXEL: usize = 2500;
const COSMIC_RAYS_PER_FRAME: usize = 5;

/// What a stream of random numbers is for.
#[derive(Clone, Copy)]
enum RandomStreamId {
    Mount,
    Jitter,
    Movers,
    Stars,
    Cloud,
    Seeing,
    HotPixels,
    CosmicRays,
    Noise,
    Dust,
    StarsAfterSlew,
}

/// The seeing, the transparency and the sky level of one frame.
struct Atmosphere {
    star_sigma: f64,
    transparency: f64,
    sky: f64,
}

/// A simulated observation.
pub struct SimulatedNight {
    scene: Scene,
    movers: Vec<SimulatedMover>,
}

impl SimulatedNight {
    /// Lays out the night, or says what is wrong with the scene.
    pub fn new(scene: &Scene) -> Result<Self> {
        scene.validate()?;
        let mut night = Self { scene: scene.clone(), movers: Vec::new() };
        let mut random = night.random(RandomStreamId::Movers, [0; 2]);
        let drift = random_vector(&mut night.random(RandomStreamId::Mount, [0; 2]), scene.drift);
        let projection = |frame| night.projection_from(frame, frame, 0.0);
        night.movers = (0..scene.movers)
            .map(|_| SimulatedMover::random(scene, drift, projection, &mut random))
            .collect();
        night.movers.sort_by_key(|mover| mover.first_frame);
        Ok(night)
    }

    /// What it was made from.
    pub fn scene(&self) -> &Scene {
        &self.scene
    }

    /// The movers, in order of appearance.
    pub fn movers(&self) -> &[SimulatedMover] {
        &self.movers
    }

    /// A frame's pixels, row after row. A looped night repeats itself past its last frame.
    pub fn render(&self, frame: u64) -> Vec<u16> {
        let frame = self.wrap(frame);
        let air = self.atmosphere(frame);
        let mut image = ElectronImage::new(self.scene.shape, air.sky);
        self.add_stars(&mut image, frame, &air);
        for mover in self.movers.iter().filter(|mover| self.position(mover, frame).is_some()) {
            let Some([from, to]) = self.ends(mover, frame) else { continue };
            let length = (to[0] - from[0]).hypot(to[1] - from[1]);
            let flux =
                flux_for_snr(self.scene.snr, DARK_SKY, self.scene.star_sigma, length) * air.transparency;
            image.add_trail([from, to], flux, air.star_sigma);
        }
        if self.scene.uncalibrated {
            image.add_instrument_signature(&mut self.random(RandomStreamId::Dust, [0; 2]));
        }
        if self.scene.defects {
            self.add_defects(&mut image, frame);
        }
        image.read_out(&mut self.random(RandomStreamId::Noise, [frame, 0]))
    }

    /// A frame's name and time, as if it had been read from a file. Time goes on rising in a looped night.
    pub fn origin(&self, frame: u64) -> FrameOrigin {
        let name = format!("sky_{frame:05}");
        FrameOrigin {
            index: frame,
            source: format!("{name}.fits"),
            name,
            time: time_at(frame as f64 + 0.5),
            exposure: Some(self.exposure()),
            ..FrameOrigin::default()
        }
    }

    /// When a frame's exposure begins, unless that is beyond the calendar.
    pub(super) fn start(&self, frame: u64) -> Option<Timestamp> {
        time_at(frame as f64 + 0.5 * (1.0 - self.exposure() / CADENCE))
    }

    /// The exposure time, in seconds.
    pub(super) fn exposure(&self) -> f64 {
        if self.scene.trail > 0.0 { self.scene.trail * CADENCE } else { CADENCE }
    }

    /// How the stars have moved since frame 0, or since the slew.
    pub fn shift(&self, frame: u64) -> Pose {
        self.projection(self.wrap(frame), 0.0).pose()
    }

    /// Where a mover is at mid-exposure, if it is visible then and is on the sensor.
    pub fn position(&self, mover: &SimulatedMover, frame: u64) -> Option<[f64; 2]> {
        let [x, y] = self.position_at(mover, frame, 0.0)?;
        let Scene { shape, uncalibrated, .. } = self.scene;
        let columns = if uncalibrated { lit_columns(shape) } else { shape.width };
        let inside = |coordinate: f64, side: usize| (0.0..=(side - 1) as f64).contains(&coordinate);
        (inside(x, columns) && inside(y, shape.height)).then_some([x, y])
    }

    /// Where a mover is as the exposure begins and as it ends, if it is visible then.
    pub fn ends(&self, mover: &SimulatedMover, frame: u64) -> Option<[[f64; 2]; 2]> {
        let [from, to] = self.shutter().map(|moment| self.position_at(mover, frame, moment));
        Some([from?, to?])
    }

    /// The frames that show a mover, in order, and where. Of a looped night, the first pass.
    pub fn path(&self, mover: &SimulatedMover) -> Vec<(u64, [f64; 2])> {
        let frames = (mover.first_frame..mover.first_frame + mover.life).map(|frame| self.wrap(frame));
        let mut path: Vec<_> =
            frames.filter_map(|frame| Some((frame, self.position(mover, frame)?))).collect();
        path.sort_by_key(|&(frame, _)| frame);
        path
    }

    /// When the shutter opens and closes, in frames from mid-exposure.
    fn shutter(&self) -> [f64; 2] {
        [-0.5, 0.5].map(|sign| sign * self.scene.trail)
    }

    /// Where a mover is, `moment` frames after mid-exposure.
    fn position_at(&self, mover: &SimulatedMover, frame: u64, moment: f64) -> Option<[f64; 2]> {
        let period = if self.scene.looped { self.scene.frames } else { 0 };
        let age = self.wrap(frame.saturating_add(period).checked_sub(mover.first_frame)?);
        if age >= mover.life {
            return None;
        }
        let frame = self.wrap(frame);
        if self.scene.geostationary {
            let pointing_error = self.pointing_error(frame);
            return Some([0, 1].map(|axis| mover.start[axis] + pointing_error[axis]));
        }
        let among_stars = [0, 1].map(|axis| mover.start[axis] + mover.velocity[axis] * (age as f64 + moment));
        Some(self.projection_from(mover.middle_frame(), frame, moment).to_sensor(among_stars))
    }

    /// The first frame that shows the same field.
    fn field_start(&self, frame: u64) -> u64 {
        self.scene.slew.filter(|&slew| slew <= frame).unwrap_or(0)
    }

    /// Where the stars of the field's first frame lie, `moment` frames after mid-exposure.
    fn projection(&self, frame: u64, moment: f64) -> SensorProjection {
        self.projection_from(self.field_start(frame), frame, moment)
    }

    /// The same, but a wide lens's sky is laid out as in frame `epoch`: far from there, its pixels are distorted.
    fn projection_from(&self, epoch: u64, frame: u64, moment: f64) -> SensorProjection {
        let Scene { shape, drift, rotation, wide, .. } = self.scene;
        let since = |first: u64| frame as f64 - first as f64 + moment;
        let age = since(self.field_start(frame));
        let direction = random_vector(&mut self.random(RandomStreamId::Mount, [0; 2]), 1.0);
        let lens = wide.then(|| WideAngleLens::new(shape, direction));
        let (travel, pointing_error) = (if wide { 0.0 } else { drift * age }, self.pointing_error(frame));
        SensorProjection {
            shape,
            lens: lens.map(|lens| (lens, lens.angle_for_drift(drift * since(epoch)))),
            rotation: rotation.to_radians() * age,
            shift: [0, 1].map(|axis| travel * direction[axis] + pointing_error[axis]),
        }
    }

    /// How far jitter and the knock have moved the telescope since the field's first frame, in pixels.
    fn pointing_error(&self, frame: u64) -> [f64; 2] {
        let first = self.field_start(frame);
        let knocked = (first + 1..=frame).contains(&self.scene.frames.div_ceil(2));
        let mut mount = self.random(RandomStreamId::Mount, [0; 2]);
        let [_drift, knock] =
            [0.0, if knocked { self.scene.knock } else { 0.0 }].map(|by| random_vector(&mut mount, by));
        let [mut now, mut first] =
            [frame, first].map(|frame| self.random(RandomStreamId::Jitter, [frame, 0]));
        knock.map(|knock| knock + self.scene.jitter * (normal(&mut now) - normal(&mut first)))
    }

    fn wrap(&self, frame: u64) -> u64 {
        if self.scene.looped { frame % self.scene.frames } else { frame }
    }

    fn atmosphere(&self, frame: u64) -> Atmosphere {
        /// How much brighter the sky is under thick cloud, and in a flood, which saturates part of the frame.
        const OVERCAST: f64 = 1.6;
        const FLOOD: f64 = 72.0;

        let air = self.weather(frame);
        if self.scene.flooded.contains(&frame) {
            Atmosphere { sky: FLOOD * DARK_SKY, ..air }
        } else if self.scene.overcast.contains(&frame) {
            Atmosphere { sky: OVERCAST * air.sky, transparency: 0.0, ..air }
        } else {
            air
        }
    }

    fn weather(&self, frame: u64) -> Atmosphere {
        /// About this many frames pass from one cloud to the next.
        const CLOUD_FRAMES: u64 = 50;
        const THICKEST_CLOUD: f64 = 0.25;
        /// Standard deviation of the logarithm of the stars' width.
        const SEEING: f64 = 0.06;
        /// How much brighter the sky is at dawn.
        const TWILIGHT: f64 = 0.35;

        let Scene { star_sigma, frames, weather, looped, .. } = self.scene;
        if !weather {
            return Atmosphere { star_sigma, transparency: 1.0, sky: DARK_SKY };
        }
        let progress = frame as f64 / frames as f64;
        let phase = self.random(RandomStreamId::Cloud, [0; 2]).random::<f64>()
            + progress * frames.div_ceil(CLOUD_FRAMES) as f64;
        let cloud = THICKEST_CLOUD * (0.5 + 0.5 * (TAU * phase).sin());
        let dawn = if looped { 0.0 } else { progress.min(1.0).powi(2) };
        Atmosphere {
            star_sigma: star_sigma
                * (SEEING * normal(&mut self.random(RandomStreamId::Seeing, [frame, 0]))).exp(),
            transparency: 1.0 - cloud,
            // Cloud is lit from below.
            sky: DARK_SKY * (1.0 + TWILIGHT * dawn + 0.3 * cloud),
        }
    }

    fn add_stars(&self, image: &mut ElectronImage, frame: u64, air: &Atmosphere) {
        let purpose =
            if self.field_start(frame) == 0 { RandomStreamId::Stars } else { RandomStreamId::StarsAfterSlew };
        let (projection, shutter) =
            (self.projection(frame, 0.0), self.shutter().map(|moment| self.projection(frame, moment)));
        let reach = MAX_RADIUS_SIGMAS * air.star_sigma + self.scene.drift * self.scene.trail;
        let sides = [projection.shape.width as f64, projection.shape.height as f64];
        let per_tile = STARS_PER_TILE * self.scene.crowding;
        let mut add = |star: [f64; 2], random: &mut Pcg64Mcg| {
            let flux =
                (STAR_FLUXES[0] * random.random::<f64>().powf(-1.0 / PARETO_INDEX)).min(STAR_FLUXES[1]);
            let at = projection.to_sensor(star);
            if (0..2).all(|axis| (-reach..sides[axis] + reach).contains(&at[axis])) {
                let ends = shutter.map(|projection| projection.to_sensor(star));
                image.add_trail(ends, flux * air.transparency, air.star_sigma);
            }
        };
        if let Some((lens, _)) = projection.lens {
            let (mut random, centre) = (self.random(purpose, [0; 2]), projection.centre());
            for _ in 0..(lens.sky_area() / (STAR_TILE_SIDE * STAR_TILE_SIDE)) as usize * per_tile {
                let [x, y] = lens.random_position(&mut random);
                add([centre[0] + x, centre[1] + y], &mut random);
            }
            return;
        }
        let [columns, rows] = tiles_in(projection, reach);
        for (column, row) in rows.flat_map(|row| columns.clone().map(move |column| (column, row))) {
            let mut random = self.random(purpose, [column as u64, row as u64]);
            for _ in 0..per_tile {
                add(
                    [column, row].map(|tile| (tile as f64 + random.random::<f64>()) * STAR_TILE_SIDE),
                    &mut random,
                );
            }
        }
    }

    fn add_defects(&self, image: &mut ElectronImage, frame: u64) {
        let pixels = self.scene.shape.pixels();
        let mut scatter = |purpose, frame, count: usize, [least, most]: [f64; 2]| {
            let mut random = self.random(purpose, [frame, 0]);
            for _ in 0..count {
                image
                    .add_charge(random.random_range(0..pixels), least * (most / least).powf(random.random()));
            }
        };
        scatter(RandomStreamId::HotPixels, 0, pixels / PIXELS_PER_HOT_PIXEL, [250.0, 25_000.0]);
        scatter(RandomStreamId::CosmicRays, frame, COSMIC_RAYS_PER_FRAME, [600.0, 12_000.0]);
    }

    fn random(&self, purpose: RandomStreamId, key: [u64; 2]) -> Pcg64Mcg {
        let mix = |mut random: Pcg64Mcg, word: u64| Pcg64Mcg::seed_from_u64(random.random::<u64>() ^ word);
        [purpose as u64, key[0], key[1]].into_iter().fold(Pcg64Mcg::seed_from_u64(self.scene.seed), mix)
    }
}

/// The columns and rows of the tiles that the sensor shows, or that lie within `reach` pixels of it.
fn tiles_in(projection: SensorProjection, reach: f64) -> [RangeInclusive<i64>; 2] {
    let [right, bottom] = [projection.shape.width, projection.shape.height].map(|side| side as f64 + reach);
    let corners = [[-reach, -reach], [right, -reach], [-reach, bottom], [right, bottom]];
    [0, 1].map(|axis| {
        let mut tiles =
            corners.map(|corner| (projection.to_stars(corner)[axis] / STAR_TILE_SIDE).floor() as i64);
        tiles.sort_unstable();
        tiles[0]..=tiles[3]
    })
}

/// The time so many frames into the night, unless that is beyond the calendar.
fn time_at(frames: f64) -> Option<Timestamp> {
    Timestamp::from_duration(SignedDuration::try_from_secs_f64(START_SECONDS + frames * CADENCE).ok()?).ok()
}

fn normal(random: &mut Pcg64Mcg) -> f64 {
    StandardNormal.sample(random)
}
