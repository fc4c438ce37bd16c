//! The public API, held against the command.

#[path = "../../examples/search_in_memory.rs"]
#[expect(dead_code, reason = "its `main` only picks the device and the output")]
mod example;

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use rayon::prelude::*;
use skysift::{Error, Event, Frame, FrameResult, Pipeline, Search, Status, Track};

use crate::common::{CPU, Device, Image, Night, TESTDATA, list, on_each_device, wait_for};

on_each_device!(
    the_example_finds_the_tracks_that_run_finds,
    every_result_is_that_of_run,
    images_are_those_of_the_sink
);

const HALF_A_SECOND: Duration = Duration::from_millis(500);

fn chosen(device: Device) -> skysift::Device {
    if device == CPU { skysift::Device::Cpu } else { skysift::Device::Cuda(0) }
}

fn on_cpu(name: &str, overrides: &[&str]) -> Pipeline {
    Pipeline::built_in(name, overrides).unwrap().device(skysift::Device::Cpu)
}

fn testdata() -> Vec<Image> {
    list(TESTDATA).iter().map(Image::read).collect()
}

fn undated(image: &Image) -> Frame<'_> {
    Frame::from_f32(image.width, image.height, &image.pixels)
}

fn time(text: &str) -> SystemTime {
    text.parse::<Timestamp>().unwrap().try_into().unwrap()
}

fn start_of(image: &Image) -> SystemTime {
    time(&format!("{}Z", image.date.as_ref().unwrap()))
}

/// Pushes the frames, and finishes.
fn results<'a>(
    mut search: Search,
    frames: impl IntoIterator<Item = Frame<'a>>,
) -> (Vec<FrameResult>, Vec<Track>) {
    frames.into_iter().for_each(|frame| search.push(frame).unwrap());
    search.finish().unwrap();
    let (mut frames, mut tracks) = (Vec::new(), Vec::new());
    for event in search.events() {
        match event {
            Event::Frame(frame) => frames.push(frame),
            Event::Track(track) => tracks.push(track),
            other => panic!("{other:?}"),
        }
    }
    (frames, tracks)
}

fn the_example_finds_the_tracks_that_run_finds(device: Device) {
    let mut printed = Vec::new();
    example::observe(chosen(device), &mut printed).unwrap();

    let mut camera = example::Camera::default();
    let night = Night::of((0..example::FRAMES).map(|number| Image {
        pixels: camera.expose().into_iter().map(f32::from).collect(),
        date: Some(format!("2026-03-01T22:00:{:04.1}", f64::from(number) / 2.0)),
        ..Image::filled(example::WIDTH, example::HEIGHT, 0.0)
    }));
    let tracks = device.run("satellites --set track.max_speed=10", night.frames()).table("tracks.csv");
    let expected = tracks.numbers(["track", "points", "vx", "vy", "snr"]).concat();
    let cells = str::from_utf8(&printed).unwrap().lines().skip(1).flat_map(|line| line.split(','));
    let found: Vec<f64> = cells.map(|cell| cell.parse().unwrap()).collect();
    // The files hold floats, which the history rounds otherwise than the camera's whole numbers.
    let agree = found.iter().zip(&expected).all(|(found, expected)| (found / expected - 1.0).abs() < 1e-3);
    assert!(agree && found.len() == expected.len(), "{found:?} against {expected:?}");
    let mut velocities =
        Vec::from_iter(tracks.numbers(["vx", "vy"]).iter().map(|v| v.map(|v| (v * 2.0).round() / 2.0)));
    velocities.sort_by(|a, b| a[0].total_cmp(&b[0]));
    assert_eq!(velocities, [[-1.5, -2.0], [3.0, 1.0]]);
}

