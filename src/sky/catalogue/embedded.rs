//! The stars in the binary: Gaia DR3 to G = 9 at its epoch of 2016, and Hipparcos for the brightest.
//!
//! `scripts/bright_stars.py` makes the file, and `LICENSE-STARS` has its credit and licence. It is little-endian:
//!
//! | Type | Holds |
//! |---|---|
//! | 2 `u32` | How many stars there are, and how many of them stand out enough to make patterns |
//! | 3 `f32` a star | Directions: the pattern stars and then the others, each from bright to faint |
//! | 4 `u16` a pattern star | Its nearest brighter neighbours among those |
//! | 1 `i16` a star | Thousandths of a magnitude |

use bytemuck::cast_slice;

use super::cells::{BrightestStars, CatalogueStar};

#[repr(C, align(4))]
struct AlignedBytes<Bytes: ?Sized>(Bytes);

static FILE: &AlignedBytes<[u8]> = &AlignedBytes(*include_bytes!("bright_stars.bin"));

/// The parts of the file.
pub struct EmbeddedStars {
    pub directions: &'static [[f32; 3]],
    pub neighbours: &'static [[u16; 4]],
    magnitudes: &'static [i16],
}

impl EmbeddedStars {
    pub fn get() -> Self {
        let (counts, rest) = FILE.0.split_at(size_of::<[u32; 2]>());
        let [stars, pattern_stars] = bytemuck::from_bytes::<[u32; 2]>(counts).map(|count| count as usize);
        let (directions, rest) = rest.split_at(stars * size_of::<[f32; 3]>());
        let (neighbours, magnitudes) = rest.split_at(pattern_stars * size_of::<[u16; 4]>());
        Self {
            directions: cast_slice(directions),
            neighbours: cast_slice(neighbours),
            magnitudes: cast_slice(magnitudes),
        }
    }
}

pub fn offer_to(found: &mut BrightestStars) {
    let EmbeddedStars { directions, neighbours, magnitudes } = EmbeddedStars::get();
    for part in [0..neighbours.len(), neighbours.len()..directions.len()] {
        for (direction, &magnitude) in directions[part.clone()].iter().zip(&magnitudes[part]) {
            let star =
                CatalogueStar { direction: direction.map(f64::from), magnitude: 1e-3 * f32::from(magnitude) };
            if !found.offer(star) {
                break;
            }
        }
    }
}
