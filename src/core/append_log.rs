//! Files that only grow, and are cut back to a checkpoint when a run resumes.
