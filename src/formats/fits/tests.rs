use std::fs;

use anyhow::Result;
use jiff::Timestamp;

use super::{FitsHeader, SolutionFile, match_residual_rms, wcs, write_f32, write_u16};
use crate::core::frame::{FrameOrigin, Shape};
use crate::core::wcs::{Wcs, ra_dec};
use crate::formats::fixtures::*;
use crate::formats::{FrameMetadata, Hdu, ReadOptions};

const NAN: f32 = f32::NAN;

fn metadata(cards: &[&str]) -> FrameMetadata {
    let frame = frames(&fits_image(8, &[1, 1], cards, &[0])).remove(0);
    assert!(frame.image.is_ok());
    frame.metadata
}

fn time(text: &str) -> Timestamp {
    text.parse().unwrap()
}

fn texts(cards: &[[u8; 80]]) -> Vec<String> {
    let words =
        |line: &[u8; 80]| str::from_utf8(line).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    cards.iter().map(words).collect()
}

#[test]
fn every_sample_type_is_scaled_and_blanked() {
    for (bits, data) in [
        (8, vec![1, 7, 100]),
        (16, [1, 7, 100].map(i16::to_be_bytes).concat()),
        (32, [1, 7, 100].map(i32::to_be_bytes).concat()),
        (64, [1, 7, 100].map(i64::to_be_bytes).concat()),
        (-32, [1.0, NAN, 100.0].map(f32::to_be_bytes).concat()),
        (-64, [1.0, f64::INFINITY, 100.0].map(f64::to_be_bytes).concat()),
    ] {
        let file = fits_image(bits, &[3, 1], &["BSCALE  = 5.0D-1", "BZERO   = '-10'", "BLANK   = 7"], &data);
        assert_same(&only_frame(&file), &[-9.5, NAN, 40.0]);
        assert_same(&only_frame(&gzipped(&file)), &[-9.5, NAN, 40.0]);
    }
}

#[test]
fn wide_unsigned_integers_keep_their_low_bits() {
    let file = fits_image(32, &[1, 1], &["BZERO   = 2147483648"], &(i32::MIN + 3).to_be_bytes());
    assert_eq!(only_frame(&file), [3.0]);
    let file = fits_image(64, &[1, 1], &["BZERO   = 9223372036854775808"], &(i64::MIN + 3).to_be_bytes());
    assert_eq!(only_frame(&file), [3.0]);
}

#[test]
fn wide_samples_are_converted_across_batches() {
    let data: Vec<u8> = (0..40_000).flat_map(i32::to_be_bytes).collect();
    let expected: Vec<f32> = (0..40_000).map(|value| value as f32).collect();
    assert!(only_frame(&fits_image(32, &[200, 200], &[], &data)) == expected);
}

#[test]
fn the_first_image_extension_inherits_the_time_but_not_the_scaling() {
    let file = [
        fits_image(16, &[], &["BZERO   = 32768", "DATE-OBS= '2026-03-01T01:02:03'"], &[]),
        fits_unit("XTENSION= 'BINTABLE'", 8, &[8, 1], &["PCOUNT  = 3000", "GCOUNT  = 1"], &[9; 3008]),
        fits_unit("XTENSION= 'IMAGE   '", 8, &[2, 1], &[], &[1, 2]),
        fits_unit("XTENSION= 'IMAGE   '", 8, &[2, 1], &[], &[3, 4]),
    ]
    .concat();
    for file in [gzipped(&file), file] {
        assert_eq!(only_frame(&file), [1.0, 2.0]);
        assert_eq!(frames(&file)[0].metadata.timing.middle(), Some(time("2026-03-01T01:02:03Z")));
    }
}

