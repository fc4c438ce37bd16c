//! A table or a submission that grows while its owner may edit, replace or delete it.
//!
//! The owner's version always stands. Rows that it lacks, as when an editor saves what it read an hour ago,
//! are set aside.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{mem, thread};

use anyhow::{Context, Result};
use crc32fast::Hasher;
use tracing::warn;

use super::columns::{CsvRow, DetectionRow};
use super::migration::{has_header, rewrite};
use super::sink::{SinkOffsets, WrittenBytes};
use crate::core::append_log::AppendLog;
use crate::core::files::{BOOKKEEPING, cannot_write, create_aside, remove, size_or_zero};

/// An editor has finished saving once the file has stayed the same for this long.
const SETTLE_TIME: Duration = Duration::from_millis(300);
const MAX_SETTLE_ROUNDS: usize = 30;

/// Only whole lines reach the file.
pub struct ResultFile {
    folder: PathBuf,
    name: &'static str,
    /// Empty if it is no table.
    header: Vec<&'static str>,
    log: AppendLog,
    /// The start of a line whose end has yet to come.
    partial_line: Vec<u8>,
    /// Where this process began to write, and the checksum of all since.
    written: (u64, Hasher),
    /// A nameless copy, which outlasts an edit in place. The detections are too many for one.
    copy: Option<File>,
}

impl ResultFile {
    /// Opens the file and cuts it to `length` bytes. A table is given its `header`, and the columns that it lacks.
    pub fn open(folder: &Path, name: &'static str, header: Vec<&'static str>, length: u64) -> Result<Self> {
        let path = folder.join(name);
        AppendLog::open(&path, length).with_context(|| cannot_write(&path))?;
        if length > 0 && !header.is_empty() && !has_header(&path, &header)? {
            adopt(folder, name, &header)?;
        }
        let file = File::options().read(true).append(true).create(true).open(&path);
        let (file, length) = (file.with_context(|| cannot_write(&path))?, size_or_zero(&path));
        let copy = (name != DetectionRow::TABLE).then(|| nameless_copy(&path, folder).ok()).flatten();
        let (log, written) = (AppendLog::new(path, file, length), (length, Hasher::new()));
        let mut opened =
            Self { folder: folder.to_owned(), name, header, log, partial_line: Vec::new(), written, copy };
        if length == 0 && !opened.header.is_empty() {
            let line = opened.header.join(",") + "\n";
            opened.append(line.as_bytes()).with_context(|| cannot_write(opened.path()))?;
        }
        Ok(opened)
    }

    pub fn path(&self) -> &Path {
        self.log.path()
    }

    /// Records how far it has come. It must have been flushed.
    pub fn record(&self, offsets: &mut SinkOffsets) {
        let (start, checksum) = self.written.clone();
        offsets.lengths.insert(self.name.to_owned(), self.log.length());
        offsets.written.insert(self.name.to_owned(), WrittenBytes { start, checksum: checksum.finalize() });
    }

    fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        self.log.write_all(lines)?;
        self.written.1.update(lines);
        self.copy.take_if(|copy| copy.write_all(lines).is_err());
        Ok(())
    }

    fn is_replaced(&self) -> bool {
        let inode = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|file| (file.dev(), file.ino()));
        inode(self.path().metadata()) != inode(self.log.file().metadata())
    }

    /// An edit in place that keeps the length does no harm to appending, and goes unnoticed.
    fn follow_edit(&mut self) -> io::Result<()> {
        let is_edited = self.is_replaced() || size_or_zero(self.path()) != self.log.length();
        if is_edited && self.folder.exists() { self.reopen().map_err(io::Error::other) } else { Ok(()) }
    }

    fn reopen(&mut self) -> Result<()> {
        let path = self.path().to_owned();
        wait_until_saved(&path);
        warn!(
            "{} has been edited, replaced or removed; new rows go to the file of that name",
            path.display()
        );
        self.log.flush()?;
        let lacking = self.folder.join(format!("{BOOKKEEPING}lacking"));
        let ours = self.copy.as_ref().or(self.is_replaced().then(|| self.log.file()));
        let rows = ours.map_or(Ok(0), |ours| self.copy_lacking_rows(ours, &lacking))?;
        let is_kept = adopt(&self.folder, self.name, &self.header)?;
        if rows == 0 {
            remove(&lacking)?;
        } else if is_kept {
            let aside = create_aside(&self.folder)?.join(self.name);
            fs::rename(&lacking, &aside)?;
            warn!("{rows} rows that {} no longer has are now in {}", self.name, aside.display());
        } else {
            fs::rename(&lacking, &path)?;
        }
        let reopened = Self::open(&self.folder, self.name, self.header.clone(), size_or_zero(&path))?;
        *self = Self { partial_line: mem::take(&mut self.partial_line), ..reopened };
        Ok(())
    }

    /// Writes the header and those rows of `ours` that the file lacks to `target`, and counts them.
    fn copy_lacking_rows(&self, mut ours: &File, target: &Path) -> io::Result<u64> {
        let mut present: HashMap<Vec<u8>, u64> = HashMap::new();
        for line in File::open(self.path()).into_iter().flat_map(|file| BufReader::new(file).split(b'\n')) {
            *present.entry(self.key_of(&line?).to_vec()).or_default() += 1;
        }
        ours.rewind()?;
        let (mut target, mut rows) = (BufWriter::new(File::create(target)?), 0);
        for (number, line) in BufReader::new(ours).split(b'\n').enumerate() {
            let (line, is_header) = (line?, number == 0 && !self.header.is_empty());
            match present.get_mut(self.key_of(&line)) {
                Some(count @ 1..) if !is_header => *count -= 1,
                _ => {
                    rows += u64::from(!is_header);
                    target.write_all(&line)?;
                    target.write_all(b"\n")?;
                }
            }
        }
        target.into_inner()?.sync_all().map(|()| rows)
    }

    /// What a row is known by. A table's cells may have been spelled anew, so there it is the frame or the track.
    fn key_of<'a>(&self, line: &'a [u8]) -> &'a [u8] {
        if self.header.is_empty() {
            return line.trim_ascii();
        }
        let cells = line.strip_prefix(b"\"").unwrap_or(line);
        &cells[..cells.iter().take_while(|byte| byte.is_ascii_digit()).count()]
    }
}

