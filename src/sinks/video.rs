//! The `video` sink: a movie of the processed frames, with the tracks marked.
//!
//! A track closes long after its first frame has passed. So pictures and markers wait on disk, and are
//! put together when the run ends. A daemon never ends, and cuts its movie into parts.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use bytemuck::{Pod, Zeroable};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sink::{SharedFolder, Sink, SinkKind, SinkNeeds, SinkOffsets, SinkOptions, SinkRole};
use crate::core::append_log::AppendLog;
use crate::core::files::{BOOKKEEPING, cannot_write, remove, size_or_zero, write_whole};
use crate::core::frame::{Detection, FrameRecord, Shape, Track, TrackPoint};
use crate::core::layout::ImageLayout;
use crate::core::summary::RunSummary;
use crate::formats::picture::GreyPicture;
use crate::formats::video::{VideoEncoder, ensure_available};

/// The movie's file, or that of its first part.
const NAME: &str = "movie.mp4";
/// The key of the parts in a checkpoint.
const STATE: &str = "movie";
/// Some players refuse anything smaller.
const SMALLEST: Shape = Shape { width: 16, height: 16 };

/// Luma in the limited range.
const BLACK: u8 = 16;
const WHITE: u8 = 235;
/// The U and V of every grey.
const NEUTRAL: u8 = 128;
/// The Y, U and V of a bright green.
const GREEN: [u8; 3] = [175, 75, 55];
/// How far an outline keeps from its object, and half its width, in the movie's pixels.
const RADIUS: f32 = 11.0;
const HALF_STROKE: f32 = 0.9;
/// Digits of three by five dots: an octal digit for each row, from the top.
const DIGITS: [u16; 10] =
    [0o75557, 0o26227, 0o71747, 0o71717, 0o55711, 0o74717, 0o74757, 0o71111, 0o75757, 0o75717];
/// The side of a dot, in pixels.
const DOT: usize = 2;

pub const KIND: SinkKind = SinkKind {
    name: "video",
    role: SinkRole::Images,
    files: |spec| spec.options::<Config>().map(|_| NAME).collect(),
    open: |spec, folder, offsets| {
        Ok(Box::new(MovieSink::open(folder, spec.options().next(), offsets.state(STATE))))
    },
    is_part: |name| name.starts_with("movie") && name.ends_with(".mp4"),
};

/// Writes `movie.mp4`: the last image stage's output, stretched, with the tracks marked. Needs a build
/// with the `video` feature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Frames shown per second.
    #[schemars(range(min = 1, max = 240))]
    pub fps: u16,
    /// The longest side in pixels. Larger frames are binned by a whole factor to fit.
    #[schemars(range(min = 16, max = 4096))]
    pub max_size: u16,
}

impl Default for Config {
    fn default() -> Self {
        Self { fps: 10, max_size: 1280 }
    }
}

impl SinkOptions for Config {
    fn validate(&self) -> Result<()> {
        ensure_available()
    }

    fn needs(&self) -> SinkNeeds {
        SinkNeeds { images: true, ..SinkNeeds::default() }
    }
}

struct MovieSink {
    folder: SharedFolder,
    /// `None` if the pipeline has no such sink, though an earlier one may have left parts.
    config: Option<Config>,
    /// The part that grows.
    open: Option<MoviePart>,
    /// Parts that are cut off, oldest first.
    closed: Vec<MoviePart>,
    /// Works on the first of them.
    encoder: Option<JoinHandle<Result<u64>>>,
    /// Tracks are in the input's pixels, and pictures in the cropped and binned ones.
    layout: Option<ImageLayout>,
}

impl MovieSink {
    fn open(folder: &SharedFolder, config: Option<&Config>, mut closed: Vec<MoviePart>) -> Self {
        closed.retain(|part| part.is_on_disk(folder.path()));
        for damaged in closed.extract_if(.., |part| !part.is_readable(folder.path())) {
            tracing::warn!("the frames that waited for {} are damaged, and are left out", damaged.name());
            let _ = damaged.discard(folder.path());
        }
        let open = closed.pop_if(|last| !last.is_cut && Some(&last.config) == config);
        Self { folder: folder.clone(), config: config.cloned(), open, closed, encoder: None, layout: None }
    }

    /// Waits for the encoder, discards the part that it was given, and returns the movie's size.
    fn join(&mut self, encoder: JoinHandle<Result<u64>>) -> Result<u64> {
        let size = encoder.join().map_err(|_| anyhow!("the movie's encoder crashed"))??;
        self.closed.remove(0).discard(self.folder.path())?;
        Ok(size)
    }
}

