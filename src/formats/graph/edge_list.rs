//! `FROM TO WEIGHT` on each line, or `FROM TO` on each for weights of 1. The vertices are the numbers
//! that occur. The first line may name the columns.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::{Edge, GraphFile, LineReader, VertexNumbering, push};

const COMMENTS: &[u8] = b"#%";

pub fn parse(lines: &mut LineReader) -> Result<GraphFile> {
    let (mut listed, mut columns) = (Vec::new(), None);
    while let Some(mut fields) = lines.next(COMMENTS)?.map(|fields| fields.before(COMMENTS)) {
        let names_columns = columns.is_none() && fields.clone().all(is_name);
        let weighted = *columns.get_or_insert_with(|| fields.clone().count()) > 2;
        if names_columns {
            ensure!(!fields.take(2).any(names_weight), "the columns must be in the order from, to, weight");
        } else {
            let numbers = [fields.whole_or_float("a vertex")?, fields.whole_or_float("a second vertex")?];
            push(&mut listed, (numbers, if weighted { fields.weight()? } else { 1.0 }))?;
            fields.end()?;
        }
    }
    ensure!(!listed.is_empty(), "there are no edges");

    let mut numbers: Vec<u64> = listed.iter().flat_map(|(numbers, _)| *numbers).collect();
    numbers.par_sort_unstable();
    numbers.dedup();
    numbers.shrink_to_fit();
    let vertex = |number| numbers.partition_point(|&other| other < number) as u32;
    let edges = listed.par_iter().map(|&(ends, weight)| Edge { ends: ends.map(vertex), weight }).collect();
    Ok(GraphFile { numbering: VertexNumbering::Listed(numbers), edges, undirected: false })
}

fn names_weight(field: &[u8]) -> bool {
    let name = String::from_utf8_lossy(field).trim_matches('"').to_lowercase();
    matches!(&*name, "weight" | "w" | "cost" | "length" | "distance")
}

fn is_name(field: &[u8]) -> bool {
    field.first().is_some_and(|first| first.is_ascii_alphabetic() || *first == b'"')
}
