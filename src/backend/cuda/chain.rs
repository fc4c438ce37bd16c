//! From Hopper on, a graph's kernel can be set up while the one before still runs, and wait for that on the chip.
//! NVIDIA calls this programmatic dependent launch. It saves about a microsecond per kernel.

use std::ffi::c_void;

use cudarc::driver::{CudaFunction, CudaStream, DriverError, sys};

const OLDEST_CAPABILITY: (i32, i32) = (9, 0);
/// Older drivers can't record such launches: CUDA 12.3.
const OLDEST_DRIVER: i32 = 12030;

/// Whether this GPU and driver can.
pub fn is_possible(capability: (i32, i32), driver: i32) -> bool {
    capability >= OLDEST_CAPABILITY && driver >= OLDEST_DRIVER
}

/// Makes each kernel of a module wait for the one before. That is done here so that one PTX serves every GPU,
/// and so that no kernel can forget it.
pub fn prepare(ptx: &str) -> String {
    // A load that is marked as being of constant memory could be moved ahead of the wait.
    let ptx = ptx.replace(".target sm_75", ".target sm_90").replace("ld.global.nc", "ld.global");
    let mut parts = ptx.split(".visible .entry");
    let head = parts.next().map(str::to_owned);
    let kernels = parts.map(|kernel| kernel.replacen("\n{\n", "\n{\ngriddepcontrol.wait;\n", 1));
    Vec::from_iter(head.into_iter().chain(kernels)).join(".visible .entry")
}

/// Queues a kernel that may start before the last has ended.
///
/// # Safety
/// Its module must have been through [`prepare`], and `arguments` must point at its parameters.
pub unsafe fn launch(
    function: &CudaFunction,
    stream: &CudaStream,
    [blocks, threads]: [u32; 2],
    arguments: &mut [*mut c_void],
) -> Result<(), DriverError> {
    let mut value = sys::CUlaunchAttributeValue { pad: [0; _] };
    value.programmaticStreamSerializationAllowed = 1;
    let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    let mut attribute = sys::CUlaunchAttribute { id, pad: [0; _], value };
    let config = sys::CUlaunchConfig {
        gridDimX: blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream.cu_stream(),
        attrs: &raw mut attribute,
        numAttrs: 1,
    };
    stream.context().bind_to_thread()?;
    let (arguments, none) = (arguments.as_mut_ptr(), std::ptr::null_mut());
    // SAFETY: the caller's promise; the driver copies all that is pointed at.
    unsafe { sys::cuLaunchKernelEx(&raw const config, function.cu_function(), arguments, none) }.result()
}

#[cfg(test)]
mod tests {
    use super::super::kernels::MODULES;
    use super::*;

    #[test]
    fn every_kernel_waits_before_it_does_anything() {
        for ptx in MODULES.iter().map(|ptx| prepare(ptx)) {
            assert!(ptx.contains(".target sm_90\n") && !ptx.contains(".nc."));
            let kernels: Vec<&str> = ptx.split(".entry ").skip(1).collect();
            assert!(!kernels.is_empty());
            for kernel in kernels {
                let (signature, body) = kernel.split_once('{').unwrap();
                assert!(body.trim_start().starts_with("griddepcontrol.wait;"), "{signature}");
            }
        }
    }
}
