//! A night's folder of a meteor station, with its FF files and all that lies beside them.

use std::fs;
use std::ops::Range;

use tempfile::TempDir;

use crate::common::{
    CPU, Daemon, Device, Exit, Image, Night, assert_same_tables, on_each_device, skysift, unit,
};

const WIDTH: usize = 192;
const HEIGHT: usize = 144;
const FRAMES_PER_FILE: usize = 64;
/// The second file is stamped 0.1 s before the first one ends. Those between it and the third were not kept.
const STARTS: [&str; 3] = ["211400_050_0000000", "211402_510_0000064", "211551_130_0002880"];
/// The frames, the first place and the velocity of each meteor. The first goes on into the second file.
const METEORS: [(Range<usize>, [f32; 2], [f32; 2]); 2] =
    [(57..70, [30.0, 20.0], [7.0, 5.0]), (150..158, [160.0, 30.0], [-4.0, 8.0])];

/// The video, in 8 bits and with a noise of 2.
fn video() -> Vec<Vec<u8>> {
    let size = format!("--size {WIDTH}x{HEIGHT} --frames {}", STARTS.len() * FRAMES_PER_FILE);
    let images = Night::simulate(&format!("{size} --movers 0 --drift 0 --jitter 0")).images();
    let mut sorted = images[0].pixels.clone();
    sorted.sort_by(f32::total_cmp);
    let (sky, noise) = (sorted[sorted.len() / 2], sorted[sorted.len() / 2] - sorted[sorted.len() / 6]);
    let frame = |(frame, image): (usize, &Image)| {
        let pixel = |(index, value): (usize, &f32)| {
            let place = [(index % WIDTH) as f32, (index / WIDTH) as f32];
            (30.0 + 2.0 * (value - sky) / noise + meteor_light(frame, place)).round() as u8
        };
        image.pixels.iter().enumerate().map(pixel).collect()
    };
    images.iter().enumerate().map(frame).collect()
}

fn meteor_light(frame: usize, place: [f32; 2]) -> f32 {
    METEORS.iter().find(|(frames, ..)| frames.contains(&frame)).map_or(0.0, |(frames, first, velocity)| {
        let offset = |axis: usize| place[axis] - first[axis] - velocity[axis] * (frame - frames.start) as f32;
        60.0 * (-(offset(0).powi(2) + offset(1).powi(2)) / 3.0).exp()
    })
}

fn ff_file(frames: &[Vec<u8>]) -> Vec<u8> {
    let statistics = |pixel: usize| {
        let values = frames.iter().map(|frame| usize::from(frame[pixel]));
        let (frame, maximum) = values.clone().enumerate().max_by_key(|&(_, value)| value).unwrap();
        [maximum, frame, (values.sum::<usize>() - maximum) / (frames.len() - 1), 2]
    };
    let pixels = Vec::from_iter((0..WIDTH * HEIGHT).map(statistics));
    let count = frames.len().to_string();
    let mut bytes =
        unit(&[("SIMPLE", "T"), ("BITPIX", "8"), ("NAXIS", "0"), ("NFRAMES", &count), ("FPS", "25.0")], &[]);
    let [width, height] = [WIDTH, HEIGHT].map(|length| length.to_string());
    for (image, name) in ["'MAXPIXEL'", "'MAXFRAME'", "'AVEPIXEL'", "'STDPIXEL'"].into_iter().enumerate() {
        let shape = [("BITPIX", "8"), ("NAXIS", "2"), ("NAXIS1", &*width), ("NAXIS2", &*height)];
        let cards = [&[("XTENSION", "'IMAGE'")][..], &shape, &[("EXTNAME", name)]].concat();
        bytes.extend(unit(&cards, &Vec::from_iter(pixels.iter().map(|pixel| pixel[image] as u8))));
    }
    bytes
}

fn night_folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    for (start, frames) in STARTS.iter().zip(video().chunks(FRAMES_PER_FILE)) {
        write(&format!("FF_XX0001_20260301_{start}.fits"), &ff_file(frames));
        write(&format!("FR_XX0001_20260301_{start}.bin"), b"other");
    }
    (0..8).for_each(|plot| write(&format!("XX0001_20260301_180000_123456_plot{plot}.png"), b"other"));
    for name in ["XX0001_20260301_180000_123456_timelapse.mp4", "mask.bmp", "platepar_cmn2010.cal"] {
        write(name, b"other");
    }
    folder
}

fn each_meteor_is_one_track_with_its_times(device: Device) {
    let night = night_folder();
    let results = device.run("meteors", night.path());
    assert!(!results.exit.log.contains("WARN"), "{}", results.exit.log);
    assert_eq!(results.statuses(), ["ok"; 3 * FRAMES_PER_FILE]);
    let frames = results.table("frames.csv");
    let times = frames.column::<String>("time");
    for (frame, time) in [(0, "14:00.07"), (63, "14:02.59"), (64, "14:02.53"), (191, "15:53.67")] {
        assert_eq!(times[frame], format!("2026-03-01T21:{time}0000Z"));
    }
    assert!(frames.column::<u32>("stars").iter().all(|&stars| stars >= 5));
    // The maxima that are only noise are no detections.
    let detections = results.table("detections.csv").len();
    assert!(detections < frames.len(), "{detections}");

    let tracks = results.table("tracks.csv").numbers(["first_frame", "last_frame", "vx", "vy"]);
    assert_eq!(tracks.len(), METEORS.len(), "{tracks:?}");
    for ([first, last, vx, vy], (frames, _, velocity)) in tracks.into_iter().zip(METEORS) {
        assert_eq!(first as usize..last as usize + 1, frames);
        assert!((vx as f32 - velocity[0]).hypot(vy as f32 - velocity[1]) < 0.1, "{vx}, {vy}");
    }
}

on_each_device!(each_meteor_is_one_track_with_its_times);

#[test]
fn a_batch_and_a_daemon_give_the_tables_of_a_run() {
    let (night, outputs) = (night_folder(), TempDir::new().unwrap());
    let run = CPU.run("meteors", night.path());
    let [batch, watched] = ["batch", "watched"].map(|name| outputs.path().join(name));

    let mut command = skysift(&["batch", "meteors", "--device", CPU.0]);
    Exit::expect(0, command.arg("--input").arg(night.path()).arg("--output").arg(&batch));
    assert_same_tables(&batch.join("top-level"), run.path());

    let daemon = Daemon::start(&mut CPU.daemon("meteors", night.path(), &watched));
    daemon.wait_for_frames(3 * FRAMES_PER_FILE);
    daemon.stop();
    assert_same_tables(&watched, run.path());
}
