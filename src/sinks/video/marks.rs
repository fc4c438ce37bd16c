//! The tracks' points, filed on disk by frame, so that memory does not grow with the run.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};

use bytemuck::{Pod, Zeroable};

use crate::frame::{Detection, Track};

/// One point of one track.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Mark {
    pub track: u64,
    pub detection: Detection,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Link {
    mark: Mark,
    /// The number of the same frame's previous link. Links count from 1, and 0 ends a chain.
    previous: u64,
}

/// A chain of marks for each frame.
pub struct Marks {
    /// For each frame, the number of its latest link.
    heads: File,
    links: File,
    count: u64,
}

impl Marks {
    /// Takes two empty files.
    pub fn new(heads: File, links: File) -> Self {
        Self { heads, links, count: 0 }
    }

    pub fn add(&mut self, track: &Track) -> io::Result<()> {
        for point in &track.points {
            let mark = Mark { track: track.id, detection: point.detection };
            let link = Link { mark, previous: read_slot(&mut self.heads, point.frame)? };
            self.count += 1;
            write_slot(&mut self.links, self.count, &link)?;
            write_slot(&mut self.heads, point.frame, &self.count)?;
        }
        Ok(())
    }

    pub fn of_frame(&mut self, frame: u64) -> io::Result<Vec<Mark>> {
        let (mut marks, mut number) = (Vec::new(), read_slot(&mut self.heads, frame)?);
        while number != 0 {
            let Link { mark, previous } = read_slot(&mut self.links, number)?;
            marks.push(mark);
            number = previous;
        }
        Ok(marks)
    }
}

/// A slot that was never written holds zeros.
fn read_slot<T: Pod>(file: &mut File, slot: u64) -> io::Result<T> {
    let mut value = T::zeroed();
    file.seek(SeekFrom::Start(slot * size_of::<T>() as u64))?;
    match file.read_exact(bytemuck::bytes_of_mut(&mut value)) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(T::zeroed()),
        result => result.map(|()| value),
    }
}

fn write_slot<T: Pod>(file: &mut File, slot: u64, value: &T) -> io::Result<()> {
    file.seek(SeekFrom::Start(slot * size_of::<T>() as u64))?;
    file.write_all(bytemuck::bytes_of(value))
}
