//! Device memory: typed addresses, and the arena that owns what they point to.

use std::marker::PhantomData;

use anyhow::{Context, Result};
use cudarc::driver::{result, sys};

use super::gpu::{ExplainCudaError, Gpu};
use crate::backend::cpu::ensure_memory;

/// An address on the device, as a kernel sees it. It is valid while its [`CudaArena`] lives.
#[repr(transparent)]
pub struct DevicePointer<T> {
    pub(super) address: sys::CUdeviceptr,
    target: PhantomData<T>,
}

impl<T> Clone for DevicePointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DevicePointer<T> {}

impl<T> PartialEq for DevicePointer<T> {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

impl<T> DevicePointer<T> {
    /// No address.
    pub const NULL: Self = Self { address: 0, target: PhantomData };

    /// The address of what follows `count` values.
    pub fn after<U>(self, count: usize) -> DevicePointer<U> {
        DevicePointer { address: self.address + (count * size_of::<T>()) as u64, target: PhantomData }
    }

    /// The same address, as another type.
    pub fn cast<U>(self) -> DevicePointer<U> {
        self.after(0)
    }

    /// The same address, as bytes.
    pub fn bytes(self) -> DevicePointer<u8> {
        self.cast()
    }
}

/// Owns the device memory of a pipeline.
pub struct CudaArena {
    gpu: Gpu,
    allocations: Vec<sys::CUdeviceptr>,
    /// The allocations that checkpoints hold, with their lengths in bytes.
    persistent: Vec<(DevicePointer<u8>, usize)>,
    bytes: usize,
    counting: bool,
}

impl CudaArena {
    /// Runs `build` twice: once to learn how much memory it needs and, if that is free, for real.
    pub fn build<T>(gpu: &Gpu, build: impl Fn(&mut Self) -> Result<T>) -> Result<(Self, T)> {
        let (bytes, mut arena) = (Self::count(gpu, &build)?, Self::new(gpu, false));
        ensure_memory(bytes, gpu.memory()?.0, &format!("memory on {gpu}"))?;
        let built = build(&mut arena)
            .with_context(|| format!("can't allocate the {} MiB that the pipeline needs", bytes >> 20))?;
        // Not the whole context: another pipeline may be recording a graph on it.
        gpu.context.default_stream().synchronize().explain()?;
        Ok((arena, built))
    }

    /// The bytes that `build` would take.
    pub fn count<T>(gpu: &Gpu, build: impl Fn(&mut Self) -> Result<T>) -> Result<usize> {
        let mut count = Self::new(gpu, true);
        build(&mut count)?;
        Ok(count.bytes)
    }

    fn new(gpu: &Gpu, counting: bool) -> Self {
        Self { gpu: gpu.clone(), allocations: Vec::new(), persistent: Vec::new(), bytes: 0, counting }
    }

    /// The GPU that the memory is on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// `length` zeros, padded so that a kernel may take the last of them in a 16-byte load or store.
    pub fn zeros<T>(&mut self, length: usize) -> Result<DevicePointer<T>> {
        let bytes = (length.max(1) * size_of::<T>()).next_multiple_of(16);
        self.bytes += bytes;
        let mut address = 0;
        if !self.counting {
            self.gpu.context.bind_to_thread().explain()?;
            // SAFETY: the memory is cleared below, before anything can read it.
            address = unsafe { result::malloc_sync(bytes) }.explain()?;
            self.allocations.push(address);
            // SAFETY: the range is the one just allocated.
            unsafe { result::memset_d8_sync(address, 0, bytes) }.explain()?;
        }
        Ok(DevicePointer { address, target: PhantomData })
    }

    /// The same, for memory that is carried from one frame to the next.
    pub fn persistent<T>(&mut self, length: usize) -> Result<DevicePointer<T>> {
        let pointer = self.zeros(length)?;
        self.persistent.extend((length > 0).then_some((pointer.bytes(), length * size_of::<T>())));
        Ok(pointer)
    }

    /// What `persistent` has handed out, with its length in bytes.
    pub fn persistent_ranges(&self) -> &[(DevicePointer<u8>, usize)] {
        &self.persistent
    }

    /// A copy of `values`.
    pub fn copy<T: bytemuck::Pod>(&mut self, values: &[T]) -> Result<DevicePointer<T>> {
        let pointer = self.zeros(values.len())?;
        if !self.counting && !values.is_empty() {
            // SAFETY: the range is the one just allocated.
            unsafe { result::memcpy_htod_sync(pointer.address, values) }.explain()?;
        }
        Ok(pointer)
    }
}

impl Drop for CudaArena {
    fn drop(&mut self) {
        // After a device fault these calls fail too, and the driver frees everything at exit.
        let _ = self.gpu.context.bind_to_thread();
        for &address in &self.allocations {
            // SAFETY: each address is freed once, and the driver first waits for queued work.
            let _ = unsafe { result::free_sync(address) };
        }
    }
}
