//! `skysift solve`: finds where one frame lies on the sky.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::common::{CommandOutcome, print};
use crate::core::buffer::BufferPool;
use crate::core::files::write_whole;
use crate::core::frame::FrameOrigin;
use crate::core::solution::PlateSolution;
use crate::core::wcs::ra_dec;
use crate::formats::time::add_seconds;
use crate::formats::{DecodedFrame, ImageFile, fits};
use crate::pipeline::Plan;
use crate::sky;
use crate::sources::{FrameTime, blend_mosaic};

/// Find where a frame lies on the sky
#[derive(clap::Args)]
pub struct Args {
    /// A FITS, XISF, TIFF, SER, NumPy, PNG, JPEG or video file; its first frame is solved
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write the solution as a FITS header, which sky.solution and other programs read
    #[arg(long, short, value_name = "FILE.wcs")]
    output: Option<PathBuf>,
    /// The pipeline whose source and sky settings apply
    #[arg(long, default_value = "satellites")]
    pipeline: String,
    /// Override a setting, as in sky.stars=gaia.csv; may be repeated
    #[arg(long = "set", value_name = "TYPE.KEY=VALUE")]
    overrides: Vec<String>,
}

/// The fields are the keys of the JSON.
#[derive(Serialize)]
struct SolutionReport {
    ra: f64,
    dec: f64,
    scale: f64,
    stars: u32,
    rms: f64,
    zero_point: Option<f64>,
    band: Option<&'static str>,
}

/// Prints the solution to standard output.
pub fn run(args: &Args) -> Result<CommandOutcome> {
    let (plan, path) = (Plan::load(&args.pipeline, &args.overrides)?, &args.file);
    if let Some(output) = args.output.as_ref().filter(|output| output.is_file()) {
        let is_solution = output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("wcs"))
            && output.canonicalize().ok() != path.canonicalize().ok();
        ensure!(
            is_solution,
            "{} would be replaced by a header with no image; name a .wcs file",
            output.display()
        );
    }
    let read = || {
        let (mut file, pool) = (ImageFile::open(path, &plan.source.options())?, BufferPool::on_heap());
        let DecodedFrame { metadata, image } = file.next_frame(&pool).context("it holds no frame")?;
        let is_mosaic = plan.source.bayer.unwrap_or(file.is_mosaic());
        anyhow::Ok((metadata, if is_mosaic { blend_mosaic(&image?, &pool)? } else { image? }))
    };
    let (metadata, image) = read().with_context(|| format!("can't read {}", path.display()))?;
    let time = FrameTime::of_first(&metadata.timing, Some(path), &plan.source).time;
    let time = time.and_then(|time| add_seconds(time, metadata.star_delay));
    let origin = FrameOrigin { time, cards: metadata.cards, wcs: metadata.wcs, ..FrameOrigin::default() };
    let solution = sky::solve_frame(&plan.sky, &origin, &image)
        .with_context(|| format!("can't solve {}", path.display()))?;
    if let Some(output) = &args.output {
        write_whole(output, |file| {
            Ok(file.write_all(&fits::solution_file(&solution, time, plan.sky.site()))?)
        })?;
    }
    let report = SolutionReport::of(&solution);
    print(if args.json { serde_json::to_string_pretty(&report)? } else { report.to_text() })?;
    Ok(CommandOutcome::Done)
}

impl SolutionReport {
    fn of(PlateSolution { wcs, stars, rms, errors, zero_point }: &PlateSolution) -> Self {
        let centre = errors.shape.centre();
        let [ra, dec] = ra_dec(&wcs.direction(centre));
        let (zero_point, band) = zero_point.map(|fitted| (fitted.central(), fitted.band.as_str())).unzip();
        Self { ra, dec, scale: wcs.scale_at(centre), stars: *stars, rms: *rms, zero_point, band }
    }

    fn to_text(&self) -> String {
        let Self { ra, dec, scale, stars, rms, zero_point, band } = self;
        let zero_point = zero_point.zip(*band).map(|(value, band)| format!("{value:.3} in band {band}"));
        format!(
            "centre        RA {ra:.6}, Dec {dec:+.6}\nscale         {scale:.4} arcseconds per pixel\n\
             stars         {stars}\nrms           {rms:.3} arcseconds\nzero point    {}",
            zero_point.as_deref().unwrap_or("unknown")
        )
    }
}
