//! The host's part of the stage within one sequence: when to search, and what has been found.

use std::f64::consts::PI;
use std::ops::Range;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use super::Config;
use super::candidate::{self, CandidateBlock, StackCandidate};
use super::exposure::{StoredFrame, runs};
use super::follow::{self, StackedObject};
use super::judge::CandidateFilter;
use super::window::{StackWindow, TOO_FEW};
use crate::core::frame::{FrameOrigin, Pose};
use crate::core::layout::ImageLayout;
use crate::stages::common::clock::{MonotonicTime, stamp};
use crate::stages::common::frame_store::{FrameStore, StoredFrameInfo};
use crate::stages::common::image_view::or_zero;
use crate::stages::common::trajectory::StackResult;

/// An object that never leaves is reported in pieces of this many frames.
const LONGEST_TRAIL: usize = 10_000;
/// A fit may end beyond `max_speed`. It is reported up to this many times that.
const SPEED_MARGIN: f64 = 1.1;
/// Pixels. The matched filter is never narrower or wider.
const STAR_SIGMAS: [f64; 2] = [0.6, 4.0];

/// Knows what is on the shelf, and searches it.
#[derive(Clone, Serialize, Deserialize)]
pub struct StackSearch {
    config: Config,
    clock: MonotonicTime,
    /// The oldest first.
    exposures: Vec<StoredFrame>,
    /// How many of the latest have no time yet, and have been in no window.
    fresh: usize,
    followed: Vec<StackedObject>,
    /// The fastest that the latest search reached, in pixels per tick.
    speed: f64,
    has_warned: bool,
}

impl StackSearch {
    /// One for an empty shelf.
    pub fn new(config: &Config) -> Self {
        let (config, clock) = (config.clone(), MonotonicTime::default());
        Self {
            config,
            clock,
            exposures: Vec::new(),
            fresh: 0,
            followed: Vec::new(),
            speed: 0.0,
            has_warned: false,
        }
    }

    /// How many more frames may be shelved before the next search.
    pub fn room(&self) -> usize {
        self.config.hop().saturating_sub(self.fresh)
    }

    /// Notes a frame that the stage has shelved, with its findings and its pose in working pixels.
    pub fn add(
        &mut self,
        origin: &FrameOrigin,
        pose: Pose,
        star_sigma: f32,
        stage_output: &[u32],
    ) -> Result<()> {
        let receipt: &StoredFrameInfo =
            bytemuck::try_cast_slice(stage_output).ok().and_then(<[_]>::first).context("no receipt")?;
        let star_sigma = f64::from(or_zero(star_sigma)).clamp(STAR_SIGMAS[0], STAR_SIGMAS[1]);
        let FrameOrigin { index, time, row_time, .. } = *origin;
        self.clock.observe(index, stamp(origin), origin.exposure);
        self.exposures.retain(|exposure| exposure.slot != receipt.slot);
        self.exposures.push(StoredFrame {
            origin: FrameOrigin { index, time, row_time, ..FrameOrigin::default() },
            stamp: stamp(origin),
            time: 0.0,
            slot: receipt.slot,
            pose,
            star_sigma,
            flux_unit: f64::from(receipt.noise) * 2.0 * PI.sqrt() * star_sigma,
        });
        self.fresh += 1;
        Ok(())
    }

    /// Searches the windows that hold the frames since the last search. After the `last`, no trail is open.
    ///
    /// Gives nothing while there are too few frames. Fails if the speed is per second and the frames have no times.
    pub fn search(
        &mut self,
        frame_store: &dyn FrameStore,
        layout: &ImageLayout,
        is_last: bool,
    ) -> Result<Option<StackResult>> {
        let timing = self.clock.calibrate();
        let searched = self.exposures.len().saturating_sub(std::mem::take(&mut self.fresh));
        for exposure in &mut self.exposures[searched..] {
            exposure.time = self.clock.place(exposure.origin.index, exposure.stamp, timing);
        }
        if self.exposures.len() <= TOO_FEW {
            return Ok(None);
        }
        let rate = self.config.rate().and_then(|rate| rate.per_frame(self.clock.cadence()));
        let per_frame = timing.pace * layout.bin as f64;
        let wanted_speed = rate.map_err(|why| anyhow!("stack: {why}"))? / per_frame;
        for frames in self.windows(searched, timing.pace) {
            let (exposures, shape, full) = (&self.exposures[..], layout.shape, self.config.window());
            let window = StackWindow { exposures, frames, shape, full, pace: timing.pace, wanted_speed };
            let false_tracks = self.config.false_tracks * self.config.hop() as f64 / 1000.0;
            carry_on(frame_store, &window, layout, &mut self.followed)?;
            discover(
                frame_store,
                &CandidateFilter { window: &window, false_tracks },
                layout,
                &mut self.followed,
            )?;
            follow::measure(frame_store, &mut self.followed, exposures, layout)?;
            self.speed = window.speed();
        }
        let speed = self.speed;
        if speed > 0.0 && speed < wanted_speed * 0.99 && !std::mem::replace(&mut self.has_warned, true) {
            let fastest = speed * per_frame;
            warn!("stack reaches only {fastest:.1} px/frame with windows of this length; lower stack.frames");
        }
        Ok(Some(StackResult { speed: speed * per_frame, ..self.report(speed, timing.pace, layout, is_last) }))
    }

