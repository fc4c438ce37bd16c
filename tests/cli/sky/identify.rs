//! Tracks that are named from orbits, by a run, a daemon and `skysift identify`.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::*;
use crate::common::{CPU, Device, Exit, Score, Station, copy_folder, on_each_device, skysift, snapshot};

const SITE: &str = "--set sky.latitude=31.9 --set sky.longitude=-111.6 --set sky.height=2100";
const TWO_MOVERS: &str =
    "--size 192x160 --frames 24 --movers 2 --first-mover 0 --snr 20 --speed 2..3 --drift 0.5";
const NAME_COLUMNS: [&str; 4] = ["kind", "object", "object_name", "candidates"];

/// A simulated night with the times and the solutions that make its first mover an object of `orbits.json`.
struct KnownNight {
    night: Night,
    /// The lines of its orbit.
    orbit: String,
    /// Where it is in the first frame and in the last, among the stars.
    ends: [[f64; 2]; 2],
}

impl KnownNight {
    /// (619001), of the main belt.
    fn asteroid(flags: &str) -> Self {
        Self::new("/asteroids/0", flags)
    }

    /// 70002, which is geostationary.
    fn satellite(flags: &str) -> Self {
        Self::new("/satellites/1", flags)
    }

    fn new(pointer: &str, flags: &str) -> Self {
        let reference: Value = serde_json::from_str(include_str!("../../../testdata/orbits.json")).unwrap();
        let of = |key: &str| reference.pointer(pointer).unwrap()[key].clone();
        let lines: Vec<String> = serde_json::from_value(of("lines")).unwrap();
        let [start, end]: [Timestamp; 2] = serde_json::from_value(of("times")).unwrap();
        let [from, to]: [[f64; 2]; 2] = serde_json::from_value(of("ra_dec")).unwrap();

        let night = Night::simulate(flags);
        let (shifts, truth) = (shifts(&night), Table::read(night.path().join("truth.csv")));
        let mut truth = truth.numbers(["mover", "frame", "x", "y"]);
        let (mover, steps) = (truth[0][0], shifts.len() as f64 - 1.0);
        truth.retain(|row| row[0] == mover);
        let [first, last] = [truth[0], truth[truth.len() - 1]];
        let ends = [0.0, steps].map(|frame| {
            let among_stars = |row: [f64; 4], axis: usize| row[2 + axis] - shifts[row[1] as usize][axis];
            let share = (frame - first[1]) / (last[1] - first[1]);
            [0, 1].map(|axis| (1.0 - share) * among_stars(first, axis) + share * among_stars(last, axis))
        });
        // The turn and the scale that take its travel in pixels to that on the sky.
        let ([x, y], north) = ([0, 1].map(|axis| ends[1][axis] - ends[0][axis]), to[1] - from[1]);
        let east = (to[0] - from[0]) * to[1].to_radians().cos();
        let [cos, sin] = [east * x + north * y, north * x - east * y].map(|part| part / (x * x + y * y));
        for (frame, (path, [dx, dy])) in list(night.frames()).iter().zip(shifts).enumerate() {
            let time = start + SignedDuration::mul_f64(end.duration_since(start), frame as f64 / steps);
            let numbers = [
                ("CRVAL1", from[0]),
                ("CRVAL2", from[1]),
                ("CRPIX1", 1.0 + ends[0][0] + dx),
                ("CRPIX2", 1.0 + ends[0][1] + dy),
                ("CD1_1", cos),
                ("CD1_2", -sin),
                ("CD2_1", sin),
                ("CD2_2", cos),
            ];
            edit_header(path, |cards| {
                cards.retain(|card| !card.starts_with("DATE-OBS") && !card.starts_with("EXPTIME"));
                cards.push(format!("DATE-AVG= '{}'", time.strftime("%FT%T%.6f")));
                cards.extend(["CTYPE1  = 'RA---TAN'", "CTYPE2  = 'DEC--TAN'"].map(str::to_owned));
                cards.extend(numbers.map(|(keyword, value)| format!("{keyword:<8}= {value:.12}")));
            });
        }
        Self { night, orbit: lines.join("\n") + "\n", ends }
    }

    fn file(&self, name: &str, text: &str) -> PathBuf {
        let path = self.night.path().join(name);
        fs::write(&path, text).unwrap();
        path
    }

    /// The flag that gives a file with this text as the `satellites` or the `asteroids`.
    fn orbits(&self, kind: &str, text: &str) -> String {
        format!("--set sky.{kind}={}", self.file(kind, text).display())
    }

    /// An asteroid's orbit under another number, half a turn away.
    fn stranger(&self) -> String {
        self.orbit.replace("z9001", "00007").replace("  0.00000", "180.00000")
    }
}

