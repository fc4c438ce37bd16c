//! The stage on a GPU.
//!
//! The user's function knows nothing of halts, so it writes to a plane of the stage's own. That starts as a copy of
//! the image, and is copied back unless the executor is halted.

use super::program::KernelProgram;
use crate::backend::cuda::UserFunction;
use crate::stages::op::prelude::*;

/// The columns and rows of a block's threads.
const BLOCK: [usize; 2] = [32, 8];
/// A grid has at most 65535 rows of blocks.
pub const MAX_HEIGHT: usize = 65535 * BLOCK[1];

/// The plane that the function writes, as the copies see it.
#[repr(C)]
#[derive(Clone, Copy)]
struct KernelResult {
    pixels: DevicePointer<[f32; 4]>,
}

pub struct Cuda {
    function: UserFunction,
    numbers: DevicePointer<f32>,
    result: KernelResult,
}

impl Cuda {
    pub fn new(
        program: &KernelProgram,
        numbers: &[f32],
        shape: Shape,
        arena: &mut CudaArena,
    ) -> Result<Self> {
        Ok(Self {
            function: arena.gpu().load_function(&program.ptx, &program.function)?,
            numbers: arena.copy(numbers)?,
            result: KernelResult { pixels: arena.zeros(shape.pixels().div_ceil(4))? },
        })
    }
}

impl CudaStage for Cuda {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        let shape = frame.shape();
        let (groups, sides) = (LaunchGrid::threads(shape.pixels().div_ceil(4)), [shape.width, shape.height]);
        let [width, height] = sides.map(|side| side as i32);
        let arguments: [*const (); _] = [
            (&raw const self.result.pixels).cast(),
            (&raw const frame.image).cast(),
            (&raw const width).cast(),
            (&raw const height).cast(),
            (&raw const self.numbers).cast(),
        ];
        let blocks = [0, 1].map(|axis| sides[axis].div_ceil(BLOCK[axis]));
        // SAFETY: the result has the frame's shape, and `KernelProgram` has checked the function's parameters.
        unsafe {
            gpu.queue(kernel::kernel_fill_result, groups, *frame, self.result)?;
            gpu.queue_user_function(self.function, blocks, BLOCK, &arguments)?;
            gpu.queue(kernel::kernel_take_result, groups, *frame, self.result)
        }
    }
}

kernels! { kernel_fill_result, kernel_take_result: fn(CudaFrame, KernelResult) }
share_with_cuda!("kernel");
