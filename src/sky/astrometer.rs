//! Keeps the solutions of the frames that tracks may still hold, and puts tracks on the sky.

use std::collections::VecDeque;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sofars::consts::DR2AS;
use sofars::vm::{pdp, pmp, sepp};
use tracing::warn;

use super::config::{Config, Given, Owner};
use super::remark::Remark;
use super::scatter::{self, Fix};
use super::view::{Claim, Solved, View};
use crate::frame::{Point, Record, Track};
use crate::wcs::{Direction, Wcs, angles, compass};

/// Times that differ by less than this are those of one frame.
const SAME_TIME: SignedDuration = SignedDuration::from_millis(1);

/// Sees every record, and gives the points of tracks their sky positions.
#[derive(Default, Serialize, Deserialize)]
pub struct Astrometer {
    /// Both in frame order.
    views: VecDeque<View>,
    solutions: VecDeque<Solved>,
    #[serde(skip)]
    config: Config,
    #[serde(skip)]
    said: Vec<Remark>,
}

impl Astrometer {
    /// Gives a new or a restored one its options.
    pub fn with(self, config: &Config) -> Self {
        Self { config: config.clone(), ..self }
    }

    /// Takes every record, in frame order.
    pub fn observe(&mut self, record: &Record) {
        let Some(mut view) = View::of(record) else { return };
        match (&self.config.given, &record.origin.wcs) {
            (Some(given), _) if self.solutions.is_empty() => self.solutions.extend(self.adopt(given, view)),
            (Some(_), _) | (None, None) => {}
            (None, Some(Ok(wcs))) => view.claim = self.hear(wcs, view),
            (None, Some(Err(reason))) => {
                if self.is_news(Remark::Unsupported) {
                    warn!("{}: {}: {reason}", Remark::Unsupported, record.origin.source);
                }
                view.claim = Claim::Unsupported;
            }
        }
        self.views.push_back(view);
    }

    /// Lets go of what only the frames before `horizon` need.
    pub fn forget(&mut self, horizon: u64) {
        self.views.drain(..self.views.partition_point(|view| view.frame < horizon));
        let passed = self.solutions.partition_point(|solved| solved.view.frame <= horizon);
        self.solutions.drain(..passed.saturating_sub(1));
    }

    /// Fills in the points that have a solution, and returns why the others have none.
    pub fn locate(&self, track: &mut Track) -> Option<Remark> {
        let (mut fixes, mut remark) = (Vec::new(), None);
        let longest = scatter::whole_streak(&track.points);
        for (slot, point) in track.points.iter().enumerate() {
            match self.fix(slot, point, longest) {
                Ok(fix) => fixes.push(fix),
                Err(reason) => remark = remark.or(reason),
            }
        }
        scatter::place(&fixes, &mut track.points);
        remark
    }

    /// The same for a track that is final: the reason goes to the log.
    pub fn report(&mut self, track: &mut Track) {
        self.locate(track).into_iter().for_each(|remark| self.say(remark));
    }

    /// The given solution, once its frame has come. A fixed camera's needs only its time.
    fn adopt(&self, Given { wcs, shape, owner }: &Given, view: View) -> Option<Solved> {
        let is_at = |time: Timestamp| view.time.is_some_and(|own| own.duration_since(time).abs() < SAME_TIME);
        let time = match *owner {
            Owner::Time(time) if self.config.is_fixed() || is_at(time) => Some(time),
            Owner::Frame(frame) if frame == view.frame => view.time,
            _ => return None,
        };
        Some(Solved { view: View { time, shape: shape.unwrap_or(view.shape), ..view }, wcs: wcs.clone() })
    }

    /// Takes in a frame's own solution. Capture programs may go on writing one that no longer holds.
    fn hear(&mut self, wcs: &Wcs, view: View) -> Claim {
        if let Some(earlier) = self.solutions.back().filter(|earlier| earlier.wcs == *wcs) {
            if self.config.carries_repeats() {
                return Claim::Silent;
            }
            if earlier.view.sequence == view.sequence {
                if self.config.is_fixed() || earlier.has_moved_in(&view) {
                    self.say(Remark::Stale);
                }
                return Claim::Latest;
            }
            self.say(Remark::Inherited);
        }
        self.solutions.push_back(Solved { view, wcs: wcs.clone() });
        Claim::Latest
    }

