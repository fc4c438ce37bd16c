//! `skysift doctor`.

use anyhow::{Result, ensure};

use super::common::{CommandOutcome, DeviceFlags, print};
use crate::backend::cuda::Gpu;
use crate::backend::{Device, DeviceRequest};
use crate::selftest;
use crate::selftest::doctor::TestNight;
use crate::stages::harness::ToleranceCheck;

/// List the devices, and check that each finds simulated movers and that CUDA and CPU agree on every stage
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    args.device.start_threads()?;
    print(format_args!("skysift {}", env!("CARGO_PKG_VERSION")))?;
    let ordinals = match args.device.device {
        DeviceRequest::Cpu => Err("--device cpu was given".to_owned()),
        DeviceRequest::Cuda(ordinal) => Ok(ordinal..=ordinal),
        DeviceRequest::Auto => match Gpu::count() {
            Ok(0) => Err("the NVIDIA driver shows no GPU".to_owned()),
            Ok(count) => Ok(0..=count - 1),
            Err(error) => Err(format!("{error:#}")),
        },
    };
    let gpus =
        ordinals.clone().into_iter().flatten().map(|ordinal| Device::open(DeviceRequest::Cuda(ordinal)));
    let gpus = gpus.collect::<Result<Vec<_>>>()?;

    let (nights, mut failures) = (TestNight::all()?, 0);
    for device in [&Device::Cpu].into_iter().chain(&gpus) {
        print(format_args!("\n{device}"))?;
        if let Device::Cuda(gpu) = device {
            let (free, total) = gpu.memory()?;
            print(format_args!("  {} of {} MiB free", free >> 20, total >> 20))?;
        }
        for night in &nights {
            print(format_args!("  On {}:", night.name))?;
            failures += show(&night.against_truth(device)?)?;
            if matches!(device, Device::Cuda(_)) {
                failures += show(&night.against_cpu(device)?)?;
            }
        }
        if matches!(device, Device::Cuda(_)) {
            print("  On random frames:")?;
            for test in selftest::all() {
                failures += show(&(test.compare)(device)?)?;
            }
        }
    }
    if let Err(reason) = ordinals {
        print(format_args!("\nCUDA checks skipped: {reason}"))?;
    }
    ensure!(failures == 0, "{failures} check(s) failed");
    Ok(CommandOutcome::Done)
}

/// Prints the checks and counts those that failed.
fn show(checks: &[ToleranceCheck]) -> Result<usize> {
    checks.iter().try_for_each(|check| print(format_args!("  {check}")))?;
    Ok(checks.iter().filter(|check| !check.passed()).count())
}
