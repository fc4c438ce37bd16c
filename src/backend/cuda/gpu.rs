//! Opens a GPU, loads the build of the kernels that suits it, and pins host memory for it.

use std::collections::HashMap;
use std::ffi::CString;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_INTEGRATED, CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT,
};
use cudarc::driver::{CudaContext, CudaFunction, DriverError, result, sys};
use cudarc::nvrtc::Ptx;
use parking_lot::Mutex;
use tracing::{debug, warn};

use super::function::UserFunction;
use crate::core::buffer::BufferPool;
use crate::core::memory::HostMemory;

/// The oldest GPUs that the embedded PTX runs on: Turing.
const MIN_CAPABILITY: (i32, i32) = (7, 5);
/// The oldest driver that reads it: CUDA 12.0.
const MIN_DRIVER: i32 = 12000;
/// The environment variable that can ask for `sm_75` on a GPU that would get `sm_90`.
const TARGET_VARIABLE: &str = "SKYSIFT_CUDA_TARGET";
/// The environment variable that caps the device memory of one pipeline, as in `12GB`.
const MEMORY_VARIABLE: &str = "SKYSIFT_CUDA_MEMORY";

/// An opened GPU with the kernels loaded.
#[derive(Clone)]
pub struct Gpu {
    pub(super) context: Arc<CudaContext>,
    pub(super) target: PtxTarget,
    pub(super) kernels: Arc<HashMap<&'static str, CudaFunction>>,
    /// By their PTX and their name.
    pub(super) user_functions: Arc<Mutex<HashMap<[CString; 2], UserFunction>>>,
    name: String,
    /// Bytes.
    memory_cap: usize,
    /// Whether it shares the host's memory, as a Jetson does.
    is_integrated: bool,
    /// Whether it drives a display, whose watchdog ends a launch after some seconds.
    has_watchdog: bool,
    /// Whether `--device auto` chose it, so that the CPU may take work that it can't do.
    is_optional: bool,
}

impl Gpu {
    /// How many GPUs the driver shows, or why it can't be asked.
    pub fn count() -> Result<usize> {
        // SAFETY: this only tries to load the driver's library. Any other call panics without it.
        ensure!(unsafe { sys::is_culib_present() }, "no NVIDIA driver is installed");
        ensure!(
            driver_version()? >= MIN_DRIVER,
            "the NVIDIA driver is too old: version 525 or later is needed"
        );
        Ok(usize::try_from(
            CudaContext::device_count().explain().context("the NVIDIA driver did not start")?,
        )?)
    }

