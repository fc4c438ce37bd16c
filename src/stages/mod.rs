//! The stages, one folder each, and their registry. Stages never import each other.

pub mod common;
pub mod harness;
pub mod op;
pub mod search;

use std::any::Any;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::core::frame::{FrameRecord, InjectionRecovery, Track};
use crate::core::layout::ImageLayout;
use crate::core::table::{StageOutput, StageTable};
use crate::sources;
use common::ImageAccess;
use harness::SelfTest;
use op::{Op, OpTable};
use search::{SearchStage, calibrate, detect, shift, stack, track, whiten};

/// Declares all that has a case for each op. A line is `Variant(module)`, or `Variant(module, Table)` for an
/// op that writes a table. The module has a `Config` that implements [`Op`], and a `selftest` module with the
/// functions of a [`SelfTest`].
macro_rules! register_ops {
    ($($variant:ident($module:ident $(, $table:ident)?),)*) => {
        /// The stages that may stand anywhere in a pipeline, and more than once.
        pub mod ops {
            $(pub mod $module;)*
        }

        /// A `[[stage]]` of a pipeline file. `needs` names a stage that must come earlier, and one that
        /// `repeats` may appear more than once.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(tag = "type", rename_all = "lowercase")]
        pub enum Config {
            Calibrate(calibrate::Config),
            Shift(shift::Config),
            #[schemars(extend("needs" = "shift"))]
            Whiten(whiten::Config),
            #[schemars(extend("needs" = "whiten"))]
            Detect(detect::Config),
            #[schemars(extend("needs" = "detect"))]
            Track(track::Config),
            #[schemars(extend("needs" = "detect"))]
            Stack(stack::Config),
            $(
                #[schemars(extend("repeats" = true))]
                $variant(ops::$module::Config),
            )*
        }

        impl Config {
            fn name_and_kind(&self) -> (&'static str, StageKind<'_>) {
                match self {
                    Self::Calibrate(config) => ("calibrate", StageKind::Search(SearchStage::Calibrate(config))),
                    Self::Shift(config) => ("shift", StageKind::Search(SearchStage::Shift(config))),
                    Self::Whiten(config) => ("whiten", StageKind::Search(SearchStage::Whiten(config))),
                    Self::Detect(config) => ("detect", StageKind::Search(SearchStage::Detect(config))),
                    Self::Track(config) => ("track", StageKind::Track(config)),
                    Self::Stack(config) => ("stack", StageKind::Search(SearchStage::Stack(config))),
                    $(Self::$variant(config) => (stringify!($module), StageKind::Op(config)),)*
                }
            }

            /// The stage that has these options, if the op is registered.
            pub fn from_op(op: &dyn Op) -> Option<Self> {
                let op: &dyn Any = op;
                None$(.or_else(|| op.downcast_ref().cloned().map(Self::$variant)))*
            }

            /// Reads the files that it names, as `source` reads the frames.
            pub fn load(&mut self, source: &sources::Config) -> Result<()> {
                match self {
                    Self::Calibrate(config) => config.load(source),
                    $(Self::$variant(config) => config.load(source),)*
                    _ => Ok(()),
                }
            }

            /// What writes its table, if it has one.
            pub fn table_builder(&self) -> Option<TableBuilder> {
                match self {
                    $($(Self::$variant(config) => Some(TableBuilder::$variant(ops::$module::$table::from(config))),)?)*
                    _ => None,
                }
            }
        }

        /// The self-test of each op, and that of the sums of `stack`.
        pub const SELF_TESTS: &[SelfTest] = &[
            $(SelfTest {
                name: stringify!($module),
                compare: ops::$module::selftest::compare,
                time: ops::$module::selftest::time,
            },)*
            SelfTest { name: "stack", compare: stack::selftest::compare, time: stack::selftest::time },
        ];

        /// Every table that an op may write.
        pub const TABLES: &[StageTable] = &[$($(ops::$module::$table::TABLE,)?)*];

        /// The [`OpTable`] of any op. Checkpoints hold it by the name of its variant.
        #[derive(Clone, Serialize, Deserialize)]
        pub enum TableBuilder {
            $($($variant(ops::$module::$table),)?)*
        }

        impl TableBuilder {
            /// See [`OpTable::TABLE`].
            pub fn table(&self) -> &'static StageTable {
                match self {
                    $($(Self::$variant(_) => &ops::$module::$table::TABLE,)?)*
                }
            }

            /// See [`OpTable::write`].
            pub fn write(&mut self, record: &FrameRecord, output: Option<&StageOutput>, detected: u64) -> Result<Vec<f64>> {
                match self {
                    $($(Self::$variant(table) => ops::$module::$table::write(table, record, output, detected),)?)*
                }
            }

            /// See [`OpTable::credit`].
            pub fn credit(&mut self, tracks: &[Track]) {
                match self {
                    $($(Self::$variant(table) => ops::$module::$table::credit(table, tracks),)?)*
                }
            }

            /// See [`OpTable::recovery`].
            pub fn recovery(&self) -> Option<InjectionRecovery> {
                match self {
                    $($(Self::$variant(table) => ops::$module::$table::recovery(table),)?)*
                }
            }
        }
    };
}

