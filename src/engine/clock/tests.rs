use std::ops::Range;

use jiff::Timestamp;

use super::*;
use crate::core::frame::FrameStatus;

const FRAMES: usize = 40;
const START: f64 = 1.7e9;

/// A night at two frames a second, as both checks leave it.
struct CheckedNight {
    origins: Vec<FrameOrigin>,
    jumps: usize,
}

impl CheckedNight {
    /// Frames are `stamped` so, and one mover shows when they were `taken`.
    fn new(frames: usize, taken: impl Fn(usize) -> f64, stamped: impl Fn(usize) -> f64) -> Self {
        let origin = |frame: usize| FrameOrigin {
            index: frame as u64,
            time: Timestamp::from_millisecond(((START + stamped(frame)) * 1e3).round() as i64).ok(),
            ..FrameOrigin::default()
        };
        Self::of(Vec::from_iter((0..frames).map(origin)), |frame| Some(taken(frame)))
    }

    fn of(mut origins: Vec<FrameOrigin>, taken: impl Fn(usize) -> Option<f64>) -> Self {
        let (mut stamps, mut clock, mut jumps) = (StampCheck::default(), SequenceClock::default(), 0);
        for frame in 0..origins.len() {
            let mut record = FrameRecord::new(origins[frame].clone(), 0, FrameStatus::Ok);
            jumps += usize::from(stamps.check(&mut record.origin, origins[frame + 1..].iter()));
            let at = |x: f64| Detection { x: x as f32, y: 9.0, snr: 10.0, ..Detection::default() };
            let hot_pixel = at(-50.0);
            record.detections =
                Some(taken(frame).map(|time| at(6.0 * time)).into_iter().chain([hot_pixel]).collect());
            clock.check(&mut record);
            origins[frame] = record.origin;
        }
        Self { origins, jumps }
    }

    fn with_error(wrong: Range<usize>, error: f64) -> Self {
        Self::new(FRAMES, even, |frame| even(frame) + if wrong.contains(&frame) { error } else { 0.0 })
    }

    /// Only the frames `untimed` lack a time and say why, and the steady times are as the frames were `taken`.
    #[track_caller]
    fn assert(&self, untimed: Range<usize>, taken: impl Fn(usize) -> f64) {
        let lacking = (0..self.origins.len()).filter(|&frame| self.origins[frame].time.is_none());
        assert_eq!(Vec::from_iter(lacking), Vec::from_iter(untimed.clone()));
        assert!(self.origins[untimed].iter().all(|origin| origin.reason.is_some()));
        for (frame, origin) in self.origins.iter().enumerate() {
            let steady = origin.steady_time.unwrap().as_duration().as_secs_f64() - START;
            assert!((steady - taken(frame)).abs() < 2e-3, "frame {frame} is at {steady}");
        }
    }
}

fn even(frame: usize) -> f64 {
    frame as f64 / 2.0
}

#[test]
fn a_wrong_stamp_or_two_lose_their_times_and_nothing_else() {
    for error in [-3e8, -300.0, 300.0, 3e8] {
        for wrong in [0..1, 1..2, 2..3, 3..4, 20..21, 20..22, FRAMES - 2..FRAMES - 1, FRAMES - 1..FRAMES] {
            let night = CheckedNight::with_error(wrong.clone(), error);
            night.assert(wrong, even);
            assert_eq!(night.jumps, 0);
        }
    }
    for error in [-1.2, -0.5, 0.5, 1.2] {
        CheckedNight::with_error(20..21, error).assert(20..21, even);
    }
}

#[test]
fn times_are_left_out_after_a_step_either_way_until_it_is_undone() {
    for error in [-3600.0_f64, -2.25, -0.7, 1.0, 5.0, 300.0] {
        let night = CheckedNight::with_error(20..FRAMES, error);
        night.assert(20..FRAMES, even);
        let step = format!(
            "the clock steps {} by {:.3} s",
            if error < 0.0 { "back" } else { "forward" },
            error.abs()
        );
        assert!(night.origins[20].reason.as_ref().unwrap().starts_with(&step));
    }
    for error in [-3600.0, -5.0, 5.0, 300.0] {
        CheckedNight::with_error(20..30, error).assert(20..30, even);
    }
}

#[test]
fn a_clock_that_keeps_its_new_setting_is_trusted_again() {
    let end = 20 + UNTIMED_FRAMES as usize;
    CheckedNight::new(end + 9, even, |frame| even(frame) - f64::from(frame >= 20) * 9.0)
        .assert(20..end, even);
}

#[test]
fn pauses_and_uneven_steps_keep_their_times() {
    let nights: [fn(usize) -> f64; 5] = [
        |frame| even(frame) + (frame / 5) as f64 * 30.0,
        |frame| even(frame) + (frame / 7) as f64 * 0.5,
        |frame| even(frame) + f64::from(frame >= 20) * 7200.0,
        |frame| even(frame) + (frame * 7 % 5) as f64 * 0.1,
        |frame| even(frame) + frame.saturating_sub(20) as f64 * 60.0,
    ];
    for (taken, jumps) in nights.into_iter().zip([0, 0, 1, 0, 0]) {
        let night = CheckedNight::new(FRAMES, taken, taken);
        night.assert(0..0, taken);
        assert_eq!(night.jumps, jumps);
    }
}

