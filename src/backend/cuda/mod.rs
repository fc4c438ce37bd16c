//! The CUDA back end. The kernels are embedded as PTX, so it needs only the NVIDIA driver.

mod compiler;
mod function;
mod gpu;
mod launch;
mod memory;
mod streams;

pub use compiler::compile;
pub use function::UserFunction;
pub use gpu::Gpu;
pub use launch::{Kernel, LaunchGrid, Launcher, TaskCounter};
pub use memory::{CudaArena, DevicePointer};
pub use streams::{
    CapturedGraph, CompletedFrame, ComputeStream, DownloadRange, GpuStreams, GpuTimings, StreamMode,
};

/// Declares kernels, each as `kernel::NAME`: `kernels! { first, second: fn(CudaFrame, Args); ... }`.
/// With `share_with_cuda!`, `make ptx` holds the CUDA definitions to these signatures.
macro_rules! kernels {
    ($($($name:ident),+: fn($a:ty, $b:ty));+ $(;)?) => {
        #[allow(non_upper_case_globals)]
        mod kernel {
            use super::*;
            $($(pub(super) const $name: $crate::backend::cuda::Kernel<$a, $b> =
                $crate::backend::cuda::Kernel(stringify!($name), std::marker::PhantomData);)+)+
        }
    };
}
pub(crate) use kernels;
