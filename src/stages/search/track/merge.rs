//! Makes one track of what linking and stacking each found of one object.

use serde::{Deserialize, Serialize};

use crate::core::cutout::Cutout;
use crate::core::frame::{Track, TrackMethod, TrackPoint};
use crate::stages::common::trajectory::{StackResult, Trajectory};

/// Holds linked tracks and stacked trajectories back until nothing more can join them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TrackMerger {
    groups: Vec<TrackMergeGroup>,
    /// The trajectories that may go on.
    open: Vec<Trajectory>,
    /// No trajectory that is yet to be found will reach back before this frame.
    since: u64,
}

/// The closed tracks and trajectories of one object. There is at least one.
#[derive(Clone, Default, Serialize, Deserialize)]
struct TrackMergeGroup {
    linked: Vec<Track>,
    #[serde(rename = "trails")]
    stacked: Vec<Trajectory>,
}

impl TrackMerger {
    /// Takes tracks that the linker has closed.
    pub fn add_linked(&mut self, tracks: Vec<Track>) {
        for track in tracks {
            self.join(TrackMergeGroup { linked: vec![track], stacked: Vec::new() });
        }
    }

    /// Takes the result of a search, and returns the tracks that are now whole. `is_linking` says whether a
    /// trajectory runs through a tracklet that is still open.
    pub fn update(&mut self, result: StackResult, is_linking: impl Fn(&Trajectory) -> bool) -> Vec<Track> {
        self.close(result.closed);
        (self.open, self.since) = (result.open, result.since);
        let is_whole = |group: &mut TrackMergeGroup| {
            group.tracks().all(|track| last_frame(track) < result.settled)
                && !self.open.iter().any(|trajectory| group.is_run_through_by(trajectory))
                && !group.stacked.iter().any(&is_linking)
        };
        let whole: Vec<TrackMergeGroup> = self.groups.extract_if(.., is_whole).collect();
        Self::merged(whole)
    }

    /// Ends the sequence, and returns all that is left.
    pub fn finish(&mut self) -> Vec<Track> {
        let open = std::mem::take(&mut self.open);
        self.close(open);
        let groups = std::mem::take(&mut self.groups);
        Self::merged(groups)
    }

    /// The linked tracks that it holds back.
    pub fn linked(&self) -> impl Iterator<Item = &Track> {
        self.groups.iter().flat_map(|group| &group.linked)
    }

    /// The earliest frame that a track which is not yet returned may hold.
    pub fn horizon(&self) -> u64 {
        let tracks = self
            .groups
            .iter()
            .flat_map(TrackMergeGroup::tracks)
            .chain(self.open.iter().map(|trajectory| &trajectory.track));
        tracks.map(|track| track.points[0].frame).fold(self.since, u64::min)
    }

    fn close(&mut self, stacked: Vec<Trajectory>) {
        for trajectory in stacked {
            self.join(TrackMergeGroup { linked: Vec::new(), stacked: vec![trajectory] });
        }
    }

    fn join(&mut self, mut new: TrackMergeGroup) {
        let meets = |one: &TrackMergeGroup, other: &TrackMergeGroup| {
            one.stacked.iter().any(|trajectory| other.is_run_through_by(trajectory))
        };
        self.groups.retain_mut(|old| {
            let is_same = (meets(old, &new) || meets(&new, old)) && !old.contradicts(&new);
            if is_same {
                new.linked.append(&mut old.linked);
                new.stacked.append(&mut old.stacked);
            }
            !is_same
        });
        self.groups.push(new);
    }

    fn merged(groups: Vec<TrackMergeGroup>) -> Vec<Track> {
        let mut tracks: Vec<Track> = groups.into_iter().filter_map(|group| group.merged()).collect();
        tracks.sort_by_key(|track| track.points[0].frame);
        tracks
    }
}

impl TrackMergeGroup {
    /// The linked ones first.
    fn tracks(&self) -> impl Iterator<Item = &Track> {
        self.linked.iter().chain(self.stacked.iter().map(|trajectory| &trajectory.track))
    }

    fn is_run_through_by(&self, trajectory: &Trajectory) -> bool {
        self.linked.iter().any(|track| trajectory.runs_through(&track.points))
    }

    /// Whether together they would be in two places at once. A piece near a crossing fits both objects.
    fn contradicts(&self, other: &Self) -> bool {
        let is_own_object = |trajectory: &&Trajectory| {
            self.linked.iter().chain(&other.linked).all(|track| trajectory.points_off(&track.points) >= 3)
        };
        let [ours, theirs] = [self, other].map(|group| group.stacked.iter().filter(is_own_object));
        let overlaps = |track| other.linked.iter().any(|other| shared_frames(track, other) >= 3);
        ours.into_iter().any(|trajectory| theirs.clone().any(|other| trajectory.diverges_from(other)))
            || self.linked.iter().any(overlaps)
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
        let from_stack = self.stacked.iter().flat_map(|trajectory| with_cutouts(&trajectory.track));
        let linked = self.linked.iter().flat_map(with_cutouts);
        let mut points: Vec<_> =
            linked.chain(from_stack.filter(|(point, _)| !is_linked(point.frame))).collect();
        points.sort_by_key(|(point, _)| point.frame);
        points.dedup_by_key(|(point, _)| point.frame);
        let (points, cutouts) = points.into_iter().unzip();
        let snr = self.tracks().map(|track| track.snr).fold(0.0, f64::max);
        Some(Track {
            id: 0,
            points,
            cutouts,
            snr,
            velocity: longest.velocity,
            method: TrackMethod::Link,
            identity: Default::default(),
        })
    }
}

