//! `skysift export`.

use tempfile::TempDir;

use super::star_fields::StarField;
use super::*;
use crate::common::{CPU, Station, copy_folder};

/// The results of release 0.1.0, with two tracks and no sky positions.
const RELEASED: &str = "testdata/released-v1/batch/finished";
const FF_FILE: &str = "FF_XX000A_20260301_211400_000_0000512.fits";
/// Only what an export needs: a pipeline for it has no stages.
const STATION: &str = "[sky]\ncatalogue = 'Gaia DR3'\ntime_uncertainty = 0.05\n\
    latitude = 52.0\nlongitude = 5.1\nheight = 10\n\
    [[sink]]\ntype = 'ades'\nstation = 'G96'\nsubmitter = 'A. Name'\ndesign = 'reflector'\naperture = 1.5\n\
    detector = 'CCD'\n[[sink]]\ntype = 'iod'\nstation = 1234\n[[sink]]\ntype = 'tdm'\noriginator = 'A'\nstation = 'B'\n";
/// The method, kind, object and international designator of the tracks from 1 on.
const TRACKS: [&str; 8] = [
    "link,asteroid,5945,",
    "stack,asteroid,,",
    "link,satellite,25544,1998-067A",
    "link,satellite,,",
    "link,meteor,,",
    "link,meteor,,",
    "link,aircraft,,",
    "link,unknown,,",
];

