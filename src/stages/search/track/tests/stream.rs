//! Seeded streams of detections with known movers, and a score for the tracks found in them.

use std::f64::consts::{SQRT_2, TAU};
use std::ops::Range;

use jiff::Timestamp;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Exp1, Poisson, StandardNormal};
use rand_pcg::Pcg64Mcg;

use super::super::{Config, Linker};
use crate::core::frame::{
    Detection, FrameOrigin, FrameRecord, FrameStatus, Pose, Shape, SkyConditions, Track,
};
use crate::core::layout::ImageLayout;
use crate::stages::common::motion::{Vector, advance, distance_squared};

const STAR_SIGMA: f64 = 1.3;
const THRESHOLD: f64 = 3.8;

/// What a stream holds.
#[derive(Clone)]
pub struct StreamSpec {
    pub side: usize,
    pub frames: u64,
    /// Noise peaks per pixel and frame.
    pub noise: f64,
    pub cosmic_rays: usize,
    /// Places among the stars where detections recur.
    pub clumps: usize,
    pub hot_pixels: usize,
    /// Pixels per frame, along x.
    pub drift: f64,
    pub jitter: f64,
    pub movers: usize,
    pub snr: f64,
    pub speeds: Range<f64>,
    /// Radians; 0 is along x.
    pub courses: Range<f64>,
    /// Radians per frame.
    pub turn: f64,
    pub life: u64,
    /// Frames in the middle of its life in which each mover is unseen.
    pub hidden: u64,
    /// The share of the movers' light that passing cloud takes at its thickest.
    pub cloud: f64,
    /// When a frame is taken, in frames at the usual cadence.
    pub time: fn(u64) -> f64,
    /// What the file says of that time, in seconds.
    pub timestamp: fn(f64) -> Option<f64>,
}

impl Default for StreamSpec {
    fn default() -> Self {
        Self {
            side: 512,
            frames: 120,
            noise: 5e-5,
            cosmic_rays: 6,
            clumps: 12,
            hot_pixels: 4,
            drift: 0.15,
            jitter: 0.3,
            movers: 20,
            snr: 5.0,
            speeds: 1.0..4.0,
            courses: 0.0..TAU,
            turn: 0.0,
            life: 64,
            hidden: 0,
            cloud: 0.0,
            time: |frame| frame as f64,
            timestamp: |time| Some(0.5 * time),
        }
    }
}

impl StreamSpec {
    /// Noise and clutter alone, in a field that does not move.
    pub fn still_and_empty() -> Self {
        Self { movers: 0, drift: 0.0, jitter: 0.0, ..Self::default() }
    }
}

pub fn point(x: f32, y: f32, snr: f32) -> Detection {
    Detection { x, y, flux: 1.0, snr, reach: [0.0; 2], size: 0.0 }
}

struct TestMover {
    frames: Range<u64>,
    /// Among the stars, in each of its frames.
    path: Vec<Vector>,
}

struct Clump {
    position: Vector,
    scatter: f64,
    snr: f64,
    chance: f64,
    /// It is active in one of this many stretches of 12 frames.
    bursts: u64,
}

pub struct DetectionStream {
    spec: StreamSpec,
    random: Pcg64Mcg,
    movers: Vec<TestMover>,
    clumps: Vec<Clump>,
    hot_pixels: Vec<(Vector, f64)>,
    poses: Vec<Pose>,
}

impl DetectionStream {
    pub fn new(spec: &StreamSpec, seed: u64) -> Self {
        let random = Pcg64Mcg::seed_from_u64(seed);
        let (movers, clumps, hot_pixels, poses) = Default::default();
        let mut stream = Self { spec: spec.clone(), random, movers, clumps, hot_pixels, poses };
        stream.movers = (0..spec.movers).map(|_| stream.mover()).collect();
        stream.clumps = (0..spec.clumps).map(|_| stream.clump()).collect();
        stream.hot_pixels =
            (0..spec.hot_pixels).map(|_| (stream.anywhere().map(f64::round), stream.any_snr())).collect();
        stream
    }

