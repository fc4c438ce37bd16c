use super::format::rounded_up;
use super::observation::Observation;
use super::*;
use crate::core::files::size_or_zero;
use crate::core::frame::{Detection, SkyPosition};
use crate::core::identity::{KnownObject, ObjectKind};
use crate::core::photometry::{Band, Magnitude};

fn observation(time: &str, ra: f64, dec: f64) -> Observation {
    Observation {
        time: time.parse().unwrap(),
        detection: Detection { x: 416.0, y: 406.5, flux: 1234.4, snr: 10.0, ..Detection::default() },
        sky: SkyPosition { ra, dec, errors: [4.0, 4.2], ..SkyPosition::default() },
        ..Observation::default()
    }
}

fn with_magnitude(mut observation: Observation, value: f32, band: Band) -> Observation {
    observation.sky.magnitude = Some(Magnitude { value, error: 0.123, band });
    observation
}

fn provenance(catalogue: &str) -> AstrometryProvenance {
    AstrometryProvenance { catalogue: catalogue.into(), time_uncertainty: 0.01 }
}

fn track(name: Option<&str>, observations: &[Observation]) -> ObservedTrack {
    ObservedTrack {
        number: 1,
        object: None,
        given_name: name.map(Into::into),
        observations: observations.into(),
    }
}

/// The lines of a track, and what is told of it.
fn written(
    format: &dyn SubmissionFormat,
    name: Option<&str>,
    all: &[Observation],
) -> (String, Vec<TrackNotice>) {
    let mut told = Vec::new();
    let lines = format.lines(&track(name, all), &provenance("GaiaDR3"), &mut |notice| told.push(notice));
    told.dedup();
    (lines, told)
}

fn plain() -> Observation {
    observation("2026-03-01T21:14:05.25Z", 150.123456, -5.654321)
}

#[test]
fn an_uncertainty_is_never_rounded_down_nor_too_wide() {
    let texts = [0.0, 1e-9, 0.0301, 0.4, 9.99, 123.4, 1e9].map(|value| rounded_up(value, 4));
    assert_eq!(texts, ["0.0001", "0.0001", "0.031", "0.40", "10.0", "124", "99999"]);
}

#[test]
fn an_iod_line_has_its_columns() {
    let line = |name, observation| written(&iod::Config::default(), name, &[observation]).0;
    let middle = " 9999 G 20260301211405250 16 25 1000494-053926 17 S";
    assert_eq!(line(None, plain()), format!("90001 26 560A  {middle}\n"));
    for (name, magnitude, start, end) in [
        ("25544 1998-067A", -1.26, "25544 98 067A  ", "-013 02"),
        ("5", 11.0, "00005          ", "+110 02"),
        ("182931 2026-001ABC", -0.01, "J2931 26 001ABC", "+000 02"),
        ("1998-067A", 5.55, "90001 98 067A  ", "+056 02"),
    ] {
        let observation = with_magnitude(plain(), magnitude, Band::GaiaG);
        assert_eq!(line(Some(name), observation), format!("{start}{middle}{end}\n"));
    }
}

#[test]
fn rounding_carries_and_a_small_declination_keeps_its_sign() {
    for (ra, dec, expected) in [
        (359.99999, 0.999999, "0000000+010000"),
        (14.99999, -0.5, "0100000-003000"),
        (0.0, -0.00001, "0000000+000000"),
        (180.0, -90.0, "1200000-900000"),
    ] {
        let (line, _) =
            written(&iod::Config::default(), None, &[observation("2026-12-31T23:59:59.9996Z", ra, dec)]);
        assert_eq!((&line[23..40], &line[47..61]), ("20270101000000000", expected));
    }
    let edge = [observation("2026-03-01T23:59:59.9999996Z", 359.99999999, -0.00000001); 2];
    let (rows, _) = written(&ades::Config::default(), None, &edge);
    assert!(rows.contains("|2026-03-02T00:00:00.000000Z|0.0000000|0.0000000|4.0|4.2|Gaia3|"), "{rows}");
    let (segment, _) = written(&tdm::Config::default(), None, &edge);
    assert!(segment.contains("ANGLE_1 = 2026-03-02T00:00:00.000000 0.0000000\n"));
}