impl Write for ResultFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        if whole > 0 {
            self.follow_edit()?;
            self.append(&[&self.partial_line, &bytes[..whole]].concat())?;
            self.partial_line.clear();
        }
        self.partial_line.extend_from_slice(&bytes[whole..]);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.follow_edit()?;
        self.log.flush()
    }
}

/// Makes an edited file fit to be appended to, and says whether anything of it is left in place. A table whose
/// rows don't fit its `header` is set aside as it is.
pub fn adopt(folder: &Path, name: &str, header: &[&str]) -> Result<bool> {
    let path = folder.join(name);
    if size_or_zero(&path) == 0 {
        return Ok(false);
    }
    if header.is_empty() {
        if !fs::read(&path)?.ends_with(b"\n") {
            File::options().append(true).open(&path)?.write_all(b"\n")?;
        }
        return Ok(true);
    }
    if rewrite(&path, header)? {
        return Ok(true);
    }
    let aside = create_aside(folder)?.join(name);
    fs::rename(&path, &aside).with_context(|| cannot_write(&aside))?;
    warn!("{name} no longer has skysift's columns, so it is now {}, and is begun anew", aside.display());
    Ok(false)
}

fn nameless_copy(path: &Path, folder: &Path) -> io::Result<File> {
    let mut copy = tempfile::tempfile_in(folder)?;
    io::copy(&mut File::open(path)?, &mut copy).map(|_| copy)
}

fn wait_until_saved(path: &Path) {
    let version = || path.metadata().ok().map(|file| (file.len(), file.modified().ok()));
    for _ in 0..MAX_SETTLE_ROUNDS {
        let before = version();
        thread::sleep(SETTLE_TIME);
        if version() == before {
            return;
        }
    }
}

#[cfg(test)]
impl ResultFile {
    /// Lets a test send the rows to another file.
    pub fn redirect(&mut self, path: &Path) {
        let file = File::options().write(true).open(path).unwrap();
        (self.log, self.copy) = (AppendLog::new(self.path().into(), file, 0), None);
        self.folder = path.join("nowhere");
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    const ROWS: &str = "track,snr\n1,9.50\n2,8.50\n";

    /// The table and what was set aside, after an `edit` and one more row.
    fn after(edit: impl FnOnce(&Path)) -> [Option<String>; 2] {
        let folder = TempDir::new().unwrap();
        let mut file = ResultFile::open(folder.path(), "tracks.csv", vec!["track", "snr"], 0).unwrap();
        file.write_all(b"1,9.50\n2,8.50\n3,").unwrap();
        edit(file.path());
        file.write_all(b"7.50\n").unwrap();
        assert!(!folder.path().join("earlier-2").exists());
        ["tracks.csv", "earlier-1/tracks.csv"].map(|name| fs::read_to_string(folder.path().join(name)).ok())
    }

    #[track_caller]
    fn assert_saving_gives(saved: &str, table: &str, aside: Option<&str>) {
        let in_place = after(|path| fs::write(path, saved).unwrap());
        let by_rename = after(|path| {
            fs::write(path.with_extension("new"), saved).unwrap();
            fs::rename(path.with_extension("new"), path).unwrap();
        });
        assert_eq!(in_place, [Some(format!("{table}3,7.50\n")), aside.map(str::to_owned)]);
        assert_eq!(by_rename, in_place);
    }

    #[test]
    fn a_table_that_is_only_saved_goes_on_as_it_was() {
        assert_saving_gives(ROWS, ROWS, None);
        assert_saving_gives("\u{feff}\"track\",\"snr\"\r\n\"1\",9.50\r\n\r\n\"2\",8.50", ROWS, None);
    }

    #[test]
    fn an_edit_stands_and_the_rows_that_it_lacks_are_set_aside() {
        assert_saving_gives("track,snr\n2,8.5\n1,9.5\n", "track,snr\n2,8.5\n1,9.5\n", None);
        assert_saving_gives("track,snr\n1,9.50\n", "track,snr\n1,9.50\n", Some("track,snr\n2,8.50\n"));
    }

    #[test]
    fn a_table_with_other_columns_is_set_aside_as_it_is() {
        let saved = "track;snr;note\n1;9,50;a plane\n";
        assert_saving_gives(saved, "track,snr\n2,8.50\n", Some(saved));
    }

    #[test]
    fn a_table_that_is_emptied_or_removed_comes_back() {
        assert_saving_gives("", ROWS, None);
        assert_eq!(after(|path| fs::remove_file(path).unwrap()), [Some(format!("{ROWS}3,7.50\n")), None]);
    }
}
