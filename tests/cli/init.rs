//! `skysift init`.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use toml::Table;

use crate::common::{CPU, Exit, TESTDATA, list, skysift};

#[track_caller]
fn skysift_in(folder: &TempDir, status: i32, arguments: &[&str]) -> Exit {
    Exit::expect(status, skysift(arguments).current_dir(folder))
}

/// The name and default of an option that is commented out.
fn unset_option(line: &str) -> Option<(&str, &str)> {
    line.strip_prefix('#').filter(|rest| !rest.starts_with(' '))?.split_once(" =")
}

#[test]
fn each_copy_means_the_same_as_its_original_and_shows_the_true_defaults() {
    let folder = TempDir::new().unwrap();
    let resolved =
        |pipeline: &str| skysift_in(&folder, 0, &["check", pipeline]).stdout.parse::<Table>().unwrap();
    let mut originals = list("pipelines");
    originals.retain(|path| path.extension() == Some("toml".as_ref()));
    assert!(originals.len() >= 5, "{originals:?}");
    for original in originals {
        let (name, file) = (original.file_stem().unwrap().to_str().unwrap(), "mine.toml");
        let meaning = resolved(original.canonicalize().unwrap().to_str().unwrap());
        skysift_in(&folder, 0, &["init", name, "--output", file, "--overwrite"]);
        assert_eq!(resolved(file), meaning, "{name}");

        let text = fs::read_to_string(folder.path().join(file)).unwrap();
        assert_eq!(text.matches("skysift run ").count(), text.matches("skysift run mine.toml ").count());
        let original = fs::read_to_string(&original).unwrap();
        let mut kept = original.lines().filter(|line| !line.contains("skysift run "));
        assert_eq!(kept.find(|line| !text.contains(line)), None, "{name}");
        // The copy explains each option, so the original must not.
        let is_setting = |line: &str| line.starts_with(char::is_alphabetic);
        let mut pairs = original.lines().zip(original.lines().skip(1));
        assert_eq!(pairs.find(|(above, line)| above.starts_with('#') && is_setting(line)), None, "{name}");

        let has_default = |line: &str| unset_option(line).is_some_and(|(_, default)| !default.is_empty());
        let lines = text.lines().map(|line| if has_default(line) { &line[1..] } else { line });
        let uncommented = Vec::from_iter(lines).join("\n");
        fs::write(folder.path().join(file), &uncommented).unwrap();
        assert_eq!(resolved(file), meaning, "{name}");
        let written: Table = uncommented.parse().unwrap();
        let keys = |pipeline: &Table| {
            let stages = pipeline["stage"].as_array().unwrap().iter();
            Vec::from_iter(stages.map(|stage| stage.as_table().unwrap().len()))
        };
        assert_eq!(keys(&written), keys(&meaning), "{name} leaves an option out");
    }
}

#[test]
fn a_copy_runs_and_an_edit_counts() {
    let folder = TempDir::new().unwrap();
    skysift_in(&folder, 0, &["init"]);
    let file = folder.path().join("satellites.toml");
    let tracks = |pipeline: &Path| {
        fs::read_to_string(CPU.run(pipeline.to_str().unwrap(), TESTDATA).path().join("tracks.csv")).unwrap()
    };
    assert_eq!(tracks(&file), tracks("satellites".as_ref()));
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("#max_speed =", "max_speed = 0.6")).unwrap();
    assert_eq!(tracks(&file).lines().count(), 1);
}

#[test]
fn a_file_is_replaced_only_when_asked() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("mine.toml");
    fs::write(&file, "my work").unwrap();
    skysift_in(&folder, 1, &["init", "meteors", "-o", "mine.toml"]).assert_logged_once("--overwrite");
    assert_eq!(fs::read_to_string(&file).unwrap(), "my work");
    skysift_in(&folder, 0, &["init", "meteors", "-o", "mine.toml", "--overwrite"]);
    assert!(fs::read_to_string(&file).unwrap().contains("\nfixed_camera = true\n"));
}

#[test]
fn a_refusal_or_a_dash_writes_no_file() {
    let folder = TempDir::new().unwrap();
    skysift_in(&folder, 2, &["init", "meteor"]).assert_logged_once("a similar value exists: 'meteors'");
    skysift_in(&folder, 1, &["init", "-o", "."]).assert_logged_once("is a folder");
    skysift_in(&folder, 1, &["init", "-o", "absent/mine.toml"])
        .assert_logged_once("can't write absent/mine.toml");
    assert!(
        skysift_in(&folder, 0, &["init", "-o", "-"]).stdout.parse::<Table>().unwrap().contains_key("stage")
    );
    assert!(list(&folder).is_empty());
}

#[test]
fn an_odd_file_name_stays_out_of_the_pipeline() {
    let (folder, name) = (TempDir::new().unwrap(), "two\nlines $(x).toml");
    skysift_in(&folder, 0, &["init", "-o", name]);
    skysift_in(&folder, 0, &["check", name]);
}
