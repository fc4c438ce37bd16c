//! How templates are made: the stage's options, and the parameters that follow for the current frame.

use std::array::from_fn;
use std::f32::consts::PI;

use bytemuck::{Pod, Zeroable};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::core::frame::Shape;
use crate::core::linear_system::solve;
use crate::stages::common::state::FrameState;

/// The longest `history`.
pub const MAX_HISTORY: usize = 64;
/// The method `matched` needs only the history's mean, so a longer one shares this many slots among its frames.
const MAX_MATCHED_SLOTS: u32 = 12;
/// Frames that fill the history before any is searched. Each needs a slot to itself, to be taken out again.
pub const WARM_UP_FRAMES: usize = 8;
/// The radius of the PSF-matching kernel, in pixels.
pub const KERNEL_RADIUS: usize = 3;
/// The kernel's side, in pixels.
pub const KERNEL_SIDE: usize = 2 * KERNEL_RADIUS + 1;
/// Pixels by which the history is wider and higher than a frame, so that jitter loses none of it.
pub const HISTORY_MARGIN: usize = 32;

/// The highest `degree` of the `polynomial` method.
const MAX_SHIFT_DEGREE: usize = 4;
/// Within this many pixels of its centre the Lanczos kernel is taken as 1, since its formula gives 0 / 0.
const LANCZOS_CENTRE: f32 = 1e-4;
/// A warm-up frame's neighbours are left out of its template only if this many other frames remain.
const MIN_TEMPLATE_FRAMES: usize = 2;

/// Predicts stars and sky from earlier frames and subtracts them, leaving noise and what moved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How many earlier frames make the prediction.
    #[schemars(range(min = 2, max = MAX_HISTORY))]
    pub history: u32,
    /// How they are combined.
    pub method: TemplateMethod,
    /// For `polynomial`: the highest power of the shift.
    #[schemars(range(min = 0, max = MAX_SHIFT_DEGREE))]
    pub degree: u32,
    /// For `polynomial` and `regression`: how strongly the weights are held back.
    #[schemars(range(min = 1e-9, max = 1e3))]
    pub ridge: f64,
    /// For how many frames in a row a detected object is kept out of a pixel's history.
    #[schemars(range(min = 0, max = 250))]
    pub hold: u32,
}

/// How the history becomes a prediction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[repr(i32)]
pub enum TemplateMethod {
    /// The mean, fitted to this frame's seeing, transparency and shift.
    Matched,
    /// A weighted sum, with weights from the frames' shifts alone.
    Polynomial,
    /// A weighted sum, with weights fitted to this frame's stars.
    Regression,
    /// The median of each pixel over the aligned frames.
    Median,
}

impl Default for Config {
    fn default() -> Self {
        Self { history: 24, method: TemplateMethod::Matched, degree: 2, ridge: 1e-3, hold: 60 }
    }
}

impl Config {
    /// How many frames are summed in one slot of the history.
    pub fn frames_per_slot(&self) -> u32 {
        let most =
            if self.method == TemplateMethod::Matched { self.history / WARM_UP_FRAMES as u32 } else { 1 };
        self.history.div_ceil(MAX_MATCHED_SLOTS).min(most).max(1)
    }

    /// The lowest bits of a stored value, which count its frames.
    pub fn count_mask(&self) -> u32 {
        self.frames_per_slot().next_power_of_two() - 1
    }

    /// How many slots the history has.
    pub fn slots(&self) -> u32 {
        self.history.div_ceil(self.frames_per_slot())
    }
}

/// A PSF-matching kernel, row after row.
pub type MatchingKernel = [[f32; KERNEL_SIDE]; KERNEL_SIDE];

/// What is known of the frames in one slot of the history, apart from their pixels.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct HistoryEntry {
    /// The mean of their poses, each less the whole pixels by which it was moved.
    pub fraction: [f32; 2],
    /// The total brightness of their stars; 0 while the slot is empty.
    pub transparency: f32,
    pub frames: u32,
}

