//! Objects of each shape, searched for on each back end under PSFs of each shape.

use rand::SeedableRng;
use rand_distr::{Distribution, StandardNormal};
use rand_pcg::Pcg64;

use crate::core::frame::{Detection, Shape};
use crate::stages::harness::testing::on_both_back_ends;
use crate::stages::harness::{TestCase, TestDevice};

const SHAPE: Shape = Shape { width: 267, height: 221 };
const SKY: f32 = 500.0;
const NOISE: f32 = 10.0;
/// One star lies in each square of this side, well away from its corners.
const STAR_SPACING: f32 = 66.0;
const EARLIER_FRAMES: u64 = 10;
/// The difference image's noise, with that many frames in the template.
const DIFFERENCE_NOISE: f32 = 10.5;
/// Where objects are put: near a corner of the stars' squares.
const PLACE: [f32; 2] = [131.3, 132.6];

on_both_back_ends!(
    a_ring_is_one_detection_and_a_cosmic_ray_is_none,
    a_point_keeps_its_place_beside_a_brighter_one,
    a_very_wide_point_source_is_one_detection,
    a_comet_too_faint_for_the_psf_is_one_detection,
    a_fireball_is_one_detection_that_gains_as_it_swells,
);

/// A source's light at a distance from its centre.
type RadialProfile<'a> = &'a dyn Fn(f32) -> f32;

fn gaussian(sigma: f32) -> impl Fn(f32) -> f32 {
    move |distance| (-0.5 * (distance / sigma).powi(2)).exp()
}

fn image(value: impl Fn([f32; 2]) -> f32) -> Vec<f32> {
    (0..SHAPE.pixels())
        .map(|pixel| value([pixel % SHAPE.width, pixel / SHAPE.width].map(|n| n as f32)))
        .collect()
}

fn object(profile: RadialProfile) -> Vec<f32> {
    image(|[x, y]| profile((x - PLACE[0]).hypot(y - PLACE[1])))
}

/// An object whose own matched filter gives it this significance.
fn object_of_snr(profile: RadialProfile, snr: f32) -> Vec<f32> {
    let pixels = object(profile);
    let height = snr * DIFFERENCE_NOISE / pixels.iter().map(|pixel| pixel * pixel).sum::<f32>().sqrt();
    pixels.into_iter().map(|pixel| height * pixel).collect()
}

/// The detections in a frame that has `extra` on top of the stars of those before it.
fn detections(device: &dyn TestDevice, psf: RadialProfile, extra: &[f32]) -> Vec<Detection> {
    let stars = image(|position| {
        let [column, row] = position.map(|part| (part / STAR_SPACING).floor());
        let hash = |salt: f32| ((column * 1.7 + row * 7.3 + salt).sin() * 437.5).rem_euclid(1.0);
        let offset = |axis: usize| position[axis] % STAR_SPACING - 28.0 - 10.0 * hash(axis as f32);
        (400.0 + 1200.0 * hash(2.0)) * psf(offset(0).hypot(offset(1)))
    });
    let frame = |seed: u64| {
        let draws = StandardNormal.sample_iter(Pcg64::seed_from_u64(seed));
        let share = f32::from(seed == EARLIER_FRAMES);
        let light = stars.iter().zip(extra).map(|(star, extra)| SKY + star + share * extra);
        light.zip(draws).map(|(light, draw): (_, f32)| light + NOISE * draw).collect()
    };
    let stages =
        ["type = 'shift'", "type = 'whiten'", "type = 'detect', threshold = 5"].map(Into::into).into();
    let case = TestCase { stages, shape: SHAPE, frames: (0..=EARLIER_FRAMES).map(frame).collect() };
    device.run(&case).unwrap().pop().unwrap().detections.unwrap()
}

/// The only detection, which must lie within `distance` of the object.
fn only(found: &[Detection], distance: f32) -> Detection {
    assert!(
        found.len() == 1 && found[0].distance_to(PLACE) < distance && found[0].length() == 0.0,
        "{found:?}"
    );
    found[0]
}

fn assert_near(found: f32, expected: f32, share: f32) {
    assert!((found / expected - 1.0).abs() < share, "{found} for {expected}");
}

fn a_ring_is_one_detection_and_a_cosmic_ray_is_none(device: &dyn TestDevice) {
    let ring = |distance: f32| gaussian(1.3)(distance - 5.0);
    let mut extra = object_of_snr(&ring, 40.0);
    let flux = extra.iter().sum();
    extra[66 * SHAPE.width + 66] += 3000.0;
    let found = only(&detections(device, &ring, &extra), 0.4);
    // The best Gaussian filter would give 30.
    assert_near(found.snr, 40.0, 0.15);
    assert_near(found.flux, flux, 0.12);
    assert_eq!(found.size, 0.0);
}

fn a_point_keeps_its_place_beside_a_brighter_one(device: &dyn TestDevice) {
    let (psf, faint) = (gaussian(1.3), object_of_snr(&gaussian(1.3), 10.0));
    let bright = image(|[x, y]| 500.0 * psf((x - PLACE[0] - 9.0).hypot(y - PLACE[1] - 6.0)));
    let found = detections(device, &psf, &Vec::from_iter(faint.iter().zip(bright).map(|(a, b)| a + b)));
    assert!(found.len() == 2 && found[1].length() == 0.0, "{found:?}");
    only(&found[..1], 0.6);
}

fn a_very_wide_point_source_is_one_detection(device: &dyn TestDevice) {
    let extra = object_of_snr(&gaussian(7.5), 25.0);
    let found = only(&detections(device, &gaussian(7.5), &extra), 1.5);
    assert_near(found.snr, 25.0, 0.25);
    assert_near(found.flux, extra.iter().sum(), 0.2);
    assert_eq!(found.size, 0.0);
}

fn a_comet_too_faint_for_the_psf_is_one_detection(device: &dyn TestDevice) {
    // The PSF's own filter gives it 4.8 sigma.
    let extra = object_of_snr(&gaussian(7.0), 13.0);
    let found = only(&detections(device, &gaussian(1.3), &extra), 2.0);
    assert_near(found.snr, 13.0, 0.3);
    assert_near(found.size, 7.0, 0.25);
    assert_near(found.flux, extra.iter().sum(), 0.35);
}

fn a_fireball_is_one_detection_that_gains_as_it_swells(device: &dyn TestDevice) {
    let mut before = Detection::default();
    for radius in [5.0f32, 12.0, 24.0] {
        let extra = object(&|distance| 2000.0 * (radius / distance).powi(4).min(1.0));
        let found = only(&detections(device, &gaussian(1.3), &extra), (radius / 8.0).max(1.0));
        assert_near(found.size, 0.8 * radius, 0.25);
        // The wings of the largest fill the frame, so they are in part its sky and its noise.
        let (tolerance, gain) = if radius > 20.0 { (0.35, 1.0) } else { (0.25, 1.5) };
        assert_near(found.flux, extra.iter().sum(), tolerance);
        assert!(found.snr > gain * before.snr, "{found:?} after {before:?}");
        before = found;
    }
}
