//! What a command printed and wrote.

use std::fmt::Debug;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use std::str::FromStr;

use csv::StringRecord;
use tempfile::TempDir;

/// What a command printed, once it has ended with the expected status.
pub struct Exit {
    pub stdout: String,
    pub log: String,
}

impl Exit {
    #[track_caller]
    pub fn expect(status: i32, command: &mut Command) -> Self {
        Self::of(status, command.output().unwrap())
    }

    #[track_caller]
    pub fn of(status: i32, output: Output) -> Self {
        let [stdout, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{log}{stdout}");
        Self { stdout, log }
    }

    #[track_caller]
    pub fn assert_logged_once(&self, text: &str) {
        let lines = self.log.lines().filter(|line| line.contains(text)).count();
        assert_eq!(lines, 1, "lines with `{text}` in:\n{}", self.log);
    }
}

/// A run and its output folder.
pub struct Results {
    pub exit: Exit,
    pub folder: TempDir,
}

impl Results {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn table(&self, name: &str) -> Table {
        Table::read(self.path().join(name))
    }

    pub fn statuses(&self) -> Vec<String> {
        self.table("frames.csv").column("status")
    }

    pub fn run_file(&self) -> serde_json::Value {
        serde_json::from_slice(&fs::read(self.path().join("run.json")).unwrap()).unwrap()
    }
}

/// A CSV file whose rows are all whole.
pub struct Table {
    header: StringRecord,
    rows: Vec<StringRecord>,
}

impl Table {
    pub fn read(path: impl AsRef<Path>) -> Self {
        let mut reader = csv::Reader::from_path(path).unwrap();
        let header = reader.headers().unwrap().clone();
        Self { header, rows: reader.records().map(Result::unwrap).collect() }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    #[track_caller]
    pub fn column<T: FromStr<Err: Debug>>(&self, name: &str) -> Vec<T> {
        let index = self.header.iter().position(|column| column == name).expect(name);
        self.rows.iter().map(|row| row[index].parse().expect(name)).collect()
    }

    /// The numbers in these columns, row by row.
    #[track_caller]
    pub fn numbers<const N: usize>(&self, names: [&str; N]) -> Vec<[f64; N]> {
        let columns = names.map(|name| self.column::<f64>(name));
        (0..self.len()).map(|row| columns.each_ref().map(|column| column[row])).collect()
    }
}
