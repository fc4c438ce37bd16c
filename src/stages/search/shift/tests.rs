//! Registers small drawn nights on each back end, and compares the poses with the truth.

use std::f64::consts::PI;

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64;

use crate::core::frame::{FrameRecord, FrameStatus, Shape};
use crate::stages::common::motion::{Vector, advance, between, length};
use crate::stages::harness::testing::on_both_back_ends;
use crate::stages::harness::{TestCase, TestDevice};

const SHAPE: Shape = Shape { width: 243, height: 203 };
const CENTRE: Vector = [121.0, 101.0];
const NOISE: f64 = 10.0;
const SHIFT: &str = "type = 'shift'";
const FIXED: &str = "type = 'shift', fixed_camera = true, mask_hot_pixels = false";
const WHITEN: &str = "type = 'whiten'";

on_both_back_ends!(
    a_turn_of_any_size_keeps_the_sequence_and_its_history,
    three_frames_register_however_they_are_turned,
    stars_are_followed_among_far_more_defects,
    defects_of_several_pixels_are_subtracted_and_a_followed_object_is_not,
    bad_lines_and_dark_borders_are_blanked_and_no_others,
    single_hot_pixels_blank_no_more_than_themselves,
    a_star_under_a_hot_pixel_is_no_part_of_it,
    a_few_sharp_stars_on_a_steady_mount_are_stars,
    stars_that_are_clipped_unevenly_do_not_widen_the_psf,
    a_sky_that_the_black_level_clips_keeps_its_pixels,
    sharp_targets_that_are_held_on_a_pixel_are_no_defects,
    stars_of_any_shape_are_followed,
    three_stars_are_followed_among_as_many_movers,
    a_few_stars_are_replaced_before_they_leave_the_frame,
    sharp_stars_and_a_followed_object_are_not_blanked,
    cloud_with_only_defects_is_blind_however_long_it_lasts,
    a_lasting_haze_is_accepted_within_the_sequence,
    a_fixed_camera_follows_stars_only_once_they_move,
    a_fixed_camera_is_followed_for_as_long_as_it_shakes,
    a_fixed_camera_follows_its_stars_and_not_its_lamps,
    a_fixed_camera_is_searched_without_stars,
);

/// The light of a source of unit peak at an offset from it. It is zero beyond 24 pixels.
type Profile = fn(Vector) -> f64;

fn gaussian(distance: f64, sigma: f64) -> f64 {
    (-0.5 * (distance / sigma).powi(2)).exp()
}

const ROUND: Profile = |offset| gaussian(length(offset), 1.3);
const SHARP: Profile = |offset| gaussian(length(offset), 0.5);
const TRAILED: Profile =
    |[x, y]| gaussian(((0.8 * x + 0.6 * y).abs() - 15.0).max(0.0).hypot(0.8 * y - 0.6 * x), 1.3);
const RING: Profile = |offset| gaussian(length(offset) - 5.0, 1.3);
const WIDE: Profile = |offset| gaussian(length(offset), 6.5);
const TAILED_PIXEL: Profile = |[x, y]| if x == 0.0 && (0.0..3.0).contains(&y) { 0.3f64.powf(y) } else { 0.0 };
const INTERPOLATED_PIXEL: Profile =
    |offset| offset.map(|part| (1.0 - 0.5 * part.abs()).max(0.0)).iter().product();
const CLUSTER: Profile = |[x, y]| f64::from((0.0..2.0).contains(&x) && (0.0..2.0).contains(&y));

/// How the field lies in a frame: its shift, and its rotation in radians.
#[derive(Clone, Copy, Default)]
struct Pointing(Vector, f64);

impl Pointing {
    fn place(self, star: Vector) -> Vector {
        let ((sin, cos), [x, y]) = (self.1.sin_cos(), between(CENTRE, star));
        [CENTRE[0] + self.0[0] + cos * x - sin * y, CENTRE[1] + self.0[1] + sin * x + cos * y]
    }
}

fn drifting(step: Vector, frames: usize) -> Vec<Pointing> {
    (0..frames).map(|frame| Pointing(step.map(|part| part * frame as f64), 0.0)).collect()
}

/// Sources of one profile, each with its position and its peak.
#[derive(Clone)]
struct Lights(Profile, Vec<(Vector, f64)>);