/// Each track's cells that say what it is, in order of those.
fn names(folder: &Path) -> Vec<String> {
    let columns = NAME_COLUMNS.map(|name| Table::read(folder.join("tracks.csv")).column::<String>(name));
    let mut rows = Vec::from_iter(
        (0..columns[0].len()).map(|row| columns.each_ref().map(|cells| &*cells[row]).join("|")),
    );
    rows.sort();
    rows
}

#[track_caller]
fn identify(status: i32, folder: &Path, flags: &str) -> Exit {
    Exit::expect(status, skysift(&["identify"]).arg(folder).args(flags.split_whitespace()))
}

#[test]
fn a_known_asteroid_is_named_and_listed_and_its_name_stays_text() {
    let known = KnownNight::asteroid(TWO_MOVERS);
    let named = known.orbit.replace("Example            ", "=1+1,</script><b>x ");
    let orbits = known.orbits("asteroids", &format!("{}no orbit\n{named}", known.stranger()));
    let results = CPU.run(&format!("satellites {SITE} {orbits}"), known.night.frames());
    results.exit.assert_logged_once("line 2 is left out");
    assert_eq!(names(results.path()), ["asteroid|619001|'=1+1,</script><b>x|", "asteroid|||"]);
    let offsets = results.table("tracks.csv").column::<String>("offset").concat();
    assert!(offsets.parse::<f64>().unwrap() < 0.5, "{offsets}");
    for _ in 0..2 {
        let page = fs::read_to_string(results.path().join("report.html")).unwrap();
        assert!(!page.contains("</script><b>") && !page.contains("'=1+1"));
        assert_eq!(page.matches("\"object_name\":\"=1+1,").count(), 2);
        identify(0, results.path(), "");
        assert_eq!(names(results.path())[0], "asteroid|619001|'=1+1,</script><b>x|");
    }

    let passes = results.table("known.csv");
    assert_eq!(passes.column::<u32>("object"), [619_001]);
    let path = Vec::from_iter(
        passes.column::<String>("path")[0].split_whitespace().map(|it| it.parse::<f64>().unwrap()),
    );
    let drawn = path[..2].iter().chain(&path[path.len() - 2..]);
    assert!(drawn.zip(known.ends.as_flattened()).all(|(one, other)| (one - other).abs() < 1.0), "{path:?}");
}

#[test]
fn a_satellite_is_named_from_the_pipelines_site_or_the_daemons_or_a_header_that_leaves_no_doubt() {
    let known = KnownNight::satellite(TWO_MOVERS);
    let orbits = known.orbits("satellites", &format!("EXAMPLE 1\n{}", known.orbit));
    let run = |flags: &str| CPU.run(&format!("satellites {orbits} {flags}"), known.night.frames());
    let named = ["satellite|70002|EXAMPLE 1|", "satellite|||"];
    assert_eq!(names(run(SITE).path()), named);
    assert_eq!(names(run("--set daemon.latitude=31.9 --set daemon.longitude=-111.6").path()), named);

    let set_longitude = |card: &str| {
        edit_header(&known.night.frame(0), |cards| {
            cards.retain(|card| !card.starts_with("SITEL"));
            cards.extend(["SITELAT = 31.9", card].map(str::to_owned));
        });
    };
    set_longitude("SITELONG= 111.6 / degrees west");
    assert_eq!(names(run("").path()), named);
    set_longitude("SITELONG= -111.6");
    let results = run("");
    results.exit.assert_logged_once("no satellite can be named without the site");
    assert_eq!(names(results.path()), ["satellite|||"; 2]);
}

#[test]
fn orbits_that_cannot_be_read_are_refused_before_any_frame() {
    let known = KnownNight::asteroid("--size 96x96 --frames 4 --first-mover 0");
    for (flags, cause) in [
        (known.orbits("satellites", &known.orbit), "it holds no orbit; line 1"),
        ("--set sky.asteroids=absent.dat".to_owned(), "can't read orbits from absent.dat"),
    ] {
        CPU.run_expecting(2, &format!("satellites {flags}"), known.night.frames())
            .exit
            .assert_logged_once(cause);
    }
}

#[test]
fn a_daemon_takes_up_a_changed_file() {
    let known = KnownNight::asteroid(TWO_MOVERS);
    let (file, orbit) = (known.file("orbits", &known.stranger()), known.orbit.clone());
    let station = Station::new(CPU, known.night, &format!("sky = {{ asteroids = {file:?} }}"));
    station.expose(0..12);
    let daemon = station.start();
    daemon.wait_for_frames(12);
    fs::write(&file, orbit).unwrap();
    station.expose(12..24);
    daemon.wait_for_frames(24);
    assert!(daemon.stop().contains("has changed, and its orbits are now in use"));
    assert_eq!(names(&station.output), ["asteroid|619001|Example|", "asteroid|||"]);
    // The open tracks and the field are written once, however often it is stopped.
    station.start().stop();
    station.assert_equals_run();
}