fn every_result_is_that_of_run(device: Device) {
    let overrides = ["calibrate.crop=[4,2,120,108]", "source.time_offset=7", "source.row_time=0.001"];
    let run = device.run(&format!("satellites --set {}", overrides.join(" --set ")), TESTDATA);
    let images = testdata();
    let counts = Vec::from_iter(
        images.iter().map(|image| Vec::from_iter(image.pixels.iter().map(|&pixel| pixel as u16))),
    );
    let frames = images.iter().zip(&counts).map(|(image, counts)| {
        Frame::from_u16(image.width, image.height, counts).started_at(start_of(image)).exposure(HALF_A_SECOND)
    });
    let pipeline = Pipeline::built_in("satellites", &overrides).unwrap().device(chosen(device));
    let (frames, tracks) = results(pipeline.start().unwrap(), frames);

    let assert_column = |table: &str, name: &str, values: Vec<f64>, decimals: usize| {
        let rounded = values.iter().map(|value| format!("{value:.decimals$}").parse::<f64>().unwrap());
        assert_eq!(run.table(table).column::<f64>(name), Vec::from_iter(rounded), "{name} in {table}");
    };
    assert_column("frames.csv", "dy", frames.iter().map(|frame| frame.shift.unwrap()[1]).collect(), 4);
    assert_column("frames.csv", "noise", frames.iter().map(|frame| frame.noise.unwrap().into()).collect(), 4);
    let detections = || frames.iter().flat_map(|frame| &frame.detections);
    assert_column("detections.csv", "x", detections().map(|found| found.x.into()).collect(), 3);
    assert_column("detections.csv", "snr", detections().map(|found| found.snr.into()).collect(), 2);
    assert_eq!(tracks.len(), 2);
    assert_column("tracks.csv", "vx", tracks.iter().map(|track| track.velocity.unwrap()[0]).collect(), 4);
    let points = || tracks.iter().flat_map(|track| &track.points);
    assert_column("points.csv", "frame", points().map(|point| point.frame as f64).collect(), 0);
    assert_column("points.csv", "y", points().map(|point| point.detection.y.into()).collect(), 3);
    assert_eq!(frames[1].time, Some(time("2026-01-17T22:00:07.75Z")));
    for (point, written) in points().zip(run.table("points.csv").column::<String>("time")) {
        let [earlier, later] =
            [point.time.unwrap().min(time(&written)), point.time.unwrap().max(time(&written))];
        assert!(later.duration_since(earlier).unwrap() <= Duration::from_micros(1));
    }
    assert!(frames.iter().all(|frame| frame.status == Status::Ok && frame.image.is_none()));
}

fn images_are_those_of_the_sink(device: Device) {
    let night = Night::of(testdata().into_iter().take(5).map(|image| Image { date: None, ..image }));
    let run = device.run("whiten --set source.bayer=true", night.frames());
    let folder = tempfile::tempdir().unwrap();
    let output = format!("output.path={}", folder.path().display());
    let pipeline = Pipeline::built_in("whiten", &["source.bayer=true", &output]).unwrap();
    let search = pipeline.device(chosen(device)).images(true).start().unwrap();
    let (frames, _) = results(search, night.images().iter().map(undated));
    let (image, written) =
        (frames[4].image.as_ref().unwrap(), Image::read(run.path().join("frames/f4.fits")));
    assert_eq!((image.width, image.height), (written.width, written.height));
    assert!(image.pixels.iter().zip(&written.pixels).all(|(a, b)| a == b || (a.is_nan() && b.is_nan())));
    assert_eq!(frames[4].time, None);
    assert!(list(&folder).is_empty());
}

#[test]
fn results_come_while_the_search_is_open() {
    let (mut search, mut done) = (on_cpu("satellites", &[]).start().unwrap(), 0);
    testdata().iter().for_each(|image| search.push(undated(image)).unwrap());
    wait_for("every frame's result", || {
        done += search.events().count();
        (done == 12).then_some(())
    });
    search.finish().unwrap();
    assert!(matches!(Vec::from_iter(search.events())[..], [Event::Track(_), Event::Track(_)]));
}

#[test]
fn searches_run_side_by_side_in_the_global_pool() {
    let (pipeline, images) = (on_cpu("satellites", &[]), testdata());
    let search = |threads| {
        results(pipeline.clone().threads(threads % 3).start().unwrap(), images.iter().map(undated)).1
    };
    let found: Vec<_> = (0..=rayon::current_num_threads()).into_par_iter().map(search).collect();
    assert!(found.iter().all(|tracks| tracks.len() == 2 && *tracks == found[0]));
}

#[test]
fn a_bad_pipeline_or_device_is_an_error_that_names_its_cause() {
    for (refused, cause) in [
        (Pipeline::built_in("satelites", &[]), "did you mean `satellites`?"),
        (Pipeline::built_in("pipelines/whiten.toml", &[]), "no such built-in pipeline"),
        (Pipeline::built_in("whiten", &["whiten.history=1"]), "from 2 to 64"),
        (Pipeline::built_in("whiten", &["calibrate.dark=absent.fits"]), "absent.fits"),
        (Pipeline::from_toml("", &[]), "there are no stages"),
        (
            Pipeline::from_toml("[[stage]]\ntype = 'shift'\nanchor = 9", &[]),
            "pipeline:3: `shift` has no option",
        ),
    ] {
        assert!(matches!(&refused, Err(Error::Pipeline(text)) if text.contains(cause)), "{refused:?}");
    }
    let refused = on_cpu("whiten", &[]).device(skysift::Device::Cuda(usize::MAX)).start();
    assert!(matches!(&refused, Err(Error::Device(text)) if text.contains("can't use cuda:")), "{refused:?}");
}

