use std::f64::consts::TAU;

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64;
use sofars::vm::{pdp, pn, ppsp};

use super::stars::ImageStar;
use super::*;
use crate::core::frame::{Detection, Shape};
use crate::core::wcs::{east_and_north, ra_dec, toward};
use crate::formats::ReadOptions;
use crate::formats::fits::{SolutionFile, solution_file};
use crate::formats::fixtures::saved;
use crate::stages::common::motion::distance_squared;

const SHAPE: Shape = Shape { width: 900, height: 700 };
const ZERO_POINT: f64 = 15.0;
/// Magnitudes that are lost at the corners.
const VIGNETTING: f64 = 0.7;
const CENTROID_ERROR: f64 = 0.1;

/// A camera whose axis is off the centre, and whose lowest row is near the horizon.
struct TestCamera {
    centre: [f64; 2],
    /// Degrees along a column.
    field: f64,
    /// The distance from the axis at an angle.
    projection: fn(f64) -> f64,
    parity: f64,
}

impl TestCamera {
    /// Its brightest stars, each with its direction.
    fn stars(&self, count: usize, random: &mut Pcg64) -> Vec<(ImageStar, SkyDirection)> {
        let (axis, [east, north]) = (toward(self.centre), east_and_north(self.centre));
        let (half, tilt) = (0.5 * self.field.to_radians(), (85.0 - 0.5 * self.field).max(0.0).to_radians());
        let (zenith, focal_length) =
            (pn(&ppsp(&axis, tilt.tan(), &north)).1, 350.0 / (self.projection)(half));
        let listed = StarCatalogue::embedded().brightest(
            SkyCone { centre: axis, radius: (1.7 * half).min(1.55) },
            4 * count,
            None,
        );
        let seen = listed.unwrap().into_iter().filter_map(|CatalogueStar { direction, magnitude }| {
            let height = pdp(&direction, &zenith);
            let refracted = pn(&ppsp(&direction, 2.8e-4 / height, &zenith)).1;
            let [x, y] = [east, north].map(|toward| pdp(&toward, &refracted));
            let scale = focal_length * (self.projection)(sepp(&axis, &refracted)) / x.hypot(y);
            let mut noise = || random.sample::<f64, _>(StandardNormal);
            let position = [465.0 + self.parity * scale * x, 340.0 - scale * y]
                .map(|part| part + CENTROID_ERROR * noise());
            let lost = VIGNETTING * distance_squared(position, SHAPE.centre())
                / distance_squared([0.0; 2], SHAPE.centre());
            let flux = 10f64.powf(0.4 * (ZERO_POINT - f64::from(magnitude) - lost + 0.15 * noise()));
            (height > 0.06 && SHAPE.holds(position)).then_some((star(position, flux), direction))
        });
        seen.take(count).collect()
    }
}

fn star(position: [f64; 2], flux: f64) -> ImageStar {
    ImageStar {
        position,
        variance: CENTROID_ERROR.powi(2),
        flux,
        significance: 100.0,
        core_flux: 0.9 * flux,
        is_saturated: false,
    }
}

fn anywhere(random: &mut Pcg64) -> [f64; 2] {
    [SHAPE.width, SHAPE.height].map(|length| random.random_range(0.0..length as f64 - 1.0))
}

fn solved(mut stars: Vec<ImageStar>) -> Result<PlateSolution> {
    stars.sort_by(|a, b| b.flux.total_cmp(&a.flux));
    solve(&ImageStars { shape: SHAPE, stars, sigma: 1.2 }, &FieldHints::default(), None)
}

