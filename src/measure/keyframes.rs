//! The few whole frames that are kept, from which a template can be made for any place once an object's path is known.

use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::{ByteBuf, Bytes};

use super::facts::FrameFacts;
use super::stamp::StampCutter;
use crate::core::buffer::BufferPool;
use crate::core::frame::{FrameOrigin, RawImage, SampleEncoding, Shape};
use crate::stages::search::SearchChain;
use crate::stages::search::calibrate::MasterFrames;

/// The most that are kept. A template of the others adds a twentieth to a point's noise.
pub const KEYFRAMES: usize = 10;
/// At most this many frames pass from one to the next.
const MAX_STRIDE: u64 = 16;
/// Points are measured up to about this many frames late. Beyond that age keyframes thin out, and this one ends them.
const USUAL_AGE: u64 = 128;
const MAX_AGE: u64 = 1024;

/// Whether the frame that follows so many others is kept: each of the first, and then ever fewer.
pub fn is_keyframe(serial: u64) -> bool {
    serial.is_multiple_of((serial / KEYFRAMES as u64 + 1).next_power_of_two().min(MAX_STRIDE))
}

/// A frame as it was read. It shares its pixels with the stages, so keeping it copies nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct Keyframe {
    pub facts: FrameFacts,
    /// It chooses the masters again after a resume.
    origin: FrameOrigin,
    #[serde(serialize_with = "save_image", deserialize_with = "restore_image")]
    image: Arc<RawImage>,
    #[serde(skip)]
    masters: Option<Arc<MasterFrames>>,
}

impl Keyframe {
    pub fn new(
        facts: FrameFacts,
        origin: &FrameOrigin,
        image: &Arc<RawImage>,
        masters: Option<Arc<MasterFrames>>,
    ) -> Self {
        Self { facts, origin: origin.clone(), image: Arc::clone(image), masters }
    }

    pub fn cutter(&self) -> StampCutter<'_> {
        self.facts.cutter(&self.image, self.masters.as_deref())
    }

    pub fn restore_masters(&mut self, chain: &SearchChain) {
        self.masters = chain.masters_for(&self.origin);
    }
}

/// Drops the keyframe that is needed least, if there are too many. They are of one sequence, and in order.
pub fn thin_out(keyframes: &mut Vec<Keyframe>) {
    let serials = Vec::from_iter(keyframes.iter().map(|keyframe| keyframe.facts.serial));
    if serials.len() > KEYFRAMES {
        keyframes.remove(least_needed(&serials));
    }
}

/// The one that leaves the least gap for its age. The oldest is where a slow object was furthest away.
fn least_needed(serials: &[u64]) -> usize {
    let age = |slot: usize| serials[serials.len() - 1] - serials[slot];
    let gap = |&slot: &usize| (serials[slot + 1] - serials[slot - 1]) as f64 / (age(slot) + USUAL_AGE) as f64;
    let inner = (1..serials.len() - 1).filter(|_| age(0) <= MAX_AGE);
    inner.min_by(|a, b| gap(a).total_cmp(&gap(b))).unwrap_or(0)
}

fn save_image<S: Serializer>(image: &Arc<RawImage>, serializer: S) -> Result<S::Ok, S::Error> {
    (image.shape, image.encoding, Bytes::new(&image.bytes)).serialize(serializer)
}

fn restore_image<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<RawImage>, D::Error> {
    let (shape, encoding, stored) = <(Shape, SampleEncoding, ByteBuf)>::deserialize(deserializer)?;
    let mut bytes = BufferPool::on_heap().take(stored.len()).map_err(D::Error::custom)?;
    bytes.copy_from_slice(&stored);
    Ok(Arc::new(RawImage { shape, encoding, bytes }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_sequence_is_covered_evenly_and_a_long_one_has_recent_frames_and_old_ones() {
        let kept_after = |frames: u64| {
            let mut serials = Vec::new();
            for serial in (0..frames).filter(|&serial| is_keyframe(serial)) {
                serials.push(serial);
                if serials.len() > KEYFRAMES {
                    serials.remove(least_needed(&serials));
                }
            }
            serials
        };
        assert_eq!(kept_after(4), [0, 1, 2, 3]);
        let short = kept_after(60);
        assert!(short[0] == 0 && short.array_windows().all(|[a, b]| b - a <= 10), "{short:?}");
        let ages = Vec::from_iter(kept_after(5000).into_iter().map(|serial| 5000 - serial));
        assert!((300..1100).contains(&ages[0]) && ages[KEYFRAMES / 2] < 2 * USUAL_AGE, "{ages:?}");
    }
}
