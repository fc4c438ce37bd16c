//! The man pages and the shell completions.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::common::{Exit, skysift};

/// Every command that the help lists.
fn commands() -> Vec<String> {
    let help = Exit::expect(0, &mut skysift(&["--help"])).stdout;
    let listed = help.lines().skip_while(|line| *line != "Commands:").take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names: Vec<String> = names.filter(|name| !["", "help"].contains(name)).map(str::to_owned).collect();
    assert!(names.len() > 10, "{help}");
    names
}

#[test]
fn every_command_has_a_man_page() {
    let folder = TempDir::new().unwrap();
    let pages = folder.path().join("man/man1");
    Exit::expect(0, skysift(&["manual", "--output"]).arg(&pages));
    let page = |name: &str| fs::read_to_string(pages.join(format!("{name}.1"))).unwrap().replace("\\-", "-");
    for command in commands() {
        assert!(page("skysift").contains(&format!("skysift-{command}(1)")), "{command}");
        assert!(page(&format!("skysift-{command}")).contains("--quiet"), "{command}");
    }
    assert!(page("skysift-run").contains("satellites") && page("skysift").contains("3 done"));
    Exit::expect(1, skysift(&["manual", "--output"]).arg(pages.join("skysift.1")))
        .assert_logged_once("can't write");
}

#[test]
fn every_shell_is_told_of_every_command() {
    let commands = commands();
    for shell in ["bash", "zsh", "fish"] {
        let script = Exit::expect(0, &mut skysift(&["completions", shell])).stdout;
        assert_eq!(commands.iter().find(|command| !script.contains(*command)), None, "{shell}");
    }
}

#[test]
fn bash_completes_commands_flags_and_names() {
    let script = Exit::expect(0, &mut skysift(&["completions", "bash"])).stdout;
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("script"), script).unwrap();
    let complete = |typed: &str| {
        let ask = r#"source ./script; COMP_WORDS=(skysift "$@"); COMP_CWORD=$#
            _skysift skysift "${COMP_WORDS[$#]}" "${COMP_WORDS[$# - 1]}"; echo "${COMPREPLY[@]}""#;
        let mut bash = Command::new("bash");
        Exit::expect(0, bash.args(["-c", ask, "bash"]).args(typed.split(' ')).current_dir(&folder)).stdout
    };
    assert_eq!(["doc", "run --overw", "init met"].map(complete), ["doctor\n", "--overwrite\n", "meteors\n"]);
}