#[test]
fn an_extension_is_chosen_by_number_or_name() {
    let image = |cards, value| fits_unit("XTENSION= 'IMAGE'", 8, &[1, 1], cards, &[value]);
    let file = [
        fits_image(8, &[], &[], &[]),
        image(&["EXTNAME = 'ERR'"], 1),
        image(&["EXTNAME = 'SCI'"], 2),
        image(&["EXTNAME = 'SCI'", "EXTVER  = 2"], 3),
    ];
    let read = |hdu| {
        let image = first_frame(&file.concat(), &ReadOptions { hdu: Some(hdu), ..ReadOptions::default() });
        image.map(|image| values(&image)[0]).map_err(|cause| cause.to_string())
    };
    assert_eq!(read(Hdu::Number(3)), Ok(3.0));
    assert_eq!(read(Hdu::Name("sci".into())), Ok(2.0));
    assert_eq!(read(Hdu::Name("SCI,2".into())), Ok(3.0));
    assert_eq!(read(Hdu::Name("DQ".into())), Err("the file has no HDU DQ, only 0 to 3".into()));
    assert!(read(Hdu::Number(0)).unwrap_err().contains("holds no image"));
}

#[test]
fn three_planes_are_colours_when_something_says_so() {
    let cube = |cards| fits_image(8, &[1, 1, 3, 2], cards, &[1, 2, 6, 10, 20, 60]);
    assert_eq!(all_values(&cube(&["CTYPE3  = 'RGB'"])), [Some(vec![3.0]), Some(vec![30.0])]);
    assert_eq!(frames(&cube(&["ROWORDER= 'TOP-DOWN'"])).len(), 2);
    assert_eq!(frames(&cube(&[])).len(), 6);
    let chosen = first_frame(&cube(&[]), &ReadOptions { rgb: Some(true), ..ReadOptions::default() });
    assert_eq!(values(&chosen.unwrap()), [3.0]);
}

#[test]
fn only_the_pixel_bytes_must_be_there() {
    let file = fits_image(8, &[2, 1], &[], &[1, 2]);
    assert_eq!(only_frame(&file[..2882]), [1.0, 2.0]);
    assert_refused(&file[..2881], "truncated");
    assert_refused(&file[..1000], "truncated");
}

#[test]
fn a_cut_cube_gives_its_whole_planes_and_one_error() {
    let cube = fits_image(8, &[2, 1, 1 << 40], &[], &[1, 2, 3, 4, 5]);
    for file in [cube[..2885].to_vec(), gzipped(&cube[..2885])] {
        assert_eq!(all_values(&file), [Some(vec![1.0, 2.0]), Some(vec![3.0, 4.0]), None]);
    }
}

#[test]
fn only_the_first_plane_of_a_cube_has_a_time() {
    let cards = ["DATE-OBS= '2026-03-01T01:02:03'", "CRVAL2  = 1.5", "CRVAL3  = 2.5"];
    let planes = frames(&fits_image(8, &[1, 1, 2], &cards, &[1, 2]));
    assert!(planes[0].metadata.timing.middle().is_some());
    assert_eq!(planes[1].metadata.timing.middle(), None);
    assert_eq!(texts(&planes[1].metadata.cards), ["CRVAL2 = 1.5"]);
}

#[test]
fn a_wrong_gzip_checksum_fails_the_frame() {
    let mut file = gzipped(&fits_image(8, &[2, 1], &[], &[1, 2]));
    let checksum = file.len() - 8;
    file[checksum] ^= 1;
    assert_eq!(all_values(&file), [None]);
}

#[test]
fn refusals_name_their_cause() {
    let empty = fits_image(8, &[], &[], &[]);
    assert_refused(&empty, "no image");
    assert_refused(&fits_image(16, &[1 << 40, 1 << 40], &[], &[]), "limit is 536870912 pixels");
    assert_refused(&fits_image(16, &[16384, 16384], &[], &[0; 8]), "truncated");
    assert_refused(&gzipped(&fits_image(16, &[16384, 16384], &[], &[0; 8])), "truncated");
    assert_refused(&fits_image(12, &[1, 1], &[], &[0; 2]), "BITPIX = 12");
    assert_refused(&fits_image(8, &[1, 1], &["BZERO   = lots"], &[0]), "BZERO");
    assert_refused(&gzipped(b"a log"), "not a FITS header");
    assert_refused(&gzipped(&[&b"SIMPLE"[..], &vec![b' '; 12 << 20]].concat()), "no END");
}

