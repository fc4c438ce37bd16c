//! The vetting of things whose cutouts are drawn here, with noise.

use rand::SeedableRng;
use rand_distr::{Distribution, StandardNormal};
use rand_pcg::Pcg64Mcg;

use super::super::{Config, Linker};
use crate::core::cutout::CutoutPair;
use crate::core::frame::{Detection, FrameOrigin, FrameRecord, FrameStatus, Pose, Shape, SkyConditions};
use crate::core::layout::ImageLayout;
use crate::core::rejection::RejectionReason::{
    self, Defect, Edge, Formation, ShortTravel, Star, TooFast, TooShort, TooSlow,
};
use crate::stages::common::motion::Speed;

const STAR_SIGMA: f32 = 1.4;

/// Light in sigmas of the noise, by the offset from a detection.
type Picture = fn(f32, f32) -> f32;

fn spot(x: f32, y: f32, sigma: f32) -> f32 {
    (-0.5 * (x * x + y * y) / (sigma * sigma)).exp()
}

fn mover(x: f32, y: f32) -> f32 {
    6.0 * spot(x, y, STAR_SIGMA)
}

fn hot_pixel(x: f32, y: f32) -> f32 {
    if x.abs().max(y.abs()) <= 0.5 { 20.0 } else { 0.0 }
}

fn comet(x: f32, y: f32) -> f32 {
    5.0 * spot(x, y, 3.0) + 1.5 * spot(x + 3.0, y - 3.0, 4.0)
}

/// A mover with two more to its sides.
fn cluster(x: f32, y: f32) -> f32 {
    mover(x, y) + mover(x - 2.0, y - 6.0) + mover(x + 3.0, y + 6.0)
}

/// Things alike that move along the rows.
#[derive(Clone)]
struct Drawing {
    difference: Picture,
    template: Picture,
    /// So many of the first look like a mover instead.
    plain: usize,
    starts: Vec<[f32; 2]>,
    /// Of each by its number, on the sensor, in pixels per frame.
    speed: fn(usize) -> f32,
    /// Of the stars.
    drift: f64,
    /// They are seen in so many frames of 40.
    life: u64,
    /// Each detection is this many pixels to one side of the path, and the next to the other.
    jitter: f32,
    /// Half-way through their life they are displaced sideways by this many pixels.
    hop: f32,
    reach: [f32; 2],
    size: f32,
    snr: f32,
    star_covariance: [f32; 3],
}

impl Drawing {
    fn new(difference: Picture, speed: fn(usize) -> f32) -> Self {
        let (variance, starts) = (STAR_SIGMA * STAR_SIGMA, vec![[100.0; 2]]);
        let (reach, star_covariance) = ([0.0; 2], [variance, 0.0, variance]);
        Self {
            difference,
            template: |_, _| 0.0,
            plain: 0,
            starts,
            speed,
            drift: 0.0,
            life: 40,
            jitter: 0.0,
            hop: 0.0,
            reach,
            size: 0.0,
            snr: 25.0,
            star_covariance,
        }
    }

    fn on(self, template: Picture) -> Self {
        Self { template, ..self }
    }

    /// So many of them, in rows of `columns`.
    fn grid(self, count: usize, columns: usize) -> Self {
        let start = |n: usize| [50.0 + 47.3 * (n % columns) as f32, 50.0 + 41.7 * (n / columns) as f32];
        Self { starts: (0..count).map(start).collect(), ..self }
    }

