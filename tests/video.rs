//! Video in and out, through the real binary. The `ffmpeg` command makes the videos and checks the movies.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

const MOVIE_SINK: &str = "[[sink]]\ntype = 'video'\n";

/// A folder in which commands run.
struct TestFolder(TempDir);

impl TestFolder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        command
    }

    fn skysift(&self, arguments: &str) -> Output {
        self.command(env!("CARGO_BIN_EXE_skysift"), arguments).output().unwrap()
    }

    /// Saves `movie.toml`: the pipeline `satellites` with more tables.
    fn pipeline_with(&self, tables: &str) {
        fs::write(self.path("movie.toml"), [include_str!("../pipelines/satellites.toml"), tables].join("\n"))
            .unwrap();
    }
}

#[track_caller]
fn assert_fails(output: &Output, status: i32, cause: &str) {
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && log.contains(cause), "{}: {log}", output.status);
}

#[test]
#[cfg(not(feature = "video"))]
fn a_build_without_video_says_how_to_get_it() {
    let folder = TestFolder::new();
    fs::write(folder.path("sky.mp4"), b"\0\0\0\x20ftypisom").unwrap();
    folder.pipeline_with(MOVIE_SINK);
    assert_fails(&folder.skysift("inspect sky.mp4"), 1, "--features video");
    assert_fails(&folder.skysift("check movie.toml"), 2, "--features video");
    assert_fails(&folder.skysift("run movie.toml -i sky.mp4 -o out"), 2, "--features video");
    assert!(!folder.path("out").exists());
}

#[cfg(feature = "video")]
mod with_ffmpeg {
    use std::collections::HashMap;

    use serde_json::{Value as Json, json};

    use super::*;

    /// Forty frames that are never alike, with a key frame every ten.
    const PATTERN: &str = "-f lavfi -i testsrc2=s=128x96:r=10:d=4 -g 10 -sc_threshold 1000000000";

    impl TestFolder {
        fn ffmpeg(&self, arguments: &str) -> Vec<u8> {
            let output = self.command("ffmpeg", &format!("-v error -nostdin -y {arguments}")).output();
            let output = output.expect("these tests need the ffmpeg command");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            output.stdout
        }

        fn inspect(&self, name: &str) -> Json {
            let mut command = self.command(env!("CARGO_BIN_EXE_skysift"), "inspect --json");
            let output = command.arg(name).output().unwrap();
            assert!(output.status.success() && output.stderr.is_empty(), "{name}: {output:?}");
            serde_json::from_slice(&output.stdout).unwrap()
        }

        fn table(&self, name: &str) -> Vec<HashMap<String, String>> {
            csv::Reader::from_path(self.path(name)).unwrap().deserialize().map(Result::unwrap).collect()
        }

        /// A column of the `frames.csv` that a run on `input` writes.
        fn column(&self, input: &str, name: &str) -> Vec<String> {
            let run = self.skysift(&format!("run satellites --device cpu --overwrite -o out -i {input}"));
            assert!(matches!(run.status.code(), Some(0 | 3)), "{run:?}");
            self.table("out/frames.csv").iter().map(|row| row[name].clone()).collect()
        }

        /// The numbers of the unreadable frames, and the count of all.
        fn losses(&self, input: &str) -> (Vec<usize>, usize) {
            let statuses = self.column(input, "status");
            ((0..statuses.len()).filter(|&frame| statuses[frame] == "unreadable").collect(), statuses.len())
        }

        fn edit(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
            let mut bytes = fs::read(self.path(name)).unwrap();
            edit(&mut bytes);
            fs::write(self.path(name), bytes).unwrap();
        }
    }

    #[test]
    fn pixels_keep_their_stored_values_and_depth() {
        let folder = TestFolder::new();
        let words = |values: &[u16]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>();
        // Three by two pixels, so that rows are padded and the chroma is rounded up.
        for (format, codec, bytes, mean) in [
            ("yuv420p", "ffv1", vec![0, 5, 16, 235, 250, 253, 1, 2, 3, 4], 126.5),
            ("yuv420p10le", "ffv1", words(&[1, 1023, 1023, 1023, 1023, 2, 9, 9, 9, 9]), 682.5),
            ("gray12le", "ffv1", words(&[4095, 4095, 4095, 0, 0, 0]), 2047.5),
            ("gray16be", "rawvideo", [0xff, 0x01].repeat(6), 65281.0),
            ("ya8", "rawvideo", [7, 200].repeat(6), 7.0),
            ("bgra", "ffv1", [10, 20, 90, 255].repeat(6), 40.0),
            ("rgb48le", "rawvideo", words(&[1, 60000, 2].repeat(6)), 20001.0),
            ("bayer_rggb8", "rawvideo", vec![1, 2, 3, 4, 5, 9], 4.0),
            ("pal8", "png", [vec![1; 6], [0, 0, 0, 255, 3, 6, 90, 255].repeat(128)].concat(), 33.0),
        ] {
            fs::write(folder.path("raw"), bytes.repeat(2)).unwrap();
            folder.ffmpeg(&format!("-f rawvideo -s 3x2 -pix_fmt {format} -i raw -c:v {codec} sky.nut"));
            let report = folder.inspect("sky.nut");
            assert_eq!(
                json!([report["mean"], report["frames"], report["width"], report["bayer"]]),
                json!([mean, 2, 3, format.starts_with("bayer")]),
                "{format}"
            );
        }
    }

