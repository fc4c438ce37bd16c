//! Simulated nights with known truth.
