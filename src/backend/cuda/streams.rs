//! Streams and events. A frame takes four steps, each on a stream of its own, so four frames are
//! worked on at once:
//!
//! ```text
//! upload    | n+2 | n+3 |
//! front     | n+1 | n+2 |
//! back      |  n  | n+1 |
//! download  | n-1 |  n  |
//! ```

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaEvent, CudaGraph, CudaStream, result};

use super::gpu::{ExplainCudaError, Gpu};
use super::launch::Launcher;
use super::memory::DevicePointer;
use crate::core::buffer::{BufferPool, PooledBuffer};
use crate::core::frame::RawImage;
use crate::core::trace;

/// A frame's steps in their order, as the trace names them.
const STEPS: [&str; 4] = ["upload", "front", "back", "download"];
const UPLOAD: usize = 0;
const DOWNLOAD: usize = 3;
/// Above the default. The back half is the longer, so its kernels never wait for those of the front.
const BACK_PRIORITY: i32 = -2;
/// Between the two, for [`Launcher::on_side_stream`].
const SIDE_PRIORITY: i32 = -1;
/// The driver gives times as 32-bit floats, which resolve a tenth of a microsecond for about this long.
const CLOCK_SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// The kernels of a frame run in two halves. One frame's front runs beside the back of the frame before,
/// and fills the GPU while that solves its small problems.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ComputeStream {
    /// It must touch nothing that the back half of another slot does.
    Front = 1,
    /// It starts when the frame's front has ended.
    Back = 2,
}

/// How the steps of a frame share the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamMode {
    /// Each on a stream of its own.
    Overlapped,
    /// In turn on one stream, which lets each be timed undisturbed.
    Single,
}

/// A recorded series of launches, replayed at the cost of one.
pub struct CapturedGraph(CudaGraph);

impl CapturedGraph {
    /// Queues it on the stream that it was recorded on.
    pub fn replay(&self) -> Result<()> {
        self.0.launch().explain()
    }
}

/// Device memory to fetch once a frame is computed.
pub struct DownloadRange {
    /// Where it is.
    pub from: DevicePointer<u8>,
    /// Where it goes, and how much.
    pub into: PooledBuffer,
}

/// The start and the end of one step of a frame.
struct StepTimingEvents {
    /// Recorded only where there is a clock.
    began: CudaEvent,
    ended: CudaEvent,
}

/// Holds host memory that the device may still be reading or writing.
struct FrameInFlight {
    slot: usize,
    index: u64,
    _image: Arc<RawImage>,
    downloads: Vec<DownloadRange>,
}

/// A frame that has been through every step.
pub struct CompletedFrame {
    /// The slot that it took.
    pub slot: usize,
    /// Filled.
    pub downloads: Vec<DownloadRange>,
    /// With a single stream, or with a trace.
    pub timings: Option<GpuTimings>,
}

/// Moves frames through a fixed number of slots.
pub struct GpuStreams {
    gpu: Gpu,
    /// By step.
    streams: [Arc<CudaStream>; STEPS.len()],
    /// Only for recording a graph's branch.
    side: Arc<CudaStream>,
    /// By slot, and then by step.
    events: Vec<Vec<StepTimingEvents>>,
    clock: Option<GpuClock>,
    in_flight: VecDeque<FrameInFlight>,
    next_slot: usize,
    pinned: BufferPool,
}

impl GpuStreams {
    /// Frames in flight: one per stream.
    pub const SLOTS: usize = STEPS.len();

    /// How many buffers the uploads take in turn. A frame's front is the last to read its samples.
    pub const UPLOAD_BUFFERS: usize = 2;

    /// Makes the streams and events.
    pub fn new(gpu: &Gpu, streams: StreamMode) -> Result<Self> {
        let back = gpu.context.new_stream_with_priority(BACK_PRIORITY).explain()?;
        let stream = || match streams {
            StreamMode::Overlapped => gpu.context.new_stream().explain(),
            StreamMode::Single => Ok(Arc::clone(&back)),
        };
        let is_timed = streams == StreamMode::Single || trace::is_on();
        let flags =
            if is_timed { CUevent_flags::CU_EVENT_DEFAULT } else { CUevent_flags::CU_EVENT_DISABLE_TIMING };
        let event = || gpu.context.new_event(Some(flags)).explain();
        let slot =
            |_| STEPS.iter().map(|_| Ok(StepTimingEvents { began: event()?, ended: event()? })).collect();
        Ok(Self {
            gpu: gpu.clone(),
            streams: [stream()?, stream()?, Arc::clone(&back), stream()?],
            side: gpu.context.new_stream_with_priority(SIDE_PRIORITY).explain()?,
            events: (0..Self::SLOTS).map(slot).collect::<Result<_>>()?,
            clock: is_timed.then(|| GpuClock::new(&gpu.context)).transpose()?,
            in_flight: VecDeque::new(),
            next_slot: 0,
            pinned: gpu.pinned_pool(),
        })
    }

