//! Makes one track of what linking and stacking each found of one object.

use serde::{Deserialize, Serialize};

use crate::cutout::Cutout;
use crate::frame::{Method, Point, Track};
use crate::stages::common::trail::{Stacked, Trail};

/// Holds tracks and trails back until nothing more can join them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Merger {
    /// Whether the tracks keep their cut-outs.
    pub illustrates: bool,
    groups: Vec<Group>,
    /// The trails that may go on.
    open: Vec<Trail>,
    /// No trail that is yet to be found will reach back before this frame.
    since: u64,
}

/// The closed tracks and trails of one object; never none.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Group {
    linked: Vec<Track>,
    trails: Vec<Trail>,
}

impl Merger {
    /// Takes tracks that the linker has closed.
    pub fn hold(&mut self, tracks: Vec<Track>) {
        tracks.into_iter().for_each(|track| self.join(Group { linked: vec![track], trails: Vec::new() }));
    }

    /// Takes the outcome of a search, and returns the tracks that are now whole. `is_linking` says whether a
    /// trail runs through a track that the linker has not closed.
    pub fn update(&mut self, stacked: Stacked, is_linking: impl Fn(&Trail) -> bool) -> Vec<Track> {
        self.close(stacked.closed);
        (self.open, self.since) = (stacked.open, stacked.since);
        let is_whole = |group: &mut Group| {
            group.tracks().all(|track| last_frame(track) < self.since)
                && !self.open.iter().any(|trail| group.is_run_through_by(trail))
                && !group.trails.iter().any(&is_linking)
        };
        let whole: Vec<Group> = self.groups.extract_if(.., is_whole).collect();
        self.merged(whole)
    }

    /// Ends the sequence, and returns all that is left.
    pub fn finish(&mut self) -> Vec<Track> {
        let open = std::mem::take(&mut self.open);
        self.close(open);
        let groups = std::mem::take(&mut self.groups);
        self.merged(groups)
    }

    /// The earliest frame that a track which is not yet returned may hold.
    pub fn horizon(&self) -> u64 {
        let tracks =
            self.groups.iter().flat_map(Group::tracks).chain(self.open.iter().map(|trail| &trail.track));
        tracks.map(|track| track.points[0].frame).fold(self.since, u64::min)
    }

    fn close(&mut self, trails: Vec<Trail>) {
        trails.into_iter().for_each(|trail| self.join(Group { linked: Vec::new(), trails: vec![trail] }));
    }

    fn join(&mut self, mut new: Group) {
        let meets =
            |one: &Group, other: &Group| one.trails.iter().any(|trail| other.is_run_through_by(trail));
        let met: Vec<Group> =
            self.groups.extract_if(.., |old| meets(old, &new) || meets(&new, old)).collect();
        for Group { linked, trails } in met {
            new.linked.extend(linked);
            new.trails.extend(trails);
        }
        self.groups.push(new);
    }

    fn merged(&self, groups: Vec<Group>) -> Vec<Track> {
        let mut tracks: Vec<Track> = groups.into_iter().filter_map(|group| group.merged()).collect();
        if !self.illustrates {
            tracks.iter_mut().for_each(|track| track.cutouts.clear());
        }
        tracks.sort_by_key(|track| track.points[0].frame);
        tracks
    }
}

impl Group {
    /// The linked ones first.
    fn tracks(&self) -> impl Iterator<Item = &Track> {
        self.linked.iter().chain(self.trails.iter().map(|trail| &trail.track))
    }

    fn is_run_through_by(&self, trail: &Trail) -> bool {
        self.linked.iter().any(|track| trail.runs_through(&track.points))
    }

    /// A single frame's detection is the better measurement, so stacked points only fill in beyond those.
    fn merged(&self) -> Option<Track> {
        let longest = self.tracks().max_by_key(|track| last_frame(track) - track.points[0].frame)?;
        if self.tracks().count() == 1 {
            return Some(longest.clone());
        }
        let is_linked = |frame| {
            self.linked.iter().any(|track| (track.points[0].frame..=last_frame(track)).contains(&frame))
        };
        let stacked = self.trails.iter().flat_map(|trail| illustrated(&trail.track));
        let linked = self.linked.iter().flat_map(illustrated);
        let mut points: Vec<_> = linked.chain(stacked.filter(|(point, _)| !is_linked(point.frame))).collect();
        points.sort_by_key(|(point, _)| point.frame);
        points.dedup_by_key(|(point, _)| point.frame);
        let (points, cutouts) = points.into_iter().unzip();
        let snr = self.tracks().map(|track| track.snr).fold(0.0, f64::max);
        Some(Track { id: 0, points, cutouts, snr, velocity: longest.velocity, method: Method::Link })
    }
}

fn illustrated(track: &Track) -> impl Iterator<Item = (Point, Cutout)> {
    track.points.iter().copied().zip(track.cutouts.iter().copied().chain(std::iter::repeat(Cutout::BLANK)))
}

fn last_frame(track: &Track) -> u64 {
    track.points.last().map_or(0, |point| point.frame)
}
