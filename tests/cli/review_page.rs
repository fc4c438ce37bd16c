//! A night is reviewed in headless Chromium, by mouse and keyboard.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::common::{Browser, CPU, Exit, Night, Results, TESTDATA, Tab, Table, copy_folder, skysift};
use crate::review::serve;

/// Typed, its letters must not act as keys.
const NAME: &str = "=<b>my, \"one\"";

fn four_tracks() -> Results {
    let results =
        CPU.run("satellites", Night::simulate("--size 200x160 --frames 24 --movers 4 --snr 15").frames());
    assert_eq!(results.table("tracks.csv").len(), 4);
    results
}

fn offline(folder: &Path) -> String {
    format!("file://{}/report.html", folder.display())
}

fn chosen(tab: &Tab) -> String {
    tab.text("#track h2")[1..].to_owned()
}

/// The verdict and the name of a track in a review.
fn line(file: &Path, track: &str) -> [String; 2] {
    let table = Table::read(file);
    let row = table.column::<String>("track").iter().position(|number| number == track).expect(track);
    ["verdict", "name"].map(|column| table.column::<String>(column).swap_remove(row))
}

/// Keeps the first track with a double click, names and rejects the second, and rejects the third from another tab.
/// Returns those and the fourth.
fn review_in_two_tabs(browser: &Browser, url: &str) -> [String; 4] {
    let (second, first) = (browser.open(url), browser.open(url));
    let kept = chosen(&first);
    first.click("button.keep", 2);
    let named = chosen(&first);
    first.type_keys(&format!("e{NAME}"));
    first.click("button.reject", 1);
    let rejected = chosen(&first);
    second.bring_to_front();
    second.type_keys("jjn");
    second.wait_for_text("#progress", "3 of 4 judged");
    first.bring_to_front();
    first.wait_for_text("#progress", "3 of 4 judged");
    assert!(first.text("#rows").contains(NAME));
    [kept, named, rejected, chosen(&second)]
}

#[track_caller]
fn assert_holds_that_review(file: &Path, [kept, named, rejected, _]: &[String; 4]) {
    let expected = [["keep", ""], ["reject", &format!("'{NAME}")], ["reject", ""]];
    assert_eq!([kept, named, rejected].map(|track| line(file, track)), expected);
    assert_eq!(Table::read(file).len(), 3);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_keeps_a_served_review_in_its_folder_and_loses_none_without_the_server() {
    let (results, browser) = (four_tracks(), Browser::start());
    let server = serve(results.path());
    let tracks = review_in_two_tabs(&browser, &format!("http://{}/", server.address()));
    server.stop();
    assert_holds_that_review(&results.path().join("review.csv"), &tracks);

    let server = serve(results.path());
    let tab = browser.open(&format!("http://{}/", server.address()));
    assert_eq!(chosen(&tab), tracks[3]);
    server.stop();
    tab.type_keys("y");
    tab.wait_for_text("#notice", "Verdicts are not being kept");
    tab.click("#save", 1);
    let saved = browser.download("review.csv");
    assert_eq!([&tracks[0], &tracks[3]].map(|track| line(&saved, track)), [["keep", ""]; 2]);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_saves_and_loads_the_same_file_offline() {
    let (results, browser, moved) = (four_tracks(), Browser::start(), TempDir::new().unwrap());
    let tracks = review_in_two_tabs(&browser, &offline(results.path()));
    copy_folder(results.path(), moved.path());
    let tab = browser.open(&offline(moved.path()));
    assert_eq!([tab.text("#progress"), chosen(&tab)], ["3 of 4 judged · in this browser only", &tracks[3]]);
    tab.click("#save", 1);
    tab.wait_for_text("#notice", "beside tracks.csv");
    let file = moved.path().join("review.csv");
    fs::copy(browser.download("review.csv"), &file).unwrap();
    assert_holds_that_review(&file, &tracks);
    assert_eq!(serve(moved.path()).get("/verdicts").1.matches("reject").count(), 2);

    let elsewhere = Browser::start();
    let tab = elsewhere.open(&offline(results.path()));
    tab.upload(&file);
    tab.wait_for_text("#progress", "3 of 4 judged");
    assert!(tab.text("#rows").contains(NAME) && chosen(&tab) == tracks[3]);
    let another_run = CPU.run("satellites", TESTDATA);
    let tab = elsewhere.open(&offline(another_run.path()));
    tab.upload(&file);
    tab.wait_for_text("#notice", "review of another run");
    assert_eq!(tab.text("#progress"), "0 of 2 judged");
}

#[test]
#[ignore = "needs chromium"]
fn chromium_loads_a_review_as_a_spreadsheet_saves_it_and_names_a_malformed_line() {
    let (results, browser) = (four_tracks(), Browser::start());
    let (tab, file) = (browser.open(&offline(results.path())), results.path().join("mine.csv"));
    for (text, notice) in [
        ("track,verdict\r\n1,keep\r\n\r\n2,kep\r\n", "line 4: the verdict is \"kep\""),
        ("track,verdict\n1,keep\n9,keep\n", "line 3: there is no track 9"),
        (
            "\u{feff}sep=;\r\nMy verdicts, so far\r\nVerdict;note;\"Track\"\r\nKEEP;\"a;\r\nb\";1,0\r\n;;\r\nreject;;3",
            "Loaded 2 verdicts",
        ),
    ] {
        fs::write(&file, text).unwrap();
        tab.upload(&file);
        tab.wait_for_text("#notice", notice);
    }
    tab.click("#save", 1);
    let saved = Table::read(browser.download("review.csv"));
    assert_eq!(
        ["verdict", "note"].map(|column| saved.column::<String>(column)),
        [["keep", "reject"], ["a;\nb", ""]]
    );
}

#[test]
#[ignore = "needs chromium"]
fn chromium_reviews_the_results_of_the_first_release() {
    let (folder, browser) = (TempDir::new().unwrap(), Browser::start());
    copy_folder("testdata/released-v1/daemon", folder.path());
    let server = serve(folder.path());
    let tab = browser.open(&format!("http://{}/", server.address()));
    assert_eq!(tab.text("#title"), "4 tracks");
    let track = chosen(&tab);
    tab.type_keys("y");
    tab.wait_for_text("#progress", "saved in review.csv");
    assert_eq!(line(&folder.path().join("review.csv"), &track), ["keep", ""]);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_goes_from_a_batchs_index_to_a_report_and_back_on_a_phone() {
    const SEQUENCE: &str = "north dome/2026-01-17_a_field_with_a_name_that_is_too_long_for_one_line";
    let (root, browser) = (TempDir::new().unwrap(), Browser::start());
    copy_folder(TESTDATA, &root.path().join("archive").join(SEQUENCE));
    let batch = ["batch", "satellites", "--device", "cpu", "--input", "archive", "--output", "results"];
    Exit::expect(0, skysift(&batch).current_dir(&root));
    Exit::expect(0, skysift(&["merge", "results"]).current_dir(&root));
    let server = serve(&root.path().join("results"));
    for index in [
        format!("file://{}/results/index.html", root.path().display()),
        format!("http://{}/", server.address()),
    ] {
        let tab = browser.open(&index);
        assert!(tab.fits_a_phone());
        tab.follow("[href$='report.html']");
        tab.wait_for_text("#subject", SEQUENCE);
        assert!(tab.fits_a_phone());
        tab.follow("#index");
        tab.wait_for_text("tbody th", SEQUENCE);
    }
}
