//! Star catalogues: the [`embedded`] one, a table of the user's, and ASTAP's databases.

mod astap;
mod cells;
mod columns;
mod embedded;
mod index;
mod patterns;
mod table;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::{fmt, ptr};

use anyhow::{Context, Result};

use self::astap::AstapDatabase;
use self::cells::BrightestStars;
pub use self::cells::{CatalogueStar, SkyCone};
use self::index::StarIndex;
pub use self::patterns::{StarPatterns, nearest_brighter};
use crate::core::photometry::Band;

/// Stars with their places and magnitudes.
pub struct StarCatalogue(StarStore);

enum StarStore {
    Embedded,
    Table(StarIndex),
    Astap(AstapDatabase),
}

// Options that hold a catalogue are compared and printed by its path, so these need say nothing.
impl PartialEq for StarCatalogue {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl fmt::Debug for StarCatalogue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("StarCatalogue").finish_non_exhaustive()
    }
}

impl StarCatalogue {
    /// The stars of the whole sky to magnitude 9.
    pub fn embedded() -> Self {
        Self(StarStore::Embedded)
    }

    /// A table, of which a large one is indexed into the folder `cache`, or a folder of one of ASTAP's databases.
    pub fn open(path: &Path, cache: Option<&Path>) -> Result<Self> {
        let store = match path.is_dir() || astap::is_named_as_part(path) {
            true => AstapDatabase::open(path).map(StarStore::Astap),
            false => StarIndex::open(path, cache).map(StarStore::Table),
        };
        store.map(Self).with_context(|| format!("can't use the stars of {}", path.display()))
    }

    pub fn band(&self) -> Band {
        match &self.0 {
            StarStore::Embedded => Band::GaiaG,
            StarStore::Table(index) => index.band(),
            StarStore::Astap(database) => database.band(),
        }
    }

    /// The brightest `count` stars of a cone, the brightest first. Those with proper motions are moved to `year`.
    pub fn brightest(&self, cone: SkyCone, count: usize, year: Option<f64>) -> Result<Vec<CatalogueStar>> {
        let mut found = BrightestStars::new(cone, count);
        match &self.0 {
            StarStore::Embedded => embedded::offer_to(&mut found),
            StarStore::Table(index) => {
                index.offer_to(&mut found, year).context("can't read the stars' index")?
            }
            StarStore::Astap(database) => database.offer_to(&mut found)?,
        }
        Ok(found.into_sorted())
    }
}
