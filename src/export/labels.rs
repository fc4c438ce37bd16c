//! Keeps two objects from going out under one label.

use std::collections::HashSet;

use anyhow::{Context, Result};

use super::notices::ExportNotices;
use super::selection::ChosenTrack;
use crate::sinks::submission::{ObjectLabel, SubmissionFormat, TrackNotice};

/// IOD has this many numbers for unknown objects, and the other formats have more.
const MAX_TRIES: usize = 10_000;

/// Gives a free number to each unknown track whose label is another's: a name that was given, or that of an earlier
/// track where the format's numbers have come round. Case is ignored, since a recipient may do so.
pub fn make_unique(
    tracks: Vec<(&dyn SubmissionFormat, &mut ChosenTrack)>,
    notices: &mut ExportNotices,
) -> Result<()> {
    let mut next = tracks.iter().map(|(_, track)| track.observed.number).max().unwrap_or(0);
    let (mut taken, mut unknown) = (HashSet::new(), Vec::new());
    for (format, track) in tracks {
        match format.label(&track.observed) {
            ObjectLabel::Given(name) => drop(taken.insert(name.to_lowercase())),
            ObjectLabel::Generated(_) => unknown.push((format, track)),
        }
    }
    let mut claim = |format: &dyn SubmissionFormat, track: &ChosenTrack| {
        let (ObjectLabel::Given(label) | ObjectLabel::Generated(label)) = format.label(&track.observed);
        taken.insert(label.to_lowercase())
    };
    unknown.retain(|(format, track)| !claim(*format, track));
    for (format, track) in unknown {
        let mut tries = (0..MAX_TRIES).map(|_| {
            next = next.wrapping_add(1);
            track.observed.number = next;
            claim(format, track)
        });
        tries.find(|&is_free| is_free).context(
            "there are more unknown objects than the format has numbers for; export fewer results at a time",
        )?;
        notices.note(&track.label, TrackNotice::Renumbered);
    }
    Ok(())
}
