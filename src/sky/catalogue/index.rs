//! A table's stars, sorted into cells of the sky. A large table's index is kept, so that it is read only once.
//!
//! An index is an `IndexHeader`, the number of stars before each cell and after the last, and the stars.

use std::f64::consts::{FRAC_PI_2, PI, TAU};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use rayon::prelude::*;
use sofars::consts::DMAS2R;
use sofars::vm::{pn, ppsp, s2c};
use tempfile::NamedTempFile;
use tracing::{info, warn};

use super::cells::{BrightestStars, CatalogueStar};
use super::columns::{EPOCH, ListedStar, StarColumns};
use super::table::StarTable;
use crate::core::digest::FileDigest;
use crate::core::photometry::Band;
use crate::core::wcs::east_and_north;

/// Changes with the layout, and with the way that a table is read.
const SIGNATURE: [u8; 16] = *b"skysift stars 1\n";
/// A smaller table is read in a moment.
const MIN_KEPT_BYTES: u64 = 4 << 20;
/// Rings of equal height, each with twice as many cells.
const RINGS: usize = 128;
const CELLS: usize = 2 * RINGS * RINGS;
/// The stars that are read from a cell at once.
const BATCH: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
struct IndexHeader {
    signature: [u8; 16],
    /// That of the table, in hexadecimal.
    digest: [u8; 16],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct IndexedStar {
    /// The right ascension and the angle from the south pole at `EPOCH`, in 2^32 steps a turn.
    angles: [u32; 2],
    /// Milliarcseconds a year, east and north.
    motion: [f32; 2],
    magnitude: f32,
}

/// The stars of a table, ready to be looked up.
pub struct StarIndex {
    band: Band,
    starts: Vec<u64>,
    stars: IndexedStars,
}

enum IndexedStars {
    InMemory(Vec<IndexedStar>),
    InFile(File),
}

impl StarIndex {
    pub fn open(path: &Path, cache: Option<&Path>) -> Result<Self> {
        let mut table = StarTable::open(path, |titles| StarColumns::of(titles).is_ok())?;
        let columns = StarColumns::of(table.columns())?;
        let (digest, bytes) = FileDigest::of_file(path);
        let header = IndexHeader { signature: SIGNATURE, digest: digest.to_string().as_bytes().try_into()? };
        let name =
            format!("stars-{}.index", FileDigest::of(path.canonicalize()?.as_os_str().as_encoded_bytes()));
        let kept = cache.filter(|_| bytes >= MIN_KEPT_BYTES).map(|folder| folder.join(name));
        if let Some(Ok(index)) = kept.as_ref().map(|kept| Self::read(kept, header, columns.band)) {
            return Ok(index);
        }
        kept.iter().for_each(|kept| info!("{} is indexed, once, into {}", path.display(), kept.display()));
        let mut stars = Vec::new();
        columns.read_all(&mut table, |star| stars.push(IndexedStar::of(star)))?;
        stars.par_sort_unstable_by(|a, b| {
            a.cell().cmp(&b.cell()).then(a.magnitude.total_cmp(&b.magnitude)).then(a.angles.cmp(&b.angles))
        });
        let starts =
            Vec::from_iter((0..=CELLS).map(|cell| stars.partition_point(|star| star.cell() < cell) as u64));
        if let Some(kept) = kept {
            let written = write(&kept, [bytes_of(&header), cast_slice(&starts), cast_slice(&stars)]);
            match written.and_then(|()| Self::read(&kept, header, columns.band)) {
                Ok(index) => return Ok(index),
                Err(cause) => {
                    warn!("can't write {}, so each run reads the stars anew: {cause:#}", kept.display())
                }
            }
        }
        Ok(Self { band: columns.band, starts, stars: IndexedStars::InMemory(stars) })
    }

    /// Fails unless the file is a whole index of the same table.
    fn read(path: &Path, expected: IndexHeader, band: Band) -> Result<Self> {
        let (file, mut header, mut starts) = (File::open(path)?, IndexHeader::zeroed(), vec![0; CELLS + 1]);
        file.read_exact_at(bytes_of_mut(&mut header), 0)?;
        file.read_exact_at(cast_slice_mut(&mut starts), size_of::<IndexHeader>() as u64)?;
        let is_whole = starts.is_sorted() && file.metadata()?.len() == offset_of(starts[CELLS]);
        ensure!(header == expected && is_whole, "it is of another table");
        Ok(Self { band, starts, stars: IndexedStars::InFile(file) })
    }

    pub fn band(&self) -> Band {
        self.band
    }

    pub fn offer_to(&self, found: &mut BrightestStars, year: Option<f64>) -> Result<()> {
        let (years, mut batch) = (year.map_or(0.0, |year| year - EPOCH), [IndexedStar::zeroed(); BATCH]);
        for ring in 0..RINGS {
            let bounds = [ring, ring + 1].map(|ring| PI * ring as f64 / RINGS as f64 - FRAC_PI_2);
            for cell in found.cone.cells_in_ring(bounds, 2 * RINGS).map(|cell| 2 * RINGS * ring + cell) {
                let end = self.starts[cell + 1];
                for first in (self.starts[cell]..end).step_by(BATCH) {
                    let batch = &mut batch[..BATCH.min((end - first) as usize)];
                    match &self.stars {
                        IndexedStars::InMemory(stars) => {
                            batch.copy_from_slice(&stars[first as usize..][..batch.len()])
                        }
                        IndexedStars::InFile(file) => {
                            file.read_exact_at(cast_slice_mut(batch), offset_of(first))?
                        }
                    }
                    if !batch.iter().all(|star| found.offer(star.after(years))) {
                        break;
                    }
                }
            }
        }
        Ok(())
    }
}

impl IndexedStar {
    const STEP: f64 = TAU / (1u64 << 32) as f64;

    fn of(ListedStar { angles: [ra, dec], motion, magnitude }: ListedStar) -> Self {
        let angles =
            [ra, dec + 90.0].map(|degrees| (degrees.to_radians() / Self::STEP).round() as i64 as u32);
        Self { angles, motion: motion.map(|part| part as f32), magnitude: magnitude as f32 }
    }

    fn cell(&self) -> usize {
        let [column, ring] = self.angles.map(|angle| ((u64::from(angle) * 2 * RINGS as u64) >> 32) as usize);
        2 * RINGS * ring.min(RINGS - 1) + column
    }

    fn after(&self, years: f64) -> CatalogueStar {
        let [ra, polar] = self.angles.map(|angle| f64::from(angle) * Self::STEP);
        let [east, north] = east_and_north([ra, polar - FRAC_PI_2].map(f64::to_degrees));
        let [eastward, northward] = self.motion.map(|part| f64::from(part) * years * DMAS2R);
        let moved = ppsp(&ppsp(&s2c(ra, polar - FRAC_PI_2), eastward, &east), northward, &north);
        CatalogueStar { direction: pn(&moved).1, magnitude: self.magnitude }
    }
}

/// Where a star lies in an index's file.
fn offset_of(star: u64) -> u64 {
    let first = size_of::<IndexHeader>() + (CELLS + 1) * size_of::<u64>();
    star.saturating_mul(size_of::<IndexedStar>() as u64).saturating_add(first as u64)
}

/// Several runs may write the same index at once, so each has a temporary file of its own.
fn write(path: &Path, parts: [&[u8]; 3]) -> Result<()> {
    let folder = path.parent().context("it has no folder")?;
    fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    parts.into_iter().try_for_each(|part| file.write_all(part))?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}