impl Sink for MovieSink {
    /// A frame with no image stays black, so that the movie's frames keep their numbers.
    fn write_frame(&mut self, record: &FrameRecord, _: &dyn Fn() -> bool) -> Result<()> {
        let Some(config) = &self.config else { return Ok(()) };
        // The movie's sides are rounded up to even numbers, which must not pass the limit.
        let max_size = usize::from(config.max_size) / 2 * 2;
        let picture =
            record.image.as_ref().map_or(GreyPicture::NONE, |image| GreyPicture::of(image, max_size));
        self.layout = record.layout.or(self.layout);
        let new = || MoviePart { config: config.clone(), first: record.origin.index, ..MoviePart::default() };
        let part = self.open.get_or_insert_with(new);
        part.add_picture(self.folder.path(), record.origin.index, &picture)
    }

    fn write_track(&mut self, track: &Track, _: &dyn Fn() -> bool) -> Result<()> {
        let Some(part) = &mut self.open else { return Ok(()) };
        let marker = |&TrackPoint { frame, detection, .. }: &TrackPoint| {
            let Detection { x, y, reach, .. } =
                self.layout.map_or(detection, |layout| in_working_pixels(detection, layout));
            TrackMarker { frame, track: track.id, position: [x, y], unused: [0; 2], reach }
        };
        part.add_markers(self.folder.path(), &Vec::from_iter(track.points.iter().map(marker)))
    }

    fn flush(&mut self, offsets: &mut SinkOffsets) -> Result<()> {
        offsets.set_state(STATE, Vec::from_iter(self.closed.iter().chain(&self.open)))
    }

    fn end_part(&mut self, min_bytes: u64) -> Result<()> {
        let is_full = |part: &&mut MoviePart| part.has_pictures() && part.picture_bytes >= min_bytes;
        if let Some(part) = self.open.as_mut().filter(is_full) {
            // It is claimed now, so that resuming from the next checkpoint does not remove the file.
            self.folder.claim(&part.name())?;
            part.is_cut = true;
            self.closed.extend(self.open.take());
        }
        Ok(())
    }

    /// Keeps the closed parts encoding, one at a time.
    fn publish(&mut self, _: &SinkOffsets) -> Result<u64> {
        let done = self.encoder.take_if(|encoder| encoder.is_finished());
        let size = done.map_or(Ok(0), |done| self.join(done))?;
        if let Some(part) = self.closed.first().filter(|_| self.encoder.is_none()).cloned() {
            let (folder, thread) = (self.folder.clone(), thread::Builder::new().name("movie".to_owned()));
            folder.claim(&part.name())?;
            self.encoder =
                Some(thread.spawn(move || part.encode(folder.path())).context("can't start a thread")?);
        }
        Ok(size)
    }

    /// Encodes all that is left. The open part of an interrupted run stays on disk too, to be resumed.
    fn finish(&mut self, offsets: &SinkOffsets, summary: &RunSummary) -> Result<()> {
        while !self.closed.is_empty() {
            self.publish(offsets)?;
            self.encoder.take().map(|encoder| self.join(encoder)).transpose()?;
        }
        let Some(part) = self.open.take() else { return Ok(()) };
        if part.has_pictures() {
            self.folder.claim(&part.name())?;
            part.encode(self.folder.path())?;
        } else {
            tracing::warn!("there is no {}, because no frame was processed", part.name());
        }
        if summary.interrupted { Ok(()) } else { part.discard(self.folder.path()) }
    }
}

impl Drop for MovieSink {
    fn drop(&mut self) {
        // It must not write on after the folder has been given up.
        drop(self.encoder.take().map(JoinHandle::join));
    }
}

fn in_working_pixels(detection: Detection, layout: ImageLayout) -> Detection {
    let [x, y] = layout.to_working([detection.x.into(), detection.y.into()]).map(|place| place as f32);
    Detection { x, y, reach: detection.reach.map(|part| part / layout.bin as f32), ..detection }
}

/// A part of the movie that waits on disk: its pictures in one file, and the markers in another. The files
/// may be longer than it says, after a crash or a failed write.
#[derive(Clone, Default, Serialize, Deserialize)]
struct MoviePart {
    config: Config,
    /// Whether it has stopped growing.
    is_cut: bool,
    /// The index of its first frame.
    first: u64,
    frames: u64,
    /// The even shape that holds every picture so far; `None` until there is one.
    shape: Option<Shape>,
    picture_bytes: u64,
    #[serde(rename = "mark_bytes")]
    marker_bytes: u64,
}

impl MoviePart {
    /// The movie's file.
    fn name(&self) -> String {
        if self.first == 0 { NAME.to_owned() } else { format!("movie_{:06}.mp4", self.first) }
    }

    fn has_pictures(&self) -> bool {
        self.shape.is_some()
    }

    /// Whether its files are there. They are removed once it is encoded.
    fn is_on_disk(&self, folder: &Path) -> bool {
        let lengths = self.paths(folder).map(|path| size_or_zero(&path));
        lengths[0] >= self.picture_bytes && lengths[1] >= self.marker_bytes
    }

