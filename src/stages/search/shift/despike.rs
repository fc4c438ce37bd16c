//! A frame's light without its sky and its hot pixels, in which stars and texture are looked for.
//!
//! The optics spread a star over its neighbours, and a defect keeps to a pixel, a column or a few pixels. Both
//! filters here keep only light that is spread, so they need no map of the defects.

use anyhow::Result;
use multiversion::multiversion;
use rayon::prelude::*;

use crate::backend::cpu::{self, CpuArena};
use crate::core::buffer::zeroed;
use crate::core::frame::Shape;
use crate::stages::common::image_view::{ImageView, SIDES, at_least, at_most, or_zero, repeat_edges};
use crate::stages::common::mesh::{CpuMesh, MeshKind};

/// How the light of single pixels is taken out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SpikeFilter {
    /// The median of 3x3 pixels. No defect of up to four pixels is left, but little of a very sharp star.
    Median,
    /// The least of a pixel and of its neighbours' means along each axis. It keeps the sharpest stars, and also
    /// clusters of hot pixels, unless one of them is blank.
    BothAxes,
}

/// A filtered copy of a frame, less its sky.
pub struct DespikedImage {
    pub shape: Shape,
    /// The frame's pixels along each side of one of these.
    pub bin: usize,
    pub light: Vec<f32>,
    /// Its own noise, which the filter has lowered.
    pub mesh: CpuMesh,
    /// The typical sky that was taken off before the binning.
    earlier_sky: f32,
    noise_floor: f32,
}

impl DespikedImage {
    /// Filters a frame. The result's noise is taken to be no less than `noise_floor`.
    pub fn new(image: ImageView, filter: SpikeFilter, noise_floor: f32) -> Result<Self> {
        let (shape, mut light) = (image.shape, zeroed(image.shape.pixels())?);
        let scratch = || [(); 6].map(|()| vec![0.0; shape.width + 2]);
        cpu::rows(&mut light, shape.width)
            .for_each_init(scratch, |scratch, (y, row)| filter_row(image, y as i32, filter, scratch, row));
        Self::less_sky(light, shape, 1, noise_floor)
    }

    /// The means of squares of `bin` pixels, in which a wide or trailed star stands out more.
    pub fn binned(&self, bin: usize) -> Result<Self> {
        let shape = Shape { width: self.shape.width / bin, height: self.shape.height / bin };
        let (mut light, share) = (zeroed::<f32>(shape.pixels())?, 1.0 / (bin * bin) as f32);
        cpu::rows(&mut light, shape.width).for_each(|(row, means)| {
            for y in (row * bin..).take(bin) {
                for (mean, pixels) in means.iter_mut().zip(self.view().row(y as i32).chunks(bin)) {
                    *mean += share * pixels.iter().copied().map(or_zero).sum::<f32>();
                }
            }
        });
        let binned = Self::less_sky(light, shape, bin, self.noise_floor / bin as f32)?;
        Ok(Self { earlier_sky: self.mesh.typical.level, ..binned })
    }

    pub fn view(&self) -> ImageView<'_> {
        ImageView::new(&self.light, self.shape)
    }

    /// The sky that was taken off a pixel; after binning, only roughly.
    pub fn sky_at(&self, [x, y]: [i32; 2]) -> f32 {
        self.earlier_sky + self.mesh.row(y as usize).level(x as usize)
    }

    fn less_sky(mut light: Vec<f32>, shape: Shape, bin: usize, noise_floor: f32) -> Result<Self> {
        let mut mesh = CpuArena::build(|arena| CpuMesh::new(shape, arena))?;
        mesh.measure(ImageView::new(&light, shape), MeshKind::Sky, noise_floor);
        cpu::rows(&mut light, shape.width).for_each(|(y, row)| {
            row.iter_mut().zip(mesh.row(y).levels()).for_each(|(light, level)| *light -= level);
        });
        Ok(Self { shape, bin, light, mesh, earlier_sky: 0.0, noise_floor })
    }
}

/// Filters row `y`. The scratch rows are a pixel longer at each end.
#[multiversion(targets("x86_64+avx2"))]
fn filter_row(image: ImageView, y: i32, filter: SpikeFilter, scratch: &mut [Vec<f32>; 6], row: &mut [f32]) {
    let width = row.len();
    for (copy, y) in scratch.iter_mut().zip(y - 1..=y + 1) {
        copy[1..=width].copy_from_slice(image.row(y));
        if filter == SpikeFilter::Median {
            // An interpolation would take up the light of a hot neighbour.
            let darkest_side =
                |x: usize| image.around(x as i32, y, SIDES).into_iter().fold(f32::NAN, f32::min);
            cpu::positions(image.row(y), f32::is_nan).for_each(|x| copy[x + 1] = darkest_side(x));
        }
        repeat_edges(copy, 1);
    }
    let [above, own, below, lows, middles, highs] = scratch.each_mut().map(|row| &mut row[..width + 2]);
    if filter == SpikeFilter::BothAxes {
        let rows = above.array_windows().zip(own.array_windows()).zip(below.array_windows());
        for (value, ((&[nw, n, ne], &[w, centre, e]), &[sw, s, se])) in row.iter_mut().zip(rows) {
            let has_blank = ((nw + ne) + (sw + se) + (n + s) + (w + e) + centre).is_nan();
            *value = if has_blank { f32::NAN } else { at_most(centre, 0.5 * at_most(n + s, w + e)) };
        }
        return;
    }
    // With each column sorted, the median is that of the highest low, the middle middle and the lowest high.
    for x in 0..width + 2 {
        let (a, b, c) = (above[x], own[x], below[x]);
        (lows[x], middles[x], highs[x]) =
            (at_most(at_most(a, b), c), middle(a, b, c), at_least(at_least(a, b), c));
    }
    let columns = lows.array_windows().zip(middles.array_windows()).zip(highs.array_windows());
    for (value, ((&[a, b, c], &[d, e, f]), &[g, h, i])) in row.iter_mut().zip(columns) {
        *value = middle(at_least(at_least(a, b), c), middle(d, e, f), at_most(at_most(g, h), i));
    }
}

/// The median of three values.
#[inline(always)]
pub fn middle(a: f32, b: f32, c: f32) -> f32 {
    at_least(at_most(a, b), at_most(at_least(a, b), c))
}
