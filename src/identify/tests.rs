use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64;
use sofars::consts::DAS2R;
use sofars::vm::{pdp, pn, ppsp, s2c};

use super::*;
use crate::core::field::FieldSample;
use crate::core::frame::{Detection, PointExposure, SkyPosition, TrackMethod, TrackPoint};
use crate::core::identity::TrackIdentity;
use crate::core::wcs::{SkyDirection, east_and_north, ra_dec};
use crate::formats::time::add_seconds;
use crate::orbits::fixtures::{ReferenceOrbits, all_orbits, asteroid_line, element_set, orbit_files};

const SITE: Option<[f64; 3]> = Some([31.9, -111.6, 2100.0]);

fn time_at(seconds: f64) -> Timestamp {
    add_seconds("2026-01-18T02:10Z".parse().unwrap(), seconds).unwrap()
}

fn observer_at(seconds: f64) -> Observer {
    Observer::new(time_at(seconds), SITE).unwrap()
}

fn point(frame: u64, time: Timestamp, [ra, dec]: [f64; 2], error: f64) -> TrackPoint {
    TrackPoint {
        frame,
        time: Some(time),
        detection: Detection { flux: 100.0, snr: 20.0, ..Detection::default() },
        sky: Some(SkyPosition { ra, dec, errors: [error as f32; 2], ..SkyPosition::default() }),
        exposure: PointExposure::default(),
        errors: None,
    }
}

fn track_of(points: impl IntoIterator<Item = TrackPoint>) -> Track {
    let (points, identity) = (points.into_iter().collect(), TrackIdentity::default());
    Track {
        id: 1,
        points,
        velocity: [0.0; 2],
        snr: 50.0,
        method: TrackMethod::Link,
        cutouts: Vec::new(),
        identity,
    }
}

/// Twenty points of an object that runs `delay` behind its orbit, with an `error` in arcseconds.
fn observed(orbit: &Orbit, cadence: f64, delay: f64, error: f64) -> Track {
    let mut random = Pcg64::seed_from_u64(1);
    track_of((0..20).map(|frame| {
        let seconds = cadence * frame as f64;
        let direction = orbit.predict(&observer_at(seconds), delay).unwrap().direction;
        let noisy = direction.map(|part| part + error * DAS2R * random.sample::<f64, _>(StandardNormal));
        point(frame, time_at(seconds), ra_dec(&noisy), error)
    }))
}

fn only_orbit(satellite: &str, asteroid: &str) -> Orbit {
    all_orbits(&orbit_files(satellite, asteroid).0, &observer_at(0.0)).remove(0)
}

fn identified(files: &OrbitFiles, mut tracks: Vec<Track>, site: Option<[f64; 3]>) -> Vec<TrackIdentity> {
    Identifier::new(files, None)
        .name(&mut tracks, site, &mut EarlierFits::default(), || Ok(Vec::new()))
        .unwrap();
    tracks.into_iter().map(|track| track.identity).collect()
}

/// Its name, or its candidates in brackets.
fn verdict(identity: &TrackIdentity) -> String {
    let candidates = identity.candidates.as_ref().map(|candidates| format!("({candidates})"));
    identity.object.as_ref().map(|object| object.id.clone()).or(candidates).unwrap_or_default()
}

fn verdicts(satellites: &str, asteroids: &str, tracks: Vec<Track>) -> Vec<String> {
    identified(&orbit_files(satellites, asteroids).0, tracks, SITE).iter().map(verdict).collect()
}

/// Element sets numbered from 0.
fn low_orbits(count: usize) -> Vec<String> {
    let mut random = Pcg64::seed_from_u64(2);
    let ranges = [50.0..100.0, 0.0..360.0, 0.0..360.0, 11.5..15.5];
    (0..count)
        .map(|number| element_set(number, ranges.clone().map(|range| random.random_range(range))))
        .collect()
}