/// A result with those tracks, of four points each in an FF file's frames, and the station's pipeline.
fn night() -> (TempDir, String) {
    let folder = TempDir::new().unwrap();
    let (mut tracks, mut points, mut frames) = (
        "track,first_frame,last_frame,points,band,method,kind,object,cospar_id\n".to_owned(),
        "track,frame,time,x,y,flux,snr,ra,dec,ra_error,dec_error,mag,mag_error,exposure,stacked\n".to_owned(),
        "frame,sequence,time,source,status\n".to_owned(),
    );
    let time = |frame: usize| format!("2026-03-01T21:14:{:09.6}Z", 0.04 * (frame as f64 + 0.5));
    for (track, identity) in (1..).zip(TRACKS) {
        tracks += &format!("{track},{},{},4,G,{identity}\n", 10 * track, 10 * track + 3);
        for frame in 10 * track..10 * track + 4 {
            let (time, exposure) =
                (time(frame), if identity.starts_with("stack") { "600,5" } else { "120," });
            points += &format!(
                "{track},{frame},{time},{frame},7,900,20,{frame}.5,-2.25,0.3,0.4,9.87,0.05,{exposure}\n"
            );
        }
    }
    frames.extend((0..100).map(|frame| format!("{frame},0,{},night/{FF_FILE}.gz,ok\n", time(frame))));
    let run = fs::read_to_string(Path::new(RELEASED).join("run.json")).unwrap();
    for (name, text) in [
        ("tracks.csv", &*tracks),
        ("points.csv", &points),
        ("frames.csv", &frames),
        ("run.json", &run),
        ("mine.toml", STATION),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let pipeline = folder.path().join("mine.toml").to_str().unwrap().to_owned();
    (folder, pipeline)
}

fn review(folder: impl AsRef<Path>, lines: &str) {
    fs::write(folder.as_ref().join("review.csv"), format!("track,verdict,name\n{lines}")).unwrap();
}

/// What each object is called in a file, in order.
fn objects(format: &str, text: &str) -> Vec<String> {
    let name = |line: &str| match format {
        "ades" => line.contains("Z|").then(|| line.split('|').take(3).collect()),
        "iod" => Some(line[..15].trim_end().to_owned()),
        "tdm" => line.strip_prefix("PARTICIPANT_2 = ").map(str::to_owned),
        "ecsv" => line.starts_with("20").then(|| line.rsplit(',').take(1).collect()),
        _ => line.starts_with("XX").then(|| line[..11].to_owned()),
    };
    let mut names = Vec::from_iter(text.lines().filter_map(name));
    names.dedup();
    names
}

#[test]
fn each_format_has_its_own_kinds_under_their_designations() {
    let (night, pipeline) = night();
    for (format, expected) in [
        ("ades", ["5945", "t000002", "t000008"]),
        ("iod", ["25544 98 067A", "90004 26 560A", "90008 26 560A"]),
        ("tdm", ["25544", "UNKNOWN-4", "UNKNOWN-8"]),
        ("ftpdetectinfo", ["XX000A 0001", "XX000A 0002", "XX000A 0003"]),
        ("ecsv", ["5", "6", "8"]),
    ] {
        let exit = export(0, night.path(), format, &["--pipeline", &pipeline]);
        assert_eq!(objects(format, &exit.stdout), expected);
        assert!(exit.stdout.contains(if format == "iod" { "S+099 01" } else { "9.87" }), "{}", exit.stdout);
        assert!(!exit.log.contains("placeholder"), "{}", exit.log);
        exit.assert_logged_once("track 7: left out, since the format is not meant for the kind `aircraft`");
        exit.assert_logged_once("nobody has looked at");
    }
    let chosen = export(0, night.path(), "ades", &["--kind", "satellite,asteroid", "--track", "2,3,8"]);
    assert_eq!(objects("ades", &chosen.stdout), ["t000002", "t000003"]);
    assert_eq!(chosen.stdout.matches("|600|1.00|K\n").count(), 3);
    export(1, night.path(), "iod", &["--track", "9"]).assert_logged_once("no track 9");
}

#[test]
fn a_review_chooses_the_tracks_and_names_them() {
    let (night, pipeline) = night();
    let written =
        |format| objects(format, &export(0, night.path(), format, &["--pipeline", &pipeline]).stdout);
    review(&night, "1,reject,\n2,keep,2024 yr4\n3,,\n4,keep,20580 1990-037B\n6,keep,\n");
    assert_eq!(["ades", "iod", "ecsv"].map(written), [["2024 YR4"], ["20580 90 037B"], ["6"]]);
    review(&night, "1,keep,not that one\n");
    let doubted = export(0, night.path(), "ades", &[]);
    doubted.assert_logged_once("track 1: written as unknown, since its name is no designation");
    assert_eq!(objects("ades", &doubted.stdout), ["t000001"]);

    review(&night, "1,keep,Ceres\n8,keep,5945\n");
    let warned = export(0, night.path(), "ades", &[]);
    warned.assert_logged_once("track 1: written as a new object, with its name as a temporary tag");
    warned.assert_logged_once("track 8: its number is taken for that of a known asteroid");
    review(&night, "1,kept,\n");
    export(1, night.path(), "ades", &[]).assert_logged_once("line 2");
}

#[test]
fn an_export_without_a_track_fails_rather_than_replace_a_file() {
    let (night, _) = night();
    for format in ["ades", "iod", "tdm", "ftpdetectinfo", "ecsv"] {
        let file = night.path().join(format!("night.{format}"));
        let write = |status| export(status, night.path(), format, &["--output", file.to_str().unwrap()]);
        // An empty night is no failure, however often it is exported.
        review(&night, "");
        write(0);
        write(0).assert_logged_once("no track is written");
        review(&night, "8,keep,\n");
        write(0);
        let written = fs::read_to_string(&file).unwrap();
        review(&night, "8,reject,\n");
        write(1).assert_logged_once("is left as it was");
        assert_eq!((objects(format, &written).len(), fs::read_to_string(&file).unwrap()), (1, written));
    }
}

#[test]
fn an_unknown_track_gives_way_to_a_name_that_is_its_number() {
    let (night, _) = night();
    for (format, lines, expected) in [
        ("ades", "2,keep,\n8,keep,t000002\n", &["t999999", "t000002"][..]),
        ("ades", "1,keep,T000008\n2,keep,t999999\n8,keep,\n", &["T000008", "t999999", "t999998"]),
        ("iod", "3,keep,90004\n4,keep,\n8,keep,\n", &["90004", "99999 26 560A", "90008 26 560A"]),
    ] {
        review(&night, lines);
        let exit = export(0, night.path(), format, &[]);
        assert_eq!(objects(format, &exit.stdout), expected);
        exit.assert_logged_once("written under another number");
    }

    // IOD's numbers come round.
    fs::remove_file(night.path().join("review.csv")).unwrap();
    for path in ["tracks.csv", "points.csv"].map(|name| night.path().join(name)) {
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("\n8,", "\n10004,")).unwrap();
    }
    let written = objects("iod", &export(0, night.path(), "iod", &[]).stdout);
    assert_eq!(written[1..], ["90004 26 560A", "99999 26 560A"]);
}