impl Lights {
    /// About `count` of them lie in a frame.
    fn scattered(profile: Profile, count: usize, seed: u64) -> Self {
        let mut random = Pcg64::seed_from_u64(seed);
        let light = |_| {
            ([(); 2].map(|()| random.random_range(-100.0..340.0)), 150.0 / random.random_range(0.05..1.0))
        };
        Self(profile, (0..4 * count).map(light).collect())
    }

    fn mapped(&self, change: impl Fn(Vector, f64) -> (Vector, f64)) -> Self {
        Self(self.0, self.1.iter().map(|&(position, peak)| change(position, peak)).collect())
    }

    fn defects(profile: Profile, count: usize) -> Self {
        Self::scattered(profile, count, 7).mapped(|position, peak| (position.map(f64::round), 3.0 * peak))
    }

    fn draw(&self, pixels: &mut [f64]) {
        let reach = if (self.0)([4.0, 3.0]) > 0.01 { 24.0 } else { 6.0 };
        let near =
            |centre: f64, length: usize| (centre - reach) as usize..((centre + reach) as usize).min(length);
        for &(position, peak) in &self.1 {
            for (x, y) in near(position[1], SHAPE.height)
                .flat_map(|y| near(position[0], SHAPE.width).map(move |x| (x, y)))
            {
                pixels[y * SHAPE.width + x] += peak * (self.0)(between(position, [x as f64, y as f64]));
            }
        }
    }
}

/// The frames of `stars` at each pointing and with each frame's transparency, with `fixed` lights on the sensor.
fn night(
    stars: &Lights,
    pointings: &[Pointing],
    clear: impl Fn(usize) -> f64,
    fixed: &[Lights],
) -> Vec<Vec<f32>> {
    let mut sensor = vec![500.0; SHAPE.pixels()];
    fixed.iter().for_each(|lights| lights.draw(&mut sensor));
    let frame = |(frame, pointing): (usize, &Pointing)| {
        let (mut pixels, mut random) = (sensor.clone(), Pcg64::seed_from_u64(frame as u64));
        stars.mapped(|position, peak| (pointing.place(position), peak * clear(frame))).draw(&mut pixels);
        pixels
            .into_iter()
            .map(|pixel| (pixel + NOISE * random.sample::<f64, _>(StandardNormal)) as f32)
            .collect()
    };
    pointings.iter().enumerate().map(frame).collect()
}

fn run(device: &dyn TestDevice, stages: &[&str], frames: Vec<Vec<f32>>) -> Vec<FrameRecord> {
    let stages = stages.iter().map(|&options| options.into()).collect();
    device.run(&TestCase { stages, shape: SHAPE, frames }).unwrap()
}

/// Checks that each frame is searched in the first sequence, and takes a star near a corner back to its place.
#[track_caller]
fn assert_registered(records: &[FrameRecord], pointings: &[Pointing], limit: f64) {
    assert_eq!(records.len(), pointings.len());
    for (record, pointing) in records.iter().zip(pointings) {
        let (frame, star) = (record.origin.index, [50.0, 160.0]);
        assert_eq!(
            (record.status, record.sequence),
            (FrameStatus::Ok, 0),
            "{frame}: {:?}",
            record.origin.reason
        );
        let [x, y] = pointing.place(star);
        let error = length(between(record.pose.unwrap().to_stars(x, y), star));
        assert!(error < limit, "frame {frame} is off by {error}");
    }
}

fn image(record: &FrameRecord) -> &[f32] {
    record.image.as_ref().unwrap().pixels()
}

fn a_turn_of_any_size_keeps_the_sequence_and_its_history(device: &dyn TestDevice) {
    let (stars, hot) = (Lights::scattered(ROUND, 60, 1), Lights::defects(TAILED_PIXEL, 60));
    for (first_turned, angle) in [(10, PI + 0.01), (3, PI), (9, 1.0)] {
        let mut pointings = drifting([0.3, -0.2], 13);
        pointings[first_turned..].iter_mut().for_each(|pointing| *pointing = Pointing([9.3, -14.4], angle));
        let records =
            run(device, &[SHIFT, WHITEN], night(&stars, &pointings, |_| 1.0, std::slice::from_ref(&hot)));
        assert_registered(&records, &pointings, 0.15);
        // Stars that were not subtracted would leave over a thousand such residuals.
        for record in &records {
            let (pixels, frame) = (image(record), record.origin.index);
            let known = pixels.iter().filter(|pixel| !pixel.is_nan()).count();
            let residuals = |margin: usize| {
                let rows = pixels.chunks(SHAPE.width).take(SHAPE.height - margin).skip(margin);
                let inner = rows.flat_map(|row| &row[margin..SHAPE.width - margin]);
                inner.filter(|&&pixel| f64::from(pixel).abs() > 8.0 * NOISE).count()
            };
            // A turned history ends within the frame, and cuts through stars there.
            let [all, inner] = [0, 20].map(residuals);
            assert!(known > SHAPE.pixels() * 2 / 3 && all < 150 && inner < 40, "{frame}: {all}, {inner}");
        }
    }
}

