//! Pipeline files and their overrides, through `skysift check` and `skysift stages`.

use std::fs;
use std::path::Path;
use std::process::Output;

use tempfile::TempDir;
use toml::{Table, Value};

use crate::common::{list, skysift};

/// Five lines, so that whatever is appended starts on line 6, among the options of `whiten`.
const BASE: &str = "[[stage]]\ntype = \"shift\"\n\n[[stage]]\ntype = \"whiten\"\n";

/// Checks `text` as the file `site/p.toml`.
fn check(text: impl AsRef<[u8]>, flags: &[&str], variables: &[(&str, &str)]) -> Output {
    let root = TempDir::new().unwrap();
    fs::create_dir(root.path().join("site")).unwrap();
    fs::write(root.path().join("site/p.toml"), text).unwrap();
    let mut command = skysift(&["check", "site/p.toml"]);
    command.args(flags.iter().flat_map(|flag| ["--set", flag])).envs(variables.iter().copied());
    command.current_dir(&root).output().unwrap()
}

#[track_caller]
fn printed(output: Output) -> String {
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn resolved(output: Output) -> Table {
    printed(output).parse().unwrap()
}

#[track_caller]
fn assert_refused(output: Output, place: &str, remedy: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert!(
        message.contains(&format!("{place}: ")) && message.contains(remedy),
        "{place}, {remedy}: {message}"
    );
    assert!(output.stdout.is_empty() && !message.contains('\x1b'));
}

#[test]
fn every_shipped_pipeline_is_valid_and_so_is_its_resolved_form() {
    for file in list("pipelines").iter().filter(|path| path.is_file()) {
        let text = printed(skysift(&["check"]).arg(file).output().unwrap());
        assert_eq!(resolved(check(&text, &[], &[])), text.parse().unwrap());
    }
    for name in ["satellites", "asteroids", "whiten"] {
        let from = |pipeline: &str| resolved(skysift(&["check", pipeline]).output().unwrap());
        assert_eq!(from(name), from(&format!("pipelines/{name}.toml")));
    }
}

#[test]
fn flags_beat_the_environment_which_beats_the_file() {
    let file = format!("{BASE}history = 11\nmethod = \"median\"");
    let whiten = |flags, variables| resolved(check(&file, flags, variables))["stage"][1].clone();
    let variables = [("SKYSIFT_WHITEN__HISTORY", "12")];
    assert_eq!(whiten(&[], &[])["history"], Value::from(11));
    assert_eq!(whiten(&[], &variables)["history"], Value::from(12));
    let layered = whiten(&["whiten.history=13", "whiten.history=14", "whiten.ridge=1"], &variables);
    assert_eq!(layered["history"], Value::from(14));
    assert_eq!(layered["ridge"], Value::from(1.0));
    assert_eq!(layered["method"], Value::from("median"));
}

#[test]
fn variables_that_are_meant_for_something_else_are_ignored() {
    let variables =
        [("SKYSIFT_HOME", "x"), ("SKYSIFT_DETECT__THRESHOLD", "5"), ("SKYSIFT_WHITEN__HISTORY", "")];
    assert_eq!(resolved(check(BASE, &[], &variables)), resolved(check(BASE, &[], &[])));
}

#[test]
fn a_name_tells_two_sinks_apart() {
    let file = format!("{BASE}[[sink]]\ntype = 'frames'\n[[sink]]\ntype = 'frames'\nname = 'Preview'");
    for output in
        [check(&file, &["Preview.format=png"], &[]), check(&file, &[], &[("SKYSIFT_PREVIEW__FORMAT", "png")])]
    {
        let sinks = &resolved(output)["sink"];
        assert_eq!([sinks[0]["format"].as_str(), sinks[1]["format"].as_str()], [Some("fits"), Some("png")]);
    }
    assert_refused(
        check(&file, &["frames.format=png"], &[]),
        "--set frames.format=png",
        "give each a `name`",
    );
    assert_refused(check(&file, &[], &[]), "p.toml:8", "same files");
}

#[test]
fn paths_are_relative_to_where_they_were_written() {
    let file = format!("\u{feff}[source]\npath = 'nuit d’été\\frames'\n[output]\npath = '/results'\n{BASE}");
    let file = file.replace('\n', "\r\n");
    let path =
        |flags, table: &str| resolved(check(&file, flags, &[]))[table]["path"].as_str().unwrap().to_owned();
    assert_eq!(Path::new(&path(&[], "source")), Path::new("site/nuit d’été/frames"));
    assert_eq!(path(&[], "output"), "/results");
    assert_eq!(path(&["source.path=2026-03-01"], "source"), "2026-03-01");
    assert_eq!(path(&["output.path=a=b.c"], "output"), "a=b.c");
}

#[test]
fn a_fault_in_a_file_is_refused_with_its_line_and_remedy() {
    for (appended, line, remedy) in [
        ("histroy = 20", 6, "did you mean `history`?"),
        ("threshold = 5", 6, "belongs to `detect`"),
        ("history = 2.7", 6, "must be a whole number from"),
        ("history = -1", 6, "must be a whole number from"),
        ("history = 99999999999999999999", 6, ""),
        ("history = \"20\"", 6, "remove the quotes"),
        ("ridge = nan", 6, "not nan"),
        ("ridge = true", 6, "must be a number"),
        ("method = \"medain\"", 6, "did you mean `median`?"),
        ("method = “median”", 6, "straight quotes"),
        ("history = 20\rridge = 1", 6, "line ends"),
        ("history = 20\nhistory = 30", 7, "duplicate key"),
        ("name = \"a.b\"", 6, "letters, digits"),
        ("name = \"shift\"", 4, "is taken"),
        ("[[stages]]\ntype = \"detect\"", 6, "did you mean `stage`?"),
        ("[detect]", 6, "write [[stage]]"),
        ("[sink]\ntype = \"frames\"", 6, "[[sink]]"),
        ("[[source]]", 6, "as [source]"),
        ("[[stage]]\nthreshold = 5", 6, "`type = "),
        ("[[stage]]\ntype = \"detcet\"", 7, "did you mean `detect`?"),
        ("[[stage]]\ntype = \"frames\"", 7, "belongs under [[sink]]"),
        ("[[stage]]\ntype = \"shift\"", 6, "twice"),
        ("[[stage]]\ntype = \"track\"", 6, "`track` needs `detect` before it; add"),
        ("[[stage]]\ntype = \"track\"\n[[stage]]\ntype = \"detect\"", 6, "move `detect` above"),
        ("[source]\npath = \"C:\\Users\\me\"", 7, "single quotes"),
        ("[source]\npath = \"night\\frames\"", 7, "single quotes"),
        ("[output]\npath = \"\"", 7, "must be a path"),
    ] {
        assert_refused(check(format!("{BASE}{appended}"), &[], &[]), &format!("site/p.toml:{line}"), remedy);
    }
}

#[test]
fn a_fault_in_an_override_names_the_flag_or_variable() {
    for (flag, remedy) in [
        ("whiten.history", "TYPE.KEY=VALUE"),
        ("whitten.history=9", "did you mean `whiten`?"),
        ("whiten.history=2.7", "whole number"),
        ("whiten.method=mached", "did you mean `matched`?"),
        ("detect.threshold=NaN", "must be a number"),
        ("frames.format=png", "has no `frames`"),
        ("track.max_speed=3 furlongs", "unknown unit"),
    ] {
        let output = skysift(&["check", "satellites", "--set", flag]).output().unwrap();
        assert_refused(output, &format!("--set {flag}"), remedy);
    }
    let crossed = ["check", "satellites", "--set", "track.min_speed=9", "--set", "track.max_speed=3"];
    assert_refused(skysift(&crossed).output().unwrap(), "--set track.max_speed=3", "min_speed");
    for (variable, remedy) in [
        ("SKYSIFT_WHITEN__HISTROY", "did you mean `history`?"),
        ("SKYSIFT_WITHEN__HISTORY", "did you mean `whiten`?"),
        ("SKYSIFT_DETECT__THRESHOLD", "must be a number"),
    ] {
        assert_refused(check(BASE, &[], &[(variable, "many")]), variable, remedy);
    }
}

#[test]
fn what_is_no_pipeline_is_refused() {
    let utf16: Vec<u8> = format!("\u{feff}{BASE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_refused(check(utf16, &[], &[]), "p.toml", "save it as UTF-8");
    assert_refused(check("", &[], &[]), "p.toml", "no stages");
    assert_refused(check(vec![b' '; 1 << 20], &[], &[]), "p.toml", "too large");
    assert_refused(
        skysift(&["check", "satelite"]).output().unwrap(),
        "satelite",
        "did you mean `satellites`?",
    );
    assert_refused(skysift(&["check", "absent.toml"]).output().unwrap(), "absent.toml", "can't read");
}

#[test]
fn an_error_in_a_json_log_is_json() {
    let output = skysift(&["check", "nothing", "--log-format", "json"]).output().unwrap();
    let event: serde_json::Value = serde_json::from_slice(&output.stderr).unwrap();
    assert_eq!(event["level"], "ERROR");
    assert!(event["message"].as_str().unwrap().starts_with("nothing: "));
}

#[test]
fn closed_pipes_leave_the_exit_status_alone() {
    let closed = || std::io::pipe().unwrap().1;
    printed(skysift(&["stages"]).stdout(closed()).output().unwrap());
    assert_eq!(skysift(&["check", "nothing"]).stderr(closed()).status().unwrap().code(), Some(2));
}

#[test]
fn stages_describes_all_or_one() {
    let all = printed(skysift(&["stages"]).output().unwrap());
    let one = printed(skysift(&["stages", "detect"]).output().unwrap());
    assert!(all.contains(&one) && all.contains("[source]") && all.contains("[[sink]] frames"));
    assert!(
        one.contains("threshold: a number from")
            && one.contains("sigma")
            && !one.contains("[[stage]] whiten")
    );
    assert_refused(skysift(&["stages", "detcet"]).output().unwrap(), "stages", "did you mean `detect`?");
}

#[test]
fn the_reference_matches_the_code() {
    const PAGE: &str = "docs/pipeline.md";
    const MARKER: &str = "<!-- Generated from here on: SKYSIFT_UPDATE_DOCS=1 cargo test the_reference -->";
    let page = fs::read_to_string(PAGE).unwrap().replace("\r\n", "\n");
    let (prose, _) = page.split_once(MARKER).unwrap();
    let wanted =
        format!("{prose}{MARKER}\n\n{}", printed(skysift(&["stages", "--markdown"]).output().unwrap()));
    if std::env::var_os("SKYSIFT_UPDATE_DOCS").is_some() {
        fs::write(PAGE, wanted).unwrap();
    } else {
        assert!(page == wanted, "{PAGE} is stale; run SKYSIFT_UPDATE_DOCS=1 cargo test the_reference");
    }
}