    /// Whether its pictures can be stepped through. If not, encoding would fail at every attempt.
    fn is_readable(&self, folder: &Path) -> bool {
        let [path, _] = self.paths(folder);
        let Ok(file) = File::open(path) else { return self.frames == 0 };
        let most = self.shape.unwrap_or(SMALLEST);
        let step = |start: u64, _| {
            // The frame's index, and the picture's width, height and binning.
            let mut head = [0u64; 4];
            file.read_exact_at(bytemuck::bytes_of_mut(&mut head), start).ok()?;
            let [_, width, height, _] = head;
            let fits = width <= most.width as u64 && height <= most.height as u64;
            fits.then(|| start + size_of_val(&head) as u64 + width * height)
        };
        (0..self.frames).try_fold(0, step) == Some(self.picture_bytes)
    }

    fn add_picture(&mut self, folder: &Path, frame: u64, picture: &GreyPicture) -> Result<()> {
        let mut bytes = frame.to_le_bytes().to_vec();
        picture.store(&mut bytes)?;
        let [path, _] = self.paths(folder);
        append(path, &mut self.picture_bytes, &bytes)?;
        self.frames += 1;
        if !picture.greys.is_empty() {
            let Shape { width, height } = self.shape.unwrap_or(SMALLEST);
            self.shape = Some(Shape {
                width: width.max(picture.shape.width).next_multiple_of(2),
                height: height.max(picture.shape.height).next_multiple_of(2),
            });
        }
        Ok(())
    }

    fn add_markers(&mut self, folder: &Path, markers: &[TrackMarker]) -> Result<()> {
        let [_, path] = self.paths(folder);
        append(path, &mut self.marker_bytes, bytemuck::cast_slice(markers))
    }

    /// Draws and encodes every frame, under a name that has been claimed. Returns the movie's size.
    fn encode(&self, folder: &Path) -> Result<u64> {
        let (Some(shape), path) = (self.shape, folder.join(self.name())) else { return Ok(0) };
        tracing::info!("encoding {} frames as {}", self.frames, self.name());
        write_whole(&path, |file| {
            self.draw(folder, VideoEncoder::create(file.try_clone()?, shape, self.config.fps)?, shape)
        })?;
        Ok(size_or_zero(&path))
    }

    fn discard(&self, folder: &Path) -> Result<()> {
        self.paths(folder).iter().try_for_each(|path| remove(path))
    }

    fn draw(&self, folder: &Path, mut encoder: VideoEncoder, shape: Shape) -> Result<()> {
        let [pictures_path, markers_path] = self.paths(folder);
        let mut pictures = BufReader::new(File::open(pictures_path)?);
        let mut markers = vec![TrackMarker::zeroed(); self.marker_bytes as usize / size_of::<TrackMarker>()];
        if !markers.is_empty() {
            File::open(markers_path)?.read_exact(bytemuck::cast_slice_mut(&mut markers))?;
        }
        markers.sort_by_key(|marker| marker.frame);
        for _ in 0..self.frames {
            let mut index = [0; 8];
            pictures.read_exact(&mut index)?;
            let frame = u64::from_le_bytes(index);
            let mut canvas = MovieFrame::from_picture(&GreyPicture::load(&mut pictures)?, shape);
            let from_here = markers[markers.partition_point(|marker| marker.frame < frame)..].iter();
            from_here.take_while(|marker| marker.frame == frame).for_each(|marker| canvas.draw(marker));
            encoder.write(canvas.planes())?;
        }
        encoder.finish()
    }

    fn paths(&self, folder: &Path) -> [PathBuf; 2] {
        ["pictures", "marks"].map(|kind| folder.join(format!("{BOOKKEEPING}movie-{}.{kind}", self.first)))
    }
}

/// Replaces whatever lies beyond `length`.
fn append(path: PathBuf, length: &mut u64, bytes: &[u8]) -> Result<()> {
    let appended = AppendLog::open(&path, *length).and_then(|mut log| log.append(bytes));
    appended.with_context(|| cannot_write(&path))?;
    *length += bytes.len() as u64;
    Ok(())
}

/// One point of one track, in the processed image's pixels.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TrackMarker {
    frame: u64,
    track: u64,
    position: [f32; 2],
    /// Keeps the layout of the markers that a stopped run has stored.
    unused: [u32; 2],
    reach: [f32; 2],
}

/// One frame of the movie, in the planes that an encoder takes.
struct MovieFrame {
    shape: Shape,
    /// The processed image's pixels per pixel of the movie, along one side.
    bin: f32,
    luma: Vec<u8>,
    /// U and V, with one sample for two by two pixels.
    chroma: [Vec<u8>; 2],
}

