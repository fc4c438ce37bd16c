//! The list of the files in an output folder that are skysift's, in the order that they were made.
//!
//! A name enters it before its file is made, so it is complete even after `kill -9`. It is read from the
//! disk when needed, as a night's images are too many to keep in mind.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Component, Path};

/// One JSON string per line.
pub const NAME: &str = ".skysift-files";

/// A file's name, relative to the folder and with forward slashes.
pub struct ManifestEntry {
    pub name: String,
    /// Where the rest of the ledger starts.
    pub end: u64,
}

/// Adds a name.
pub fn enter(mut ledger: &File, name: &str) -> io::Result<()> {
    // The newline comes first, so that a line torn by a full disk can't swallow the next.
    ledger.write_all(format!("\n{}", serde_json::Value::from(name)).as_bytes())
}

/// The entries of the ledger in `folder`, from the byte `start` on.
pub fn entries(folder: &Path, start: u64) -> io::Result<impl Iterator<Item = ManifestEntry> + use<>> {
    let mut file = File::open(folder.join(NAME))?;
    file.seek(SeekFrom::Start(start))?;
    let mut next_line = start;
    Ok(BufReader::new(file).split(b'\n').map_while(Result::ok).filter_map(move |line| {
        let end = next_line + line.len() as u64;
        next_line = end + 1;
        let name: String = serde_json::from_slice(&line).ok()?;
        let stays_inside = Path::new(&name).components().all(|part| matches!(part, Component::Normal(_)));
        stays_inside.then_some(ManifestEntry { name, end })
    }))
}
