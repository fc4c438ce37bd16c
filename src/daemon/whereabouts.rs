//! Which folder a daemon is writing to, which it must know before it can look for a checkpoint.

use std::io::{ErrorKind, Write};
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::night::OpenNight;
use crate::sources::Bookmark;
use crate::store::folder::{OutputFolder, write_whole};

const NAME: &str = ".skysift-night";

/// Kept in the output folder itself, and changed only between nights.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NightCursor {
    pub open: Option<OpenNight>,
    /// Where the nights before it ended.
    pub bookmark: Bookmark,
}

impl NightCursor {
    pub fn read(root: &OutputFolder) -> Result<Self> {
        let path = root.path_of(NAME);
        let parse = |bytes: Vec<u8>| {
            let found: Self = serde_json::from_slice(&bytes)?;
            let mut parts = found.open.iter().flat_map(|open| Path::new(&open.folder).components());
            ensure!(parts.all(|part| matches!(part, Component::Normal(_))), "it names another folder");
            Ok(found)
        };
        match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            read => read.map_err(Into::into).and_then(parse),
        }
        .with_context(|| format!("can't read {}; choose another output folder", path.display()))
    }

    /// Changes only if the disk has taken it.
    pub fn move_to(&mut self, root: &OutputFolder, next: Self) -> Result<()> {
        write_whole(&root.path_of(NAME), |file| Ok(file.write_all(&serde_json::to_vec(&next)?)?))?;
        *self = next;
        Ok(())
    }
}
