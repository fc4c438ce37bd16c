//! How one frame's solution serves another: by the stars' measured motion, or by the Earth's rotation.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sofars::consts::{DAYSEC, DC};
use sofars::vm::{pdp, pmp, pn, ppp, rz, sepp, sxp};
use sofars::{astro, eph, erst, pnp};

use crate::core::frame::{FrameRecord, FrameStatus, Pose, Shape, timestamp_of};
use crate::core::photometry::ZeroPoint;
use crate::core::solution::{ErrorMap, FreshSolution};
use crate::core::wcs::{SkyDirection, Wcs, east_and_north, ra_dec, rotate, rotate_back, toward};
use crate::formats::time::add_seconds;

/// A solution is trusted up to this share of its frame's size beyond the edges.
const MAX_EXTRAPOLATION: f64 = 0.5;
/// A repeated solution is stale once the field has moved this many pixels.
const STALE_PIXELS: f64 = 1.0;
/// The Julian date at which timestamps start.
const UNIX_EPOCH: f64 = 2_440_587.5;

/// Why a position is missing or doubtful. Each is logged once.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum AstrometryWarning {
    #[error("the WCS of a frame can't be used, so RA and Dec are left empty")]
    Unsupported,
    #[error(
        "the frames repeat one WCS although the field has moved, so RA and Dec are off by that motion; \
         if it is that of the first of them, set `sky.carry_repeats`"
    )]
    Stale,
    #[error("a new sequence repeats the WCS of an earlier one, which is wrong if the telescope has moved")]
    Inherited,
    #[error("RA and Dec are left empty in a sequence that has no solution of its own")]
    OtherSequence,
    #[error(
        "RA and Dec are left empty until the frame comes that `sky.solution` is of; \
         it must be one that was searched, and `sky.frame` can name it"
    )]
    SolvedFrameUnseen,
    #[error(
        "RA and Dec are left empty: `sky.solution` is ASTAP's of a PNG, JPEG or TIFF file, which may be \
         upside down against these FITS frames; solve one of the frames instead"
    )]
    UnknownRowOrder,
    #[error("RA and Dec are left empty in frames of another size than the one that was solved")]
    OtherShape,
    #[error(
        "RA and Dec are left empty where the field has moved far off the solved frame; \
         set `sky.fixed` for a camera that does not track, or `sky.stars`"
    )]
    TooFar,
    #[error(
        "RA and Dec are left empty: the solution of a fixed camera needs the frames' times, from 1900 to 2100"
    )]
    NoFrameTime,
}

/// What is kept of a searched frame to put its points on the sky.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FrameGeometry {
    pub frame: u64,
    pub sequence: u32,
    pub time: Option<Timestamp>,
    /// On a clock that need not be right.
    pub steady_time: Option<Timestamp>,
    pub shape: Shape,
    pub pose: Pose,
    /// The width of the PSF, in pixels.
    pub star_sigma: f32,
    #[serde(rename = "claim")]
    pub header: HeaderSolution,
    pub zero_point: Option<ZeroPoint>,
}

/// What a frame's header says of its solution.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum HeaderSolution {
    /// Nothing, so one is propagated to it.
    #[serde(rename = "Silent")]
    Absent,
    /// That it is the latest one, as it stands.
    Latest,
    /// That it is of a kind that can't be used.
    Unsupported,
}

/// A frame and its solution.
#[derive(Clone, Serialize, Deserialize)]
pub struct SolvedFrame {
    #[serde(rename = "view")]
    pub image: FrameGeometry,
    pub wcs: Wcs,
    /// Present if the built-in solver made it.
    pub errors: Option<ErrorMap>,
    /// Whether its camera is fixed to the ground, if the built-in solver has found that out.
    pub is_fixed: Option<bool>,
}

impl FrameGeometry {
    pub fn of(record: &FrameRecord) -> Option<Self> {
        if record.status != FrameStatus::Ok {
            return None;
        }
        Some(Self {
            frame: record.origin.index,
            sequence: record.sequence,
            time: record.origin.time,
            steady_time: timestamp_of(&record.origin),
            shape: record.layout?.input,
            pose: record.pose?,
            star_sigma: record.conditions?.star_sigma,
            header: HeaderSolution::Absent,
            zero_point: record.calibration.zero_point,
        })
    }

    pub fn seconds_since(&self, earlier: &Self) -> Option<f64> {
        Some(self.steady_time?.duration_since(earlier.steady_time?).as_secs_f64())
    }

    /// How far the stars at any corner have moved, in pixels.
    pub fn drift_since(&self, earlier: &Self) -> f64 {
        let [width, height] = [self.shape.width, self.shape.height].map(|length| length as f64);
        let drift = |[x, y]: [f64; 2]| {
            let [now, then] = [self.pose, earlier.pose].map(|pose| pose.to_stars(x, y));
            (now[0] - then[0]).powi(2) + (now[1] - then[1]).powi(2)
        };
        [[0.0, 0.0], [width, 0.0], [0.0, height], [width, height]]
            .map(drift)
            .into_iter()
            .fold(0.0, f64::max)
            .sqrt()
    }

    /// This frame, as if it were taken so many seconds later.
    pub fn delayed(self, seconds: f64) -> Self {
        let [time, steady_time] = [self.time, self.steady_time].map(|time| add_seconds(time?, seconds));
        Self { time, steady_time, ..self }
    }
}

impl SolvedFrame {
    /// A solution from a header or a file.
    pub fn stated(image: FrameGeometry, wcs: Wcs) -> Self {
        Self { image, wcs, errors: None, is_fixed: None }
    }

