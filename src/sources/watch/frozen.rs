//! Notices a camera that has hung, while its program goes on saving the last picture.

use std::time::Instant;

use super::reading::WatchedFrame;
use crate::sources::copies::is_uniform;

/// A picture is frozen once it has been saved again this often,
const MIN_REPEATS: u64 = 5;
/// has lasted this many times as long as its exposure and as the picture before it,
const USUAL_LIVES: f64 = 3.0;
/// and is this many seconds old, which an integrating video camera's never is.
const MIN_SECONDS: f64 = 10.0;

/// Follows the latest picture. No camera's noise is the same twice.
#[derive(Default)]
pub struct FrozenPictureCheck {
    /// The hash of its pixels, and when it first came.
    picture: Option<(u64, Instant)>,
    repeats: u64,
    /// Seconds for which the picture before it lasted.
    usual_life: f64,
    /// What is wrong, while it is frozen.
    pub fault: Option<String>,
}

impl FrozenPictureCheck {
    /// Takes the first frame of a file, whether or not that is new.
    pub fn note(&mut self, watched: &WatchedFrame, now: Instant) {
        let (Some(fingerprint), Ok(image)) = (watched.fingerprint, &watched.frame.image) else { return };
        let age = self.picture.map_or(0.0, |(_, came)| now.duration_since(came).as_secs_f64());
        // A recording that grows starts as it did, and one saturated frame is like the next.
        let may_repeat = watched.position.is_some() || is_uniform(&image.bytes);
        if may_repeat || self.picture.is_none_or(|(pixels, _)| pixels != fingerprint.pixels) {
            *self =
                Self { picture: Some((fingerprint.pixels, now)), repeats: 0, usual_life: age, fault: None };
            return;
        }
        self.repeats += 1;
        let usual = self.usual_life.max(watched.frame.metadata.timing.exposure.unwrap_or(0.0));
        if self.repeats >= MIN_REPEATS && age > MIN_SECONDS.max(USUAL_LIVES * usual) {
            let fault =
                format!("the camera seems to have hung: it has saved one picture {} times", self.repeats + 1);
            if self.fault.is_none() {
                tracing::warn!("{fault}");
            }
            self.fault = Some(fault);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::formats::fixtures::{fits_image, frames};
    use crate::sources::copies::FrameFingerprint;

    /// The seconds at which a fault holds, if a file is saved every other second with the first pixel `picture`.
    fn frozen_at(picture: impl Fn(u64) -> u8, exposure: u32) -> Vec<u64> {
        let (mut check, start) = (FrozenPictureCheck::default(), Instant::now());
        let is_frozen = |&second: &u64| {
            let cards =
                [format!("DATE-OBS= '2026-03-01T18:00:{second:02}'"), format!("EXPTIME = {exposure}")];
            let pixels = [picture(second), 0, 0, 0, 0, 0, 0, 0];
            let frame = frames(&fits_image(8, &[4, 2], &[&cards[0], &cards[1]], &pixels)).remove(0);
            let fingerprint = FrameFingerprint::of(&frame, 0);
            let watched = WatchedFrame { frame, position: None, fingerprint, trailing_zeros: 0 };
            check.note(&watched, start + Duration::from_secs(second));
            check.fault.is_some()
        };
        (0..60).step_by(2).filter(is_frozen).collect()
    }

    #[test]
    fn a_picture_that_outlasts_the_others_is_frozen_until_the_next() {
        let hangs = |second| if (20..38).contains(&second) { 99 } else { 1 + second as u8 };
        assert_eq!(frozen_at(hangs, 1), [32, 34, 36]);
        assert_eq!(frozen_at(hangs, 5), [36]);
    }

    #[test]
    fn a_blank_picture_is_not_and_nor_is_one_that_always_lasts_as_long() {
        assert_eq!(frozen_at(|_| 0, 1), [0; 0]);
        assert_eq!(frozen_at(|second| 1 + (second + 10) as u8 / 20, 0), [0; 0]);
    }
}
