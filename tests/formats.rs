//! `skysift inspect`, through the real binary.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use serde_json::{Map, Value as Json, json};

fn run_inspect(file: &Path, settings: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_skysift"));
    command
        .args(["inspect", "--json"])
        .arg(file)
        .args(settings.iter().flat_map(|setting| ["--set", setting]));
    command.output().unwrap()
}

fn inspect(file: &Path, settings: &[&str]) -> Json {
    let output = run_inspect(file, settings);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn inspect_takes_any_name_and_the_source_settings() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("comète [1] 2026-03-01_21-14-05.FZ");
    fs::copy("testdata/specimens/rice_u16_cube.fz", &file).unwrap();
    let time = |settings| {
        let report = inspect(&file, settings);
        assert_eq!([&report["frames"], &report["header_time"]], [&json!(5), &json!(null)]);
        json!([report["time"], report["time_source"]])
    };
    assert_eq!(time(&["source.hdu=1"]), json!(["2026-03-01T21:14:05.000Z", "the file's name, taken as UTC"]));
    assert_eq!(time(&["source.time_in_name=false", "source.hdu=compressed_image"]), json!([null, null]));
    assert_eq!(
        time(&["source.start=2026-05-01T02:00:00+02:00", "source.time_offset=-0.5"]),
        json!(["2026-04-30T23:59:59.500Z", "source.start"])
    );
    for (setting, status, cause) in [("source.hdu=2", 1, "no HDU 2"), ("source.start=dusk", 2, "not a time")]
    {
        let output = run_inspect(&file, &[setting]);
        assert_eq!(output.status.code(), Some(status));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
#[ignore = "needs SKYSIFT_REAL_DATA"]
fn real_data_is_read_as_astropy_and_tifffile_read_it() {
    let data = env::var_os("SKYSIFT_REAL_DATA").expect("SKYSIFT_REAL_DATA must name the data folder");
    let folder = PathBuf::from(data).join("formats");
    let expected: Map<String, Json> =
        serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
    assert!(!expected.is_empty());
    for (name, expected) in &expected {
        let report = inspect(&folder.join(name), &[]);
        for (key, wanted) in expected.as_object().unwrap() {
            // The reference has seven digits.
            let is_close = |(mean, wanted): (f64, f64)| key == "mean" && (mean / wanted - 1.0).abs() < 1e-6;
            let agrees =
                report[key] == *wanted || report[key].as_f64().zip(wanted.as_f64()).is_some_and(is_close);
            assert!(agrees, "{name}: {key} is {}, not {wanted}", report[key]);
        }
    }
}
