//! Keeps two objects from going out under one label.

use anyhow::{Result, ensure};

use super::notices::ExportNotices;
use super::selection::ChosenTrack;
use crate::sinks::submission::{ObjectLabel, SubmissionFormat, UsedLabels};

/// Gives a free number to each unknown track whose label is another's: a name that was given, or that of an earlier
/// track where the format's numbers have come round.
pub fn make_unique(
    mut tracks: Vec<(&dyn SubmissionFormat, &mut ChosenTrack)>,
    notices: &mut ExportNotices,
) -> Result<()> {
    let mut used = UsedLabels::default();
    // Names have the first claim, and then the tracks that can keep their own numbers.
    tracks.sort_by_cached_key(|(format, track)| {
        matches!(format.label(&track.observed), ObjectLabel::Generated(_))
    });
    tracks.retain(|(format, track)| {
        let label = format.label(&track.observed);
        let is_taken = used.is_taken(&label);
        used.add(label);
        is_taken
    });
    for (format, ChosenTrack { label, observed }) in tracks {
        ensure!(
            used.make_unique(format, observed, &mut |notice| notices.note(label, notice)),
            "there are more unknown objects than the format has numbers for; export fewer results at a time"
        );
        used.add(format.label(observed));
    }
    Ok(())
}
