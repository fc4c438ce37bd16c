//! Graphs as text: DIMACS shortest-path files, Matrix Market files and edge lists, gzipped or not.

mod cells;
mod edge_list;
mod lines;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::lines::{LineFields, LineReader};
use crate::core::edge::{Edge, MAX_ARCS, ensure_graph_fits};
use crate::core::input_file::{as_utf8, gunzipped};
use crate::core::memory::free_memory;

/// The first word and the first line's end are within this many.
const SNIFFED_BYTES: u64 = 4096;

/// The graph that a file holds.
#[derive(Debug, PartialEq)]
pub struct GraphFile {
    /// What the file calls its vertices.
    pub numbering: VertexNumbering,
    /// In the file's order.
    pub edges: Vec<Edge>,
    /// Whether the file says that its edges go both ways.
    pub undirected: bool,
}

/// The file's numbers for the vertices 0, 1, 2 and so on.
#[derive(Debug, PartialEq)]
pub enum VertexNumbering {
    /// From 1 up to this.
    FromOne(usize),
    /// These, in rising order.
    Listed(Vec<u64>),
}

impl VertexNumbering {
    /// How many vertices there are.
    pub fn vertices(&self) -> usize {
        match self {
            Self::FromOne(count) => *count,
            Self::Listed(numbers) => numbers.len(),
        }
    }

    /// The file's number for a vertex.
    pub fn number(&self, vertex: usize) -> u64 {
        match self {
            Self::FromOne(_) => vertex as u64 + 1,
            Self::Listed(numbers) => numbers[vertex],
        }
    }

    /// The vertex with a number of the file's, or what is wrong with the number.
    pub fn vertex(&self, number: u64) -> Result<u32> {
        let found = match self {
            Self::FromOne(count) => (1..=*count as u64).contains(&number).then(|| number as usize - 1),
            Self::Listed(numbers) => numbers.binary_search(&number).ok(),
        };
        found.map(|vertex| vertex as u32).with_context(|| {
            let (first, last) = (self.number(0), self.number(self.vertices() - 1));
            format!("there is no vertex {number}: the graph has {}, from {first} to {last}", self.vertices())
        })
    }

    fn from_one(count: u64) -> Result<Self> {
        ensure!(
            (1..=MAX_ARCS as u64).contains(&count),
            "a graph has from 1 to {MAX_ARCS} vertices, not {count}"
        );
        Ok(Self::FromOne(count as usize))
    }

    /// Reads the two ends of an edge.
    fn ends(&self, fields: &mut LineFields) -> Result<[u32; 2]> {
        Ok([self.vertex(fields.whole("a vertex")?)?, self.vertex(fields.whole("a second vertex")?)?])
    }
}

/// Reads a file. Its name or its first line tells its format.
pub fn read(path: &Path) -> Result<GraphFile> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let read = || parse(&name, BufReader::new(File::open(path)?));
    read().with_context(|| format!("can't read {}", path.display()))
}

fn parse(name: &str, file: impl BufRead) -> Result<GraphFile> {
    let (name, mut text) = (name.trim_end_matches(".gz"), BufReader::new(as_utf8(gunzipped(file)?)));
    let mut start = Vec::new();
    (&mut text).take(SNIFFED_BYTES).read_to_end(&mut start)?;
    let first_word = start.trim_ascii_start().split(u8::is_ascii_whitespace).next().unwrap_or_default();
    let format = if name.ends_with(".mtx") || first_word.eq_ignore_ascii_case(b"%%MatrixMarket") {
        parse_matrix_market
    } else if name.ends_with(".gr") || matches!(first_word, b"c" | b"p") {
        parse_dimacs
    } else {
        edge_list::parse
    };
    let mut text = start.as_slice().chain(text);
    // Spreadsheets on a Mac may end lines with CR alone.
    let line_end = if start.contains(&b'\r') && !start.contains(&b'\n') { b'\r' } else { b'\n' };
    let mut lines = LineReader::new(&mut text, line_end);
    format(&mut lines).with_context(|| lines.location())
}

/// Adds an edge. A header's count is never trusted with an allocation.
fn push<T>(edges: &mut Vec<T>, edge: T) -> Result<()> {
    // Below this many, asking how much is free takes longer than the whole file.
    const FEW: usize = 1 << 20;
    ensure!(edges.len() < MAX_ARCS / 2, "there are more than {} edges", MAX_ARCS / 2);
    if edges.len() == edges.capacity() && edges.len() >= FEW {
        ensure_graph_fits(2 * size_of_val(&edges[..]), free_memory(), "memory")?;
    }
    edges.try_reserve(1).context("the edges don't fit in memory")?;
    edges.push(edge);
    Ok(())
}

/// Catches a file that was cut short.
fn ensure_count(edges: &[Edge], stated: u64) -> Result<()> {
    ensure!(
        edges.len() as u64 == stated,
        "the header promises {stated} edges, but there are {}",
        edges.len()
    );
    Ok(())
}

/// The 9th DIMACS Challenge's `.gr`: `p sp VERTICES ARCS`, then `a FROM TO WEIGHT` for each arc.
fn parse_dimacs(lines: &mut LineReader) -> Result<GraphFile> {
    const COMMENTS: &[u8] = b"c";
    let mut problem = lines.next(COMMENTS)?.context("there is no line `p sp VERTICES ARCS`")?;
    problem.word(&["p"])?;
    problem.word(&["sp"])?;
    let numbering = VertexNumbering::from_one(problem.whole("the number of vertices")?)?;
    let stated = problem.whole("the number of arcs")?;
    problem.end()?;

    let mut edges = Vec::new();
    while let Some(mut arc) = lines.next(COMMENTS)? {
        arc.word(&["a"])?;
        push(&mut edges, Edge { ends: numbering.ends(&mut arc)?, weight: arc.weight()? })?;
        arc.end()?;
    }
    ensure_count(&edges, stated)?;
    Ok(GraphFile { numbering, edges, undirected: false })
}

/// A square Matrix Market matrix in coordinates. Each entry is an arc from its row to its column.
fn parse_matrix_market(lines: &mut LineReader) -> Result<GraphFile> {
    const COMMENTS: &[u8] = b"%";
    let mut banner = lines.next(&[])?.context("the file is empty")?;
    for word in ["%%MatrixMarket", "matrix", "coordinate"] {
        banner.word(&[word])?;
    }
    let weighted = banner.word(&["real", "double", "integer", "unsigned-integer", "pattern"])? != "pattern";
    let undirected = banner.word(&["general", "symmetric"])? == "symmetric";

    let mut size = lines.next(COMMENTS)?.context("there is no line `ROWS COLUMNS ENTRIES`")?;
    let (rows, columns) = (size.whole("the number of rows")?, size.whole("the number of columns")?);
    ensure!(
        rows == columns,
        "a graph's matrix is square, but this one has {rows} rows and {columns} columns"
    );
    let (numbering, stated) = (VertexNumbering::from_one(rows)?, size.whole("the number of entries")?);
    size.end()?;

    let mut edges = Vec::new();
    while let Some(mut entry) = lines.next(COMMENTS)? {
        let ends = numbering.ends(&mut entry)?;
        push(&mut edges, Edge { ends, weight: if weighted { entry.weight()? } else { 1.0 } })?;
        entry.end()?;
    }
    ensure_count(&edges, stated)?;
    Ok(GraphFile { numbering, edges, undirected })
}
