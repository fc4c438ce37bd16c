//! Keeps two objects in one file from having one label.

use std::collections::HashSet;

use super::format::{ObjectLabel, SubmissionFormat};
use super::observation::{ObservedTrack, TrackNotice};

/// No format whose numbers come round has more.
const NUMBERS: u64 = 1_000_000;

/// The labels in one file. Case is ignored, since a recipient may do so.
#[derive(Default)]
pub struct UsedLabels {
    given: HashSet<String>,
    generated: HashSet<String>,
    /// So many of the highest numbers are known to be taken.
    taken_numbers: u64,
}

impl UsedLabels {
    /// Those in a text that the format has written.
    pub fn in_text(format: &dyn SubmissionFormat, text: &str) -> Self {
        let mut labels = Self::default();
        labels.add_written(format, text);
        labels
    }

    pub fn add(&mut self, label: ObjectLabel) {
        match label {
            ObjectLabel::Given(name) => self.given.insert(name.to_lowercase()),
            ObjectLabel::Generated(tag) => self.generated.insert(tag.to_lowercase()),
        };
    }

    pub fn add_written(&mut self, format: &dyn SubmissionFormat, text: &str) {
        text.lines().filter_map(|line| format.label_in(line)).for_each(|label| self.add(label));
    }

    /// Whether it stands for another object.
    pub fn is_taken(&self, label: &ObjectLabel) -> bool {
        let text = label.text().to_lowercase();
        self.generated.contains(&text)
            || matches!(label, ObjectLabel::Generated(_)) && self.given.contains(&text)
    }

    /// Gives an unknown track a free number if its own is taken. False if the track can have no label of its own.
    pub fn make_unique(
        &mut self,
        format: &dyn SubmissionFormat,
        track: &mut ObservedTrack,
        notify: &mut dyn FnMut(TrackNotice),
    ) -> bool {
        let notice = match format.label(track) {
            label if !self.is_taken(&label) => return true,
            ObjectLabel::Given(_) => TrackNotice::NumberTaken,
            ObjectLabel::Generated(_) if self.renumber(format, track) => TrackNotice::Renumbered,
            ObjectLabel::Generated(_) => TrackNotice::NoNumberLeft,
        };
        notify(notice);
        notice == TrackNotice::Renumbered
    }

    /// Takes the highest free number, which later tracks are least likely to need.
    fn renumber(&mut self, format: &dyn SubmissionFormat, track: &mut ObservedTrack) -> bool {
        while self.taken_numbers < NUMBERS {
            track.number = NUMBERS - 1 - self.taken_numbers;
            if !self.is_taken(&format.label(track)) {
                return true;
            }
            self.taken_numbers += 1;
        }
        false
    }
}
