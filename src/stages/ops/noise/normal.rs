//! Normal deviates by Box and Muller's transform.
//!
//! The logarithm and the sine are series, good to f32's rounding, since the library's have no SIMD.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, PI};

use crate::stages::common::random::unit;

/// Two independent deviates, of up to 6.7 sigma.
#[inline(always)]
pub fn pair(radial: u32, angular: u32) -> [f32; 2] {
    let share = ((radial >> 1) as i32 as f32 + 0.5) / (1u32 << 31) as f32;
    let radius = (-2.0 * logarithm(share)).sqrt();
    // Half of the angle lies where the series converge quickly.
    let (sin, cos) = sin_cos(PI * (unit(angular) - 0.5));
    [radius * (cos - sin) * (cos + sin), radius * 2.0 * sin * cos]
}

/// Of a positive, normal number.
#[inline(always)]
fn logarithm(value: f32) -> f32 {
    const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;
    let bits = value.to_bits() as i32;
    let exponent = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> MANTISSA_BITS;
    let near_one = f32::from_bits(bits.wrapping_sub(exponent << MANTISSA_BITS) as u32);
    let ratio = (near_one - 1.0) / (near_one + 1.0);
    exponent as f32 * LN_2 + ratio * series(ratio * ratio, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0])
}

/// Of an angle within a quarter turn of 0.
#[inline(always)]
fn sin_cos(angle: f32) -> (f32, f32) {
    let sine = [1.0, 6.0, 120.0, 5040.0, 362_880.0, 39_916_800.0].map(f32::recip);
    let cosine = [1.0, 2.0, 24.0, 720.0, 40320.0, 3_628_800.0, 479_001_600.0].map(f32::recip);
    (angle * series(-angle * angle, sine), series(-angle * angle, cosine))
}

/// The polynomial with these coefficients, the constant first.
#[inline(always)]
fn series<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    coefficients[..N - 1].iter().rfold(coefficients[N - 1], |sum, coefficient| sum * x + coefficient)
}
