//! The embedded kernels: their signatures, and which build of them a GPU gets.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cudarc::driver::{CudaContext, CudaFunction};
use cudarc::nvrtc::Ptx;
use tracing::debug;

use super::ExplainCudaError;

/// The environment variable that can ask for `sm_75` on a GPU that would get `sm_90`.
const TARGET_VARIABLE: &str = "SKYSIFT_CUDA_TARGET";

/// A kernel whose parameters have the types `A` and `B`. [`kernels!`] declares them.
#[derive(Clone, Copy)]
pub struct Kernel<A, B>(pub &'static str, pub PhantomData<fn(A, B)>);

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

/// One of the two builds of the kernels in `kernels/ptx/`. Both give the same results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PtxTarget {
    /// For every GPU from Turing on.
    Sm75,
    /// From Hopper on, a graph's kernel can be set up while the one before still runs, and wait for it on the
    /// chip. NVIDIA calls this programmatic dependent launch. It saves about a microsecond per kernel.
    Sm90,
}

impl PtxTarget {
    /// The best for this compute capability and driver version, unless the environment asks for another.
    pub fn for_gpu(capability: (i32, i32), driver: i32) -> Result<Self> {
        Self::choose(capability, driver, &std::env::var(TARGET_VARIABLE).unwrap_or_default())
    }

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

    /// Its name, and the name and the PTX of each of its modules.
    fn modules(self) -> (&'static str, &'static [(&'static str, &'static str)]) {
        match self {
            Self::Sm75 => ("sm_75", include!(concat!(env!("OUT_DIR"), "/sm_75.rs"))),
            Self::Sm90 => ("sm_90", include!(concat!(env!("OUT_DIR"), "/sm_90.rs"))),
        }
    }
}

/// Every kernel, loaded on one GPU.
pub struct LoadedKernels {
    functions: HashMap<&'static str, CudaFunction>,
    pub target: PtxTarget,
}

impl LoadedKernels {
    pub fn load(context: &Arc<CudaContext>, target: PtxTarget) -> Result<Self> {
        let (target_name, modules) = target.modules();
        let mut functions = HashMap::new();
        for &(_, ptx) in modules {
            let module = context.load_module(Ptx::from_src(ptx)).explain()?;
            for name in kernel_names(ptx) {
                functions.insert(name, module.load_function(name).explain()?);
            }
        }
        debug!("loaded the {target_name} kernels on cuda:{}", context.ordinal());
        Ok(Self { functions, target })
    }

    pub fn get(&self, name: &str) -> Result<&CudaFunction> {
        self.functions.get(name).with_context(|| format!("there is no kernel {name}"))
    }
}

fn kernel_names(ptx: &str) -> impl Iterator<Item = &str> {
    ptx.lines().filter_map(|line| line.strip_prefix(".visible .entry ")?.strip_suffix('('))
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