    /// The next frame.
    pub fn record(&mut self) -> FrameRecord {
        let index = self.poses.len() as u64;
        let time = (self.spec.time)(index);
        let [dx, dy] = self.scattered([self.spec.drift * time, 0.0], self.spec.jitter);
        self.poses.push(Pose::shifted(dx, dy));
        let mut peaks = self.sky_peaks(index);
        peaks.iter_mut().for_each(|(position, _)| *position = [position[0] + dx, position[1] + dy]);
        peaks.extend(self.sensor_peaks());
        peaks.retain(|&(_, snr)| snr >= THRESHOLD);
        let detection = |&([x, y], snr): &(Vector, f64)| point(x as f32, y as f32, snr as f32);
        let time = (self.spec.timestamp)(time)
            .map(|seconds| Timestamp::from_microsecond((seconds * 1e6) as i64).unwrap());
        FrameRecord {
            layout: Some(ImageLayout::whole(Shape { width: self.spec.side, height: self.spec.side })),
            pose: Some(Pose::shifted(dx, dy)),
            conditions: Some(SkyConditions {
                sky: 800.0,
                noise: 30.0,
                star_sigma: STAR_SIGMA as f32,
                ..SkyConditions::default()
            }),
            detections: Some(peaks.iter().map(detection).collect()),
            ..FrameRecord::new(FrameOrigin { index, time, ..FrameOrigin::default() }, 0, FrameStatus::Ok)
        }
    }

    /// Links all frames, each after `edit`.
    pub fn link(&mut self, config: &Config, mut edit: impl FnMut(&mut FrameRecord)) -> Vec<Track> {
        let (mut linker, mut tracks) = (Linker::new(config), Vec::new());
        for _ in 0..self.spec.frames {
            let mut record = self.record();
            edit(&mut record);
            tracks.extend(linker.index_and_push(&record).unwrap());
        }
        tracks.extend(linker.finish().unwrap());
        tracks
    }

    /// Adds `tracks` to `score`. A mover is found when a track spans half of its life.
    pub fn score(&self, tracks: &[Track], score: &mut LinkingScore) {
        let mut found = vec![false; self.movers.len()];
        let mut matched = found.clone();
        for track in tracks {
            let best = self.movers.iter().map(|mover| self.points_on(track, mover)).zip(0..).max();
            let Some((points, mover)) = best.filter(|(points, _)| 2 * points >= track.points.len()) else {
                score.false_tracks += 1;
                continue;
            };
            score.true_tracks += 1;
            score.stray_points += track.points.len() - points;
            matched[mover] = true;
            found[mover] |= 2 * (track.points[track.points.len() - 1].frame - track.points[0].frame + 1)
                >= self.spec.life;
        }
        score.movers += self.movers.len();
        score.found += found.iter().filter(|&&found| found).count();
        score.matched += matched.iter().filter(|&&matched| matched).count();
    }

    fn points_on(&self, track: &Track, mover: &TestMover) -> usize {
        let alive = track.points.iter().filter(|point| mover.frames.contains(&point.frame));
        let offsets = alive.map(|point| {
            let position =
                self.poses[point.frame as usize].to_stars(point.detection.x.into(), point.detection.y.into());
            distance_squared(position, mover.path[(point.frame - mover.frames.start) as usize])
        });
        offsets.filter(|&offset| offset < 9.0).count()
    }