#[test]
fn identify_gives_the_tables_of_a_run_that_had_the_orbits() {
    for (kind, known) in
        [("asteroids", KnownNight::asteroid(TWO_MOVERS)), ("satellites", KnownNight::satellite(TWO_MOVERS))]
    {
        let orbits = known.orbits(kind, &known.orbit);
        let [with, without] =
            [&*orbits, ""].map(|flags| CPU.run(&format!("satellites {SITE} {flags}"), known.night.frames()));
        identify(2, without.path(), "").assert_logged_once("there are no orbits");
        assert!(identify(0, without.path(), &orbits).stdout.contains("1 of 2 tracks named"));
        for name in ["tracks.csv", "known.csv"] {
            let [with, without] =
                [&with, &without].map(|results| fs::read_to_string(results.path().join(name)).unwrap());
            assert_eq!(with, without);
        }
        let id = &with.table("known.csv").column::<String>("object")[0];
        let page = fs::read_to_string(without.path().join("report.html")).unwrap();
        assert!(page.contains(&format!("\"object\":\"{id}\"")) && !without.path().join("earlier-1").exists());
    }
}

#[test]
fn identify_loses_no_name_and_no_note() {
    let known = KnownNight::asteroid(TWO_MOVERS);
    let results = CPU
        .run(&format!("satellites {SITE} {}", known.orbits("asteroids", &known.orbit)), known.night.frames());
    let (folder, before) = (results.path(), names(results.path()));
    let satellite = KnownNight::satellite("--size 96x96 --frames 4 --first-mover 0").orbit;
    identify(0, folder, &known.orbits("satellites", &satellite));
    assert_eq!((names(folder), results.table("known.csv").len()), (before.clone(), 1));

    // The result's own file now has a twin of the object, and its table a column of notes.
    known.file("asteroids", &(known.orbit.replace("z9001", "00007") + &known.orbit));
    let table = fs::read_to_string(folder.join("tracks.csv")).unwrap();
    let notes = table.lines().zip(["note", "a", "b"]).map(|(line, note)| format!("{line},{note}\r\n"));
    fs::write(folder.join("tracks.csv"), String::from_iter(notes)).unwrap();
    assert!(identify(0, folder, "").stdout.contains("perhaps 7 or 619001, was asteroid 619001"));
    assert_eq!(names(folder), ["asteroid|||", "asteroid|||7 or 619001"]);
    assert_eq!(results.table("tracks.csv").column::<String>("note"), ["a", "b"]);
    assert_eq!(names(&folder.join("earlier-1")), before);
}

#[test]
fn a_plain_identify_keeps_to_the_orbits_and_the_site_that_were_last_given() {
    let known = KnownNight::satellite(TWO_MOVERS);
    let own = known.orbits("satellites", &format!("OLD\n{}", known.orbit));
    let flags = format!("satellites {own} --set sky.latitude=10 --set sky.longitude=-80");
    let results = CPU.run(&flags, known.night.frames());
    assert_eq!(names(results.path()), ["satellite|||"; 2]);
    known.file("newer.tle", &format!("NEW\n{}", known.orbit));
    let mut newer = skysift(&["identify", "--set", "sky.satellites=newer.tle"]);
    Exit::expect(0, newer.arg(results.path()).args(SITE.split(' ')).current_dir(known.night.path()));
    identify(0, results.path(), "").assert_logged_once("newer.tle");
    assert_eq!(names(results.path()), ["satellite|70002|NEW|", "satellite|||"]);

    Exit::expect(0, &mut CPU.command(&format!("{flags} --overwrite"), known.night.frames(), results.path()));
    assert!(!identify(0, results.path(), "").log.contains("newer.tle"));
}

#[test]
fn identify_merges_a_batch_again_and_leaves_an_unfinished_run_alone() {
    let (known, output) = (KnownNight::asteroid(TWO_MOVERS), tempfile::tempdir().unwrap());
    let mut batch = skysift(&["batch", "satellites", "--device", "cpu", "--input"]);
    Exit::expect(0, batch.arg(known.night.path()).arg("--output").arg(output.path()));
    Exit::expect(0, skysift(&["merge"]).arg(output.path()));
    let orbits = known.orbits("asteroids", &known.orbit);
    identify(0, output.path(), &orbits);
    assert_eq!(names(output.path()), ["asteroid|619001|Example|", "asteroid|||"]);

    let run = output.path().join("frames");
    let stored = fs::read_to_string(run.join("run.json")).unwrap();
    fs::write(run.join("run.json"), stored.replace("finished", "interrupted")).unwrap();
    let before = snapshot(&run);
    identify(1, &run, &known.orbits("asteroids", &known.stranger())).assert_logged_once("is unfinished");
    assert!(snapshot(&run) == before);
}

