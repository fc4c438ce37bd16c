use std::fs;
use std::io::Write;

use flate2::write::GzEncoder;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use sofars::consts::DR2AS;
use sofars::vm::{pm, pmp, sepp};

use super::fixtures::{ReferenceOrbit, ReferenceOrbits, all_orbits, asteroid_line, element_set, orbit_files};
use super::satellite::{MeanElements, SatelliteRecord};
use super::text::{MalformedLines, read_file};
use super::*;
use crate::core::wcs::toward;

/// The arcseconds by which the only orbit of some files misses the reference, at worst.
fn worst_miss(files: &OrbitFiles, reference: &ReferenceOrbit) -> f64 {
    let miss = |(time, [ra, dec]): (_, [f64; 2])| {
        let observer = Observer::new(time, Some(ReferenceOrbits::read().site)).unwrap();
        let seen = all_orbits(files, &observer)[0].predict(&observer, 0.0).unwrap();
        DR2AS * sepp(&seen.direction, &toward([ra, dec]))
    };
    reference.times.into_iter().zip(reference.ra_dec).map(miss).fold(0.0, f64::max)
}

#[test]
fn satellites_are_where_skyfield_has_them() {
    // In the low orbit, that is the tenth of a second between UT1 and UTC.
    for (reference, limit) in ReferenceOrbits::read().satellites.iter().zip([15.0, 0.5, 0.5]) {
        let miss = worst_miss(&orbit_files(&reference.text(), "").0, reference);
        assert!(miss < limit, "{miss} arcseconds for {:?}", reference.lines);
    }
}

#[test]
fn asteroids_are_where_an_integration_with_de421_has_them_after_six_years() {
    for reference in &ReferenceOrbits::read().asteroids {
        let miss = worst_miss(&orbit_files("", &reference.text()).0, reference);
        println!("{miss}");
        assert!(miss < 0.5, "{miss} arcseconds for {:?}", reference.lines);
    }
}

#[test]
fn no_asteroid_departs_further_from_its_ellipse_than_is_allowed_for() {
    let mut random = Pcg64::seed_from_u64(1);
    let line = |number| {
        let angles = [360.0, 360.0, 360.0, 25.0].map(|most| random.random_range(0.0..most));
        asteroid_line(number, "K205V", angles, random.random_range(0.0..0.6), random.random_range(0.8..5.3))
    };
    let (files, _folder) = orbit_files("", &String::from_iter((1..=1500).map(line)));
    for days in [-2500.0, 30.0, 200.0, 800.0] {
        for asteroid in files.asteroids().iter() {
            let day = asteroid.epoch + days;
            let [real, rough] =
                [asteroid.integrated(day).unwrap(), asteroid.on_ellipse(day)].map(|state| state.vectors[0]);
            assert!(pm(pmp(&real, &rough)) < asteroid.departure(day), "{asteroid:?} after {days} days");
        }
    }
}

#[test]
fn the_element_set_that_is_nearest_in_time_serves_unless_it_is_too_old() {
    let (old, new) = (element_set(5, [50.0, 0.0, 0.0, 14.0]), element_set(5, [50.0, 0.0, 90.0, 14.0]));
    let new = new.replace("26017.5", "26021.5");
    let place = |text: &str, time: &str| {
        let observer = Observer::new(time.parse().unwrap(), Some([0.0; 3])).unwrap();
        let orbits = all_orbits(&orbit_files(text, "").0, &observer);
        Vec::from_iter(orbits.iter().map(|orbit| orbit.predict(&observer, 0.0).unwrap().direction))
    };
    for (time, alone) in [("2026-01-19T00:00Z", &old), ("2026-01-20T00:00Z", &new)] {
        assert!(place(alone, time).len() == 1 && place(&format!("{new}{old}"), time) == place(alone, time));
    }
    assert!(place(&old, "2026-03-01T00:00Z").is_empty());
}