    /// The latest window, and before it as many as pauses make necessary to hold every frame from `first` on.
    fn windows(&self, first: usize, pace: f64) -> Vec<Range<usize>> {
        let mut windows = runs(&self.exposures, first..self.exposures.len(), self.config.window(), pace);
        windows.retain(|window| window.len() > TOO_FEW);
        windows
    }

    /// Lets go of the objects whose frames have all left the shelf.
    fn report(&mut self, speed: f64, pace: f64, layout: &ImageLayout, is_last: bool) -> StackResult {
        let since = self.exposures[0].origin.index;
        let mut stacked = StackResult { closed: Vec::new(), open: Vec::new(), since, speed };
        self.followed.retain_mut(|followed| {
            let goes_on = !is_last && !followed.frames(&self.exposures).is_empty();
            let trail = followed.report(pace, layout).filter(|_| followed.speed() <= SPEED_MARGIN * speed);
            if goes_on && followed.age() < LONGEST_TRAIL {
                stacked.open.extend(trail);
            } else {
                stacked.closed.extend(trail);
                followed.start_anew();
            }
            goes_on
        });
        stacked
    }
}

/// Looks for the known objects in the window's new frames.
fn carry_on(
    frame_store: &dyn FrameStore,
    window: &StackWindow,
    layout: &ImageLayout,
    all: &mut [StackedObject],
) -> Result<()> {
    let (sought, leads): (Vec<_>, Vec<_>) =
        all.iter_mut().filter_map(|followed| followed.lead(window).map(|lead| (followed, lead))).unzip();
    for (followed, fit) in sought.into_iter().zip(candidate::fit(frame_store, window, &leads)?) {
        fit.inspect(|fit| followed.carry_on(fit, window.exposures, layout));
    }
    Ok(())
}

/// Sweeps the window, and adds the objects that are new.
fn discover(
    frame_store: &dyn FrameStore,
    judge: &CandidateFilter,
    layout: &ImageLayout,
    all: &mut Vec<StackedObject>,
) -> Result<()> {
    let (window, sweep) = (judge.window, judge.window.sweep());
    let leads = candidate::sharpen(frame_store, window, &window.leads(&sweep, &frame_store.sweep(&sweep)?))?;
    let is_taken = |all: &[StackedObject], candidate: &StackCandidate, block: &CandidateBlock| {
        all.iter().any(|followed| followed.lights(candidate, block, window))
    };
    let mut candidates: Vec<StackCandidate> =
        candidate::fit(frame_store, window, &leads)?.into_iter().flatten().collect();
    // The first test is far cheaper than the second.
    candidates.retain(|candidate| {
        judge.is_promising(candidate, |_| false)
            && judge.is_promising(candidate, |block| is_taken(all, candidate, block))
    });
    // The strongest go first, so that they explain the lines that merely cross theirs.
    candidates.sort_by(|a, b| b.light().significance().total_cmp(&a.light().significance()));
    let (frame, promising) = (window.exposures[window.frames.end - 1].origin.index, candidates.len());
    debug!(frame, fans = sweep.fans.len(), leads = leads.len(), promising, "swept a window");
    for proven in judge.prove(frame_store, candidates)? {
        let candidate = &proven.candidate;
        if !judge.stands(candidate, proven.scatter, |block| is_taken(all, candidate, block)) {
            continue;
        }
        match all.iter_mut().find(|followed| followed.continues_as(candidate, window)) {
            Some(followed) => followed.adopt(candidate, window.exposures, layout),
            None => all.push(StackedObject::new(&proven, window, layout)),
        }
    }
    Ok(())
}
