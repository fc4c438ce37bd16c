//! `review.csv`: an observer's verdicts on a result's tracks, and names for them.
//!
//! The file is the observer's, so it is not in the manifest. `track,verdict` is all that it needs. The pages add one
//! point of each track, by which a review of another run is told.

use std::collections::BTreeMap;
use std::fs::File;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::StringRecord;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::stored_result::{StoredResult, StoredTrack};
use crate::core::files::write_whole;
use crate::core::sighting::Sighting;
use crate::sinks::{StoredTable, cell};

pub const REVIEW_FILE: &str = "review.csv";
const COLUMNS: [&str; 7] = ["track", "verdict", "name", "frame", "time", "x", "y"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Keep,
    Reject,
}

/// The lines of `review.csv`, by track.
#[derive(Default)]
pub struct Review {
    lines: BTreeMap<u64, ReviewLine>,
    /// The columns that the observer has added, which are kept.
    other_columns: Vec<String>,
}

#[derive(Default)]
struct ReviewLine {
    /// In the file that it was read from.
    number: u64,
    verdict: Option<Verdict>,
    name: String,
    sighting: Option<Sighting>,
    other_cells: Vec<String>,
}

/// What a page says anew of one track. What it leaves out stays as it is.
#[derive(Deserialize)]
pub struct ReviewEdit {
    track: u64,
    /// A point of the track that the page shows under that number.
    sighting: Sighting,
    /// Empty to take it back.
    verdict: Option<String>,
    name: Option<String>,
}

impl Review {
    /// The review in a result's folder, if there is one. Fails if it is of another run.
    pub fn read(result: &StoredResult) -> Result<Option<Self>> {
        let path = result.folder.join(REVIEW_FILE);
        if !path.exists() {
            return Ok(None);
        }
        let table = StoredTable::open_titled(&path, "verdict")?;
        let (header, records) = (table.header().clone(), table.records().collect::<Result<Vec<_>>>()?);
        let review =
            Self::parse(&header, &records).with_context(|| format!("can't read {}", path.display()))?;
        let saved =
            path.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.try_into().ok());
        review.check(result, saved).with_context(|| {
            format!("{} seems to be the review of another run; correct it or move it away", path.display())
        })?;
        Ok(Some(review))
    }

    pub fn verdict(&self, track: u64) -> Option<Verdict> {
        self.lines.get(&track)?.verdict
    }

    pub fn is_kept(&self, track: u64) -> bool {
        self.verdict(track) == Some(Verdict::Keep)
    }

    /// What the observer calls a track.
    pub fn name(&self, track: u64) -> Option<&str> {
        self.lines.get(&track).map(|line| line.name.as_str()).filter(|name| !name.is_empty())
    }

    /// The tracks that have a line, in order.
    pub fn tracks(&self) -> impl Iterator<Item = u64> {
        self.lines.keys().copied()
    }

    /// Makes all the edits in the result's file or none, and returns the review as it then is.
    pub fn edit(result: &StoredResult, edits: Vec<ReviewEdit>) -> Result<Self> {
        // Another process may serve the same folder. Some cluster file systems have no locks.
        let _lock = File::open(&result.folder).inspect(|folder| drop(folder.lock()));
        let mut review = Self::read(result)?.unwrap_or_default();
        for ReviewEdit { track, sighting, verdict, name } in edits {
            let is_there = match result.track(track) {
                Some(stored) => is_seen(stored, &sighting),
                None => !result.run.has_ended(),
            };
            ensure!(is_there, "track {track} of this page is not that of the results; reload the page");
            let line = review.lines.entry(track).or_default();
            line.verdict = verdict.map_or(Ok(line.verdict), |word| parse_verdict(&word))?;
            line.name = name.as_deref().unwrap_or(&line.name).replace(char::is_control, " ").trim().into();
            line.sighting = Some(sighting);
        }
        write_whole(&result.folder.join(REVIEW_FILE), |file| review.write(file))?;
        Ok(review)
    }

    fn parse(header: &StringRecord, records: &[StringRecord]) -> Result<Self> {
        let places = COLUMNS.map(|name| header.iter().position(|column| column == name));
        ensure!(
            places[..2].iter().all(Option::is_some),
            "line 1 must name the columns `track` and `verdict`"
        );
        let others = |record: &StringRecord| {
            let cells = record.iter().enumerate().filter(|(place, _)| !places.contains(&Some(*place)));
            cells.map(|(_, cell)| cell.to_owned()).collect()
        };
        let mut review = Self { lines: BTreeMap::new(), other_columns: others(header) };
        for record in records {
            let number = record.position().map_or(0, |position| position.line());
            let cells = places.map(|place| place.and_then(|place| record.get(place)).unwrap_or_default());
            let (track, line) =
                ReviewLine::parse(cells).map_err(|cause| anyhow!("line {number}: {cause}"))?;
            let line = ReviewLine { number, other_cells: others(record), ..line };
            match review.lines.get(&track) {
                Some(first) if (first.verdict, &first.name) == (line.verdict, &line.name) => {}
                Some(first) => bail!("line {number} and line {} disagree on track {track}", first.number),
                None => drop(review.lines.insert(track, line)),
            }
        }
        Ok(review)
    }

    /// A track may be missing from its own run: its rows were deleted, or it was open at a stop and has been taken back.
    fn check(&self, result: &StoredResult, saved: Option<Timestamp>) -> Result<()> {
        let is_older =
            saved.zip(result.run.started.parse().ok()).is_some_and(|(saved, started)| saved < started);
        let is_confirmed =
            self.lines.iter().any(|(&track, line)| line.sighting.and(result.track(track)).is_some());
        for (&track, ReviewLine { number, sighting, .. }) in &self.lines {
            match (result.track(track), sighting) {
                (Some(stored), Some(seen)) => ensure!(
                    is_seen(stored, seen),
                    "line {number}: the track {track} of these results is not at that place and time"
                ),
                (Some(_), None) => ensure!(!is_older, "it was last saved before these results were begun"),
                (None, _) => ensure!(
                    sighting.is_some() && is_confirmed || !result.run.has_ended(),
                    "line {number}: these results have no track {track}"
                ),
            }
        }
        Ok(())
    }

    fn write(&self, file: &mut File) -> Result<()> {
        let mut table = csv::Writer::from_writer(file);
        table.write_record(COLUMNS.into_iter().chain(self.other_columns.iter().map(String::as_str)))?;
        for (track, line) in &self.lines {
            let mut others = line.other_cells.clone();
            others.resize(self.other_columns.len(), String::new());
            others.iter().try_for_each(|cell| ensure_utf8(cell))?;
            if line.verdict.is_some() || !line.name.is_empty() || !others.concat().is_empty() {
                let point = line.sighting.map(|Sighting { frame, time, x, y }| {
                    [frame.to_string(), cell::time(time), format!("{x:.0}"), format!("{y:.0}")]
                });
                let name = cell::free_text(&line.name);
                table.serialize((track, line.verdict, name, point.unwrap_or_default(), others))?;
            }
        }
        Ok(table.flush()?)
    }
}

