//! Passes bytes to another thread a piece at a time, so that a large state is never in memory twice.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, bounded};

const PIECE_BYTES: usize = 1 << 20;
const WAITING_PIECES: usize = 8;

/// The end that is read.
pub struct ByteStream(Receiver<Option<Vec<u8>>>);

/// The end that is written.
pub struct ByteSender(Sender<Option<Vec<u8>>>);

impl ByteStream {
    pub fn new() -> (ByteSender, Self) {
        let (sender, receiver) = bounded(WAITING_PIECES);
        (ByteSender(sender), Self(receiver))
    }

    /// Hands each piece to `take`. Fails if the sender gives up before the end.
    pub fn read(&self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        while let Some(piece) = self.0.recv().ok().context("its contents broke off")? {
            take(&piece)?;
        }
        Ok(())
    }
}

impl ByteSender {
    /// Sends what `fill` writes, and waits until nearly all of it has been read or the reader has gone.
    pub fn send(mut self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let mut buffered = BufWriter::with_capacity(PIECE_BYTES, &mut self);
        fill(&mut buffered)?;
        buffered.flush()?;
        drop(buffered);
        self.0.send(None).ok();
        Ok(())
    }
}

impl Write for ByteSender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        // A reader that has failed reports that itself.
        self.0.send(Some(piece.to_vec())).ok();
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use anyhow::bail;

    use super::*;

    #[test]
    fn all_bytes_arrive_or_the_reader_fails() {
        let bytes = Vec::from_iter((0..20 * PIECE_BYTES + 5).map(|n| (n % 251) as u8));
        let pass = |gives_up: bool| {
            let ((sender, stream), mut read) = (ByteStream::new(), Vec::new());
            let fill = |into: &mut dyn Write| {
                into.write_all(&bytes)?;
                if gives_up { bail!("gave up") } else { Ok(()) }
            };
            thread::scope(|scope| {
                scope.spawn(|| sender.send(fill));
                stream.read(|piece| read.write_all(piece))
            })
            .map(|()| read == bytes)
        };
        assert!(pass(false).unwrap() && pass(true).is_err());
        let (sender, _) = ByteStream::new();
        sender.send(|into| Ok(into.write_all(&bytes)?)).unwrap();
    }
}
