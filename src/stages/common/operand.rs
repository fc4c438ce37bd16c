//! An image that a stage's options name.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::image_view::ImageView;
use crate::core::frame::Shape;
use crate::sources;

/// A path in a pipeline file and, once the plan has loaded it, its pixels.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ImageOperand {
    path: PathBuf,
    #[serde(skip)]
    image: Option<Arc<(Shape, Vec<f32>)>>,
}

impl ImageOperand {
    /// An image that comes from no file.
    pub fn new(shape: Shape, pixels: Vec<f32>) -> Self {
        Self { path: PathBuf::new(), image: Some(Arc::new((shape, pixels))) }
    }

    /// Reads the file that the option `key` names, as `source` reads the frames.
    pub fn load(&mut self, key: &str, source: &sources::Config) -> Result<()> {
        let read = || {
            let mut images = sources::read_all(&self.path, source)?;
            let image = images.next().context("it holds no image")??;
            ensure!(images.next().is_none(), "it holds several images; name a file with one");
            Ok(image)
        };
        let image = read().with_context(|| format!("can't use {key} = {:?}", self.path))?;
        self.image = Some(Arc::new(image));
        Ok(())
    }

    /// Its pixels; none before it is loaded.
    pub fn view(&self) -> ImageView<'_> {
        let nothing = ImageView::new(&[], Shape { width: 0, height: 0 });
        self.image.as_deref().map_or(nothing, |(shape, pixels)| ImageView::new(pixels, *shape))
    }
}
