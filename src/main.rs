//! The `skysift` command.

fn main() -> std::process::ExitCode {
    skysift::cli::main()
}