    fn record(&self, index: u64, random: &mut Pcg64Mcg) -> FrameRecord {
        let detection = |(n, &[x, y]): (usize, &[f32; 2])| {
            let (x, reach, size) = (x + (self.speed)(n) * index as f32, self.reach, self.size);
            let y = y + self.jitter * [-1.0, 1.0][index as usize % 2];
            let y = y + self.hop * f32::from(2 * index >= self.life);
            Detection { x, y, flux: 1.0, snr: self.snr, reach, size }
        };
        let detections =
            Vec::from_iter(self.starts.iter().enumerate().filter(|_| index < self.life).map(detection));
        let cut_out = |(n, found): (usize, &Detection)| {
            let difference = if n < self.plain { mover } else { self.difference };
            let noise: [f32; 1024] = std::array::from_fn(|_| StandardNormal.sample(random));
            CutoutPair::around([found.x, found.y], self.size.max(STAR_SIGMA), |x, y| {
                let (dx, dy) = (x as f32 - found.x, y as f32 - found.y);
                [
                    difference(dx, dy) + noise[(y.rem_euclid(32) * 32 + x.rem_euclid(32)) as usize],
                    (self.template)(dx, dy),
                ]
            })
        };
        let star_covariance = self.star_covariance;
        FrameRecord {
            cutouts: Some(detections.iter().enumerate().map(cut_out).collect()),
            detections: Some(detections),
            pose: Some(Pose::shifted(self.drift * index as f64, 0.0)),
            conditions: Some(SkyConditions {
                star_sigma: STAR_SIGMA,
                measured_star_sigma: (star_covariance[0] > 0.0).then_some(STAR_SIGMA),
                star_covariance,
                ..SkyConditions::default()
            }),
            layout: Some(ImageLayout::whole(Shape { width: 2000, height: 2000 })),
            ..FrameRecord::new(FrameOrigin { index, ..FrameOrigin::default() }, 0, FrameStatus::Ok)
        }
    }

    /// For each candidate, why it was turned down.
    fn verdicts(&self, config: &Config) -> Vec<Option<RejectionReason>> {
        let (mut linker, mut random) = (Linker::new(config), Pcg64Mcg::seed_from_u64(1));
        let mut tracks = Vec::from_iter(
            (0..40).flat_map(|index| linker.index_and_push(&self.record(index, &mut random)).unwrap()),
        );
        tracks.extend(linker.finish().unwrap());
        let reasons = linker.take_rejections().into_iter().map(|rejected| Some(rejected.reason));
        tracks.iter().map(|_| None).chain(reasons).collect()
    }

    #[track_caller]
    fn assert_verdict(&self, expected: Option<RejectionReason>) {
        let config = Config { min_speed: Speed::Number(0.05), ..Config::default() };
        assert_eq!(self.verdicts(&config), vec![expected; self.starts.len()]);
    }
}

#[test]
fn movers_of_every_shape_are_kept() {
    Drawing::new(mover, |_| 0.2).assert_verdict(None);
    Drawing { size: 3.2, ..Drawing::new(comet, |_| 0.5) }.assert_verdict(None);
    let with_wake = |x: f32, y: f32| 50.0 * spot(x.max(0.0), y, 1.8);
    Drawing::new(with_wake, |_| 4.0).assert_verdict(None);
    let out_of_focus = |x: f32, y: f32| 6.0 * spot(x.hypot(y) - 4.0, 0.0, 1.5);
    Drawing { size: 3.5, ..Drawing::new(out_of_focus, |_| 0.5) }.assert_verdict(None);
}

#[test]
fn a_slow_mover_is_kept_beside_a_star_and_on_its_own_trace() {
    Drawing::new(mover, |_| 0.15).on(|x, y| 5.0 * mover(x, y - 6.0)).assert_verdict(None);
    let less_its_trace = |x: f32, y: f32| 10.0 * mover(x, y) - 6.0 * mover(0.6 * (x + 1.5), y);
    Drawing::new(less_its_trace, |_| 0.15).on(|x, y| 6.0 * mover(0.6 * (x + 1.5), y)).assert_verdict(None);
}

#[test]
fn what_creeps_on_a_bright_star_is_that_star() {
    Drawing::new(mover, |_| 0.15).on(|x, y| 200.0 * spot(x - 1.0, y, 2.5)).assert_verdict(Some(Star));
}

#[test]
fn travel_counts_only_where_the_frames_edge_does_not_cut_the_image() {
    let entering = |speed| Drawing { starts: vec![[-0.5, 100.0]], ..Drawing::new(mover, speed) };
    entering(|_| 0.11).assert_verdict(Some(ShortTravel));
    entering(|_| 0.2).assert_verdict(None);
}

