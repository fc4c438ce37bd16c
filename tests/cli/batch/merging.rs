//! The merged table and the index.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use super::{Archive, assert_says};

#[test]
fn the_table_has_every_track_under_its_sequence() {
    let archive = Archive::of(&["night10", "night2"]);
    assert_says(&archive.merge(1).log, "holds no batch");
    archive.batch(0, "satellites");
    fs::write(archive.output.join("tracks.csv"), "mine").unwrap();
    assert_says(&archive.merge(1).log, "tracks.csv is in the way");
    fs::remove_file(archive.output.join("tracks.csv")).unwrap();
    archive.merge(0);
    let own = fs::read_to_string(archive.output.join("night2/tracks.csv")).unwrap();
    let (header, rows) = own.split_once('\n').unwrap();
    let under = |name| String::from_iter(rows.lines().map(|row| format!("{name},{row}\n")));
    assert_eq!(
        archive.merged_files()[0],
        format!("sequence,{header}\n{}{}", under("night2"), under("night10"))
    );

    fs::write(archive.output.join("night2/tracks.csv"), header).unwrap();
    assert_says(&archive.merge(3).stdout, "altered     night2: its tracks.csv has 0 tracks");
    fs::write(archive.output.join("night2/tracks.csv"), own.replace(',', ";")).unwrap();
    assert_says(&archive.merge(3).stdout, "failed      night2: can't read its tracks.csv");
    assert_eq!(archive.merged(), ["night10"]);
}

#[test]
fn names_stay_text_and_links_lead_to_their_files() {
    let archive = Archive::of(&["=1+1", "a,\"b\" <i>#?&%"]);
    [b"caf\xe8", b"caf\xe9"].iter().for_each(|name| archive.add(OsStr::from_bytes(*name)));
    fs::write(archive.folder("").join("<u>.ser"), "cut short").unwrap();
    archive.batch(3, "satellites");
    archive.merge(3);
    assert_eq!(archive.merged(), ["./=1+1", "a,\"b\" <i>#?&%", r"caf\xe8", r"caf\xe9"]);
    let [_, page] = archive.merged_files();
    assert!(!page.contains("<i>") && !page.contains("<u>"));
    assert_says(&page, "&lt;i&gt;#?&amp;%");
    assert_says(&page, "&lt;u&gt;.ser<td class=bad>failed<td>no frame can be read");
    let links = Vec::from_iter(page.split("href=\"").skip(1).map(|rest| rest.split_once('"').unwrap().0));
    assert_eq!(links.iter().filter(|link| link.ends_with("/report.html")).count(), 4);
    for link in links {
        let path = Vec::from_iter(percent_encoding::percent_decode_str(link));
        assert!(
            !link.contains(['#', '?']) && archive.output.join(OsStr::from_bytes(&path)).is_file(),
            "{link}"
        );
    }
}

#[test]
fn a_merged_table_is_set_aside_only_if_it_could_not_be_made_again() {
    let archive = Archive::of(&["one", "two"]);
    let read = |name: &str| fs::read_to_string(archive.output.join(name)).unwrap();
    archive.batch(0, "satellites");
    archive.merge(0);
    let merged = read("tracks.csv");
    archive.merge(0);
    fs::write(archive.output.join("tracks.csv"), merged.replace("link", "mine")).unwrap();
    archive.merge(0).assert_logged_once("earlier-1");
    assert_eq!(read("earlier-1/tracks.csv"), merged.replace("link", "mine"));
    fs::remove_dir_all(archive.output.join("two")).unwrap();
    archive.merge(3);
    assert_eq!(read("earlier-2/tracks.csv"), merged);
    archive.merge(3);
    assert!(!archive.output.join("earlier-3").exists());
}
