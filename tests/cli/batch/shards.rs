//! Shards that are started by hand.

use std::fs;
use std::process::Stdio;

use super::{Archive, assert_says};
use crate::common::Exit;

#[test]
fn shards_that_start_together_give_what_one_machine_does() {
    let mut archive = Archive::of(&["a", "b", "c", "d/e"]);
    let start = |index| {
        let mut command = archive.command(&format!("satellites --shard {index}/5"));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let exits = [0, 1, 2, 3, 4].map(start).map(|shard| Exit::of(0, shard.wait_with_output().unwrap()));
    assert_eq!(exits.iter().filter(|exit| exit.stdout.contains("1 (1 processed)")).count(), 4);
    archive.merge(0);
    let sharded = archive.merged_files();
    archive.output.set_file_name("alone");
    archive.batch(0, "satellites");
    archive.merge(0);
    assert_eq!(archive.merged_files(), sharded);
}

#[test]
fn files_that_arrive_meanwhile_wait_for_the_next_round() {
    let archive = Archive::of(&["b", "c"]);
    archive.batch(0, "satellites --shard 0/2");
    archive.add("a");
    fs::copy(archive.input.join("c/sky_00011.fits"), archive.input.join("c/sky_00012.fits")).unwrap();
    assert_says(&archive.merge(3).stdout, "missing     c");
    assert_says(&archive.merged_files()[1], "<th>c<td class=bad>missing");
    assert_says(&archive.batch(0, "satellites --shard 0/2").stdout, "1 (1 up to date)");
    archive.batch(0, "satellites --shard 1/2");
    archive.merge(0);
    assert_eq!(archive.merged(), ["b", "c"]);
    assert_eq!(archive.table("c/frames.csv").len(), 12);

    // What is left to do is spread evenly, whatever is finished.
    for shard in ["1/2", "0/2"] {
        assert_says(&archive.batch(0, &format!("satellites --shard {shard}")).stdout, "1 processed");
    }
    archive.merge(0);
    assert_eq!(archive.merged(), ["a", "b", "c"]);
    assert_eq!(archive.table("c/frames.csv").len(), 13);
}

#[test]
fn a_frozen_list_mixes_no_pipelines_and_misses_no_change() {
    let archive = Archive::of(&["a", "b"]);
    archive.batch(0, "satellites --shard 0/2");
    let other = "satellites --set detect.threshold=4";
    archive.batch(0, &format!("{other} --shard 1/2"));
    assert_says(&archive.merge(3).stdout, "missing     a");
    archive.batch(0, &format!("{other} --shard 0/2"));
    archive.add("a");
    assert_says(&archive.batch(0, &format!("{other} --shard 0/2")).stdout, "1 (1 processed)");
    archive.merge(0);
}

#[test]
fn a_failure_after_the_freeze_outweighs_earlier_results_until_its_cause_is_gone() {
    let archive = Archive::of(&["night"]);
    archive.batch(0, "satellites");
    archive.batch(0, "satellites --shard 1/2");
    let (night, away) = (archive.input.join("night"), archive.root.path().join("away"));
    fs::rename(&night, &away).unwrap();
    archive.batch(3, "satellites --shard 0/2");
    assert_says(&archive.merge(3).stdout, "failed      night");

    fs::rename(&away, &night).unwrap();
    assert_says(&archive.batch(0, "satellites --shard 0/2").stdout, "1 (1 up to date)");
    archive.merge(0);
}