#[test]
fn what_runs_along_the_frames_border_is_an_edge() {
    let in_row = |y| Drawing { starts: vec![[100.0, y]], ..Drawing::new(mover, |_| 6.0) };
    in_row(2.0).assert_verdict(Some(Edge));
    in_row(6.0).assert_verdict(None);
    Drawing { speed: |_| 0.4, ..in_row(3.0) }.assert_verdict(None);
}

#[test]
fn a_diffuse_patch_that_the_frames_edge_cuts_is_cloud_but_a_fireball_is_not() {
    let patch = Drawing { size: 10.0, ..Drawing::new(|x, y| 5.0 * spot(x, y, 10.0), |_| 30.0) };
    patch.assert_verdict(None);
    let cut = Drawing { starts: vec![[100.0, 9.0]], ..patch };
    cut.assert_verdict(Some(Edge));
    Drawing { snr: 400.0, difference: |x, y| 80.0 * spot(x, y, 10.0), ..cut }.assert_verdict(None);
}

#[test]
fn a_diffuse_patch_on_the_edge_of_a_cloud_is_part_of_it_however_far_it_goes() {
    let patch = Drawing { size: 14.0, ..Drawing::new(|x, y| 5.0 * spot(x, y, 14.0), |_| 30.0) };
    patch.assert_verdict(None);
    patch.on(|_, y| if y > 0.0 { 15.0 } else { 0.0 }).assert_verdict(Some(Edge));
}

#[test]
fn what_is_drawn_out_beside_a_star_is_a_comet_only_if_it_lasts_and_goes_far() {
    let oval = Drawing { size: 4.0, ..Drawing::new(|x, y| 5.0 * spot(x, 0.56 * y, 4.7), |_| 0.6) };
    let beside_star = oval.on(|x, y| 8.0 * mover(x - 9.0, y - 9.0));
    beside_star.assert_verdict(None);
    Drawing { speed: |_| 0.3, ..beside_star.clone() }.assert_verdict(Some(Edge));
    Drawing { life: 18, ..beside_star }.assert_verdict(Some(Edge));
}

#[test]
fn a_comet_is_kept_as_it_passes_over_a_bright_star() {
    Drawing { size: 3.2, ..Drawing::new(comet, |_| 0.4).on(|x, y| 30.0 * mover(x - 2.0, y)) }
        .assert_verdict(None);
}

#[test]
fn a_slow_comet_is_kept_among_stars_that_stack_to_a_ridge() {
    let coma = Drawing { size: 3.2, ..Drawing::new(|x, y| 5.0 * spot(x, y, 3.2), |_| 0.4) };
    coma.on(|x, y| 10.0 * spot((x + 4.0).max(0.0), y, 2.0)).assert_verdict(None);
}

#[test]
fn a_wide_arc_on_the_sensor_is_a_defect_where_something_larger_lies_behind_it() {
    let arc = Drawing { size: 3.2, ..Drawing::new(|x, y| 5.0 * spot(x, 0.45 * y, 2.6), |_| 0.4) };
    let arc = Drawing { drift: -0.4, speed: |_| 0.0, ..arc };
    arc.assert_verdict(None);
    arc.on(|x, _| if x < -3.0 { 5.0 } else { 0.0 }).assert_verdict(Some(Defect));
}

#[test]
fn a_comet_may_have_a_tail_along_its_path() {
    let with_tail = |x: f32, y: f32| 5.0 * spot(x, y, 3.0) + 4.0 * spot(x.max(0.0), y, 3.0);
    Drawing { size: 3.2, ..Drawing::new(with_tail, |_| 1.0) }.assert_verdict(None);
}

#[test]
fn what_is_only_missing_from_the_template_is_a_defect() {
    let dust = Drawing::new(|x, y| mover(0.6 * x, 0.6 * y), |_| 1.0);
    dust.on(|x, y| -mover(0.6 * x, 0.6 * y)).assert_verdict(Some(Defect));
    Drawing::new(mover, |_| 1.0).on(|_, y| -mover(0.0, 0.5 * y)).assert_verdict(None);
    Drawing::new(mover, |_| 1.0).on(|_, _| -20.0).assert_verdict(None);
    Drawing::new(mover, |_| 1.0).on(|_, _| f32::NAN).assert_verdict(None);
}

