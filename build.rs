//! Embeds every `pipelines/*.toml`, for `skysift init`, and the PTX of every kernel.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    embed("pipelines", ".toml", "pipelines.rs")?;
    embed("kernels/ptx/sm_75", ".ptx", "sm_75.rs")?;
    embed("kernels/ptx/sm_90", ".ptx", "sm_90.rs")
}

/// Writes `output`: a list of the names and texts of the files in `folder` that end in `suffix`.
fn embed(folder: &str, suffix: &str, output: &str) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={folder}");
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        names.extend(file.strip_suffix(suffix).filter(|name| !name.starts_with('.')).map(str::to_owned));
    }
    names.sort();
    let mut entries = String::new();
    for name in names {
        let path = format!("/{folder}/{name}{suffix}");
        writeln!(entries, r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), {path:?}))),"#)?;
    }
    let output_folder = env::var_os("OUT_DIR").ok_or("cargo set no OUT_DIR")?;
    Ok(fs::write(Path::new(&output_folder).join(output), format!("&[{entries}]"))?)
}