/// How the current frame's template is made from the history, and how noisy the difference is.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TemplateModel {
    /// By slot.
    pub entries: [HistoryEntry; MAX_HISTORY],
    /// Each slot's weight in the template.
    pub weights: [f32; MAX_HISTORY],
    /// Matches the template's PSF, position and brightness to the frame's.
    pub kernel: MatchingKernel,
    /// The column and row of the history that hold the current frame's first pixel.
    pub first_cell: [i32; 2],
    /// The frame's pose less the whole pixels that `first_cell` accounts for.
    pub fraction: [f32; 2],
    /// The first column and row that the history covers, in the pixels of the sequence's first frame.
    pub window: [i32; 2],
    /// The same, one frame earlier.
    pub last_window: [i32; 2],
    /// The slot that the current frame will take.
    pub slot: u32,
    /// Whether it is added to the frames there. Otherwise it replaces them.
    pub adds: u32,
    /// The slot of the next frame.
    pub head: u32,
    /// The slots just before and after a warm-up frame's, or -1. They are left out of its template: nothing
    /// has been masked in them yet, and a slow object in them would cancel itself.
    pub left_out: [i32; 2],
    /// How many frames the template uses.
    pub frames: u32,
    /// The stars' brightness relative to the template's.
    pub gain: f32,
    /// Variance per unit of star light, with both in units of the sky's noise.
    pub photon: f32,
    /// The matched template's error, as a share of the brightest star light nearby.
    pub mismatch: f32,
}

impl TemplateModel {
    /// Positions the frame in the history, and sets a first kernel and weights from poses and transparencies.
    pub fn begin(&mut self, config: &Config, shape: Shape, state: &FrameState) {
        let warm_up = state.params.warm_up;
        self.slot = u32::try_from(warm_up).unwrap_or(self.head);
        let has_room = (1..config.frames_per_slot()).contains(&self.entries[self.slot as usize].frames);
        self.adds = (warm_up < 0 && has_room).into();
        self.left_out = [-1; 2];
        if warm_up >= 0 {
            self.entries[self.slot as usize].transparency = 0.0;
            let neighbours = [warm_up - 1, warm_up + 1];
            let others = self.used_slots().filter(|(slot, _)| !neighbours.contains(&(*slot as i32)));
            if others.count() >= MIN_TEMPLATE_FRAMES {
                self.left_out = neighbours.map(|slot| if slot < config.slots() as i32 { slot } else { -1 });
            }
        }

        let offset = state.pose.map(|shift| shift.round_ties_even() as i32);
        let lengths = [shape.width, shape.height].map(|length| (length + HISTORY_MARGIN) as i32);
        self.first_cell = from_fn(|axis| (-offset[axis]).rem_euclid(lengths[axis]));
        self.fraction = from_fn(|axis| (state.pose[axis] - f64::from(offset[axis])) as f32);
        self.last_window = self.window;
        self.window =
            from_fn(|axis| self.window[axis].clamp(-offset[axis] - HISTORY_MARGIN as i32, -offset[axis]));

        self.frames = self.used_slots().map(|(_, entry)| entry.frames).sum();
        let frames = self.frames.max(1) as f32;
        self.weights = from_fn(|slot| if self.uses(slot) { 1.0 / frames } else { 0.0 });
        let light: f32 = self.used_slots().map(|(_, entry)| entry.transparency).sum();
        let (mut gain, mut mean_offset) = (1.0, [0.0; 2]);
        if config.method == TemplateMethod::Matched && light > 0.0 {
            gain = state.transparency * frames / light;
            let moment = |entry: &HistoryEntry, axis: usize| entry.transparency * self.offset_of(entry)[axis];
            mean_offset =
                from_fn(|axis| self.used_slots().map(|(_, entry)| moment(entry, axis)).sum::<f32>() / light);
        }
        let [across, down] = mean_offset.map(lanczos);
        self.gain = gain;
        self.kernel = down.map(|down| across.map(|across| gain * down * across));
        if config.method == TemplateMethod::Polynomial {
            self.set_polynomial_weights(config);
        }
    }

