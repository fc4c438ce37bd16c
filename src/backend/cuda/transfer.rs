//! Streams and events: while one frame is computed, the next goes up and the last comes down.
//!
//! ```text
//! upload    | n+1 | n+2 |
//! compute   |  n  | n+1 |
//! download  | n-1 |  n  |
//! ```

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaEvent, CudaGraph, CudaStream, result};

use super::{Explain, Gpu, Launcher, Pointer};
use crate::buffer::Buffer;
use crate::frame::RawImage;

/// How the three steps of a frame share the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Streams {
    /// Each on a stream of its own.
    Overlapped,
    /// In turn on one stream, which lets each be timed undisturbed.
    Single,
}

/// Seconds that the device spent on one frame.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    /// Host to device.
    pub upload: f64,
    /// Every kernel.
    pub compute: f64,
    /// Device to host.
    pub download: f64,
}

impl Timings {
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
        Self {
            upload: self.upload * factor,
            compute: self.compute * factor,
            download: self.download * factor,
        }
    }
}

/// A recorded series of launches, replayed at the cost of one.
pub struct Graph(CudaGraph);

impl Graph {
    /// Queues it on the compute stream.
    pub fn replay(&self) -> Result<()> {
        self.0.launch().explain()
    }
}

/// Device memory to fetch once a frame is computed.
pub struct Download {
    /// Where it is.
    pub from: Pointer<u8>,
    /// Where it goes, and how much.
    pub into: Buffer,
}

/// The moments of one frame's passage.
struct Events {
    began: CudaEvent,
    uploaded: CudaEvent,
    computed: CudaEvent,
    downloaded: CudaEvent,
}

/// Holds host memory that the device may still be reading or writing.
struct InFlight {
    slot: usize,
    _image: Arc<RawImage>,
    downloads: Vec<Download>,
}

/// Moves frames through a fixed number of slots.
pub struct Transfer {
    gpu: Gpu,
    streams: Streams,
    upload: Arc<CudaStream>,
    compute: Arc<CudaStream>,
    download: Arc<CudaStream>,
    events: Vec<Events>,
    in_flight: VecDeque<InFlight>,
    next_slot: usize,
}

impl Transfer {
    /// Frames in flight: one per stream, and one to hide the host's turn-around.
    pub const SLOTS: usize = 4;

    /// Makes the streams and events.
    pub fn new(gpu: &Gpu, streams: Streams) -> Result<Self> {
        let compute = gpu.context.new_stream().explain()?;
        let stream = || match streams {
            Streams::Overlapped => gpu.context.new_stream().explain(),
            Streams::Single => Ok(Arc::clone(&compute)),
        };
        let flags = match streams {
            Streams::Overlapped => CUevent_flags::CU_EVENT_DISABLE_TIMING,
            Streams::Single => CUevent_flags::CU_EVENT_DEFAULT,
        };
        let event = || gpu.context.new_event(Some(flags)).explain();
        let events = (0..Self::SLOTS)
            .map(|_| {
                Ok(Events { began: event()?, uploaded: event()?, computed: event()?, downloaded: event()? })
            })
            .collect::<Result<_>>()?;
        let (upload, download) = (stream()?, stream()?);
        let in_flight = VecDeque::new();
        Ok(Self { gpu: gpu.clone(), streams, upload, compute, download, events, in_flight, next_slot: 0 })
    }

