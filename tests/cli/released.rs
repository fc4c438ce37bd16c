//! Output folders that release 0.1.0 left unfinished are carried on. `testdata/released-v1/generate.sh` made them.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use crate::common::{
    CPU, Daemon, Exit, TESTDATA, Table, assert_same_tables, copy_folder, list, skysift, snapshot,
};

const STORED: &str = "testdata/released-v1";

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
fn a_daemon_goes_on_within_its_sequence_and_reads_no_file_twice() {
    let root = restored();
    let [pipeline, camera, output] = ["pipeline.toml", "camera", "daemon"].map(|name| root.path().join(name));
    copy_frames(&camera, 24);
    let uninterrupted = CPU.run(pipeline.to_str().unwrap(), &camera);
    // The rows of the first frames can then only be the stored ones.
    fs::remove_file(camera.join("sky_00000.fits")).unwrap();

    let arguments = "daemon pipeline.toml --device cpu --listen 0 --input camera --output daemon";
    let daemon = Daemon::start(&mut in_srv(&root, arguments));
    daemon.wait_for_log("from frame 10");
    daemon.wait_for_frames(24);
    daemon.stop();

    assert_same_tables(&output, uninterrupted.path());
    assert!(crate::report::assert_whole(&output) == crate::report::assert_whole(uninterrupted.path()));
}

#[test]
#[ignore = "needs a mount namespace"]
fn a_batch_skips_what_is_finished_and_resumes_what_was_stopped() {
    const PIPELINE: &str = "satellites --set whiten.history=4";
    let root = restored();
    let [archive, output] = ["archive", "batch"].map(|name| root.path().join(name));
    for (name, frames) in [("finished", 12), ("stopped", 120), ("waiting", 12)] {
        copy_frames(&archive.join(name), frames);
    }
    let merge = |status| Exit::expect(status, skysift(&["merge"]).arg(&output));
    assert!(merge(3).stdout.contains("missing     stopped"));

    let arguments = format!("batch {PIPELINE} --device cpu --input archive --output batch");
    Exit::expect(0, &mut in_srv(&root, &arguments)).assert_logged_once("resuming it at frame");
    assert!(snapshot(output.join("finished")) == snapshot(Path::new(STORED).join("batch/finished")));
    for name in ["stopped", "waiting"] {
        assert_same_tables(&output.join(name), CPU.run(PIPELINE, archive.join(name)).path());
    }

    merge(0);
    let mut merged = Table::read(output.join("tracks.csv")).column::<String>("sequence");
    merged.dedup();
    assert_eq!(merged, ["finished", "stopped", "waiting"]);
}
