use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::core::buffer::BufferPool;
use crate::core::frame::{
    Detection, FloatImage, FrameOrigin, FrameRecord, FrameStatus, Pose, Shape, SkyConditions, Track,
    TrackMethod, TrackPoint,
};
use crate::core::summary::RunSummary;

const SHAPE: Shape = Shape { width: 3, height: 2 };
const PEAK: Detection = Detection { x: 10.25, y: 0.5, flux: 1234.5, snr: 6.0, reach: [0.0; 2] };

/// A scratch folder with one input file, and results in `out`.
struct ScratchRun {
    root: TempDir,
    inputs: Vec<PathBuf>,
    contents: OutputSpec,
}

impl ScratchRun {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let contents = OutputSpec {
            authors: Vec::new(),
            pipeline: json!({ "ridge": 0.1 + 0.2 }),
            device: "cpu".to_owned(),
            detections: true,
            tracks: true,
            sinks: vec![Config::Frames(frames::Config::default())],
            ..OutputSpec::default()
        };
        let mut site = Self { root, inputs: Vec::new(), contents };
        site.inputs.push(site.put("night/frames/a.fits"));
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Makes a file of the user's.
    fn put(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "mine").unwrap();
        path
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn run_file(&self) -> Value {
        serde_json::from_str(&self.read("out/run.json")).unwrap()
    }

    fn open(&self, overwrite: bool) -> Result<RunOutput> {
        RunOutput::create(&self.path("out"), &self.contents, &self.inputs, overwrite)
    }

    /// A whole run of one frame.
    fn run(&self, frame: &str, overwrite: bool) -> Result<()> {
        let mut output = self.open(overwrite)?;
        output.frame(record(0, frame))?;
        output.finish(&RunSummary::default())
    }
}

pub(super) fn record(index: u64, name: &str) -> FrameRecord {
    let mut bytes = BufferPool::on_heap().take(4 * SHAPE.pixels()).unwrap();
    bytes.fill(0);
    let time = "2026-03-01T21:14:05.25Z".parse().ok();
    FrameRecord {
        raw: None,
        cutouts: None,
        image_layout: None,
        stage_output: Vec::new(),
        rows: Vec::new(),
        origin: FrameOrigin {
            index,
            source: format!("{name}.fits"),
            name: name.to_owned(),
            time,
            ..FrameOrigin::default()
        },
        sequence: 0,
        layout: Some(crate::core::layout::ImageLayout::whole(SHAPE)),
        status: FrameStatus::Ok,
        pose: Some(Pose::shifted(-0.5, 2.0)),
        conditions: Some(SkyConditions { sky: 800.0, noise: 12.5, star_sigma: 1.5 }),
        detections: Some(vec![PEAK]),
        image: Some(FloatImage { shape: SHAPE, bytes }.into()),
    }
}

