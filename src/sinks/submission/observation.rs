//! Which points of a track are fit to submit.

use jiff::{SignedDuration, Timestamp};

use crate::core::frame::{Detection, SkyPosition, Track, TrackMethod};
use crate::core::identity::{KnownObject, ObjectKind};

/// IOD can't tell closer times apart.
const MIN_TIME_STEP: SignedDuration = SignedDuration::from_millis(1);

/// A track as the formats take it.
#[derive(Clone, Default)]
pub struct ObservedTrack {
    /// What tells it from the other unknown objects of its file.
    pub number: u64,
    /// The object whose orbit fits it.
    pub object: Option<KnownObject>,
    /// What the observer calls it, which overrules that.
    pub given_name: Option<String>,
    /// In rising time.
    pub observations: Vec<Observation>,
}

/// A position with its time.
#[derive(Clone, Copy, Default)]
pub struct Observation {
    pub frame: u64,
    pub time: Timestamp,
    pub detection: Detection,
    pub sky: SkyPosition,
    /// In seconds.
    pub exposure: Option<f64>,
    pub is_stacked: bool,
}

/// What the observer must be told of a track.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum TrackNotice {
    #[error("left out, since a lone streak does not show when the object was at either end")]
    LoneStreak,
    #[error(
        "positions are left out, since the frames have no time; \
         `skysift inspect` shows what is read, and `source.start` can give one"
    )]
    NoTime,
    #[error(
        "positions are left out, since the frames have no usable WCS; \
         run with `sky.stars`, `sky.solution` or `sky.solve`"
    )]
    NoPosition,
    #[error("positions are left out, since the frames' times do not rise")]
    Unordered,
    #[error("left out, since a single position would have the whole file rejected")]
    SinglePosition,
    #[error("left out, since the format is not meant for the kind `{kind}`; `export --kind {kind}` takes it", kind = .0.as_str())]
    OtherKind(ObjectKind),
    #[error("left out, since an earlier track has the same name at the same time; reject or rename one")]
    Repeated,
    #[error("written as unknown, since its name is no designation such as {0}")]
    UnusableName(&'static str),
    #[error(
        "written as a new object, with its name as a temporary tag; \
         if it is a known one, name it by its number or designation, such as 5945 or 2024 YR4"
    )]
    TemporaryName,
    #[error("its number is taken for that of a known {}, though its kind is `unknown`", .0.as_str())]
    AmbiguousNumber(ObjectKind),
    #[error(
        "written under another number, since its own would give it the name of another object; \
         to join two tracks, give both the same name"
    )]
    Renumbered,
    #[error("left out, since an earlier unknown track has its object's number; `skysift export` writes both")]
    NumberTaken,
    #[error(
        "left out, since the format has no number left for an unknown object; \
         `skysift export --track` writes it, and `daemon.nightly` starts a file for each night"
    )]
    NoNumberLeft,
    #[error("magnitudes are left out, since the format has no such band or value")]
    UnusableMagnitude,
    #[error("positions are stacked, and many such detections are false; look at each before you submit it")]
    Stacked,
    #[error(
        "stacked positions lack their exposure; run again, with `source.exposure` if the frames state none"
    )]
    NoExposure,
    #[error("station XXX is only for numbered objects with magnitudes, so the file would be rejected")]
    UnfitForNewStation,
    #[error("only pixels are written, since the frames have no usable WCS")]
    Uncalibrated,
}

impl Observation {
    /// The standard error of the position as a whole, in arcseconds.
    pub fn error(&self) -> f64 {
        self.sky.errors[0].hypot(self.sky.errors[1]).into()
    }
}

impl ObservedTrack {
    /// It goes by the track's own number. `notify` is told why points are left out.
    pub fn of(track: &Track, notify: &mut dyn FnMut(TrackNotice)) -> Self {
        // The tables of release 0.1.0 mark only the track.
        let is_all_stacked = track.method == TrackMethod::Stack
            && track.points.iter().all(|point| point.exposure.stacked.is_none());
        let mut placed = Vec::new();
        for point in &track.points {
            match (point.time, point.sky) {
                _ if track.method == TrackMethod::Streak => notify(TrackNotice::LoneStreak),
                (None, _) => notify(TrackNotice::NoTime),
                (_, None) => notify(TrackNotice::NoPosition),
                (Some(time), Some(sky)) => placed.push(Observation {
                    frame: point.frame,
                    time,
                    detection: point.detection,
                    sky: as_tabulated(sky),
                    exposure: point.exposure.seconds,
                    is_stacked: is_all_stacked || point.exposure.stacked.is_some(),
                }),
            }
        }
        let mut observations = longest_rising(&placed);
        if observations.len() < placed.len() {
            notify(TrackNotice::Unordered);
            // One time for every frame is that of none of them.
            if observations.len() == 1 {
                observations.clear();
            }
        }
        Self { number: track.id, object: track.identity.object.clone(), given_name: None, observations }
    }

