//! The `skysift` command.

/// The system's allocator maps and unmaps each band's scratch memory, which costs a tenth of a frame.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Holds SIGHUP back until the command has said what it means. FFmpeg's libraries take a while to start, and
/// this runs before them.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".preinit_array")]
static BEFORE_LIBRARIES: extern "C" fn() = skysift::hold_sighup;

fn main() -> std::process::ExitCode {
    skysift::main()
}
