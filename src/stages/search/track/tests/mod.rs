//! The linker against synthetic streams of detections, over many seeds.

mod pieces;
mod sparse;
mod streaks;
mod stream;
mod video;

use self::stream::{DetectionStream, LinkingScore, StreamSpec, point};
use super::{Config, IndexedFrame, Linker};
use crate::core::frame::{Detection, FrameRecord, Track};
use crate::stages::common::motion::Speed;

const SEEDS: u64 = 20;

impl Linker {
    pub(super) fn index_and_push(&mut self, record: &FrameRecord) -> anyhow::Result<Vec<Track>> {
        self.push(record, IndexedFrame::of(record))
    }
}

/// The usual stream, with movers of this significance.
fn at_snr(snr: f64) -> StreamSpec {
    StreamSpec { snr, ..StreamSpec::default() }
}

fn slow_config() -> Config {
    Config { min_speed: Speed::Number(0.05), max_speed: Some(Speed::Number(10.0)), ..Config::default() }
}

fn score_edited(spec: &StreamSpec, config: &Config, edit: impl Fn(&mut FrameRecord)) -> LinkingScore {
    let mut score = LinkingScore::default();
    for seed in 0..SEEDS {
        let mut stream = DetectionStream::new(spec, seed);
        let tracks = stream.link(config, &edit);
        stream.score(&tracks, &mut score);
    }
    score
}

fn score(spec: &StreamSpec, config: &Config) -> LinkingScore {
    score_edited(spec, config, |_| ())
}

/// The tracks of one stream with the default options, and their score.
fn link_once(spec: &StreamSpec) -> (Vec<Track>, LinkingScore) {
    let (mut stream, mut score) = (DetectionStream::new(spec, 1), LinkingScore::default());
    let tracks = stream.link(&Config::default(), |_| ());
    stream.score(&tracks, &mut score);
    (tracks, score)
}

/// Frame times with jitter, and with a pause after every 25 frames.
fn uneven(frame: u64) -> f64 {
    frame as f64 + 0.4 * (frame as f64 * 2.4).sin() + (frame / 25 * 9) as f64
}

#[track_caller]
fn assert_clean(score: LinkingScore) {
    assert!(score.found * 100 >= score.movers * 95, "movers were missed: {score:?}");
    assert!(score.true_tracks * 100 <= score.matched * 103, "tracks are in pieces: {score:?}");
    assert!(score.stray_points * 4 <= score.true_tracks, "tracks hold chance points: {score:?}");
    assert_eq!(score.false_tracks, 0, "{score:?}");
}

#[test]
fn finds_faint_movers() {
    assert_clean(score(&StreamSpec::default(), &Config::default()));
}

#[test]
fn follows_movers_through_cloud_and_behind_stars() {
    let spec = StreamSpec { cloud: 0.45, hidden: 8, ..at_snr(6.0) };
    assert_clean(score(&spec, &Config::default()));
}

#[test]
fn bridges_the_long_gaps_of_slow_movers() {
    for hidden in [0, 26] {
        let spec = StreamSpec { speeds: 0.15..0.5, hidden, ..at_snr(6.0) };
        assert_clean(score(&spec, &slow_config()));
    }
}

#[test]
fn finds_objects_that_flash_in_every_other_frame() {
    assert_clean(score_edited(&at_snr(8.0), &Config::default(), |record| {
        record.detections.as_mut().unwrap().retain(|_| record.origin.index % 2 == 0);
    }));
}

#[test]
fn finds_fast_movers() {
    let spec = StreamSpec { speeds: 15.0..38.0, life: 17, ..StreamSpec::default() };
    assert_clean(score(&spec, &Config::default()));
}

#[test]
fn keeps_bright_movers_whole_and_ignores_their_glare() {
    let spec = StreamSpec { speeds: 0.6..0.8, movers: 4, ..at_snr(200.0) };
    assert_clean(score_edited(&spec, &slow_config(), |record| {
        let detections = record.detections.as_mut().unwrap();
        let bright = detections.iter().filter(|detection| detection.snr > 150.0);
        let ghosts: Vec<_> =
            bright.map(|&bright| Detection { x: bright.x + 5.0, snr: 6.0, ..bright }).collect();
        detections.extend(ghosts);
    }));
}

#[test]
fn follows_long_curves() {
    let spec = StreamSpec { turn: 0.005, life: 300, frames: 320, movers: 5, ..at_snr(20.0) };
    assert_clean(score(&spec, &Config::default()));
}

#[test]
fn keeps_crossing_tracks_apart() {
    let spec = StreamSpec { side: 128, clumps: 0, cosmic_rays: 0, frames: 70, ..at_snr(7.0) };
    assert_clean(score(&spec, &Config::default()));
}

