//! Joins the results of a batch's sequences. What it writes depends on them alone, not on where or when.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use csv::ByteRecord;

use super::index::{self, IndexRow};
use super::list::SequenceList;
use super::store::{BatchFolder, SequenceStatus};
use super::tally::{BatchSummary, spelled};
use crate::core::summary::RunSummary;
use crate::sinks::cell::file_name;
use crate::sinks::columns::{CsvRow, TrackRow};
use crate::store::folder::{OutputFolder, write_whole};

const WHY_MISSING: &str = "no batch has finished it with this input and pipeline";

/// Writes `tracks.csv` and `index.html` in a batch's output folder.
pub fn merge(output: &Path) -> Result<BatchSummary> {
    let store = BatchFolder::new(output);
    let list = SequenceList::latest(&store)?.with_context(|| {
        format!("{} holds no batch; name the folder that `skysift batch` had as --output", output.display())
    })?;
    let folder = OutputFolder::lock(output)?;
    let (page, table) = (folder.claim(index::NAME)?, folder.claim(TrackRow::TABLE)?);
    let (mut tally, mut rows, mut is_done) = (BatchSummary::default(), Vec::new(), true);
    write_whole(&table, |file| {
        let mut table = csv::Writer::from_writer(file);
        table.write_record(["sequence"].into_iter().chain(TrackRow::header()))?;
        for entry in &list.entries {
            let name = entry.sequence.name();
            match store.standing(entry) {
                SequenceStatus::Finished(mut summary) => match tracks(output, name, &summary) {
                    Ok(tracks) => {
                        tracks.iter().try_for_each(|track| table.write_byte_record(track))?;
                        let held = tracks.len() as u64;
                        if let Some(found) = summary.tracks.filter(|found| *found != held) {
                            tally.add_altered_table(name, held, found);
                            summary.tracks = Some(held);
                        }
                        tally.add_results("merged", name, &summary);
                        rows.push(IndexRow::new(output, name, summary));
                    }
                    Err(cause) => tally.add_trouble("failed", name, &format!("{cause:#}")),
                },
                SequenceStatus::Failed(cause) => tally.add_trouble("failed", name, &cause),
                SequenceStatus::Missing => {
                    tally.add_trouble("missing", name, WHY_MISSING);
                    is_done = false;
                }
            }
        }
        Ok(table.flush()?)
    })?;
    list.unreadable.iter().for_each(|(folder, cause)| tally.add_unreadable_folder(folder.as_ref(), cause));
    write_whole(&page, |file| Ok(file.write_all(index::page(&list.pipeline, &tally, &rows).as_bytes())?))?;
    if is_done {
        SequenceList::thaw(&store)?;
    }
    Ok(tally)
}

/// A sequence's rows of the merged table. Columns go by name, in case somebody has added one.
fn tracks(output: &Path, name: &Path, summary: &RunSummary) -> Result<Vec<ByteRecord>> {
    if summary.tracks.is_none() {
        return Ok(Vec::new());
    }
    let read = || -> Result<_> {
        let mut table = csv::Reader::from_path(output.join(name).join(TrackRow::TABLE))?;
        let header = table.headers()?;
        let place = |column| {
            header
                .iter()
                .position(|found| found == column)
                .with_context(|| format!("it has no column `{column}`"))
        };
        let places = TrackRow::header().into_iter().map(place).collect::<Result<Vec<_>>>()?;
        let name = spelled(name);
        let sequence = file_name(&name);
        let row = |row: ByteRecord| {
            [sequence.as_bytes()].into_iter().chain(places.iter().map(|&place| &row[place])).collect()
        };
        Ok(table.into_byte_records().map(|read| read.map(row)).collect::<Result<_, _>>()?)
    };
    read().with_context(|| {
        format!("can't read its {} (remove it to have the sequence redone)", TrackRow::TABLE)
    })
}