    /// Notes that the current frame is now in its slot.
    pub fn commit(&mut self, config: &Config, state: &FrameState) {
        let entry = &mut self.entries[self.slot as usize];
        if self.adds == 0 {
            *entry = HistoryEntry { fraction: self.fraction, transparency: state.transparency, frames: 1 };
        } else {
            (entry.transparency, entry.frames) = (entry.transparency + state.transparency, entry.frames + 1);
            let share = state.transparency / entry.transparency;
            entry.fraction =
                from_fn(|axis| entry.fraction[axis] + share * (self.fraction[axis] - entry.fraction[axis]));
        }
        let moves_on = state.params.warm_up >= 0 || entry.frames == config.frames_per_slot();
        self.head = (self.slot + u32::from(moves_on)) % config.slots();
    }

    /// Whether a slot is filled, and not left out.
    pub fn uses(&self, slot: usize) -> bool {
        self.entries[slot].transparency > 0.0 && !self.left_out.contains(&(slot as i32))
    }

    /// The slots that the template uses.
    pub fn used_slots(&self) -> impl Iterator<Item = (usize, &HistoryEntry)> {
        self.entries.iter().enumerate().filter(|(slot, _)| self.uses(*slot))
    }

    /// Where an entry's stars lie relative to the current frame's, within a pixel.
    pub fn offset_of(&self, entry: &HistoryEntry) -> [f32; 2] {
        from_fn(|axis| entry.fraction[axis] - self.fraction[axis])
    }

    /// `weights = M (M'M + ridge I)^-1 m(0)`, where the rows of `M` are the monomials of the slots' offsets.
    fn set_polynomial_weights(&mut self, config: &Config) {
        let degree = config.degree as i32;
        let monomials = |[x, y]: [f32; 2]| -> Vec<f64> {
            let of_order = |order| {
                (0..=order).map(move |power| f64::from(x).powi(order - power) * f64::from(y).powi(power))
            };
            (0..=degree).flat_map(of_order).collect()
        };
        let rows: Vec<_> =
            self.used_slots().map(|(slot, entry)| (slot, monomials(self.offset_of(entry)))).collect();
        let terms = monomials([0.0; 2]).len();
        let product = |i: usize, j: usize| rows.iter().map(|(_, row)| row[i] * row[j]).sum::<f64>();
        // The constant term has no ridge, so that the weights add up to one.
        let ridge = |i: usize, j: usize| if i == j && i > 0 { config.ridge } else { 0.0 };
        let entry = |i, j| if j == terms { f64::from(i == 0) } else { product(i, j) + ridge(i, j) };
        let mut system: Vec<f64> = (0..terms).flat_map(|i| (0..=terms).map(move |j| entry(i, j))).collect();
        let Some(solution) = solve(&mut system, terms) else { return };
        for (slot, row) in &rows {
            self.weights[*slot] = row.iter().zip(&solution).map(|(a, b)| a * b).sum::<f64>() as f32;
        }
    }
}

/// The Lanczos taps that sample a row `offset` pixels to the right of their centre.
pub fn lanczos(offset: f32) -> [f32; KERNEL_SIDE] {
    let tap = |distance: f32| match distance.abs() {
        ..LANCZOS_CENTRE => 1.0,
        distance if distance >= 3.0 || distance.fract() == 0.0 => 0.0,
        _ => 3.0 * (PI * distance).sin() * (PI * distance / 3.0).sin() / (PI * distance).powi(2),
    };
    let taps: [f32; KERNEL_SIDE] = from_fn(|index| tap(index as f32 - KERNEL_RADIUS as f32 - offset));
    let sum: f32 = taps.iter().sum();
    taps.map(|tap| tap / sum)
}

crate::core::share_with_cuda!("whiten_model");
