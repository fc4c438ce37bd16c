//! `--slurm`. The ignored test runs under `scripts/with-slurm.sh`, and on no other cluster.

use std::process::Command;
use std::{env, fs};

use super::{Archive, HASTY, assert_same_tables, assert_says};
use crate::common::{Exit, list, skysift, wait_for};

/// With names that a shell, sbatch or a careless script would take apart.
fn awkward_archive() -> Archive {
    let mut archive = Archive::of(&[]);
    archive.input.set_file_name("it's \"$HOME\" `date`;\n#SBATCH --hold");
    archive.output.set_file_name("100%j $(sure) *");
    ["a", "b"].iter().for_each(|name| archive.add(name));
    archive
}

#[test]
fn the_printed_scripts_do_the_work() {
    let archive = awkward_archive();
    let printed = archive.batch(0, "satellites --set detect.threshold=4 --slurm 2 --dry-run").stdout;
    assert!(!archive.output.exists());
    let [_, shard, merge] = printed.split("#!/bin/sh\n").collect::<Vec<_>>()[..] else { panic!("{printed}") };
    for (script, task) in [(shard, "0"), (shard, "1"), (merge, "")] {
        Exit::expect(
            0,
            Command::new("sh").args(["-c", script]).env("SLURM_ARRAY_TASK_ID", task).current_dir("/"),
        );
    }
    assert_eq!(archive.merged(), ["a", "b"]);
    assert_eq!(archive.listed("up to date", "satellites --set detect.threshold=4"), ["a", "b"]);
}

#[test]
fn the_merge_stays_one_job_that_waits_for_the_array() {
    let archive = Archive::of(&["night"]);
    for options in ["--array=0-2%1 --dependency=afterok:77", "-a 0-2%1 -dafterok:77"] {
        let printed =
            archive.batch(0, &format!("satellites --slurm 3 --dry-run -- {options} --account=sky")).stdout;
        let (shard, merge) = printed.split_once("\n#!/bin/sh").unwrap();
        for word in ["0-2%1", "afterok:77"] {
            assert!(shard.contains(word) && !merge.contains(word), "{word} in {printed}");
        }
        assert_says(merge, "'--dependency=afterany:ARRAY_ID' '--account=sky'\n");
    }
}

#[test]
fn gpus_go_to_the_shards_and_other_options_to_both_jobs() {
    let archive = Archive::of(&["night"]);
    let flags = "satellites --device auto --slurm 3 --partition big --gpus a100:2";
    let printed =
        archive.batch(0, &format!("{flags} --dry-run -- --time=30 --mem-per-gpu 9G --cpus-per-gpu=4")).stdout;
    let (shard, merge) = printed.split_once("\n#!/bin/sh").unwrap();
    for word in ["--array=0-2", "--gpus=a100:2", "--device=cuda:0", "--device=cuda:1", "9G", "-per-gpu"] {
        assert!(shard.contains(word) && !merge.contains(word), "{word} in {printed}");
    }
    for word in ["--partition=big", "--time=30"] {
        assert!(shard.contains(word) && merge.contains(word), "{word} in {printed}");
    }
    assert_says(&Exit::expect(1, archive.command(flags).env("PATH", &archive.input)).log, "can't run sbatch");
    Exit::expect(2, &mut skysift(&["batch", "satellites", "--partition", "big"]));
}

fn slurm(command: &str) -> String {
    let words = Vec::from_iter(command.split(' '));
    Exit::expect(0, Command::new(words[0]).args(&words[1..])).stdout.trim().to_owned()
}

/// Until a job has ended, and gives its state.
fn await_end(job: &str) -> String {
    wait_for(&format!("the end of job {job}"), || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        let state = slurm(&format!("squeue --noheader --states=all --format=%T --jobs={job}"));
        (!["PENDING", "RUNNING", "COMPLETING"].contains(&state.as_str())).then_some(state)
    })
}

#[test]
#[ignore = "needs Slurm: make test-slurm"]
fn a_task_that_is_killed_and_requeued_changes_nothing() {
    let own_cluster = env::var_os("SKYSIFT_TEST_SLURM");
    assert!(own_cluster.is_some() && own_cluster == env::var_os("SLURM_CONF"), "run `make test-slurm`");
    let mut archive = awkward_archive();
    archive.add_long("long", 6000);
    let refused = archive.batch(1, "satellites --slurm 2 --partition none");
    assert_says(&refused.log, "invalid partition");

    let submitted = archive.batch(0, &format!("{HASTY} --slurm 2 --partition night -- --hold")).stdout;
    let jobs = Vec::from_iter(submitted.lines().filter_map(|line| Some(line.split_once(" job ")?.1)));
    let [array, merge] = jobs[..] else { panic!("{submitted}") };
    assert_eq!(slurm(&format!("squeue --noheader --format=%P --jobs={merge}")), "night");
    archive.add("too late");
    // The other task is held, or the merge would start between the kill and the requeue.
    let victim = format!("{array}_0");
    slurm(&format!("scontrol release {victim},{merge}"));
    archive.await_checkpoint();
    slurm(&format!("scancel --batch --signal=KILL {victim}"));
    assert_ne!(await_end(&victim), "COMPLETED");
    assert!(!archive.output.join("long").exists());
    slurm(&format!("scontrol requeue {victim}"));
    slurm(&format!("scontrol release {array}_1"));
    assert_eq!(await_end(merge), "COMPLETED");
    let log = archive.output.join(format!(".skysift-batch/logs/batch-{victim}.log"));
    assert_says(&fs::read_to_string(&log).unwrap(), "resuming it at frame");
    assert_eq!(list(log.parent().unwrap()).len(), 3);
    assert_eq!(archive.merged(), ["a", "b", "long"]);

    let (on_cluster, cluster_output) = (archive.merged_files(), archive.output.clone());
    fs::remove_dir_all(archive.input.join("too late")).unwrap();
    archive.output.set_file_name("alone");
    archive.batch(0, "satellites");
    archive.merge(0);
    assert_eq!(archive.merged_files(), on_cluster);
    assert_same_tables(&archive.output.join("long"), &cluster_output.join("long"));
}