#[test]
fn a_daemon_keeps_the_names_that_identify_gave_while_it_was_stopped() {
    let known = KnownNight::asteroid(TWO_MOVERS);
    let orbits = known.orbits("asteroids", &known.orbit);
    let station = Station::new(CPU, known.night, "");
    station.expose(0..24);
    let daemon = station.start();
    daemon.wait_for_frames(24);
    identify(1, &station.output, &orbits).assert_logged_once("another skysift is writing");
    daemon.stop();
    identify(0, &station.output, &orbits);
    station.start().stop();
    assert_eq!(names(&station.output), ["asteroid|619001|Example|", "asteroid|||"]);
}

#[test]
fn identify_keeps_every_cell_of_the_first_releases_results() {
    let (known, copy) =
        (KnownNight::asteroid("--size 96x96 --frames 4 --first-mover 0"), tempfile::tempdir().unwrap());
    copy_folder("testdata/released-v1/daemon", copy.path());
    identify(0, copy.path(), &known.orbits("asteroids", &known.orbit));
    let [before, after] = [Path::new("testdata/released-v1/daemon"), copy.path()]
        .map(|folder| fs::read_to_string(folder.join("tracks.csv")).unwrap());
    assert!(before.lines().count() == 5 && names(copy.path()).len() == 4);
    assert!(
        before.lines().zip(after.lines()).all(|(before, after)| after.starts_with(&format!("{before},")))
    );
}

/// One mover, faster than `faint` searches.
const FAST: &str =
    "--scene faint --size 256x256 --frames 48 --life 48 --first-mover 0 --movers 1 --speed 3..4";

#[test]
fn known_asteroids_are_stacked_below_the_threshold_of_unknown_ones() {
    let mut missed = [0; 2];
    for seed in 1..=8 {
        let known = KnownNight::asteroid(&format!(
            "--scene faint --size 192x192 --frames 64 --life 64 --first-mover 0 --movers 1 --snr 0.9 --seed {seed}"
        ));
        for (missed, orbits) in missed.iter_mut().zip(["", &known.orbits("asteroids", &known.orbit)]) {
            let results = CPU.run(&format!("faint {SITE} {orbits}"), known.night.frames());
            let score = Score::new(known.night.path(), &results);
            assert_eq!(score.false_tracks, 0);
            *missed += score.missed.len();
        }
    }
    assert!(missed[1] + 2 <= missed[0], "{missed:?}");
}

on_each_device!(a_fast_satellite_is_stacked_along_its_orbit_or_a_motion_on_the_sky);

fn a_fast_satellite_is_stacked_along_its_orbit_or_a_motion_on_the_sky(device: Device) {
    let [bright, faint, empty] =
        [20.0, 1.6, 0.01].map(|snr| KnownNight::satellite(&format!("{FAST} --snr {snr}")));
    let run =
        |known: &KnownNight, flags: &str| device.run(&format!("faint {SITE} {flags}"), known.night.frames());
    let [rate, angle] = run(&bright, "").table("tracks.csv").numbers(["rate", "angle"])[0];
    let orbits = faint.orbits("satellites", &faint.orbit);
    for (known, flags, expected) in [
        (&faint, "", &[][..]),
        (&faint, &orbits, &["satellite|70002||"]),
        (&faint, &format!("{orbits} --set calibrate.crop=[8,2,240,250]"), &["satellite|70002||"]),
        (&faint, &format!("--set stack.sky_motion=[{rate},{angle}]"), &["satellite|||"]),
        (&faint, &format!("--set stack.sky_motion=[{rate},{}]", angle + 180.0), &[]),
        (&empty, &orbits, &[]),
    ] {
        assert_eq!(names(run(known, flags).path()), expected, "{flags}");
    }
}

#[test]
fn a_daemon_that_is_stopped_stacks_along_the_same_orbits() {
    let known = KnownNight::satellite(&format!("{FAST} --snr 1.6"));
    let (file, pipeline) =
        (known.file("orbits", &known.orbit), include_str!("../../../pipelines/faint.toml"));
    let station = Station::new(CPU, known.night, "");
    station.edit(&format!(
        "sky = {{ satellites = {file:?}, latitude = 31.9, longitude = -111.6, height = 2100 }}\n{pipeline}"
    ));
    station.observe(0..27);
    station.observe(27..48);
    station.assert_equals_run_but_for_numbers();
    assert_eq!(names(&station.output), ["satellite|70002||"]);
}