fn risen_orbits(sets: &[String]) -> Vec<Orbit> {
    let mut orbits = all_orbits(&orbit_files(&sets.concat(), "").0, &observer_at(0.0));
    orbits.retain(|orbit| orbit.predict(&observer_at(0.0), 0.0).unwrap().is_above_horizon);
    orbits
}

#[test]
fn among_20_000_orbits_the_listed_are_named_though_seconds_late_and_the_others_are_not() {
    let sets = low_orbits(22_000);
    let (files, _folder) = orbit_files(&sets[..20_000].concat(), "");
    let (listed, unlisted) = (risen_orbits(&sets[..600]), risen_orbits(&sets[20_000..]));
    let delays = [0.0, 2.0, -3.0, 8.0].into_iter().cycle();
    let tracks = listed
        .iter()
        .chain(&unlisted)
        .zip(delays.clone())
        .map(|(orbit, delay)| observed(orbit, 0.2, delay, 10.0));
    let found = identified(&files, tracks.collect(), SITE);
    assert!(listed.len() > 20 && unlisted.len() > 100);
    for ((identity, orbit), delay) in found.iter().zip(&listed).zip(delays) {
        assert_eq!((&identity.object, identity.kind), (&Some(orbit.object()), ObjectKind::Satellite));
        assert!((identity.delay.unwrap() - delay).abs() < 0.3, "{identity:?} for {delay}");
    }
    assert!(found[listed.len()..].iter().all(|identity| identity.object.is_none()));
}

#[test]
fn in_a_crowded_belt_a_name_needs_a_closer_fit() {
    let belt =
        Vec::from_iter((0..500).map(|number| element_set(number, [0.03, 0.0, 0.72 * number as f64, 1.0027])));
    let orbit = risen_orbits(&belt).remove(0);
    let (id, own) = (orbit.object().id, &belt[orbit.object().id.parse::<usize>().unwrap()]);
    // The orbit's error is 14 s, and the next object is 172 s along the belt.
    let verdicts = |sets: &str| {
        [5.0, 30.0, 60.0].map(|delay| verdicts(sets, "", vec![observed(&orbit, 2.0, delay, 1.0)]).remove(0))
    };
    assert_eq!(verdicts(own), [&*id; 3]);
    let [close, late, far] = verdicts(&belt.concat());
    assert!(close == id && late == id && far.starts_with(&format!("({id}")), "{close}, {late} and {far}");
}

#[test]
fn a_track_in_the_right_place_with_the_wrong_motion_has_no_name() {
    let reference = ReferenceOrbits::read();
    let (satellite, asteroid) = (reference.satellites[1].text(), reference.asteroids[0].text());
    for (orbit, cadence) in [(only_orbit(&satellite, ""), 2.0), (only_orbit("", &asteroid), 200.0)] {
        let (right, mut backward) =
            (observed(&orbit, cadence, 0.0, 0.3), observed(&orbit, cadence, 0.0, 0.3));
        backward
            .points
            .iter_mut()
            .zip(right.points.iter().rev())
            .for_each(|(point, other)| point.sky = other.sky);
        assert_eq!(verdicts(&satellite, &asteroid, vec![right]), [orbit.object().id]);
        assert_eq!(verdicts(&satellite, &asteroid, vec![backward]), [""]);
    }
}

#[test]
fn two_orbits_that_fit_are_both_given_and_neither_is_the_name() {
    let line = |number, anomaly| asteroid_line(number, "K25BL", [anomaly, 40.0, 30.0, 7.0], 0.1, 2.5);
    // The others are 1.5, 15 and 58 arcseconds away.
    let (own, twin, neighbour, far) = (line(1, 20.0), line(2, 20.0002), line(3, 20.002), line(4, 20.008));
    let track = || vec![observed(&only_orbit("", &own), 200.0, 0.0, 0.3)];
    for (lines, expected) in [
        ([&own, &twin, &neighbour], "(1 or 2)"),
        ([&own, &own, &neighbour], "1"),
        ([&neighbour, &neighbour, &far], "(3)"),
        ([&far, &far, &far], ""),
    ] {
        assert_eq!(verdicts("", &lines.map(String::as_str).concat(), track()), [expected]);
    }
    // Its parallax is then an error.
    assert_eq!(verdict(&identified(&orbit_files("", &own).0, track(), None)[0]), "1");
}

