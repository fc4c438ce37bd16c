//! The `skysift` command.

fn main() -> std::process::ExitCode {
    skysift::main()
}
