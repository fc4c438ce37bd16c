//! The profile of a point source with all its wings, from stamps of the reference stars.

use std::array::from_fn;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::estimate::Estimate;
use super::facts::FrameFacts;
use super::fit::{Expectation, SourceFit, normal_equations};
use super::profile::{COMPONENTS, LightProfile, LightSource, Rendering};
use super::stamp::{RawStamp, StampCutter};
use super::template::Difference;
use crate::core::least_squares::LeastSquares;

/// The least and the most stars of a profile.
const MIN_STARS: usize = 3;
const MAX_STARS: usize = 24;
/// Stars are cut out of a sequence's first frame, and of others that are this many apart at first and at last.
const FIRST_INTERVAL: u64 = 8;
const LAST_INTERVAL: u64 = 128;
const ROUNDS: usize = 4;
/// In one round, the share of each Gaussian is expected to change by this much; and of the widest, by that.
const SHARE_CHANGE: f64 = 0.5;
const WIDEST_SHARE_CHANGE: f64 = 0.1;
/// A profile that changes the total light by a greater factor is not believed.
const MAX_FLUX_CHANGE: f32 = 2.0;
/// A sum is expected within this share of a fit's flux, and differs by that one from star to star.
const SUM_ERROR: f64 = 0.05;
const STAR_SCATTER: f64 = 0.01;
/// About this share of the light lies beyond any sum.
const FAR_WINGS_ERROR: f64 = 0.005;
/// Where the sums differ from the fits, this share of that may be the light of faint neighbours.
const NEIGHBOURS_SHARE: f64 = 0.2;

/// Whether stars are cut out of the frame that follows so many others.
pub fn has_star_stamps(serial: u64) -> bool {
    serial.is_multiple_of(serial.next_power_of_two().clamp(FIRST_INTERVAL, LAST_INTERVAL))
}

/// The brightest unsaturated stars of a frame. They are fitted only if a track needs them.
#[derive(Serialize, Deserialize)]
pub struct StarStamps {
    pub facts: FrameFacts,
    stars: Vec<(LightSource, RawStamp)>,
    #[serde(skip)]
    profile: OnceLock<LightProfile>,
}

impl StarStamps {
    /// Takes the first of these stars that serve. `None` if too few do.
    pub fn cut(facts: FrameFacts, cutter: &StampCutter, stars: Vec<LightSource>) -> Option<Self> {
        let is_inside = |star: &LightSource| facts.used.shape.holds(facts.used.cell(star.centre));
        let stamps =
            stars.into_iter().filter(is_inside).map(|star| (star, cutter.cut(facts.grid_for(&star))));
        let stars = Vec::from_iter(stamps.filter(|(_, stamp)| stamp.clipped.is_empty()).take(MAX_STARS));
        (stars.len() >= MIN_STARS).then(|| Self { facts, stars, profile: OnceLock::new() })
    }

    pub fn profile(&self) -> &LightProfile {
        self.profile.get_or_init(|| {
            let difference = |(star, stamp): &(LightSource, RawStamp)| {
                (*star, Difference::of_star(&self.facts, stamp, star))
            };
            profile_of_stars(&mut Vec::from_iter(self.stars.iter().map(difference)))
        })
    }
}

/// The profile that these stars share.
fn profile_of_stars(stars: &mut [(LightSource, Difference)]) -> LightProfile {
    let mut profile = LightProfile::GAUSSIAN;
    let widths = Vec::from_iter(stars.iter().map(|(star, _)| star.width));
    for (star, difference) in stars.iter_mut() {
        star.flux = difference.light_within(star, 3.0 * star.width + star.half_length());
    }
    for round in 0..=ROUNDS {
        // Until the profile is known, a ring would draw its centre aside.
        let freedom = if round == 0 { 0.01 } else { 1.0 };
        let mut fits = Vec::new();
        for ((star, difference), &width) in stars.iter_mut().zip(&widths) {
            let errors =
                [width, width, 0.03, 0.1 * (width * width + star.trail), 0.1].map(|error| error * freedom);
            let expected = Expectation { source: LightSource { width, ..*star }, errors };
            let Some(fit) = SourceFit::new(difference, &profile, *star, expected) else { continue };
            *star = fit.source;
            fits.push(fit);
        }
        profile = if round < ROUNDS { refined(&profile, &fits) } else { normalised(&profile, &fits) };
    }
    profile
}

/// The profile whose flux is the plain sum of these stars' light. Its own Gaussians only guess at the far wings.
fn normalised(profile: &LightProfile, fits: &[SourceFit]) -> LightProfile {
    let mean = |prior: f64, of: &dyn Fn(&SourceFit) -> Estimate| {
        let share = |fit: &SourceFit| {
            let Estimate { value, error } = of(fit);
            (value / fit.source.flux, (error / fit.source.flux).powi(2) + STAR_SCATTER.powi(2))
        };
        Estimate { value: prior, error: SUM_ERROR }.given(&Vec::from_iter(fits.iter().map(share)))
    };
    let Estimate { value, error } = mean(1.0, &|fit| fit.total_light());
    let total = value.clamp(MAX_FLUX_CHANGE.recip().into(), MAX_FLUX_CHANGE.into());
    LightProfile {
        shares: profile.shares.map(|share| share / total as f32),
        leftover: mean(0.0, &|fit| fit.leftover()).value / total,
        total_error: error.hypot(FAR_WINGS_ERROR).hypot(NEIGHBOURS_SHARE * (value - 1.0)),
        ..*profile
    }
}

/// The profile that suits the sources of these fits better, each on its own level of sky.
pub fn refined(profile: &LightProfile, fits: &[SourceFit]) -> LightProfile {
    let (mut sums, mut rendering) = (LeastSquares::new(COMPONENTS), Rendering::default());
    for fit in fits.iter().filter(|fit| fit.source.flux > 0.0) {
        let columns: [Vec<f32>; COMPONENTS] = from_fn(|component| {
            profile.only(component).render(&fit.source, &fit.difference.places, &mut rendering);
            fit.take_level_off(&mut rendering.light);
            rendering.light.clone()
        });
        let scales = [fit.source.flux / fit.difference.unit; COMPONENTS];
        sums.add_sums(&normal_equations(
            columns.each_ref().map(Vec::as_slice),
            scales,
            &fit.residuals,
            &fit.weights,
        ));
    }
    let changes: [f64; COMPONENTS] =
        from_fn(|component| if component + 1 < COMPONENTS { SHARE_CHANGE } else { WIDEST_SHARE_CHANGE });
    let Some(solved) = sums.solve(&changes) else { return *profile };
    let shares: [f32; COMPONENTS] = from_fn(|n| profile.shares[n] + solved.parameters[n] as f32);
    let total: f32 = shares.iter().sum();
    let is_sane = (MAX_FLUX_CHANGE.recip()..MAX_FLUX_CHANGE).contains(&total);
    if is_sane { LightProfile::of(shares.map(|share| share / total)) } else { *profile }
}
