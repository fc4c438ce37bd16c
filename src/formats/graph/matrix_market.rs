//! A square Matrix Market matrix in coordinates. Each entry is an arc from its row to its column.

use anyhow::{Context, Result, ensure};

use super::{Edge, GraphFile, LineReader, VertexNumbering, ensure_count, push};

const COMMENTS: &[u8] = b"%";

pub fn parse(lines: &mut LineReader) -> Result<GraphFile> {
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
