//! Input for a run, in a temporary folder.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{Exit, Image, edit_header, list, skysift};

/// A folder with `frames/` and, when simulated, `truth.csv` and `shifts.csv`.
pub struct Night(TempDir);

impl Night {
    /// Runs `skysift simulate` with these flags.
    #[track_caller]
    pub fn simulate(flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        Exit::expect(0, skysift(&["simulate", "--output"]).arg(folder.path()).args(flags.split_whitespace()));
        Self(folder)
    }

    /// A night of these frames, named `f0.fits`, `f1.fits` and so on.
    pub fn of(images: impl IntoIterator<Item = Image>) -> Self {
        let night = Self(TempDir::new().unwrap());
        fs::create_dir(night.frames()).unwrap();
        for (index, image) in images.into_iter().enumerate() {
            image.write(night.frames().join(format!("f{index}.fits")));
        }
        night
    }

    /// A long night of small frames: a loop of the same few. Up to a thousand are copies whose times go on.
    /// More are links, which take no room, so their clock steps back with each lap.
    pub fn long(frames: usize) -> Self {
        let night = Self::simulate("--size 160x128 --frames 40 --movers 2 --loop");
        let lap = list(night.frames());
        for (index, path) in lap.iter().cycle().enumerate().take(frames).skip(lap.len()) {
            if frames > 1000 {
                fs::hard_link(path, night.frame(index)).unwrap();
                continue;
            }
            fs::copy(path, night.frame(index)).unwrap();
            let (minutes, seconds) = (index / 120, (index % 120) as f64 / 2.0);
            edit_date(&night.frame(index), |_| {
                format!("DATE-OBS= '2026-01-17T22:{minutes:02}:{seconds:04.1}'")
            });
        }
        night
    }

    /// The same sky on the next night, so that no frame is one that a daemon has taken.
    pub fn a_day_later(self) -> Self {
        for path in list(self.frames()) {
            edit_date(&path, |card| card.replace("2026-01-17", "2026-01-18"));
        }
        self
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn frames(&self) -> PathBuf {
        self.path().join("frames")
    }

    /// The file of a simulated frame.
    pub fn frame(&self, index: usize) -> PathBuf {
        self.frames().join(format!("sky_{index:05}.fits"))
    }

    /// The simulated frames, in order.
    pub fn images(&self) -> Vec<Image> {
        list(self.frames()).iter().map(Image::read).collect()
    }
}

fn edit_date(path: &Path, edit: impl Fn(&str) -> String) {
    edit_header(path, |cards| {
        let card = cards.iter_mut().find(|card| card.starts_with("DATE-OBS")).unwrap();
        *card = edit(card);
    });
}
