//! Loads a function from a user's PTX.

use std::ffi::{CStr, CString, c_void};
use std::ptr;

use anyhow::{Context, Result};
use cudarc::driver::result;
use cudarc::driver::sys::{self, CUjit_option};

use super::gpu::{ExplainCudaError, Gpu};

/// Room for the errors of the driver's compiler.
const LOG_BYTES: usize = 4096;

/// A function that is not one of the embedded kernels. It is valid while its [`Gpu`] lives.
#[derive(Clone, Copy)]
pub struct UserFunction(pub(super) sys::CUfunction);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for UserFunction {}

impl Gpu {
    /// The function with this name. It is loaded once and never unloaded, since unloading waits for the whole
    /// context, on which another pipeline may be recording a graph.
    pub fn load_function(&self, ptx: &str, name: &str) -> Result<UserFunction> {
        let (key, mut loaded) = ([CString::new(ptx)?, CString::new(name)?], self.user_functions.lock());
        if let Some(&function) = loaded.get(&key) {
            return Ok(function);
        }
        self.context.bind_to_thread().explain()?;
        let module = load_module(&key[0]).with_context(|| format!("{self} refuses the PTX"))?;
        // SAFETY: the module has just been loaded.
        let function =
            UserFunction(unsafe { result::module::get_function(module, key[1].clone()) }.explain()?);
        loaded.insert(key, function);
        Ok(function)
    }
}

fn load_module(ptx: &CStr) -> Result<sys::CUmodule> {
    let (mut module, mut log) = (ptr::null_mut(), [0u8; LOG_BYTES]);
    let mut options =
        [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    // The size is passed in place of a pointer, and leaves the log a last NUL.
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(LOG_BYTES - 1)];
    // SAFETY: the text ends with a NUL, each option has its value, and the log has the stated room.
    let status = unsafe {
        sys::cuModuleLoadDataEx(
            &raw mut module,
            ptx.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr(),
        )
    };
    let log = CStr::from_bytes_until_nul(&log)?.to_string_lossy();
    status.result().explain().map(|()| module).map_err(|cause| match log.trim() {
        "" => cause,
        log => cause.context(log.to_owned()),
    })
}
