//! ASTAP's star databases, such as D50 and G05: a file for each cell of the sky, from bright to faint.

use std::collections::BTreeMap;
use std::f64::consts::{FRAC_PI_2, PI, TAU};
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sofars::vm::s2c;

use super::cells::{BrightestStars, CatalogueStar};
use crate::core::photometry::Band;

/// The cells in each ring from a pole to the equator, for the two divisions that give the files their extensions.
const RINGS_OF_1476: [usize; 18] = [1, 3, 9, 15, 21, 27, 33, 38, 43, 48, 52, 56, 60, 63, 65, 67, 68, 69];
const RINGS_OF_290: [usize; 9] = [1, 4, 8, 12, 16, 20, 24, 28, 32];
/// A file starts with a description, of which the last byte is the size of a record.
const HEADER_BYTES: usize = 110;
/// A record with this right ascension gives the magnitude, and the declination's top byte, of those after it.
const GROUP_MARK: u32 = 0xFF_FFFF;

/// One database in a folder.
pub struct AstapDatabase {
    folder: PathBuf,
    /// As in "d50".
    name: String,
    extension: String,
}

/// Whether a file is named as one of a database's.
pub fn is_named_as_part(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "1476" || extension == "290")
}

impl AstapDatabase {
    /// The database that `path` is a file of, or the largest in that folder.
    pub fn open(path: &Path) -> Result<Self> {
        let files = match path.is_dir() {
            true => fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?,
            false => vec![path.to_owned()],
        };
        let mut sizes: BTreeMap<(&str, &str), (u64, &Path)> = BTreeMap::new();
        for file in files.iter().filter(|file| is_named_as_part(file)) {
            let name = file.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            let parts = name.split_once('_').zip(name.rsplit_once('.'));
            let Some(((name, _), (_, extension))) = parts else { continue };
            sizes.entry((name, extension)).or_insert((0, file)).0 += file.metadata()?.len();
        }
        let ((name, extension), (_, file)) = sizes.into_iter().max_by_key(|(_, (bytes, _))| *bytes).context(
            "it holds none of ASTAP's .1476 or .290 files; for a table, name its file, and for W08 name nothing",
        )?;
        open_part(file).with_context(|| format!("can't read {}", file.display()))?;
        Ok(Self { folder: file.with_file_name(""), name: name.to_owned(), extension: extension.to_owned() })
    }

    pub fn band(&self) -> Band {
        if self.name.starts_with(['v', 'V']) { Band::JohnsonV } else { Band::GaiaBp }
    }

    pub fn offer_to(&self, found: &mut BrightestStars) -> Result<()> {
        let is_fine = self.extension == "1476";
        let half: &[usize] = if is_fine { &RINGS_OF_1476 } else { &RINGS_OF_290 };
        // The declination at which a southern ring ends. Rings are of equal height, or their cells of equal area.
        let edge = |ring: usize| match is_fine {
            true => (ring as f64 + 0.5) * PI / 35.0 - FRAC_PI_2,
            false => ((2.0 * ring as f64 + 1.0).powi(2) / 289.0 - 1.0).asin(),
        };
        for (ring, &cells) in half.iter().enumerate() {
            let [low, high] = [ring.checked_sub(1).map_or(-FRAC_PI_2, edge), edge(ring)];
            for (number, bounds) in [(ring + 1, [low, high]), (2 * half.len() - ring, [-high, -low])] {
                for cell in found.cone.cells_in_ring(bounds, cells) {
                    let file = self.folder.join(format!(
                        "{}_{number:02}{:02}.{}",
                        self.name,
                        cell + 1,
                        self.extension
                    ));
                    // Some users keep only the part of the sky that they can see.
                    if file.exists() {
                        offer_part(&file, found).with_context(|| format!("can't read {}", file.display()))?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// The records of a file, their size and their number.
fn open_part(path: &Path) -> Result<(impl Read, usize, u64)> {
    let (mut file, mut header) = (BufReader::new(File::open(path)?), [0; HEADER_BYTES]);
    file.read_exact(&mut header).context("it is too short")?;
    let size = header[HEADER_BYTES - 1];
    ensure!(matches!(size, 5 | 6), "its records are not of 5 or 6 bytes, as those of ASTAP's databases are");
    Ok((file, size.into(), (path.metadata()?.len() - HEADER_BYTES as u64) / u64::from(size)))
}

fn offer_part(path: &Path, found: &mut BrightestStars) -> Result<()> {
    let (mut file, size, count) = open_part(path)?;
    let (mut record, mut magnitude, mut top) = ([0; 6], 0.0, 0);
    for _ in 0..count {
        file.read_exact(&mut record[..size])?;
        let [a, b, c, low, middle, _] = record;
        let ra = u32::from_le_bytes([a, b, c, 0]);
        if ra == GROUP_MARK {
            (magnitude, top) = ((f32::from(middle) - 16.0) / 10.0, i32::from(low) - 128);
            continue;
        }
        let dec = top << 16 | i32::from(middle) << 8 | i32::from(low);
        let direction = s2c(
            TAU * f64::from(ra) / f64::from(GROUP_MARK),
            FRAC_PI_2 * f64::from(dec) / f64::from(GROUP_MARK >> 1),
        );
        if !found.offer(CatalogueStar { direction, magnitude }) {
            break;
        }
    }
    Ok(())
}
