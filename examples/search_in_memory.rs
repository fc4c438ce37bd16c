//! Searches frames that never touch the disk, and prints each track as it closes.
//!
//!     cargo run --release --example search_in_memory
//!
//! `Camera` stands in for a real camera's driver.

use std::error::Error;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64;
use skysift::{Device, Event, Frame, Pipeline, Search};

/// Columns of a frame.
pub const WIDTH: usize = 128;
/// Its rows.
pub const HEIGHT: usize = 96;
/// How many are taken.
pub const FRAMES: u32 = 16;
const EXPOSURE: Duration = Duration::from_millis(500);

fn main() -> Result<(), Box<dyn Error>> {
    observe(Device::Auto, &mut io::stdout())
}

/// Takes the frames, searches them, and prints the tracks as CSV.
pub fn observe(device: Device, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let pipeline = Pipeline::built_in("satellites", &["track.max_speed=20 px/s"])?;
    let mut search = pipeline.device(device).start()?;
    let (mut camera, start) = (Camera::default(), SystemTime::now());
    writeln!(out, "track,points,vx,vy,snr")?;
    for number in 0..FRAMES {
        let pixels = camera.expose();
        search.push(
            Frame::from_u16(WIDTH, HEIGHT, &pixels).started_at(start + EXPOSURE * number).exposure(EXPOSURE),
        )?;
        print_tracks(&mut search, out)?;
    }
    search.finish()?;
    Ok(print_tracks(&mut search, out)?)
}

fn print_tracks(search: &mut Search, out: &mut impl Write) -> io::Result<()> {
    for event in search.events() {
        if let Event::Track(track) = event {
            let [vx, vy] = track.velocity.unwrap_or([f64::NAN; 2]);
            writeln!(out, "{},{},{vx:.4},{vy:.4},{:.2}", track.id, track.points.len(), track.snr)?;
        }
    }
    Ok(())
}

/// Sees forty stars and two satellites.
pub struct Camera {
    lights: Vec<Light>,
    noise: Pcg64,
}

struct Light {
    place: [f64; 2],
    velocity: [f64; 2],
    peak: f64,
}

impl Default for Camera {
    fn default() -> Self {
        let mut random = Pcg64::seed_from_u64(1);
        let star = |_| Light {
            place: [WIDTH, HEIGHT].map(|side| random.random_range(0.0..side as f64)),
            velocity: [0.0; 2],
            peak: random.random_range(100.0..2000.0),
        };
        let satellites = [
            Light { place: [20.0, 25.0], velocity: [3.0, 1.0], peak: 120.0 },
            Light { place: [100.0, 85.0], velocity: [-1.5, -2.0], peak: 80.0 },
        ];
        Self { lights: (0..40).map(star).chain(satellites).collect(), noise: random }
    }
}

impl Camera {
    /// The next frame.
    pub fn expose(&mut self) -> Vec<u16> {
        const SKY: f64 = 400.0;
        let count = |pixel: usize| {
            let [x, y] = [pixel % WIDTH, pixel / WIDTH].map(|index| index as f64);
            let glow = |Light { place, peak, .. }: &Light| {
                peak * (-(x - place[0]).hypot(y - place[1]).powi(2) / 4.0).exp()
            };
            let light = SKY + self.lights.iter().map(glow).sum::<f64>();
            (light + light.sqrt() * self.noise.sample::<f64, _>(StandardNormal)) as u16
        };
        let pixels = (0..WIDTH * HEIGHT).map(count).collect();
        for Light { place, velocity, .. } in &mut self.lights {
            *place = [place[0] + velocity[0], place[1] + velocity[1]];
        }
        pixels
    }
}
