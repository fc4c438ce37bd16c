//! The 9th DIMACS Challenge's `.gr`: `p sp VERTICES ARCS`, then `a FROM TO WEIGHT` for each arc.

use anyhow::{Context, Result};

use super::{Edge, GraphFile, LineReader, VertexNumbering, ensure_count, push};

const COMMENTS: &[u8] = b"c";

pub fn parse(lines: &mut LineReader) -> Result<GraphFile> {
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