#[test]
fn a_kept_track_that_a_daemon_has_reopened_is_named_as_missing_until_it_closes() {
    let station = Station::new(CPU, solved_night(), "daemon.close_after = 3600");
    station.observe(0..16);
    assert_eq!(station.table("tracks.csv").len(), 2);
    station.expose(16..20);
    let daemon = station.start();
    daemon.wait_for_frames(20);
    review(&station.output, "1,keep,\n2,reject,\n");
    let exit = export(0, &station.output, "tdm", &[]);
    exit.assert_logged_once("is kept but left out");
    exit.assert_logged_once("track 1 is kept but left out");
    assert_eq!(exit.stdout, "");

    daemon.stop();
    let exit = export(0, &station.output, "tdm", &[]);
    assert_eq!(objects("tdm", &exit.stdout), ["UNKNOWN-1"]);
    assert!(!exit.log.contains("kept but left out"), "{}", exit.log);
}

#[test]
fn no_object_has_a_single_position_or_two_at_once() {
    let (night, _) = night();
    let (path, mut points) = (night.path().join("points.csv"), String::new());
    for line in fs::read_to_string(&path).unwrap().lines().filter(|line| !line.starts_with("2,")) {
        if !line.starts_with("8,") || line.starts_with("8,80") {
            points += &format!("{line}\n");
        }
        points.extend(line.strip_prefix("1,").map(|rest| format!("2,{rest}\n")));
    }
    fs::write(path, points).unwrap();
    review(&night, "1,keep,\n2,keep,(5945) Name\n8,keep,\n");
    let exit = export(0, night.path(), "ades", &[]);
    assert_eq!(exit.stdout.matches("Z|").count(), 3);
    exit.assert_logged_once("track 2: left out, since an earlier track has the same name at the same time");
    exit.assert_logged_once("track 8: left out, since a single position");
}

#[test]
fn placeholders_are_named_and_bad_details_refused() {
    let (night, pipeline) = night();
    let all = "set `ades.station`, `ades.submitter`, `ades.design`, `ades.aperture`, `ades.detector`, \
        `sky.catalogue`, `sky.time_uncertainty`";
    for (format, flags, expected) in [
        ("ades", &[][..], all),
        ("ades", &["--pipeline", "pipelines/submit.toml"], all),
        ("iod", &["--set", "iod.station=1"], "set `sky.time_uncertainty`"),
        ("tdm", &["--pipeline", &pipeline, "--set", "tdm.station=YOUR-STATION"], "set `tdm.station`"),
        ("ecsv", &[], "set `sky.latitude`, `sky.longitude`, `sky.height`"),
    ] {
        let exit = export(0, night.path(), format, flags);
        exit.assert_logged_once(expected);
        exit.assert_logged_once("placeholders remain");
    }
    let stated = export(0, night.path(), "iod", &["--set", "sky.time_uncertainty=1"]);
    assert!(stated.log.contains("set `iod.station`\n"), "{}", stated.log);
    for (setting, reason) in [
        ("sky.catalogue=Gaia", "choose from Gaia3"),
        ("ades.submitter=A|B", "`submitter` must be one line"),
        ("sky.latitude=52", "set both"),
    ] {
        export(2, night.path(), "ades", &["--set", setting]).assert_logged_once(reason);
    }
}

#[test]
fn each_night_has_its_own_review_and_no_two_unknown_objects_share_a_name() {
    let (nights, (night, _)) = (TempDir::new().unwrap(), night());
    let [first, second] = ["2026-03-01", "2026-03-02"].map(|name| nights.path().join(name));
    for (folder, lines) in [(&first, "2,keep,\n"), (&second, "2,keep,\n8,keep,\n")] {
        copy_folder(&night, folder);
        review(folder, lines);
    }
    let exit = export(0, nights.path(), "ades", &[]);
    assert_eq!(objects("ades", &exit.stdout), ["t000002", "t000010", "t000016"]);
    assert_eq!(exit.stdout.matches("# observatory").count(), 1);
    exit.assert_logged_once("2026-03-02 are numbered from 9");
    review(&nights, "2,keep,\n");
    export(1, nights.path(), "ades", &[]).assert_logged_once("move review.csv into the folder that it is of");
}

