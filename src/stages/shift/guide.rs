//! The host's half of `shift`: keeps the reference, and decides what to do when the line halts.

use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use super::Config;
use super::anchors::{self, Choice, are_stars};
use super::correlate::Thumbnail;
use crate::frame::{Pose, Shape};
use crate::stages::common::plane::{Plane, median};
use crate::stages::common::state::{Anchor, Reference, State};

/// A lone anchor may be the mover itself, and is not followed.
const LEAST_ANCHORS: usize = 2;
/// Fewer than this may be too, and are dropped as soon as they disagree.
const DOUBTFUL_ANCHORS: usize = 4;
/// This many are a field beyond doubt.
const SURE_ANCHORS: usize = 8;
/// Frames in a row that must show some other texture, or stars under another sky, to start a sequence.
const PATIENCE: u32 = 10;
/// The star sigma of a field without stars, in pixels.
const DEFAULT_STAR_SIGMA: f32 = 1.4;
/// The fewest pixels at the very same top value that show where the sensor clips.
const PLATEAU: usize = 6;

/// What the engine should do with a frame that halted the line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// Run it again with the guide's reference and anchors, which may have changed.
    Retry,
    /// The same, after moving the history onto it: it was bent, and is now the reference.
    Rebase,
    /// Give it up.
    Blind,
    /// It shows another field: start a sequence with it.
    NewField,
}

/// What the pixels that reach `shift` can hold, in input units.
#[derive(Clone, Copy, Debug)]
pub struct Range {
    /// Between neighbouring values; 0 for floats.
    pub step: f32,
    /// The most that is sure not to be clipped by the file's type.
    pub largest: f32,
}

/// Frames in a row that have something in common.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Spell {
    length: u32,
    next: u64,
}

impl Spell {
    /// Adds the frame with this index, or starts again with it, and returns the length.
    fn extend(&mut self, index: u64) -> u32 {
        *self = Self {
            length: if index == self.next { self.length.saturating_add(1) } else { 1 },
            next: index + 1,
        };
        self.length
    }
}

/// The reference of one sequence.
#[derive(Clone, Serialize, Deserialize)]
pub struct Guide {
    config: Config,
    reference: Reference,
    /// The reference frame's own pose, once that is more than a shift.
    base: Option<Pose>,
    /// The index of the frame that the reference was last taken from, or looked for in.
    taken_at: u64,
    #[serde(with = "crate::packed")]
    anchors: Vec<Anchor>,
    /// Whether they are stars, and enough to be sure of it.
    on_stars: bool,
    /// Once anchors have proved to be movers or noise, only a star field is followed.
    wary: bool,
    thumbnail: Option<Thumbnail>,
    /// Frames that showed an unknown texture.
    strangers: Spell,
    /// Frames that were clouded or flooded.
    blinded: Spell,
}

