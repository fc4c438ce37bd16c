use super::*;
use crate::core::frame::Shape;
use crate::core::wcs::angles;
use crate::formats::ReadOptions;
use crate::formats::fixtures::fits_image;

const PLAIN: [&str; 8] = [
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
fn with(cards: &[&str]) -> Option<Result<Wcs>> {
    read(&FitsHeader::of_lines(cards.iter().chain(&PLAIN).map(|card| card.as_bytes())))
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
        let message = with(cards).unwrap().unwrap_err().to_string();
        assert!(message.contains(reason), "{cards:?}: {message}");
    }
    assert!(with(&["CTYPE1  = 'LAMBDA'", "CTYPE2  = 'LINEAR'"]).is_none());
}

#[test]
fn other_spellings_of_a_solution_give_the_same_sky() {
    let sky = |cards: &[&str]| angles(&with(cards).unwrap().unwrap().direction([300.0, 200.0]));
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
    std::fs::write(&file, &bytes).unwrap();
    assert!((scatter_of_matches(file.path()).unwrap() - 3.6 / 2f64.sqrt()).abs() < 1e-4);
    std::fs::write(&file, &bytes[..bytes.len() - 1]).unwrap();
    assert!(scatter_of_matches(file.path()).is_err());
}

#[test]
fn a_solution_is_read_from_a_frame_a_bare_header_and_text() {
    let bare = [&PLAIN[..], &["IMAGEW  = 3", "IMAGEH  = 2"]].concat();
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in
        [fits_image(8, &[3, 2], &PLAIN, &[0; 6]), fits_image(8, &[], &bare, &[]), bare.join("\r\n").into()]
    {
        std::fs::write(&file, bytes).unwrap();
        let read = SolutionFile::read(file.path(), &ReadOptions::default()).unwrap();
        assert_eq!(
            (read.wcs, read.shape),
            (with(&[]).unwrap().unwrap(), Some(Shape { width: 3, height: 2 }))
        );
    }
}