    fn launcher(&self) -> Launcher<'_> {
        Launcher { kernels: &self.gpu.kernels, stream: &self.compute }
    }

    /// Records the launches that `record` makes, without running them.
    pub fn capture(&self, record: impl FnOnce(&Launcher) -> Result<()>) -> Result<Graph> {
        self.compute.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).explain()?;
        let recorded = record(&self.launcher());
        let graph = self.compute.end_capture(CUgraphInstantiate_flags(0)).explain();
        recorded?;
        graph?.map(Graph).context("the driver recorded no graph")
    }

    /// Runs the launches that `launch` makes, apart from any frame, and waits for them.
    pub fn run(&self, launch: impl FnOnce(&Launcher) -> Result<()>) -> Result<()> {
        launch(&self.launcher())?;
        self.launcher().wait().context("the GPU failed")
    }

    /// The slot that the next frame will use.
    pub fn next_slot(&self) -> usize {
        self.next_slot
    }

    /// Queues a frame's upload, then what `compute` launches, then the downloads.
    ///
    /// # Safety
    /// `raw` must have room for the image, each download's source must be as long as its buffer, and
    /// no other slot may use that memory.
    pub unsafe fn submit(
        &mut self,
        image: &Arc<RawImage>,
        raw: Pointer<u8>,
        compute: impl FnOnce(&Launcher) -> Result<()>,
        downloads: Vec<Download>,
    ) -> Result<()> {
        ensure!(self.in_flight.len() < Self::SLOTS, "every slot is in flight");
        let slot = self.next_slot;
        self.next_slot = (slot + 1) % Self::SLOTS;
        let frame = self.in_flight.push_back_mut(InFlight { slot, _image: Arc::clone(image), downloads });
        let events = &self.events[slot];

        events.began.record(&self.upload).explain()?;
        // SAFETY: the caller vouches for `raw`, and `in_flight` keeps the image alive.
        unsafe { result::memcpy_htod_async(raw.address, &image.bytes, self.upload.cu_stream()) }.explain()?;
        events.uploaded.record(&self.upload).explain()?;

        self.compute.wait(&events.uploaded).explain()?;
        compute(&Launcher { kernels: &self.gpu.kernels, stream: &self.compute })?;
        events.computed.record(&self.compute).explain()?;

        self.download.wait(&events.computed).explain()?;
        for Download { from, into } in &mut frame.downloads {
            // SAFETY: the caller vouches for `from`, and `in_flight` hides the buffer until it is full.
            unsafe { result::memcpy_dtoh_async(into, from.address, self.download.cu_stream()) }.explain()?;
        }
        events.downloaded.record(&self.download).explain()
    }

    /// Waits for the oldest frame: the host's one wait per frame. Timings come with a single stream.
    pub fn collect(&mut self) -> Result<(Vec<Download>, Option<Timings>)> {
        let events = &self.events[self.in_flight.front().context("no frame is in flight")?.slot];
        events.downloaded.synchronize().explain().context("the GPU failed")?;
        let seconds = |from: &CudaEvent, to| from.elapsed_ms(to).explain().map(|ms| f64::from(ms) / 1e3);
        let timings = match self.streams {
            Streams::Overlapped => None,
            Streams::Single => Some(Timings {
                upload: seconds(&events.began, &events.uploaded)?,
                compute: seconds(&events.uploaded, &events.computed)?,
                download: seconds(&events.computed, &events.downloaded)?,
            }),
        };
        Ok((self.in_flight.pop_front().map(|frame| frame.downloads).unwrap_or_default(), timings))
    }

    /// Reads device memory after all queued kernels, and waits for it.
    ///
    /// # Safety
    /// `from` must be as long as `into`.
    pub unsafe fn read<T: Pod>(&self, from: Pointer<T>, into: &mut [T]) -> Result<()> {
        // SAFETY: the caller vouches for `from`, and the copy ends before the borrow does.
        unsafe { result::memcpy_dtoh_async(into, from.address, self.compute.cu_stream()) }.explain()?;
        self.compute.synchronize().explain()
    }

    /// Writes device memory after all queued kernels, and waits for it.
    ///
    /// # Safety
    /// `into` must be as long as `from`.
    pub unsafe fn write<T: Pod>(&self, from: &[T], into: Pointer<T>) -> Result<()> {
        // SAFETY: the caller vouches for `into`, and the copy ends before the borrow does.
        unsafe { result::memcpy_htod_async(into.address, from, self.compute.cu_stream()) }.explain()?;
        self.compute.synchronize().explain()
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // The buffers in flight are about to be recycled. A failed device copies no more.
        for stream in [&self.upload, &self.compute, &self.download] {
            let _ = stream.synchronize();
        }
    }
}