#[test]
fn of_two_objects_on_one_orbit_only_the_listed_one_gets_its_name() {
    let text = ReferenceOrbits::read().satellites[0].text();
    let (orbit, (files, _folder)) = (only_orbit(&text, ""), orbit_files(&text, ""));
    // The orbit's error is 3.3 s, so either of the first two may be its object.
    let [own, close, ahead] = [0.5, -4.0, -11.0].map(|delay| observed(&orbit, 0.2, delay, 10.0));
    assert_eq!(verdicts(&text, "", vec![close, own.clone()]), ["(70001)"; 2]);
    assert_eq!(verdicts(&text, "", vec![ahead.clone()]), ["70001"]);
    assert_eq!(verdicts(&text, "", vec![ahead.clone(), own.clone()]), ["", "70001"]);
    // As they close one after the other.
    for (first, second, expected) in [(&ahead, &own, ["", "70001"]), (&own, &ahead, ["70001", ""])] {
        let (mut identifier, mut earlier) = (Identifier::new(&files, None), EarlierFits::default());
        let found = [(first, vec![second.clone()]), (second, Vec::new())].map(|(track, open)| {
            let mut closed = [track.clone()];
            identifier.name(&mut closed, SITE, &mut earlier, || Ok(open)).unwrap();
            verdict(&closed[0].identity)
        });
        assert_eq!(found, expected);
    }
    let pieces = own.points.chunks(10).map(|points| track_of(points.to_vec()));
    assert_eq!(verdicts(&text, "", pieces.collect()), ["70001"; 2]);
}

#[test]
fn a_lone_streak_is_named_by_its_line_whichever_way_it_went() {
    let text = ReferenceOrbits::read().satellites[0].text();
    let points = observed(&only_orbit(&text, ""), 0.2, 1.0, 5.0).points;
    let streak = |ends: [usize; 2], seconds| {
        let exposure = PointExposure { seconds: Some(seconds), stacked: None };
        let ends = ends.map(|end| TrackPoint { frame: 0, time: Some(time_at(2.0)), exposure, ..points[end] });
        vec![Track { method: TrackMethod::Streak, ..track_of(ends) }]
    };
    for (track, expected) in
        [(streak([0, 19], 4.0), "70001"), (streak([15, 0], 8.0), "70001"), (streak([0, 19], 1.0), "")]
    {
        assert_eq!(verdicts(&text, "", track), [expected]);
    }
}

/// A square field of 1000 pixels and this half width in tangents, that stands among the stars.
fn span_around(centre: SkyDirection, half_width: f64, seconds: [f64; 2]) -> FieldSpan {
    let [east, north] = east_and_north(ra_dec(&centre));
    let sample = |n: usize| {
        let in_frame = [n % 9, n / 9].map(|step| step as f64 / 8.0);
        let [x, y] = in_frame.map(|share| (2.0 * share - 1.0) * half_width);
        let direction = pn(&ppsp(&ppsp(&centre, x, &east), y, &north)).1;
        FieldSample { direction, in_frame, among_stars: in_frame.map(|share| 1000.0 * share) }
    };
    let samples = Vec::from_iter((0..81).map(sample));
    FieldSpan { site: SITE, ..FieldSpan::fitted(0, seconds.map(time_at), [&samples, &samples]).unwrap() }
}

