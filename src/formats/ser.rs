//! SER, the raw video of planetary cameras: a header, the frames, and then a time for each.
//!
//! Writers disagree about the byte order and misstate the depth, so both are checked against the file.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};

use super::raster::{NumberType, RasterLayout};
use super::reader::{
    ByteOrder, DecodedFrame, FrameMetadata, FrameReader, ReadOptions, checked_shape, ensure_file_holds,
};
use super::time::{ExposureMoment, ExposureTiming, StatedTime};
use crate::core::buffer::BufferPool;
use crate::core::frame::RawImage;

const HEADER_BYTES: u64 = 178;
const TIME_BYTES: u64 = 8;
/// Where the header has the start of the recording in local time, and in UTC.
const LOCAL_START_OFFSET: u64 = 162;
const START_OFFSET: u64 = 170;
/// Every time zone is a multiple of this many seconds from UTC, and at most that many.
const ZONE_STEP: f64 = 900.0;
const MAX_ZONE: f64 = 14.0 * 3600.0;
const INDI_SIGNATURE: &[u8] = b"INDI-RECORDER";
const INDI_DOUBT: &str = "INDI stamps a SER frame as it writes it, so the stamp is taken for the exposure's end \
    and is late by the readout; set `source.exposure`, `source.time_marks` and `source.time_offset`";

pub(super) struct SerReader {
    file: File,
    /// The file's length in bytes.
    length: u64,
    raster: RasterLayout,
    is_mosaic: bool,
    /// The byte order and the bits in a sample, as the header has them.
    claimed: (ByteOrder, u32),
    /// Decided from the first frame, unless the user chose it.
    order: Option<ByteOrder>,
    /// By how much the frames' stamps are ahead of UTC.
    zone: SignedDuration,
    /// Whether INDI wrote the stamps, and the user has not said what they mark.
    has_indi_stamps: bool,
    /// The positions of the frames still to be read. Damage ends them early.
    positions: Range<u64>,
}

impl SerReader {
    pub fn open(file: File, length: u64, options: &ReadOptions) -> Result<Self> {
        ensure!(length >= HEADER_BYTES, "truncated: the file ends in the SER header");
        let mut fields = [[0; 4]; 6];
        read_at(&file, 18, fields.as_flattened_mut())?;
        let mut signature = [0; INDI_SIGNATURE.len()];
        read_at(&file, 0, &mut signature)?;
        let [colour, flag, width, height, depth, count] = fields.map(u32::from_le_bytes);
        let (channels, is_mosaic) = match colour {
            0 => (1, false),
            8..=11 | 16..=19 => (1, true),
            100 | 101 => (3, false),
            _ => bail!("the SER colour id {colour} is not supported"),
        };
        let depth = options.ser_depth.map_or(depth, u32::from);
        ensure!((1..=16).contains(&depth), "the SER header claims {depth} bits; set `source.ser_depth`");
        let number = if depth <= 8 { NumberType::U8 } else { NumberType::U16 };
        let shape = checked_shape(width.into(), height.into())?;
        let raster = RasterLayout { shape, number, channels, planar: false };
        // A recording that was cut off never had its count filled in.
        let present = (length - HEADER_BYTES).div_ceil(raster.bytes() as u64).max(1);
        let frames = if count > 0 { count.into() } else { present };
        // The specification says the opposite, but this is what the common programs do.
        let claimed = (if flag == 0 { ByteOrder::Little } else { ByteOrder::Big }, depth);
        let order = options.ser_byte_order;
        let mut reader = Self {
            file,
            length,
            raster,
            is_mosaic,
            claimed,
            order,
            zone: SignedDuration::ZERO,
            has_indi_stamps: signature == INDI_SIGNATURE && options.time_marks.is_none(),
            positions: 0..frames,
        };
        if options.ser_depth.is_none() && count > 0 {
            reader.correct_depth();
        }
        reader.zone = reader.zone_of_stamps().unwrap_or_default();
        Ok(reader)
    }

    /// Takes the other sample size if only that explains the file's length.
    fn correct_depth(&mut self) {
        if self.ends_with_times() {
            return;
        }
        let claimed = self.raster.number;
        let widens = matches!(claimed, NumberType::U8);
        self.raster.number = if widens { NumberType::U16 } else { NumberType::U8 };
        // Half the length, with no times to prove it, may as well be a file that was cut in two.
        if !(self.ends_with_times() || widens && self.frame_offset(self.positions.end) == self.length) {
            self.raster.number = claimed;
        }
    }

    fn ends_with_times(&self) -> bool {
        self.time_offset(self.positions.end) == self.length && self.time_at(self.time_offset(0)).is_some()
    }

    fn frame_offset(&self, position: u64) -> u64 {
        position.saturating_mul(self.raster.bytes() as u64).saturating_add(HEADER_BYTES)
    }

    fn time_offset(&self, position: u64) -> u64 {
        self.frame_offset(self.positions.end).saturating_add(position * TIME_BYTES)
    }

    /// Reads a count of 100 ns since the year 1. Outside 1990 to 2100 it is a placeholder, or pixels.
    fn time_at(&self, offset: u64) -> Option<Timestamp> {
        const TICKS_TO_1970: i128 = 621_355_968_000_000_000;
        let mut bytes = [0; TIME_BYTES as usize];
        read_at(&self.file, offset, &mut bytes).ok()?;
        // .NET keeps flags in the two highest bits.
        let ticks = i128::from(u64::from_le_bytes(bytes) << 2 >> 2) - TICKS_TO_1970;
        let is_plausible = (631_152_000..4_102_444_800).contains(&(ticks / 10_000_000));
        is_plausible.then(|| Timestamp::from_nanosecond(ticks * 100).ok())?
    }

