//! How the current frame is to be predicted: all that `whiten` knows apart from pixels.

use std::array::from_fn;
use std::f32::consts::PI;

use bytemuck::{Pod, Zeroable};

use super::{Config, TemplateMethod};
use crate::core::frame::Shape;
use crate::core::linear_system::solve;
use crate::stages::common::state::FrameState;

/// The longest history.
pub const MAX_HISTORY: usize = 64;
/// How far the matching kernel reaches, in pixels.
pub const RADIUS: usize = 3;
/// The kernel's side.
pub const TAPS: usize = 2 * RADIUS + 1;
/// Pixels by which the ring is wider and higher than a frame, so that jitter costs no history.
pub const SLACK: usize = 32;

/// An opening frame's neighbours rest only if this many other frames are left to predict it.
const LEAST_AWAKE: usize = 2;

/// One frame of the history.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct HistoryEntry {
    /// Its pose less the whole pixels by which it was moved.
    pub fraction: [f32; 2],
    /// The brightness of its stars; 0 while the slot is empty.
    pub transparency: f32,
}

/// Mirrors `TemplateModel` in `kernels/whiten/recipe.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TemplateModel {
    /// The history's frames, by slot.
    pub entries: [HistoryEntry; MAX_HISTORY],
    /// Each slot's share in the model.
    pub weights: [f32; MAX_HISTORY],
    /// Turns the model into the prediction.
    pub kernel: [[f32; TAPS]; TAPS],
    /// The ring's column and row that hold the current frame's first pixel.
    pub first_cell: [i32; 2],
    /// The frame's pose less the whole pixels that this takes up.
    pub fraction: [f32; 2],
    /// The star coordinates of the first column and row that the ring holds.
    pub window: [i32; 2],
    /// The same, one frame earlier.
    pub last_window: [i32; 2],
    /// The slot that the current frame will take.
    pub slot: u32,
    /// The slot after the newest.
    pub head: u32,
    /// The slots just before and after an opening frame's, or -1. They are left out of its prediction:
    /// nothing has been masked in them yet, and a slow object in them would cancel itself.
    pub resting: [i32; 2],
    /// Slots in use.
    pub frames: u32,
    /// The stars' brightness relative to the model's.
    pub gain: f32,
    /// Variance per unit of star light, with both in units of the sky's noise.
    pub photon: f32,
    /// The prediction's error as a share of the star light nearby.
    pub mismatch: f32,
}

impl TemplateModel {
    /// Places the frame in the ring, and predicts it from poses and transparencies alone.
    pub fn begin(&mut self, config: &Config, shape: Shape, state: &FrameState) {
        self.slot = u32::try_from(state.params.warm_up).unwrap_or(self.head);
        self.resting = [-1; 2];
        if state.params.warm_up >= 0 {
            self.entries[self.slot as usize].transparency = 0.0;
            let neighbours = [state.params.warm_up - 1, state.params.warm_up + 1];
            if self.filled().filter(|(slot, _)| !neighbours.contains(&(*slot as i32))).count() >= LEAST_AWAKE
            {
                self.resting = neighbours.map(|slot| if slot < config.history as i32 { slot } else { -1 });
            }
        }
        let offset = state.pose.map(|shift| shift.round_ties_even() as i32);
        let lengths = [shape.width, shape.height].map(|length| (length + SLACK) as i32);
        self.first_cell = from_fn(|axis| (-offset[axis]).rem_euclid(lengths[axis]));
        self.fraction = from_fn(|axis| (state.pose[axis] - f64::from(offset[axis])) as f32);
        self.last_window = self.window;
        self.window = from_fn(|axis| self.window[axis].clamp(-offset[axis] - SLACK as i32, -offset[axis]));

        self.frames = self.filled().count() as u32;
        let frames = self.frames.max(1) as f32;
        self.weights = from_fn(|slot| if self.uses(slot) { 1.0 / frames } else { 0.0 });
        let light: f32 = self.filled().map(|(_, entry)| entry.transparency).sum();
        let (mut gain, mut lag) = (1.0, [0.0; 2]);
        if config.method == TemplateMethod::Matched && light > 0.0 {
            gain = state.transparency * frames / light;
            lag = from_fn(|axis| {
                self.filled().map(|(_, entry)| entry.transparency * self.lag(entry)[axis]).sum::<f32>()
                    / light
            });
        }
        let [across, down] = lag.map(lanczos);
        self.gain = gain;
        self.kernel = down.map(|down| across.map(|across| gain * down * across));
        if config.method == TemplateMethod::Polynomial {
            self.weigh_by_polynomial(config);
        }
    }

    /// Notes that the current frame is now in its slot.
    pub fn commit(&mut self, config: &Config, state: &FrameState) {
        self.entries[self.slot as usize] =
            HistoryEntry { fraction: self.fraction, transparency: state.transparency };
        self.head = (self.slot + 1) % config.history;
    }

    /// Whether a slot holds a frame that is not resting.
    pub fn uses(&self, slot: usize) -> bool {
        self.entries[slot].transparency > 0.0 && !self.resting.contains(&(slot as i32))
    }

    /// The slots in use.
    pub fn filled(&self) -> impl Iterator<Item = (usize, &HistoryEntry)> {
        self.entries.iter().enumerate().filter(|(slot, _)| self.uses(*slot))
    }

    /// Where an entry's stars lie relative to the current frame's, within a pixel.
    pub fn lag(&self, entry: &HistoryEntry) -> [f32; 2] {
        from_fn(|axis| entry.fraction[axis] - self.fraction[axis])
    }

    /// `weights = M (M'M + ridge I)^-1 m(0)`, where the rows of `M` are the monomials of the lags.
    fn weigh_by_polynomial(&mut self, config: &Config) {
        let degree = config.degree as i32;
        let monomials = |[x, y]: [f32; 2]| -> Vec<f64> {
            let of_order = |order| {
                (0..=order).map(move |power| f64::from(x).powi(order - power) * f64::from(y).powi(power))
            };
            (0..=degree).flat_map(of_order).collect()
        };
        let rows: Vec<_> = self.filled().map(|(slot, entry)| (slot, monomials(self.lag(entry)))).collect();
        let terms = monomials([0.0; 2]).len();
        let entry = |i: usize, j: usize| match j {
            _ if j == terms => f64::from(i == 0),
            // The constant goes free, so that the weights add up to one.
            _ => {
                rows.iter().map(|(_, row)| row[i] * row[j]).sum::<f64>()
                    + if i == j && i > 0 { config.ridge } else { 0.0 }
            }
        };
        let mut system: Vec<f64> = (0..terms).flat_map(|i| (0..=terms).map(move |j| entry(i, j))).collect();
        let Some(solution) = solve(&mut system, terms) else { return };
        for (slot, row) in &rows {
            self.weights[*slot] = row.iter().zip(&solution).map(|(a, b)| a * b).sum::<f64>() as f32;
        }
    }
}

/// The taps that sample a row `offset` pixels to the right of their centre.
pub fn lanczos(offset: f32) -> [f32; TAPS] {
    let tap = |distance: f32| match distance.abs() {
        ..1e-4 => 1.0,
        distance if distance >= 3.0 || distance.fract() == 0.0 => 0.0,
        _ => 3.0 * (PI * distance).sin() * (PI * distance / 3.0).sin() / (PI * distance).powi(2),
    };
    let taps: [f32; TAPS] = from_fn(|index| tap(index as f32 - RADIUS as f32 - offset));
    let sum: f32 = taps.iter().sum();
    taps.map(|tap| tap / sum)
}
