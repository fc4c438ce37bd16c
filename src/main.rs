//! The `skysift` command.

/// The system's allocator maps and unmaps each band's scratch memory, which costs a tenth of a frame.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    skysift::main()
}