#[test]
fn lenses_from_five_degrees_to_a_fisheye_are_solved_blind_and_saved_as_they_are() {
    let cameras = [
        // The emptiest part of the sky.
        (TestCamera { centre: [192.9, 27.1], field: 4.5, projection: f64::tan, parity: 1.0 }, true),
        (TestCamera { centre: [0.0, 88.0], field: 20.0, projection: f64::tan, parity: -1.0 }, true),
        (TestCamera { centre: [270.0, -30.0], field: 75.0, projection: f64::tan, parity: 1.0 }, false),
        (
            TestCamera {
                centre: [83.0, 5.0],
                field: 180.0,
                projection: |angle| (0.5 * angle).sin(),
                parity: -1.0,
            },
            false,
        ),
    ];
    let mut random = Pcg64::seed_from_u64(1);
    for (camera, is_narrow) in cameras {
        let truth = camera.stars(150, &mut random);
        let mut stars = Vec::from_iter(truth.iter().map(|(star, _)| *star));
        // One in eight is no star.
        stars.extend(truth.iter().step_by(8).map(|(like, _)| star(anywhere(&mut random), like.flux)));
        let solution = solved(stars).unwrap();
        let file = saved(&solution_file(&solution, None, None));
        let read = SolutionFile::read(file.path(), &ReadOptions::default()).unwrap();
        assert_eq!((read.shape, read.wcs.zpn.is_none()), (Some(SHAPE), is_narrow), "{}", camera.field);
        let mut squares = 0.0;
        for (ImageStar { position, .. }, direction) in &truth {
            assert!(DR2AS * sepp(&read.wcs.direction(*position), &solution.wcs.direction(*position)) < 1e-3);
            squares += (DR2AS * sepp(&read.wcs.direction(*position), direction)
                / read.wcs.scale_at(*position))
            .powi(2);
        }
        let pixels = (squares / truth.len() as f64).sqrt();
        assert!(
            pixels < 2.0 * CENTROID_ERROR && 10 * solution.stars as usize > 9 * truth.len(),
            "{}: {pixels}, {}",
            camera.field,
            solution.stars
        );
        assert!(
            solution.wcs.error < 1.5 * CENTROID_ERROR * read.wcs.scale_at(SHAPE.centre()),
            "{}",
            camera.field
        );
    }
}

#[test]
fn the_zero_point_follows_vignetting() {
    let camera = TestCamera { centre: [300.0, 40.0], field: 15.0, projection: f64::tan, parity: 1.0 };
    let stars = camera.stars(400, &mut Pcg64::seed_from_u64(2));
    let zero_point = solved(stars.into_iter().map(|(star, _)| star).collect()).unwrap().zero_point.unwrap();
    let at = |[x, y]: [f32; 2]| {
        zero_point.magnitude(&Detection { x, y, flux: 100.0, ..Detection::default() }, 0.0)
    };
    let [centre, corner] = [[450.0, 350.0], [0.0; 2]].map(|position| at(position).unwrap());
    assert!((f64::from(centre.value) - (ZERO_POINT - 5.0)).abs() < 0.05, "{centre:?}");
    assert!((f64::from(centre.value - corner.value) - VIGNETTING).abs() < 0.15, "{corner:?}");
    assert!((centre.error - 0.15).abs() < 0.03 && centre.band.as_str() == "G", "{centre:?}");
}

#[test]
fn fields_of_random_stars_are_refused_though_they_hold_clusters_or_a_true_quad() {
    let mut random = Pcg64::seed_from_u64(3);
    for (field, count) in [12, 30, 80, 200, 500, 12, 30, 80, 200].into_iter().enumerate() {
        let mut stars =
            Vec::from_iter((1..=count).map(|rank| star(anywhere(&mut random), 1e3 / f64::from(rank))));
        if field % 2 == 1 {
            stars
                .iter_mut()
                .step_by(2)
                .for_each(|star| star.position = star.position.map(|part| 300.0 + 0.1 * part));
        }
        if field >= 5 {
            let camera = TestCamera {
                centre: [40.0 * field as f64, 20.0],
                field: 30.0,
                projection: f64::tan,
                parity: 1.0,
            };
            stars.extend(
                camera
                    .stars(5, &mut random)
                    .into_iter()
                    .map(|(seen, _)| star(seen.position, 1e3 + seen.flux)),
            );
        }
        let refusal = solved(stars).map(|solution| ra_dec(&solution.wcs.centre)).unwrap_err().to_string();
        assert!(refusal.contains("match none of the built-in"), "{refusal}");
    }
}

