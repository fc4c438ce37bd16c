//! Why a position is missing or doubtful.

/// Each is said once.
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
    OwnerUnseen,
    #[error("RA and Dec are left empty in frames of another size than the one that was solved")]
    OtherShape,
    #[error(
        "RA and Dec are left empty where the field has moved far off the solved frame; \
         set `sky.fixed` for a camera that does not track, or `sky.solve`"
    )]
    TooFar,
    #[error(
        "RA and Dec are left empty: the solution of a fixed camera needs the frames' times, from 1900 to 2100"
    )]
    Timeless,
}
