//! Streaks that joined no track: objects that crossed the field within a frame or two.

use super::grid::{advance, distance_squared};
use super::history::{CLUTTER_FRAMES, Frame, History};
use super::judge::Line;
use super::link::Link;
use super::segment::Segment;
use crate::frame::{Detection, Method, Point, Shape, Track};

/// A track explains streaks up to this many frames from one of its detections.
pub const EXPLAINED_FRAMES: u64 = 4;
/// More lone streaks than this in one frame are trailed stars or the edges of clouds.
const MOST_PER_FRAME: usize = 4;
/// A lone streak is this many times as significant as the best stray one of a usual frame. Gaussian noise
/// leaves none, but clipped or heavily compressed noise leaves some in every frame.
const ABOVE_STRAYS: f32 = 2.5;
/// Streaks within this many of their own widths are on the same line.
const SAME_LINE: f64 = 3.0;

/// What a streak must meet to be reported on its own.
pub struct Bar {
    /// Sigma.
    pub min_snr: f64,
    /// Star sigmas, of at least a pixel each.
    pub min_length: f64,
    /// Pixels. Anything longer is too fast to be wanted.
    pub max_length: f64,
}

impl Bar {
    fn admits(&self, streak: &Link) -> bool {
        f64::from(streak.point.detection.snr) >= self.min_snr
            && (self.min_length * streak.star_sigma.max(1.0)..=self.max_length).contains(&(2.0 * streak.half))
    }
}

/// The lone streaks of `frame`, each as a track of its two ends. `tracks` are those alive around that time.
pub fn report(history: &History, frame: &Frame, tracks: &[&[Link]], bar: &Bar) -> Vec<Track> {
    let mut lone: Vec<Link> = Vec::new();
    for streak in frame.free_streaks().filter(|streak| bar.admits(streak)) {
        let is_whole_of =
            |other: &Link| other.segment().is_in_line_with(&streak.segment(), SAME_LINE * other.width());
        if !(fills_row_or_column(&streak.point.detection, frame.shape)
            || lone.iter().any(is_whole_of)
            || tracks.iter().any(|links| explains(links, &streak))
            || recurs(history, &streak)
            || streak.point.detection.snr < ABOVE_STRAYS * usual_stray(history, streak.serial))
        {
            lone.push(streak);
        }
    }
    if lone.len() > MOST_PER_FRAME {
        return Vec::new();
    }
    lone.iter().map(|streak| from_end_to_end(frame, streak.point.detection)).collect()
}

/// The median, over the frames nearby, of each one's most significant streak that belongs to no track.
fn usual_stray(history: &History, serial: u64) -> f32 {
    let others = (serial.saturating_sub(CLUTTER_FRAMES)..=serial + CLUTTER_FRAMES)
        .filter(|&other| other != serial)
        .filter_map(|other| history.frame(other));
    let mut best: Vec<f32> = others
        .map(|frame| frame.free_streaks().next().map_or(0.0, |streak| streak.point.detection.snr))
        .collect();
    best.sort_by(f32::total_cmp);
    best.get(best.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
}

fn fills_row_or_column(streak: &Detection, shape: Shape) -> bool {
    let [columns, rows] = streak.reach.map(|reach| 2.0 * reach.abs());
    let fills = |along: f32, side: usize, across: f32| along >= 0.9 * side as f32 && across <= 2.0;
    fills(columns, shape.width, rows) || fills(rows, shape.height, columns)
}

/// Whether `streak` is a piece of a tracked object, of its wake, or of its glare.
fn explains(links: &[Link], streak: &Link) -> bool {
    let next = links.partition_point(|link| link.serial < streak.serial);
    let nearby = &links[next.saturating_sub(6)..links.len().min(next + 6)];
    let nearest = nearby.iter().min_by_key(|link| link.serial.abs_diff(streak.serial));
    let Some(nearest) = nearest.filter(|link| link.serial.abs_diff(streak.serial) <= EXPLAINED_FRAMES) else {
        return false;
    };
    let velocity = Line::fit(nearby).velocity;
    let path = Segment { middle: advance(nearest.at, velocity, streak.time - nearest.time), reach: velocity };
    let width = SAME_LINE * nearest.width().max(streak.width());
    path.is_in_line_with(&streak.segment(), width)
        || distance_squared(path.middle, streak.at) <= (2.0 * width).powi(2)
}

/// Whether a nearby frame has a streak in the same place, on the sensor or among the stars.
fn recurs(history: &History, streak: &Link) -> bool {
    /// The share of half a streak's length by which its middle may slide. A mover's slides by 2.
    const SLIDE: f64 = 0.8;
    let covers = |one: Segment, other: Segment| {
        let [along, across] = one.offsets(other.middle);
        along <= SLIDE * one.half() && across <= SAME_LINE * streak.star_sigma
    };
    let coincide = |a: Segment, b: Segment| {
        let (longer, shorter) = if a.half() > b.half() { (a, b) } else { (b, a) };
        covers(longer, shorter) && shorter.half() >= 0.25 * longer.half()
    };
    let on_sensor = |link: &Link| Segment::on_sensor(&link.point.detection);
    let frames =
        history.frames(streak.serial.saturating_sub(CLUTTER_FRAMES)..=streak.serial + CLUTTER_FRAMES);
    frames.flat_map(Frame::streaks).filter(|other| other.serial != streak.serial).any(|other| {
        coincide(streak.segment(), other.segment()) || coincide(on_sensor(streak), on_sensor(&other))
    })
}

fn from_end_to_end(frame: &Frame, streak: Detection) -> Track {
    let end = |[x, y]: [f32; 2]| -> Point { frame.point(Detection { x, y, reach: [0.0; 2], ..streak }) };
    Track {
        id: 0,
        points: streak.ends().into_iter().flatten().map(end).collect(),
        velocity: [f64::NAN; 2],
        snr: streak.snr.into(),
        method: Method::Streak,
        cutouts: Vec::new(),
    }
}