#[test]
fn a_ghosts_rim_is_an_edge_at_any_speed() {
    let rim = |x: f32, y: f32| 6.0 * spot((x + 20.0).hypot(y) - 20.0, 0.0, 1.3);
    Drawing::new(rim, |_| 0.3).assert_verdict(Some(Edge));
    Drawing::new(rim, |_| 4.0).assert_verdict(Some(Edge));
}

#[test]
fn a_streak_that_slides_along_a_dark_border_is_an_edge() {
    let streak = Drawing::new(|x, y| mover(0.1 * x, y), |_| 3.0);
    streak.assert_verdict(None);
    streak.on(|_, y| if y > 3.0 { -20.0 } else { 0.0 }).assert_verdict(Some(Edge));
}

#[test]
fn the_growing_tip_of_a_bleed_is_an_edge() {
    Drawing::new(mover, |_| 0.6).on(|x, y| mover((x + 3.0).max(0.0), y)).assert_verdict(Some(Edge));
}

#[test]
fn a_ridge_along_the_trails_of_the_stars_is_a_mover() {
    let trailed = Drawing::new(|x, y| mover(x, 0.2 * y), |_| 1.0);
    trailed.assert_verdict(Some(Edge));
    Drawing { star_covariance: [2.0, 0.0, 50.0], ..trailed }.assert_verdict(None);
}

#[test]
fn several_lights_are_leaves_if_they_creep_and_an_aircraft_if_they_fly() {
    Drawing::new(cluster, |_| 0.3).assert_verdict(Some(Edge));
    Drawing::new(cluster, |_| 4.0).assert_verdict(None);
    Drawing::new(cluster, |_| 4.0).grid(3, 1).assert_verdict(None);
}

#[test]
fn what_is_wide_and_stumbles_along_is_part_of_something() {
    let wide = Drawing { size: 3.2, ..Drawing::new(comet, |_| 0.6) };
    wide.assert_verdict(None);
    Drawing { jitter: 1.0, ..wide }.assert_verdict(Some(Edge));
}

#[test]
fn a_short_slow_path_is_straight_unless_it_hops_between_two_things() {
    let brief = Drawing { life: 14, ..Drawing::new(mover, |_| 0.7) };
    Drawing { hop: 1.0, ..brief.clone() }.assert_verdict(None);
    Drawing { hop: 3.5, ..brief }.assert_verdict(Some(Edge));
    Drawing { hop: 3.5, ..Drawing::new(mover, |_| 0.3) }.assert_verdict(None);
}

#[test]
fn what_comes_after_others_is_part_of_them_unless_it_is_plain_or_in_their_train() {
    let in_line = |picture, speed| Drawing { size: 3.2, ..Drawing::new(picture, speed).grid(3, 3) };
    let verdicts = |drawing: Drawing| drawing.verdicts(&Config::default());
    assert_eq!(verdicts(in_line(comet, |_| 6.0)), [None; 3]);
    assert_eq!(verdicts(in_line(comet, |n| 6.0 + n as f32)), [None, Some(Formation), Some(Formation)]);
    assert_eq!(verdicts(Drawing { size: 0.0, ..in_line(mover, |n| 6.0 + n as f32) }), [None; 3]);
}

#[test]
fn what_stays_on_one_pixel_is_judged_by_its_shape() {
    let held = |picture, life| Drawing { drift: 3.0, life, ..Drawing::new(picture, |_| 0.0) };
    held(mover, 9).assert_verdict(None);
    assert_eq!(held(mover, 9).verdicts(&Config { stationary: false, ..Config::default() }), [Some(Defect)]);
    Drawing { snr: 6.0, ..held(mover, 9) }.assert_verdict(Some(Defect));
    held(hot_pixel, 40).assert_verdict(Some(Defect));
    Drawing { size: 3.2, ..held(comet, 40) }.assert_verdict(None);
    held(cluster, 40).assert_verdict(Some(Defect));
    let block = |x: f32, y: f32| if x.abs().max(y.abs()) < 4.0 { 3.0 } else { 0.0 };
    held(block, 12).assert_verdict(Some(Defect));
}