    #[test]
    fn every_frame_arrives_in_order_and_on_time() {
        let folder = TestFolder::new();
        let time = |tenths: u32| format!("2026-03-01T21:14:{:02}.{}00000Z", tenths / 10, tenths % 10);
        let start = "--set source.start=2026-03-01T21:14:00Z";
        for name in ["sky.mp4", "sky.mkv", "sky.avi", "sky.ts"] {
            folder.ffmpeg(&format!("{PATTERN} -c:v mpeg4 -bf 2 {name}"));
            assert_eq!(folder.inspect(name)["frames"], 40, "{name}");
            assert_eq!(
                folder.column(&format!("{name} {start}"), "time"),
                Vec::from_iter((0..40).map(time)),
                "{name}"
            );
            assert_eq!(folder.losses(name), (vec![], 40), "{name}");
        }
        // Matroska keeps the gap by default. The option that asks for that differs between FFmpeg's versions.
        folder.ffmpeg(&format!("{PATTERN} -vf select=not(between(n\\,5\\,11)) -c:v mpeg4 gapped.mkv"));
        for name in ["gap.mp4", "gap.mkv", "gap.avi"] {
            folder.ffmpeg(&format!("-i gapped.mkv -c copy {name}"));
            let expected = Vec::from_iter((0..5).chain(12..40).map(time));
            assert_eq!(folder.column(&format!("{name} {start}"), "time"), expected, "{name}");
        }
    }

    #[test]
    fn timestamps_that_restart_go_on_evenly() {
        let folder = TestFolder::new();
        let time = |tenths: u32| format!("2026-03-01T21:14:{:02}.{}00000Z", tenths / 10, tenths % 10);
        // FFmpeg takes a fall of more than a minute for a wrap.
        for (offset, codec) in [(0, "mpeg4"), (1000, "mpeg4"), (0, "mpeg2video -bf 2")] {
            let encode = |offset| {
                folder.ffmpeg(&format!("{PATTERN} -c:v {codec} -output_ts_offset {offset} -f mpegts -"))
            };
            fs::write(folder.path("joined.ts"), [encode(offset), encode(0)].concat()).unwrap();
            let times = folder.column("joined.ts --set source.start=2026-03-01T21:14:00Z", "time");
            assert_eq!(times, Vec::from_iter((0..80).map(time)), "{offset} {codec}");
        }
    }

    #[test]
    fn no_time_is_invented() {
        let folder = TestFolder::new();
        folder.ffmpeg(&format!("{PATTERN} -metadata creation_time=2026-03-01T21:14:00Z sky.mp4"));
        assert_eq!(folder.column("sky.mp4", "time"), [""; 40]);
        folder.ffmpeg(&format!("{PATTERN} cam_20260301_211400.mjpeg"));
        let times = folder.column("cam_20260301_211400.mjpeg", "time");
        assert_eq!(times[0], "2026-03-01T21:14:00.000000Z");
        assert_eq!(times[1..], [""; 39]);
    }

    #[test]
    #[cfg(unix)]
    fn a_name_is_only_a_name_and_a_playlist_leads_nowhere() {
        let folder = TestFolder::new();
        folder.ffmpeg(&format!("{PATTERN} sky.mkv"));
        for name in ["concat:comète [1] %03d.MKV", "sky%d.png"] {
            fs::copy(folder.path("sky.mkv"), folder.path(name)).unwrap();
            assert_eq!(folder.inspect(name)["frames"], 40);
        }
        fs::write(folder.path("list.mp4"), "ffconcat version 1.0\nfile sky.mkv\n").unwrap();
        assert_fails(&folder.skysift("inspect list.mp4"), 1, "can't open");
    }

    #[test]
    fn a_truncated_video_gives_its_whole_frames_and_then_says_so() {
        let folder = TestFolder::new();
        for (name, options) in [("sky.mp4", "-movflags faststart"), ("sky.mkv", ""), ("sky.avi", "")] {
            folder.ffmpeg(&format!("{PATTERN} -c:v mpeg4 -q:v 2 {options} {name}"));
            folder.edit(name, |bytes| bytes.truncate(bytes.len() / 2));
            let (lost, frames) = folder.losses(name);
            assert!(matches!(lost.len(), 1 | 2) && lost[0] + lost.len() == frames, "{name}: {lost:?}");
            assert!((15..25).contains(&frames), "{name}: {frames}");
        }
    }