#[test]
fn the_passes_are_those_that_a_look_at_every_moment_finds() {
    let (sets, centre) = (low_orbits(4000), s2c(0.7, 0.6));
    let (files, _folder) = orbit_files(&sets.concat(), "");
    let spans = [[0.0, 149.0], [150.0, 300.0]].map(|seconds| span_around(centre, 0.2, seconds));
    let passes = Identifier::new(&files, None).survey(spans.to_vec()).passes;
    let observers = Vec::from_iter((0..=300).map(|second| observer_at(second.into())));
    let (mut crossed, axes) = (0, east_and_north(ra_dec(&centre)));
    for orbit in all_orbits(&files, &observers[0]) {
        let pixels = |observer: &Observer| {
            let direction = orbit.predict(observer, 0.0).unwrap().direction;
            axes.map(|axis| 500.0 + 2500.0 * pdp(&axis, &direction) / pdp(&centre, &direction).max(1e-9))
        };
        let is_inside =
            |second: &usize| pixels(&observers[*second]).iter().all(|part| (0.0..1000.0).contains(part));
        let inside = Vec::from_iter((0..=300).filter(is_inside));
        let listed = Vec::from_iter(passes.iter().filter(|pass| pass.object == orbit.object()));
        // One that only clips a corner may go either way.
        let [first, _, _, _, .., last] = inside[..] else {
            assert!(listed.iter().all(|pass| pass.times[1].duration_since(pass.times[0]).as_secs() < 6));
            continue;
        };
        let [pass] = listed[..] else { panic!("{listed:?} for {inside:?}") };
        let seconds = pass.times.map(|time| time.duration_since(time_at(0.0)).as_secs_f64());
        assert!(
            (seconds[0] - first as f64).abs() < 1.1 && (seconds[1] - last as f64).abs() < 1.1,
            "{pass:?}"
        );
        let ([x, y], [true_x, true_y]) = (pass.path[0], pixels(&observer_at(seconds[0])));
        assert!((x - true_x).hypot(y - true_y) < 0.5, "{pass:?}");
        crossed += 1;
    }
    assert!(crossed >= 4, "{crossed}");
}

#[test]
fn a_kind_follows_from_the_rate_the_duration_and_the_light() {
    use ObjectKind::*;
    let steady: fn(f64) -> f64 = |_| 1.0;
    let burning: fn(f64) -> f64 = |seconds| 0.05 + (seconds / 4.0 * std::f64::consts::PI).sin().powi(2);
    let strobe: fn(f64) -> f64 = |seconds| if seconds % 1.1 < 0.05 { 8.0 } else { 1.0 };
    let flashes_alone: fn(f64) -> f64 = |seconds| f64::from(seconds % 1.0 < 0.05);
    let tumbling: fn(f64) -> f64 = |seconds| if seconds % 4.0 < 0.2 { 8.0 } else { 1.0 };
    for (degrees_a_second, seconds, cadence, light, expected) in [
        (1.5e-4, 7200.0, 300.0, steady, Asteroid),
        (6e-4, 600.0, 10.0, steady, Unknown),
        (4.2e-3, 60.0, 0.1, strobe, Satellite),
        (1.1, 1.0, 0.04, steady, Satellite),
        (0.7, 20.0, 0.04, tumbling, Satellite),
        (1.0, 4.0, 0.04, burning, Unknown),
        (15.0, 0.4, 0.04, steady, Meteor),
        (6.0, 4.0, 0.04, burning, Meteor),
        (3.0, 8.0, 0.04, steady, Unknown),
        (3.0, 4.0, 0.04, strobe, Aircraft),
        (0.5, 30.0, 0.04, strobe, Aircraft),
        (4.0, 3.5, 0.04, flashes_alone, Aircraft),
    ] {
        let frames = (0..=(seconds / cadence) as u64).map(|frame| (frame, frame as f64 * cadence));
        let track = track_of(frames.filter(|(_, time)| light(*time) > 0.0).map(|(frame, time)| {
            let mut point = point(frame, time_at(time), [degrees_a_second * time, 0.0], 1.0);
            point.detection.flux *= light(time) as f32;
            point
        }));
        assert_eq!(kind_of(&track, |_| None), expected, "{degrees_a_second} degrees a second for {seconds}");
    }
}

