//! Tables that belong to one type of stage, and what their rows are made from.

use crate::core::layout::ImageLayout;

/// What a pixel stage handed the host about one frame. Only that stage's table builder can read it.
pub struct StageOutput {
    /// The stage's place in the plan.
    pub stage: usize,
    /// Of the image that the stage was given.
    pub layout: ImageLayout,
    /// The same on both back ends, though a GPU's may end in unused room.
    pub words: Vec<u32>,
}

/// A CSV file. The sink puts `frame` before its columns, and `stage` after them.
#[derive(Debug, PartialEq)]
pub struct StageTable {
    /// Its name in the output folder.
    pub file: &'static str,
    /// Each one's name, and how it is written.
    pub columns: &'static [(&'static str, NumberFormat)],
}

/// How a column's numbers are written. A blank is an empty cell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NumberFormat {
    /// A count or an index.
    Whole,
    /// With this many decimals.
    Fixed(usize),
    /// Of any magnitude, such as a flux.
    Measure,
}

/// One stage's rows for one frame.
#[derive(Clone, Debug, PartialEq)]
pub struct StageRows {
    /// The stage's place in the plan.
    pub stage: usize,
    /// Row after row, with a number for each column of the stage's table.
    pub cells: Vec<f64>,
}

/// A stage that writes a table. Stages of one type share theirs.
#[derive(Clone, Debug, PartialEq)]
pub struct TableSource {
    /// The stage's place in the plan.
    pub stage: usize,
    /// What its rows have under `stage`.
    pub label: String,
    /// What it writes.
    pub table: &'static StageTable,
}
