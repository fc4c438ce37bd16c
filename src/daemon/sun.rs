//! Where the Sun stands, to a few hundredths of a degree in this century. Refraction is left out.

use jiff::Timestamp;

/// Noon on 2000-01-01, in Unix seconds.
const J2000: i64 = 946_728_000;
const DAY: f64 = 86_400.0;

/// The Sun's altitude from a site, all in degrees.
pub fn altitude(time: Timestamp, latitude: f64, longitude: f64) -> f64 {
    let days = (time.as_second() - J2000) as f64 / DAY;
    let angle = |at_j2000: f64, per_day: f64| (at_j2000 + per_day * days).to_radians();
    let anomaly = angle(357.528, 0.985_600_3);
    let centre = 1.915 * anomaly.sin() + 0.020 * (2.0 * anomaly).sin();
    let (along_ecliptic, obliquity) = (angle(280.460 + centre, 0.985_647_4), angle(23.439, -4e-7));
    let right_ascension = (obliquity.cos() * along_ecliptic.sin()).atan2(along_ecliptic.cos());
    let declination = (obliquity.sin() * along_ecliptic.sin()).asin();
    let hour_angle = angle(280.460_618 + longitude, 360.985_647_366) - right_ascension;
    let latitude = latitude.to_radians();
    let height = latitude.sin() * declination.sin() + latitude.cos() * declination.cos() * hour_angle.cos();
    height.clamp(-1.0, 1.0).asin().to_degrees()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_astropy() {
        for (time, latitude, longitude, expected) in [
            ("2021-03-01T18:14:05Z", 52.0, 5.1, -9.168),
            ("2024-06-21T23:00:00Z", 69.6, 18.9, 3.064),
            ("2023-12-25T09:30:00Z", -30.2, -70.7, -2.729),
            ("2019-09-10T20:00:00Z", -43.9, 170.5, 11.662),
        ] {
            let found = altitude(time.parse().unwrap(), latitude, longitude);
            assert!((found - expected).abs() < 0.03, "{time}: {found}");
        }
    }
}
