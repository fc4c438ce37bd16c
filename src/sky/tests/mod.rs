mod astap;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use serde::Deserialize;
use sofars::consts::DR2AS;
use sofars::vm::sepp;

use super::config::{SolvedFrameId, SuppliedSolution};
use super::propagation::{AstrometryWarning, EarthState};
use super::{Astrometry, Config};
use crate::core::frame::{
    Detection, FrameOrigin, FrameRecord, FrameStatus, Pose, Shape, SkyConditions, Track, TrackMethod,
    TrackPoint,
};
use crate::core::layout::ImageLayout;
use crate::core::wcs::{SkyDirection, Wcs, east_and_north, toward};
use crate::formats::fits::{SolutionFile, SolvedImage};
use crate::formats::fixtures::{fits_image, frames};
use crate::formats::{Hdu, ReadOptions};

const SHAPE: Shape = Shape { width: 400, height: 300 };
/// Arcseconds per pixel.
const SCALE: f64 = 2.0;
const STAR_SIGMA: f32 = 1.5;

/// What `testdata/generate_sky.py` writes.
#[derive(Deserialize)]
struct AstropyReference {
    headers: Vec<SyntheticHeader>,
    files: Vec<RealHeader>,
    cameras: Vec<FixedCamera>,
}

#[derive(Deserialize)]
struct SyntheticHeader {
    cards: Vec<String>,
    points: Vec<[f64; 4]>,
}

#[derive(Deserialize)]
struct RealHeader {
    file: PathBuf,
    hdu: u32,
    points: Vec<[f64; 4]>,
}

#[derive(Deserialize)]
struct FixedCamera {
    times: [Timestamp; 2],
    stars: [[f64; 2]; 2],
}