#[test]
fn stamps_that_are_coarse_or_catch_up_are_no_steps() {
    for cadence in [0.04, 0.3, 0.5, 0.98, 1.02, 1.5, 2.1] {
        let stamped = |frame| (0.3 + frame as f64 * cadence).floor();
        CheckedNight::new(200, even, stamped).assert(0..0, stamped);
    }
    let stalled =
        |frame| if (20..24).contains(&frame) { 11.6 + even(frame - 20) / 10.0 } else { even(frame) };
    CheckedNight::new(FRAMES, even, stalled).assert(0..0, stalled);
    CheckedNight::new(FRAMES, even, |_| 0.0).assert(0..0, |_| 0.0);
}

/// The mover of [`CheckedNight`] at so many `pixels` per second.
fn at_speed(pixels: f64, taken: impl Fn(usize) -> f64) -> impl Fn(usize) -> f64 {
    move |frame| taken(frame) * pixels / 6.0
}

#[test]
fn stamps_that_jitter_are_no_steps_however_fast_the_mover() {
    let delays: [fn(usize) -> f64; 2] = [
        |frame| [0.375, 0.25, 0.125].get(frame.wrapping_sub(24)).copied().unwrap_or(0.0),
        |frame| (frame * frame * 7 % 11) as f64 * 0.04,
    ];
    for delay in delays {
        let stamped = |frame| even(frame) + delay(frame);
        CheckedNight::new(FRAMES, at_speed(20.0, even), stamped).assert(0..0, stamped);
    }
}

#[test]
fn a_cadence_that_slows_is_no_step() {
    let step = |frame| match frame {
        ..20 => 20.0,
        25 => 30.2,
        _ => 29.8,
    };
    let taken = |frame| (0..frame).map(step).sum::<f64>();
    CheckedNight::new(FRAMES, at_speed(0.4, taken), taken).assert(0..0, taken);
}

#[test]
fn a_slow_mover_shows_a_step_and_a_residual_that_wanders_does_not() {
    let stamped = |frame| even(frame) + f64::from(frame >= 30) * 20.0;
    CheckedNight::new(FRAMES, at_speed(0.4, even), stamped).assert(30..FRAMES, even);
    CheckedNight::new(FRAMES, at_speed(0.4, stamped), stamped).assert(0..0, stamped);
    let wandering = |frame: usize| frame.clamp(26, 29) as f64 * 0.1;
    CheckedNight::new(FRAMES, wandering, stamped).assert(0..0, stamped);
}

#[test]
fn videos_that_state_their_starts_in_whole_seconds_keep_their_times() {
    let taken = |frame| frame as f64 * 0.04;
    for (error, untimed) in [(0.0, 0..0), (1.0, 0..0), (-0.25, 35..70), (3.0, 35..70)] {
        let origin = |frame: usize| {
            let (start, elapsed) =
                if frame < 35 { (0.0, taken(frame)) } else { (1.0 + error, taken(frame - 35)) };
            let time =
                add_seconds(Timestamp::UNIX_EPOCH, START).and_then(|time| add_seconds(time, start + elapsed));
            FrameOrigin { index: frame as u64, time, elapsed: Some(elapsed), ..FrameOrigin::default() }
        };
        CheckedNight::of((0..70).map(origin).collect(), |frame| Some(even(frame))).assert(untimed, taken);
    }
}

#[test]
fn files_whose_starts_jitter_keep_their_times() {
    for (error, untimed) in [(-0.3, 0), (-0.09, 0), (-0.04, 0), (0.03, 0), (0.3, 0), (-0.7, 44), (2.0, 44)] {
        let origin = |frame: usize| {
            let (start, elapsed) =
                (if frame < 256 { 0.0 } else { 10.24 + error }, (frame % 256) as f64 * 0.04);
            let time =
                add_seconds(Timestamp::UNIX_EPOCH, START).and_then(|time| add_seconds(time, start + elapsed));
            FrameOrigin { index: frame as u64, time, elapsed: Some(elapsed), ..FrameOrigin::default() }
        };
        let night = CheckedNight::of((0..300).map(origin).collect(), |frame| Some(even(frame)));
        assert_eq!(night.origins.iter().filter(|origin| origin.time.is_none()).count(), untimed, "{error}");
    }
}

#[test]
fn a_stream_takes_the_machines_new_time_once_its_movers_have_gone() {
    let at = |seconds| add_seconds(Timestamp::UNIX_EPOCH, START + seconds);
    let origin = |frame: usize| FrameOrigin {
        index: frame as u64,
        source: "rtsp://camera/sky".into(),
        time: at(even(frame) - f64::from(frame >= 20) * 30.0),
        steady_time: at(even(frame)),
        ..FrameOrigin::default()
    };
    let night =
        CheckedNight::of((0..FRAMES).map(origin).collect(), |frame| (frame < 25).then(|| even(frame)));
    night.assert(20..25, even);
    assert_eq!(night.origins[25].time, origin(25).time);
}
