//! Streaks that joined no tracklet: objects that crossed the field within a frame or two.

use std::cell::LazyCell;

use tracing::info;

use super::config::Config;
use super::geometry::{LineSegment, along_and_across, heading};
use super::history::{DetectionHistory, FrameDetections, LinkedDetection};
use super::kalman::KalmanFilter;
use super::open_tracklets::OpenTracklets;
use super::tracklet::{MotionFit, Tracklet, TrackletCuts, to_track};
use crate::core::frame::{Detection, Shape, Track, TrackMethod, TrackPoint};
use crate::core::statistics::{median, quantile};
use crate::stages::common::motion::{advance, distance_squared};
use crate::stages::common::trajectory::unnumbered_track;

/// A tracklet explains streaks up to this many frames from one of its detections.
pub const EXPLAINED_FRAMES: u64 = 4;
/// More lone streaks than this in one frame are trailed stars or the edges of clouds, unless they are a train.
const MAX_PER_FRAME: usize = 4;
/// A train's streaks are at least this many star sigmas long, and parallel to within this many radians.
const TRAIN_LENGTH: f64 = 50.0;
const TRAIN_ANGLE: f64 = 0.1;
/// Its best streak is at most this many times as significant as its median one. Stars differ far more.
const TRAIN_CONTRAST: f32 = 2.5;
/// A lone streak is this many times as significant as the best stray one of a usual frame. Gaussian noise
/// leaves none, but clipped or heavily compressed noise leaves some in every frame.
const ABOVE_STRAYS: f32 = 2.5;
/// Where this many frames nearby have a streak that only just fails, a lone one is this many times as significant
/// as those. The contours of a sky with few grey levels leave them.
const NEAR_MISSES: usize = 3;
const ABOVE_NEAR_MISSES: f32 = 1.5;
/// The glare of a badly subtracted star can pass for a streak of up to this many star sigmas.
const GLARE_LENGTH: f64 = 25.0;
/// In most frames, such a star leaves a peak of at least this share of that streak's significance.
const GLARE_SHARE: f32 = 0.5;
/// Streaks within this many of their own widths are on the same line.
const SAME_LINE: f64 = 3.0;

fn snr(link: &LinkedDetection) -> f32 {
    link.point.detection.snr
}

/// Finds the streaks that stand alone.
pub struct LoneStreakSearch<'a> {
    /// The tracklets that are alive around that time.
    pub tracklets: &'a OpenTracklets,
    pub config: &'a Config,
    pub cuts: &'a TrackletCuts,
}

