//! Compares each frame's stamp with those before and after it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::core::cadence::Cadence;
use crate::core::frame::{FrameOrigin, Pause};
use crate::formats::time::add_seconds;

/// The cadence is that of this many of the latest steps.
const STEPS: usize = 15;
/// A step in time is a jump when it is this many times the cadence, and also this many seconds.
const JUMP_RATIO: f64 = 50.0;
const JUMP_SECONDS: f64 = 600.0;
/// This many stamps in a row may be wrong. More are a step of the clock.
const MAX_WRONG: usize = 2;
/// A pause is this many times as long as the stamps' jitter.
const PAUSE_PER_JITTER: f64 = 10.0;
/// At a slower cadence, in seconds, stamps in whole seconds are not worth a warning.
const MAX_ROUNDED_CADENCE: f64 = 10.0;

/// What a frame is dated, with its index.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct TimedFrame {
    frame: u64,
    time: Timestamp,
}

impl TimedFrame {
    fn of(origin: &FrameOrigin) -> Option<Self> {
        Some(Self { frame: origin.index, time: origin.steady_time.or(origin.time)? })
    }

    fn seconds_to(self, later: Self) -> f64 {
        later.time.duration_since(self.time).as_secs_f64()
    }

    fn frames_to(self, later: Self) -> f64 {
        later.frame.saturating_sub(self.frame).max(1) as f64
    }

    fn step_to(self, later: Self) -> f64 {
        self.seconds_to(later) / self.frames_to(later)
    }

    fn leads_to(self, later: Self, cadence: Cadence) -> bool {
        cadence.explains(self.seconds_to(later), self.frames_to(later))
    }

    /// Seconds by which `later` is later than the cadence has it.
    fn delay_of(self, later: Self, cadence: Cadence) -> f64 {
        self.seconds_to(later) - self.frames_to(later) * cadence.seconds
    }

    /// Whether `later` is so far off that, at either end of the input, it can't be told from a wrong stamp.
    fn is_far_from(self, later: Self, cadence: Cadence) -> bool {
        cadence.seconds > 0.0 && self.delay_of(later, cadence) > (JUMP_RATIO * cadence.seconds).max(1.0)
    }
}

/// Remembers the last stamp that held, and the steps up to it. It must be shown the readable frames in order.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct StampCheck {
    last: Option<TimedFrame>,
    /// Seconds per frame. Each new one takes the place of the oldest.
    steps: [f64; STEPS],
    step_count: usize,
    /// Seconds in all by which the clock has stepped back.
    stepped_back: f64,
    warned_of_rounding: bool,
}

impl StampCheck {
    /// How many readable frames must follow this one before it can be checked. Usually none.
    pub fn frames_to_confirm(&self, origin: &FrameOrigin) -> usize {
        let Some(stamp) = TimedFrame::of(origin) else { return 0 };
        match (self.last, Cadence::of(self.steps())) {
            (None, _) => MAX_WRONG + 1,
            (Some(last), Some(cadence)) if last.leads_to(stamp, cadence) => 0,
            _ => MAX_WRONG,
        }
    }

