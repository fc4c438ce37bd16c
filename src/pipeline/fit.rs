//! Whether a plan fits frames of a given shape, and what its stages make of that shape.

use anyhow::{Context, Result, ensure};

use super::{Plan, PlanError};
use crate::core::buffer::BufferPool;
use crate::core::frame::{MAX_PIXELS, Shape};
use crate::core::layout::{ImageLayout, StageLayouts};
use crate::formats::ImageFile;
use crate::sources::InputFiles;
use crate::{sinks, stages};

/// Files that are tried before a run, in case the first are damaged.
const TRIED_FILES: usize = 64;
/// Readable ones that are, in case the first is a lone exception in size.
const TRIED_SHAPES: usize = 2;

const KEEP_THE_GRID: &str =
    "needs the pixels that `shift` measured, and a stage in between changes their grid";

impl Plan {
    /// How each stage sees frames of this shape, or why one can't.
    pub fn layouts(&self, input: Shape) -> Result<StageLayouts> {
        let mut layouts = StageLayouts::new(ImageLayout::whole(input));
        for (index, stage) in self.stages.iter().enumerate() {
            let (label, given) = (self.label(index), layouts.last());
            ensure!(
                !stage.builds_on_shift() || given == layouts.searched(),
                "`{label}` {KEEP_THE_GRID}; move that stage above `shift`"
            );
            let layout =
                stage.layout(given).with_context(|| format!("`{label}` can't take frames of {input}"))?;
            let Shape { width, height } = layout.shape;
            ensure!(
                width.saturating_mul(height) <= MAX_PIXELS,
                "`{label}` would make frames of {}, and the limit is {MAX_PIXELS} pixels",
                layout.shape
            );
            layouts.push(layout);
        }
        let marks_tracks = self.sinks.iter().any(|sink| matches!(sink, sinks::Config::Video(_)))
            && self.stages.iter().any(|stage| matches!(stage, stages::Config::Track(_)));
        ensure!(!marks_tracks || layouts.last() == layouts.searched(), "the `video` sink {KEEP_THE_GRID}");
        Ok(layouts)
    }

    /// Refuses an input whose first frames don't fit, so that nothing is written for it. Gives their shape.
    pub fn admit(&self, files: &InputFiles) -> Result<Option<Shape>, PlanError> {
        let (options, pool) = (self.source.options(), BufferPool::on_heap());
        let shape_in =
            |path| Some(ImageFile::open(path, &options).ok()?.next_frame(&pool)?.image.ok()?.shape);
        let shapes = files.paths().iter().take(TRIED_FILES).filter_map(|path| shape_in(path));
        let mut refusal = Ok(None);
        for shape in shapes.take(TRIED_SHAPES) {
            let Err(cause) = self.layouts(shape) else { return Ok(Some(shape)) };
            refusal = Err(PlanError::new(&self.name, format!("{cause:#}")));
        }
        refusal
    }
}
