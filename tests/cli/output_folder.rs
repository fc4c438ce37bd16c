//! What becomes of an output folder: a second run, `--overwrite` and Ctrl-C.

use std::fs;

use crate::common::{CPU, Exit, Night, TESTDATA, list, snapshot};

#[test]
fn a_finished_run_is_kept_without_overwrite() {
    let results = CPU.run("satellites", TESTDATA);
    let before = snapshot(results.path());
    Exit::expect(1, &mut CPU.command("satellites", TESTDATA, results.path()))
        .assert_logged_once("--overwrite");
    assert!(snapshot(results.path()) == before);
}

#[test]
fn overwrite_removes_only_what_skysift_wrote() {
    let results = CPU.run("whiten", TESTDATA);
    let own = ["notes.txt", "frames/stack.fits"].map(|name| results.path().join(name));
    own.iter().for_each(|path| fs::write(path, "mine").unwrap());
    Exit::expect(0, &mut CPU.command("satellites --overwrite", TESTDATA, results.path()));
    assert!(own.iter().all(|path| fs::read(path).unwrap() == b"mine"));
    assert_eq!(list(results.path().join("frames")), own[1..]);
    assert_eq!(results.run_file()["pipeline_name"], "satellites");
}

#[test]
fn results_never_land_among_the_input() {
    let night = Night::simulate("--size 64x64 --frames 4");
    let before = snapshot(night.path());
    for output in [night.path(), &night.frames()] {
        let mut command = CPU.command("whiten --overwrite", night.frames(), output);
        Exit::expect(1, &mut command).assert_logged_once("among the input files");
    }
    assert!(snapshot(night.path()) == before);
}

#[cfg(unix)]
mod ctrl_c {
    use std::process::{Command, Stdio};
    use std::time::Duration;
    use std::{fs, thread};

    use tempfile::TempDir;

    use crate::common::{Device, Exit, Image, Night, Results, assert_same_results, list, on_each_device};

    on_each_device!(leaves_whole_files_and_a_run_that_is_taken_up_again);

    const FRAMES: usize = 800;
    const PIPELINE: &str = "stage = [{ type = 'shift' }, { type = 'whiten' }, { type = 'detect' }, { type = 'track' }]\n\
                            sink = [{ type = 'frames' }, { type = 'report' }]";

    /// Starts the command, and presses Ctrl-C once its thirtieth frame is being written.
    fn interrupt(mut command: Command, folder: TempDir) -> Results {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        while !folder.path().join("frames/sky_00029.fits").exists() && child.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_millis(1));
        }
        Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
        Results { exit: Exit::of(130, child.wait_with_output().unwrap()), folder }
    }

    fn leaves_whole_files_and_a_run_that_is_taken_up_again(device: Device) {
        let night = Night::long(FRAMES);
        let pipeline = night.path().join("pipeline.toml");
        fs::write(&pipeline, PIPELINE).unwrap();
        let command = |output: &TempDir| {
            let mut command = device.command("", night.frames(), output.path());
            command.arg(&pipeline);
            command
        };

        let folder = TempDir::new().unwrap();
        let results = interrupt(command(&folder), folder);
        assert!(results.exit.stdout.starts_with("Interrupted"));
        assert_eq!(results.run_file()["state"], "interrupted");
        let detections = results.table("frames.csv").column::<usize>("detections");
        assert!((30..FRAMES).contains(&detections.len()));
        assert_eq!(results.table("detections.csv").len(), detections.iter().sum::<usize>());
        let points = results.table("tracks.csv").column::<usize>("points");
        assert!(!points.is_empty(), "the open tracks were lost");
        assert_eq!(results.table("points.csv").len(), points.iter().sum::<usize>());
        assert_eq!(list(results.path().join("frames")).iter().map(Image::read).count(), detections.len());

        let mut other_pipeline = command(&results.folder);
        Exit::expect(1, other_pipeline.args(["--set", "whiten.history=9"])).assert_logged_once("--overwrite");
        Exit::expect(0, &mut command(&results.folder)).assert_logged_once("unfinished run");
        assert_eq!(results.run_file()["state"], "finished");
        let undisturbed = TempDir::new().unwrap();
        Exit::expect(0, &mut command(&undisturbed));
        assert_same_results(results.path(), undisturbed.path());
    }
}
