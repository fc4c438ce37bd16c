//! Keeps the solutions of the frames that tracks may still hold, and puts tracks on the sky.

use std::collections::VecDeque;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sofars::consts::DR2AS;
use sofars::vm::{pdp, pmp, sepp};
use tracing::warn;

use super::config::{Config, SolvedFrameId, SuppliedSolution};
use super::remark::AstrometryWarning;
use super::scatter::{self, SkyMeasurement};
use super::view::{FrameGeometry, HeaderSolution, SolvedFrame};
use crate::core::frame::{FrameRecord, Track, TrackPoint};
use crate::core::wcs::{SkyDirection, Wcs, angles, compass};

/// Times that differ by less than this are those of one frame.
const SAME_TIME: SignedDuration = SignedDuration::from_millis(1);

/// Sees every record, and gives the points of tracks their sky positions.
#[derive(Default, Serialize, Deserialize)]
pub struct Astrometry {
    /// Both in frame order.
    views: VecDeque<FrameGeometry>,
    solutions: VecDeque<SolvedFrame>,
    #[serde(skip)]
    config: Config,
    #[serde(skip)]
    said: Vec<AstrometryWarning>,
}

impl Astrometry {
    /// Gives a new or a restored one its options.
    pub fn with(self, config: &Config) -> Self {
        Self { config: config.clone(), ..self }
    }

    /// Takes every record, in frame order.
    pub fn observe(&mut self, record: &FrameRecord) {
        let Some(mut view) = FrameGeometry::of(record) else { return };
        match (&self.config.given, &record.origin.wcs) {
            (Some(given), _) if self.solutions.is_empty() => self.solutions.extend(self.adopt(given, view)),
            (Some(_), _) | (None, None) => {}
            (None, Some(Ok(wcs))) => view.claim = self.hear(wcs, view),
            (None, Some(Err(reason))) => {
                if self.is_news(AstrometryWarning::Unsupported) {
                    warn!("{}: {}: {reason}", AstrometryWarning::Unsupported, record.origin.source);
                }
                view.claim = HeaderSolution::Unsupported;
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
    pub fn locate(&self, track: &mut Track) -> Option<AstrometryWarning> {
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
    fn adopt(
        &self,
        SuppliedSolution { wcs, shape, owner }: &SuppliedSolution,
        view: FrameGeometry,
    ) -> Option<SolvedFrame> {
        let is_at = |time: Timestamp| view.time.is_some_and(|own| own.duration_since(time).abs() < SAME_TIME);
        let time = match *owner {
            SolvedFrameId::Time(time) if self.config.is_fixed() || is_at(time) => Some(time),
            SolvedFrameId::Frame(frame) if frame == view.frame => view.time,
            _ => return None,
        };
        Some(SolvedFrame {
            view: FrameGeometry { time, shape: shape.unwrap_or(view.shape), ..view },
            wcs: wcs.clone(),
        })
    }

    /// Takes in a frame's own solution. Capture programs may go on writing one that no longer holds.
    fn hear(&mut self, wcs: &Wcs, view: FrameGeometry) -> HeaderSolution {
        if let Some(earlier) = self.solutions.back().filter(|earlier| earlier.wcs == *wcs) {
            if self.config.carries_repeats() {
                return HeaderSolution::Silent;
            }
            if earlier.view.sequence == view.sequence {
                if self.config.is_fixed() || earlier.has_moved_in(&view) {
                    self.say(AstrometryWarning::Stale);
                }
                return HeaderSolution::Latest;
            }
            self.say(AstrometryWarning::Inherited);
        }
        self.solutions.push_back(SolvedFrame { view, wcs: wcs.clone() });
        HeaderSolution::Latest
    }

    /// The latest solution that can serve a frame, or else the next.
    fn solution_for(&self, view: &FrameGeometry) -> Result<&SolvedFrame, Option<AstrometryWarning>> {
        let serves = |solved: &&SolvedFrame| self.config.is_fixed() || solved.view.sequence == view.sequence;
        let next = self.solutions.partition_point(|solved| solved.view.frame <= view.frame);
        let mut neighbours = self.solutions.range(next.saturating_sub(1)..).take(2).filter(serves);
        match neighbours.find(|solved| solved.view.shape == view.shape) {
            Some(solved) => Ok(solved),
            None if self.solutions.is_empty() => {
                Err(self.config.given.as_ref().and(Some(AstrometryWarning::OwnerUnseen)))
            }
            None if self.solutions.iter().any(|solved| serves(&solved)) => {
                Err(Some(AstrometryWarning::OtherShape))
            }
            None => Err(Some(AstrometryWarning::OtherSequence)),
        }
    }

    /// Fails without a remark where there is nothing to add: most frames have no WCS, and need none.
    fn fix(
        &self,
        slot: usize,
        point: &TrackPoint,
        whole_streak: f64,
    ) -> Result<SkyMeasurement, Option<AstrometryWarning>> {
        let found = self.views.binary_search_by_key(&point.frame, |view| view.frame).map_err(|_| None)?;
        let view =
            Some(&self.views[found]).filter(|view| view.claim != HeaderSolution::Unsupported).ok_or(None)?;
        let solved = self.solution_for(view)?;
        // As points.csv has it, so that each row agrees with itself at any pixel scale.
        let place =
            [point.detection.x, point.detection.y].map(|pixels| (f64::from(pixels) * 1e3).round() / 1e3);
        let places = [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]].map(|[x, y]| [place[0] + x, place[1] + y]);
        let stated = || places.map(|place| solved.wcs.direction(place));
        let ([direction, beside @ ..], doubt) = match view.claim {
            HeaderSolution::Latest if solved.view.frame == view.frame => (stated(), 0.0),
            // A repeated one may be stale, by as much as carrying would change it.
            HeaderSolution::Latest => {
                let (stated, carried) = (stated(), self.carried(solved, view, places)?);
                (stated, DR2AS * sepp(&stated[0], &carried[0]))
            }
            _ => (self.carried(solved, view, places)?, 0.0),
        };
        let steps = beside.map(|beside| pmp(&beside, &direction));
        let scale = compass(angles(&direction)).map(|way| steps.map(|step| DR2AS * pdp(&way, &step)));
        // An absurd header may overflow.
        if !scale.as_flattened().iter().map(|part| part.abs()).sum::<f64>().is_normal() {
            return Err(Some(AstrometryWarning::Unsupported));
        }
        let bias = f64::hypot(doubt, self.config.solution_error.unwrap_or(solved.wcs.error));
        let variances = scatter::expected(&point.detection, view.star_sigma.into(), whole_streak, scale);
        Ok(SkyMeasurement { slot, direction, scale, variances, bias })
    }

    fn carried(
        &self,
        solved: &SolvedFrame,
        view: &FrameGeometry,
        places: [[f64; 2]; 3],
    ) -> Result<[SkyDirection; 3], AstrometryWarning> {
        if self.config.is_fixed() {
            return Ok(places.map(solved.by_the_earth(view)?));
        }
        let [first, second, third] = places.map(|place| solved.by_the_stars(view, place));
        Ok([first?, second?, third?])
    }

    fn is_news(&mut self, remark: AstrometryWarning) -> bool {
        let is_news = !self.said.contains(&remark);
        self.said.extend(is_news.then_some(remark));
        is_news
    }

    fn say(&mut self, remark: AstrometryWarning) {
        if self.is_news(remark) {
            warn!("{remark}");
        }
    }

    #[cfg(test)]
    pub(super) fn kept(&self) -> usize {
        self.views.len() + self.solutions.len()
    }
}
