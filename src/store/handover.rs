//! Moves whole results from the folder that they were made in to the one that they are for.

use std::collections::HashSet;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};

use super::folder::{CHECKPOINT, FRAMES, OutputFolder, cannot_write, in_the_way, remove, write_whole};
use super::run_file;
use crate::store::manifest;

/// Whether a run has written to `folder`.
pub fn holds_run(folder: &Path) -> bool {
    [run_file::NAME, manifest::NAME].iter().all(|name| folder.join(name).exists())
}

/// The files that skysift wrote in `folder`, relative to it.
pub fn written_in(folder: &Path) -> HashSet<String> {
    manifest::entries(folder, 0).into_iter().flatten().map(|entry| entry.name).collect()
}

/// Replaces skysift's files in `to` by those in `from`. If that is cut short, a second call completes it.
///
/// `begin` is called once nothing is in the way, and before anything changes.
pub fn hand_over(from: &OutputFolder, to: &OutputFolder, begin: impl FnOnce() -> Result<()>) -> Result<()> {
    let names =
        |folder: &OutputFolder| anyhow::Ok(HashSet::from_iter(folder.entries(0)?.map(|entry| entry.name)));
    let (new, old): (HashSet<String>, HashSet<String>) = (names(from)?, names(to)?);
    let mut added = new.difference(&old).map(|name| to.path_of(name));
    if let Some(path) = added.find(|path| path.symlink_metadata().is_ok()) {
        return Err(in_the_way(&path));
    }
    begin()?;
    to.remove_all(CHECKPOINT)?;
    new.difference(&old).try_for_each(|name| to.own(name))?;
    for name in new.iter().filter(|name| from.path_of(name).exists()) {
        let path = to.path_of(name);
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| fs::rename(from.path_of(name), &path)).with_context(|| cannot_write(&path))?;
    }
    old.difference(&new).try_for_each(|name| remove(&to.path_of(name)))?;
    // It stays if there is something in it.
    let _ = fs::remove_dir(to.path_of(FRAMES));
    write_whole(&to.path_of(manifest::NAME), |file| {
        io::copy(&mut fs::File::open(from.path_of(manifest::NAME))?, file)?;
        Ok(())
    })
}
