//! Positions and velocities in the plane.

/// A position in pixels, or a velocity.
pub type Vector = [f64; 2];

/// The square of the distance between two positions.
pub fn distance_squared(a: Vector, b: Vector) -> f64 {
    (a[0] - b[0]).powi(2) + (a[1] - b[1]).powi(2)
}

/// Where something at `from` is after moving at `velocity` for `time`.
pub fn advance(from: Vector, velocity: Vector, time: f64) -> Vector {
    [from[0] + velocity[0] * time, from[1] + velocity[1] * time]
}

/// The length of a vector.
pub fn length(vector: Vector) -> f64 {
    distance_squared(vector, [0.0; 2]).sqrt()
}

/// The way from `from` to `to`.
pub fn between(from: Vector, to: Vector) -> Vector {
    advance(to, from, -1.0)
}