fn three_frames_register_however_they_are_turned(device: &dyn TestDevice) {
    let pointings = [Pointing::default(), Pointing([21.5, -8.2], 0.1), Pointing([-12.0, 17.7], -2.9)];
    let frames = night(&Lights::scattered(ROUND, 50, 2), &pointings, |_| 1.0, &[]);
    assert_registered(&run(device, &[SHIFT, WHITEN], frames), &pointings, 0.15);
}

fn stars_are_followed_among_far_more_defects(device: &dyn TestDevice) {
    let (stars, pointings) = (Lights::scattered(ROUND, 20, 3), drifting([1.6, 0.9], 8));
    for defects in [Lights::defects(TAILED_PIXEL, 600), Lights::defects(INTERPOLATED_PIXEL, 100)] {
        assert_registered(
            &run(device, &[SHIFT], night(&stars, &pointings, |_| 1.0, &[defects])),
            &pointings,
            0.3,
        );
    }
}

fn defects_of_several_pixels_are_subtracted_and_a_followed_object_is_not(device: &dyn TestDevice) {
    let (stars, pointings) = (Lights::scattered(ROUND, 20, 3), drifting([1.6, 0.9], 8));
    let object = Lights(ROUND, vec![([120.0, 100.0], 600.0)]);
    let expected = night(&stars, &pointings, |_| 1.0, std::slice::from_ref(&object)).remove(4);
    for profile in [TAILED_PIXEL, INTERPOLATED_PIXEL, CLUSTER] {
        let frames = night(&stars, &pointings, |_| 1.0, &[object.clone(), Lights::defects(profile, 40)]);
        let changed = |pixels: &[f32]| {
            pixels.iter().zip(&expected).filter(|&(a, b)| f64::from(a - b).abs() > 4.0 * NOISE).count()
        };
        let before = changed(&frames[4]);
        let record = run(device, &[SHIFT], frames).remove(4);
        // A defect that lies on a bright star may be missed.
        assert!(
            before > 80 && 10 * changed(image(&record)) < before,
            "{} of {before}",
            changed(image(&record))
        );
        let peak = 100 * SHAPE.width + 120;
        assert_eq!(image(&record)[peak], expected[peak]);
    }
}

fn bad_lines_and_dark_borders_are_blanked_and_no_others(device: &dyn TestDevice) {
    let response = |pixel: usize| match (pixel % SHAPE.width, pixel / SHAPE.width) {
        (_, ..2) | (240.., _) => 0.3,
        (9, _) | (60, 90..) | (150..152, 30..) | (100 | 102 | 204, _) => 1.2,
        (200, _) | (_, 120) => 0.8,
        _ => 1.0,
    };
    for (profile, count) in [(ROUND, 40), (WIDE, 14)] {
        let pointings = drifting([0.2, 0.1], 4);
        let mut frames = night(&Lights::scattered(profile, count, 4), &pointings, |_| 1.0, &[]);
        for frame in &mut frames {
            frame.iter_mut().enumerate().for_each(|(pixel, value)| *value *= response(pixel));
        }
        let records = run(device, &[SHIFT], frames);
        assert_registered(&records, &pointings, 0.3);
        let pixels = || image(&records[3]).iter().enumerate();
        let kept = pixels().filter(|&(pixel, value)| response(pixel) != 1.0 && !value.is_nan()).count();
        let lost = pixels().filter(|&(pixel, value)| response(pixel) == 1.0 && value.is_nan()).count();
        // A star on a bad line may pass for a defect.
        assert!(kept < 30 && lost < 120, "{count} stars: {kept} kept and {lost} lost");
    }
}

