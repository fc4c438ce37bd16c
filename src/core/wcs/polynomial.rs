//! The polynomials of SIP and TPV.

use serde::{Deserialize, Serialize};

/// A sum of terms; by default, zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Polynomial(pub Vec<PolynomialTerm>);

/// A coefficient, and the powers of `x`, of `y` and of the radius.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolynomialTerm(pub f64, pub [u8; 3]);

impl Polynomial {
    /// Its value.
    pub fn at(&self, [x, y]: [f64; 2]) -> f64 {
        let bases = [x, y, (x * x + y * y).sqrt()];
        let value = |&PolynomialTerm(coefficient, powers): &PolynomialTerm| {
            bases
                .iter()
                .zip(powers)
                .fold(coefficient, |product, (base, power)| product * base.powi(power.into()))
        };
        self.0.iter().map(value).sum()
    }
}
