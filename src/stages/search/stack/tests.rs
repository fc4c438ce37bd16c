//! What the host makes of a candidate's sums. Whole nights are tested through the command line.

use super::candidate::{CandidateTimeBin, StackCandidate};
use super::coadd::PsiPhi;
use super::object::StackedObject;
use super::window::{StackWindow, StoredFrame};
use crate::core::frame::Shape;
use crate::core::layout::ImageLayout;
use crate::stages::common::motion::{LinearMotion, Vector};

const FRAMES: usize = 64;
const BIN_FRAMES: usize = 8;

fn in_window(check: impl Fn(&StackWindow)) {
    let exposures = Vec::from_iter((0..FRAMES).map(|n| StoredFrame { time: n as f64, ..Default::default() }));
    check(&StackWindow {
        exposures: &exposures,
        frames: 0..FRAMES,
        layout: &ImageLayout::whole(Shape { width: 512, height: 512 }),
        size: FRAMES,
        false_tracks: 1e-3,
        star_sigma: 1.4,
        interval: 1.0,
        wanted_speed: 2.0,
        target_squares: None,
    });
}

/// It passes the frame's centre half-way, with so many sigma in each frame of each time bin.
fn candidate(velocity: Vector, sigmas: [f64; FRAMES / BIN_FRAMES]) -> StackCandidate {
    let bin = |(number, sigmas): (usize, f64)| CandidateTimeBin {
        frames: number * BIN_FRAMES..(number + 1) * BIN_FRAMES,
        sum: PsiPhi { psi: sigmas * BIN_FRAMES as f64, phi: BIN_FRAMES as f64 },
    };
    StackCandidate {
        motion: LinearMotion { time: 28.0, position: [256.0; 2], velocity },
        frames: 0..FRAMES,
        core: 0..FRAMES,
        bins: sigmas.into_iter().enumerate().map(bin).collect(),
        noise: 1.0,
        rejection: None,
    }
}

#[test]
fn a_known_object_takes_from_a_candidate_only_the_frames_that_it_could_light() {
    in_window(|window| {
        let explained = |known: f64, velocity: Vector| {
            let object = StackedObject::new(&candidate([0.5, 0.0], [known; 8]), window);
            let other = candidate(velocity, [1.1; 8]);
            other.bins.iter().filter(|bin| object.explains(&other, bin, window)).count()
        };
        assert_eq!(explained(1.1, [0.0, 0.5]), 1);
        assert_eq!(explained(4.0, [0.0, 0.5]), 3);
        assert_eq!(explained(1.1, [0.52, 0.02]), 8);
    });
}

#[test]
fn the_light_of_a_mover_that_crosses_a_path_makes_no_candidate() {
    in_window(|window| {
        let even = candidate([1.0, 0.0], [1.05; 8]);
        let crossed = candidate([1.0, 0.0], [0.6, 0.6, 0.6, 2.4, 2.4, 0.6, 0.6, 0.6]);
        assert!((even.sum().significance() - crossed.sum().significance()).abs() < 1e-9);
        assert!(even.passes_threshold(window, |_| false) && !crossed.passes_threshold(window, |_| false));
    });
}
