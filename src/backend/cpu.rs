//! The CPU back end: planes of memory, and bands of rows spread over the cores.
//!
//! Hot loops are plain Rust under `#[multiversion]`, which compiles them for AVX-512, for AVX2 and for
//! the baseline (SSE2, or NEON on Arm), and picks one at run time; `pulp` does the same for the few that
//! are written in vectors. They never fuse or reorder arithmetic, so every choice gives the same bits.
//! `multiversion` takes AVX2 on the first processors with AVX-512, those before Ice Lake.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytemuck::Zeroable;
use multiversion::multiversion;
use multiversion::target::target_cfg_f;
use rayon::prelude::*;

use crate::core::buffer::zeroed;
use crate::core::memory::HostMemory;

/// Rows per unit of parallel work.
pub const BAND: usize = 32;
/// Rows that are filtered together, so that each load feeds several sums.
pub const STRIP_ROWS: usize = 8;
/// Pixels of the widest vector, and of a cache line.
pub const LANES: usize = 16;

/// Hands out the memory of a pipeline.
pub struct CpuArena {
    bytes: usize,
    counting: bool,
}

impl CpuArena {
    /// Runs `build` twice: once to learn how much memory it needs and, if that is free, for real.
    pub fn build<T>(build: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        ensure_memory(Self::count(&build)?, HostMemory::now().usable(), "memory")?;
        build(&mut Self { bytes: 0, counting: false })
    }

    /// The bytes that `build` would take.
    pub fn count<T>(build: impl Fn(&mut Self) -> Result<T>) -> Result<usize> {
        let mut count = Self { bytes: 0, counting: true };
        build(&mut count)?;
        Ok(count.bytes)
    }

    /// `length` zeros.
    pub fn zeros<T: Zeroable>(&mut self, length: usize) -> Result<Vec<T>> {
        self.bytes += length * size_of::<T>();
        zeroed(if self.counting { 0 } else { length })
    }
}

/// Refuses a pipeline that needs more bytes than `memory` has free.
pub fn ensure_memory(needed: usize, free: usize, memory: &str) -> Result<()> {
    ensure!(
        needed <= free,
        "the pipeline needs {} MiB of {memory} for frames of this size, but only {} MiB is free; \
         it needs less with calibrate.bin, or a lower stack.memory",
        needed.div_ceil(1 << 20),
        free >> 20
    );
    Ok(())
}

/// Runs `work` on one of the pool's own threads, where each parallel step starts without waiting for one to wake.
pub fn in_pool<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    // In a batch, the span tells which sequence a message is about.
    let span = tracing::Span::current();
    rayon::scope(|_| span.in_scope(work))
}

/// The bands of a plane, each with its first row.
pub fn bands<T: Send>(
    plane: &mut [T],
    width: usize,
) -> impl IndexedParallelIterator<Item = (usize, &mut [T])> {
    plane.par_chunks_mut(BAND * width).enumerate().map(|(band, rows)| (band * BAND, rows))
}

/// The rows of a plane, each with its number.
pub fn rows<T: Send>(
    plane: &mut [T],
    width: usize,
) -> impl IndexedParallelIterator<Item = (usize, &mut [T])> {
    plane.par_chunks_mut(width).enumerate().with_min_len(BAND)
}

/// Asks for the cache line of `values[index]`, without waiting. The index may lie beyond the end.
#[inline(always)]
pub fn prefetch<T>(values: &[T], index: usize) {
    let _address = values.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch can't fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

/// Asks for the cache lines of these `values`.
#[inline(always)]
pub fn prefetch_range<T>(values: &[T], range: Range<usize>) {
    range.step_by(LANES * size_of::<f32>() / size_of::<T>()).for_each(|index| prefetch(values, index));
}

/// Asks for as much of each strip as these `columns` are of one, so that memory works while the core does.
#[inline(always)]
pub fn prefetch_strips(strips: &[&[f32]], columns: Range<usize>) {
    for strip in strips {
        prefetch_range(strip, STRIP_ROWS * columns.start..STRIP_ROWS * columns.end);
    }
}

/// The indices of the rare values that are `wanted`. Runs that hold none are passed over with SIMD.
#[inline(always)]
pub fn positions<T: Copy>(values: &[T], wanted: impl Fn(T) -> bool) -> std::vec::IntoIter<usize> {
    const RUN: usize = u64::BITS as usize;
    /// Multiplying by it brings the lowest bit of each byte into the highest byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let (mut found, (runs, rest)) = (Vec::new(), values.as_chunks::<RUN>());
    for (first, run) in (0..).step_by(RUN).zip(runs) {
        if !run.iter().fold(false, |any, &value| any | wanted(value)) {
            continue;
        }
        let mut flags = [0; RUN];
        flags.iter_mut().zip(run).for_each(|(flag, &value)| *flag = u8::from(wanted(value)));
        let words = flags.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let mut bits = words.rfold(0, |bits, word| bits << 8 | word.wrapping_mul(GATHER) >> 56);
        while bits != 0 {
            found.push(first + bits.trailing_zeros() as usize);
            bits &= bits - 1;
        }
    }
    found.extend((runs.len() * RUN..).zip(rest).filter(|(_, value)| wanted(**value)).map(|(index, _)| index));
    found.into_iter()
}

/// The sum of products, in an order that does not depend on the SIMD width.
#[inline(always)]
pub fn dot<const N: usize>(left: &[f32; N], right: &[f32; N]) -> f32 {
    const { assert!(N.is_multiple_of(16)) };
    let mut sums = [0.0; 16];
    for (left, right) in left.as_chunks::<16>().0.iter().zip(right.as_chunks::<16>().0) {
        for lane in 0..16 {
            sums[lane] += left[lane] * right[lane];
        }
    }
    total(sums)
}

/// Adds up a power-of-two number of lanes, pairwise.
#[inline(always)]
pub fn total<const N: usize>(lanes: [f32; N]) -> f32 {
    // Seeing this far, the optimiser would narrow the caller's loop to match the last additions.
    let mut lanes = std::hint::black_box(lanes);
    let mut half = N / 2;
    while half > 0 {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
        half /= 2;
    }
    lanes[0]
}

/// The number of threads and the instruction set, as text.
pub fn describe() -> String {
    let threads = rayon::current_num_threads();
    format!("{threads} thread{}, {}", if threads == 1 { "" } else { "s" }, instruction_set())
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn instruction_set() -> &'static str {
    let sets = [
        (target_cfg_f!(target_feature = "avx512bw"), "AVX-512"),
        (target_cfg_f!(target_feature = "avx2"), "AVX2"),
        (target_cfg_f!(target_feature = "sse2"), "SSE2"),
        (target_cfg_f!(target_feature = "neon"), "NEON"),
    ];
    sets.iter().find(|(present, _)| *present).map_or("no SIMD", |(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_are_found_in_order_in_runs_and_after_them() {
        let wanted = [0, 1, 7, 8, 63, 130, 191, 192, 199];
        let values = Vec::from_iter((0..200).map(|index| wanted.contains(&index)));
        assert_eq!(Vec::from_iter(positions(&values, |value| value)), wanted);
    }

    #[test]
    fn a_pipeline_that_is_too_big_says_what_it_needs() {
        let error = CpuArena::build(|arena| arena.zeros::<f32>(1 << 48)).unwrap_err().to_string();
        assert!(error.contains(&format!("needs {} MiB", 1u64 << 30)), "{error}");
    }
}
