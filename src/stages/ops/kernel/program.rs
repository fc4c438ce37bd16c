//! Reads or compiles a user's file, and finds the function in it.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use regex_lite::Regex;

use crate::backend::cuda;
use crate::core::input_file::{as_utf8, open_regular};

const MAX_BYTES: u64 = 16 << 20;
/// What every function takes.
const PARAMETERS: &str = "float* out, const float* in, int width, int height, const float* numbers";
/// The same in PTX, which knows only that they are integers of so many bits.
const PARAMETER_BITS: [&str; 5] = ["64", "64", "32", "32", "64"];

/// PTX with a function that has the stage's signature.
#[derive(Debug, PartialEq)]
pub struct KernelProgram {
    pub ptx: String,
    pub function: String,
}

impl KernelProgram {
    /// The `function` may be left out if the file has only one.
    pub fn read(path: &Path, function: Option<&str>) -> Result<Self> {
        match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "ptx" => Self::from_ptx(read_text(path)?, function),
            Some(extension) if extension == "cu" => {
                Self::from_source(&read_text(path)?, &path.to_string_lossy(), function)
            }
            _ => bail!("its name must end in .cu or .ptx"),
        }
    }

    pub fn from_ptx(ptx: String, function: Option<&str>) -> Result<Self> {
        let code = Regex::new(r"//.*|/\*(?s:.*?)\*/")?.replace_all(&ptx, "");
        let entry = Regex::new(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?")?;
        let entries = Vec::from_iter(entry.captures_iter(&code));
        let names = Vec::from_iter(entries.iter().map(|entry| &entry[1])).join("`, `");
        let is_mangled = |name: &str| name.starts_with("_Z");
        let chosen = match function {
            Some(function) => entries.iter().find(|entry| &entry[1] == function),
            None => entries.first().filter(|entry| entries.len() == 1 && !is_mangled(&entry[1])),
        };
        let Some(chosen) = chosen else {
            ensure!(!entries.is_empty(), "it has no function; {}", declaration(function.unwrap_or("NAME")));
            ensure!(
                !entries.iter().any(|entry| is_mangled(&entry[1])),
                "it has `{names}`, since C++ renames a function that is not extern \"C\"; {}",
                declaration(function.unwrap_or("NAME"))
            );
            bail!("`function` must name one of its functions: `{names}`");
        };
        let integer = Regex::new(r"^\s*\.param\s+\.[usb](32|64)\b[^\[]*$")?;
        let parameters = chosen.get(2).map_or("", |list| list.as_str()).split(',');
        let bits = parameters.map(|parameter| Some(integer.captures(parameter)?.get(1)?.as_str()));
        let function = chosen[1].to_owned();
        ensure!(bits.eq(PARAMETER_BITS.map(Some)), wrong_parameters(&function));
        Ok(Self { ptx, function })
    }

    fn from_source(source: &str, name: &str, function: Option<&str>) -> Result<Self> {
        let program = Self::from_ptx(cuda::compile(source, name)?, function)?;
        // Only the compiler knows what the pointers point at.
        let check = format!(
            "template <class> struct skysift_signature;\n\
             template <> struct skysift_signature<void({PARAMETERS})> {{}};\n\
             static_assert(sizeof(skysift_signature<decltype({})>) > 0);",
            program.function
        );
        let checked = cuda::compile(&format!("{source}\n\n{check}\n"), name);
        checked.ok().with_context(|| wrong_parameters(&program.function))?;
        Ok(program)
    }
}

fn wrong_parameters(function: &str) -> String {
    format!("`{function}` has the wrong signature; {}", declaration(function))
}

fn declaration(function: &str) -> String {
    format!("declare it outside any namespace, as extern \"C\" __global__ void {function}({PARAMETERS})")
}

/// The text, in whichever encoding an editor has saved it.
fn read_text(path: &Path) -> Result<String> {
    let (file, mut bytes) = (open_regular(path)?, Vec::new());
    ensure!(file.metadata()?.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    as_utf8(file).read_to_end(&mut bytes)?;
    ensure!(!bytes.contains(&0), "it is not text");
    Ok(String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
}