    /// Memory that [`Self::read`] fills at the bus's full speed. It is recycled while its length stays the same.
    pub fn pinned_buffer(&self, length: usize) -> Result<PooledBuffer> {
        self.pinned.take(length)
    }

    fn launcher(&self, half: ComputeStream) -> Launcher<'_> {
        Launcher::new(&self.gpu, &self.streams[half as usize])
    }

    /// Records the launches that `record` makes, without running them.
    pub fn capture(
        &self,
        half: ComputeStream,
        record: impl FnOnce(&Launcher) -> Result<()>,
    ) -> Result<CapturedGraph> {
        let gpu = self.launcher(half).recording(&self.side);
        gpu.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).explain()?;
        let recorded = record(&gpu);
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
        let graph = self.streams[half as usize].end_capture(flags).explain();
        recorded?;
        graph?.map(CapturedGraph).context("the driver recorded no graph")
    }

    /// Runs the copies and launches that `launch` makes after all queued kernels, and waits for them, even if it fails.
    pub fn run(&self, launch: impl FnOnce(&Launcher) -> Result<()>) -> Result<()> {
        self.run_on(ComputeStream::Back, launch)
    }

    /// The same after only the kernels of one stream. While no frame is in flight, each can serve another thread.
    pub fn run_on(&self, stream: ComputeStream, launch: impl FnOnce(&Launcher) -> Result<()>) -> Result<()> {
        let gpu = self.launcher(stream);
        self.gpu.context.bind_to_thread().explain()?;
        let launched = launch(&gpu);
        launched.and(gpu.wait().context("the GPU failed"))
    }

    /// The slot that the next frame will use.
    pub fn next_slot(&self) -> usize {
        self.next_slot
    }

    /// Queues the upload of the frame with this index, then what `compute` launches for each half, then
    /// the downloads.
    ///
    /// # Safety
    /// `raw` must have room for the image, and be one of [`Self::UPLOAD_BUFFERS`] that the slots take in turn.
    /// Each download's source must be as long as its buffer, and no other slot may use it.
    pub unsafe fn submit(
        &mut self,
        index: u64,
        image: &Arc<RawImage>,
        raw: DevicePointer<u8>,
        mut compute: impl FnMut(ComputeStream, &Launcher) -> Result<()>,
        downloads: Vec<DownloadRange>,
    ) -> Result<()> {
        ensure!(self.in_flight.len() < Self::SLOTS, "every slot is in flight");
        let Self { gpu, streams, events, clock, in_flight, next_slot, .. } = self;
        let slot = *next_slot;
        *next_slot = (slot + 1) % Self::SLOTS;
        let frame =
            in_flight.push_back_mut(FrameInFlight { slot, index, _image: Arc::clone(image), downloads });
        let queue = |step: usize, work: &mut dyn FnMut(&CudaStream) -> Result<()>| {
            let (stream, events) = (&streams[step], &events[slot]);
            if step != UPLOAD {
                stream.wait(&events[step - 1].ended).explain()?;
            }
            if clock.is_some() {
                events[step].began.record(stream).explain()?;
            }
            work(stream)?;
            events[step].ended.record(stream).explain()
        };

        let last_reader = &events[(slot + Self::SLOTS - Self::UPLOAD_BUFFERS) % Self::SLOTS];
        streams[UPLOAD].wait(&last_reader[ComputeStream::Front as usize].ended).explain()?;
        queue(UPLOAD, &mut |stream| {
            // SAFETY: the caller vouches for `raw`, and `in_flight` keeps the image alive.
            unsafe { result::memcpy_htod_async(raw.address, &image.bytes, stream.cu_stream()) }.explain()
        })?;
        for half in [ComputeStream::Front, ComputeStream::Back] {
            queue(half as usize, &mut |stream| compute(half, &Launcher::new(gpu, stream)))?;
        }
        queue(DOWNLOAD, &mut |stream| {
            frame.downloads.iter_mut().try_for_each(|DownloadRange { from, into }| {
                // SAFETY: the caller vouches for `from`, and `in_flight` hides the buffer until it is full.
                unsafe { result::memcpy_dtoh_async(into, from.address, stream.cu_stream()) }.explain()
            })
        })
    }

    /// Waits for the oldest frame: the host's one wait per frame.
    pub fn collect(&mut self) -> Result<CompletedFrame> {
        let &FrameInFlight { slot, index, .. } = self.in_flight.front().context("no frame is in flight")?;
        self.events[slot][DOWNLOAD].ended.synchronize().explain().context("the GPU failed")?;
        let timings =
            self.clock.as_mut().map(|clock| clock.time_steps(&self.events[slot], index)).transpose()?;
        let downloads = self.in_flight.pop_front().map(|frame| frame.downloads).unwrap_or_default();
        Ok(CompletedFrame { slot, downloads, timings })
    }

    /// Reads device memory after all queued kernels, and waits for it.
    ///
    /// # Safety
    /// `from` must be as long as `into`.
    pub unsafe fn read<T: Pod>(&self, from: DevicePointer<T>, into: &mut [T]) -> Result<()> {
        // SAFETY: the caller vouches for `from`, and the copy ends before the borrow does.
        self.run(|gpu| unsafe { gpu.download(from, into) })
    }

    /// Writes device memory after all queued kernels, and waits for it.
    ///
    /// # Safety
    /// `into` must be as long as `from`.
    pub unsafe fn write<T: Pod>(&self, from: &[T], into: DevicePointer<T>) -> Result<()> {
        // SAFETY: the caller vouches for `into`, and the copy ends before the borrow does.
        self.run(|gpu| unsafe { gpu.upload(from, into) })
    }
}

