//! Asks astrometry.net's `solve-field` for a solution, as seldom as will do.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::config::Config;
use crate::core::frame::{FrameOrigin, Pose, RawImage};
use crate::core::wcs::{Wcs, ra_dec};
use crate::formats::ReadOptions;
use crate::formats::fits::{self, SolutionFile};

const PROGRAM: &str = "solve-field";
/// The last two options keep it from needing its Python helpers.
const ARGUMENTS: &str =
    "--no-plots --new-fits none --crpix-center --fits-image --no-remove-lines --uniformize 0";
/// Frames to wait after a first failure, the factor by which that grows, and its limit.
const FIRST_WAIT: u64 = 4;
const WAIT_GROWTH: u64 = 4;
const MAX_WAIT: u64 = 4096;
/// The field is solved again once it has moved by this share of the frame.
const MAX_DRIFT: f64 = 0.25;
const POLL: Duration = Duration::from_millis(20);

/// Decides when to solve, within one sequence. It goes by frames and not by the clock, so that results repeat.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SolveFieldRunner {
    /// The field's shift in the last frame that was solved.
    solved_at: Option<[f64; 2]>,
    next_try: u64,
    /// The frames between the last failure and `next_try`; 0 after a success.
    wait: u64,
}

impl SolveFieldRunner {
    /// If `config` asks for solving, replaces the WCS of a searched frame: by its solution if one is due.
    pub fn solve_if_due(
        &mut self,
        config: &Config,
        origin: &mut FrameOrigin,
        image: &RawImage,
        pose: Option<Pose>,
    ) {
        let Some(Pose { dx, dy, .. }) = pose.filter(|_| config.solve) else { return };
        origin.wcs = None;
        let has_drifted = |[x, y]: [f64; 2]| {
            let shares = [(dx - x) / image.shape.width as f64, (dy - y) / image.shape.height as f64];
            !config.is_fixed() && shares.iter().any(|share| share.abs() > MAX_DRIFT)
        };
        if origin.index < self.next_try || !self.solved_at.is_none_or(has_drifted) {
            return;
        }
        match solve(config, image) {
            Ok(wcs) => {
                let [ra, dec] = ra_dec(&wcs.centre);
                info!(frame = origin.index, "{} is solved, at RA {ra:.4} and Dec {dec:.4}", origin.source);
                *self = Self { solved_at: Some([dx, dy]), ..Self::default() };
                origin.wcs = Some(Ok(Arc::new(wcs)));
            }
            Err(cause) => {
                self.wait = (self.wait * WAIT_GROWTH).clamp(FIRST_WAIT, MAX_WAIT);
                self.next_try = origin.index + self.wait;
                let (source, next) = (&origin.source, self.next_try);
                warn!("{source} is not solved, and frame {next} is tried next: {cause:#}");
            }
        }
    }
}

pub fn ensure_installed() -> Result<()> {
    match Command::new(PROGRAM).arg("--version").output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!(
                "`solve` needs {PROGRAM} on the PATH; install astrometry.net, with index files for your field"
            )
        }
        started => started.map(drop).with_context(|| format!("can't start {PROGRAM}")),
    }
}

fn solve(config: &Config, image: &RawImage) -> Result<Wcs> {
    let folder = tempfile::tempdir().context("can't make a temporary folder")?;
    let [frame, solution, matches, log] =
        ["frame.fits", "frame.wcs", "frame.corr", "log"].map(|name| folder.path().join(name));
    fits::write_f32(&frame, image.shape, &image.values()?, &FrameOrigin::default())
        .with_context(|| format!("can't write {}", frame.display()))?;
    let (output, timeout) = (File::create(&log)?, config.solve_timeout);
    let mut command = Command::new(PROGRAM);
    command.args(ARGUMENTS.split(' ')).arg("--temp-dir").arg(folder.path());
    // Its own limit ends it even if skysift is killed.
    command.arg("--cpulimit").arg((timeout.ceil() + 1.0).to_string());
    command.args(config.solve_options.iter().flat_map(|options| options.split_whitespace())).arg(&frame);
    // In a process group of its own, Ctrl-C does not reach it, and a time-out reaches the programs that it starts.
    command.process_group(0).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
    let child = command.spawn().with_context(|| format!("can't start {PROGRAM}"))?;
    let Some(status) = wait(child, Duration::from_secs_f64(timeout))? else {
        bail!("{PROGRAM} took over {timeout} s; tell it the field's size in `sky.solve_options`");
    };
    ensure!(status.success(), "{PROGRAM} failed: {}", error_line(&log));
    ensure!(solution.exists(), "{PROGRAM} found no match; are there index files for a field of this size?");
    let mut wcs = SolutionFile::read(&solution, &ReadOptions::default())?.wcs;
    match fits::match_residual_rms(&matches) {
        Ok(scatter) => wcs.error = scatter,
        Err(cause) if config.solution_error.is_none() => {
            warn!("can't read the stars that {PROGRAM} matched, so set `sky.solution_error`: {cause:#}");
        }
        Err(_) => {}
    }
    Ok(wcs)
}

/// `None` if it had to be stopped.
fn wait(mut child: Child, limit: Duration) -> Result<Option<ExitStatus>> {
    let started = Instant::now();
    while started.elapsed() < limit {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        thread::sleep(POLL);
    }
    kill_process_group(Pid::from_child(&child), Signal::KILL)?;
    child.wait()?;
    Ok(None)
}

/// The first line of a log that reports an error, or else its last.
fn error_line(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines = || text.lines().map(str::trim).filter(|line| !line.is_empty());
    let is_error = |line: &&str| {
        ["error", "fail", "unrecognized", "must"].iter().any(|word| line.to_lowercase().contains(word))
    };
    format!("{:.200}", lines().find(is_error).or(lines().next_back()).unwrap_or("it gave no reason"))
}