fn single_hot_pixels_blank_no_more_than_themselves(device: &dyn TestDevice) {
    let hot = Lights::defects(|offset| f64::from(offset == [0.0; 2]), 200);
    let frames = night(
        &Lights::scattered(ROUND, 150, 3),
        &drifting([0.1, 0.0], 8),
        |_| 1.0,
        std::slice::from_ref(&hot),
    );
    let record = run(device, &[SHIFT], frames).remove(7);
    let blanks = (0..).zip(image(&record)).filter(|(_, pixel)| pixel.is_nan());
    let places = blanks.map(|(index, _)| [index % SHAPE.width, index / SHAPE.width].map(|part| part as f64));
    let others = places.filter(|place| hot.1.iter().all(|(at, _)| at != place)).count();
    assert!(others < 10, "{others}");
}

fn a_star_under_a_hot_pixel_is_no_part_of_it(device: &dyn TestDevice) {
    let stars = Lights::scattered(ROUND, 30, 3);
    let hot = Lights(TAILED_PIXEL, stars.1[..40].to_vec()).mapped(|at, _| (at.map(f64::round), 8000.0));
    let mut pointings = drifting([0.0; 2], 9);
    pointings[8].0 = [5.0, 0.0];
    let record = run(device, &[SHIFT], night(&stars, &pointings, |_| 1.0, &[hot])).remove(8);
    let darkest = image(&record).iter().copied().fold(f32::MAX, f32::min);
    assert!(f64::from(darkest) > 500.0 - 6.0 * NOISE, "{darkest}");
}

fn a_few_sharp_stars_on_a_steady_mount_are_stars(device: &dyn TestDevice) {
    let (stars, pointings) = (Lights::scattered(SHARP, 10, 5), drifting([0.0; 2], 6));
    let stars = stars.mapped(|position, peak| (position, 10.0 * peak));
    for hot_pixels in [0, 300] {
        let frames = night(&stars, &pointings, |_| 1.0, &[Lights::defects(TAILED_PIXEL, hot_pixels)]);
        let records = run(device, &[SHIFT], frames);
        assert_registered(&records, &pointings, 0.1);
        assert!(records.iter().all(|record| record.conditions.unwrap().stars >= 4), "{hot_pixels}");
    }
}

fn stars_that_are_clipped_unevenly_do_not_widen_the_psf(device: &dyn TestDevice) {
    let stars = Lights::scattered(ROUND, 40, 6);
    let stars = stars.mapped(|position, peak| (position, if peak > 600.0 { 1e5 } else { peak }));
    let mut frames = night(&stars, &drifting([0.5, 0.0], 3), |_| 1.0, &[]);
    // As after a flat.
    let clipped = |(index, pixel): (usize, &mut f32)| *pixel = pixel.min(5000.0 + 0.003 * index as f32);
    frames.iter_mut().for_each(|frame| frame.iter_mut().enumerate().for_each(clipped));
    let sigma = run(device, &[SHIFT], frames)[0].conditions.unwrap().measured_star_sigma.unwrap();
    assert!((sigma - 1.3).abs() < 0.1, "{sigma}");
}

fn a_sky_that_the_black_level_clips_keeps_its_pixels(device: &dyn TestDevice) {
    let mut frames = night(&Lights::scattered(ROUND, 30, 1), &drifting([0.5, 0.2], 8), |_| 1.0, &[]);
    frames.iter_mut().flatten().for_each(|pixel| *pixel = (*pixel - 505.0).round().max(0.0));
    let record = run(device, &[SHIFT], frames).remove(7);
    let blanks = image(&record).iter().filter(|pixel| pixel.is_nan()).count();
    assert!(blanks < 20, "{blanks}");
}

fn sharp_targets_that_are_held_on_a_pixel_are_no_defects(device: &dyn TestDevice) {
    let profile: Profile = |offset| gaussian(length(offset), 0.85);
    let targets = Lights(profile, (1..7).map(|n| ([35.0 * f64::from(n), 100.0], 600.0)).collect());
    let frames = night(&Lights::scattered(profile, 40, 1), &drifting([3.1, 1.2], 8), |_| 1.0, &[targets]);
    let row = |pixels: &[f32]| pixels[100 * SHAPE.width..][..SHAPE.width].to_vec();
    let expected = row(&frames[7]);
    assert_eq!(row(image(&run(device, &[SHIFT], frames)[7])), expected);
}

