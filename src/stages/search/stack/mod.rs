//! `stack`: shift-and-stack, which finds objects that no single frame shows. `docs/stack.md` gives the method.
//!
//! On the device, the stage only puts each significance image into the [`frame_store`]. Twice per window the
//! host's [`StackSearch`] has the frames summed along every velocity, and follows the best sums through ever longer
//! windows ([`seeds`]). It fits those near the threshold on small stamps ([`coadd`]), keeps those that noise and artefacts can't explain
//! ([`candidate`], [`discovery`]), and follows them from then on ([`object`]). Objects whose motion is known are also sought along
//! that alone ([`targets`]).

mod candidate;
mod coadd;
mod config;
mod cpu;
mod cuda;
mod discovery;
mod frame_store;
mod object;
mod rejections;
mod seed_fit;
mod seeds;
pub mod selftest;
mod summed_frames;
mod sweep;
mod targets;
#[cfg(test)]
mod tests;
mod window;

use std::f64::consts::PI;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use tracing::warn;

pub use self::config::Config;
pub use self::cpu::Cpu;
pub use self::cuda::Cuda;
use self::discovery::{PromisingSeeds, add_objects, extend_known};
pub use self::frame_store::FrameStore;
use self::frame_store::StoredFrameInfo;
use self::object::StackedObject;
use self::rejections::RejectionLog;
use self::seeds::FittedPaths;
pub use self::targets::{StackTarget, TargetRegion};
use self::window::{StackWindow, StoredFrame, TOO_FEW_FRAMES, split_from_end};
use crate::core::frame::{FrameOrigin, Pose};
use crate::core::layout::ImageLayout;
use crate::core::statistics::median;
use crate::stages::common::clock::{MonotonicTime, timestamp_of, timing_only};
use crate::stages::common::image_view::or_zero;
use crate::stages::common::motion::LinearMotion;
use crate::stages::common::trajectory::StackResult;

/// An object that never leaves is reported in pieces of this many frames.
const MAX_PATH_FRAMES: usize = 10_000;
/// In radians. A tile is summed as one, which a greater turn from one frame to the next smears.
const MAX_TURN: f64 = 0.05;
/// A fit may end beyond `max_speed`. It is reported up to this many times that.
const SPEED_MARGIN: f64 = 1.1;
/// In pixels. The matched filter is never narrower or wider.
const STAR_SIGMA_RANGE: [f64; 2] = [0.6, 12.0];

/// The host's part of the stage in one sequence. It knows which frames are stored, and searches them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StackSearch {
    config: Config,
    clock: MonotonicTime,
    /// The stored frames, the oldest first.
    exposures: Vec<StoredFrame>,
    /// How many of the latest have no time yet, and have been in no window.
    fresh: usize,
    /// One for each length of window, the shortest first.
    levels: Vec<WindowLevel>,
    #[serde(rename = "followed")]
    objects: Vec<StackedObject>,
    rejections: RejectionLog,
    /// The fastest that the latest search reached, in pixels per tick.
    speed: f64,
    /// That of the fastest target so far.
    target_speed: f64,
    has_warned: bool,
}

/// What is remembered of the windows of one length.
#[derive(Clone, Default, Serialize, Deserialize)]
struct WindowLevel {
    /// How many of the latest frames have been in none of them.
    unsearched: usize,
    /// Their best seeds, for the next length.
    seeds: Vec<LinearMotion>,
}

impl StackSearch {
    /// Starts with an empty frame store.
    pub fn new(config: &Config) -> Self {
        Self { config: config.clone(), ..Self::default() }
    }

    /// How many more frames may be stored before the next search.
    pub fn frames_until_search(&self) -> usize {
        self.config.hop().saturating_sub(self.fresh)
    }

    /// Notes a frame that the stage has stored, with the stage's output and the frame's pose in working pixels.
    pub fn add(&mut self, origin: &FrameOrigin, pose: Pose, star_sigma: f32, output: &[u32]) -> Result<()> {
        let infos: &[StoredFrameInfo] = bytemuck::try_cast_slice(output).unwrap_or_default();
        let info = infos.first().context("the stage did not describe the frame that it stored")?;
        let star_sigma = f64::from(or_zero(star_sigma)).clamp(STAR_SIGMA_RANGE[0], STAR_SIGMA_RANGE[1]);
        self.clock.observe(origin.index, timestamp_of(origin), origin.exposure);
        let turn = self.exposures.last().map_or(0.0, |last| pose.rotation() - last.pose.rotation());
        self.exposures.retain(|exposure| exposure.slot != info.slot);
        self.exposures.push(StoredFrame {
            origin: timing_only(origin),
            timestamp: timestamp_of(origin),
            time: 0.0,
            slot: info.slot,
            pose,
            has_turned: turn.cos() < MAX_TURN.cos(),
            star_sigma,
            flux_unit: f64::from(info.noise) * 2.0 * PI.sqrt() * star_sigma,
        });
        self.fresh += 1;
        Ok(())
    }

