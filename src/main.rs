//! The `skysift` command.

fn main() {}