    #[test]
    fn damage_is_unreadable_up_to_the_next_key_frame() {
        let folder = TestFolder::new();
        folder.ffmpeg(&format!("{PATTERN} -c:v mpeg4 -q:v 2 sky.mp4"));
        folder.edit("sky.mp4", |bytes| {
            let mut pictures = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(&[0, 0, 1, 0xb6]));
            let (start, end) = (pictures.nth(13).unwrap(), pictures.next().unwrap());
            bytes[start + 100..end].fill(0);
        });
        assert_eq!(folder.losses("sky.mp4"), ((13..20).collect(), 40));
    }

    #[test]
    fn a_stretch_that_the_container_lost_is_reported() {
        let folder = TestFolder::new();
        folder.ffmpeg(&format!("{PATTERN} -c:v mpeg4 -q:v 2 sky.mkv"));
        folder.edit("sky.mkv", |bytes| {
            let mut pictures = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(&[0, 0, 1, 0xb6]));
            let start = pictures.nth(23).unwrap();
            bytes[start - 7..start].fill(0);
        });
        assert_eq!(folder.losses("sky.mkv"), (vec![23], 34));
    }

    #[test]
    fn a_change_of_size_starts_a_sequence() {
        let folder = TestFolder::new();
        let parts = ["128x96", "64x48"].map(|size| folder.ffmpeg(&format!("{PATTERN} -s {size} -f mjpeg -")));
        fs::write(folder.path("sky.mjpeg"), parts.concat()).unwrap();
        let sequences = folder.column("sky.mjpeg", "sequence");
        assert!(sequences.len() == 80 && sequences[39] != sequences[40], "{sequences:?}");
    }

    #[test]
    fn a_frame_beyond_the_limit_is_refused() {
        let folder = TestFolder::new();
        fs::write(folder.path("huge.y4m"), "YUV4MPEG2 W30000 H30000 F25:1 Cmono\nFRAME\n").unwrap();
        assert_fails(&folder.skysift("inspect huge.y4m"), 1, "video");
    }

    #[test]
    fn the_movie_has_every_frame_with_a_ring_around_each_point() {
        let folder = TestFolder::new();
        let simulated = folder.skysift("simulate -o night --size 255x191 --frames 40 --movers 2 --snr 15");
        assert!(simulated.status.success(), "{simulated:?}");
        fs::write(folder.path("night/frames/a_broken.fits"), "SIMPLE").unwrap();
        folder.pipeline_with(MOVIE_SINK);
        for (max_size, bin, width, height) in [(256, 1.0, 256, 192), (255, 2.0, 128, 96)] {
            let run = "run movie.toml --device cpu -i night/frames -o out --overwrite";
            assert_fails(&folder.skysift(&format!("{run} --set video.max_size={max_size}")), 3, "a_broken");
            let movie = folder.ffmpeg("-i out/movie.mp4 -f rawvideo -pix_fmt rgb24 -");
            let frames: Vec<&[[u8; 3]]> = movie.as_chunks().0.chunks(width * height).collect();
            assert_eq!(movie.len(), 41 * width * height * 3);
            assert!(frames[0].as_flattened().iter().all(|&value| value < 8));
            let points = folder.table("out/points.csv");
            assert!(points.len() > 20);
            for point in points {
                let [frame, x, y] = ["frame", "x", "y"].map(|name| point[name].parse::<f64>().unwrap());
                let around = [(11.0, 0.0), (-11.0, 0.0), (0.0, 11.0), (0.0, -11.0)].map(|(dx, dy)| {
                    [(x, dx), (y, dy)]
                        .map(|(place, step)| ((place + 0.5) / bin - 0.5 + step).round() as isize as usize)
                });
                for [x, y] in around.into_iter().filter(|&[x, y]| x < width && y < height) {
                    let [red, green, _] = frames[frame as usize][y * width + x];
                    assert!(green > red.saturating_add(40), "{point:?}");
                }
            }
        }
        folder.skysift("run satellites --device cpu -i night/frames -o out --overwrite");
        assert!(!folder.path("out/movie.mp4").exists());

        fs::write(folder.path("out/movie.mp4"), "mine").unwrap();
        assert_fails(
            &folder.skysift("run movie.toml --device cpu -i night/frames -o out --overwrite"),
            1,
            "in the way",
        );
        folder.pipeline_with(&[MOVIE_SINK, MOVIE_SINK, "fps = 5"].concat());
        assert_fails(&folder.skysift("check movie.toml"), 2, "same files");
    }
}