const TLE: &str = "1 T0003U 20042B   26016.25000000  .00000150  00000-0 -11606-4 0    01\n\
                   2 T0003  63.4000 120.5000 7000000 270.0000  10.2500  2.00600000    08\n";
const OMM: [[&str; 2]; 12] = [
    ["OBJECT_NAME", "R&D, 1"],
    ["OBJECT_ID", "2020-042B"],
    ["EPOCH", "2026-01-16T06:00:00.000000"],
    ["MEAN_MOTION", "2.006"],
    ["ECCENTRICITY", ".7"],
    ["INCLINATION", "63.4"],
    ["RA_OF_ASC_NODE", "120.5"],
    ["ARG_OF_PERICENTER", "270"],
    ["MEAN_ANOMALY", "10.25"],
    ["NORAD_CAT_ID", "270003"],
    ["BSTAR", "-.11606E-4"],
    ["MEAN_MOTION_DOT", "1.5e-6"],
];

/// The orbit of [`TLE`] twice, in each form.
fn every_form() -> Vec<String> {
    let each = |form: fn(&str, &str) -> String, between: &str| {
        OMM.map(|[key, value]| form(key, value)).join(between)
    };
    let kvn = format!(
        "CCSDS_OMM_VERS = 2.0\nCOMMENT a\n\n{}\n",
        each(|key, value| format!("{key:20}= {value}"), "\n")
    );
    let xml = each(|key, value| format!("<{key}>{}</{key}>", value.replace('&', "&amp;")), "\n");
    let xml = format!("<omm><body><segment>\n<data>{xml}</data></segment></body></omm>\n");
    let strings = format!("{{\"DECAY_DATE\":null,{}}}", each(|key, value| format!("{key:?}:{value:?}"), ","));
    let number = |key: &str, value: &str| {
        value.parse().map_or(format!("{key:?}: {value:?}"), |value: f64| format!("{key:?}: {value}"))
    };
    let numbers = format!("{{\n{}\n}}", each(number, ",\n"));
    let table = |between: &str, form| {
        format!("{}\n{row}\n{row}\n", each(|key, _| key.into(), between), row = each(form, between))
    };
    vec![
        format!("R&D, 1        \n{TLE}").repeat(2),
        format!("0 R&D, 1\n{TLE}\n").repeat(2),
        kvn.repeat(2),
        kvn.replace("2026-01-16T", "2026-016T").replace("63.4", "63.4 [deg]").repeat(2),
        format!("<?xml version=\"1.0\"?>\n<ndm>\n{xml}{xml}</ndm>"),
        format!("[{strings},{strings}]"),
        format!("[{numbers},\n{numbers}]\n"),
        table(",", |_, value| format!("{value:?}")),
        table(";", |key, value| if key == "EPOCH" { value.into() } else { value.replace('.', ",") }),
    ]
}

/// The orbits in a text, and the numbers of its malformed lines.
fn parse(text: &str) -> (Vec<SatelliteRecord>, Vec<usize>) {
    let mut malformed = MalformedLines::default();
    let records = omm::read(text, &mut malformed).unwrap_or_else(|| tle::read(text, &mut malformed));
    (records, malformed.named.iter().map(|(line, _)| *line).collect())
}

#[test]
fn every_form_gives_the_same_orbit() {
    let expected = || SatelliteRecord {
        number: 270_003,
        name: Some("R&D, 1".into()),
        cospar_id: Some("2020-042B".into()),
        elements: MeanElements {
            epoch: 9511.75,
            inclination: 63.4,
            node: 120.5,
            eccentricity: 0.7,
            perigee: 270.0,
            mean_anomaly: 10.25,
            mean_motion: 2.006,
            decay: 1.5e-6,
            drag: -0.11606e-4,
        },
    };
    for text in every_form().iter().flat_map(|text| [text.clone(), text.replace('\n', "\r\n")]) {
        assert_eq!(parse(&text), (vec![expected(), expected()], Vec::new()), "{text}");
    }
    let edited = format!("// Saved today\n{}", every_form()[6].replace("270003", "270003.0"));
    assert_eq!(parse(&edited), (vec![expected(), expected()], vec![1]));
    assert_eq!(parse(TLE).0, [SatelliteRecord { name: None, ..expected() }]);
}

