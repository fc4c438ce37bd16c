//! Finding one image among a file's header-and-data units.

use std::fmt;

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::header::FitsHeader;
use super::stream::FitsStream;

/// One unit of a FITS file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Hdu {
    /// Its position; the primary unit is 0.
    Number(u32),
    /// Its `EXTNAME`, and perhaps a comma and its `EXTVER`.
    Name(String),
}

impl Hdu {
    fn matches(&self, position: u32, header: &FitsHeader) -> bool {
        let wanted = match self {
            Self::Number(number) => return *number == position,
            Self::Name(wanted) => wanted,
        };
        let name = header.text("EXTNAME").unwrap_or(if position == 0 { "PRIMARY" } else { "" });
        let versioned = format!("{name},{}", header.integer("EXTVER").unwrap_or(1));
        [name, &versioned, &position.to_string()].iter().any(|known| known.eq_ignore_ascii_case(wanted))
    }
}

impl fmt::Display for Hdu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(formatter),
            Self::Name(name) => name.fmt(formatter),
        }
    }
}

/// Reads to the end of the header of the `wanted` image, or else of the first.
/// Gives that header and, for an extension, the primary one.
pub fn find_image(stream: &mut FitsStream, wanted: Option<&Hdu>) -> Result<(FitsHeader, Option<FitsHeader>)> {
    let mut primary = None;
    let mut position = 0;
    while let Some(header) = FitsHeader::read(stream, if position == 0 { "SIMPLE" } else { "XTENSION" })? {
        let is_image = holds_image(&header)?;
        if wanted.map_or(is_image, |wanted| wanted.matches(position, &header)) {
            ensure!(is_image, "HDU {position} holds no image; choose another with `source.hdu`");
            return Ok((header, primary));
        }
        stream.skip(header.padded_data_bytes()?)?;
        primary.get_or_insert(header);
        position += 1;
    }
    match wanted {
        Some(wanted) if position > 0 => bail!("the file has no HDU {wanted}, only 0 to {}", position - 1),
        _ => bail!("the file holds no image"),
    }
}

fn holds_image(header: &FitsHeader) -> Result<bool> {
    let axes = header.image_axes()?;
    let is_array = header.is_tiled() || matches!(header.text("XTENSION"), None | Some("IMAGE" | "IUEIMAGE"));
    Ok(is_array && axes.len() >= 2 && !axes.contains(&0))
}
