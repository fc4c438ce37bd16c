use std::fs;

use jiff::Timestamp;
use serde_json::{Value as Json, json};

use crate::core::buffer::BufferPool;
use crate::core::frame::FrameOrigin;
use crate::formats::fixtures::{fits_image, ser_file};
use crate::sources::InputFiles;

const SIX_PM: &str = "DATE-OBS= '2026-03-01T18:00:00'";

fn origins(files: &[(&str, Vec<u8>)], settings: Json) -> Vec<FrameOrigin> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    let files = InputFiles::list(folder.path(), &serde_json::from_value(settings).unwrap()).unwrap();
    files.read(BufferPool::on_heap(), 2).map(|input| input.origin).collect()
}

fn after_six(time: Timestamp) -> f64 {
    time.duration_since("2026-03-01T18:00:00Z".parse().unwrap()).as_secs_f64()
}

fn times(files: &[(&str, Vec<u8>)], settings: Json) -> Vec<Option<f64>> {
    origins(files, settings).iter().map(|origin| origin.time.map(after_six)).collect()
}

fn cube(planes: u64, cards: &[&str]) -> Vec<u8> {
    fits_image(8, &[1, 1, planes], cards, &[0; 4])
}

#[test]
fn settings_choose_the_card_the_moment_and_the_offset() {
    let cards = [SIX_PM, "EXPTIME = 10", "DATE-END= '2026-03-01T18:00:30'", "GPS-TIME= '01:00:00'"];
    for (settings, expected) in [
        (json!({}), Some(5.0)),
        (json!({ "time_marks": "middle" }), Some(0.0)),
        (json!({ "time_marks": "end", "time_offset": 0.25 }), Some(-4.75)),
        (json!({ "time_keyword": "date-end" }), Some(25.0)),
        (json!({ "time_keyword": "GPS-TIME" }), Some(7.0 * 3600.0 + 5.0)),
        (json!({ "time_keyword": "ABSENT" }), None),
    ] {
        assert_eq!(times(&[("a.fits", cube(1, &cards))], settings.clone()), [expected], "{settings}");
    }
}

#[test]
fn a_cube_is_timed_by_its_axis_or_by_the_settings() {
    let timed = [("a.fits", cube(2, &[SIX_PM, "CTYPE3  = 'TIME'", "CDELT3  = 0.5", "CUNIT3  = 'min'"]))];
    assert_eq!(times(&timed, json!({})), [Some(0.0), Some(30.0)]);
    let dated = [("a.fits", cube(2, &[SIX_PM, "CTYPE3  = 'WAVE'", "CDELT3  = 0.5"]))];
    assert_eq!(times(&dated, json!({})), [Some(0.0), None]);
    assert_eq!(times(&dated, json!({ "interval": 2 })), [Some(0.0), Some(2.0)]);
}

#[test]
fn intervals_alone_give_no_time() {
    let files = [("a.fits", cube(2, &["KCT     = 0.5"])), ("b.fits", cube(1, &[]))];
    let known: Vec<_> =
        origins(&files, json!({})).iter().map(|origin| (origin.time, origin.elapsed)).collect();
    assert_eq!(known, [(None, Some(0.0)), (None, Some(0.5)), (None, None)]);
    let start = "2026-03-01T18:00:10Z";
    assert_eq!(times(&files, json!({ "start": start })), [Some(10.0), Some(10.5), None]);
    assert_eq!(times(&files, json!({ "start": start, "interval": 2 })), [Some(10.0), Some(12.0), Some(14.0)]);
}

#[test]
fn a_start_moves_stated_times_and_keeps_their_gaps() {
    let file = [("a.ser", ser_file([0, 0, 1, 1, 8, 3], &[0; 3], &[100.0, 100.5, 104.0]))];
    assert_eq!(times(&file, json!({ "start": "2026-03-01T18:00:00" })), [Some(0.0), Some(0.5), Some(4.0)]);
}

#[test]
fn a_name_dates_only_a_file_that_states_no_time() {
    let files =
        [("20260301_170000.fits", cube(1, &[SIX_PM])), ("20260301_180007.fits", cube(2, &["FPS     = 4"]))];
    assert_eq!(times(&files, json!({})), [Some(0.0), Some(7.0), Some(7.25)]);
}

#[test]
fn a_rolling_shutter_delays_the_rows() {
    let origin = origins(&[("a.fits", cube(1, &[SIX_PM]))], json!({ "row_time": 0.001 })).remove(0);
    assert_eq!(origin.time_at_row(250.0).map(after_six), Some(0.25));
}