fn unreadable(index: u64, source: &str) -> FrameRecord {
    let origin = FrameOrigin { index, source: source.to_owned(), ..FrameOrigin::default() };
    let status = FrameStatus::Unreadable;
    FrameRecord {
        origin,
        status,
        pose: None,
        conditions: None,
        detections: None,
        image: None,
        ..record(0, "")
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, reason: &str) {
    let message = format!("{:#}", result.err().expect("it was not refused"));
    assert!(message.contains(reason), "{message}");
}

#[test]
fn a_streak_has_its_ends_and_the_time_of_its_row() {
    let site = ScratchRun::new();
    let mut output = site.open(false).unwrap();
    let mut record = record(0, "a");
    record.origin.row_time = 0.002;
    record.detections = Some(vec![Detection { reach: [3.0, -0.5], ..PEAK }]);
    output.frame(record).unwrap();
    output.finish(&RunSummary::default()).unwrap();
    let table = site.read("out/detections.csv");
    assert!(table.ends_with("05.251000Z,10.250,0.500,1234.50,6.00,7.250,1.000,13.250,0.000\n"), "{table}");
}

#[test]
fn writes_the_tables_and_the_run_file() {
    let site = ScratchRun::new();
    let mut output = site.open(false).unwrap();
    assert_eq!(site.run_file()["state"], "running");
    let mut summary =
        RunSummary { seconds: 0.5, tracks: Some(1), speeds: Some([0.5, 20.0]), ..RunSummary::default() };
    for record in [record(0, "a"), unreadable(1, "=1+1, \"b\".fits")] {
        summary.count(&record);
        output.frame(record).unwrap();
    }
    let points = [0, 7].map(|frame| TrackPoint { frame, time: None, detection: PEAK, sky: None }).to_vec();
    output
        .track(&Track {
            id: 1,
            points,
            velocity: [1.5, -0.25],
            snr: 8.5,
            method: TrackMethod::Link,
            cutouts: Vec::new(),
        })
        .unwrap();
    output.finish(&summary).unwrap();

    assert_eq!(
        site.read("out/frames.csv"),
        "frame,sequence,time,source,status,dx,dy,noise,detections,sky,star_sigma\n\
         0,0,2026-03-01T21:14:05.250000Z,a.fits,ok,-0.5000,2.0000,12.5000,1,800.000,1.500\n\
         1,0,,\"./=1+1, \"\"b\"\".fits\",unreadable,,,,,,\n"
    );
    assert_eq!(
        site.read("out/detections.csv"),
        "frame,time,x,y,flux,snr,x1,y1,x2,y2\n0,2026-03-01T21:14:05.250000Z,10.250,0.500,1234.50,6.00,,,,\n"
    );
    assert_eq!(
        site.read("out/tracks.csv"),
        "track,first_frame,last_frame,points,vx,vy,snr,method\n1,0,7,2,1.5000,-0.2500,8.50,link\n"
    );
    assert_eq!(
        site.read("out/points.csv"),
        "track,frame,time,x,y,flux,snr,ra,dec,ra_error,dec_error\n\
         1,0,,10.250,0.500,1234.50,6.00,,,,\n1,7,,10.250,0.500,1234.50,6.00,,,,\n"
    );
    assert!(site.path("out/frames/a.fits").is_file());

    let run = site.run_file();
    let statuses = json!({ "ok": 1, "unreadable": 1 });
    assert_eq!(
        run["counts"],
        json!({ "frames": 2, "statuses": statuses, "sequences": 1, "detections": 1, "tracks": 1 })
    );
    assert_eq!(run["timings"]["frames_per_second"], 4.0);
    assert_eq!([&run["state"], &run["device"]], ["finished", "cpu"]);
    assert!(summary.skipped_input());
    assert!(summary.to_string().contains("searched    0.5 to 20 px/frame"));
}

#[test]
fn overwriting_removes_only_what_skysift_wrote() {
    let mut site = ScratchRun::new();
    site.run("a", false).unwrap();
    site.put("out/notes.txt");
    site.put("out/frames/b.fits");
    assert_refused(site.open(false), "--overwrite");
    assert!(site.path("out/frames/a.fits").exists());

    site.contents = OutputSpec::default();
    assert!(!site.open(true).unwrap().wants_images());
    assert!(!site.path("out/frames/a.fits").exists() && !site.path("out/tracks.csv").exists());
    assert_eq!([site.read("out/notes.txt"), site.read("out/frames/b.fits")], ["mine", "mine"]);
}

#[test]
fn a_users_file_of_the_same_name_survives_repeated_overwriting() {
    for name in ["out/run.json", "out/tracks.csv", "out/frames/a.fits"] {
        let site = ScratchRun::new();
        site.put(name);
        for _ in 0..2 {
            assert_refused(site.run("a", true), "is in the way");
        }
        assert_eq!(site.read(name), "mine");
    }
}

#[test]
fn names_are_forgotten_once_the_results_are_deleted() {
    let site = ScratchRun::new();
    site.run("a", false).unwrap();
    fs::remove_dir_all(site.path("out/frames")).unwrap();
    for name in ["run.json", "frames.csv", "detections.csv", "tracks.csv", "points.csv"] {
        fs::remove_file(site.path("out").join(name)).unwrap();
    }
    let mine = site.put("out/tracks.csv");
    assert_refused(site.open(true), "is in the way");
    fs::remove_file(mine).unwrap();
    site.run("a", false).unwrap();
}

#[test]
fn a_refused_folder_is_left_as_it_was() {
    let site = ScratchRun::new();
    site.put("out/notes.txt");
    assert_refused(site.open(false), "is not empty");
    assert_eq!(fs::read_dir(site.path("out")).unwrap().count(), 1);
}

#[test]
fn only_the_same_unfinished_run_is_taken_up_again() {
    let mut site = ScratchRun::new();
    site.open(false).unwrap().frame(record(0, "a")).unwrap();
    site.open(false).unwrap().finish(&RunSummary { interrupted: true, ..RunSummary::default() }).unwrap();
    assert_eq!(site.run_file()["state"], "interrupted");

    let pipeline = std::mem::take(&mut site.contents.pipeline);
    assert_refused(site.open(false), "is not empty");
    site.contents.pipeline = pipeline;
    site.inputs.push(site.put("night/frames/b.fits"));
    assert_refused(site.open(false), "is not empty");
    site.inputs.pop();

    site.run("a", false).unwrap();
    assert_eq!(site.read("out/frames.csv").lines().count(), 2);
}

#[test]
fn a_folder_serves_one_run_at_a_time() {
    let site = ScratchRun::new();
    let first = site.open(false).unwrap();
    assert_refused(site.open(true), "another skysift");
    drop(first);
    site.open(true).unwrap();
}

#[test]
fn results_never_land_among_the_input() {
    let site = ScratchRun::new();
    let open = |output| RunOutput::create(&site.path(output), &site.contents, &site.inputs, true);
    for output in ["night", "night/frames", "night/new/.."] {
        assert_refused(open(output), "among the input");
    }
    open("night/frames/results").unwrap();
}

#[cfg(unix)]
#[test]
fn a_link_does_not_hide_that_the_input_is_an_earlier_result() {
    let mut site = ScratchRun::new();
    site.run("a", false).unwrap();
    site.inputs = vec![site.path("night/link.fits")];
    std::os::unix::fs::symlink(site.path("out/frames/a.fits"), &site.inputs[0]).unwrap();
    assert_refused(site.open(true), "among the input");
}

#[test]
fn a_failed_image_leaves_the_run_unfinished() {
    let site = ScratchRun::new();
    let mut output = site.open(false).unwrap();
    site.put("out/frames");
    assert_refused(
        output.frame(record(0, "a")).and_then(|()| output.finish(&RunSummary::default())),
        "frames",
    );
    assert_eq!(site.run_file()["state"], "running");
}