#[test]
fn a_batch_of_a_solved_camera_needs_no_catalogue_or_site_and_its_files_are_safe() {
    let (night, batch) = (StarField::camera().night(24, &[]), TempDir::new().unwrap());
    let site = ["OBSGEO-B= 52", "OBSGEO-L= -5.1", "OBSGEO-H= 10"].map(String::from);
    list(night.frames()).iter().for_each(|path| edit_header(path, |cards| cards.extend(site.clone())));
    let mut command = skysift(&["batch", "satellites", "--device", CPU.0]);
    Exit::expect(0, command.arg("--input").arg(night.frames()).arg("--output").arg(batch.path()));
    let exit = export(0, batch.path(), "ades", &["--kind", "asteroid,satellite,unknown"]);
    let row = Vec::from_iter(exit.stdout.lines().last().unwrap().split('|'));
    assert_eq!([row[10], row[13], row[14]], ["Gaia3", "G", "Gaia3"]);
    assert!((row[11].parse::<f64>().unwrap() - 4.0).abs() < 0.2, "{row:?}");
    let meteor = export(0, batch.path(), "ecsv", &["--kind", "asteroid,satellite,meteor,unknown"]).stdout;
    assert!(meteor.contains("{obs_longitude: -5.100000}"), "{meteor}");
    for file in [batch.path().join("top-level/points.csv"), night.frame(0)] {
        export(1, batch.path(), "iod", &["--output", file.to_str().unwrap()])
            .assert_logged_once("would be replaced");
    }
}

#[test]
fn released_results_give_what_they_hold() {
    let unsolved = export(0, RELEASED.as_ref(), "iod", &[]);
    unsolved.assert_logged_once("have no usable WCS");
    assert_eq!(unsolved.stdout, "");
    let pixels = export(0, RELEASED.as_ref(), "ftpdetectinfo", &[]).stdout;
    assert_eq!(
        pixels.matches("\nUncalibrated\nXX0001 0001 00").count() + pixels.matches("\nXX0001 0002 00").count(),
        2
    );
    export(1, "testdata/released-v1/daemon".as_ref(), "iod", &[]).assert_logged_once("simulated objects");

    let solved = TempDir::new().unwrap();
    copy_folder(RELEASED, solved.path());
    for (name, old, new) in [("points.csv", ",,,,", ",10.5,-3.25,0.2,0.2"), ("tracks.csv", "link", "stack")] {
        let path = solved.path().join(name);
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(old, new)).unwrap();
    }
    let stacked = export(0, solved.path(), "ades", &[]);
    assert_eq!(stacked.stdout.matches("||1.00|K\n").count(), 6, "{}", stacked.stdout);
    stacked.assert_logged_once("tracks 1, 2: stacked positions lack their exposure");
}

#[test]
fn a_meteor_keeps_its_frames_and_gets_a_file_of_its_own() {
    let (night, pipeline) = night();
    review(&night, "5,keep,\n6,keep,\n");
    let listed = export(0, night.path(), "ftpdetectinfo", &[]).stdout;
    let lines = Vec::from_iter(listed.lines().skip(12));
    assert_eq!([lines[0], &lines[2][..24]], [FF_FILE, "XX000A 0001 0004 0025.00"]);
    assert!(lines[3].starts_with("0050.5000 0050.00 0007.00 050.500000 -02.250000 "), "{listed}");
    export(0, night.path(), "ecsv", &[]).assert_logged_once("2 meteors are in one table");
    let folder = night.path().join("meteors");
    export(
        0,
        night.path(),
        "ecsv",
        &["--pipeline", &pipeline, "--output", &format!("{}/", folder.display())],
    );
    let names = [5, 6].map(|track| folder.join(format!("2026-03-01T21_14_02_skysift_XX000A_{track}.ecsv")));
    assert_eq!(list(&folder), names);
    assert_eq!(objects("ecsv", &fs::read_to_string(&names[1]).unwrap()), ["6"]);
}

#[test]
#[ignore = "needs ccsds-ndm-py, iau-ades and Astropy: make test-formats"]
fn the_validators_accept_what_is_exported() {
    let (night, pipeline) = night();
    review(&night, "1,keep,\n2,keep,C/2021 A1\n3,keep,\n4,keep,\n5,keep,\n8,keep,P21abcd\n");
    for details in [&["--pipeline", &pipeline][..], &[]] {
        for (format, name) in [("tdm", "a.tdm"), ("ades", "a.psv"), ("ecsv", "a.ecsv")] {
            fs::write(night.path().join(name), export(0, night.path(), format, details).stdout).unwrap();
        }
        assert_eq!(validated(night.path()), "tdm 12, ades 9, ecsv 8\n");
    }
}