impl Drop for GpuStreams {
    fn drop(&mut self) {
        // The buffers in flight are about to be recycled. A failed device copies no more.
        for stream in &self.streams {
            let _ = stream.synchronize();
        }
    }
}

/// Seconds that the device spent on one frame.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuTimings {
    /// Host to device.
    pub upload: f64,
    /// Every kernel.
    pub compute: f64,
    /// Device to host.
    pub download: f64,
}

impl GpuTimings {
    /// The sums, step by step.
    pub fn plus(self, other: Self) -> Self {
        Self {
            upload: self.upload + other.upload,
            compute: self.compute + other.compute,
            download: self.download + other.download,
        }
    }

    /// Each step times `factor`.
    pub fn times(self, factor: f64) -> Self {
        let Self { upload, compute, download } = self;
        Self { upload: upload * factor, compute: compute * factor, download: download * factor }
    }
}

/// One moment that both the GPU and the host know, which puts GPU events on the host's clock.
struct GpuClock {
    /// Always idle, so that an event on it happens at once.
    stream: Arc<CudaStream>,
    event: CudaEvent,
    instant: Instant,
}

impl GpuClock {
    fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let event = context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).explain()?;
        let mut clock = Self { stream: context.new_stream().explain()?, event, instant: Instant::now() };
        clock.synchronise().map(|()| clock)
    }

    fn synchronise(&mut self) -> Result<()> {
        self.event.record(&self.stream).explain()?;
        self.event.synchronize().explain()?;
        self.instant = Instant::now();
        Ok(())
    }

    /// How long the steps of the frame with this index took. They are also added to the trace.
    fn time_steps(&mut self, events: &[StepTimingEvents], index: u64) -> Result<GpuTimings> {
        if self.instant.elapsed() > CLOCK_SYNC_INTERVAL {
            self.synchronise()?;
        }
        let length = |milliseconds: f32| Duration::from_secs_f64(f64::from(milliseconds.abs()) / 1e3);
        let mut seconds = [0.0; STEPS.len()];
        for ((step, StepTimingEvents { began, ended }), seconds) in STEPS.iter().zip(events).zip(&mut seconds)
        {
            let since = self.event.elapsed_ms(began).explain()?;
            let start = if since < 0.0 { self.instant - length(since) } else { self.instant + length(since) };
            let duration = length(began.elapsed_ms(ended).explain()?);
            trace::record_span(&format!("GPU {step}"), step, Some(index), &(start..start + duration));
            *seconds = duration.as_secs_f64();
        }
        let [upload, front, back, download] = seconds;
        Ok(GpuTimings { upload, compute: front + back, download })
    }
}
