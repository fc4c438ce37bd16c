//! A lost tracklet waits some frames before it is closed. Meanwhile another thread works out its appearance, which is
//! most of the cost of its vetting. That changes no result.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::super::linked_detection::LinkedDetection;
use super::appearance::Appearance;

/// Whichever thread needs it first works it out. It is `None` without a cutout.
pub type LazyAppearance = Arc<LazyLock<Option<Appearance>, Box<dyn FnOnce() -> Option<Appearance> + Send>>>;

/// The serial and the slot of each of a tracklet's links, the last first.
type LinksKey = Vec<(u64, usize)>;

/// Those that were started early.
#[derive(Clone, Default)]
pub struct EarlyAppearances(BTreeMap<LinksKey, LazyAppearance>);

impl EarlyAppearances {
    /// Starts on the `appearance` of these `links`.
    pub fn start(&mut self, links: &[LinkedDetection], appearance: LazyAppearance) {
        // The only thread would never get to it, and its queue would grow.
        if rayon::current_num_threads() > 1 {
            self.0.insert(key_of(links), Arc::clone(&appearance));
            rayon::spawn(move || _ = LazyLock::force(&appearance));
        }
    }

    /// That of exactly these `links`. A tracklet that has since been stitched, or has traded links at a crossing, has none.
    pub fn get(&self, links: &[LinkedDetection]) -> Option<LazyAppearance> {
        self.0.get(&key_of(links)).cloned()
    }

    /// Forgets those that end before the frame `serial`.
    pub fn forget_before(&mut self, serial: u64) {
        self.0 = self.0.split_off(&[(serial, 0)][..]);
    }
}

fn key_of(links: &[LinkedDetection]) -> LinksKey {
    links.iter().rev().map(|link| (link.serial, link.slot)).collect()
}
