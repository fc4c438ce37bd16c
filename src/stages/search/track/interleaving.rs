//! Finds two tracklets that take turns at one object's detections.
//!
//! Seeing or uneven steps may put a detection further off than its tracklet allows, and a few of those start a second
//! one. Two real objects would be apart, or would be detected in the same frames.

use super::ends::{END_LINKS, first_links, last_links, links_before, links_from};
use super::frame_detections::STREAK_RADIUS;
use super::geometry::LineSegment;
use super::linked_detection::LinkedDetection;
use super::stitching::have_same_heading;
use super::tracklet::velocity_of;
use crate::stages::common::motion::{LinearMotion, distance_squared, length};

/// A detection may be early or late on its path by the travel of this many frames.
const MAX_LAG: f64 = 2.0;
/// The fewest links in the time that two tracklets have in common.
const MIN_COMMON_LINKS: usize = 3;

/// Whether the links of both are of one object. `interval` is the ticks of a frame.
pub fn are_interleaved(one: &[LinkedDetection], other: &[LinkedDetection], interval: f64) -> bool {
    let (motions, width) = ([one, other].map(latest_motion), one[one.len() - 1].width());
    if !(leads_near(motions[0], motions[1], width) || leads_near(motions[1], motions[0], width)) {
        return false;
    }
    let longer = motions[usize::from(other.len() > one.len())];
    let lag = MAX_LAG * interval * length(longer.velocity);
    let (early, late) = if one[0].serial <= other[0].serial { (one, other) } else { (other, one) };
    let (of_early, of_late) = (during(early, late), during(late, early));
    let fill_gaps = |links: &[LinkedDetection], path| {
        4 * links.iter().filter(|link| fills_gap(link, path, lag)).count() >= 3 * links.len()
    };
    if of_early.len() + of_late.len() < MIN_COMMON_LINKS
        || !fill_gaps(of_early, late)
        || !fill_gaps(of_late, early)
    {
        return false;
    }
    // One object may end where another begins, as at a crossing.
    let tail = last_links(early, of_early.len() + END_LINKS);
    let head = first_links(late, of_late.len() + END_LINKS);
    of_late.len() == late.len() || have_same_heading(velocity_of(tail), velocity_of(head))
}

/// The motion over the last `END_LINKS`, placed at the last link. A filter's own velocity follows every uneven step.
fn latest_motion(links: &[LinkedDetection]) -> LinearMotion {
    let (last, earlier) = (&links[links.len() - 1], &last_links(links, END_LINKS)[0]);
    LinearMotion::through((last.time, last.position), (earlier.time, earlier.position))
}

/// A quick and generous test of whether one path comes to where the other is.
fn leads_near(from: LinearMotion, to: LinearMotion, width: f64) -> bool {
    let expected = from.at_time(to.time);
    distance_squared(expected, to.position)
        < (4.0 * STREAK_RADIUS * width).powi(2) + 0.25 * distance_squared(from.position, expected)
}

/// Those of `links` from the first frame of `other` to its last.
fn during<'a>(links: &'a [LinkedDetection], other: &[LinkedDetection]) -> &'a [LinkedDetection] {
    links_before(links_from(links, other[0].serial), other[other.len() - 1].serial + 1)
}

/// Whether `link` is in a frame that `path` has missed, and within `lag` pixels along it of where it then was.
fn fills_gap(link: &LinkedDetection, path: &[LinkedDetection], lag: f64) -> bool {
    let Err(next @ 1..) = path.binary_search_by_key(&link.serial, |link| link.serial) else { return false };
    let [before, after, ..] = &path[next - 1..] else { return false };
    let motion = LinearMotion::through((before.time, before.position), (after.time, after.position));
    let margin = STREAK_RADIUS * link.width();
    LineSegment::between(before.position, after.position).distance(link.position) < margin
        && distance_squared(motion.at_time(link.time), link.position) < (margin + lag).powi(2)
}