fn stars_of_any_shape_are_followed(device: &dyn TestDevice) {
    for (profile, count, step) in [
        (TRAILED, 25, [24.0, 18.0]),
        (RING, 40, [7.3, 0.4]),
        (WIDE, 14, [2.2, -9.4]),
        (SHARP, 60, [0.37, 0.21]),
    ] {
        let (pointings, hot) = (drifting(step, 4), Lights::defects(TAILED_PIXEL, 30));
        let frames = night(&Lights::scattered(profile, count, 4), &pointings, |_| 1.0, &[hot]);
        assert_registered(&run(device, &[SHIFT], frames), &pointings, 0.3);
    }
}

fn three_stars_are_followed_among_as_many_movers(device: &dyn TestDevice) {
    let stars = Lights(ROUND, vec![([40.0, 150.0], 400.0), ([120.0, 40.0], 900.0), ([190.0, 130.0], 300.0)]);
    let movers = [([60.0, 50.0], [0.0, 2.5]), ([110.0, 170.0], [2.8, -1.0]), ([200.0, 60.0], [-2.0, 1.0])];
    let pointings = drifting([0.8, 0.4], 24);
    let mut frames = night(&stars, &pointings, |_| 1.0, &[]);
    for (index, frame) in frames.iter_mut().enumerate() {
        let mut light = vec![0.0; SHAPE.pixels()];
        Lights(ROUND, movers.map(|(start, step)| (advance(start, step, index as f64), 500.0)).into())
            .draw(&mut light);
        frame.iter_mut().zip(light).for_each(|(pixel, light)| *pixel += light as f32);
    }
    // The movers have not yet left the stars' patches in the second frame.
    assert_registered(&run(device, &[SHIFT], frames)[2..], &pointings[2..], 0.3);
}

fn a_few_stars_are_replaced_before_they_leave_the_frame(device: &dyn TestDevice) {
    let star = |n: u32| ([20.0 + 41.0 * f64::from(n), 25.0 + f64::from(n * n * 37 % 150)], 500.0);
    let (stars, pointings) = (Lights(ROUND, (0..16).map(star).collect()), drifting([-5.0, 0.0], 70));
    assert_registered(&run(device, &[SHIFT], night(&stars, &pointings, |_| 1.0, &[])), &pointings, 0.3);
}

fn sharp_stars_and_a_followed_object_are_not_blanked(device: &dyn TestDevice) {
    let hot = Lights(TAILED_PIXEL, vec![([60.0, 70.0], 3000.0)]);
    let object = Lights(ROUND, vec![([120.0, 100.0], 600.0)]);
    let sharp = Lights::scattered(SHARP, 40, 5).mapped(|position, peak| (position, 4.0 * peak));
    for (stars, step) in [(sharp, [0.0; 2]), (Lights::scattered(TRAILED, 15, 5), [16.0, 12.0])] {
        let records =
            run(device, &[SHIFT], night(&stars, &drifting(step, 6), |_| 1.0, &[hot.clone(), object.clone()]));
        let blanks = (0..).zip(image(&records[5])).filter(|(_, pixel)| pixel.is_nan());
        let blanks: Vec<_> = blanks.map(|(index, _)| [index % SHAPE.width, index / SHAPE.width]).collect();
        let is_spared =
            |&(centre, _): &(Vector, f64)| !blanks.contains(&centre.map(|part| part.round() as usize));
        assert!(blanks.contains(&[60, 70]) && blanks.len() < 8, "{blanks:?}");
        assert!(stars.1.iter().chain(&object.1).all(is_spared), "{blanks:?}");
    }
}

fn cloud_with_only_defects_is_blind_however_long_it_lasts(device: &dyn TestDevice) {
    let defects = [
        Lights::defects(TAILED_PIXEL, 500),
        Lights::scattered(INTERPOLATED_PIXEL, 20, 8).mapped(|at, peak| (at.map(f64::round), peak)),
    ];
    let frames = night(
        &Lights::scattered(ROUND, 40, 6),
        &drifting([0.5, 0.0], 12),
        |frame| f64::from(frame >= 8),
        &defects,
    );
    for record in run(device, &[SHIFT, "type = 'whiten', history = 4"], frames) {
        let (conditions, reason) = (record.conditions.unwrap(), record.origin.reason.as_deref());
        if record.origin.index < 8 {
            assert_eq!((record.status, reason), (FrameStatus::Blind, Some("no star is seen")));
            assert_eq!((conditions.stars, conditions.measured_star_sigma), (0, None));
        } else {
            assert_eq!((record.status, reason), (FrameStatus::Ok, None));
            assert!(conditions.stars > 10 && (conditions.measured_star_sigma.unwrap() - 1.3).abs() < 0.15);
        }
    }
}

