//! The sinks `iod`, `tdm` and `ades`.

use super::*;
use crate::common::{CPU, SEARCH, Station};

const SUBMIT: &str = "pipelines/submit.toml";
const FILES: [&str; 3] = ["tracks.iod", "tracks.tdm", "tracks.psv"];

fn texts(folder: &Path) -> [String; 3] {
    FILES.map(|name| fs::read_to_string(folder.join(name)).unwrap())
}

/// A station that turns from satellites to a field of asteroids, years later, so that tracks close half-way.
fn submitting_station() -> (Station, String) {
    let [night, other] = [2, 3].map(|seed| {
        let flags = "--size 128x112 --frames 40 --movers 3 --snr 20 --speed 1..2 --drift 0.3";
        let night = Night::simulate(&format!("{flags} --seed {seed}"));
        stamp(&night, solution);
        night
    });
    slow_down(&other, 2036);
    for frame in 20..40 {
        fs::copy(other.frame(frame), night.frame(frame)).unwrap();
    }
    let (station, pipeline) = (Station::new(CPU, night, ""), fs::read_to_string(SUBMIT).unwrap());
    station.edit(&pipeline);
    (station, pipeline)
}

#[test]
fn the_files_hold_the_positions_of_points_csv_and_go_with_overwrite() {
    let night = solved_night();
    let results = CPU.run(SUBMIT, night.frames());
    let ([iod, tdm, _], points) = (texts(results.path()), results.table("points.csv"));
    let [times, ras, decs] = ["time", "ra", "dec"].map(|name| points.column::<String>(name));
    assert!(points.len() > 20 && iod.lines().count() == points.len());
    for (((time, ra), dec), line) in times.iter().zip(&ras).zip(&decs).zip(iod.lines()) {
        let epoch = time.trim_end_matches('Z');
        assert!(tdm.contains(&format!("ANGLE_1 = {epoch} {ra}\nANGLE_2 = {epoch} {dec}\n")));
        let arcminutes = format!("{}{}", &line[54..55], &line[57..61]).parse::<f64>().unwrap() / 100.0;
        assert!((arcminutes - 60.0 * dec.parse::<f64>().unwrap()).abs() <= 0.0051, "{line}");
    }
    results.exit.assert_logged_once("tracks.iod: placeholders remain; before you submit, set `iod.station`");

    slow_down(&night, 2026);
    let results = CPU.run(SUBMIT, night.frames());
    let ([.., psv], points) = (texts(results.path()), results.table("points.csv"));
    let [times, ras, decs] = ["time", "ra", "dec"].map(|name| points.column::<String>(name));
    let in_ades =
        (0..points.len()).filter(|&row| psv.contains(&[&*times[row], &ras[row], &decs[row]].join("|")));
    assert_eq!(in_ades.count(), 3 * results.table("tracks.csv").len());
    Exit::expect(0, &mut CPU.command("satellites --overwrite", night.frames(), results.path()));
    assert!(FILES.iter().all(|name| !results.path().join(name).exists()));
}

#[test]
fn without_a_wcs_or_a_time_they_stay_empty_and_say_why() {
    let (unsolved, undated) = (drifting_night(), solved_night());
    for path in list(undated.frames()) {
        edit_header(&path, |cards| cards.retain(|card| !card.starts_with("DATE-OBS")));
    }
    for (night, reason) in [(unsolved, "have no usable WCS"), (undated, "have no time")] {
        let results = CPU.run(SUBMIT, night.frames());
        results.exit.assert_logged_once(reason);
        assert_eq!(texts(results.path()), ["", "", ""]);
    }
}

#[test]
fn what_only_the_observer_knows_has_no_default_and_text_stays_text() {
    let (pipeline, file) = (fs::read_to_string(SUBMIT).unwrap(), tempfile::NamedTempFile::new().unwrap());
    for (old, new, reason) in [
        ("\ncatalogue", "\n#", "`iod` needs `catalogue`"),
        ("\ntime_uncertainty", "\n#", "`iod` needs `time_uncertainty`"),
        ("\naperture", "\n#", "requires `aperture`"),
        ("YOUR NAME", "A\\n# telescope", "`submitter` must be one line"),
        ("YOUR-STATION", "Troms\u{f8}", "`station` must be ASCII"),
        ("catalogue = \"UNK\"", "catalogue = \"Gaia\"", "would reject the `sky.catalogue`"),
        ("\"XXX\"", "\"5|0\"", "observatory code"),
        ("\"shift\"", "\"inject\"\n[[stage]]\ntype = \"shift\"", "simulated"),
        ("= 9999", "= 1\n[[sink]]\ntype = \"iod\"", "the same files"),
    ] {
        fs::write(&file, pipeline.replace(old, new)).unwrap();
        Exit::expect(2, skysift(&["check"]).arg(file.path())).assert_logged_once(reason);
    }
}

#[test]
fn a_daemon_that_is_stopped_and_killed_writes_the_bytes_of_one_run() {
    let (station, _) = submitting_station();
    station.observe(0..12);
    station.observe(12..30);
    station.expose(30..36);
    let daemon = station.start();
    daemon.wait_for_frames(36);
    assert!(daemon.kill());
    station.observe(36..40);
    station.assert_equals_run();
    let written = texts(&station.output);
    assert!(written[1].contains("ANGLE_1 = 2026") && written[2].contains("|2036-"));
    assert_eq!(written, texts(CPU.run(SUBMIT, station.input()).path()));
    assert_eq!(written, ["iod", "tdm", "ades"].map(|format| export(0, &station.output, format, &[]).stdout));
}

#[test]
fn tracks_that_were_open_keep_their_positions_when_the_pipeline_changes() {
    let (station, pipeline) = submitting_station();
    station.observe(0..16);
    station.edit(&pipeline.replace("YOUR NAME", "ANOTHER NAME"));
    station.observe(16..40);
    assert!(station.table("points.csv").column::<u64>("frame").contains(&10));
    assert!(station.table("points.csv").column::<String>("ra").iter().all(|ra| !ra.is_empty()));
    let before = texts(&station.output);
    station.edit(SEARCH);
    station.observe(40..40);
    let now = texts(&station.output);
    // The tracks that had closed are satellites, which ADES does not take.
    assert_eq!(now.each_ref().map(String::is_empty), [false, false, true]);
    for (before, now) in before.iter().zip(now) {
        assert!(before.starts_with(&now), "{before}\nbecame\n{now}");
    }
}

#[test]
#[ignore = "needs ccsds-ndm-py and iau-ades: make test-formats"]
fn the_validators_accept_the_files() {
    let (station, pipeline) = submitting_station();
    // Each change closes the asteroids' tracks, which then go under the new header.
    station.observe(0..30);
    station.edit(&pipeline.replace("YOUR NAME", "ANOTHER NAME"));
    station.observe(30..40);
    let details = "observers = ['B. \u{c5}', 'C']\ncomment = 'Long. 5.1 E # roof'\n";
    station.edit(&(pipeline.replace("= 0.999", "= 0.000001") + details));
    station.observe(40..40);
    let [_, tdm, psv] = texts(&station.output);
    assert_eq!(psv.matches("# observatory").count(), 2);
    let positions = [tdm.matches("ANGLE_1").count(), psv.matches("|UNK|XXX|").count()];
    assert_eq!(validated(&station.output), format!("tdm {}, ades {}\n", positions[0], positions[1]));
}