    /// One of the built-in solver's.
    pub fn of(
        FreshSolution { solution, time, steady_time, is_fixed, .. }: &FreshSolution,
        image: FrameGeometry,
    ) -> Self {
        let image = FrameGeometry { time: *time, steady_time: *steady_time, ..image };
        Self { image, wcs: solution.wcs.clone(), errors: Some(solution.errors.clone()), is_fixed: *is_fixed }
    }

    /// Its standard error along each axis at a position in the frame, in arcseconds.
    pub fn error_at(&self, position: [f64; 2]) -> f64 {
        self.errors.as_ref().map_or(self.wcs.error, |errors| errors.at(position))
    }

    /// Where the stars at a position in `image` lie in the solved frame.
    fn position_of(&self, image: &FrameGeometry, [x, y]: [f64; 2]) -> Option<[f64; 2]> {
        self.image.pose.to_frame(image.pose.to_stars(x, y))
    }

    /// Whether the stars at a corner of `image` are no longer where they were.
    pub fn has_moved_in(&self, image: &FrameGeometry) -> bool {
        [[0.0; 2], [image.shape.width as f64, image.shape.height as f64]].into_iter().any(|corner| {
            self.position_of(image, corner)
                .is_none_or(|[x, y]| (x - corner[0]).hypot(y - corner[1]) > STALE_PIXELS)
        })
    }

    /// The directions of positions in `image`: by the Earth's rotation if the camera is fixed, or else by the
    /// measured motion of the stars.
    pub fn propagate<const N: usize>(
        &self,
        image: &FrameGeometry,
        positions: [[f64; 2]; N],
        is_fixed: bool,
    ) -> Result<[SkyDirection; N], AstrometryWarning> {
        if is_fixed {
            let earth = |time: Option<_>| time.and_then(EarthState::at).ok_or(AstrometryWarning::NoFrameTime);
            // The built-in solver's serve for minutes, in which only the time that has passed matters.
            let time =
                |image: &FrameGeometry| if self.errors.is_some() { image.steady_time } else { image.time };
            let (then, now) = (earth(time(&self.image))?, earth(time(image))?);
            return Ok(positions.map(|position| then.propagate(&self.wcs.direction(position), &now)));
        }
        let (Shape { width, height }, range) =
            (self.image.shape, -MAX_EXTRAPOLATION..=1.0 + MAX_EXTRAPOLATION);
        let is_near =
            |&[x, y]: &[f64; 2]| range.contains(&(x / width as f64)) && range.contains(&(y / height as f64));
        let mut directions = [SkyDirection::default(); N];
        for (direction, position) in directions.iter_mut().zip(positions) {
            let carried = self.position_of(image, position).filter(is_near);
            *direction = self.wcs.direction(carried.ok_or(AstrometryWarning::TooFar)?);
        }
        Ok(directions)
    }
}

/// The Earth at one moment. It turns a fixed camera about the pole of date, and displaces the stars by aberration;
/// the Sun's gravity deflects their light too.
///
/// Refraction and polar motion turn with the camera, so the solution holds them already.
pub struct EarthState {
    /// From the ICRS to axes that turn with the ground.
    attitude: [[f64; 3]; 3],
    /// About the barycentre, as a share of the speed of light.
    velocity: [f64; 3],
    /// From the Sun: the distance in astronomical units, and the direction.
    from_sun: (f64, SkyDirection),
}

impl EarthState {
    /// `None` outside the years 1900 to 2100. UTC serves for every time scale, since only differences count.
    pub fn at(time: Timestamp) -> Option<Self> {
        let days = time.as_duration().as_secs_f64() / DAYSEC;
        let ([from_sun, _], [_, velocity]) = eph::epv00(UNIX_EPOCH, days)?;
        let mut attitude = pnp::c2i00b(UNIX_EPOCH, days);
        rz(erst::era00(UNIX_EPOCH, days), &mut attitude);
        Some(Self { attitude, velocity: sxp(1.0 / DC, &velocity), from_sun: pn(&from_sun) })
    }

    /// What a camera that looks at `star` now will look at `later`.
    pub fn propagate(&self, star: &SkyDirection, later: &Self) -> SkyDirection {
        let from_the_ground = rotate(&self.attitude, &self.apparent(star));
        later.astrometric(&rotate_back(&later.attitude, &from_the_ground))
    }

    /// A star's azimuth from north through east and its elevation without refraction, from a site. All are degrees.
    pub fn horizontal(&self, star: &SkyDirection, latitude: f64, longitude: f64) -> [f64; 2] {
        let ([east, north], up) = (east_and_north([longitude, latitude]), toward([longitude, latitude]));
        ra_dec(&rotate(&[north, east, up], &rotate(&self.attitude, &self.apparent(star))))
    }

    /// The degrees by which a star at this right ascension and declination appears displaced.
    pub fn aberration(&self, [ra, dec]: [f64; 2]) -> f64 {
        let star = toward([ra, dec]);
        sepp(&star, &self.apparent(&star)).to_degrees()
    }

    /// Where a star appears, after light deflection and aberration.
    fn apparent(&self, star: &SkyDirection) -> SkyDirection {
        let (distance, direction) = self.from_sun;
        let contraction = (1.0 - pdp(&self.velocity, &self.velocity)).sqrt();
        astro::ab(&astro::ldsun(*star, direction, distance), &self.velocity, distance, contraction)
    }

    /// The inverse of `apparent`. Each step leaves a ten-thousandth of the error.
    fn astrometric(&self, observed: &SkyDirection) -> SkyDirection {
        (0..3).fold(*observed, |star, _| pn(&ppp(&star, &pmp(observed, &self.apparent(&star)))).1)
    }
}