    fn stamp(&self, position: u64) -> Option<Timestamp> {
        // Frames beyond the header's count would lie where the times should.
        let one_more = self.positions.end + 1;
        let has_times = self.length < self.frame_offset(one_more).max(self.time_offset(one_more));
        self.time_at(self.time_offset(position)).filter(|_| has_times)
    }

    /// The header's time zone, if the first stamp is nearer to its local start than to its start in UTC.
    fn zone_of_stamps(&self) -> Option<SignedDuration> {
        let (local, utc, first) =
            (self.time_at(LOCAL_START_OFFSET)?, self.time_at(START_OFFSET)?, self.stamp(0)?);
        // The two starts are two readings of the clock, a moment apart.
        let zone = (local.duration_since(utc).as_secs_f64() / ZONE_STEP).round() * ZONE_STEP;
        let is_local = first.duration_since(local).abs() < first.duration_since(utc).abs();
        (is_local && zone.abs() <= MAX_ZONE).then(|| SignedDuration::from_secs_f64(zone))
    }

    fn timing(&self, position: u64) -> ExposureTiming {
        let Some(stamp) = self.stamp(position) else {
            let start = self.time_at(START_OFFSET).filter(|_| position == 0);
            let stated = start.map(|start| StatedTime::start(start, "SER header"));
            return ExposureTiming { stated, ..ExposureTiming::default() };
        };
        let source = if self.zone.is_zero() { "SER timestamp" } else { "SER timestamp, from local time" };
        let marks = if self.has_indi_stamps { ExposureMoment::End } else { ExposureMoment::Start };
        ExposureTiming {
            stated: Some(StatedTime { utc: stamp - self.zone, source: source.into(), marks }),
            doubts: Vec::from_iter(self.has_indi_stamps.then(|| INDI_DOUBT.into())),
            ..ExposureTiming::default()
        }
    }

    fn read_frame(&mut self, position: u64, pool: &BufferPool) -> Result<RawImage> {
        let (raster, offset) = (self.raster, self.frame_offset(position));
        ensure_file_holds(raster.shape, raster.bytes() as u64, self.length.saturating_sub(offset))?;
        raster.load(pool, |bytes| {
            read_at(&self.file, offset, bytes)?;
            if matches!(raster.number, NumberType::U16) {
                let samples = bytes.as_chunks_mut().0;
                let order = *self.order.get_or_insert_with(|| likely_order(samples, self.claimed));
                samples.iter_mut().for_each(|sample| *sample = order.read(*sample).to_ne_bytes());
            }
            Ok(())
        })
    }
}

impl FrameReader for SerReader {
    fn format(&self) -> &'static str {
        "SER"
    }

    fn frames(&self) -> Option<u64> {
        Some(self.positions.end)
    }

    fn is_mosaic(&self) -> bool {
        self.is_mosaic
    }

    fn first_timing(&self) -> ExposureTiming {
        self.timing(0)
    }

    fn whole_frames(&mut self) -> Option<u64> {
        Some(((self.length - HEADER_BYTES) / self.raster.bytes() as u64).min(self.positions.end))
    }

    fn seek(&mut self, position: u64) -> bool {
        // The first frame decides the byte order, wherever the reading starts.
        let has_moved = self.read_frame(0, &BufferPool::on_heap()).is_ok();
        if has_moved {
            self.positions.start = position;
        }
        has_moved
    }

    fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        let position = self.positions.next()?;
        let image = self.read_frame(position, pool).inspect_err(|_| self.positions.start = u64::MAX);
        Some(DecodedFrame { metadata: FrameMetadata::with_timing(self.timing(position)), image })
    }
}

impl ByteOrder {
    fn read(self, sample: [u8; 2]) -> u16 {
        match self {
            Self::Little => u16::from_le_bytes(sample),
            Self::Big => u16::from_be_bytes(sample),
        }
    }
}

/// The claimed order, unless the pixels plainly contradict it.
fn likely_order(samples: &[[u8; 2]], (claimed, depth): (ByteOrder, u32)) -> ByteOrder {
    /// Samples this far apart have the same colour, in a mosaic and in RGB.
    const SAME_COLOUR: usize = 6;
    let other = if claimed == ByteOrder::Big { ByteOrder::Little } else { ByteOrder::Big };
    let roughness = |order: ByteOrder| -> u64 {
        let pairs = samples.iter().zip(samples.iter().skip(SAME_COLOUR));
        pairs.map(|(&a, &b)| u64::from(order.read(a).abs_diff(order.read(b)))).sum()
    };
    let fits = |order: ByteOrder| samples.iter().all(|&sample| u32::from(order.read(sample)) >> depth == 0);
    // Where one byte is unused, swapping only scales the image, and smoothness proves nothing.
    let uses_both = (0..2).all(|byte| samples.iter().any(|sample| sample[byte] != 0));
    let is_wrong =
        if uses_both { 2 * roughness(other) < roughness(claimed) } else { fits(other) && !fits(claimed) };
    if is_wrong { other } else { claimed }
}

fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> Result<()> {
    file.read_exact_at(bytes, offset).context("can't read the SER file")
}
