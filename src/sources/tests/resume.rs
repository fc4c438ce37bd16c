use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::json;

use super::{folder_of, numbered_folder};
use crate::core::buffer::BufferPool;
use crate::core::frame::FrameOrigin;
use crate::formats::fixtures::fits_image;
use crate::sources::{Bookmark, Config, Feed, FeedFrame, FeedPoll, InputFiles};

/// The frames after `bookmark`, which goes through JSON first.
pub fn after(input: &Path, config: &Config, bookmark: &Bookmark) -> Vec<FeedFrame> {
    let bookmark = serde_json::from_str(&serde_json::to_string(bookmark).unwrap()).unwrap();
    let mut feed = InputFiles::list(input, config).unwrap().feed(BufferPool::on_heap(), 2, &bookmark);
    let next = || match feed.next(Duration::ZERO).unwrap() {
        FeedPoll::Frame(arrival) => Some(arrival),
        FeedPoll::Idle => panic!("a list is never idle"),
        FeedPoll::End => None,
    };
    std::iter::from_fn(next).collect()
}

pub fn origins(arrivals: &[FeedFrame]) -> Vec<&FrameOrigin> {
    arrivals.iter().map(|arrival| &arrival.origin).collect()
}

#[test]
fn every_bookmark_leads_to_the_same_frames() {
    let folder = folder_of(&["b.fits", "b.tif", "dark.fits", "f_20260301_190000.fits"]);
    let cube = |cards: &[&str]| fits_image(8, &[1, 1, 4], cards, &[0; 4]);
    fs::write(folder.path().join("a.fits"), cube(&["KCT     = 0.5"])).unwrap();
    fs::write(folder.path().join("c.fits"), "rubbish").unwrap();
    fs::write(
        folder.path().join("e.fits"),
        cube(&["DATE-OBS= '2026-03-01T18:00:00.123456789'", "FPS     = 3"]),
    )
    .unwrap();
    let start = "2026-03-01T12:00:00Z";
    for settings in [json!({}), json!({ "start": start }), json!({ "start": start, "interval": 2 })] {
        let config = serde_json::from_value(settings).unwrap();
        let all = after(folder.path(), &config, &Bookmark::default());
        assert_eq!(all.len(), 12);
        for (done, arrival) in (1..).zip(&all) {
            assert_eq!(arrival.bookmark.frames(), done as u64);
            assert_eq!(
                origins(&after(&folder.path().join("."), &config, &arrival.bookmark)),
                origins(&all[done..])
            );
        }
    }
}

#[test]
fn a_bookmark_outlives_its_file_and_only_numbers_another_input() {
    let (folder, other, config) = (numbered_folder(4), numbered_folder(1), Config::default());
    let bookmark = after(folder.path(), &config, &Bookmark::default()).remove(1).bookmark;
    let rest = |input: &Path| -> Vec<_> {
        after(input, &config, &bookmark)
            .into_iter()
            .map(|arrival| (arrival.origin.index, arrival.origin.name))
            .collect()
    };
    for gone in ["0.fits", "1.fits"] {
        fs::remove_file(folder.path().join(gone)).unwrap();
        assert_eq!(rest(folder.path()), [(2, "2".into()), (3, "3".into())]);
    }
    assert_eq!(rest(other.path()), [(2, "0".into())]);
}
