//! Motion in the image plane: vectors, linear motion, and speeds with units.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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

/// The displacement from `from` to `to`.
pub fn between(from: Vector, to: Vector) -> Vector {
    advance(to, from, -1.0)
}

/// Motion at a constant velocity.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LinearMotion {
    pub time: f64,
    /// The position at `time`, in pixels.
    #[serde(rename = "at")]
    pub position: Vector,
    /// Pixels per tick.
    pub velocity: Vector,
}

impl LinearMotion {
    /// The motion through two positions at two different times.
    pub fn through((time, position): (f64, Vector), (later, then): (f64, Vector)) -> Self {
        Self { time, position, velocity: between(position, then).map(|step| step / (later - time)) }
    }

    pub fn at_time(&self, time: f64) -> Vector {
        advance(self.position, self.velocity, time - self.time)
    }
}

/// A speed against the stars.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected pixels per frame, or a string such as \"3 px/s\"")]
#[schemars(inline)]
pub enum Speed {
    /// Pixels per frame at the median cadence.
    Number(f64),
    /// A number, then px, arcsec, arcmin or deg per frame, s, min or h.
    Text(String),
}

impl fmt::Display for Speed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(pixels) => write!(formatter, "{pixels} px/frame"),
            Self::Text(text) => formatter.write_str(text),
        }
    }
}

/// A speed in pixels per second or per frame.
#[derive(Clone, Copy)]
pub struct PixelSpeed {
    /// The name of the option that gave it.
    pub option: &'static str,
    /// Pixels per second or per frame.
    pub pixels: f64,
    /// Whether `pixels` is per second.
    pub per_second: bool,
}

impl PixelSpeed {
    /// Reads an option's value. `pixel_scale` is in arcseconds per pixel.
    pub fn new(option: &'static str, speed: &Speed, pixel_scale: Option<f64>) -> Result<Self, String> {
        Self::parse(option, speed, pixel_scale).map_err(|why| format!("{option} ({speed}) {why}"))
    }

    /// In pixels per frame, given the seconds from frame to frame.
    pub fn per_frame(self, cadence: Option<f64>) -> Result<f64, String> {
        match (self.per_second, cadence) {
            (false, _) => Ok(self.pixels),
            (true, Some(seconds)) => Ok(self.pixels * seconds),
            (true, None) => Err(format!(
                "{} needs frame times, and these frames have none that advance: give it in pixels per frame",
                self.option
            )),
        }
    }

    fn parse(option: &'static str, speed: &Speed, pixel_scale: Option<f64>) -> Result<Self, &'static str> {
        const UNKNOWN_UNIT: &str = "has an unknown unit: use px, arcsec, arcmin or deg per frame, s, min or h, \
                                    as in \"15 arcsec/s\"";
        let (number, unit) = match speed {
            Speed::Number(pixels) => (*pixels, "px/frame"),
            Speed::Text(text) => {
                let (number, unit) = text.trim().split_once(' ').unwrap_or((text.trim(), "px/frame"));
                (number.parse().map_err(|_| "must be a number, a space and a unit, as in \"3 px/s\"")?, unit)
            }
        };
        let (length, time) = unit.split_once('/').ok_or(UNKNOWN_UNIT)?;
        let scale = pixel_scale.ok_or("is an angle, so set pixel_scale, in arcseconds per pixel");
        let length = match length.trim() {
            "px" => 1.0,
            "arcsec" => 1.0 / scale?,
            "arcmin" => 60.0 / scale?,
            "deg" => 3600.0 / scale?,
            _ => return Err(UNKNOWN_UNIT),
        };
        let seconds = match time.trim() {
            "frame" => None,
            "s" => Some(1.0),
            "min" => Some(60.0),
            "h" => Some(3600.0),
            _ => return Err(UNKNOWN_UNIT),
        };
        let pixels = number * length / seconds.unwrap_or(1.0);
        if !(0.0..f64::INFINITY).contains(&pixels) {
            return Err("must be finite and not negative");
        }
        Ok(Self { option, pixels, per_second: seconds.is_some() })
    }
}