impl ReviewLine {
    /// Reads the cells of [`COLUMNS`].
    fn parse([track, verdict, name, frame, time, x, y]: [&str; 7]) -> Result<(u64, Self)> {
        let number = |column: &str, cell: &str| {
            let value = cell.parse().ok().filter(|value: &f64| value.is_finite());
            value.with_context(|| format!("{cell:?} under `{column}` is not a number"))
        };
        let whole = |column: &str, cell: &str| {
            let value = number(column, cell)?;
            ensure!(value >= 0.0 && value.fract() == 0.0, "{cell:?} under `{column}` is not a whole number");
            Ok(value as u64)
        };
        let sighting = || -> Result<_> {
            // A spreadsheet may have rewritten the time. The place is evidence enough.
            let time = time.parse::<Timestamp>().ok();
            Ok(Sighting { frame: whole("frame", frame)?, time, x: number("x", x)?, y: number("y", y)? })
        };
        let (track, verdict) = (whole("track", track)?, parse_verdict(verdict)?);
        let sighting = (![frame, x, y].contains(&"")).then(sighting).transpose()?;
        ensure_utf8(name)?;
        Ok((track, Self { verdict, name: cell::unescaped(name).to_owned(), sighting, ..Self::default() }))
    }
}

fn parse_verdict(word: &str) -> Result<Option<Verdict>> {
    match word.to_lowercase().as_str() {
        "keep" => Ok(Some(Verdict::Keep)),
        "reject" => Ok(Some(Verdict::Reject)),
        "" => Ok(None),
        _ => bail!("the verdict is {word:?}, and must be keep, reject or empty"),
    }
}

fn ensure_utf8(cell: &str) -> Result<()> {
    ensure!(
        !cell.contains(char::REPLACEMENT_CHARACTER),
        "{cell:?} is not UTF-8; save the file as CSV in UTF-8"
    );
    Ok(())
}