#[test]
fn a_hot_pixel_that_was_resampled_is_a_defect_where_the_stars_are_known() {
    let smeared = Drawing::new(|x, y| 20.0 * (1.0 - x.abs()).max(0.0) * (1.0 - y.abs()).max(0.0), |_| 1.23);
    smeared.assert_verdict(Some(Defect));
    Drawing { star_covariance: [0.0; 3], ..smeared }.assert_verdict(None);
}

#[test]
fn what_is_sharper_than_the_stars_must_be_strong() {
    let narrow = Drawing { life: 8, ..Drawing::new(|x, y| 6.0 * spot(x, y, 0.8), |_| 1.2) };
    narrow.assert_verdict(None);
    Drawing { snr: 6.5, ..narrow }.assert_verdict(Some(Defect));
    Drawing { snr: 6.5, life: 8, ..Drawing::new(mover, |_| 1.2) }.assert_verdict(None);
}

#[test]
fn what_creeps_on_a_curved_rim_is_an_edge() {
    let rim = |x: f32, y: f32| 6.0 * spot((x + 12.0).hypot(y) - 12.0, 0.15 * y, 1.3);
    Drawing::new(rim, |_| 0.3).assert_verdict(Some(Edge));
}

#[test]
fn a_wide_thing_in_a_row_is_a_letter_unless_the_row_is_a_train() {
    let row = |speed| Drawing { size: 3.2, ..Drawing::new(comet, speed).grid(3, 3) };
    row(|_| 1.0).assert_verdict(None);
    assert_eq!(row(|n| 1.0 + 0.2 * n as f32).verdicts(&Config::default()), [None, None, Some(Formation)]);
}

#[test]
fn each_of_a_close_pair_is_kept() {
    let pair = Drawing::new(|x, y| mover(x, y) + mover(x - 2.0, y - 6.5), |_| 1.0);
    pair.assert_verdict(None);
    Drawing { speed: |_| 0.0, drift: 3.0, ..pair }.assert_verdict(None);
}

#[test]
fn a_mover_is_kept_on_a_galaxys_arm_and_beside_a_dead_column() {
    Drawing::new(mover, |_| 0.6).on(|x, y| 2.0 * mover(0.0, 0.7 * (x - y))).assert_verdict(None);
    let beside = |x: f32, y: f32| if (0.5..1.5).contains(&y) { f32::NAN } else { mover(x, y) };
    Drawing::new(beside, |_| 0.6).assert_verdict(None);
}

#[test]
fn what_crosses_the_sky_is_kept_on_the_ridge_that_it_leaves() {
    let on_its_trace = |speed| Drawing::new(mover, speed).on(|_, y| 2.0 * mover(0.0, y));
    on_its_trace(|_| 3.0).assert_verdict(Some(Edge));
    on_its_trace(|_| 10.0).assert_verdict(None);
}

#[test]
fn dozens_in_formation_are_no_movers_but_trains_fleets_and_asteroids_are() {
    let formation = Drawing { life: 12, ..Drawing::new(mover, |_| 2.0).grid(25, 5) };
    formation.assert_verdict(Some(Formation));
    formation.clone().grid(25, 25).assert_verdict(None);
    Drawing { speed: |_| 0.0, drift: 2.0, ..formation.clone() }.assert_verdict(None);
    Drawing { speed: |n| 1.6 + 0.03 * n as f32, ..formation }.assert_verdict(None);
}

#[test]
fn a_few_in_formation_are_defects_clouds_or_stars_that_were_not_registered() {
    let few = |picture| Drawing { life: 12, ..Drawing::new(picture, |_| 3.0).grid(6, 3) };
    few(mover).assert_verdict(None);
    let smeared = Drawing { plain: 1, ..few(hot_pixel).grid(6, 3) }.verdicts(&Config::default());
    assert!(
        smeared.len() == 6 && smeared.contains(&Some(Formation)) && !smeared.contains(&None),
        "{smeared:?}"
    );
    Drawing { size: 3.2, ..few(comet) }.assert_verdict(Some(Formation));
    Drawing { star_covariance: [0.0; 3], ..few(mover) }.assert_verdict(Some(Formation));
}

