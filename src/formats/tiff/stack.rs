//! What ImageJ and tifffile say about a stack, in the description of its first page.
//!
//! Both can leave out the other pages' directories. The frames then follow the first without a gap.

use anyhow::{Result, ensure};
use serde_json::Value as Json;

use crate::formats::raster::RasterLayout;
use crate::formats::time::seconds_in;

#[derive(Default)]
pub struct StackDescription {
    /// How many frames there are, if it says.
    pub frames: Option<u64>,
    /// Seconds from each frame to the next.
    pub interval: Option<f64>,
}

impl StackDescription {
    /// Reads the `description` of a first page that has the layout `page`.
    pub fn described(description: &str, page: RasterLayout) -> Result<Self> {
        if description.starts_with("ImageJ=") {
            return Self::of_imagej(description);
        }
        let json: Json = serde_json::from_str(description).unwrap_or_default();
        let shape = json["shape"].as_array().filter(|_| json["truncated"] == true);
        let samples = shape.map(|axes| axes.iter().filter_map(Json::as_u64).fold(1, u64::saturating_mul));
        let frames = samples.map(|samples| samples / (page.shape.pixels() * page.channels) as u64);
        Ok(Self { frames, interval: None })
    }

    fn of_imagej(description: &str) -> Result<Self> {
        let text = |key: &str| description.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        let count = |key| text(key)?.parse::<u64>().ok();
        // Programs differ in what they call a stack's only axis.
        let axes = ["channels", "slices", "frames"].into_iter().filter(|axis| count(axis) > Some(1));
        ensure!(axes.count() <= 1, "an ImageJ hyperstack is not supported; save one channel and slice");
        let interval =
            || Some(text("finterval")?.parse::<f64>().ok()? * seconds_in(text("tunit").unwrap_or("s"))?);
        let interval = interval().filter(|seconds| seconds.is_normal() && *seconds > 0.0);
        Ok(Self { frames: count("images"), interval })
    }
}
