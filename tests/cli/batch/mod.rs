//! `batch` and `merge`.

mod merging;
mod reruns;
mod sequences;
mod shards;
mod slurm;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::common::{CPU, Exit, Night, TESTDATA, Table, assert_same_tables, list, skysift, wait_for};

/// With checkpoints that a test need not wait for.
const HASTY: &str = "satellites --set output.checkpoint_every=0.02";

/// An archive and its output folder, in a temporary one.
struct Archive {
    root: TempDir,
    input: PathBuf,
    output: PathBuf,
}

impl Archive {
    /// With a copy of the test night in each of these folders.
    fn of(nights: &[&str]) -> Self {
        let root = TempDir::new().unwrap();
        let archive = Self { input: root.path().join("archive"), output: root.path().join("results"), root };
        nights.iter().for_each(|name| archive.add(name));
        archive
    }

    fn add(&self, name: impl AsRef<Path>) {
        let folder = self.folder(name);
        for frame in list(TESTDATA) {
            fs::copy(&frame, folder.join(frame.file_name().unwrap())).unwrap();
        }
    }

    /// A night that lasts long enough to be interrupted. A thousand frames take about a second.
    fn add_long(&self, name: &str, frames: usize) {
        fs::rename(Night::long(frames).frames(), self.folder(name)).unwrap();
    }

    /// Makes one in the archive.
    fn folder(&self, name: impl AsRef<Path>) -> PathBuf {
        let folder = self.input.join(name);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    /// `arguments` are the pipeline and any flags, between spaces.
    fn command(&self, arguments: &str) -> Command {
        let mut command = skysift(&["batch"]);
        command.arg("--input").arg(&self.input).arg("--output").arg(&self.output);
        if !arguments.contains("--device") {
            command.args(["--device", CPU.0]);
        }
        command.args(arguments.split_whitespace());
        command
    }

    #[track_caller]
    fn batch(&self, status: i32, arguments: &str) -> Exit {
        Exit::expect(status, &mut self.command(arguments))
    }

    #[track_caller]
    fn merge(&self, status: i32) -> Exit {
        Exit::expect(status, skysift(&["merge"]).arg(&self.output))
    }

    /// The sequences that a dry run lists in this state.
    #[track_caller]
    fn listed(&self, state: &str, arguments: &str) -> Vec<String> {
        let listing = self.batch(0, &format!("--dry-run {arguments}")).stdout;
        let lines = listing.lines().filter(|line| line.starts_with(state));
        lines.map(|line| line.split_once("B  ").unwrap().1.to_owned()).collect()
    }

    fn table(&self, name: &str) -> Table {
        Table::read(self.output.join(name))
    }

    /// The names in the merged table.
    fn merged(&self) -> Vec<String> {
        let mut names = self.table("tracks.csv").column("sequence");
        names.dedup();
        names
    }

    /// `tracks.csv` and `index.html`.
    fn merged_files(&self) -> [String; 2] {
        ["tracks.csv", "index.html"].map(|name| fs::read_to_string(self.output.join(name)).unwrap())
    }

    fn drafts(&self) -> Vec<PathBuf> {
        let work = self.output.join(".skysift-batch/work");
        let places = if work.exists() { list(work) } else { Vec::new() };
        places.into_iter().map(|place| place.join("results")).collect()
    }

    fn await_checkpoint(&self) {
        wait_for("a checkpoint", || {
            self.drafts().into_iter().find(|draft| draft.join("skysift.checkpoint").exists())
        });
    }

    /// Fails unless a sequence has the tables of `run` on `input`, which is relative to the archive.
    #[track_caller]
    fn assert_equals_run(&self, name: &str, arguments: &str, input: &str) {
        assert_same_tables(&self.output.join(name), CPU.run(arguments, self.input.join(input)).path());
    }
}

#[track_caller]
fn assert_says(text: &str, phrase: &str) {
    assert!(text.contains(phrase), "no `{phrase}` in:\n{text}");
}
