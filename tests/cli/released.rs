//! What release 0.1.0 stored opens whole: its rows are kept, and no frame comes twice.
//! `testdata/released-v1/generate.sh` made them.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use crate::common::{
    CPU, Daemon, Exit, TESTDATA, Table, assert_rows_are_kept, assert_same_tables, copy_folder, list, skysift,
    snapshot,
};

const STORED: &str = "testdata/released-v1";
/// The pipeline of the stored batch, with that release's defaults for `track`.
const SATELLITES: &str = "\
    stage = [{ type = 'shift' }, { type = 'whiten', history = 4 }, { type = 'detect' }, \
    { type = 'track', min_speed = 0.5, min_points = 5, min_fill = 0.25 }]\n\
    sink = [{ type = 'report' }]";

/// A temporary copy of all that is stored.
fn restored() -> TempDir {
    let root = TempDir::new().unwrap();
    copy_folder(STORED, root.path());
    root
}

/// The binary, working in `root` as /srv. That is where the release ran, and results hold their input's real path.
fn in_srv(root: &TempDir, arguments: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args([
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        r#"mount --bind "$0" /srv && cd /srv && exec "$@""#,
    ]);
    let binary = skysift(&[]);
    for (name, _) in binary.get_envs() {
        command.env_remove(name);
    }
    command.arg(root.path()).arg(binary.get_program()).args(arguments.split(' '));
    command
}

/// The test night in a loop, with the names and times that the release saw.
fn copy_frames(folder: &Path, count: usize) {
    fs::create_dir_all(folder).unwrap();
    let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    for (index, frame) in list(TESTDATA).iter().cycle().take(count).enumerate() {
        let copy = folder.join(format!("sky_{index:05}.fits"));
        fs::copy(frame, &copy).unwrap();
        File::open(copy).unwrap().set_modified(modified).unwrap();
    }
}

#[test]
#[ignore = "needs a mount namespace"]
fn a_daemon_keeps_the_stored_rows_and_reads_no_file_twice() {
    let root = restored();
    let [camera, output] = ["camera", "daemon"].map(|name| root.path().join(name));
    copy_frames(&camera, 24);
    // The rows of the first frames can then only be the stored ones.
    fs::remove_file(camera.join("sky_00000.fits")).unwrap();

    let arguments = "daemon pipeline.toml --device cpu --listen 0 --input camera --output daemon";
    let daemon = Daemon::start(&mut in_srv(&root, arguments));
    daemon.wait_for_log("from frame 10");
    daemon.wait_for_frames(24);
    daemon.stop();

    assert_rows_are_kept(&output, Path::new(STORED).join("daemon"));
    let sources = Table::read(output.join("frames.csv")).column::<String>("source");
    assert_eq!(sources, Vec::from_iter((0..24).map(|index| format!("sky_{index:05}.fits"))));
    let tracks = Table::read(output.join("tracks.csv")).column::<usize>("track");
    assert_eq!(tracks, Vec::from_iter(1..=crate::report::assert_whole(&output).len()));
    assert!(!output.join("earlier-1").exists());
}

#[test]
#[ignore = "needs a mount namespace"]
fn a_batch_skips_what_is_finished_and_keeps_the_rows_of_what_was_stopped() {
    let root = restored();
    let pipeline = root.path().join("satellites.toml");
    fs::write(&pipeline, SATELLITES).unwrap();
    let [archive, output] = ["archive", "batch"].map(|name| root.path().join(name));
    for (name, frames) in [("finished", 12), ("stopped", 120), ("waiting", 12)] {
        copy_frames(&archive.join(name), frames);
    }
    let merge = |status| Exit::expect(status, skysift(&["merge"]).arg(&output));
    assert!(merge(3).stdout.contains("missing     stopped"));

    let arguments = "batch satellites.toml --device cpu --input archive --output batch";
    Exit::expect(0, &mut in_srv(&root, arguments)).assert_logged_once("batch/stopped/earlier-1");
    let draft = list(Path::new(STORED).join("batch/.skysift-batch/work"))[0].join("results/points.csv");
    assert!(fs::read(output.join("stopped/earlier-1/points.csv")).unwrap() == fs::read(draft).unwrap());
    assert!(snapshot(output.join("finished")) == snapshot(Path::new(STORED).join("batch/finished")));
    for name in ["stopped", "waiting"] {
        assert_same_tables(
            &output.join(name),
            CPU.run(pipeline.to_str().unwrap(), archive.join(name)).path(),
        );
    }

    merge(0);
    let mut merged = Table::read(output.join("tracks.csv")).column::<String>("sequence");
    merged.dedup();
    assert_eq!(merged, ["finished", "stopped", "waiting"]);
}
