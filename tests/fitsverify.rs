//! The `frames` sink's files, judged by NASA's `fitsverify`. `make test` runs this where that is installed.

use std::fs;
use std::process::Command;

const SIDE: usize = 64;

/// A frame as a careless camera program writes it, with a time and a WCS.
fn camera_file(second: usize) -> Vec<u8> {
    let text = format!(
        "SIMPLE  = T|BITPIX  = 8|NAXIS   = 2|NAXIS1  = {SIDE}|NAXIS2  = {SIDE}|BLANK   = 0|\
         DATE-OBS= '2026-03-01T14:14:0{second}.25-0700'|EXPTIME = 0.5|EXPTIME = 0.5|EPOCH   = 2000.0|\
         CTYPE1  = 'RA---TAN'|CTYPE2  = 'DEC--TAN'|CRVAL1  = '83.625'|CRVAL2  = 22.015|\
         CRPIX1  = 32.5|CRPIX2  = 32.5|CDELT1  = -1.5e-3|CDELT2  = 1.5e-3|OBJECT  = M1|ccd temp= -10|END"
    );
    let mut bytes = Vec::from_iter(text.split('|').flat_map(|card| format!("{card:80}").into_bytes()));
    bytes.resize(2880, b' ');
    bytes.extend((0..SIDE * SIDE).map(|pixel| 100 + ((pixel + 977 * second).pow(2) % 8191 % 16) as u8));
    bytes
}

#[test]
#[ignore = "needs fitsverify"]
fn written_frames_are_standard_and_keep_their_time_and_wcs() {
    let (input, output) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for second in 0..5 {
        fs::write(input.path().join(format!("sky{second}.fits")), camera_file(second)).unwrap();
    }
    let mut run = Command::new(env!("CARGO_BIN_EXE_skysift"));
    run.args(["run", "whiten", "--device", "cpu", "-i"]).arg(input.path()).arg("-o").arg(output.path());
    // The frames show no star.
    run.args(["--set", "shift.fixed_camera=true"]);
    let run = run.output().unwrap();
    assert!(run.status.success(), "{run:?}");

    for second in 0..5 {
        let file = output.path().join(format!("frames/sky{second}.fits"));
        let verdict = Command::new("fitsverify").arg(&file).output().expect("fitsverify must be installed");
        let report = String::from_utf8_lossy(&verdict.stdout);
        assert!(report.contains("found 0 warning(s) and 0 error(s)"), "{report}");

        let header = String::from_utf8_lossy(&fs::read(file).unwrap()[..2880]).replace(' ', "");
        let time = format!("DATE-OBS='2026-03-01T21:14:0{second}.25");
        for card in [&time, "EXPTIME=0.5", "CTYPE1='RA---TAN'", "CRVAL1=83.625", "CRPIX2=32.5"] {
            assert!(header.contains(card), "{card} is not in {header}");
        }
    }
}
