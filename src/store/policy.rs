//! What differs between a run that somebody attends and a daemon.

/// The default is that of an attended run, where a failure is an error.
#[derive(Clone, Copy, Default)]
pub struct RunPolicy {
    /// Whether the engine takes a snapshot before every sequence, since it can take none during a warm-up.
    pub snapshot_before_sequence: bool,
    /// Whether a frame that a stage refuses only loses its image.
    pub skip_refused_frames: bool,
}
