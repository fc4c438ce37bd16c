//! Compiles a user's CUDA source with NVRTC, which needs no GPU.

use anyhow::{Result, anyhow, ensure};
use cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts, sys};

/// The PTX of `source`, for every supported GPU. The compiler's errors call it `name`. Neither may hold a NUL.
///
/// It can include no other file, so that a change to the code is always a change to this one.
pub fn compile(source: &str, name: &str) -> Result<String> {
    ensure!(
        // SAFETY: this only tries to load the library. Any other call panics without it.
        unsafe { sys::is_culib_present() },
        "a .cu file is compiled for the GPU by NVRTC, and libnvrtc.so was not found; put its folder in \
         LD_LIBRARY_PATH, or name a .ptx file, which `nvcc -ptx -arch=sm_75` makes"
    );
    let options = CompileOptions {
        arch: Some("compute_75"),
        name: Some(name.to_owned()),
        options: ["-std=c++17", "--no-source-include", "-DNAN=__int_as_float(0x7fc00000)"]
            .map(str::to_owned)
            .into(),
        ..CompileOptions::default()
    };
    compile_ptx_with_opts(source, options).map(|ptx| ptx.to_src()).map_err(|error| match error {
        CompileError::CompileError { log, .. } => {
            anyhow!("it does not compile:\n{}", log.to_string_lossy().trim_end())
        }
        error => anyhow!("NVRTC failed: {error}"),
    })
}
