//! Opening the files that users bring, however they were packed or saved.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

/// What a gzipped file starts with.
pub const GZIP_SIGNATURE: &[u8] = b"\x1f\x8b";

/// Opens only a regular file, since a FIFO would wait for a writer.
pub fn open_regular(path: &Path) -> Result<File> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    Ok(File::open(path)?)
}

/// The bytes, unpacked if they are gzipped.
pub fn gunzipped<'a>(mut bytes: impl BufRead + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    let is_gzipped = bytes.fill_buf()?.starts_with(GZIP_SIGNATURE);
    Ok(if is_gzipped { Box::new(BufReader::new(MultiGzDecoder::new(bytes))) } else { Box::new(bytes) })
}

/// Text without its byte order mark, and turned into UTF-8 if that mark is UTF-16's. Other bytes pass unchanged.
pub fn as_utf8(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}