// In the order of the reference.
register_ops! {
    Inject(inject, InjectionTable),
    Add(add),
    Noise(noise),
    Diffuse(diffuse),
    Matmul(matmul),
    Similar(similar, SimilarityTable),
    Paths(paths, PathTable),
    Kernel(kernel),
}

/// A stage's options, by the way that the engine runs it.
#[derive(Clone, Copy)]
pub enum StageKind<'a> {
    /// A pixel stage of the search chain.
    Search(SearchStage<'a>),
    /// The linker, which works on detections.
    Track(&'a track::Config),
    Op(&'a dyn Op),
}

impl Config {
    pub fn kind(&self) -> StageKind<'_> {
        self.name_and_kind().1
    }

    fn as_op(&self) -> Option<&dyn Op> {
        if let StageKind::Op(op) = self.kind() { Some(op) } else { None }
    }

    /// Checks what the range of a single option can't say, and what its options ask of `earlier` stages.
    pub fn validate(&self, earlier: &[Self]) -> Result<(), String> {
        let stream = |stage: &Self| stage.as_op()?.random_stream();
        if stream(self).is_some() && earlier.iter().any(|other| stream(other) == stream(self)) {
            warn!("two stages have the same seed, and so draw the same numbers; give one another `seed`");
        }
        match self.kind() {
            StageKind::Search(stage) => stage.validate(earlier.is_empty()),
            StageKind::Track(config) => config.validate(),
            StageKind::Op(op) => {
                op.validate(&Vec::from_iter(earlier.iter().map(|stage| stage.name_and_kind().0)))
            }
        }
    }

    /// The layout of its result, or why it can't take an image of the `given` one.
    pub fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        match self.kind() {
            StageKind::Search(stage) => stage.layout(given),
            StageKind::Track(_) => Ok(given),
            StageKind::Op(op) => op.layout(given),
        }
    }

    /// What it does to the image.
    pub fn image_access(&self) -> ImageAccess {
        match self.kind() {
            StageKind::Search(stage) => stage.image_access(),
            StageKind::Track(_) => ImageAccess::Reads,
            StageKind::Op(op) => op.image_access(),
        }
    }

    /// Whether it uses what `shift` has measured, and so needs the same grid of pixels.
    pub fn builds_on_shift(&self) -> bool {
        matches!(self.kind(), StageKind::Search(stage) if stage.builds_on_shift())
            || self.as_op().is_some_and(Op::builds_on_shift)
    }

    /// Whether it reads the cutouts of the detections.
    pub fn needs_cutouts(&self) -> bool {
        matches!(self.kind(), StageKind::Track(_)) || self.as_op().is_some_and(Op::needs_cutouts)
    }

    /// Whether it adds simulated objects to the frames.
    pub fn injects_objects(&self) -> bool {
        matches!(self, Self::Inject(_))
    }
}
