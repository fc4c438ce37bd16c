//! Logs and the progress bar, which share standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, OnceLock};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tracing::Level;

use crate::batch::BatchProgress;

/// The one progress bar, which is cleared for each line of the log. Hidden until it is asked for.
static BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);
static SHOWS_PROGRESS: OnceLock<bool> = OnceLock::new();

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Logging")]
pub(super) struct Args {
    /// The form of the log on standard error
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// Log more; twice for everything
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
    /// Log only warnings and errors, and show no progress
    #[arg(short, long, global = true, conflicts_with = "verbose")]
    quiet: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// Sends `tracing` events to standard error from now on.
pub(super) fn start(args: &Args) {
    let on_terminal = io::stderr().is_terminal();
    SHOWS_PROGRESS.get_or_init(|| on_terminal && args.log_format == LogFormat::Text && !args.quiet);
    let level = match args.verbose {
        _ if args.quiet => Level::WARN,
        0 => Level::INFO,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let colour = on_terminal && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let log = tracing_subscriber::fmt()
        .with_writer(|| LogWriter)
        .with_max_level(level)
        .with_target(false)
        // It would report a closed standard error there too, and panic.
        .log_internal_errors(false);
    match args.log_format {
        LogFormat::Text => log.with_ansi(colour).without_time().init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}

/// The progress of a run, shown until this is dropped.
///
/// It is hidden when standard error is no terminal, and under `--quiet` or `--log-format json`.
pub struct RunProgressBar {
    expected: u64,
}

impl RunProgressBar {
    /// With a bar, if there is a number of frames to expect, of which some may be `done`.
    pub fn start(done: u64, expected: Option<u64>) -> Self {
        let expected = expected.unwrap_or(0);
        set_template("{wide_bar} {pos}/{len} frames, {eta} left{msg}");
        BAR.set_length(expected);
        BAR.reset();
        BAR.set_position(done);
        BAR.reset_eta();
        show_progress_bar();
        Self { expected }
    }

    /// Counts a frame.
    pub fn frame(&self) {
        if BAR.position() == self.expected {
            // There are more frames than the headers told of, so the total is unknown.
            set_template("{pos} frames in {elapsed}{msg}");
        }
        BAR.inc(1);
    }

    /// Shows how many tracks have closed.
    pub fn tracks(&self, count: u64) {
        BAR.set_message(format!(", tracks: {count}"));
    }
}

impl Drop for RunProgressBar {
    fn drop(&mut self) {
        BAR.finish_and_clear();
    }
}

/// The progress of all the sequences of a batch, shown on the same terms.
pub struct BatchProgressBar(());

impl BatchProgressBar {
    const STEPS: u64 = 10_000;

    pub fn start() -> Self {
        set_template("{wide_bar} {percent}%{msg}");
        BAR.set_length(Self::STEPS);
        show_progress_bar();
        Self(())
    }

    pub fn show(&self, progress: &BatchProgress) {
        let left =
            progress.time_left().map(|left| format!(", {} left", HumanDuration(left))).unwrap_or_default();
        BAR.set_position((progress.fraction_done() * Self::STEPS as f64) as u64);
        BAR.set_message(format!(", {}/{} sequences{left}", progress.ended, progress.sequences));
    }
}

impl Drop for BatchProgressBar {
    fn drop(&mut self) {
        BAR.finish_and_clear();
    }
}

fn show_progress_bar() {
    if SHOWS_PROGRESS.get() == Some(&true) {
        BAR.set_draw_target(ProgressDrawTarget::stderr());
    }
}

fn set_template(template: &str) {
    BAR.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
}

/// Standard error, with the bar out of the way for each line.
struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BAR.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
