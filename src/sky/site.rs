//! The site that a frame's header gives beyond doubt.

use super::propagation::EarthState;
use crate::core::frame::FrameOrigin;
use crate::core::wcs::toward;
use crate::formats::fits::{StatedSite, rough_pointing, stated_site};

/// A header's elevation bears out a site within the first of these degrees, and rules one out beyond the second.
const ELEVATION_ERRORS: [f64; 2] = [1.5, 4.0];

/// The latitude, longitude and height. Some programs count longitudes west, so one that does not say is taken only
/// if the telescope's stated elevation shows which it is.
pub fn site_in_header(origin: &FrameOrigin) -> Option<[f64; 3]> {
    let StatedSite { site: [north, east, height], is_certain, elevation } = stated_site(&origin.cards)?;
    if is_certain {
        return Some([north, east, height]);
    }
    let ([ra, dec], elevation) = (*rough_pointing(&origin.cards).0.first()?, elevation?);
    let (earth, pointing) = (EarthState::at(origin.time?)?, toward([ra, dec]));
    let error = |east: f64| (earth.horizontal(&pointing, north, east)[1] - elevation).abs();
    let is_shown = |east: &f64| error(*east) < ELEVATION_ERRORS[0] && error(-east) > ELEVATION_ERRORS[1];
    [east, -east].into_iter().find(is_shown).map(|east| [north, east, height])
}
