mod order;
mod places;
mod writers;

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::{FolderEvents, ReaderPool, WatchFeed};
use crate::core::buffer::BufferPool;
use crate::formats::fixtures::fits_image;
use crate::sources::tests::live::{assert_idle, dropped, take, wait_until};
use crate::sources::{Bookmark, Config};

/// A folder `in`, and a folder `out` inside it.
struct WatchedFolders {
    folder: TempDir,
    config: Config,
    /// Whether the system reports changes, as it does not on a network share.
    has_events: bool,
}

impl WatchedFolders {
    /// On which nothing is found by a rescan or given up on, so that only the system's events can help.
    fn local() -> Self {
        let config = Config { rescan: 3600.0, file_timeout: 3600.0, ..Config::default() };
        let station = Self { folder: tempfile::tempdir().unwrap(), config, has_events: true };
        fs::create_dir_all(station.path("")).unwrap();
        if cfg!(target_os = "linux") { station } else { station.rescanning() }
    }

    fn share() -> Self {
        Self { has_events: false, ..Self::local().rescanning() }
    }

    fn rescanning(mut self) -> Self {
        self.config.rescan = 0.05;
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("in").join(name)
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Writes a frame that has no time under each of the `names`, which stand between spaces.
    fn add(&self, names: &str) {
        names.split(' ').for_each(|name| self.write(name, &frame(&[])));
    }

    fn open(&self, input: &str, bookmark: &Bookmark) -> WatchFeed {
        let bookmark = serde_json::from_str(&serde_json::to_string(bookmark).unwrap()).unwrap();
        let readers = ReaderPool::start(&self.config, &BufferPool::on_heap(), 2);
        let events = if self.has_events { FolderEvents::start() } else { FolderEvents::none() };
        let output = self.folder.path().join("in/out");
        let output = if self.path("").exists() { output } else { self.folder.path().join("out") };
        WatchFeed::start(&self.path(input), &self.config, &output, &bookmark, readers, events).unwrap()
    }

    /// A watch that has found its folder.
    fn watch(&self) -> WatchFeed {
        let watch = self.open("", &Bookmark::default());
        wait_until(|| watch.status().get().connected);
        watch
    }
}

/// 32x32 pixels, none of them 0.
fn frame(cards: &[&str]) -> Vec<u8> {
    fits_image(8, &[32, 32], cards, &[7; 1024])
}

fn frame_at(second: u32) -> Vec<u8> {
    frame(&[&format!("DATE-OBS= '2026-03-01T18:00:{second:02}'")])
}

/// The files of the next frames, which stand between spaces, each with `!` if it is dropped or `?` if unreadable.
#[track_caller]
fn expect(watch: &mut WatchFeed, files: &str) -> Bookmark {
    let mut arrivals = take(watch, files.split(' ').count());
    let shown = arrivals.iter().map(|arrival| match (&arrival.image, dropped(arrival)) {
        (Ok(_), _) => arrival.origin.source.clone(),
        (_, Some(_)) => format!("{}!", arrival.origin.source),
        (_, None) => format!("{}?", arrival.origin.source),
    });
    assert_eq!(Vec::from_iter(shown).join(" "), files);
    arrivals.pop().unwrap().bookmark
}
