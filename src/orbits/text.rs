//! What the readers of orbit files share: the text of a file, and its malformed lines.

use std::io::{BufReader, Read, Take};
use std::path::Path;

use anyhow::{Context, Error, Result, bail, ensure};
use tracing::warn;

use crate::core::input_file::{as_utf8, gunzipped, open_regular};

/// Three times MPCORB.DAT.
const MAX_BYTES: u64 = 1 << 30;
const BUFFER_BYTES: usize = 1 << 16;
/// Of a file's malformed lines, this many are named.
const NAMED_LINES: usize = 10;

/// A file's text, unpacked and in UTF-8.
pub type OrbitText = Take<BufReader<Box<dyn Read>>>;

/// Hands `read` the text of a file, and logs the lines that it finds malformed. Fails if there is no orbit.
pub fn read_file<T>(
    path: &Path,
    read: impl FnOnce(&mut OrbitText, &mut MalformedLines) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    let decoded = as_utf8(gunzipped(BufReader::with_capacity(BUFFER_BYTES, open_regular(path)?))?);
    let mut text = BufReader::with_capacity(BUFFER_BYTES, Box::new(decoded) as Box<dyn Read>).take(MAX_BYTES);
    let mut malformed = MalformedLines::default();
    let orbits = read(&mut text, &mut malformed)?;
    ensure!(text.limit() > 0, "it holds over {} GiB of text", MAX_BYTES >> 30);
    match malformed.named.first() {
        Some((line, cause)) if orbits.is_empty() => bail!("it holds no orbit; line {line}: {cause:#}"),
        _ => ensure!(!orbits.is_empty(), "it holds no orbit"),
    }
    for (line, cause) in &malformed.named {
        warn!("{}: line {line} is left out: {cause:#}", path.display());
    }
    if malformed.count > NAMED_LINES {
        warn!("{}: {} more lines are left out", path.display(), malformed.count - NAMED_LINES);
    }
    Ok(orbits)
}

/// Fails if some bytes are not of a text file.
pub fn ensure_text(bytes: &[u8]) -> Result<()> {
    ensure!(!bytes.contains(&0), "it is not text; of archives, only gzip is read");
    Ok(())
}

/// The lines of a file that hold no usable orbit.
#[derive(Default)]
pub struct MalformedLines {
    /// The first, each with its number.
    pub named: Vec<(usize, Error)>,
    pub count: usize,
}

impl MalformedLines {
    /// What was read from a line, or else notes why nothing was.
    pub fn check<T>(&mut self, line: usize, read: Result<T>) -> Option<T> {
        read.map_err(|cause| self.add(line, cause)).ok()
    }

    pub fn add(&mut self, line: usize, cause: Error) {
        self.count += 1;
        if self.named.len() < NAMED_LINES {
            self.named.push((line, cause));
        }
    }
}

/// A finite number, or an error that says `what` it should have been.
pub fn number(text: &str, what: &str) -> Result<f64> {
    let number = text.trim().parse().ok().filter(|number: &f64| number.is_finite());
    number.with_context(|| format!("{} is no number for {what}", quoted(text)))
}

/// The start of a file's text, fit for a message.
pub fn quoted(text: &str) -> String {
    format!("{:?}", format!("{:.40}", text.trim()))
}

/// An object's name on one line, unless it is empty.
pub fn name_in(text: &str) -> Option<String> {
    Some(format!("{:.80}", text.replace(char::is_control, " ").trim())).filter(|name| !name.is_empty())
}
