//! Follows the known objects through a camera's field.

use std::collections::{HashMap, HashSet};
use std::mem;

use rayon::prelude::*;

use crate::core::field::FieldSpan;
use crate::core::identity::{ObjectKind, PredictedPass};
use crate::core::statistics::evenly_spaced;
use crate::core::wcs::{ra_dec, toward};
use crate::formats::time::add_seconds;
use crate::orbits::{Ephemeris, Observer, Orbit, Prediction, ViewCone};

/// An object is looked at whenever it may have moved by this share of the field's radius.
const STEP_SHARE: f64 = 0.05;
const MIN_STEP_SECONDS: f64 = 1e-3;
/// The halvings that find when it crosses the field's edge.
const EDGE_STEPS: usize = 10;
const PATH_POINTS: usize = 12;
/// An asteroid is listed down to this many magnitudes below the frames' limit, which stacking may reach.
const STACKED_DEPTH: f64 = 2.5;
/// A satellite that is in the field before and after a gap of up to these seconds is on the same pass.
const MAX_GAP_SECONDS: f64 = 600.0;

/// An object in the field.
#[derive(Clone, Copy)]
pub struct PathPoint {
    /// Since the span's start.
    pub seconds: f64,
    pub seen: Prediction,
    pub among_stars: [f64; 2],
}

/// The passes through some spans of one sequence, in order of time.
pub fn through(spans: &[FieldSpan], ephemeris: &mut Ephemeris) -> Vec<PredictedPass> {
    let mut passes: Vec<PredictedPass> = Vec::new();
    // By their objects, the passes that lasted to the end of the span before.
    let mut unfinished = HashMap::new();
    for span in spans {
        let mut lasting = HashMap::new();
        for mut pass in
            follow_orbits(span, ephemeris, |orbit, path| pass_of(span, orbit, path)).unwrap_or_default()
        {
            let (key, is_lasting) = (pass.object.key(), pass.times[1] == span.times[1]);
            let goes_on = |earlier: &usize| {
                let gap = pass.times[0].duration_since(passes[*earlier].times[1]).as_secs_f64();
                pass.times[0] == span.times[0] && (gap <= MAX_GAP_SECONDS || key.0 == ObjectKind::Asteroid)
            };
            let place = match unfinished.get(&key).copied().filter(goes_on) {
                Some(earlier) => {
                    let joined = &mut passes[earlier];
                    (joined.times[1], joined.is_sunlit) =
                        (pass.times[1], joined.is_sunlit.max(pass.is_sunlit));
                    joined.path.append(&mut pass.path);
                    earlier
                }
                None => {
                    passes.push(pass);
                    passes.len() - 1
                }
            };
            lasting.extend(is_lasting.then_some((key, place)));
        }
        unfinished = lasting;
    }
    for pass in &mut passes {
        pass.path = evenly_spaced(&pass.path, PATH_POINTS).copied().collect();
    }
    passes.sort_by_key(|pass| pass.times[0]);
    passes
}

/// What `convert` makes of each stretch for which an object is in the field, unless that is far too faint.
pub fn follow_orbits<T: Send>(
    span: &FieldSpan,
    ephemeris: &mut Ephemeris,
    convert: impl Fn(&Orbit, &[PathPoint]) -> Option<T> + Sync,
) -> Option<Vec<T>> {
    let (start, duration) = (Observer::new(span.times[0], span.site)?, span.seconds());
    let cone = ViewCone::new(toward(span.ra_dec), span.radius.to_radians());
    let mut orbits = ephemeris.near(&start.after(0.5 * duration)?, &cone, 0.5 * duration);
    // Two files may list one asteroid.
    let mut seen = HashSet::new();
    orbits.retain(|orbit| seen.insert(orbit.object().key()));
    let follow = |orbit: &Orbit| {
        let walk = FieldWalk { span, start: &start, cone: &cone, orbit };
        let is_too_faint = |point: &PathPoint| {
            let magnitudes = point.seen.magnitude.zip(span.limiting_magnitude);
            magnitudes.is_some_and(|(own, limit)| f64::from(own) > limit + STACKED_DEPTH)
        };
        let paths = walk.paths().into_iter().filter(|path| !path.first().is_some_and(is_too_faint));
        Vec::from_iter(paths.filter_map(|path| convert(orbit, &path)))
    };
    Some(orbits.par_iter().flat_map_iter(follow).collect())
}

/// One orbit against one span.
struct FieldWalk<'a> {
    span: &'a FieldSpan,
    start: &'a Observer,
    /// It holds the field throughout.
    cone: &'a ViewCone,
    orbit: &'a Orbit,
}

impl FieldWalk<'_> {
    fn predict(&self, seconds: f64) -> Option<Prediction> {
        self.orbit.predict(&self.start.after(seconds)?, 0.0)
    }

    fn in_field(&self, seconds: f64, seen: Prediction) -> Option<PathPoint> {
        let among_stars = self.span.locate(&seen.direction, seconds).filter(|_| seen.is_above_horizon)?;
        Some(PathPoint { seconds, seen, among_stars })
    }

    /// Each stretch for which the object is in the field.
    fn paths(&self) -> Vec<Vec<PathPoint>> {
        let (mut paths, mut path) = (Vec::new(), Vec::<PathPoint>::new());
        let (mut seconds, mut before, duration) = (0.0, 0.0, self.span.seconds());
        while let Some(seen) = self.predict(seconds) {
            match (self.in_field(seconds, seen), path.last().copied()) {
                (Some(point), None) if seconds > 0.0 => path.extend([self.edge(point, before), point]),
                (Some(point), _) => path.push(point),
                (None, Some(last)) => {
                    path.push(self.edge(last, seconds));
                    paths.push(mem::take(&mut path));
                }
                (None, None) => {}
            }
            if seconds >= duration {
                break;
            }
            let stride = STEP_SHARE * self.span.radius.to_radians() * seen.distance;
            // A field that moves may also sweep over an object that hardly does.
            let step = (stride / seen.top_speed).min(STEP_SHARE * duration)
                + seen.distance_to(self.cone) / seen.top_speed;
            (before, seconds) = (seconds, (seconds + step.max(MIN_STEP_SECONDS)).min(duration));
        }
        paths.extend((!path.is_empty()).then_some(path));
        paths
    }

    /// The point in the field that is nearest to a time at which the object is `outside`.
    fn edge(&self, inside: PathPoint, outside: f64) -> PathPoint {
        let halve = |(inside, outside): (PathPoint, f64), _| {
            let middle = 0.5 * (inside.seconds + outside);
            let point = self.predict(middle).and_then(|seen| self.in_field(middle, seen));
            point.map_or((inside, middle), |point| (point, outside))
        };
        (0..EDGE_STEPS).fold((inside, outside), halve).0
    }
}

fn pass_of(span: &FieldSpan, orbit: &Orbit, path: &[PathPoint]) -> Option<PredictedPass> {
    let (first, last) = (path.first()?, path.last()?);
    Some(PredictedPass {
        sequence: span.sequence,
        object: orbit.object(),
        times: [
            add_seconds(span.times[0], first.seconds)?,
            add_seconds(span.times[1], last.seconds - span.seconds())?,
        ],
        ra_dec: ra_dec(&first.seen.direction),
        magnitude: first.seen.magnitude,
        is_sunlit: path.iter().map(|point| point.seen.is_sunlit).max()?,
        path: evenly_spaced(path, PATH_POINTS).map(|point| point.among_stars).collect(),
    })
}