    fn mover(&mut self) -> TestMover {
        let start = self.random.random_range(0..=self.spec.frames - self.spec.life);
        let speed = self.random.random_range(self.spec.speeds.clone());
        let course = self.random.random_range(self.spec.courses.clone());
        let heading = |age: u64| course + self.spec.turn * age as f64;
        let velocities: Vec<Vector> =
            (0..self.spec.life).map(|age| [speed * heading(age).cos(), speed * heading(age).sin()]).collect();
        let mut position = advance(self.anywhere(), velocities[0], -0.5 * self.spec.life as f64);
        let path = (start..).zip(velocities).map(|(frame, velocity)| {
            let next = advance(position, velocity, (self.spec.time)(frame + 1) - (self.spec.time)(frame));
            std::mem::replace(&mut position, next)
        });
        TestMover { frames: start..start + self.spec.life, path: path.collect() }
    }

    fn clump(&mut self) -> Clump {
        Clump {
            position: self.anywhere(),
            scatter: self.random.random_range(0.0..4.0),
            snr: self.any_snr(),
            chance: self.random.random_range(0.05..1.0),
            bursts: [1, 1, 7][self.random.random_range(0..3)],
        }
    }

    /// Movers and clumps, among the stars.
    fn sky_peaks(&mut self, frame: u64) -> Vec<(Vector, f64)> {
        let StreamSpec { snr, cloud, life, hidden, .. } = self.spec;
        let dimmed = snr * (1.0 - cloud * (0.5 + 0.5 * (frame as f64 / 7.0).sin()));
        let mut sources = Vec::new();
        for mover in self.movers.iter().filter(|mover| mover.frames.contains(&frame)) {
            let age = frame - mover.frames.start;
            if !((life - hidden) / 2..(life + hidden) / 2).contains(&age) {
                let misplaced = life > 10 && self.random.random_bool(0.03);
                sources.push((mover.path[age as usize], dimmed, if misplaced { 1.1 } else { 0.15 }));
            }
        }
        for clump in self
            .clumps
            .iter()
            .filter(|clump| (frame / 12 + clump.position[0] as u64).is_multiple_of(clump.bursts))
        {
            if self.random.random_bool(clump.chance) {
                sources.push((clump.position, clump.snr * self.random.random_range(0.7..1.4), clump.scatter));
            }
        }
        sources.into_iter().map(|(position, snr, scatter)| self.measured(position, snr, scatter)).collect()
    }

    /// Noise, cosmic rays and hot pixels, on the sensor.
    fn sensor_peaks(&mut self) -> Vec<(Vector, f64)> {
        let expected = self.spec.noise * self.spec.side.pow(2) as f64;
        let mut peaks = Vec::new();
        for _ in 0..Poisson::new(expected).unwrap().sample(&mut self.random) as usize {
            let excess: f64 = Exp1.sample(&mut self.random);
            peaks.push((self.anywhere(), THRESHOLD + excess / THRESHOLD));
        }
        peaks.extend((0..self.spec.cosmic_rays).map(|_| (self.anywhere(), self.any_snr())));
        peaks.extend(
            self.hot_pixels.clone().into_iter().map(|(position, snr)| self.measured(position, snr, 0.0)),
        );
        peaks
    }

    fn measured(&mut self, position: Vector, snr: f64, scatter: f64) -> (Vector, f64) {
        (self.scattered(position, scatter.hypot(SQRT_2 * STAR_SIGMA / snr)), snr + self.normal())
    }

    fn scattered(&mut self, position: Vector, sigma: f64) -> Vector {
        position.map(|coordinate| coordinate + sigma * self.normal())
    }

    fn anywhere(&mut self) -> Vector {
        [(); 2].map(|()| self.random.random_range(0.0..self.spec.side as f64))
    }

    fn any_snr(&mut self) -> f64 {
        4.0 * 20.0_f64.powf(self.random.random())
    }

    fn normal(&mut self) -> f64 {
        StandardNormal.sample(&mut self.random)
    }
}

#[derive(Debug, Default)]
pub struct LinkingScore {
    pub movers: usize,
    pub found: usize,
    /// Movers with any track.
    pub matched: usize,
    pub true_tracks: usize,
    pub false_tracks: usize,
    /// Points of true tracks that are not on their mover.
    pub stray_points: usize,
}