#[test]
fn the_time_comes_from_the_best_card() {
    let cases: [(&[&str], &str); 9] = [
        (&["DATE-OBS= '2026-03-01'", "DATE-AVG= '2026-03-01T18:00:00'"], "DATE-AVG"),
        (&["MJD-OBS = 50000.5", "DATE-OBS= '2026-03-01T11:00:00-0700'"], "DATE-OBS"),
        (
            &["DATE-OBS= '2026-03-01'", "UT      = '18:01:00'", "UTCSTART= '18:00:00.0'"],
            "DATE-OBS and UTCSTART",
        ),
        (&["DATE-OBS= '01/03/26'", "TIME-OBS= 'none'", "UTC-OBS = 18:00:00 / bare"], "DATE-OBS and UTC-OBS"),
        (&["DATE-OBS= '2026-02-28'", "UT-OBS  = '2026-03-01T18:00:00-0000'"], "UT-OBS"),
        (&["DATE-OBS= '2026-03-01'", "MJD-OBS = '61100.75'"], "MJD-OBS"),
        (&["DATE-OBS= 'unset'", "MJD-OBS = 0.0", "JD      = 2461101.25"], "JD"),
        (&["DATE-OBS= '2026-03-01T18:00:37'", "TIMESYS = 'TAI'"], "DATE-OBS, from TAI"),
        (&["DATE-OBS= '2026-03-01T18:00:00", "TIMESYS = 'utc'"], "DATE-OBS"),
    ];
    for (cards, source) in cases {
        let start = metadata(cards).timing.stated.unwrap();
        assert_eq!((start.utc, start.source.as_str()), (time("2026-03-01T18:00:00Z"), source));
    }
}

#[test]
fn a_time_is_never_invented() {
    let cases: [&[&str]; 5] = [
        &["DATE-OBS= '2026-03-01'"],
        &["TIME-OBS= '18:00:00'", "DATE    = '2026-03-01T18:00:00'"],
        &["MJD-OBS = 61100"],
        &["DATE-OBS= '2026-03-01T18:00:00'", "TIMESYS = 'LOCAL'"],
        &["DATE-OBS= '2006-03-01T18:00:00'", "TIMESYS = 'TAI'"],
    ];
    for cards in cases {
        assert_eq!(metadata(cards).timing.middle(), None, "{cards:?}");
    }
}

#[test]
fn the_exposure_is_in_seconds() {
    let exposure = |cards| metadata(cards).timing.exposure;
    assert_eq!(exposure(&["EXPOSURE= 9", "EXPTIME = 060.00"]), Some(60.0));
    assert_eq!(exposure(&["EXPTIME = -1", "EXPOSURE= 2 / Exposure time, minutes"]), Some(120.0));
    assert_eq!(exposure(&["EXPTIME = 500 / [ms]"]), Some(0.5));
    assert_eq!(exposure(&["EXPTIME = 2 / seconds, good to 1 ms"]), Some(2.0));
    assert_eq!(exposure(&["EXPTIME = NaN"]), None);
}

#[test]
fn a_wcs_needs_sky_axes_and_a_scale() {
    let cards =
        ["CTYPE1  = 'RA---TAN'", "CTYPE2  = 'DEC--TAN'", "CRVAL1  = '1'", "CRVAL2  = 2", "CD1_1   = 1E-4"];
    assert!(metadata(&cards).has_wcs);
    assert!(!metadata(&cards[1..]).has_wcs);
    assert!(!metadata(&cards[..4]).has_wcs);
}

#[test]
fn carried_cards_are_repaired_or_left_out() {
    let cards = [
        "BZERO   = 0",
        "CHECKSUM= 'abc'",
        "DATE-OBS= '2026-03-01T11:00:00.5-0700' / local",
        "DATE-END= 'later'",
        "CRVAL1  = '12.5e1' / deg",
        "CRVAL1  = 3",
        "CD1_3   = 0",
        "PV1_3   = 1",
        "EPOCH   = 2000",
        "OBJECT  = 433",
        "OBSERVER= 'O''Neil / é'/ who",
        "BAD KEY = 1",
        "FOCUS   = 1,5",
        "GUIDING =T",
    ];
    let expected = [
        "DATE-OBS= '2026-03-01T18:00:00.5' / UTC",
        "CRVAL1 = 12.5E1 / deg",
        "PV1_3 = 1",
        "EQUINOX = 2000",
        "OBJECT = '433 '",
        "OBSERVER= 'O''Neil / ??' / who",
        "GUIDING = T",
    ];
    assert_eq!(texts(&metadata(&cards).cards), expected);
}