#[test]
fn a_bad_frame_is_refused_and_the_search_goes_on() {
    let mut search = on_cpu("satellites", &["calibrate.crop=[0,0,128,112]"]).start().unwrap();
    let images = testdata();
    for (frame, cause) in [
        (Frame::from_u16(3, 2, &[0; 5]), "3x2 can't have 5 pixels"),
        (Frame::from_u16(usize::MAX, 2, &[]), "can't have 0 pixels"),
        (Frame::from_f32(0, 0, &[]), "no pixels"),
        (Frame::from_f32(2, 2, &[0.0; 4]), "`calibrate` can't take frames of 2x2"),
        (
            undated(&images[0]).started_at(SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 50)),
            "off the calendar",
        ),
        (undated(&images[0]).wcs("OBJECT  = 'Ω'"), "no WCS"),
    ] {
        let refused = search.push(frame);
        assert!(matches!(&refused, Err(Error::Frame(text)) if text.contains(cause)), "{refused:?}");
    }
    let (frames, tracks) = results(search, images.iter().map(undated));
    assert_eq!((frames.len(), frames[0].frame, tracks.len()), (12, 0, 2));
}

#[test]
fn a_frames_wcs_puts_its_points_on_the_sky() {
    let header = "CTYPE1  = 'RA---TAN'\nCTYPE2  = 'DEC--TAN'\nCRVAL1  = 80\nCRVAL2  = 0\n\
                  CRPIX1  = 1\nCRPIX2  = 1\nCDELT1  = 0.0001\nCDELT2  = 0.0002";
    let images = testdata();
    let frames = images.iter().map(|image| undated(image).wcs(header));
    let (_, tracks) = results(on_cpu("satellites", &[]).start().unwrap(), frames);
    assert_eq!(tracks.len(), 2);
    for point in tracks.iter().flat_map(|track| &track.points) {
        let ([ra, dec], [x, y]) =
            (point.ra_dec.unwrap(), [point.detection.x, point.detection.y].map(f64::from));
        assert!(
            (ra - 80.0 - 1e-4 * x).hypot(dec - 2e-4 * y) < 1e-6 && point.ra_dec_errors.is_some(),
            "{point:?}"
        );
    }
}

#[test]
fn frames_with_nothing_to_see_get_a_status() {
    for (side, value) in [(1, 1.0), (3, f32::MAX), (40, f32::NAN), (40, f32::INFINITY)] {
        let image = Image::filled(side, side, value);
        let frame = undated(&image).started_at(SystemTime::UNIX_EPOCH).exposure(Duration::MAX);
        let (frames, tracks) = results(on_cpu("satellites", &[]).start().unwrap(), [frame; 4]);
        assert_eq!(Vec::from_iter(frames.iter().map(|frame| frame.status)), [Status::Blind; 4], "{side}");
        assert!(tracks.is_empty());
    }
}

#[test]
fn a_failure_ends_the_search_and_keeps_its_results() {
    let pipeline =
        Pipeline::from_toml("[[stage]]\ntype = 'paths'\nfrom = [0, 0]\nto = [3, 3]\ncost = 'value'", &[]);
    let mut search = pipeline.unwrap().device(skysift::Device::Cpu).start().unwrap();
    search.push(Frame::from_f32(4, 4, &[1.0; 16])).unwrap();
    let failure = (0..10_000).find_map(|_| search.push(Frame::from_f32(4, 4, &[-1.0; 16])).err()).unwrap();
    assert!(matches!(&failure, Error::Ended(text) if text.contains("can't use frame 1")), "{failure:?}");
    assert_eq!(search.finish(), Err(failure));
    assert_eq!(search.events().count(), 1);
}

#[test]
fn a_finished_search_takes_no_more() {
    fn moves_between_threads<T: Send + Sync>(value: T) -> T {
        value
    }
    let mut search = moves_between_threads(moves_between_threads(on_cpu("whiten", &[])).start().unwrap());
    assert_eq!((search.finish(), search.finish()), (Ok(()), Ok(())));
    assert!(matches!(search.push(Frame::from_u16(1, 1, &[0])), Err(Error::Ended(_))));
}