#[test]
fn what_looks_like_a_star_only_at_the_threshold_is_one_of_the_defects_that_move_with_it() {
    let few = Drawing { life: 12, plain: 1, ..Drawing::new(hot_pixel, |_| 3.0).grid(3, 2) };
    let kept = |snr| Drawing { snr, ..few.clone() }.verdicts(&Config::default()).contains(&None);
    assert_eq!([6.0, 12.0].map(kept), [false, true]);
}

#[test]
fn a_letter_is_told_by_its_row_at_any_speed() {
    let starts = vec![[100.0, 100.0], [130.0, 108.0], [160.0, 100.0]];
    for speed in [(|_| 1.0) as fn(usize) -> f32, |_| 4.0] {
        let row = Drawing { starts: starts.clone(), snr: 10.0, size: 3.2, ..Drawing::new(comet, speed) };
        assert!(row.verdicts(&Config::default()).contains(&Some(Formation)));
    }
}

#[test]
fn a_bright_object_in_too_few_frames_is_listed_once() {
    let brief = |life, speed| Drawing { life, snr: 60.0, ..Drawing::new(mover, speed) };
    brief(3, |_| 8.0).assert_verdict(Some(TooShort));
    brief(3, |_| 3.0).assert_verdict(Some(TooShort));
    brief(4, |_| 8.0).assert_verdict(None);
    let strict = Config { min_points: Some(9), ..Config::default() };
    assert_eq!(brief(6, |_| 8.0).verdicts(&strict), [Some(TooShort)]);
}

#[test]
fn a_lone_streak_is_told_from_a_cosmic_ray_glare_and_a_clouds_edge() {
    let streak = |picture, half| Drawing { life: 1, reach: [half, 0.0], ..Drawing::new(picture, |_| 0.0) };
    let (trail, star): (Picture, Picture) = (|_, y| mover(0.0, y), |x, y| 40.0 * mover(x, y));
    streak(trail, 11.0).assert_verdict(None);
    let glaring = streak(|_, y| 2000.0 / (1.0 + 0.1 * y * y), 40.0);
    Drawing { snr: 5000.0, ..glaring }.assert_verdict(None);
    streak(trail, 11.0).on(star).assert_verdict(Some(Star));
    streak(trail, 40.0).on(star).assert_verdict(None);
    streak(trail, 11.0).on(|x, y| 40.0 * mover(x.abs() - 5.0, y)).assert_verdict(Some(Star));
    streak(trail, 11.0).on(|x, y| 10.0 * mover(x - 6.0, y)).assert_verdict(None);
    streak(|_, y| hot_pixel(0.0, y), 11.0).assert_verdict(Some(Defect));
    streak(|_, y| 5.0 * (y + 1.0).tanh(), 40.0).assert_verdict(Some(Edge));
    let (ridge, step): (Picture, Picture) = (|_, y| mover(0.0, 0.5 * y), |_, y| 5.0 * (y + 1.0).tanh());
    streak(ridge, 40.0).on(step).assert_verdict(Some(Edge));
    streak(trail, 40.0).on(step).assert_verdict(None);
    let wide = Drawing { size: 3.2, ..streak(|_, y| spot(0.0, y, 3.2), 20.0) };
    wide.assert_verdict(None);
    Drawing { snr: 10.0, ..wide }.assert_verdict(Some(Edge));
}

#[test]
fn an_object_outside_the_speed_range_is_listed() {
    let range =
        Config { min_speed: Speed::Number(1.0), max_speed: Some(Speed::Number(3.0)), ..Config::default() };
    assert_eq!(Drawing::new(mover, |_| 0.9).verdicts(&range), [Some(TooSlow)]);
    assert_eq!(Drawing::new(mover, |_| 3.3).verdicts(&range), [Some(TooFast)]);
}
