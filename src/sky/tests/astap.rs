//! Solutions as ASTAP writes them.

use std::fs;

use super::*;
use crate::formats::fixtures::{all_values, saved};

const STALE: &str = "PC1_1=0.6 | PC1_2=-0.8 | PC2_1=0.8 | PC2_2=0.6";
const SIP: &str = "A_ORDER=2 | B_ORDER=2 | A_1_1=1E-4 | A_0_2=2E-4 | B_0_2=3E-4 | B_1_1=-1E-4";
/// For frames of 400x300 pixels.
const SOLUTION: &str = "CTYPE1='RA---TAN' | CTYPE2='DEC--TAN' | CRPIX1=200.5 | CRPIX2=150.5 | CRVAL1=10 | CRVAL2=40 \
    | CDELT1=-0.005 | CDELT2=0.005 | CD1_1=-0.004 | CD1_2=0.003 | CD2_1=0.003 | CD2_2=0.004";
const MARK: &str = "PLTSOLVD=T / Astrometric solved by ASTAP_CLI";
const PICTURE: &str =
    "DATE-OBS='2031-01-01T00:00:00' | COMMENT 1   Written by ASTAP, Astrometric STAcking Program.";
const PLACEHOLDERS: &str =
    "SIMPLE=T | BITPIX=8 | NAXIS=2 | NAXIS1=100 | NAXIS2=100 | END | SIMPLE=T | BITPIX=8";

fn lines(parts: &[&str]) -> Vec<String> {
    let line =
        |card: &str| card.split_once('=').map_or(card.into(), |(key, value)| format!("{key:<8}= {value}"));
    parts.iter().flat_map(|part| part.split(" | ")).map(|card| format!("{:<80}", line(card))).collect()
}

fn wcs_of_frame(parts: &[&str]) -> Result<Arc<Wcs>, String> {
    let file = fits_image(8, &[1, 1], &Vec::from_iter(lines(parts).iter().map(String::as_str)), &[0]);
    frames(&file).remove(0).metadata.wcs.unwrap()
}

/// Where the solution `name` puts the pixel (100, 50) of frame 3, among frames with this `extension`.
fn locate(name: &str, text: &str, extension: &str) -> Option<[f64; 2]> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("f3.png"), "").unwrap();
    fs::write(folder.path().join(name), text).unwrap();
    let mut config = Config { solution: Some(folder.path().join(name)), ..Config::default() };
    config.load(&crate::sources::Config::default()).unwrap();
    let named = |index| {
        let mut record = record(index, None);
        record.origin.source = format!("night/f{index}.{extension}");
        record
    };
    let mut track = track(1e3, [(3, [100.0, 50.0])]);
    observed(&config, (0..5).map(named)).locate(&mut track);
    track.points[0].sky.map(|sky| [sky.ra, sky.dec])
}

#[test]
fn the_solution_of_a_picture_is_turned_over_and_has_no_time() {
    let solution = format!("{} | {SIP}", SOLUTION.replace("TAN", "TAN-SIP"));
    let as_solved = wcs_of_frame(&[&solution]).unwrap();
    let header = lines(&[PLACEHOLDERS, "NAXIS=0", PICTURE, &solution, MARK, "END"]);
    for text in
        [header.concat(), header.join("\n"), header.join("\r"), format!("\u{feff}{}", header.join("\r\n"))]
    {
        // The field has drifted three columns since frame 0.
        for (name, column) in [("f3.wcs", 100.0), ("field.wcs", 97.0)] {
            let found = locate(name, &text, "png").unwrap();
            assert!(arcseconds(as_solved.direction([column, 249.0]), found) < 1e-4, "{name}");
        }
        assert_eq!(locate("field.wcs", &text, "fits"), None);
        assert_eq!(locate("field.wcs", &text.replace("150.5", "300.5"), "png"), None);
    }
}

#[test]
fn what_is_left_of_an_earlier_solution_is_ignored() {
    let plain = wcs_of_frame(&[SOLUTION]).unwrap();
    let parts = [STALE, SIP, "LONPOLE=170 | EQUINOX=2026 | PV2_1=2", SOLUTION, MARK];
    assert_eq!(wcs_of_frame(&parts).unwrap(), plain);
    let found = locate("f.wcs", &lines(&parts).join("\n"), "fits").unwrap();
    assert!(arcseconds(plain.direction([97.0, 50.0]), found) < 1e-4);
}

#[test]
fn of_two_matrices_the_later_counts_or_else_neither() {
    assert!(wcs_of_frame(&[STALE, SOLUTION]).unwrap_err().contains("PC and CD"));
    let later = "CDELT1=1 | CDELT2=1 | PC1_1=0.005 | PC2_2=0.005";
    assert_eq!(wcs_of_frame(&[later, SOLUTION, MARK]).unwrap().matrix, [[0.005, 0.0], [0.0, 0.005]]);
    assert!(wcs_of_frame(&["PC1_1=0.8 | PC1_2=-0.6 | PC2_1=0.6 | PC2_2=0.8", SOLUTION]).is_ok());
}

#[test]
fn a_picture_that_was_saved_as_fits_is_read_by_its_second_header() {
    let header =
        lines(&[PLACEHOLDERS, "NAXIS=2 | NAXIS1=2 | NAXIS2=1", PICTURE, SOLUTION, MARK, "END"]).concat();
    let file = [format!("{header:<2880}").as_bytes(), &[7, 9]].concat();
    assert_eq!(all_values(&file), [Some(vec![7.0, 9.0])]);
    let metadata = frames(&file).remove(0).metadata;
    assert_eq!((metadata.timing.stated, metadata.wcs), (None, Some(wcs_of_frame(&[SOLUTION]))));
    let solution = SolutionFile::read(saved(&file).path(), &ReadOptions::default()).unwrap();
    assert_eq!(solution.image, SolvedImage::Converted);
}