    /// Gives a frame its steady time and the pause before it, and takes a wrong time away. Tells whether the time
    /// jumps forward here, further than a sequence's pauses last.
    pub fn check<'a>(
        &mut self,
        origin: &mut FrameOrigin,
        ahead: impl Iterator<Item = &'a FrameOrigin>,
    ) -> bool {
        let Some(stamp) = TimedFrame::of(origin) else { return false };
        let ahead = Vec::from_iter(ahead.take(self.frames_to_confirm(origin)).filter_map(TimedFrame::of));
        let steps_ahead = ahead.array_windows().map(|&[earlier, later]| earlier.step_to(later));
        let steps = Vec::from_iter(self.steps().iter().copied().chain(steps_ahead));
        let cadence = Cadence::of(&steps);
        if let Some(instead) = cadence.and_then(|cadence| self.instead_of(stamp, &ahead, cadence)) {
            origin.steady_time = add_seconds(instead, self.stepped_back);
            if let Some(time) = origin.time.take() {
                warn!(
                    "{} is dated {time}, far from the frames around it; its time is left out",
                    origin.source
                );
                origin
                    .add_reason(format_args!("its time, {time}, is far from those of the frames around it"));
            }
            return false;
        }
        let jumps = self.last.replace(stamp).is_some_and(|last| {
            let cadence = cadence.unwrap_or_default();
            if self.note_step_back(last, stamp, cadence) {
                return false;
            }
            origin.pause = pause_before(stamp, last, ahead.first().copied(), cadence)
                .filter(|pause| pause.seconds > PAUSE_PER_JITTER * jitter(&steps, cadence));
            self.add_step(last, stamp, cadence)
        });
        origin.steady_time = add_seconds(stamp.time, self.stepped_back);
        self.warn_of_rounding(cadence.unwrap_or_default());
        jumps
    }

    fn steps(&self) -> &[f64] {
        &self.steps[..self.step_count.min(STEPS)]
    }

    /// Tells whether the clock steps back here, or undoes its steps back.
    fn note_step_back(&mut self, last: TimedFrame, stamp: TimedFrame, cadence: Cadence) -> bool {
        let seconds = last.seconds_to(stamp);
        let is_undone = !last.leads_to(stamp, cadence)
            && cadence.explains(seconds - self.stepped_back, last.frames_to(stamp));
        if is_undone {
            self.stepped_back = 0.0;
        } else if seconds < 0.0 {
            self.stepped_back -= last.delay_of(stamp, cadence);
        }
        is_undone || seconds < 0.0
    }

    /// Tells whether the step is a jump, after which the cadence may be another.
    fn add_step(&mut self, last: TimedFrame, stamp: TimedFrame, cadence: Cadence) -> bool {
        let is_known = self.step_count > 0 || cadence.seconds > 0.0;
        let jumps = is_known && last.seconds_to(stamp) > JUMP_SECONDS.max(JUMP_RATIO * cadence.seconds);
        self.steps[self.step_count % STEPS] = last.step_to(stamp);
        self.step_count = if jumps { 0 } else { self.step_count + 1 };
        jumps
    }

    /// About what `stamp` should be, if it is wrong.
    fn instead_of(&self, stamp: TimedFrame, ahead: &[TimedFrame], cadence: Cadence) -> Option<Timestamp> {
        let Some(last) = self.last else { return instead_of_first(stamp, ahead, cadence) };
        // It takes a few steps to see whether stamps are so coarse that they repeat.
        if last.leads_to(stamp, cadence) || stamp.time == last.time && self.step_count <= MAX_WRONG {
            return None;
        }
        let delay = last.delay_of(stamp, cadence);
        let is_early = stamp.time <= last.time;
        // A later frame is after the last but not after this one, or the reverse, and does not share its error.
        let returns = |&&next: &&TimedFrame| {
            let is_overtaken = next.time < stamp.time || next.time == stamp.time && !cadence.is_rounded;
            let shares_error = (last.delay_of(next, cadence) - delay).abs() <= delay.abs() / 2.0;
            next.time >= last.time && (is_early || is_overtaken) && !shares_error
        };
        let step = match ahead.iter().find(returns) {
            Some(&next) => last.step_to(next).min(2.0 * cadence.seconds),
            None if ahead.is_empty() && (stamp.time < last.time || last.is_far_from(stamp, cadence)) => {
                cadence.seconds
            }
            None => return None,
        };
        add_seconds(last.time, last.frames_to(stamp) * step)
    }

    fn warn_of_rounding(&mut self, cadence: Cadence) {
        let is_coarse =
            cadence.is_rounded && cadence.seconds < MAX_ROUNDED_CADENCE && self.step_count >= STEPS;
        if is_coarse && !std::mem::replace(&mut self.warned_of_rounding, true) {
            warn!("the frames are stamped in whole seconds, so each time may be up to a second off");
        }
    }
}

/// About what the first stamp should be, if those that follow agree with each other and not with it.
fn instead_of_first(stamp: TimedFrame, ahead: &[TimedFrame], cadence: Cadence) -> Option<Timestamp> {
    let &[next, after, third] = ahead else { return None };
    let agree = next.leads_to(after, cadence) && after.leads_to(third, cadence);
    let is_wrong = agree && (stamp.time > next.time || stamp.is_far_from(next, cadence));
    add_seconds(next.time, -stamp.frames_to(next) * cadence.seconds).filter(|_| is_wrong)
}

/// The most by which one of the `steps` falls short of the cadence, as it does where late stamps catch up.
/// Rounding is allowed for elsewhere.
fn jitter(steps: &[f64], cadence: Cadence) -> f64 {
    let rising = steps.iter().filter(|&&step| step > 0.0 && !cadence.is_rounded);
    rising.map(|step| cadence.seconds - step).fold(0.0, f64::max)
}

/// A stamp that is late makes no pause if the `next` catches up, or if rounding explains it.
fn pause_before(
    stamp: TimedFrame,
    last: TimedFrame,
    next: Option<TimedFrame>,
    cadence: Cadence,
) -> Option<Pause> {
    let seconds = last.delay_of(stamp, cadence);
    let rounding =
        if last.seconds_to(stamp).fract() == 0.0 && cadence.seconds.fract() == 0.0 { 1.0 } else { 0.0 };
    let lasts = next.is_none_or(|next| stamp.leads_to(next, cadence) || stamp.delay_of(next, cadence) > 0.0);
    let is_pause = cadence.seconds > 0.0 && seconds > rounding && !last.leads_to(stamp, cadence) && lasts;
    is_pause.then(|| Pause { seconds, frames: seconds / cadence.seconds })
}
