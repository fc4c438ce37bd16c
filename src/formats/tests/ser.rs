use crate::formats::fixtures::*;
use crate::formats::ser::ByteOrder;
use crate::formats::{ImageFile, ReadOptions};

/// 12-bit sky whose high byte is nearly constant.
fn sky() -> Vec<u16> {
    (0..48).map(|pixel| 1000 + pixel * 37 % 61).collect()
}

fn bytes_of(samples: &[u16], store: fn(u16) -> [u8; 2]) -> Vec<u8> {
    samples.iter().copied().flat_map(store).collect()
}

fn floats(samples: &[u16]) -> Vec<f32> {
    samples.iter().copied().map(f32::from).collect()
}

fn times(file: &[u8]) -> Vec<Option<String>> {
    frames(file).into_iter().map(|frame| Some(frame.metadata.timing.stated?.utc.to_string())).collect()
}

#[test]
fn the_pixels_overrule_the_endian_flag() {
    for store in [u16::to_le_bytes, u16::to_be_bytes] {
        for flag in [0, 1] {
            let file = ser_file([0, flag, 8, 6, 16, 1], &bytes_of(&sky(), store), &[]);
            assert_eq!(only_frame(&file), floats(&sky()), "flag {flag}");
        }
    }
}

#[test]
fn where_the_pixels_are_silent_practice_decides() {
    let pixel = |flag, depth| only_frame(&ser_file([0, flag, 1, 1, depth, 1], &[32, 0], &[]))[0];
    assert_eq!([pixel(0, 16), pixel(1, 16), pixel(1, 12)], [32.0, 8192.0, 32.0]);
}

#[test]
fn the_length_overrules_the_depth() {
    let wide = bytes_of(&sky(), u16::to_le_bytes);
    assert_eq!(only_frame(&ser_file([0, 0, 8, 6, 8, 1], &wide, &[])), floats(&sky()));
    assert_eq!(only_frame(&ser_file([0, 0, 8, 6, 8, 1], &wide, &[0.0])), floats(&sky()));
    assert_eq!(only_frame(&ser_file([0, 0, 8, 6, 16, 1], &[7; 48], &[0.0])), [7.0; 48]);
    assert_refused(&ser_file([0, 0, 8, 6, 16, 1], &[7; 48], &[]), "truncated");
}

#[test]
fn settings_overrule_everything() {
    let file = ser_file([0, 0, 8, 6, 16, 1], &bytes_of(&sky(), u16::to_le_bytes), &[]);
    let first = |options| values(&first_frame(&file, &options).unwrap())[0];
    assert_eq!(
        first(ReadOptions { ser_byte_order: Some(ByteOrder::Big), ..ReadOptions::default() }),
        59395.0
    );
    assert_eq!(first(ReadOptions { ser_depth: Some(8), ..ReadOptions::default() }), 232.0);
}

#[test]
fn each_frame_has_its_own_time() {
    let file = ser_file([0, 0, 1, 1, 8, 3], &[1, 2, 3], &[0.0, 0.04, 1.5]);
    let expected = ["00Z", "00.04Z", "01.5Z"].map(|second| Some(format!("2026-03-01T18:00:{second}")));
    assert_eq!(times(&file), expected);
    assert_eq!(times(&file[..181]), [None, None, None]);
}

#[test]
fn colour_ids_are_understood() {
    assert_eq!(only_frame(&ser_file([101, 0, 2, 1, 8, 1], &[1, 2, 6, 0, 0, 90], &[])), [3.0, 30.0]);
    for (colour, is_mosaic) in [(0, false), (9, true)] {
        let file = saved(&ser_file([colour, 0, 1, 1, 8, 1], &[1], &[]));
        assert_eq!(ImageFile::open(file.path(), &ReadOptions::default()).unwrap().is_mosaic(), is_mosaic);
    }
    assert_refused(&ser_file([55, 0, 1, 1, 8, 1], &[1], &[]), "colour id 55");
}

#[test]
fn a_recording_that_was_cut_off_gives_its_whole_frames() {
    for count in [0, u32::MAX] {
        let file = ser_file([0, 0, 2, 1, 8, count], &[1, 2, 3, 4, 5], &[]);
        assert_eq!(all_values(&file), [Some(vec![1.0, 2.0]), Some(vec![3.0, 4.0]), None]);
    }
    assert_refused(&ser_file([0, 0, 16384, 16384, 16, 1], &[0; 9], &[]), "truncated");
}
