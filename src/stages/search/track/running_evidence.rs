//! Weighs a chain's links in turn, to find where their evidence peaks.
//! What follows are chance detections past the object's last.

use super::kalman::KalmanFilter;
use super::linked_detection::LinkedDetection;
use crate::stages::common::clock::CadenceEstimate;

/// Each link must bring this much evidence.
const LINK_PENALTY: f64 = 1.0;
/// What follows an unexpected absence must bring this much: more than one lucky detection can.
const GAP_PENALTY: f64 = 10.0;

/// That of the links so far.
pub struct RunningEvidence {
    /// The state after all of them.
    pub filter: KalmanFilter,
    /// After how many it peaks.
    pub best_length: usize,
    length: usize,
    /// What the links after those have brought, less their penalties.
    balance: f64,
}

impl RunningEvidence {
    /// That of two or more links.
    pub fn of(links: &[LinkedDetection], timing: CadenceEstimate) -> Option<Self> {
        let [first, second, rest @ ..] = links else { return None };
        let filter = KalmanFilter::new(first, second, timing);
        let mut running = Self { filter, best_length: 2, length: 2, balance: 0.0 };
        for link in rest {
            running.push(link);
        }
        Some(running)
    }

    /// Takes the next link, and returns its evidence.
    pub fn push(&mut self, link: &LinkedDetection) -> f64 {
        let penalty = if self.filter.is_unexpected(link.serial) { GAP_PENALTY } else { LINK_PENALTY };
        let evidence = self.filter.weigh_and_update(link);
        self.length += 1;
        self.balance += evidence - penalty;
        if self.balance > 0.0 {
            (self.best_length, self.balance) = (self.length, 0.0);
        }
        evidence
    }
}
