//! What headless Chromium makes of `report.html`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::common::{CPU, Exit, Image, Night, TESTDATA, list, rendered};
use crate::report::parts;
use crate::review::serve;

/// The body of the report in `folder`, without its scripts, once its data is altered and `keys` are pressed.
fn shown(folder: &Path, alter: impl FnOnce(&mut Value), keys: &[&str]) -> String {
    let (before, mut data, after) = parts(folder);
    alter(&mut data);
    let press =
        "(key) => document.activeElement.dispatchEvent(new KeyboardEvent('keydown', { key, bubbles: true }))";
    let (path, data) = (folder.join("copy.html"), data.to_string().replace('<', "\\u003c"));
    fs::write(&path, format!("{before}{data}{after}<script>{keys:?}.forEach({press})</script>")).unwrap();
    body_of(&path)
}

pub fn body_of(path: &Path) -> String {
    let page = rendered(&format!("file://{}", path.display()));
    page[page.find("<body").unwrap()..page.find("<script").unwrap()].to_owned()
}

#[track_caller]
fn assert_holds(page: &str, expected: &[(&str, usize)]) {
    for (markup, count) in expected {
        assert_eq!(page.matches(markup).count(), *count, "{markup} in {page}");
    }
}

#[test]
#[ignore = "needs chromium"]
fn chromium_draws_the_field_the_tracks_and_the_night() {
    let results = CPU.run("satellites", TESTDATA);
    let expected = [
        (">2 tracks</h2>", 1),
        ("2026-01-17 22:00:00 to 22:00:05 UTC", 1),
        ("<polyline", 2),
        ("role=\"option\"", 2),
        ("<h2>#1</h2>", 1),
        // A stack for each row; and a star, and the chosen track's stack, blink and strip.
        ("<canvas class=\"cutout\"", 2 + 1 + 1 + 1 + 8),
        ("<b>2026-01-17</b>satellites<", 1),
        ("class=\"series0 dots\" d=\"M", 1),
        ("class=\"series0\" d=\"M", 1 + 4),
        (" px/s</dd>", 1),
        ("Every frame was searched", 1),
    ];
    assert_holds(&body_of(&results.path().join("report.html")), &expected);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_walks_through_five_thousand_tracks_by_keyboard() {
    let results = CPU.run("satellites", TESTDATA);
    let multiply = |data: &mut Value| {
        let copy = |number: u32| {
            let mut track = data["tracks"][0].clone();
            (track["track"], track["snr"]) = (number.into(), (10_000 - number).into());
            track
        };
        data["tracks"] = (1..=5000).map(copy).collect();
    };
    let page = shown(results.path(), multiply, &["End", "k", "n", "ArrowUp", "PageUp", "y", "z", "."]);
    let expected = [
        ("<h2>#4990</h2>", 1),
        ("id=\"row-4989\" class=\"row keep\"", 1),
        ("id=\"row-4999\" class=\"row reject\"", 1),
        (">Save 2 verdicts<", 1),
        ("aria-pressed=\"true\">Zoom", 1),
        ("<span>frame 1 · ", 1),
    ];
    assert_holds(&page, &expected);
    assert!(page.matches('<').count() < 2000, "the page grows with its tracks");
}

#[test]
#[ignore = "needs chromium"]
fn chromium_gives_positions_that_carry_and_the_rate_on_the_sky() {
    let results = CPU.run("satellites", TESTDATA);
    let place = |data: &mut Value| {
        for (end, [ra, dec]) in [[359.999_999, -0.5], [0.0, -0.999_999]].into_iter().enumerate() {
            let point = &mut data["tracks"][0]["ends"][end];
            (point["ra"], point["dec"]) = (json!(ra), json!(dec));
            (point["ra_error"], point["dec_error"]) = (json!(0.25), json!(0.5 * end as f64));
        }
    };
    // Half a degree in 5.5 s.
    let expected = [
        ("00 00 00.00  −00 30 00.0  ± 0.25″", 1),
        ("00 00 00.00  −01 00 00.0  ± 0.50″", 1),
        ("327″/s toward PA 180.0°", 1),
    ];
    assert_holds(&shown(results.path(), place, &[]), &expected);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_draws_a_light_curve_in_magnitudes_with_the_brightest_on_top() {
    let results = CPU.run("satellites", TESTDATA);
    let calibrate = |data: &mut Value| {
        let track = &mut data["tracks"][0];
        (track["mag"], track["band"]) = (json!(12.5), json!("G"));
        for (index, sample) in track["samples"].as_array_mut().unwrap().iter_mut().enumerate() {
            (sample[6], sample[7]) = (json!(12 + index % 2), json!(0.25));
        }
    };
    let expected =
        [("12.50 ± 0.25 in band G", 1), ("mag (G)<", 1), ("<span>11.75</span><span>13.25</span>", 1)];
    assert_holds(&shown(results.path(), calibrate, &[]), &expected);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_shows_a_stack_of_three_points_and_a_lone_streak() {
    let results = CPU.run("satellites", TESTDATA);
    let recast = |data: &mut Value| {
        for (slot, method, points) in [(0, "stack", 3), (1, "streak", 2)] {
            let track = &mut data["tracks"][slot];
            (track["method"], track["points"]) = (method.into(), points.into());
            track["samples"].as_array_mut().unwrap().truncate(points);
            track["blinks"].as_array_mut().unwrap().truncate(points - 1);
        }
    };
    let expected = [(">stack</i>", 1), (">3 sub-stacks in 1.00 s<", 1), (" σ per sub-stack<", 1)];
    let stack = shown(results.path(), recast, &[]);
    assert_holds(&stack, &expected);
    let error_bars = stack.split_once("errors\" d=\"").unwrap().1.split_once('"').unwrap().0;
    assert_eq!(error_bars.matches('L').count(), 3);
    let expected = [("<h2>#2</h2><span>lone streak<", 1), (">Other end<", 1), ("Light curve", 0)];
    assert_holds(&shown(results.path(), recast, &["j"]), &expected);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_tells_an_empty_sky_from_an_unseen_one_without_times() {
    let undated = |flags: &str| {
        let images = Night::simulate(&format!("--size 160x128 --frames 12 {flags}")).images();
        Vec::from_iter(images.into_iter().map(|image| Image { date: None, ..image }))
    };
    let page_of = |images: Vec<Image>, keys| {
        shown(CPU.run("satellites", Night::of(images).frames()).path(), |_| {}, keys)
    };
    let mut clear = undated("--movers 0");
    let cloud = clear[0].mapped(|_| 900.0);
    assert_holds(&page_of(vec![cloud.clone(); 4], &[]), &[(">No frame could be searched</h2>", 1)]);
    clear[9..11].fill(cloud);
    let expected =
        [(">No tracks</h2>", 1), ("The frames have no times", 1), (">blind</td>", 1), (">9–10</td>", 1)];
    assert_holds(&page_of(clear.clone(), &["j", "y", "z"]), &expected);

    let two = [undated("--movers 1 --snr 15 --seed 2"), undated("--movers 0 --seed 3")].concat();
    let expected =
        [("Sequence 0 · 1 track<", 1), ("This sequence has no tracks", 1), ("The stars of frame 12<", 1)];
    assert_holds(&page_of(two, &["]"]), &expected);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_says_when_no_star_was_seen_or_no_track_was_possible() {
    let page_of = |pipeline: &str, flags: &str| {
        let night = Night::simulate(&format!("--size 160x128 --frames 16 --movers 0 {flags}"));
        body_of(&CPU.run(pipeline, night.frames()).path().join("report.html"))
    };
    let expected = [
        (">No tracks, and no star was seen</h2>", 1),
        (">starless</td>", 1),
        ("unsearched", 1),
        ("Every frame was searched", 0),
    ];
    assert_holds(&page_of("meteors", "--overcast 0..15"), &expected);
    let expected = [(">No tracks</h2>", 1), ("the last 4 frames are blind", 1), ("unsearched", 0)];
    assert_holds(&page_of("satellites", "--overcast 12..15"), &expected);
    let expected = [(">No track was possible</h2>", 1), ("min_points is 20", 1), ("unsearched", 1)];
    assert_holds(&page_of("satellites --set track.min_points=20", ""), &expected);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_does_not_call_a_night_empty_while_its_tracks_may_be_open() {
    let results = CPU.run("satellites", TESTDATA);
    let begin = |data: &mut Value| {
        (data["state"], data["track_count"], data["tracks"]) = (json!("running"), json!(0), json!([]));
    };
    assert_holds(&shown(results.path(), begin, &[]), &[(">No track has closed yet</h2>", 1)]);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_shows_names_as_text() {
    const MARKUP: &str = "\"'><!--<script><img src=x onerror=alert(1)>&amp;{style}";
    const TEXT: &str = "\"'&gt;&lt;!--&lt;script&gt;&lt;img src=x onerror=alert(1)&gt;&amp;amp;{style}";
    let night = Night::simulate("--size 96x96 --frames 8 --movers 0");
    for (index, path) in list(night.frames()).iter().enumerate() {
        fs::rename(path, night.frames().join(format!("{MARKUP}{index}.fits"))).unwrap();
    }
    let (pipeline, output) = (night.path().join(format!("{MARKUP}.toml")), tempfile::tempdir().unwrap());
    fs::copy("pipelines/satellites.toml", &pipeline).unwrap();
    let mut run = CPU.command("", night.frames(), output.path());
    Exit::expect(0, run.arg(pipeline).arg(format!("--set=report.title=</script>{MARKUP}")));
    let page = rendered(&format!("file://{}", output.path().join("report.html").display()));
    let subject = format!("<b>&lt;/script&gt;{TEXT}</b>{TEXT}</p>");
    assert_holds(&page, &[(&subject, 1), (&format!(">{TEXT}0.fits</td>"), 1), ("<img src=\"x\"", 0)]);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_draws_known_objects_found_or_not_and_puts_the_unknown_first() {
    let results = CPU.run("satellites", TESTDATA);
    let write = |name: &str, rows: &str| fs::write(results.path().join(name), rows).unwrap();
    write(
        "tracks.csv",
        "track,first_frame,last_frame,points,vx,vy,snr,method,kind,object,object_name,offset\n\
         1,0,11,12,1,1,90,link,satellite,25544,<b>ISS,12\n\
         2,0,11,12,1,1,20,link,unknown,,,\n",
    );
    write(
        "known.csv",
        "sequence,kind,object,object_name,sunlit,path\n\
         0,satellite,25544,<b>ISS,true,10 10 90 90\n\
         0,satellite,7,<b>Missed,true,10 90 90 10\n\
         0,satellite,8,Dark,false,10 50 90 50\n",
    );
    let server = serve(results.path());
    let page = rendered(&format!("http://{}/", server.address()));
    let expected = [
        ("<h2>#2</h2>", 1),
        (">satellite · 25544 &lt;b&gt;ISS</p>", 1),
        ("class=\"mark known\"", 2),
        (">&lt;b&gt;Missed</text>", 1),
        (">not found</td>", 1),
        (">in shadow</td>", 1),
        ("href=\"#1\"", 1),
    ];
    assert_holds(&page[..page.find("<script").unwrap()], &expected);
}