impl Guide {
    /// A guide with no reference yet. The first frame halts the line to give it one.
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            base: None,
            reference: Reference { transparency: 1.0, saturation: f32::INFINITY, ..Reference::default() },
            taken_at: 0,
            anchors: Vec::new(),
            on_stars: false,
            wary: false,
            thumbnail: None,
            strangers: Spell::default(),
            blinded: Spell::default(),
        }
    }

    /// The reference as the frame with this index sees it.
    pub fn reference(&self, index: u64) -> Reference {
        let age = if self.config.hold_still { 0 } else { index.saturating_sub(self.taken_at) };
        Reference { age: u32::try_from(age).unwrap_or(u32::MAX), ..self.reference }
    }

    /// The pose of a frame that was placed against the current reference.
    pub fn pose(&self, shape: Shape, state: &State) -> Pose {
        let ([dx, dy], [base_dx, base_dy]) = (state.pose, self.reference.pose);
        if self.base.is_none() && state.bend.degree == 0 {
            return Pose::shifted(dx, dy);
        }
        let base = self.base.unwrap_or(Pose::shifted(base_dx, base_dy));
        Pose::fitted(shape, |[x, y]| {
            let [bent_x, bent_y] = state.bend.at(shape, [x as f32, y as f32]).map(f64::from);
            base.to_stars(x - (dx - base_dx) - bent_x, y - (dy - base_dy) - bent_y)
        })
    }

    /// The patches to follow.
    pub fn anchors(&self) -> &[Anchor] {
        &self.anchors
    }

    /// Poses worth trying for a frame whose anchors were not where they were expected.
    pub fn search(&self, image: Plane, state: &State) -> Vec<[f64; 2]> {
        let Some(thumbnail) = &self.thumbnail else { return Vec::new() };
        let [dx, dy] = self.reference.pose;
        let shifts = thumbnail.shifts_to(&Thumbnail::new(image, state.sky, state.noise));
        shifts.into_iter().map(|[x, y]| [dx + x, dy + y]).collect()
    }

    /// Judges a frame in which the field was found nowhere.
    pub fn give_up(&mut self, image: Plane, state: &State, index: u64) -> Advice {
        let choices = self.choose(image, state);
        if choices.len() < LEAST_ANCHORS {
            return Advice::Blind;
        }
        let never_found = self.reference(index).age <= 1 && !self.on_stars;
        if (never_found || self.anchors.len() < DOUBTFUL_ANCHORS) && !is_star_field(&choices) {
            (self.taken_at, self.wary) = (index, true);
            return self.adopt(Vec::new(), image, state);
        }
        let starry = is_star_field(&choices) && 3 * choices.len() >= self.anchors.len();
        if starry || self.strangers.extend(index) >= PATIENCE { Advice::NewField } else { Advice::Blind }
    }

    /// Judges a frame that is much dimmer or noisier than those before it. If it shows stars all the
    /// same, and the change has lasted or those frames showed none, it is they that don't belong.
    pub fn reconsider(&mut self, image: Plane, state: &State, index: u64) -> Advice {
        let lasting = self.blinded.extend(index).is_multiple_of(PATIENCE);
        let had_no_stars = self.anchors.is_empty() && !self.config.hold_still && self.reference.quantum > 0.0;
        if (lasting || had_no_stars) && is_star_field(&self.choose(image, state)) {
            Advice::NewField
        } else {
            Advice::Blind
        }
    }

    /// Takes a placed frame as the new reference, if it has anchors to offer.
    pub fn renew(&mut self, image: Plane, state: &State, range: Range, index: u64) -> Advice {
        let first = self.reference.quantum == 0.0;
        let (bottom, top) =
            image.pixels.iter().fold((f32::MAX, f32::MIN), |(low, high), &v| (low.min(v), high.max(v)));
        if first {
            if top <= bottom {
                return Advice::Blind;
            }
            self.reference.quantum =
                quantum(range.step, state.noise, (top - bottom).min(plausible_range(image, state)));
            self.reference.star_sigma = DEFAULT_STAR_SIGMA;
        }
        self.learn_saturation(image, state, range, top);
        self.taken_at = index;
        let choices = self.choose(image, state);
        if !first && self.anchors.is_empty() && is_star_field(&choices) {
            // The history holds no stars, and could not explain these.
            return Advice::NewField;
        }
        if is_star_field(&choices) || (!self.wary && choices.len() >= LEAST_ANCHORS) {
            return self.adopt(choices, image, state);
        }
        if first { self.adopt(Vec::new(), image, state) } else { Advice::Retry }
    }

    fn choose(&self, image: Plane, state: &State) -> Vec<Choice> {
        anchors::choose(
            image,
            state.sky,
            state.noise,
            self.reference.saturation,
            self.config.anchors as usize,
        )
    }

    fn adopt(&mut self, mut choices: Vec<Choice>, image: Plane, state: &State) -> Advice {
        if are_stars(&choices) {
            self.reference.star_sigma = median(choices.iter().filter_map(|choice| choice.star_sigma));
        }
        self.on_stars = is_star_field(&choices);
        if !self.anchors.is_empty() && state.transparency > 0.0 {
            self.reference.transparency = state.transparency;
        }
        if self.config.hold_still {
            choices.clear();
        }
        if self.base.is_some() || state.bend.degree > 0 {
            self.base = Some(self.pose(image.shape, state).tamed(image.shape));
        }
        self.anchors = choices.into_iter().map(|choice| choice.anchor).collect();
        self.reference.anchors = self.anchors.len() as u32;
        self.reference.pose = state.pose;
        if self.anchors.is_empty() {
            if !self.config.hold_still {
                warn!("there is nothing to lock on, so the field is taken to hold still");
            }
            self.thumbnail = None;
        } else {
            debug!(anchors = self.anchors.len(), star_sigma = self.reference.star_sigma, "new reference");
            self.thumbnail = Some(Thumbnail::new(image, state.sky, state.noise));
        }
        if state.bend.degree > 0 { Advice::Rebase } else { Advice::Retry }
    }

    /// A 16-bit file may clip at 4095, so the pixels are trusted before the type.
    fn learn_saturation(&mut self, image: Plane, state: &State, range: Range, top: f32) {
        let flat_topped = image.pixels.iter().filter(|&&pixel| pixel == top).count() >= PLATEAU;
        if flat_topped && top > state.sky + 20.0 * state.noise {
            self.reference.saturation = top;
        } else if top > self.reference.saturation || self.reference.saturation.is_infinite() {
            self.reference.saturation = range.largest;
        }
    }
}

fn is_star_field(choices: &[Choice]) -> bool {
    choices.len() >= SURE_ANCHORS && are_stars(choices)
}

/// A bound on the brightest star that one wild pixel does not move.
fn plausible_range(image: Plane, state: &State) -> f32 {
    let known =
        image.pixels.iter().step_by((image.pixels.len() / 100_000) | 1).filter(|pixel| !pixel.is_nan());
    let mut deviations: Vec<f32> = known.map(|pixel| (pixel - state.sky).abs()).collect();
    deviations.sort_unstable_by(|a, b| b.total_cmp(a));
    match deviations.get(deviations.len() / 1000 + 1) {
        Some(&bright) if bright > 0.0 => (64.0 * bright).max(1e5 * state.noise),
        _ => f32::INFINITY,
    }
}

/// A unit far below the noise, of which the history's 24 bits still span the brightest star.
fn quantum(step: f32, noise: f32, range: f32) -> f32 {
    let fine = if step > 0.0 { step / 64.0 } else { noise / 256.0 };
    fine.max(range / (1 << 22) as f32).clamp(f32::MIN_POSITIVE, 1e30)
}
