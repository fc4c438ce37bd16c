//! How a daemon's output looks after its disk. That of a run does none of it: there, a failure is an error.

use std::mem;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::quota::DiskQuota;
use super::room::FreeSpace;

/// The most pictures of a daemon's movie that wait to be encoded, in bytes.
const LARGEST_PART: u64 = 1 << 30;

/// What an unattended output has to tell.
#[derive(Default)]
pub struct DiskStatus {
    /// Why images are not being written.
    pub trouble: Option<String>,
    /// Frames that were left without their images.
    pub skipped: u64,
    /// Files that the quota took.
    pub removed: u64,
}

/// The default is that of a run.
#[derive(Default)]
pub struct DiskPolicy {
    /// With the folder that is on that disk.
    room: Option<(FreeSpace, PathBuf)>,
    quota: Option<DiskQuota>,
    /// Of the files that only grow, when they were last counted.
    appended: u64,
    news: DiskStatus,
}

impl DiskPolicy {
    /// For the results in `folder`, with those under `root` kept within `quota` bytes.
    pub fn unattended(folder: &Path, root: &Path, quota: Option<u64>) -> Self {
        let quota = quota.map(|limit| DiskQuota::new(limit, root, folder));
        Self { room: Some((FreeSpace::default(), folder.to_owned())), quota, ..Self::default() }
    }

    pub fn is_unattended(&self) -> bool {
        self.room.is_some()
    }

    /// Whether pictures may be written now.
    pub fn has_room(&self) -> bool {
        self.trouble().is_none()
    }

    /// The size at which an unattended movie is cut.
    pub fn part_bytes(&self) -> u64 {
        self.quota.as_ref().map_or(LARGEST_PART, |quota| LARGEST_PART.min(quota.limit() / 4))
    }

    /// Passes a result on. Unattended, it keeps a failure as its trouble instead, and gives `None`.
    pub fn bear<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match (result, &mut self.room) {
            (Err(failure), Some((room, _))) => {
                room.note(&failure);
                Ok(None)
            }
            (result, _) => result.map(Some),
        }
    }

    /// Counts a frame that is left without its image.
    pub fn skip_image(&mut self) {
        self.news.skipped += 1;
    }

    /// By how much the files that only grow have, now that they are this long together.
    pub fn growth(&mut self, appended: u64) -> u64 {
        appended.saturating_sub(mem::replace(&mut self.appended, appended))
    }

    /// Counts bytes against the quota, and says whether it is time to `enforce` it.
    pub fn count(&mut self, bytes: u64) -> bool {
        self.quota.as_mut().is_some_and(|quota| quota.add(bytes))
    }

    /// As [`DiskQuota::enforce`].
    pub fn enforce(&mut self) -> Result<()> {
        let removed = self.quota.as_mut().map_or(Ok(0), DiskQuota::enforce);
        self.news.removed += self.bear(removed)?.unwrap_or(0);
        Ok(())
    }

    /// What has happened since it was last asked.
    pub fn news(&mut self) -> DiskStatus {
        DiskStatus { trouble: self.trouble(), ..mem::take(&mut self.news) }
    }

    fn trouble(&self) -> Option<String> {
        self.room.as_ref().and_then(|(room, folder)| room.trouble(folder))
    }
}