#[test]
fn an_ades_row_has_what_the_minor_planet_center_asks_for() {
    let format =
        ades::Config { station: "G96".into(), detector: Some(ades::AdesDetector::Ccd), ..Default::default() };
    let row = |name, one| {
        let (rows, told) = written(&format, name, &[one; 2]);
        (
            rows.lines()
                .next()
                .unwrap()
                .replace("|CCD|G96|2026-03-01T21:14:05.250000Z|150.1234560|-5.6543210|4.0|4.2|", " "),
            told,
        )
    };
    assert_eq!(row(None, plain()), ("||t000001 Gaia3|||||1.00||0.010|".into(), vec![]));
    let bright = Observation { exposure: Some(0.03333333), ..with_magnitude(plain(), 15.678, Band::GaiaRp) };
    assert_eq!(
        row(Some("(5945)"), bright),
        ("5945|| Gaia3|15.68|0.13|Gr|Gaia3|1.00|0.0333|0.010|".into(), vec![])
    );
    let stacked = Observation { exposure: Some(3600.04), is_stacked: true, ..plain() };
    let expected = ("|2024 YR4| Gaia3|||||1.00|3600|0.010|K".into(), vec![TrackNotice::Stacked]);
    assert_eq!(row(Some("2024YR4"), stacked), expected);
    let unlisted = with_magnitude(plain(), 9.0, Band::TychoV);
    assert_eq!(row(None, unlisted), (row(None, plain()).0, vec![TrackNotice::UnusableMagnitude]));
    assert_eq!(written(&format, None, &[plain()]), (String::new(), vec![TrackNotice::SinglePosition]));
}

#[test]
fn the_minor_planet_centers_objections_are_told_beforehand() {
    let (asking, measured) = (ades::Config::default(), with_magnitude(plain(), 17.0, Band::GaiaG));
    assert_eq!(written(&asking, Some("5945"), &[measured; 2]).1, []);
    for (name, observation) in [("2024 YR4", measured), ("5945", plain())] {
        assert_eq!(written(&asking, Some(name), &[observation; 2]).1, [TrackNotice::UnfitForNewStation]);
    }
    let complete = ades::Config {
        station: "G96".into(),
        submitter: Some("A. Name".into()),
        design: Some("reflector".into()),
        aperture: Some(1.5),
        detector: Some(ades::AdesDetector::Ccd),
        ..Default::default()
    };
    let cautions = |format: &ades::Config, catalogue| format.cautions(&provenance(catalogue)).join("\n");
    assert_eq!(cautions(&complete, "Gaia3"), "");
    assert!(cautions(&complete, "Tyc2").contains("Tyc2 is deprecated"));
    let left = |catalogue| Vec::from_iter(placeholders_of(&complete, &provenance(catalogue)));
    assert_eq!(["Gaia3", "UNK"].map(left), [vec![], vec!["sky.catalogue"]]);
    let observed_by = ades::Config { observers: vec!["ANY NAME".into()], ..complete };
    assert!(cautions(&observed_by, "Gaia3").contains("\"ANY NAME\" as initials"));
}

#[test]
fn a_tdm_segment_names_its_object_and_states_the_aberration() {
    let aberration = |ra, dec| {
        let seen = with_magnitude(observation("2026-03-20T14:46:00Z", ra, dec), 5.0, Band::GaiaG);
        let (segment, _) = written(&tdm::Config::default(), Some("25544 98067A"), &[seen]);
        for line in
            ["PARTICIPANT_2 = 25544", "1998-067A", "APPLIED = NO", "MAG = 2026-03-20T14:46:00.000000 5.00"]
        {
            assert!(segment.contains(&format!("{line}\n")), "{segment}");
        }
        let stated = segment.lines().find_map(|line| line.strip_prefix("CORRECTION_ABERRATION_YEARLY = "));
        3600.0 * stated.unwrap().parse::<f64>().unwrap()
    };
    // At the March equinox the Earth heads for the ecliptic's point at 18 hours.
    assert!((aberration(180.0, 0.0) - 20.55).abs() < 0.1 && aberration(270.0, -23.44) < 0.6);
}

/// What a sink's file calls the tracks with these numbers and catalogue numbers, if it is opened anew for each
/// list, and what is told of them.
fn labels_in_sink(
    format: &dyn SubmissionFormat,
    sessions: &[&[(u64, Option<&str>)]],
) -> (Vec<String>, Vec<TrackNotice>) {
    let (folder, mut told) = (tempfile::tempdir().unwrap(), Vec::new());
    let path = folder.path().join(format.file());
    for tracks in sessions {
        let log = ResultFile::open(folder.path(), format.file(), Vec::new(), size_or_zero(&path)).unwrap();
        let mut file = SubmissionFile { log, labels: None, has_preamble: false };
        for &(number, id) in *tracks {
            let known = |id: &str| KnownObject {
                kind: ObjectKind::Satellite,
                id: id.into(),
                name: None,
                cospar_id: Some("2000-653A".into()),
            };
            let track = ObservedTrack { number, object: id.map(known), ..track(None, &[plain(); 2]) };
            file.append(format, track, &provenance("Gaia3"), &mut |notice| told.push(notice)).unwrap();
        }
        file.log.flush().unwrap();
    }
    let text = fs::read_to_string(path).unwrap();
    let labels = text.lines().filter_map(|line| format.label_in(line)).step_by(2);
    (labels.map(|label| label.text().to_owned()).collect(), told)
}