impl LoneStreakSearch<'_> {
    /// The tracks that the lone streaks of a frame make.
    ///
    /// One that goes on in the next frame is linked to that streak. Any other is a track of its two ends.
    pub fn report(&self, history: &mut DetectionHistory, serial: u64) -> Vec<Track> {
        let (lone, discarded) = self.reportable(history, serial);
        if let Some(frame) = history.frame(serial).filter(|_| discarded > 0) {
            let frame = frame.origin.index;
            info!(frame, "{discarded} streaks are taken for trailed stars or cloud, and not reported");
        }
        if lone.is_empty() {
            return Vec::new();
        }
        let (mut later, _) = self.reportable(history, serial + 1);
        let track_of = |first: &LinkedDetection| {
            let Some(next) = later.iter().position(|second| continues(first, second, self.cuts)) else {
                return history.frame(serial).map(|frame| from_end_to_end(frame, first.point.detection));
            };
            let second = later.remove(next);
            history.claim(&second, second.reach);
            Some(to_track(&[*first, second], self.cuts.timing))
        };
        lone.iter().filter_map(track_of).collect()
    }

    /// The lone streaks of a frame that are worth a track, and how many were discarded as a crowd.
    fn reportable(&self, history: &DetectionHistory, serial: u64) -> (Vec<LinkedDetection>, usize) {
        let (mut lone, discarded) = thin_crowd(self.unexplained(history, serial));
        // Glare is dropped only now, since the stars that a gust trails must all count towards the crowd.
        lone.retain(|streak| !is_glare(history, streak));
        (lone, discarded)
    }

    /// The streaks of a frame that pass the cuts and that nothing explains, the most significant first.
    fn unexplained(&self, history: &DetectionHistory, serial: u64) -> Vec<LinkedDetection> {
        let mut lone = Vec::new();
        let Some(frame) = history.frame(serial) else { return lone };
        let stray_level = LazyCell::new(|| self.stray_level(history, serial));
        let path = |open: &Tracklet| TrackedMotion::in_frame(&open.links, serial, frame.time);
        let paths = LazyCell::new(|| Vec::from_iter(self.tracklets.iter().filter_map(path)));
        let passes = |streak: &LinkedDetection| self.accepts_snr(streak) && self.accepts_length(streak);
        for streak in frame.free_streaks().filter(passes) {
            let is_whole_of = |other: &LinkedDetection| {
                other.segment().is_in_line_with(&streak.segment(), SAME_LINE * other.width())
            };
            if !(fills_row_or_column(&streak.point.detection, frame.shape)
                || lone.iter().any(is_whole_of)
                || snr(&streak) < *stray_level
                || recurs(history, &streak)
                || paths.iter().any(|path| path.explains(&streak)))
            {
                lone.push(streak);
            }
        }
        lone
    }

    fn accepts_snr(&self, streak: &LinkedDetection) -> bool {
        f64::from(snr(streak)) >= self.config.lone_streak_snr
    }

    /// A star sigma counts as at least a pixel. Too long a streak is of an object too fast to be wanted.
    fn accepts_length(&self, streak: &LinkedDetection) -> bool {
        let shortest = self.config.lone_streak_length * streak.star_sigma.max(1.0);
        let longest = self.cuts.speeds.fastest_streak * self.cuts.timing.interval;
        (shortest..=longest).contains(&(2.0 * streak.half_length))
    }

    /// The significance that noise reaches, to judge by the unclaimed streaks of the frames nearby.
    fn stray_level(&self, history: &DetectionHistory, serial: u64) -> f32 {
        let others = || history.frames_around(serial).filter(|frame| frame.serial != serial);
        let best = others().map(|frame| frame.free_streaks().next().map_or(0.0, |streak| snr(&streak)));
        let near_miss = |frame: &FrameDetections| {
            frame.free_streaks().find(|streak| self.accepts_length(streak) && !self.accepts_snr(streak))
        };
        let mut near_misses: Vec<f32> = others().filter_map(near_miss).map(|streak| snr(&streak)).collect();
        near_misses.sort_by(|a, b| b.total_cmp(a));
        // The lower of two middle values, so that one other object in a short sequence is no pattern.
        let usual = quantile(best, 0.49).unwrap_or(0.0);
        (ABOVE_STRAYS * usual).max(ABOVE_NEAR_MISSES * near_misses.get(NEAR_MISSES - 1).unwrap_or(&0.0))
    }
}

/// Of a crowd of streaks, keeps only a train of satellites. Also tells how many were discarded.
fn thin_crowd(mut streaks: Vec<LinkedDetection>) -> (Vec<LinkedDetection>, usize) {
    let count = streaks.len();
    if count > MAX_PER_FRAME {
        let strongest = streaks[0];
        streaks.retain(|streak| {
            let [_, across] = along_and_across(heading(streak.reach), heading(strongest.reach));
            across.abs() <= TRAIN_ANGLE && 2.0 * streak.half_length >= TRAIN_LENGTH * streak.star_sigma
        });
        let is_even =
            median(streaks.iter().map(snr)).is_some_and(|usual| snr(&strongest) <= TRAIN_CONTRAST * usual);
        if !is_even || 2 * streaks.len() <= count {
            streaks.clear();
        }
    }
    let discarded = count - streaks.len();
    (streaks, discarded)
}

/// Whether `second` lies where the object that left `first` was heading.
fn continues(first: &LinkedDetection, second: &LinkedDetection, cuts: &TrackletCuts) -> bool {
    let (longer, shorter) =
        if first.half_length > second.half_length { (first, second) } else { (second, first) };
    cuts.is_within_reach(first, second)
        && longer.segment().is_in_line_with(&shorter.segment(), SAME_LINE * longer.width())
        && KalmanFilter::pair_evidence(first, second, cuts.timing) > 0.0
}

