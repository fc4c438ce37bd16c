//! Corrects the tracklets of two objects that have crossed, so that each holds one object.
//!
//! While their images blend, one tracklet gets the only detection, and may then leave with the wrong object. Once
//! both have gone on for a while, straight lines tell which incoming leg belongs to which outgoing one.

use std::ops::Range;

use super::ends::{first_links, last_links, links_before, links_from};
use super::linked_detection::LinkedDetection;
use super::tracklet::{MotionFit, Tracklet, mean, residual_squared};
use crate::stages::common::motion::{LinearMotion, distance_squared};

/// Within this many widths, two objects may be taken for each other.
const BLEND_RADIUS: f64 = 4.0;
/// A tracklet that takes up one of them after the blend begins within this many widths of the other.
const SUCCESSOR_RADIUS: f64 = 3.0 * BLEND_RADIUS;
/// The least and the most links of a leg.
const MIN_LINKS: usize = 8;
const MAX_LINKS: usize = 32;
/// They may still be mixed up in so many frames after the blend, which leaves most of each outgoing leg.
const UNSURE_FRAMES: u64 = MIN_LINKS as u64 / 2;
/// Straight lines must fit one pairing this many times better than the other.
const MIN_CONTRAST: f64 = 1.5;

/// Resolves each crossing of the `tracklets` in which one that `is_done` has a part.
pub fn resolve_crossings(tracklets: &mut Vec<Tracklet>, is_done: impl Fn(&Tracklet) -> bool) {
    while let Some((mut loser, mut winner, serial)) = take_crossing(tracklets, &is_done) {
        // The loser may have missed its object for so long that another tracklet has taken that up.
        let successor = successor(tracklets, [loser, winner], serial);
        let mut whole = tracklets[loser].clone();
        if let Some(successor) = successor {
            whole.stitch(tracklets[successor].clone());
        }
        let blend = blend_around(serial, &whole.links, &tracklets[winner].links);
        let Some(crossing) = Crossing::of([&whole.links, &tracklets[winner].links], blend) else { continue };
        tracklets[loser] = whole;
        if let Some(successor) = successor {
            tracklets.remove(successor);
            [loser, winner] = [loser, winner].map(|index| index - usize::from(index > successor));
        }
        crossing.apply(tracklets.get_disjoint_mut([loser, winner]).expect("no tracklet loses to itself"));
    }
}

/// How the objects of two tracklets have passed each other.
struct Crossing {
    /// The frames in which they are not seen well apart.
    blend: Range<u64>,
    /// Whether each tracklet has left with the other's object.
    have_swapped: bool,
    /// The motion of the object with which each has left.
    lines: [LinearMotion; 2],
}

impl Crossing {
    /// `None` if straight lines can't tell.
    fn of(both: [&[LinkedDetection]; 2], blend: Range<u64>) -> Option<Self> {
        // The longer they blend, the more alike their motions are.
        let count = ((blend.end - blend.start) as usize).clamp(MIN_LINKS, MAX_LINKS);
        let incoming = both.map(|links| last_links(links_before(links, blend.start), count));
        let outgoing = both.map(|links| first_links(links_from(links, blend.end), count));
        if incoming.iter().chain(&outgoing).any(|leg| leg.len() < MIN_LINKS) {
            return None;
        }
        let pairing = |have_swapped: bool| {
            let paths = [0, 1].map(|out| [incoming[out ^ usize::from(have_swapped)], outgoing[out]].concat());
            let lines = paths.each_ref().map(|links| MotionFit::fit(links).motion);
            let misfit =
                |n: usize| mean(&paths[n], |link| residual_squared(link, &lines[n]) / link.width().powi(2));
            (misfit(0).midpoint(misfit(1)), Self { blend: blend.clone(), have_swapped, lines })
        };
        let mut pairings = [false, true].map(pairing);
        pairings.sort_by(|a, b| a.0.total_cmp(&b.0));
        let [(misfit, best), (other_misfit, _)] = pairings;
        // The better lines must also come within a width of their links.
        (misfit < 1.0 && MIN_CONTRAST * misfit < other_misfit).then_some(best)
    }