/// The time, the position and the error in arcseconds of a line of IOD.
fn iod_point(line: &str) -> TrackPoint {
    let digits = |from: usize, to: usize| line[from..to].replace(' ', "0").parse::<f64>().unwrap();
    let time = Timestamp::strptime("%Y%m%d%H%M%z", format!("{}+0000", &line[23..35])).unwrap();
    let minutes = |from: usize, to: usize, is_sexagesimal: bool| match is_sexagesimal {
        true => digits(from, from + 2) + digits(from + 2, to) / 10f64.powi((to - from - 4) as i32) / 60.0,
        false => digits(from, to) / 10f64.powi((to - from - 2) as i32),
    };
    let form = &line[44..45];
    let ra = 15.0 * (digits(47, 49) + minutes(49, 54, form == "1") / 60.0);
    let dec = digits(55, 57) + minutes(57, 61, form == "1") / if form == "3" { 100.0 } else { 60.0 };
    let error = digits(62, 63) * 10f64.powf(digits(63, 64) - 8.0) * 60f64.powf(digits(44, 45) - 1.0);
    let position = [ra, if &line[54..55] == "-" { -dec } else { dec }];
    point(0, add_seconds(time, digits(35, 40) / 1e3).unwrap(), position, error)
}

#[test]
#[ignore = "needs SKYSIFT_REAL_DATA"]
fn nine_in_ten_of_the_satellites_that_observers_reported_are_named_and_none_wrongly() {
    let folder = PathBuf::from(std::env::var_os("SKYSIFT_REAL_DATA").unwrap()).join("orbits");
    let [lines, sets, stations] = ["observed.iod", "observed.tle", "stations.csv"]
        .map(|name| fs::read_to_string(folder.join(name)).unwrap());
    let mut by_object_and_station = BTreeMap::<_, Vec<_>>::new();
    // One observation is filed under a second number, 1 degree from that object.
    let mut observations = BTreeSet::new();
    for line in lines.lines().filter(|line| observations.insert(&line[16..])) {
        by_object_and_station.entry((&line[..5], &line[16..20])).or_default().push(iod_point(line));
    }
    let (files, _folder) = orbit_files(&sets, "");
    let (mut objects, mut named, mut counts) = (BTreeSet::new(), BTreeSet::new(), [0; 4]);
    for ((number, station), mut points) in by_object_and_station {
        let site = stations.lines().find_map(|row| row.strip_prefix(station)).unwrap();
        let site = Vec::from_iter(site.split(',').skip(1).map(|cell| cell.parse().unwrap())).try_into().ok();
        let (others, _folder) = orbit_files(
            &String::from_iter(sets.split_inclusive('\n').filter(|line| &line[2..7] != number)),
            "",
        );
        points.sort_by_key(|point| point.time);
        objects.insert(number);
        for pass in points.chunk_by(|a, b| b.time.unwrap().duration_since(a.time.unwrap()).as_mins() < 20) {
            let [with, without] = [&files, &others]
                .map(|files| identified(files, vec![track_of(pass.to_vec())], site).remove(0));
            let is_right = verdict(&with) == number.trim_start_matches('0');
            named.extend(is_right.then_some(number));
            let outcomes = [true, is_right, !is_right && with.object.is_some(), without.object.is_some()];
            counts = std::array::from_fn(|slot| counts[slot] + usize::from(outcomes[slot]));
        }
    }
    let [passes, right, wrong, misnamed_if_unlisted] = counts;
    println!(
        "{} of {} objects, and {right} of {passes} passes; wrong: {wrong}, and {misnamed_if_unlisted} if unlisted",
        named.len(),
        objects.len()
    );
    assert!(10 * named.len() >= 9 * objects.len() && 10 * right >= 9 * passes);
    assert!(wrong == 0 && 100 * misnamed_if_unlisted < passes);
}
