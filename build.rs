//! Embeds every `pipelines/*.toml`, as a list of names and texts, for `skysift init`.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=pipelines");
    let mut names = Vec::new();
    for entry in fs::read_dir("pipelines")? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        names.extend(file.strip_suffix(".toml").filter(|name| !name.starts_with('.')).map(str::to_owned));
    }
    names.sort();
    let mut entries = String::new();
    for name in names {
        let path = format!("/pipelines/{name}.toml");
        writeln!(entries, r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), {path:?}))),"#)?;
    }
    let folder = env::var_os("OUT_DIR").ok_or("cargo set no OUT_DIR")?;
    Ok(fs::write(Path::new(&folder).join("pipelines.rs"), format!("&[{entries}]"))?)
}