    /// The latest solution that can serve a frame, or else the next.
    fn solution_for(&self, view: &View) -> Result<&Solved, Option<Remark>> {
        let serves = |solved: &&Solved| self.config.is_fixed() || solved.view.sequence == view.sequence;
        let next = self.solutions.partition_point(|solved| solved.view.frame <= view.frame);
        let mut neighbours = self.solutions.range(next.saturating_sub(1)..).take(2).filter(serves);
        match neighbours.find(|solved| solved.view.shape == view.shape) {
            Some(solved) => Ok(solved),
            None if self.solutions.is_empty() => {
                Err(self.config.given.as_ref().and(Some(Remark::OwnerUnseen)))
            }
            None if self.solutions.iter().any(|solved| serves(&solved)) => Err(Some(Remark::OtherShape)),
            None => Err(Some(Remark::OtherSequence)),
        }
    }

    /// Fails without a remark where there is nothing to add: most frames have no WCS, and need none.
    fn fix(&self, slot: usize, point: &Point, whole_streak: f64) -> Result<Fix, Option<Remark>> {
        let found = self.views.binary_search_by_key(&point.frame, |view| view.frame).map_err(|_| None)?;
        let view = Some(&self.views[found]).filter(|view| view.claim != Claim::Unsupported).ok_or(None)?;
        let solved = self.solution_for(view)?;
        // As points.csv has it, so that each row agrees with itself at any pixel scale.
        let place =
            [point.detection.x, point.detection.y].map(|pixels| (f64::from(pixels) * 1e3).round() / 1e3);
        let places = [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]].map(|[x, y]| [place[0] + x, place[1] + y]);
        let stated = || places.map(|place| solved.wcs.direction(place));
        let ([direction, beside @ ..], doubt) = match view.claim {
            Claim::Latest if solved.view.frame == view.frame => (stated(), 0.0),
            // A repeated one may be stale, by as much as carrying would change it.
            Claim::Latest => {
                let (stated, carried) = (stated(), self.carried(solved, view, places)?);
                (stated, DR2AS * sepp(&stated[0], &carried[0]))
            }
            _ => (self.carried(solved, view, places)?, 0.0),
        };
        let steps = beside.map(|beside| pmp(&beside, &direction));
        let scale = compass(angles(&direction)).map(|way| steps.map(|step| DR2AS * pdp(&way, &step)));
        // An absurd header may overflow.
        if !scale.as_flattened().iter().map(|part| part.abs()).sum::<f64>().is_normal() {
            return Err(Some(Remark::Unsupported));
        }
        let bias = f64::hypot(doubt, self.config.solution_error.unwrap_or(solved.wcs.error));
        let variances = scatter::expected(&point.detection, view.star_sigma.into(), whole_streak, scale);
        Ok(Fix { slot, direction, scale, variances, bias })
    }

    fn carried(&self, solved: &Solved, view: &View, places: [[f64; 2]; 3]) -> Result<[Direction; 3], Remark> {
        if self.config.is_fixed() {
            return Ok(places.map(solved.by_the_earth(view)?));
        }
        let [first, second, third] = places.map(|place| solved.by_the_stars(view, place));
        Ok([first?, second?, third?])
    }

    fn is_news(&mut self, remark: Remark) -> bool {
        let is_news = !self.said.contains(&remark);
        self.said.extend(is_news.then_some(remark));
        is_news
    }

    fn say(&mut self, remark: Remark) {
        if self.is_news(remark) {
            warn!("{remark}");
        }
    }

    #[cfg(test)]
    pub(super) fn kept(&self) -> usize {
        self.views.len() + self.solutions.len()
    }
}