#[test]
fn links_a_sequence_of_five_frames() {
    let score = score(&StreamSpec { frames: 5, life: 5, ..at_snr(10.0) }, &slow_config());
    assert!(score.found * 10 >= score.movers * 9 && score.false_tracks == 0, "{score:?}");
}

#[test]
fn noise_clutter_and_hot_pixels_make_no_track() {
    for (drift, jitter) in [(0.0, 0.0), (0.15, 0.3), (1.0, 0.3), (0.5, 3.0)] {
        let spec =
            StreamSpec { movers: 0, clumps: 60, hot_pixels: 20, drift, jitter, ..StreamSpec::default() };
        assert_clean(score(&spec, &Config::default()));
        assert_clean(score(&spec, &slow_config()));
    }
}

#[test]
fn a_long_night_on_a_large_sensor_makes_no_false_track() {
    let spec = StreamSpec { side: 2048, frames: 20_000, drift: 0.0, ..StreamSpec::default() };
    assert_clean(link_once(&spec).1);
}

#[test]
fn a_flood_hides_no_bright_mover() {
    let spec = StreamSpec { noise: 0.04, frames: 24, life: 24, movers: 3, ..at_snr(30.0) };
    let (_, score) = link_once(&spec);
    assert_eq!((score.found, score.false_tracks), (3, 0));
}

#[test]
fn a_swarm_is_linked_alike_on_any_number_of_threads() {
    let spec = StreamSpec { side: 2048, movers: 1500, frames: 70, ..at_snr(12.0) };
    let [alone, shared] = [1, 5].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let (tracks, score) = pool.install(|| link_once(&spec));
        assert_clean(score);
        format!("{tracks:?}")
    });
    assert!(alone == shared);
}

#[test]
fn geostationary_objects_are_told_from_hot_pixels() {
    let course = std::f64::consts::PI;
    let fixed = StreamSpec {
        drift: 2.0,
        speeds: 2.0..2.0001,
        courses: course..course + 1e-6,
        life: 120,
        ..StreamSpec::default()
    };
    assert_clean(score(&StreamSpec { snr: 7.0, ..fixed.clone() }, &Config::default()));
    // On a rigid mount, those that happen to sit on a pixel's centre are lost.
    let rigid = score(&StreamSpec { snr: 15.0, jitter: 0.0, ..fixed }, &Config::default());
    assert!(rigid.found * 10 >= rigid.movers * 9 && rigid.false_tracks == 0, "{rigid:?}");
}

#[test]
fn links_by_time_at_an_uneven_cadence() {
    assert_clean(score(&StreamSpec { time: uneven, ..StreamSpec::default() }, &Config::default()));
}

#[test]
fn poor_timestamps_break_no_track() {
    let timestamps: [fn(f64) -> Option<f64>; 7] = [
        |_| None,
        |_| Some(0.0),
        |time| Some(-time),
        |time| Some((0.98 + 0.04 * time).floor()),
        |time| Some((1.4 * time).floor()),
        |time| Some(0.5 * time - if time > 60.0 { 3600.0 } else { 0.0 }),
        |time| (time % 5.0 != 0.0).then_some(0.5 * time),
    ];
    for timestamp in timestamps {
        assert_clean(score(&StreamSpec { timestamp, ..StreamSpec::default() }, &Config::default()));
    }
}

#[test]
fn frames_that_were_not_searched_are_no_misses() {
    let config = Config { max_gap: 5, min_fill: 0.8, ..Config::default() };
    assert_clean(score_edited(&at_snr(10.0), &config, |record| {
        record.detections.take_if(|_| record.origin.index % 20 >= 12);
    }));
}

#[test]
fn stitches_the_pieces_of_a_track_that_clutter_broke() {
    let spec = StreamSpec { cloud: 0.45, hidden: 20, clumps: 200, speeds: 0.15..0.5, ..at_snr(6.0) };
    let score = score(&spec, &slow_config());
    assert!(score.true_tracks <= score.matched + 2 && score.false_tracks == 0, "{score:?}");
}

#[test]
fn reports_velocity_and_keeps_to_the_speed_range() {
    let spec = StreamSpec { movers: 1, speeds: 3.0..3.001, courses: 0.0..1e-6, ..at_snr(20.0) };
    let link = |min: &str, max: &str| {
        let config = Config {
            min_speed: Speed::Text(min.into()),
            max_speed: Some(Speed::Text(max.into())),
            ..Config::default()
        };
        DetectionStream::new(&spec, 1).link(&config, |_| ())
    };
    let [track] = &link("5 px/s", "7 px/s")[..] else { panic!("expected one track") };
    assert!((track.velocity[0] - 3.0).abs() < 0.02 && track.velocity[1].abs() < 0.02, "{:?}", track.velocity);
    assert!((track.snr - 160.0).abs() < 8.0, "{}", track.snr);
    assert!(link("6.5 px/s", "20 px/s").is_empty());
    assert!(link("1 px/s", "5.5 px/s").is_empty());
}

