//! Ties a stream's timestamps to the machine's clock.
//!
//! A frame's lag is its arrival less its timestamp. The network only ever adds to it, so the least lag of
//! the last few seconds is the true one. It wanders as the two clocks drift apart, and is followed gently.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};

use crate::formats::time::add_seconds;

/// The least lag is taken over the current period and the one before. All these constants are seconds.
const PERIOD: f64 = 5.0;
/// The time constant with which a change of the least lag is followed.
const RESPONSE_TIME: f64 = 5.0;
/// A larger change is a jump of either clock, and is followed at once.
const MAX_DRIFT: f64 = 0.25;
/// Frames that piled up while the stream was opened come in a burst. That is over when the least lag has
/// not fallen by `MIN_FALL` for `STEADY_TIME`, or at the latest after `MAX_START_TIME`.
const MIN_FALL: f64 = 0.01;
const STEADY_TIME: f64 = 0.3;
const MAX_START_TIME: f64 = 3.0;

/// A longer step of the timestamps is a restart.
const MAX_STEP: f64 = 3600.0;

/// The machine's clock, as a steady time that never steps and the time of day's offset from it.
pub struct MachineClock {
    start: (Instant, Timestamp),
    offset: SignedDuration,
}

impl MachineClock {
    /// The time of day has stepped when its offset changes by more than this.
    const MIN_STEP: Duration = Duration::from_millis(10);

    pub fn start() -> Self {
        Self { start: (Instant::now(), Timestamp::now()), offset: SignedDuration::ZERO }
    }

    /// The steady time now.
    pub fn now(&mut self) -> Timestamp {
        self.read(Instant::now(), Timestamp::now(), Instant::now())
    }

    pub fn time_of_day(&self, steady: Timestamp) -> Option<Timestamp> {
        steady.checked_add(self.offset).ok()
    }

    /// The steady time `before` the `time_of_day` was read. The thread may have been held up until `after`.
    fn read(&mut self, before: Instant, time_of_day: Timestamp, after: Instant) -> Timestamp {
        let steady = self.start.1 + (before - self.start.0);
        let offset = time_of_day.duration_since(steady);
        if after - before < Self::MIN_STEP / 2 && (offset - self.offset).unsigned_abs() > Self::MIN_STEP {
            self.offset = offset;
        }
        steady
    }
}

/// The clock of one connection. Its times are steady ones.
pub struct StreamClock {
    /// Arrivals are counted from this one.
    first_arrival: Timestamp,
    /// The lag by which frames are dated.
    lag: f64,
    least_lags: [f64; 2],
    /// The timestamps at which the current period began, and of the last frame.
    period_start: f64,
    last_stamp: f64,
    /// From the frame before the last to the last.
    last_step: f64,
    /// The arrival and the lag at the last fall, until the first burst is over.
    last_fall: Option<(f64, f64)>,
}

impl StreamClock {
    pub fn new(first_arrival: Timestamp) -> Self {
        let (unknown, last_fall) = (f64::INFINITY, Some((0.0, f64::INFINITY)));
        Self {
            first_arrival,
            lag: unknown,
            least_lags: [unknown; 2],
            period_start: 0.0,
            last_stamp: unknown,
            last_step: 0.0,
            last_fall,
        }
    }

    /// Whether frames now come as they are taken, so that they can be dated.
    pub fn is_steady(&self) -> bool {
        self.last_fall.is_none()
    }

    /// When a frame with the timestamp `stamp`, in seconds, would have come without any delay in the network.
    pub fn date(&mut self, stamp: f64, arrival: Timestamp) -> Option<Timestamp> {
        let arrival = arrival.duration_since(self.first_arrival).as_secs_f64();
        let mut step = stamp - std::mem::replace(&mut self.last_stamp, stamp);
        if !(0.0..MAX_STEP).contains(&step) {
            self.restart(stamp, step, arrival);
            step = self.last_step;
        }
        self.last_step = step;
        let least = self.least_lag(stamp, arrival - stamp);
        if (least - self.lag).abs() > MAX_DRIFT || !self.is_steady() {
            self.lag = least;
        }
        self.lag += (least - self.lag) * (step / RESPONSE_TIME).clamp(0.0, 1.0);
        self.last_fall = self.last_fall.and_then(|(when, lag)| match least < lag - MIN_FALL {
            _ if !(0.0..MAX_START_TIME).contains(&arrival) => None,
            true => Some((arrival, least)),
            false => (arrival - when < STEADY_TIME).then_some((when, lag)),
        });
        add_seconds(self.first_arrival, stamp + self.lag)
    }

