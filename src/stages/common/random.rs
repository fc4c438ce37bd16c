//! Philox4x32-10 (Salmon et al. 2011): random bits that are a function of a seed and a counter, so
//! that any thread of either back end can draw any of them.

const PHILOX_ROUNDS: u32 = 10;
const PHILOX_MULTIPLIER_0: u64 = 0xd251_1f53;
const PHILOX_MULTIPLIER_1: u64 = 0xcd9e_8d57;
const PHILOX_KEY_STEP_0: u32 = 0x9e37_79b9;
const PHILOX_KEY_STEP_1: u32 = 0xbb67_ae85;

/// Four random words.
#[inline(always)]
pub fn philox(seed: u64, mut counter: [u32; 4]) -> [u32; 4] {
    let mut key = [seed as u32, (seed >> 32) as u32];
    for _ in 0..PHILOX_ROUNDS {
        let (first, second) =
            (PHILOX_MULTIPLIER_0 * u64::from(counter[0]), PHILOX_MULTIPLIER_1 * u64::from(counter[2]));
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(PHILOX_KEY_STEP_0), key[1].wrapping_add(PHILOX_KEY_STEP_1)];
    }
    counter
}

/// A word as a number from 0 up to, but never, 1.
#[inline(always)]
pub fn unit(word: u32) -> f32 {
    (word >> 8) as i32 as f32 / (1 << 24) as f32
}

crate::core::share_with_cuda!("random");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_published_answers() {
        assert_eq!(philox(0, [0; 4]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(
            philox(0x299f_31d0_a409_3822, [0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344]),
            [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]
        );
    }
}
