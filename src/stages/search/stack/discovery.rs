//! Finds a window's objects: those that are known already, and the new ones among its seeds.

use anyhow::Result;
use tracing::debug;

use super::candidate::{self, CandidateSeed, CandidateTimeBin, StackCandidate};
use super::frame_store::FrameStore;
use super::object::{StackedObject, measure_points};
use super::rejections::RejectionLog;
use super::seeds::{Seed, promising};
use super::window::StackWindow;
use crate::core::trace;

/// Seeds that are held to one threshold: those of every velocity, or those of one target.
pub struct PromisingSeeds<'a> {
    window: StackWindow<'a>,
    seeds: Vec<CandidateSeed>,
}

impl<'a> PromisingSeeds<'a> {
    /// Those `seeds` that may reach the window's threshold.
    pub fn of(store: &dyn FrameStore, window: &StackWindow<'a>, seeds: &[Seed]) -> Result<Self> {
        let seed = |motion| CandidateSeed { motion, frames: window.nearby_frames(), is_continuation: false };
        Ok(Self {
            window: window.clone(),
            seeds: promising(store, window, seeds)?.into_iter().map(seed).collect(),
        })
    }
}

/// Looks for the known objects in the window's new frames.
pub fn extend_known(
    store: &dyn FrameStore,
    window: &StackWindow,
    objects: &mut [StackedObject],
) -> Result<()> {
    let (sought, seeds): (Vec<_>, Vec<_>) =
        objects.iter_mut().filter_map(|object| object.seed(window).map(|seed| (object, seed))).unzip();
    for (object, fit) in sought.into_iter().zip(candidate::fit(store, window, &seeds)?) {
        fit.inspect(|fit| object.extend(fit, window));
    }
    Ok(())
}

/// Adds the objects that one window's `seed_sets` lead to, and gives all objects their points in it.
pub fn add_objects(
    store: &dyn FrameStore,
    seed_sets: &[PromisingSeeds],
    objects: &mut Vec<StackedObject>,
    rejections: &mut RejectionLog,
) -> Result<()> {
    for set in seed_sets {
        trace::in_span("candidates", None, || discover(store, set, objects, rejections))?;
    }
    seed_sets.first().map_or(Ok(()), |set| measure_points(store, &set.window, objects))
}

/// Adds the objects that are new, of those that the seeds lead to.
fn discover(
    store: &dyn FrameStore,
    PromisingSeeds { window, seeds }: &PromisingSeeds,
    objects: &mut Vec<StackedObject>,
    rejections: &mut RejectionLog,
) -> Result<()> {
    if seeds.is_empty() {
        return Ok(());
    }
    let is_new = |objects: &[StackedObject], candidate: &StackCandidate| {
        let others = Vec::from_iter(objects.iter().filter(|object| !object.is_part_of(candidate, window)));
        let is_explained =
            |bin: &CandidateTimeBin| others.iter().any(|other| other.explains(candidate, bin, window));
        candidate.passes_threshold(window, is_explained)
    };
    let mut candidates = Vec::from_iter(candidate::fit(store, window, seeds)?.into_iter().flatten());
    // Each test is far cheaper than the next, and than the coadds of `test_motion`.
    candidates
        .retain(|candidate| candidate.passes_threshold(window, |_| false) && is_new(objects, candidate));
    // The strongest go first, so that they explain the candidates that merely cross their paths.
    candidates.sort_by(|a, b| b.sum().significance().total_cmp(&a.sum().significance()));
    let extended = Vec::from_iter(candidates.extract_if(.., |candidate| candidate.rejection.is_some()));
    let frame = window.exposures[window.frames.end - 1].origin.index;
    debug!(
        frame,
        size = window.size,
        seeds = seeds.len(),
        candidates = candidates.len(),
        "searched a window"
    );
    for candidate in candidate::test_motion(store, window, candidates)?.iter().chain(&extended) {
        if !is_new(objects, candidate) {
            continue;
        }
        if let Some(reason) = candidate.rejection {
            rejections.note(candidate, reason, window);
            continue;
        }
        objects.retain(|object| !object.is_part_of(candidate, window));
        match objects.iter_mut().find(|object| object.continues_as(candidate, window)) {
            Some(object) => object.update_motion(candidate, window),
            None => objects.push(StackedObject::new(candidate, window)),
        }
    }
    Ok(())
}