#[test]
fn one_of_two_spellings_is_carried() {
    let cards = ["EPOCH   = 1950", "EQUINOX = 2000", "CD1_1   = 2", "CROTA2  = 3", "PC1_1   = 4"];
    assert_eq!(texts(&metadata(&cards).cards), ["EQUINOX = 2000", "PC1_1 = 4"]);
}

#[test]
fn a_written_copy_has_the_time_and_cards_of_its_original() {
    for date in ["DATE-OBS= '2026-03-01'", "DATE-OBS= '2026-03-01T18:00:00'"] {
        let original = metadata(&[date, "UT      = '18:00:00'", "EXPOSURE= 0.5", "FILTER  = 'R'"]);
        let (time, exposure) = (original.timing.middle(), original.timing.exposure);
        let origin = FrameOrigin { time, exposure, cards: original.cards, ..FrameOrigin::default() };
        let file = saved(&[]);
        write_f32(file.path(), Shape { width: 1, height: 1 }, &[1.0], &origin).unwrap();
        let bytes = fs::read(file.path()).unwrap();
        assert_eq!(bytes.len(), 2 * 2880);
        let copy = frames(&bytes).remove(0).metadata;
        assert_eq!((copy.timing.middle(), copy.timing.exposure), (time, exposure));
        let header = texts(bytes[..2880].as_chunks().0);
        assert_eq!(header.iter().filter(|card| card.starts_with("DATE-OBS")).count(), 1);
        assert!(header.contains(&"FILTER = 'R '".into()));
    }
}

#[test]
fn unsigned_counts_read_back() {
    let file = saved(&[]);
    let start = time("2026-03-01T18:00:00.125Z");
    write_u16(file.path(), Shape { width: 2, height: 2 }, &[0, 32767, 32768, 65535], start, 0.5).unwrap();
    let bytes = fs::read(file.path()).unwrap();
    assert_eq!(only_frame(&bytes), [0.0, 32767.0, 32768.0, 65535.0]);
    assert_eq!(frames(&bytes)[0].metadata.timing.middle(), Some(time("2026-03-01T18:00:00.375Z")));
}

/// An image of one tile, which is the array in the table's only column.
fn one_tile(column: &str, form: &str, cards: &[&str], count: u32, heap: &[u8]) -> Vec<u8> {
    let own =
        [format!("TTYPE1  = '{column}'"), format!("TFORM1  = '{form}'"), format!("PCOUNT  = {}", heap.len())];
    let usual = ["TFIELDS = 1", "ZIMAGE  = T", "ZBITPIX = 16", "ZNAXIS  = 2", "ZNAXIS1 = 2", "ZNAXIS2 = 1"];
    let cards: Vec<&str> = cards.iter().copied().chain(own.iter().map(String::as_str)).chain(usual).collect();
    let data = [&count.to_be_bytes()[..], &[0; 4], heap].concat();
    [fits_image(8, &[], &[], &[]), fits_unit("XTENSION= 'BINTABLE'", 8, &[8, 1], &cards, &data)].concat()
}

fn compressed(cards: &[&str], heap: &[u8]) -> Vec<u8> {
    one_tile("COMPRESSED_DATA", "1PB", cards, heap.len() as u32, heap)
}

#[test]
fn a_tile_may_be_left_uncompressed() {
    let cards = ["ZCMPTYPE= 'RICE_1'", "ZBITPIX = -32", "ZSCALE  = 2"];
    let file =
        one_tile("UNCOMPRESSED_DATA", "1PE", &cards, 2, &[1.5f32, -2.0].map(f32::to_be_bytes).concat());
    assert_eq!(only_frame(&file), [1.5, -2.0]);
}

