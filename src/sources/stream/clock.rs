//! Ties a stream's timestamps to the wall clock.
//!
//! A frame's lag is its arrival less its timestamp. The network only ever adds to it, so the least lag of
//! the last few seconds is the true one. It wanders as the two clocks drift apart, and is followed gently.

use jiff::Timestamp;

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

/// The clock of one connection.
pub struct StreamClock {
    /// Arrivals are counted from this one.
    first_arrival: Timestamp,
    /// The lag by which frames are dated.
    lag: f64,
    least_lags: [f64; 2],
    /// The timestamps at which the current period began, and of the last frame.
    period_start: f64,
    last_stamp: f64,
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
        let step = stamp - std::mem::replace(&mut self.last_stamp, stamp);
        if step < -MAX_DRIFT {
            (self.least_lags, self.period_start) = ([f64::INFINITY; 2], stamp);
        }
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
    fn a_jump_of_the_timestamps_does_not_move_the_dates() {
        for jump in [-1000.0, 1000.0] {
            let errors = errors(60, |taken| (taken + if taken > 22.0 { jump } else { 0.0 }, taken));
            assert!(errors.iter().all(|(_, error)| error.abs() < 1e-6), "{jump}");
        }
        let paused = errors(60, |taken| (taken, taken + if taken > 22.0 { 3.0 } else { 0.0 }));
        assert!(paused.iter().all(|&(taken, error)| taken < 33.0 || (error - 3.0).abs() < 1e-6));
    }
}