#[test]
fn a_malformed_line_is_named_and_costs_only_its_orbit() {
    // JSON has its faults at the start of their objects.
    for (text, line) in every_form().iter().zip([3, 3, 9, 9, 9, 1, 1, 2, 2]) {
        let spoilt =
            text.replacen("63.4", "6x.4", 1).replacen("63,4", "6x,4", 1).replace(": 6x.4", ": -63.4");
        let (records, lines) = parse(&spoilt);
        assert_eq!((records.len(), lines), (1, vec![line]), "{spoilt}");
    }
    let lines = Vec::from_iter(TLE.lines());
    let mixed = [
        lines[1],
        "junk",
        "name",
        lines[0],
        lines[0],
        lines[1],
        &lines[0].replace("26016", "26017"),
        lines[1],
    ];
    assert_eq!(parse(&mixed.join("\n")).1, [1, 2, 4, 7]);
}

#[test]
fn no_file_that_is_cut_short_or_spoilt_makes_a_reader_panic() {
    let asteroid = ReferenceOrbits::read().asteroids[0].text();
    let file = tempfile::NamedTempFile::new().unwrap();
    for text in every_form().into_iter().chain([asteroid.clone()]) {
        for place in 0..text.len() {
            for spoilt in
                ["é", "\"", " ", "-"].map(|letter| [&text[..place], letter, &text[place + 1..]].concat())
            {
                assert!(parse(&spoilt).0.len() <= 2 && parse(&text[..place]).0.len() <= 2);
                if text == asteroid {
                    fs::write(&file, spoilt).unwrap();
                    assert!(
                        read_file(file.path(), mpcorb::read).is_ok_and(|read| read.len() == 1) || place < 104
                    );
                }
            }
        }
    }
}

#[test]
fn asteroids_read_the_same_with_a_header_gzipped_or_from_windows() {
    let lines = String::from_iter(ReferenceOrbits::read().asteroids.iter().map(ReferenceOrbit::text));
    let read = |bytes: &[u8]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        read_file(file.path(), mpcorb::read).map_err(|cause| cause.to_string())
    };
    let plain = read(lines.as_bytes()).unwrap();
    let names = Vec::from_iter(plain.iter().map(|asteroid| (&*asteroid.id, asteroid.name.as_deref())));
    assert_eq!(names, [("619001", Some("Example")), ("2020 KZ7", None), ("2020 KZ8", None)]);
    let mut packer = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    write!(packer, "MINOR PLANET CENTER ORBIT DATABASE\n\nDes'n     H     G\n--------\n{lines}").unwrap();
    let (gzipped, windows) =
        (packer.finish().unwrap(), format!("\u{feff}{}", lines.replace('\n', "\r\n\r\n")));
    let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [&gzipped, windows.as_bytes(), &wide] {
        assert_eq!(read(bytes).unwrap(), plain);
    }
    assert!(read(&gzipped[..gzipped.len() - 20]).is_err());
    assert!(read(TLE.as_bytes()).unwrap_err().starts_with("it holds no orbit; line 1: \"1 T0003U"));
}

#[test]
fn a_changed_file_is_taken_up_unless_it_is_useless() {
    let (files, folder) = orbit_files(TLE, "");
    let ids = || Vec::from_iter(files.satellites().iter().map(|satellite| satellite.object.id.clone()));
    assert_eq!(ids(), ["270003"]);
    fs::write(folder.path().join("satellites"), element_set(7, [50.0, 0.0, 0.0, 14.0])).unwrap();
    assert_eq!(ids(), ["7"]);
    fs::write(folder.path().join("satellites"), "<html>Too many requests</html>").unwrap();
    assert_eq!(ids(), ["7"]);
}