fn fills_row_or_column(streak: &Detection, shape: Shape) -> bool {
    let [columns, rows] = streak.reach.map(|reach| 2.0 * reach.abs());
    let fills = |along: f32, side: usize, across: f32| along >= 0.9 * side as f32 && across <= 2.0;
    fills(columns, shape.width, rows) || fills(rows, shape.height, columns)
}

/// Where a tracked object is in one frame, and where it is heading.
struct TrackedMotion {
    line: LineSegment,
    /// The width of its image, in pixels.
    width: f64,
}

impl TrackedMotion {
    /// `None` if the object was not detected around then.
    fn in_frame(links: &[LinkedDetection], serial: u64, time: f64) -> Option<Self> {
        let next = links.partition_point(|link| link.serial < serial);
        let nearby = &links[next.saturating_sub(6)..links.len().min(next + 6)];
        let nearest = nearby.iter().min_by_key(|link| link.serial.abs_diff(serial))?;
        (nearest.serial.abs_diff(serial) <= EXPLAINED_FRAMES).then(|| {
            let velocity = MotionFit::fit(nearby).motion.velocity;
            let line = LineSegment {
                middle: advance(nearest.position, velocity, time - nearest.time),
                reach: velocity,
            };
            Self { line, width: nearest.width() }
        })
    }

    /// Whether `streak` is a piece of the object, of its wake, or of its glare.
    fn explains(&self, streak: &LinkedDetection) -> bool {
        let width = SAME_LINE * self.width.max(streak.width());
        self.line.is_in_line_with(&streak.segment(), width)
            || distance_squared(self.line.middle, streak.position) <= (2.0 * width).powi(2)
    }
}

/// Whether a nearby frame has a streak in the same place, on the sensor or among the stars.
fn recurs(history: &DetectionHistory, streak: &LinkedDetection) -> bool {
    /// The share of half a streak's length by which its middle may slide. A mover's slides by 2.
    const SLIDE: f64 = 0.8;
    let covers = |one: LineSegment, other: LineSegment| {
        let [along, across] = one.offsets(other.middle);
        along <= SLIDE * one.half_length() && across <= SAME_LINE * streak.star_sigma
    };
    let coincide = |a: LineSegment, b: LineSegment| {
        let (longer, shorter) = if a.half_length() > b.half_length() { (a, b) } else { (b, a) };
        covers(longer, shorter) && shorter.half_length() >= 0.25 * longer.half_length()
    };
    let on_sensor = |link: &LinkedDetection| LineSegment::on_sensor(&link.point.detection);
    let frames = history.frames_around(streak.serial);
    frames.flat_map(FrameDetections::streaks).filter(|other| other.serial != streak.serial).any(|other| {
        coincide(streak.segment(), other.segment()) || coincide(on_sensor(streak), on_sensor(&other))
    })
}

/// Whether a short streak lies on a star that leaves a strong peak in most of the frames nearby.
fn is_glare(history: &DetectionHistory, streak: &LinkedDetection) -> bool {
    let width = SAME_LINE * streak.star_sigma;
    let has_peak = |frame: &&FrameDetections| {
        let mut found = false;
        frame.visit_near(streak.position, streak.half_length + width, |slot| {
            let peak = frame.link(slot);
            found |=
                snr(&peak) >= GLARE_SHARE * snr(streak) && streak.segment().distance(peak.position) <= width;
        });
        found && frame.serial != streak.serial
    };
    let frames = || history.frames_around(streak.serial);
    2.0 * streak.half_length <= GLARE_LENGTH * streak.star_sigma
        && 2 * frames().filter(has_peak).count() > frames().count()
}

fn from_end_to_end(frame: &FrameDetections, streak: Detection) -> Track {
    let end = |[x, y]: [f32; 2]| -> TrackPoint { frame.point(Detection { x, y, reach: [0.0; 2], ..streak }) };
    let points = streak.ends().into_iter().flatten().map(end).collect();
    unnumbered_track(TrackMethod::Streak, points, [f64::NAN; 2], streak.snr.into())
}
