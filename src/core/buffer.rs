//! Host memory: recycled buffers for frames, pinned when a GPU copies from them, and checked allocation.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender};

use super::memory::free_memory;

/// Before a block of this many bytes is allocated, the free memory is looked up.
const LARGE_BLOCK: usize = 8 << 20;

/// A block of host memory, as words so that it can be viewed as floats.
pub type HostBlock = Box<dyn DerefMut<Target = [u32]> + Send + Sync>;

type BlockAllocator = dyn Fn(usize) -> Result<HostBlock> + Send + Sync;

/// Hands out buffers and takes them back when they are dropped.
///
/// It allocates only when none is free. Every queue that holds frames is bounded, so the pool stops
/// growing once the pipeline is full.
#[derive(Clone)]
pub struct BufferPool {
    allocate: Arc<BlockAllocator>,
    free: Receiver<HostBlock>,
    recycle: Sender<HostBlock>,
}

impl BufferPool {
    /// A pool whose blocks come from `allocate`, which is given a count of words.
    pub fn new(allocate: impl Fn(usize) -> Result<HostBlock> + Send + Sync + 'static) -> Self {
        let (recycle, free) = crossbeam_channel::unbounded();
        Self { allocate: Arc::new(allocate), free, recycle }
    }

    /// A pool of ordinary memory.
    pub fn on_heap() -> Self {
        Self::new(|words| Ok(Box::new(zeroed::<u32>(words)?)))
    }

    /// A buffer of `length` bytes, with whatever its last user left in it.
    pub fn take(&self, length: usize) -> Result<PooledBuffer> {
        let words = length.div_ceil(4).max(1);
        // Blocks of another size are left from before a change of frame size, and are freed here.
        let block = match self.free.try_iter().find(|block| block.len() == words) {
            Some(block) => block,
            // The system grants more than it has, and kills the process that fills it. Decoding may take a copy.
            None if length >= LARGE_BLOCK && length > free_memory() / 2 => {
                return Err(OutOfMemory { mebibytes: length.div_ceil(1 << 20) }.into());
            }
            None => (self.allocate)(words)?,
        };
        Ok(PooledBuffer { block: Some(block), length, recycle: self.recycle.clone() })
    }
}

/// Bytes on loan from a [`BufferPool`].
pub struct PooledBuffer {
    block: Option<HostBlock>,
    length: usize,
    recycle: Sender<HostBlock>,
}

impl Deref for PooledBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.block.as_ref().map_or(&[], |block| &bytemuck::cast_slice(block)[..self.length])
    }
}

impl DerefMut for PooledBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.block.as_mut().map_or(&mut [], |block| &mut bytemuck::cast_slice_mut(block)[..self.length])
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            // Without a pool to return to, the block is freed.
            let _ = self.recycle.send(block);
        }
    }
}

/// A vector of zeros, or an error instead of an abort when memory runs out.
pub fn zeroed<T: bytemuck::Zeroable>(length: usize) -> Result<Vec<T>> {
    let mebibytes = length.saturating_mul(size_of::<T>()).div_ceil(1 << 20);
    Ok(bytemuck::allocation::try_zeroed_vec(length).map_err(|()| OutOfMemory { mebibytes })?)
}

/// The host has refused an allocation.
#[derive(Debug, thiserror::Error)]
#[error("can't allocate {mebibytes} MiB of memory")]
pub struct OutOfMemory {
    mebibytes: usize,
}