fn with_cutouts(track: &Track) -> impl Iterator<Item = (TrackPoint, Cutout)> {
    track.points.iter().copied().zip(track.cutouts.iter().copied().chain(std::iter::repeat(Cutout::BLANK)))
}

fn shared_frames(track: &Track, other: &Track) -> usize {
    let is_shared =
        |point: &&TrackPoint| other.points.binary_search_by_key(&point.frame, |point| point.frame).is_ok();
    track.points.iter().filter(is_shared).count()
}

fn last_frame(track: &Track) -> u64 {
    track.points.last().map_or(0, |point| point.frame)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::core::frame::Detection;
    use crate::stages::common::trajectory::unnumbered_track;

    /// Along a row, at a pixel per frame.
    fn track(row: f32, frames: impl Iterator<Item = u64>, method: TrackMethod) -> Track {
        let point = |frame| {
            let detection =
                Detection { x: frame as f32, y: row, flux: 1.0, snr: 5.0, reach: [0.0; 2], size: 0.0 };
            TrackPoint { frame, time: None, detection, sky: None, exposure: Default::default(), errors: None }
        };
        unnumbered_track(method, frames.map(point).collect(), [1.0, 0.0], 9.0)
    }

    fn trajectory(row: f32, frames: Range<u64>) -> Trajectory {
        let path = frames.clone().map(|frame| (frame, [frame as f32, row])).collect();
        Trajectory { track: track(row, frames.step_by(10), TrackMethod::Stack), path, radius: 3.0 }
    }

    fn search(closed: Vec<Trajectory>, open: Vec<Trajectory>, since: u64) -> StackResult {
        StackResult { closed, open, since, settled: since, speed: 2.0, rejected: Vec::new() }
    }

    fn frames(tracks: &[Track]) -> Vec<Vec<u64>> {
        tracks.iter().map(|track| track.points.iter().map(|point| point.frame).collect()).collect()
    }

    #[test]
    fn a_trajectory_joins_the_pieces_on_it_and_fills_in_between_them() {
        let mut merger = TrackMerger::default();
        let pieces = [(5.0, 9..12), (6.0, 33..36), (20.0, 12..15)];
        merger.add_linked(pieces.map(|(row, frames)| track(row, frames, TrackMethod::Link)).into());
        let tracks = merger.update(search(vec![trajectory(5.0, 0..45)], vec![], 50), |_| false);
        assert_eq!(frames(&tracks), [vec![0, 9, 10, 11, 20, 30, 33, 34, 35, 40], vec![12, 13, 14]]);
    }

    #[test]
    fn a_trajectory_with_a_poor_path_joins_the_track_that_its_points_are_on() {
        let (mut merger, mut poor) = (TrackMerger::default(), trajectory(5.0, 0..30));
        poor.path.iter_mut().for_each(|(frame, [_, y])| *y += *frame as f32);
        merger.add_linked(vec![track(5.0, 0..40, TrackMethod::Link)]);
        assert_eq!(merger.update(search(vec![poor], vec![], 50), |_| false).len(), 1);
    }

    #[test]
    fn a_piece_near_a_crossing_does_not_make_one_object_of_two() {
        let (mut merger, mut slanted) = (TrackMerger::default(), trajectory(5.0, 0..61));
        let row = |frame: u64| 5.0 + 0.3 * (frame as f32 - 35.0);
        slanted.path.iter_mut().for_each(|(frame, [_, y])| *y = row(*frame));
        slanted.track.points.iter_mut().for_each(|point| point.detection.y = row(point.frame));
        merger.add_linked(vec![track(5.0, 33..38, TrackMethod::Link)]);
        let tracks = merger.update(search(vec![trajectory(5.0, 0..61), slanted], vec![], 70), |_| false);
        assert_eq!(Vec::from_iter(frames(&tracks).iter().map(Vec::len)), [12, 7]);
    }

    #[test]
    fn a_track_waits_while_anything_may_join_it() {
        let mut merger = TrackMerger::default();
        merger.add_linked(vec![track(5.0, 9..14, TrackMethod::Link)]);
        assert!(merger.update(search(vec![], vec![], 13), |_| false).is_empty());
        assert!(merger.update(search(vec![], vec![trajectory(5.0, 0..30)], 20), |_| false).is_empty());
        assert!(merger.update(search(vec![trajectory(5.0, 0..45)], vec![], 50), |_| true).is_empty());
        assert_eq!(merger.horizon(), 0);
        assert_eq!(merger.update(search(vec![], vec![], 60), |_| false).len(), 1);
        assert_eq!((merger.horizon(), merger.finish().len()), (60, 0));
    }

    #[test]
    fn an_open_trajectory_is_not_lost_at_the_end() {
        let mut merger = TrackMerger::default();
        merger.update(search(vec![], vec![trajectory(5.0, 0..30)], 0), |_| false);
        assert_eq!(frames(&merger.finish()), [[0, 10, 20]]);
    }
}