#[test]
fn the_header_may_hold_the_scale_and_the_blank() {
    let heap = [3i16, -9].map(i16::to_be_bytes).concat();
    let cards = ["ZCMPTYPE= 'NOCOMPRESS'", "ZBLANK  = -9", "ZBITPIX = -32", "ZSCALE  = 0.5", "ZZERO   = 10"];
    assert_same(&only_frame(&compressed(&cards, &heap)), &[11.5, f32::NAN]);
    assert_same(&only_frame(&compressed(&cards[..2], &heap)), &[3.0, f32::NAN]);
}

#[test]
fn the_cards_of_the_table_are_not_carried() {
    let file = compressed(&["ZCMPTYPE= 'NOCOMPRESS'", "ZTILE1  = 2", "ZD      = 30"], &[0; 4]);
    let cards = frames(&file).remove(0).metadata.cards;
    assert_eq!(cards.iter().map(|card| &card[..8]).collect::<Vec<_>>(), [b"ZD      "]);
}

#[test]
fn decompression_bombs_and_unknown_methods_are_refused() {
    let empty_list = [0, 7, -100, 7, 0, 0, 0].map(i16::to_be_bytes).concat();
    let vast = ["ZCMPTYPE= 'PLIO_1'", "ZNAXIS1 = 16384", "ZNAXIS2 = 16384", "ZTILE2  = 16384"];
    assert_refused(&compressed(&vast, &empty_list), "pixels for each byte");
    assert_refused(&compressed(&vast[..3], &empty_list), "needs 16384 tiles");
    let gzip = ["ZCMPTYPE= 'GZIP_1'"];
    assert_refused(&compressed(&gzip, &gzipped(&vec![0; 1 << 19])), "its size is not the tile's");
    assert_refused(&one_tile("COMPRESSED_DATA", "1PB", &gzip, u32::MAX, &[]), "claims 4294967295 bytes");
    assert_refused(&compressed(&["ZCMPTYPE= 'BZIP2_1'"], &[0]), "BZIP2_1 is not supported");
}

const PLAIN_WCS: [&str; 8] = [
    "CTYPE1  = 'RA---TAN'",
    "CTYPE2  = 'DEC--TAN'",
    "CRVAL1  = 150",
    "CRVAL2  = -30",
    "CRPIX1  = 1",
    "CRPIX2  = 1",
    "CDELT1  = -0.001",
    "CDELT2  = 0.001",
];

/// The plain header, with these cards counting first.
fn wcs_with(cards: &[&str]) -> Option<Result<Wcs>> {
    wcs::read(&FitsHeader::of_lines(cards.iter().chain(&PLAIN_WCS).map(|card| card.as_bytes())))
}

#[test]
fn what_would_give_a_wrong_position_is_refused() {
    for (cards, reason) in [
        (&["CTYPE1  = 'RA---SIN'", "CTYPE2  = 'DEC--SIN'"][..], "RA---SIN and DEC--SIN"),
        (&["CTYPE1  = 'GLON-TAN'", "CTYPE2  = 'GLAT-TAN'"], "GLON-TAN"),
        (&["CTYPE1  = 'HPLN-TAN'", "CTYPE2  = 'HPLT-TAN'"], "HPLN-TAN"),
        (&["CTYPE2  = 'DEC--TPV'"], "DEC--TPV"),
        (&["CTYPE1  = 'DEC--TPV'", "CTYPE2  = 'RA---TPV'", "CRVAL1  = 5"], "first axis"),
        (&["CDELT1  = 0"], "singular"),
        (&["EQUINOX = 1950"], "FK4"),
        (&["EQUINOX = 'B1950'"], "FK4"),
        (&["EQUINOX = 'JNow'"], "equinox is JNow"),
        (&["RADESYS = 'GAPPT'"], "GAPPT"),
        (&["CRVAL1  = '10:00:00'"], "CRVAL1 is not a number"),
        (&["CRVAL2  = 91"], "declination"),
        (&["CD1_1   = 0.001"], "singular"),
        (&["CUNIT1  = 'hour'"], "CUNIT1"),
        (&["A_ORDER = 2"], "B_ORDER"),
        (&["PV1_2   = 45"], "PV cards"),
        (&["CPDIS1  = 'Lookup'"], "CPDIS1"),
        (&["AMDX1   = 67.2"], "AMDX1"),
    ] {
        let message = wcs_with(cards).unwrap().unwrap_err().to_string();
        assert!(message.contains(reason), "{cards:?}: {message}");
    }
    assert!(wcs_with(&["CTYPE1  = 'LAMBDA'", "CTYPE2  = 'LINEAR'"]).is_none());
}

