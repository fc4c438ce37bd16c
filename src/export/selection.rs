//! Which tracks are exported, and under which numbers and names.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use tracing::warn;

use super::notices::{ExportNotices, TrackLabel};
use crate::core::frame::Track;
use crate::core::identity::ObjectKind;
use crate::sinks::submission::{ObservedTrack, TrackNotice, designation_of, suits};
use crate::store::{Review, StoredResult};

/// What the user asks for, among the tracks that a review keeps.
pub struct TrackChoice {
    /// In place of those that the format is meant for, unless it is empty.
    pub kinds: Vec<ObjectKind>,
    /// All, if it is empty.
    pub numbers: Vec<u64>,
}

impl TrackChoice {
    fn includes(&self, track: u64) -> bool {
        self.numbers.is_empty() || self.numbers.contains(&track)
    }
}

/// It has some observations.
pub struct ChosenTrack {
    pub label: TrackLabel,
    pub observed: ObservedTrack,
}

/// Takes the results of one file in turn.
pub struct TrackSelector<'a> {
    choice: &'a TrackChoice,
    /// The numbers that were asked for and have not been met.
    unseen: Vec<u64>,
    /// Each result's tracks are numbered on from the last one's, so that no two unknown objects share a name.
    numbers_used: u64,
    /// When each named object has a position.
    named: HashSet<(String, Timestamp)>,
}

impl<'a> TrackSelector<'a> {
    pub fn new(choice: &'a TrackChoice) -> Self {
        Self { choice, unseen: choice.numbers.clone(), numbers_used: 0, named: HashSet::new() }
    }

    /// The tracks for a format that is `meant` for one kind. Each is `prepared` before its points are chosen.
    pub fn choose(
        &mut self,
        result: &StoredResult,
        meant: ObjectKind,
        prepare: impl Fn(&mut Track),
        notices: &mut ExportNotices,
    ) -> Result<Vec<ChosenTrack>> {
        let (choice @ TrackChoice { kinds, .. }, review) = (self.choice, Review::read(result)?);
        let (place, mut chosen) = (notices.begin(&result.folder, self.numbers_used), Vec::new());
        for stored in result.tracks.iter().filter(|it| choice.includes(it.row.track)) {
            let (mut track, label) =
                (stored.to_track(), TrackLabel { result: place, track: stored.row.track });
            self.unseen.retain(|&number| number != track.id);
            notices.count_found();
            if review.as_ref().is_some_and(|review| !review.is_kept(track.id)) {
                notices.count_not_kept();
                continue;
            }
            let kind = track.identity.kind;
            if !(kinds.contains(&kind) || kinds.is_empty() && suits(kind, meant)) {
                notices.note(&label, TrackNotice::OtherKind(kind));
                continue;
            }
            prepare(&mut track);
            let observed = ObservedTrack {
                number: self.numbers_used.saturating_add(track.id),
                given_name: review.as_ref().and_then(|review| review.name(track.id)).map(str::to_owned),
                ..ObservedTrack::of(&track, &mut |notice| notices.note(&label, notice))
            };
            let is_named_as = |kind| designation_of(&observed, kind).is_some();
            if kind == ObjectKind::Unknown
                && [ObjectKind::Asteroid, ObjectKind::Satellite].map(is_named_as) == [true; 2]
                && is_named_as(meant)
            {
                notices.note(&label, TrackNotice::AmbiguousNumber(meant));
            }
            if !self.claim_name(&observed, meant) {
                notices.note(&label, TrackNotice::Repeated);
            } else if !observed.observations.is_empty() {
                chosen.push(ChosenTrack { label, observed });
            }
        }
        if let Some(review) = &review {
            self.warn_of_missing(result, review);
        }
        if review.is_none() && !chosen.is_empty() {
            notices.note_unreviewed(place);
        }
        self.numbers_used =
            self.numbers_used.saturating_add(result.tracks.last().map_or(0, |it| it.row.track));
        Ok(chosen)
    }

    pub fn ensure_all_found(&self) -> Result<()> {
        ensure!(self.unseen.is_empty(), "these results have no track {}", self.unseen[0]);
        Ok(())
    }

    fn warn_of_missing(&self, result: &StoredResult, review: &Review) {
        let is_wanted = |&track: &u64| review.is_kept(track) && self.choice.includes(track);
        for track in review.tracks().filter(is_wanted).filter(|&track| result.track(track).is_none()) {
            warn!(
                "track {track} is kept but left out: it is not in the tables of {}; a daemon may have reopened it",
                result.folder.display()
            );
        }
    }

    /// False if its object would be in two places at once.
    fn claim_name(&mut self, track: &ObservedTrack, kind: ObjectKind) -> bool {
        let Some(name) = designation_of(track, kind) else { return true };
        let claims = Vec::from_iter(track.observations.iter().map(|one| (name.clone(), one.time)));
        let is_free = claims.iter().all(|claim| !self.named.contains(claim));
        if is_free {
            self.named.extend(claims);
        }
        is_free
    }
}
