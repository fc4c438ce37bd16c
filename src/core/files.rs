//! Replacing and removing files, with errors that name them.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// How the names of skysift's hidden files start.
pub const BOOKKEEPING: &str = ".skysift-";
/// How the names of subfolders with results that were set aside start.
const ASIDE: &str = "earlier-";

/// Writes what `fill` puts into an empty file, so that `path` is whole, old or new, even after a power cut.
pub fn write_whole(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let partial = partial_of(path);
    let write = || -> Result<()> {
        remove(&partial)?;
        let mut file = File::create_new(&partial)?;
        fill(&mut file)?;
        file.sync_all()?;
        Ok(fs::rename(&partial, path)?)
    };
    write().inspect_err(|_| drop(remove(&partial))).with_context(|| cannot_write(path))?;
    if let Some(folder) = path.parent() {
        sync_folder(folder);
    }
    Ok(())
}

/// Makes its new and renamed entries durable. Not every system can, so a failure is no error.
pub fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// What a file is called until it is whole.
pub fn partial_of(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.with_file_name(format!("{BOOKKEEPING}{name}.part"))
}

/// Removes a file, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("can't remove {}", path.display())),
    }
}

/// The file's size in bytes, or 0 if it is not there.
pub fn size_or_zero(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}

/// The CRC-32 of as much of a range of bytes as the file has.
pub fn checksum(path: &Path, range: Range<u64>) -> io::Result<u32> {
    let (mut file, mut checksum) = (File::open(path)?, crc32fast::Hasher::new());
    file.seek(SeekFrom::Start(range.start))?;
    let mut reader = BufReader::new(file.take(range.end.saturating_sub(range.start)));
    while let bytes @ [_, ..] = reader.fill_buf()? {
        let length = bytes.len();
        checksum.update(bytes);
        reader.consume(length);
    }
    Ok(checksum.finalize())
}

/// The first free name in `folder` for results that are set aside.
pub fn unused_aside(folder: &Path) -> PathBuf {
    let last = asides_in(folder).last().and_then(|name| aside_number(name));
    folder.join(format!("{ASIDE}{}", last.map_or(1, |last| u64::from(last) + 1)))
}

/// Makes a folder of that name.
pub fn create_aside(folder: &Path) -> Result<PathBuf> {
    let aside = unused_aside(folder);
    fs::create_dir(&aside).with_context(|| cannot_write(&aside)).map(|()| aside)
}

/// The names of the subfolders with results that were set aside, oldest first.
pub fn asides_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    names.retain(|name| aside_number(name).is_some());
    names.sort_by_key(|name| aside_number(name));
    names
}

fn aside_number(name: &str) -> Option<u32> {
    name.strip_prefix(ASIDE)?.parse().ok()
}

/// The context of a failed write.
pub fn cannot_write(path: &Path) -> CannotWrite {
    CannotWrite(path.to_owned())
}

/// Tells a failed write from other failures, whichever library reported it.
#[derive(Debug, thiserror::Error)]
#[error("can't write {}", .0.display())]
pub struct CannotWrite(PathBuf);