#[test]
fn other_spellings_of_a_solution_give_the_same_sky() {
    let sky = |cards: &[&str]| ra_dec(&wcs_with(cards).unwrap().unwrap().direction([300.0, 200.0]));
    for cards in [
        &["CUNIT1  = 'arcsec'", "CRVAL1  = 540000", "CDELT1  = -3.6"][..],
        &["RADESYS = 'ICRS'", "EQUINOX = 1950"],
        &["EQUINOX = 'J2000'", "EPOCH   = 1976.2"],
        &["CDELT1  = 0.001", "PC001001= -1", "CROTA2  = 40"],
        &["PV1_1   = 0", "PV1_2   = 90", "PV1_3   = 180"],
        &["CTYPE1  = 'RA---TPV'", "CTYPE2  = 'DEC--TPV'", "A_ORDER = 2", "B_ORDER = 2", "A_2_0   = 1"],
    ] {
        let (found, plain) = (sky(cards), sky(&[]));
        assert!((found[0] - plain[0]).hypot(found[1] - plain[1]) < 1e-10, "{cards:?}");
    }
}

#[test]
fn the_scatter_of_matched_stars_is_per_axis_and_on_the_sky() {
    let names = ["field", "index"].map(|side| ["x", "y", "ra", "dec"].map(|part| format!("{side}_{part}")));
    let columns = (1..).zip(names.as_flattened());
    let columns =
        columns.flat_map(|(at, name)| [format!("TTYPE{at}  = '{name}'"), format!("TFORM{at}  = '1D'")]);
    let cards = ["XTENSION= 'BINTABLE'", "NAXIS1  = 64", "NAXIS2  = 2"].map(String::from).into_iter();
    let header: String =
        cards.chain(columns).chain(["END".into()]).map(|card| format!("{card:<80}")).collect();
    // One star is 3.6 arcseconds off toward the east, and one toward the north.
    let rows = [[0.0, 0.0, 359.999, 60.0, 0.0, 0.0, 0.001, 60.0], [0.0, 0.0, 9.0, 0.0, 0.0, 0.0, 9.0, 0.001]];
    let mut bytes = [fits_image(8, &[], &[], &[]), format!("{header:<2880}").into()].concat();
    bytes.extend(rows.as_flattened().iter().copied().flat_map(f64::to_be_bytes));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &bytes).unwrap();
    assert!((match_residual_rms(file.path()).unwrap() - 3.6 / 2f64.sqrt()).abs() < 1e-4);
    fs::write(&file, &bytes[..bytes.len() - 1]).unwrap();
    assert!(match_residual_rms(file.path()).is_err());
}

#[test]
fn a_solution_is_read_from_a_frame_a_bare_header_and_text() {
    let bare = [&PLAIN_WCS[..], &["IMAGEW  = 3", "IMAGEH  = 2"]].concat();
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in [
        fits_image(8, &[3, 2], &PLAIN_WCS, &[0; 6]),
        fits_image(8, &[], &bare, &[]),
        bare.join("\r\n").into(),
    ] {
        fs::write(&file, bytes).unwrap();
        let read = SolutionFile::read(file.path(), &ReadOptions::default()).unwrap();
        assert_eq!(
            (read.wcs, read.shape),
            (wcs_with(&[]).unwrap().unwrap(), Some(Shape { width: 3, height: 2 }))
        );
    }
}
