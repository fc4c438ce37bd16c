//! When the GPU did what, on the host's clock.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream};

use super::ExplainCudaError;

/// The driver gives times as 32-bit floats, which resolve a tenth of a microsecond for about this long.
const LONGEST_RECKONING: Duration = Duration::from_secs(1);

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
        Self {
            upload: self.upload * factor,
            compute: self.compute * factor,
            download: self.download * factor,
        }
    }
}

/// One moment that both the GPU and the host know, from which others are reckoned.
pub struct GpuClock {
    /// Always idle, so that an event on it happens at once.
    stream: Arc<CudaStream>,
    event: CudaEvent,
    instant: Instant,
}

impl GpuClock {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let event = context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).explain()?;
        let mut clock = Self { stream: context.new_stream().explain()?, event, instant: Instant::now() };
        clock.set().map(|()| clock)
    }

    fn set(&mut self) -> Result<()> {
        self.event.record(&self.stream).explain()?;
        self.event.synchronize().explain()?;
        self.instant = Instant::now();
        Ok(())
    }

    /// When two events happened.
    pub fn between(&mut self, began: &CudaEvent, ended: &CudaEvent) -> Result<Range<Instant>> {
        if self.instant.elapsed() > LONGEST_RECKONING {
            self.set()?;
        }
        let length = |milliseconds: f32| Duration::from_secs_f64(f64::from(milliseconds.abs()) / 1e3);
        let since = self.event.elapsed_ms(began).explain()?;
        let start = if since < 0.0 { self.instant - length(since) } else { self.instant + length(since) };
        Ok(start..start + length(began.elapsed_ms(ended).explain()?))
    }
}