    /// Gives each tracklet the incoming leg of the object with which it has left, and that object's links in the blend.
    fn apply(&self, [one, other]: [&mut Tracklet; 2]) {
        let (start, end) = (self.blend.start, self.blend.end + UNSURE_FRAMES);
        let both = [&one.links, &other.links];
        let mut heads =
            [0, 1].map(|n| links_before(both[n ^ usize::from(self.have_swapped)], start).to_vec());
        let mut blended = both.map(|links| links_before(links_from(links, start), end)).concat();
        let lean = |link: &LinkedDetection| {
            residual_squared(link, &self.lines[0]) - residual_squared(link, &self.lines[1])
        };
        blended.sort_by(|a, b| a.serial.cmp(&b.serial).then(lean(a).total_cmp(&lean(b))));
        for links in blended.chunk_by(|a, b| a.serial == b.serial) {
            match links {
                [only] => heads[usize::from(lean(only) > 0.0)].push(*only),
                _ => heads.iter_mut().zip(links).for_each(|(head, link)| head.push(*link)),
            }
        }
        if self.have_swapped {
            let earlier = |tracklet: &mut Tracklet| {
                Vec::from_iter(tracklet.losses.extract_if(.., |lost| lost.serial < start))
            };
            let (own, others) = (earlier(one), earlier(other));
            one.losses.splice(..0, others);
            other.losses.splice(..0, own);
        }
        [one, other].into_iter().zip(heads).for_each(|(tracklet, head)| tracklet.replace_before(end, head));
    }
}

/// A tracklet that has lost a detection to another, that other, and the frame's serial. The loss is then forgotten.
fn take_crossing(
    tracklets: &mut [Tracklet],
    is_done: impl Fn(&Tracklet) -> bool,
) -> Option<(usize, usize, u64)> {
    let done = Vec::from_iter((0..tracklets.len()).filter(|&index| is_done(&tracklets[index])));
    for loser in 0..tracklets.len() {
        let is_last_chance = is_done(&tracklets[loser]);
        let found = tracklets[loser].losses.iter().enumerate().find_map(|(place, &lost)| {
            let has_won = |&other: &usize| other != loser && tracklets[other].has(lost);
            let winner = if is_last_chance {
                (0..tracklets.len()).find(has_won)
            } else {
                done.iter().copied().find(has_won)
            };
            Some((place, winner?))
        });
        match found {
            Some((place, winner)) => {
                return Some((loser, winner, tracklets[loser].losses.remove(place).serial));
            }
            None if is_last_chance => tracklets[loser].losses.clear(),
            None => {}
        }
    }
    None
}

/// The tracklet that begins beside the winner, if the loser has not gone on after the frame `serial`.
fn successor(tracklets: &[Tracklet], [loser, winner]: [usize; 2], serial: u64) -> Option<usize> {
    if links_from(&tracklets[loser].links, serial).len() >= MIN_LINKS {
        return None;
    }
    let begins_beside = |&index: &usize| {
        let first = &tracklets[index].links[0];
        let beside = links_from(&tracklets[winner].links, first.serial).first();
        index != winner
            && first.serial > serial
            && beside.is_some_and(|beside| widths_apart(first, beside) < SUCCESSOR_RADIUS)
    };
    (0..tracklets.len()).filter(begins_beside).min_by_key(|&index| tracklets[index].links[0].serial)
}

/// The frames around `serial` in which the two are not seen well apart.
fn blend_around(serial: u64, one: &[LinkedDetection], other: &[LinkedDetection]) -> Range<u64> {
    let is_apart = |link: &&LinkedDetection| {
        let beside = links_from(other, link.serial).first().filter(|beside| beside.serial == link.serial);
        beside.is_some_and(|beside| widths_apart(link, beside) > BLEND_RADIUS)
    };
    let start = links_before(one, serial).iter().rfind(is_apart).map_or(0, |link| link.serial + 1);
    start..links_from(one, serial).iter().find(is_apart).map_or(u64::MAX, |link| link.serial)
}

fn widths_apart(one: &LinkedDetection, other: &LinkedDetection) -> f64 {
    distance_squared(one.position, other.position).sqrt() / one.width().max(other.width())
}