fn reference() -> AstropyReference {
    let path = std::env::var_os("SKYSIFT_SKY").unwrap_or("testdata/sky.json".into());
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn arcseconds(direction: SkyDirection, angles: [f64; 2]) -> f64 {
    DR2AS * sepp(&direction, &toward(angles))
}

/// Fails unless there are cases, and the worst is within `limit` arcseconds.
#[track_caller]
fn assert_within(limit: f64, cases: impl Iterator<Item = (f64, String)>) {
    let cases: Vec<_> = cases.collect();
    let (worst, name) = cases.iter().max_by(|a, b| a.0.abs().total_cmp(&b.0.abs())).unwrap();
    println!("the worst of {} is off by {worst:.1e} arcseconds", cases.len());
    assert!(*worst < limit, "{name}");
}

#[test]
fn headers_agree_with_astropy() {
    let worst = |wcs: &Wcs, points: &[[f64; 4]]| {
        let errors = points.iter().map(|&[x, y, ra, dec]| arcseconds(wcs.direction([x, y]), [ra, dec]));
        errors.max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap()
    };
    let AstropyReference { headers, files, .. } = reference();
    let made = headers.iter().map(|SyntheticHeader { cards, points }| {
        let file = fits_image(8, &[1, 1], &Vec::from_iter(cards.iter().map(String::as_str)), &[0]);
        (worst(&frames(&file).remove(0).metadata.wcs.unwrap().unwrap(), points), cards.join("\n"))
    });
    assert_within(1e-3, made);
    let real = files.iter().map(|RealHeader { file, hdu, points }| {
        let options = ReadOptions { hdu: Some(Hdu::Number(*hdu)), ..ReadOptions::default() };
        (worst(&SolutionFile::read(file, &options).unwrap().wcs, points), file.display().to_string())
    });
    if !files.is_empty() {
        assert_within(1e-3, real);
    }
}

#[test]
fn a_fixed_camera_turns_as_astropy_has_it() {
    let cameras = reference().cameras.into_iter().map(|FixedCamera { times, stars }| {
        let [then, later] = times.map(|time| EarthState::at(time).unwrap());
        (arcseconds(then.propagate(&toward(stars[0]), &later), stars[1]), format!("{times:?}"))
    });
    assert_within(0.01, cameras);
}

/// A plain solution whose reference point is at `reference`, with east along the columns.
fn wcs(reference: [f64; 2]) -> Wcs {
    let (centre, step) = ([0.01, 60.0], SCALE / 3600.0);
    Wcs {
        reference,
        sip: Default::default(),
        matrix: [[1.0, 0.0], [0.0, 1.0]],
        tpv: None,
        scales: [step; 2],
        zpn: None,
        centre: toward(centre),
        axes: east_and_north(centre),
        error: 0.0,
    }
}

fn time_of(frame: u64) -> Timestamp {
    Timestamp::constant(1_700_000_000, 0) + SignedDuration::from_secs(frame as i64)
}

/// A frame of a field that drifts one column each second.
fn record(index: u64, wcs: Option<Wcs>) -> FrameRecord {
    let wcs = wcs.map(|wcs| Ok(Arc::new(wcs)));
    let origin = FrameOrigin { index, time: Some(time_of(index)), wcs, ..FrameOrigin::default() };
    FrameRecord {
        layout: Some(ImageLayout::whole(SHAPE)),
        pose: Some(Pose::shifted(index as f64, 0.0)),
        conditions: Some(SkyConditions { star_sigma: STAR_SIGMA, ..SkyConditions::default() }),
        ..FrameRecord::new(origin, 0, FrameStatus::Ok)
    }
}

/// The true solution of that frame.
fn solution(frame: u64) -> Wcs {
    wcs([200.0 + frame as f64, 150.0])
}

fn observed(config: &Config, records: impl IntoIterator<Item = FrameRecord>) -> Astrometry {
    let mut astrometry = Astrometry::default().with_config(config);
    records.into_iter().for_each(|record| astrometry.observe(&record));
    astrometry
}

fn track(snr: f32, positions: impl IntoIterator<Item = (u64, [f32; 2])>) -> Track {
    let point = |(frame, [x, y]): (u64, [f32; 2])| {
        let detection = Detection { x, y, snr, ..Detection::default() };
        TrackPoint {
            frame,
            time: Some(time_of(frame)),
            detection,
            sky: None,
            exposure: Default::default(),
            errors: None,
        }
    };
    let points = positions.into_iter().map(point).collect();
    Track {
        id: 1,
        points,
        velocity: [0.0; 2],
        snr: 9.0,
        method: TrackMethod::Link,
        cutouts: Vec::new(),
        identity: Default::default(),
    }
}

/// How far a point of this frame is from the truth, and its stated error toward the east, in arcseconds.
fn errors(astrometry: &Astrometry, frame: u64) -> Result<[f64; 2], Option<AstrometryWarning>> {
    let mut track = track(1e3, [(frame, [100.0, 50.0])]);
    let warning = astrometry.locate(&mut track);
    let sky = track.points[0].sky.ok_or(warning)?;
    Ok([arcseconds(solution(frame).direction([100.0, 50.0]), [sky.ra, sky.dec]), sky.errors[0].into()])
}

#[track_caller]
fn assert_accurate(astrometry: &Astrometry, frame: u64) {
    let [actual, stated] = errors(astrometry, frame).unwrap();
    assert!(actual < 1e-4 && stated < 0.5, "{actual}, {stated}");
}

#[test]
fn a_solution_serves_the_frames_of_its_sequence_and_no_others() {
    let frames = (0..20).map(|index| FrameRecord {
        sequence: (index / 10) as u32,
        ..record(index, (index == 4).then(|| solution(4)))
    });
    let astrometry = observed(&Config::default(), frames);
    (0..10).for_each(|frame| assert_accurate(&astrometry, frame));
    assert_eq!(errors(&astrometry, 10), Err(Some(AstrometryWarning::OtherSequence)));
}

#[test]
fn a_repeated_wcs_has_the_drift_for_its_error_unless_it_is_carried() {
    let frames = || (0..10).map(|index| record(index, Some(solution(0))));
    let [actual, stated] = errors(&observed(&Config::default(), frames()), 9).unwrap();
    assert!((actual - 9.0 * SCALE).abs() < 1e-3 && (stated - actual).abs() < 0.01, "{actual}, {stated}");
    assert_accurate(&observed(&Config { carry_repeats: true, ..Config::default() }, frames()), 9);
}

#[test]
fn a_camera_that_holds_still_overrules_its_headers_only_when_told_to() {
    let frames = || {
        (0..10).map(|index| FrameRecord { pose: Some(Pose::default()), ..record(index, Some(solution(9))) })
    };
    // At 60 degrees the sky turns by half of 15 arcseconds in a second.
    let is_the_turn = |arcseconds: f64| (arcseconds / (9.0 * 7.52) - 1.0).abs() < 0.01;
    let [moved, stated] =
        errors(&observed(&Config { holds_still: true, ..Config::default() }, frames()), 9).unwrap();
    assert!(moved < 1e-4 && is_the_turn(stated), "{moved}, {stated}");
    let [moved, stated] =
        errors(&observed(&Config { fixed: Some(true), ..Config::default() }, frames()), 9).unwrap();
    assert!(is_the_turn(moved) && stated < 0.5, "{moved}, {stated}");
}

#[test]
fn a_supplied_solution_waits_for_its_frame_and_reaches_only_so_far() {
    let supplied = |frame_id, shape| Config {
        supplied: Some(SuppliedSolution { wcs: solution(5), shape, frame_id, image: SolvedImage::Stored }),
        ..Config::default()
    };
    let frames = || (0..400).map(|index| record(index, Some(wcs([0.0; 2]))));
    for frame_id in [SolvedFrameId::Frame(5), SolvedFrameId::Time(time_of(5))] {
        let astrometry = observed(&supplied(frame_id, None), frames());
        [0, 5, 300].into_iter().for_each(|frame| assert_accurate(&astrometry, frame));
        assert_eq!(errors(&astrometry, 399), Err(Some(AstrometryWarning::TooFar)));
    }
    let unseen = observed(&supplied(SolvedFrameId::Time(time_of(999)), None), frames());
    assert_eq!(errors(&unseen, 0), Err(Some(AstrometryWarning::SolvedFrameUnseen)));
    let binned =
        observed(&supplied(SolvedFrameId::Frame(5), Some(Shape { width: 200, height: 150 })), frames());
    assert_eq!(errors(&binned, 0), Err(Some(AstrometryWarning::OtherShape)));
}

#[test]
fn it_keeps_only_what_lies_past_the_horizon_and_the_solution_for_that() {
    for solved in [1, 1000] {
        let mut astrometry = Astrometry::default();
        for index in 0..200 {
            astrometry.observe(&record(index, (index % solved == 0).then(|| solution(index))));
            astrometry.drop_before(index.saturating_sub(10));
            assert!(astrometry.images.len() + astrometry.solutions.len() <= 22);
        }
        assert_accurate(&rmp_serde::from_slice(&rmp_serde::to_vec_named(&astrometry).unwrap()).unwrap(), 189);
    }
}

#[test]
fn the_stated_errors_are_the_true_ones_on_a_curved_track() {
    let astrometry = observed(&Config::default(), (0..300).map(|index| record(index, Some(solution(index)))));
    let mut random = rand_pcg::Pcg64::seed_from_u64(1);
    // The second shakes along the columns far more than its significance explains.
    for (snr, noise) in [(5.0, [0.424; 2]), (50.0, [0.6, 0.042])] {
        let position = |frame: u64| {
            let time = frame as f32;
            let [x, y] = noise.map(|noise: f32| noise * random.sample::<f32, _>(StandardNormal));
            (frame, [0.004 * time * time + x, 0.9 * time + y])
        };
        let mut track = track(snr, (0..300).filter(|frame| frame % 7 != 3).map(position));
        astrometry.locate(&mut track);
        let stated = track.points[100].sky.unwrap().errors;
        for (stated, noise) in stated.into_iter().zip(noise) {
            assert!((stated / (noise * SCALE as f32) - 1.0).abs() < 0.2, "{stated} for {noise} px");
        }
    }
}
