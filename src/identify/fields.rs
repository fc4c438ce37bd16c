//! Notes where on the sky the camera looked, as spans of frames over which the field moved evenly.

use std::array::from_fn;
use std::mem;

use serde::{Deserialize, Serialize};

use crate::core::field::{FieldSample, FieldSpan};
use crate::core::frame::FrameRecord;
use crate::formats::time::add_seconds;
use crate::sky::{Astrometry, FrameGeometry};

/// A span ends once it has both these frames and these seconds, or else at the most seconds.
const SPAN_FRAMES: u64 = 32;
const SPAN_SECONDS: f64 = 300.0;
const MAX_SPAN_SECONDS: f64 = 3600.0;
/// It also ends before the stars have moved by this share of the frame, and at a gap of these seconds.
const MAX_DRIFT: f64 = 0.25;
const MAX_GAP_SECONDS: f64 = 10.0;
/// The spans that are surveyed together. A pass that goes on beyond them is listed again.
pub const SURVEY_SPANS: usize = 16;
/// The samples along each side of a frame.
const GRID: usize = 9;

/// Divides the searched frames into spans.
#[derive(Default, Serialize, Deserialize)]
pub struct FieldRecorder {
    open: Option<OpenSpan>,
    /// Of one sequence. They wait to be surveyed.
    closed: Vec<FieldSpan>,
}

#[derive(Serialize, Deserialize)]
struct OpenSpan {
    first: FrameGeometry,
    last: FrameGeometry,
    /// The first frame's. They are taken as late as can be, since a later solution may serve it better.
    samples: Option<Vec<FieldSample>>,
    /// Seconds.
    exposure: f64,
    site: Option<[f64; 3]>,
    /// The faintest of its frames'.
    limiting_magnitude: Option<f64>,
}

impl FieldRecorder {
    /// Takes each record once `astrometry` has, and before that forgets the frames before `horizon`. Returns the
    /// spans that are due for a survey.
    pub fn observe(&mut self, record: &FrameRecord, astrometry: &Astrometry, horizon: u64) -> Vec<FieldSpan> {
        let image = astrometry.image_of(record.origin.index).filter(|image| image.time.is_some());
        let ends = |open: &mut OpenSpan| {
            open.first.sequence != record.sequence
                || image.is_some_and(|image| open.ends_before(image, record))
        };
        if let Some(ended) = self.open.take_if(ends) {
            self.closed.extend(ended.span(astrometry));
        }
        if let Some(&image) = image {
            let open = self.open.get_or_insert_with(|| OpenSpan {
                first: image,
                last: image,
                samples: None,
                exposure: record.origin.exposure.unwrap_or(0.0),
                site: astrometry.site(),
                limiting_magnitude: None,
            });
            open.last = image;
            open.limiting_magnitude =
                open.limiting_magnitude.into_iter().chain(record.limiting_magnitude()).reduce(f64::max);
        }
        if let Some(open) =
            self.open.as_mut().filter(|open| open.first.frame < horizon && open.samples.is_none())
        {
            open.samples = samples_of(&open.first, astrometry);
        }
        let is_due = self.closed.len() >= SURVEY_SPANS
            || self.closed.last().is_some_and(|span| span.sequence != record.sequence);
        if is_due { mem::take(&mut self.closed) } else { Vec::new() }
    }

    /// The spans that [`Self::finish`] would give.
    pub fn pending(&self, astrometry: &Astrometry) -> Vec<FieldSpan> {
        self.closed.iter().cloned().chain(self.open.as_ref().and_then(|open| open.span(astrometry))).collect()
    }

    /// Ends the open span, and returns all that have not been surveyed.
    pub fn finish(&mut self, astrometry: &Astrometry) -> Vec<FieldSpan> {
        mem::take(self).pending(astrometry)
    }
}

impl OpenSpan {
    fn ends_before(&self, next: &FrameGeometry, record: &FrameRecord) -> bool {
        let since = |earlier: &FrameGeometry| Some(next.time?.duration_since(earlier.time?).as_secs_f64());
        let Some((seconds, step)) = since(&self.first).zip(since(&self.last)) else { return true };
        let has_gap = next.frame > self.last.frame + 1 || record.origin.pause.is_some();
        step < 0.0
            || has_gap && step > MAX_GAP_SECONDS
            || seconds
                > if next.frame - self.first.frame < SPAN_FRAMES { MAX_SPAN_SECONDS } else { SPAN_SECONDS }
            || next.drift_since(&self.first) > MAX_DRIFT * next.shape.width.min(next.shape.height) as f64
    }

    /// `None` unless both of its ends have a solution.
    fn span(&self, astrometry: &Astrometry) -> Option<FieldSpan> {
        let start = self.samples.clone().or_else(|| samples_of(&self.first, astrometry))?;
        let end = samples_of(&self.last, astrometry)?;
        let half = 0.5 * self.exposure;
        let times = [add_seconds(self.first.time?, -half)?, add_seconds(self.last.time?, half)?];
        let span = FieldSpan::fitted(self.first.sequence, times, [&start, &end])?;
        Some(FieldSpan { site: self.site, limiting_magnitude: self.limiting_magnitude, ..span })
    }
}

pub fn samples_of(image: &FrameGeometry, astrometry: &Astrometry) -> Option<Vec<FieldSample>> {
    let size = [image.shape.width as f64, image.shape.height as f64];
    let shares: [[f64; 2]; GRID * GRID] =
        from_fn(|n| [n % GRID, n / GRID].map(|step| step as f64 / (GRID - 1) as f64));
    let pixels = shares.map(|share| [0, 1].map(|axis| share[axis] * size[axis] - 0.5));
    let directions = astrometry.directions(image, pixels)?;
    let sample = |n: usize| FieldSample {
        direction: directions[n],
        in_frame: shares[n],
        among_stars: image.pose.to_stars(pixels[n][0], pixels[n][1]),
    };
    Some((0..GRID * GRID).map(sample).collect())
}