#[test]
fn a_sink_gives_no_two_objects_one_label_even_after_a_restart() {
    use TrackNotice::{NumberTaken, Renumbered};
    let tracks =
        [(1, Some("90002")), (2, None), (3, None), (4, Some("90003")), (5, Some("90002")), (10_003, None)];
    for restart in 0..tracks.len() {
        let (labels, told) =
            labels_in_sink(&iod::Config::default(), &[&tracks[..restart], &tracks[restart..]]);
        assert_eq!(labels, ["90002", "99999", "90003", "90002", "99998"]);
        assert_eq!(told, [Renumbered, NumberTaken, Renumbered]);
    }
    let ades = ades::Config { station: "G96".into(), ..Default::default() };
    assert_eq!(labels_in_sink(&ades, &[&[(7, None)], &[(1_000_007, None)]]).0, ["t000007", "t999999"]);
}

#[test]
fn a_sink_leaves_out_an_unknown_track_for_which_no_number_is_left() {
    let tracks = Vec::from_iter((1..=10_001).map(|number| (number, None)));
    let (labels, told) = labels_in_sink(&iod::Config::default(), &[&tracks]);
    assert_eq!((labels.len(), told), (10_000, vec![TrackNotice::NoNumberLeft]));
}

fn meteor(file: &str, site: Option<[f64; 3]>) -> Meteor {
    let first = with_magnitude(observation("2023-04-21T21:22:32.242Z", 139.4958, 8.4746), 2.34, Band::GaiaG);
    let mut second = observation("2023-04-21T21:22:32.322Z", 139.0, -0.5);
    second.detection.y += 18.0;
    Meteor { track: track(None, &[first, second]), camera: None, site, file: file.into(), interval: 0.04 }
}

#[test]
fn ftpdetectinfo_counts_frames_from_the_start_in_the_name() {
    let packed = || meteor("FF_XX000A_20230421_212224_982_0115712.fits.gz", None);
    let text = ftpdetectinfo::text(&[packed(), packed(), meteor("night.mp4", None)]);
    let lines = Vec::from_iter(text.lines());
    assert_eq!((lines[0], lines.len(), lines[11]), ("Meteor Count = 000003", 11 + 3 * 6, &*"-".repeat(55)));
    assert_eq!(lines[12], "FF_XX000A_20230421_212224_982_0115712.fits");
    assert_eq!(
        lines[14..17],
        [
            "XX000A 0001 0002 0025.00 000.0 000.0  00.0 009.0 0000.0 0000.0",
            "0181.5000 0416.00 0406.50 139.495800 +08.474600 000.000000 +00.000000 001234 2.34",
            "0183.5000 0416.00 0424.50 139.000000 -00.500000 000.000000 +00.000000 001234",
        ]
    );
    assert!(lines[20].starts_with("XX000A 0002 ") && lines[26].starts_with("XX0001 0001 "));
    assert_eq!((lines[24], &lines[27][..9]), ("FF_XX0001_20230421_212232_222_0000000.fits", "0000.5000"));
}

#[test]
fn ecsv_has_the_site_and_its_horizon_and_a_name_stays_text() {
    let text = ecsv::text(&[meteor("it's}\n.mp4", Some([51.88, 358.69, 80.0]))]);
    for entry in ["obs_longitude: -1.310000", "image_file: 'it''s} .mp4'", "photometric_band: 'G'"] {
        assert!(text.contains(&format!("\n# - {{{entry}}}\n")), "{text}");
    }
    let row = text.lines().find(|line| line.starts_with("2023")).unwrap();
    let [azimuth, altitude] = [3, 4].map(|place| row.split(',').nth(place).unwrap().parse::<f64>().unwrap());
    // From Astropy.
    assert!((azimuth - 219.3168).abs() < 1e-3 && (altitude - 40.3680).abs() < 1e-3, "{row}");
}