fn is_seen(track: &StoredTrack, sighting: &Sighting) -> bool {
    sighting.distance_from(track.points.iter().map(Sighting::from)).is_some()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use serde_json::json;
    use tempfile::TempDir;

    use super::*;

    /// A finished result with four tracks, and this review.
    fn reviewed(text: impl AsRef<[u8]>) -> (TempDir, StoredResult) {
        let folder = TempDir::new().unwrap();
        for name in ["run.json", "tracks.csv", "points.csv"] {
            let stored = fs::read_to_string(Path::new("testdata/released-v1/daemon").join(name)).unwrap();
            fs::write(folder.path().join(name), stored.replace("interrupted", "finished")).unwrap();
        }
        fs::write(folder.path().join(REVIEW_FILE), text).unwrap();
        let result = StoredResult::read(folder.path()).unwrap();
        (folder, result)
    }

    fn refusal(text: impl AsRef<[u8]>) -> String {
        Review::read(&reviewed(text).1).err().unwrap().root_cause().to_string()
    }

    fn edit(
        result: &StoredResult,
        track: u64,
        seen_as: usize,
        mut change: serde_json::Value,
    ) -> Result<Review> {
        change["track"] = track.into();
        change["sighting"] = json!(Sighting::from(&result.tracks[seen_as].points[4]));
        Review::edit(result, vec![serde_json::from_value(change)?])
    }

    #[test]
    fn verdicts_read_the_same_however_they_were_saved() {
        for text in [
            "track,verdict\n1,keep\n3,reject\n",
            "\u{feff}\"Track\",\"Verdict\"\r\n\"1\",\"Keep\"\r\n\"3\",\"REJECT\"",
            "My verdicts, north dome\nDate:;1 March\n\ntrack;verdict\n1;keep\n3;reject\n",
            "verdict;note;track\nkeep;a, b;1,0\n;;\n;later;2\nreject;;3\nkeep;;1\n",
        ] {
            let review = Review::read(&reviewed(text).1).unwrap().unwrap();
            let verdicts = [1, 2, 3, 4].map(|track| review.verdict(track));
            assert_eq!(verdicts, [Some(Verdict::Keep), None, Some(Verdict::Reject), None], "{text}");
        }
    }

    #[test]
    fn a_malformed_line_is_named() {
        for (text, expected) in [
            (&b"1,keep\n"[..], "line 1 must name the columns `track` and `verdict`"),
            (
                b"track,verdict\n1,keep\n2,kep\n",
                "line 3: the verdict is \"kep\", and must be keep, reject or empty",
            ),
            (b"track,verdict\r\n1,keep\r\n\r\ntwo,keep\r\n", "line 4: \"two\" under `track` is not a number"),
            (b"track,verdict\n1.5,keep\n", "line 2: \"1.5\" under `track` is not a whole number"),
            (b"track,verdict\n1,keep\n1,reject\n", "line 3 and line 2 disagree on track 1"),
            (b"track,verdict\n1,keep\n9,keep\n", "line 3: these results have no track 9"),
            (
                b"track,verdict,name\n1,keep,\xe9\n",
                "line 2: \"\u{fffd}\" is not UTF-8; save the file as CSV in UTF-8",
            ),
        ] {
            assert_eq!(refusal(text), expected);
        }
    }

    #[test]
    fn an_edit_keeps_all_else_and_a_name_stays_text() {
        let (folder, result) = reviewed("track,note,verdict\n1,\"bright, fast\",keep\n2,,reject\n");
        edit(&result, 3, 2, json!({ "name": "=1+1, \"a\"\n" })).unwrap();
        edit(&result, 3, 2, json!({ "verdict": "keep" })).unwrap();
        edit(&result, 2, 1, json!({ "verdict": "" })).unwrap();
        let text = fs::read_to_string(folder.path().join(REVIEW_FILE)).unwrap();
        let lines = Vec::from_iter(text.lines());
        assert_eq!(lines[..2], ["track,verdict,name,frame,time,x,y,note", "1,keep,,,,,,\"bright, fast\""]);
        assert!(lines.len() == 3 && lines[2].starts_with("3,keep,\"'=1+1, \"\"a\"\"\","), "{text}");
        assert_eq!(Review::read(&result).unwrap().unwrap().name(3), Some("=1+1, \"a\""));
    }

    #[test]
    fn a_review_of_other_tracks_is_refused() {
        let (folder, result) = reviewed("track,verdict\n");
        assert!(edit(&result, 1, 1, json!({ "verdict": "keep" })).is_err());
        edit(&result, 1, 0, json!({ "verdict": "keep" })).unwrap();
        let text = fs::read_to_string(folder.path().join(REVIEW_FILE)).unwrap();
        let misplaced = "line 2: the track 2 of these results is not at that place and time";
        assert_eq!(refusal(text.replace("\n1,", "\n2,")), misplaced);
        assert_eq!(refusal(text.replace(",2026-", ",2025-")), misplaced.replace("track 2", "track 1"));
        assert_eq!(refusal(text.replace("\n1,", "\n9,")), "line 2: these results have no track 9");
        let (folder, result) = reviewed("track,verdict\n1,keep\n");
        File::open(folder.path().join(REVIEW_FILE)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert!(format!("{:#}", Review::read(&result).err().unwrap()).ends_with("these results were begun"));
        // One that is gone does not spoil the others.
        assert!(Review::read(&reviewed(text + "9,keep,,3,,5,5\n").1).unwrap().unwrap().is_kept(1));
    }
}