    /// Opens the GPU with this ordinal.
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        ensure!(ordinal < count, "the NVIDIA driver shows {count} GPU(s), numbered from 0");
        let context = CudaContext::new(ordinal).explain()?;
        let name = context.name().explain()?;
        let (major, minor) = context.compute_capability().explain()?;
        ensure!(
            (major, minor) >= MIN_CAPABILITY,
            "{name} has compute capability {major}.{minor}, and 7.5 or later is needed"
        );
        // SAFETY: `GpuStreams` orders all work between streams with events of its own.
        unsafe { context.disable_event_tracking() };
        let request = std::env::var(TARGET_VARIABLE).unwrap_or_default();
        let target = PtxTarget::choose((major, minor), driver_version()?, &request)?;
        let kernels = Arc::new(target.load(&context).context("can't load the kernels")?);
        let is_integrated = context.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED).explain()? != 0;
        let has_watchdog = context.attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT).explain()? != 0;
        let cap = std::env::var(MEMORY_VARIABLE).map_or(Ok(ByteSize(u64::MAX)), |text| text.parse());
        let cap = cap.ok().with_context(|| format!("{MEMORY_VARIABLE} must be a size, as in 12GB"))?;
        let memory_cap = usize::try_from(cap.as_u64()).unwrap_or(usize::MAX);
        Ok(Self {
            context,
            target,
            kernels,
            user_functions: Arc::default(),
            name,
            memory_cap,
            is_integrated,
            has_watchdog,
            is_optional: false,
        })
    }

    /// Gives back the kilobyte of stack that the driver reserves for every thread that the GPU can hold. It reserves
    /// what a kernel needs at its launch. The limit is the whole process's, so nothing else may be using the GPU.
    pub fn release_stack_reserve(&self) -> Result<()> {
        self.context.set_limit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 0).explain()
    }

    /// Lets the CPU take work that this GPU can't do.
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    pub fn is_optional(&self) -> bool {
        self.is_optional
    }

    pub fn is_integrated(&self) -> bool {
        self.is_integrated
    }

    /// Refuses work whose launch may last for seconds, if a watchdog would end that and the CPU can do it.
    pub fn ensure_allows_long_launch(&self) -> Result<()> {
        if self.has_watchdog {
            let risk = format!("{self} drives a display, whose watchdog may end a long search for paths");
            ensure!(!self.is_optional, risk);
            warn!("{risk}; --device cpu is safe");
        }
        Ok(())
    }

    /// Free and total bytes of device memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (free, total) = self.context.mem_get_info().explain()?;
        // The driver counts the page cache as used, though it gives way.
        let free = if self.is_integrated { HostMemory::now().usable() } else { free };
        Ok((free.min(self.memory_cap), total))
    }

    /// A pool of page-locked host memory, which the GPU copies from without the CPU's help.
    pub fn pinned_pool(&self) -> BufferPool {
        let context = Arc::clone(&self.context);
        BufferPool::new(move |words| Ok(Box::new(PinnedBlock::new(&context, words)?)))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cuda:{} ({})", self.context.ordinal(), self.name)
    }
}

fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().explain().map(|()| version)
}

/// Turns the driver's error codes into its own sentences.
pub(super) trait ExplainCudaError<T> {
    fn explain(self) -> Result<T>;
}

impl<T> ExplainCudaError<T> for Result<T, DriverError> {
    fn explain(self) -> Result<T> {
        self.map_err(|error| match error.error_string() {
            Ok(text) => anyhow!("{} ({:?})", text.to_string_lossy(), error.0),
            Err(_) => anyhow!("{:?}", error.0),
        })
    }
}

/// One of the two builds of the kernels in `kernels/ptx/`. Both give the same results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PtxTarget {
    /// For every GPU from Turing on.
    Sm75,
    /// From Hopper on, a graph's kernel can be set up while the one before still runs, and wait for it on the
    /// chip. NVIDIA calls this programmatic dependent launch. It saves about a microsecond per kernel.
    Sm90,
}

impl PtxTarget {
    /// The best for this compute capability and driver version, unless `request` names another.
    fn choose(capability: (i32, i32), driver: i32, request: &str) -> Result<Self> {
        // Drivers before CUDA 12.3 can't record dependent launches in a graph.
        match (request, capability >= (9, 0) && driver >= 12030) {
            ("" | "sm_90", true) => Ok(Self::Sm90),
            ("" | "sm_75", _) => Ok(Self::Sm75),
            ("sm_90", false) => {
                bail!("{TARGET_VARIABLE}=sm_90 needs compute capability 9.0 and a driver for CUDA 12.3")
            }
            _ => bail!("{TARGET_VARIABLE} is {request:?}; expected sm_75 or sm_90"),
        }
    }

    /// Loads every kernel, by name.
    fn load(self, context: &Arc<CudaContext>) -> Result<HashMap<&'static str, CudaFunction>> {
        let (target, modules) = self.modules();
        let mut kernels = HashMap::new();
        for &(_, ptx) in modules {
            let module = context.load_module(Ptx::from_src(ptx)).explain()?;
            for name in kernel_names(ptx) {
                kernels.insert(name, module.load_function(name).explain()?);
            }
        }
        debug!("loaded the {target} kernels on cuda:{}", context.ordinal());
        Ok(kernels)
    }

    /// Its name, and the name and the PTX of each of its modules.
    fn modules(self) -> (&'static str, &'static [(&'static str, &'static str)]) {
        match self {
            Self::Sm75 => ("sm_75", include!(concat!(env!("OUT_DIR"), "/sm_75.rs"))),
            Self::Sm90 => ("sm_90", include!(concat!(env!("OUT_DIR"), "/sm_90.rs"))),
        }
    }
}