impl MovieFrame {
    /// A black canvas with `picture`, which must fit, in its top left corner.
    fn from_picture(picture: &GreyPicture, shape: Shape) -> Self {
        let limited = |grey: u8| BLACK + (u16::from(grey) * u16::from(WHITE - BLACK) / 255) as u8;
        let mut luma = vec![BLACK; shape.pixels()];
        for (row, greys) in luma.chunks_mut(shape.width).zip(picture.greys.chunks(picture.shape.width.max(1)))
        {
            row.iter_mut().zip(greys).for_each(|(luma, &grey)| *luma = limited(grey));
        }
        let chroma = [(); 2].map(|()| vec![NEUTRAL; shape.pixels() / 4]);
        Self { shape, bin: picture.bin as f32, luma, chroma }
    }

    fn planes(&self) -> [&[u8]; 3] {
        [&self.luma, &self.chroma[0], &self.chroma[1]]
    }

    /// Outlines a point or a streak, leaving the object itself clear, and writes its track's number beside it.
    fn draw(&mut self, TrackMarker { track, position, reach, .. }: &TrackMarker) {
        let [x, y] = position.map(|place| (place + 0.5) / self.bin - 0.5);
        let shown = Detection { x, y, reach: reach.map(|part| part / self.bin), ..Detection::default() };
        let [from, to] = shown.ends().unwrap_or([[x, y]; 2]);
        let span = |axis: usize, length: usize| {
            let (low, high) = (from[axis].min(to[axis]), from[axis].max(to[axis]));
            (low - RADIUS - 1.0) as usize..((high + RADIUS + 2.0) as usize).min(length)
        };
        for y in span(1, self.shape.height) {
            for x in span(0, self.shape.width) {
                if (shown.distance_to([x as f32, y as f32]) - RADIUS).abs() <= HALF_STROKE {
                    self.paint(x, y);
                }
            }
        }
        let [x, y] = if from[0] > to[0] { from } else { to };
        self.draw_number(*track, (x + RADIUS) as usize, (y + RADIUS) as usize);
    }

    /// Writes a number from its top left corner, moved as far as it must be to stay in view.
    fn draw_number(&mut self, number: u64, left: usize, top: usize) {
        let text = number.to_string();
        let left = left.min(self.shape.width.saturating_sub(4 * DOT * text.len()));
        let top = top.min(self.shape.height.saturating_sub(5 * DOT));
        for (place, digit) in text.bytes().enumerate() {
            let dots = DIGITS[usize::from(digit - b'0')];
            for y in 0..5 * DOT {
                for x in (0..3 * DOT).filter(|x| (dots >> (14 - 3 * (y / DOT) - x / DOT)) & 1 == 1) {
                    self.paint(left + 4 * DOT * place + x, top + y);
                }
            }
        }
    }

    fn paint(&mut self, x: usize, y: usize) {
        let Shape { width, height } = self.shape;
        if x < width && y < height {
            let cell = y / 2 * (width / 2) + x / 2;
            [self.luma[y * width + x], self.chroma[0][cell], self.chroma[1][cell]] = GREEN;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(x: f32, y: f32, reach: [f32; 2]) -> MovieFrame {
        let picture = GreyPicture { bin: 2, ..GreyPicture::NONE };
        let mut canvas = MovieFrame::from_picture(&picture, Shape { width: 100, height: 60 });
        canvas.draw(&TrackMarker { frame: 0, track: 1234, position: [x, y], unused: [0; 2], reach });
        canvas
    }

    #[test]
    fn a_part_whose_pictures_are_damaged_is_recognised() {
        let (folder, mut part) = (tempfile::tempdir().unwrap(), MoviePart::default());
        let picture = GreyPicture { shape: SMALLEST, bin: 1, greys: vec![9; SMALLEST.pixels()] };
        (0..2).for_each(|frame| part.add_picture(folder.path(), frame, &picture).unwrap());
        assert!(part.is_readable(folder.path()));
        std::fs::write(&part.paths(folder.path())[0], vec![0xff; part.picture_bytes as usize]).unwrap();
        assert!(!part.is_readable(folder.path()));
    }

    #[test]
    fn a_streak_is_outlined_from_end_to_end_and_stays_clear() {
        let canvas = marked(100.5, 60.5, [40.0, 0.0]);
        let painted: Vec<usize> = (0..100).filter(|x| canvas.luma[30 * 100 + x] != BLACK).collect();
        assert_eq!(painted, [19, 81]);
        assert!((30..=70).all(|x| canvas.luma[19 * 100 + x] == GREEN[0]));
    }

    #[test]
    fn a_marker_on_or_beyond_the_edge_keeps_its_number_in_view() {
        for (x, y) in [(0.0, 0.0), (199.0, 119.0), (-1e9, 1e30), (f32::NAN, 5.0)] {
            assert!(marked(x, y, [0.0; 2]).luma.contains(&GREEN[0]));
        }
    }
}