    /// Takes up timestamps that start anew at `stamp`. Unless that frame comes late, it follows the last as usual.
    fn restart(&mut self, stamp: f64, step: f64, arrival: f64) {
        let shift = self.last_step - step;
        let lag = self.lag + shift;
        self.period_start = stamp;
        if arrival - stamp - lag <= MAX_DRIFT && lag.is_finite() {
            (self.lag, self.least_lags) = (lag, self.least_lags.map(|least| least + shift));
        } else {
            (self.lag, self.least_lags) = (arrival - stamp, [f64::INFINITY; 2]);
        }
    }

    fn least_lag(&mut self, stamp: f64, lag: f64) -> f64 {
        if stamp - self.period_start >= PERIOD {
            (self.least_lags, self.period_start) = ([self.least_lags[1], lag], stamp);
        }
        self.least_lags[1] = self.least_lags[1].min(lag);
        self.least_lags[0].min(self.least_lags[1])
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_pcg::Pcg64;

    use super::*;

    /// The error in seconds of each steady frame's date, at 25 frames a second. `delays` gives a frame's
    /// timestamp and its arrival from the time when it was taken.
    fn errors(seconds: u32, mut delays: impl FnMut(f64) -> (f64, f64)) -> Vec<(f64, f64)> {
        let at = |seconds| add_seconds(Timestamp::UNIX_EPOCH, seconds).unwrap();
        let mut clock = None;
        let error = |frame| {
            let taken = f64::from(frame) / 25.0;
            let (stamp, arrival) = delays(taken);
            let clock = clock.get_or_insert(StreamClock::new(at(arrival)));
            let date = clock.date(stamp, at(arrival)).unwrap();
            clock.is_steady().then(|| (taken, date.duration_since(at(taken)).as_secs_f64()))
        };
        (0..25 * seconds).filter_map(error).collect()
    }

    #[test]
    fn neither_jitter_nor_drift_nor_the_first_burst_shows() {
        for rate in [1.0, 1.001, 0.999] {
            let (mut random, mut arrival) = (Pcg64::seed_from_u64(1), 2.0_f64);
            let errors = errors(3600, |taken| {
                let stall = if taken % 100.0 > 97.0 { 100.0 - taken % 100.0 } else { 0.0 };
                arrival = arrival.max(taken + stall + 0.06 * random.random::<f64>().powi(2));
                (taken * rate, arrival)
            });
            assert!(errors[0].0 < 3.0, "{:?}", errors[0]);
            assert!(errors.iter().all(|(_, error)| error.abs() < 0.02), "{rate}");
            assert!(errors.windows(2).all(|pair| (pair[1].1 - pair[0].1).abs() < 2e-4), "{rate}");
        }
    }

    #[test]
    fn timestamps_that_restart_leave_the_dates_even() {
        for jump in [-0.2, -22.0, 95_421.7] {
            // The frames after the restart are held up.
            let arrival = |taken: f64| if taken > 22.0 { taken.max(22.2) } else { taken };
            let errors = errors(60, |taken| (taken + if taken > 22.0 { jump } else { 0.0 }, arrival(taken)));
            assert!(errors.iter().all(|(_, error)| error.abs() < 1e-6), "{jump}");
        }
    }

    #[test]
    fn a_step_of_the_time_of_day_moves_only_the_offset() {
        let mut clock = MachineClock::start();
        let (instant, start) = clock.start;
        let mut read = |milliseconds: u64, step: i64, held_up: u64| {
            let [since, held_up] = [milliseconds, held_up].map(Duration::from_millis);
            let time_of_day = start + since + held_up + SignedDuration::from_secs(step);
            let steady = clock.read(instant + since, time_of_day, instant + since + held_up);
            [steady, clock.time_of_day(steady).unwrap()].map(|time| time.duration_since(start).as_millis())
        };
        assert_eq!(read(40, 0, 0), [40, 40]);
        assert_eq!(read(80, 0, 30), [80, 80]);
        assert_eq!(read(120, -30, 0), [120, -29_880]);
        assert_eq!(read(160, -30, 0), [160, -29_840]);
    }

    #[test]
    fn a_jump_of_the_timestamps_does_not_move_the_dates() {
        for jump in [-1000.0, 1000.0] {
            let errors = errors(60, |taken| (taken + if taken > 22.0 { jump } else { 0.0 }, taken));
            assert!(errors.iter().all(|(_, error)| error.abs() < 1e-6), "{jump}");
        }
        let paused = errors(60, |taken| (taken, taken + if taken > 22.0 { 3.0 } else { 0.0 }));
        assert!(paused.iter().all(|&(taken, error)| taken < 33.0 || (error - 3.0).abs() < 1e-6));
    }
}