fn kernel_names(ptx: &str) -> impl Iterator<Item = &str> {
    ptx.lines().filter_map(|line| line.strip_prefix(".visible .entry ")?.strip_suffix('('))
}

/// Page-locked host memory.
struct PinnedBlock {
    context: Arc<CudaContext>,
    words: NonNull<[u32]>,
}

// SAFETY: it owns its memory, as a `Box` does.
unsafe impl Send for PinnedBlock {}
// SAFETY: as above.
unsafe impl Sync for PinnedBlock {}

impl PinnedBlock {
    fn new(context: &Arc<CudaContext>, words: usize) -> Result<Self> {
        context.bind_to_thread().explain()?;
        // SAFETY: the memory is cleared below. No flags: write-combined memory is slow to read.
        let start =
            unsafe { result::malloc_host(4 * words, 0) }.explain().context("can't pin host memory")?;
        let start = NonNull::new(start.cast::<u32>()).context("can't pin host memory")?;
        // SAFETY: the range is the one just allocated.
        unsafe { start.write_bytes(0, words) };
        Ok(Self { context: Arc::clone(context), words: NonNull::slice_from_raw_parts(start, words) })
    }
}

impl Deref for PinnedBlock {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        // SAFETY: allocated and initialised in `new`, and owned until `drop`.
        unsafe { self.words.as_ref() }
    }
}

impl DerefMut for PinnedBlock {
    fn deref_mut(&mut self) -> &mut [u32] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { self.words.as_mut() }
    }
}

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        let _ = self.context.bind_to_thread();
        // SAFETY: freed once; `GpuStreams` holds a buffer for as long as a copy can touch it.
        let _ = unsafe { result::free_host(self.words.as_ptr().cast()) };
    }
}

#[cfg(test)]
mod tests {
    use super::PtxTarget::{Sm75, Sm90};
    use super::*;

    #[test]
    fn hopper_gets_its_own_target_unless_the_other_is_asked_for() {
        assert_eq!(PtxTarget::choose((9, 0), 12030, "").unwrap(), Sm90);
        assert_eq!(PtxTarget::choose((9, 0), 12030, "sm_75").unwrap(), Sm75);
        assert_eq!(PtxTarget::choose((9, 0), 12020, "").unwrap(), Sm75);
        assert_eq!(PtxTarget::choose((8, 9), 12030, "").unwrap(), Sm75);
        assert!(PtxTarget::choose((8, 9), 12030, "sm_90").is_err());
        assert!(PtxTarget::choose((9, 0), 12030, "turing").is_err());
    }

    #[test]
    fn no_plain_kernel_asks_for_more_threads_per_sm_than_turing_has() {
        let number = |text: &str, directive| {
            let (_, rest) = text.split_once(directive)?;
            rest.split([',', '\n']).next()?.trim().parse::<u32>().ok()
        };
        let kernels = Sm75.modules().1.iter().flat_map(|(_, ptx)| ptx.split(".visible .entry "));
        let threads =
            kernels.filter_map(|kernel| Some(number(kernel, ".maxntid")? * number(kernel, ".minnctapersm")?));
        assert_eq!(threads.max(), Some(1024));
    }

    #[test]
    fn every_kernel_has_a_hopper_build_that_waits() {
        let (plain, hopper) = (Sm75.modules().1, Sm90.modules().1);
        assert_eq!(plain.len(), hopper.len());
        for ((module, plain), (_, hopper)) in plain.iter().zip(hopper) {
            assert!(kernel_names(plain).eq(kernel_names(hopper)), "{module}");
            assert!(hopper.contains(".target sm_90\n") && !hopper.contains(".nc."), "{module}");
            assert_eq!(
                hopper.matches("griddepcontrol.wait;").count(),
                kernel_names(hopper).count(),
                "{module}"
            );
        }
    }
}