    /// With at most `count` observations, evenly spaced from the first to the last. Each is the best near its place.
    pub fn thinned(&self, count: Option<usize>) -> Self {
        let all = &self.observations;
        let Some(count) = count.filter(|&count| (2..all.len()).contains(&count)) else { return self.clone() };
        let (last, steps) = (all.len() - 1, count - 1);
        let tolerance = last / (4 * steps);
        let best_near = |step: usize| {
            let place = step * last / steps;
            let near = &all[place.saturating_sub(tolerance)..=last.min(place + tolerance)];
            near.iter().copied().min_by(|a, b| a.error().total_cmp(&b.error()))
        };
        Self { observations: (0..count).filter_map(best_near).collect(), ..self.clone() }
    }
}

/// With the digits of `points.csv`, so that a sink and an export choose and round alike.
fn as_tabulated(mut sky: SkyPosition) -> SkyPosition {
    let rounded = |value: f32| ((f64::from(value) * 1e3).round() / 1e3) as f32;
    sky.errors = sky.errors.map(rounded);
    if let Some(magnitude) = &mut sky.magnitude {
        (magnitude.value, magnitude.error) = (rounded(magnitude.value), rounded(magnitude.error));
    }
    [sky.ra, sky.dec] = sky.rounded();
    sky
}

/// As many as can be kept, so that one wrong time costs only its own point.
fn longest_rising(observations: &[Observation]) -> Vec<Observation> {
    // `lasts[n]` is the earliest observation that ends a rising run of n + 1; `before` links each run backward.
    let (mut lasts, mut before) = (Vec::<usize>::new(), Vec::new());
    for (index, Observation { time, .. }) in observations.iter().enumerate() {
        let length =
            lasts.partition_point(|&last| time.duration_since(observations[last].time) >= MIN_TIME_STEP);
        before.push(lasts[..length].last().copied());
        match lasts.get_mut(length) {
            Some(last) if *time < observations[*last].time => *last = index,
            Some(_) => {}
            None => lasts.push(index),
        }
    }
    let run = std::iter::successors(lasts.last().copied(), |&index| before[index]);
    let mut rising: Vec<Observation> = run.map(|index| observations[index]).collect();
    rising.reverse();
    rising
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::frame::TrackPoint;

    /// It moves a degree in each second.
    fn observed(method: TrackMethod, seconds: &[i64]) -> (ObservedTrack, Option<TrackNotice>) {
        let point = |&second: &i64| TrackPoint {
            frame: 0,
            exposure: Default::default(),
            errors: None,
            time: Timestamp::from_second(second).ok(),
            detection: Detection::default(),
            sky: Some(SkyPosition { ra: second as f64, errors: [4.0, 4.2], ..SkyPosition::default() }),
        };
        let track = Track {
            id: 1,
            points: seconds.iter().map(point).collect(),
            velocity: [0.0; 2],
            snr: 9.0,
            method,
            cutouts: Vec::new(),
            identity: Default::default(),
        };
        let mut told = None;
        (ObservedTrack::of(&track, &mut |notice| told = Some(notice)), told)
    }

    fn seconds_of(track: &ObservedTrack) -> Vec<i64> {
        track.observations.iter().map(|one| one.time.as_second()).collect()
    }

    #[test]
    fn few_positions_are_far_apart_and_avoid_a_bad_one() {
        let (mut track, _) = observed(TrackMethod::Link, &Vec::from_iter(0..41));
        track.observations[0].sky.errors = [30.0; 2];
        let chosen = seconds_of(&track.thinned(Some(3)));
        assert!(chosen.len() == 3 && (1..=5).contains(&chosen[0]) && chosen[2] >= 35, "{chosen:?}");
        for count in 2..50 {
            let chosen = seconds_of(&track.thinned(Some(count)));
            assert!(chosen.len() == count.min(41) && chosen.is_sorted_by(|a, b| a < b));
        }
    }

    #[test]
    fn a_wrong_time_costs_only_its_own_point() {
        let kept = |method, seconds: &[i64]| {
            let (track, notice) = observed(method, seconds);
            (seconds_of(&track), notice)
        };
        let unordered = Some(TrackNotice::Unordered);
        assert_eq!(kept(TrackMethod::Link, &[1, 2, 3]), (vec![1, 2, 3], None));
        assert_eq!(kept(TrackMethod::Link, &[80, 2, 3, 4]), (vec![2, 3, 4], unordered));
        assert_eq!(kept(TrackMethod::Link, &[1, 2, 80, 4, 5, 0, 7, 7]), (vec![1, 2, 4, 5, 7], unordered));
        assert_eq!(kept(TrackMethod::Link, &[1, 1, 1]), (vec![], unordered));
        assert_eq!(kept(TrackMethod::Streak, &[1, 2]), (vec![], Some(TrackNotice::LoneStreak)));
    }
}