#[test]
fn a_speed_per_second_needs_times() {
    let config = Config { max_speed: Some(Speed::Text("8 px/s".into())), ..Config::default() };
    let run = |timestamp| {
        let mut stream = DetectionStream::new(&StreamSpec { timestamp, ..StreamSpec::default() }, 1);
        let mut linker = Linker::new(&config);
        (0..30)
            .try_for_each(|_| linker.index_and_push(&stream.record()).map(drop))
            .map(|()| linker.searched_speeds())
    };
    assert_eq!(run(|time| Some(0.5 * time)).unwrap(), Some([0.05, 4.0]));
    assert!(run(|_| None).unwrap_err().to_string().contains("max_speed needs frame times"));
}

#[test]
fn video_without_a_start_is_linked_by_its_elapsed_time() {
    let config = Config { max_speed: Some(Speed::Text("40 px/s".into())), ..Config::default() };
    assert_clean(score_edited(&StreamSpec { time: uneven, ..StreamSpec::default() }, &config, |record| {
        record.origin.elapsed = record.origin.time.take().map(|time| time.as_duration().as_secs_f64());
    }));
}

#[test]
fn points_have_the_time_of_their_row() {
    let spec = StreamSpec { movers: 1, ..at_snr(20.0) };
    let tracks =
        DetectionStream::new(&spec, 1).link(&Config::default(), |record| record.origin.row_time = 1e-4);
    for point in &tracks[0].points {
        let delay = point.time.unwrap().as_duration().as_secs_f64() - 0.5 * point.frame as f64;
        assert!((delay - 1e-4 * f64::from(point.detection.y)).abs() < 1e-6, "{point:?}");
    }
}

#[test]
fn nothing_is_linked_across_sequences() {
    let spec = StreamSpec { movers: 3, frames: 64, ..at_snr(10.0) };
    let tracks = DetectionStream::new(&spec, 1)
        .link(&Config::default(), |record| record.sequence = record.origin.index as u32 / 32);
    let halves =
        tracks.iter().map(|track| (track.points[0].frame / 32, track.points.last().unwrap().frame / 32));
    assert_eq!(halves.collect::<Vec<_>>(), [(0, 0), (0, 0), (0, 0), (1, 1), (1, 1), (1, 1)]);
}

#[test]
fn an_endless_object_is_reported_in_pieces_as_it_goes() {
    let spec = StreamSpec { movers: 1, frames: 10_500, life: 10_500, speeds: 3.0..4.0, ..at_snr(20.0) };
    let tracks = link_once(&spec).0;
    let lengths: Vec<usize> = tracks.iter().map(|track| track.points.len()).collect();
    assert!(matches!(lengths[..], [9990..=10_000, 400..=500]), "{lengths:?}");
}

/// How many tracks an object makes that is seen in 12 frames, with this start and step in pixels.
fn tracks_of_a_brief_object(config: &Config, [x, y]: [f32; 2], step: f32) -> usize {
    let tracks = DetectionStream::new(&StreamSpec::still_and_empty(), 1).link(config, |record| {
        let age = record.origin.index.checked_sub(20).filter(|&age| age < 12);
        let seen = |age| point(x + step * age as f32, y, 12.0);
        record.detections.as_mut().unwrap().extend(age.map(seen));
    });
    tracks.len()
}

#[test]
fn only_an_object_that_creeps_must_travel_far() {
    let far = Config { min_travel: 40.0, ..Config::default() };
    let count = |config, step| tracks_of_a_brief_object(config, [100.0, 100.0], step);
    assert_eq!([count(&Config::default(), 1.0), count(&far, 1.0), count(&far, 3.0)], [1, 0, 1]);
}

#[test]
fn absurd_detections_are_ignored() {
    assert_clean(score_edited(&StreamSpec::default(), &Config::default(), |record| {
        for value in [f32::NAN, f32::INFINITY, f32::MAX, -1.0, 0.0] {
            let valid = point(9.0, 9.0, 5.0);
            let absurd = [
                Detection { x: value, ..valid },
                Detection { snr: value, ..valid },
                Detection { reach: [value, 0.0], ..valid },
            ];
            record.detections.as_mut().unwrap().extend(absurd);
        }
    }));
}
