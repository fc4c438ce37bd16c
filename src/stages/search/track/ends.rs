//! Finds links at a tracklet's ends that are not of its object, since they stand still or turn back.
//!
//! A tracklet may stick on a star's residual, or on an image that a codec has frozen, while its object moves on.

use super::frame_detections::STREAK_RADIUS;
use super::geometry::LineSegment;
use super::linked_detection::LinkedDetection;
use super::tracklet::{LONG_WAY, MotionFit, velocity_of};
use crate::stages::common::motion::{distance_squared, length};

/// The motion at an end of a tracklet is that of this many links.
pub const END_LINKS: usize = 12;

/// The first `count` of `links`, or all if they are fewer.
pub fn first_links(links: &[LinkedDetection], count: usize) -> &[LinkedDetection] {
    &links[..links.len().min(count)]
}

/// The same for the last.
pub fn last_links(links: &[LinkedDetection], count: usize) -> &[LinkedDetection] {
    &links[links.len().saturating_sub(count)..]
}

/// Those of `links` from before the frame `serial`.
pub fn links_before(links: &[LinkedDetection], serial: u64) -> &[LinkedDetection] {
    &links[..links.partition_point(|link| link.serial < serial)]
}

/// The others.
pub fn links_from(links: &[LinkedDetection], serial: u64) -> &[LinkedDetection] {
    &links[links_before(links, serial).len()..]
}

/// Those of `links` that are of their object.
pub fn moving_part(links: &[LinkedDetection]) -> &[LinkedDetection] {
    let links = &links[..moving_length(links)];
    // The first link of a frozen image is still the object's own.
    without_stuck_start(first_links(links, without_stuck_end(links, &[]).len() + 1))
}

/// `links` without those at their start that are stuck.
pub fn without_stuck_start(links: &[LinkedDetection]) -> &[LinkedDetection] {
    let Some(stay) = Stay::of(links.iter()) else { return links };
    let moving = &links[stay.link_count..];
    if stay.is_too_long_for(first_links(moving, stay.compared_links())) { moving } else { links }
}

/// `links` up to where they stick. If they go on as `later`, that must be too fast for the stay as well.
pub fn without_stuck_end<'a>(
    links: &'a [LinkedDetection],
    later: &[LinkedDetection],
) -> &'a [LinkedDetection] {
    let Some(stay) = Stay::of(links.iter().rev()) else { return links };
    let moving = &links[..links.len() - stay.link_count];
    let is_stuck = stay.is_too_long_for(last_links(moving, stay.compared_links()))
        && (later.is_empty() || stay.is_too_long_for(first_links(later, stay.compared_links())));
    if is_stuck { moving } else { links }
}

/// The links at one end of a tracklet that lie on one spot.
struct Stay {
    link_count: usize,
    /// In ticks.
    duration: f64,
    /// The spot's, in pixels.
    radius: f64,
}

impl Stay {
    /// That of `links` from an end inward, if at least two lie on the spot and more lie elsewhere.
    fn of<'a>(mut links: impl Iterator<Item = &'a LinkedDetection>) -> Option<Self> {
        let end = links.next()?;
        let mut stay = Self { link_count: 1, duration: 0.0, radius: STREAK_RADIUS * end.width() };
        for link in links {
            if distance_squared(link.position, end.position) > stay.radius.powi(2) {
                return (stay.link_count > 1).then_some(stay);
            }
            (stay.link_count, stay.duration) = (stay.link_count + 1, (link.time - end.time).abs());
        }
        None
    }

    /// A slow object's speed takes more links to measure.
    fn compared_links(&self) -> usize {
        self.link_count.max(END_LINKS)
    }

    /// Whether the object of these links would have crossed the whole spot meanwhile.
    fn is_too_long_for(&self, moving: &[LinkedDetection]) -> bool {
        moving.len() >= 2 && MotionFit::fit(moving).least_speed() * self.duration > 2.0 * self.radius
    }
}

/// After how many of `links` their object stops or turns back. None does so at once: the others are of a star or a leaf
/// that lay in its way when it had faded, or of a meteor's train.
fn moving_length(links: &[LinkedDetection]) -> usize {
    /// What has stopped stays within this many widths of the way back from its furthest point, for as long as the
    /// object would have taken to go `LONG_WAY`.
    const REST: f64 = 4.0;
    let (last, travel) =
        (&links[links.len() - 1], |link: usize| distance_squared(links[0].position, links[link].position));
    let furthest = (0..links.len()).max_by(|&a, &b| travel(a).total_cmp(&travel(b))).unwrap_or(0);
    let (turn, radius) = (links[furthest].position, REST * last.width());
    let way_back = LineSegment::between(turn, last.position);
    let stop =
        links.iter().rposition(|link| way_back.distance(link.position) >= radius).map_or(0, |off| off + 1);
    // On its way out, the object passed there too.
    let is_on_way_out = |link: &usize| distance_squared(links[*link].position, turn) >= radius * radius;
    let (moving, resting) = links.split_at(stop + (stop..furthest).take_while(is_on_way_out).count());
    let [_, _, _, ..] = moving else { return links.len() };
    let speed = length(velocity_of(last_links(moving, END_LINKS)));
    let would_go = resting.first().map_or(0.0, |first| speed * (last.time - first.time));
    if would_go > LONG_WAY * last.width() { moving.len() } else { links.len() }
}