#[test]
fn a_false_match_reaches_odds_of_n_at_most_once_in_n() {
    const TRIALS: usize = 100;
    let mut random = Pcg64::seed_from_u64(4);
    let camera = TestCamera { centre: [100.0, -10.0], field: 30.0, projection: f64::tan, parity: 1.0 };
    let true_stars = camera.stars(4, &mut random);
    let listed = StarCatalogue::embedded()
        .brightest(SkyCone { centre: true_stars[0].1, radius: 0.7 }, 200, None)
        .unwrap();
    let quad: [_; 4] = std::array::from_fn(|rank| (rank, true_stars[rank].1));
    let passes = |stars: Vec<ImageStar>, odds: f64| {
        let image = ImageStars { shape: SHAPE, stars, sigma: 1.2 };
        let lens =
            LensModel::of_quad(&image, &quad.map(|(seen, direction)| image.pair(seen, direction, 0.25)))
                .unwrap();
        StarMatcher { image: &image, listed: &listed }.verify(lens, &quad, odds.ln()).is_some()
    };
    let mut at_random = |_: &usize| {
        let others = (0..200).map(|_| star(anywhere(&mut random), 1.0));
        passes(true_stars.iter().map(|(star, _)| *star).chain(others).collect(), 20.0)
    };
    assert!((0..TRIALS).filter(&mut at_random).count() <= TRIALS / 20);
    assert!(passes(camera.stars(200, &mut random).into_iter().map(|(star, _)| star).collect(), 1e15));
}

#[test]
fn stars_of_any_width_are_measured_on_a_sloping_sky_and_hot_pixels_are_not() {
    let (shape, mut random) = (Shape { width: 240, height: 180 }, Pcg64::seed_from_u64(5));
    for sigma in [0.7, 1.5, 4.0] {
        let truth = Vec::from_iter((0..12).map(|n| {
            let position = [n % 4, n / 4].map(|step| 30.0 + 58.0 * f64::from(step) + random.random::<f64>());
            (position, 4e3 * sigma * f64::from(20 - n))
        }));
        let mut pixels = Vec::from_iter((0..shape.pixels()).map(|pixel| {
            let at = [pixel % shape.width, pixel / shape.width].map(|part| part as f64);
            let light = |&(position, flux): &([f64; 2], f64)| {
                flux / (TAU * sigma * sigma) * (-0.5 * distance_squared(at, position) / (sigma * sigma)).exp()
            };
            (500.0
                + 0.1 * at[0]
                + truth.iter().map(light).sum::<f64>()
                + 5.0 * random.sample::<f64, _>(StandardNormal)) as f32
        }));
        (0..20).for_each(|n| pixels[59 * shape.width + 10 + 11 * n] += 3e4);
        // These lie in the stars' apertures.
        let beside = |[x, y]: [f64; 2]| (y + 4.0 * sigma).round() as usize * shape.width + x as usize;
        truth.iter().for_each(|(position, _)| pixels[beside(*position)] += 3e4);
        let found = find_stars(&mut pixels, shape, 0.0);
        assert!(
            found.stars.iter().skip(truth.len()).all(|star| star.core_flux < 0.1 * truth[11].1),
            "{sigma}"
        );
        assert!(found.stars[0].is_saturated && !found.stars[11].is_saturated);
        for (star, (position, flux)) in found.stars.iter().zip(truth) {
            assert!(
                distance_squared(star.position, position) < 0.05f64.powi(2)
                    && (star.flux / flux - 1.0).abs() < 0.01,
                "{sigma}: {star:?}"
            );
        }
    }
}

#[test]
fn frames_that_are_tiny_flat_or_blank_show_no_star() {
    for (width, height, value) in [(1, 1, 0.0), (2, 50, 1.0), (40, 40, 7.0), (40, 40, f32::NAN)] {
        let image = find_stars(&mut vec![value; width * height], Shape { width, height }, 0.0);
        let refusal = solve(&image, &FieldHints::default(), None).unwrap_err().to_string();
        assert!(refusal.starts_with("it shows 0 stars"), "{refusal}");
    }
}
