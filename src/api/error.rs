//! The one error of the public calls.

/// What went wrong. Each message names the cause; its wording may change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The pipeline, an override or a file that they name is refused.
    #[error("{0}")]
    Pipeline(String),
    /// The device or its threads can't be started.
    #[error("{0}")]
    Device(String),
    /// A frame is refused. It gets no number, and the search can go on with the next.
    #[error("{0}")]
    Frame(String),
    /// The search has failed, as for want of memory, or was finished before. Its results so far can still be taken.
    #[error("{0}")]
    Ended(String),
}

/// An error with all its causes, on one line.
pub(super) fn message(error: &anyhow::Error) -> String {
    format!("{error:#}")
}