fn a_lasting_haze_is_accepted_within_the_sequence(device: &dyn TestDevice) {
    let stars = Lights::scattered(ROUND, 40, 6).mapped(|position, peak| (position, 5.0 * peak));
    let frames = night(&stars, &drifting([0.5, 0.0], 20), |frame| if frame < 8 { 1.0 } else { 0.2 }, &[]);
    for (frame, record) in run(device, &[SHIFT], frames).iter().enumerate() {
        assert_eq!(
            (record.status == FrameStatus::Blind, record.sequence),
            ((8..17).contains(&frame), 0),
            "{frame}"
        );
        let transparency = record.conditions.unwrap().transparency.unwrap();
        assert!((transparency - if frame < 8 { 1.0 } else { 0.2 }).abs() < 0.02, "{frame}: {transparency}");
    }
}

fn a_fixed_camera_follows_stars_only_once_they_move(device: &dyn TestDevice) {
    let mut pointings = drifting([0.004, 0.0], 14);
    pointings[10..]
        .copy_from_slice(&[[2.5, -1.0], [-3.1, 4.2], [6.3, -5.5], [0.2, 0.1]].map(|at| Pointing(at, 0.0)));
    let records =
        run(device, &[FIXED, WHITEN], night(&Lights::scattered(ROUND, 30, 1), &pointings, |_| 1.0, &[]));
    assert_registered(&records, &pointings, 0.1);
    assert!(records[..10].iter().all(|record| record.pose.unwrap().dx == 0.0));
}

fn a_fixed_camera_is_followed_for_as_long_as_it_shakes(device: &dyn TestDevice) {
    let shaken = |frame: usize| Pointing([0.4 * (frame % 2) as f64 + f64::from(frame > 1), 0.0], 0.0);
    let pointings = Vec::from_iter((0..280).map(shaken));
    let records = run(device, &[FIXED], night(&Lights::scattered(ROUND, 30, 1), &pointings, |_| 1.0, &[]));
    for pair in records[8..].windows(2) {
        let step = pair[1].pose.unwrap().dx - pair[0].pose.unwrap().dx;
        assert!((step.abs() - 0.4).abs() < 0.1, "{}: {step}", pair[1].origin.index);
    }
}

fn a_fixed_camera_follows_its_stars_and_not_its_lamps(device: &dyn TestDevice) {
    let lamps = Lights::scattered(ROUND, 60, 9).mapped(|position, peak| (position, 5.0 * peak));
    let frames = night(&Lights::scattered(ROUND, 30, 1), &drifting([0.5, 0.2], 12), |_| 1.0, &[lamps]);
    let records = run(device, &[FIXED], frames);
    let [first, last] = [0, 11].map(|frame| records[frame].pose.unwrap());
    assert!(
        length(between([last.dx - first.dx, last.dy - first.dy], [5.5, 2.2])) < 0.15,
        "{first:?}, {last:?}"
    );
}

fn a_fixed_camera_is_searched_without_stars(device: &dyn TestDevice) {
    let horizon = Lights(ROUND, (1..12).map(|n| ([20.3 * f64::from(n), 180.0], 900.0)).collect());
    let stars = Lights::scattered(ROUND, 30, 1);
    for clear_frames in [0, 9] {
        let clear = |frame| f64::from(frame < clear_frames);
        let frames = night(
            &stars,
            &drifting([0.0; 2], 22),
            clear,
            &[horizon.clone()][..usize::from(clear_frames == 0)],
        );
        for (frame, record) in run(device, &[FIXED], frames).iter().enumerate() {
            let conditions = record.conditions.unwrap();
            assert_eq!(record.status, FrameStatus::Ok);
            assert_eq!(
                [conditions.stars > 0, conditions.measured_star_sigma.is_some()],
                [frame < clear_frames; 2]
            );
        }
    }
}