    /// Searches the windows that hold the frames since the last search. The last search closes every trajectory.
    ///
    /// `predict` gives the targets between the frames with two indices.
    ///
    /// Gives nothing while there are too few frames. Fails if the speed is per second and the frames have no times.
    pub fn search(
        &mut self,
        frame_store: &dyn FrameStore,
        layout: &ImageLayout,
        is_last: bool,
        predict: &mut (dyn FnMut([u64; 2]) -> Vec<StackTarget> + Send),
    ) -> Result<Option<StackResult>> {
        let timing = self.clock.estimate_cadence();
        let (sizes, fresh) = (self.config.window_sizes(layout.shape), std::mem::take(&mut self.fresh));
        self.levels.resize_with(sizes.len(), WindowLevel::default);
        self.levels.iter_mut().for_each(|level| level.unsearched += fresh);
        for exposure in self.exposures.iter_mut().rev().take(fresh).rev() {
            exposure.time = self.clock.place(exposure.origin.index, exposure.timestamp, timing);
        }
        // In half a window, a slow object has not gone far enough to be told from an error of the template.
        let fewest = if is_last { TOO_FEW_FRAMES + 1 } else { 2 * self.config.hop() };
        if self.exposures.len() < fewest {
            return Ok(None);
        }
        let limit = self.config.speed_limit().and_then(|limit| limit.per_frame(self.clock.cadence()));
        let interval = timing.interval;
        let per_frame = interval * layout.bin as f64;
        let wanted_speed = limit.map_err(|why| anyhow!("stack: {why}"))? / per_frame;
        let (exposures, stored) = (&self.exposures[..], self.exposures.len());
        let mut windows = Vec::new();
        for (level, &size) in sizes.iter().enumerate() {
            if !is_last && self.levels[level].unsearched < size / 2 {
                continue;
            }
            let searched = stored.saturating_sub(std::mem::take(&mut self.levels[level].unsearched));
            let too_few = level.checked_sub(1).map_or(TOO_FEW_FRAMES, |shorter| sizes[shorter]);
            let false_tracks = self.config.false_tracks * (size / 2) as f64 / (1000 * sizes.len()) as f64;
            // The latest window, and before it as many as pauses make necessary to hold every new frame.
            let runs = split_from_end(exposures, searched..stored, size, interval);
            for frames in runs.into_iter().filter(|frames| frames.len() > too_few) {
                let star_sigma = median(exposures[frames.clone()].iter().map(|frame| frame.star_sigma));
                let window = StackWindow {
                    star_sigma: star_sigma.unwrap_or(1.0),
                    exposures,
                    frames,
                    layout,
                    size,
                    false_tracks,
                    interval,
                    wanted_speed,
                    target_squares: None,
                };
                windows.push((level, window));
            }
        }
        let mut latest: Option<(usize, FittedPaths)> = None;
        let mut seed = |next: usize| {
            // Ranking all of a window's seeds can wait until its few strong ones are being tested.
            if let Some((level, fitted)) = latest.take().filter(|(level, _)| level + 1 < sizes.len()) {
                self.levels[level].seeds.extend(fitted.motions());
            }
            let Some(&(level, ref window)) = windows.get(next) else { return anyhow::Ok(Vec::new()) };
            let fitted = if level == 0 {
                self.speed = window.speed();
                FittedPaths::of_every_velocity(frame_store, window)?
            } else {
                FittedPaths::of_shorter(frame_store, window, &self.levels[level - 1].seeds)?
            };
            let mut seed_sets = vec![PromisingSeeds::of(frame_store, window, &fitted.strong_seeds())?];
            latest = Some((level, fitted));
            let targets = targets::of(window, &self.config, predict);
            for found in targets::seeds_of(frame_store, window, &targets)? {
                let (false_tracks, target_squares) =
                    (window.false_tracks / targets.len() as f64, Some(found.squares));
                let window = StackWindow { false_tracks, target_squares, ..window.clone() };
                seed_sets.push(PromisingSeeds::of(frame_store, &window, &found.seeds)?);
                self.target_speed = self.target_speed.max(found.speed);
            }
            Ok(seed_sets)
        };
        // Seeds do not depend on the objects, so a window's are found while those of the one before are tested.
        let mut seed_sets = Vec::new();
        for next in 0..=windows.len() {
            let (seeded, tested) = rayon::join(
                || seed(next),
                || {
                    add_objects(frame_store, &seed_sets, &mut self.objects, &mut self.rejections)?;
                    windows
                        .get(next)
                        .map_or(Ok(()), |(_, window)| extend_known(frame_store, window, &mut self.objects))
                },
            );
            seed_sets = tested.and(seeded)?;
        }
        for (number, level) in self.levels.iter_mut().enumerate() {
            let reach = sizes.get(number + 1).map(|&longer| exposures[stored.saturating_sub(longer)].time);
            level.seeds.retain(|seed| reach.is_some_and(|reach| seed.time >= reach));
        }
        let speed = self.speed;
        if speed > 0.0 && speed < wanted_speed * 0.99 && !std::mem::replace(&mut self.has_warned, true) {
            let fastest = speed * per_frame;
            warn!("stack reaches only {fastest:.1} px/frame with windows of this length; lower stack.frames");
        }
        let result = self.report(interval, layout, is_last);
        Ok(Some(StackResult { speed: speed * per_frame, ..result }))
    }

    /// Reports every object, and drops those whose frames have all left the store.
    fn report(&mut self, interval: f64, layout: &ImageLayout, is_last: bool) -> StackResult {
        let (since, speed) = (self.exposures[0].origin.index, self.speed);
        let mut stacked = StackResult {
            closed: Vec::new(),
            open: Vec::new(),
            rejected: self.rejections.take(since),
            since,
            settled: self.exposures[self.exposures.len().saturating_sub(2 * self.config.window())]
                .origin
                .index,
            speed,
        };
        self.objects.retain_mut(|object| {
            let goes_on = !is_last && !object.is_lost(&self.exposures);
            let trajectory = object
                .report(interval, layout)
                .filter(|_| object.speed() <= SPEED_MARGIN * speed.max(self.target_speed));
            if goes_on && object.path_length() < MAX_PATH_FRAMES {
                stacked.open.extend(trajectory);
            } else {
                stacked.closed.extend(trajectory);
                object.restart();
            }
            // While its light is stored, it explains the candidates that cross its path.
            !is_last && !object.frames(&self.exposures).is_empty()
        });
        stacked
    }
}
