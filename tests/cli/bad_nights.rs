//! Cloud, stray light and corrupt pixels, in frames and in calibration files.

use std::fs;

use crate::common::{CPU, Device, Image, Night, on_each_device};

on_each_device! {
    cloud_at_the_start_is_blind,
    stars_start_a_sequence_in_the_frame_that_first_shows_them,
    a_sky_that_never_has_stars_is_searched,
    a_frame_that_is_flooded_in_part_is_blind,
    a_wild_negative_pixel_leaves_no_trace,
    each_light_gets_the_darks_of_its_own_exposure,
}

const SMALL: &str = "--size 256x224 --movers 0";

/// The status and the sequence of each frame, and the count of tracks, when so many frames are clouded.
fn after_cloud(device: Device, arguments: &str, clouded: usize) -> (Vec<String>, Vec<usize>, usize) {
    let night = Night::simulate(&format!("{SMALL} --frames {} --overcast 0..{}", clouded + 10, clouded - 1));
    let results = device.run(arguments, night.frames());
    (results.statuses(), results.table("frames.csv").column("sequence"), results.table("tracks.csv").len())
}

fn cloud_at_the_start_is_blind(device: Device) {
    for clouded in [3, 14] {
        let (statuses, _, tracks) = after_cloud(device, "satellites", clouded);
        assert_eq!(statuses, [vec!["blind"; clouded], vec!["ok"; 10]].concat());
        assert_eq!(tracks, 0);
    }
}

fn stars_start_a_sequence_in_the_frame_that_first_shows_them(device: Device) {
    for clouded in [13, 14] {
        let (_, sequences, tracks) = after_cloud(device, "satellites --set whiten.history=8", clouded);
        assert_eq!((sequences, tracks), ([vec![0; clouded], vec![1; 10]].concat(), 0));
    }
}

fn a_sky_that_never_has_stars_is_searched(device: Device) {
    let mut images = Night::simulate(&format!("{SMALL} --frames 30 --overcast 0..29")).images();
    for (frame, image) in images.iter_mut().enumerate() {
        for (dx, dy) in (0..81usize).map(|n| (n % 9, n / 9)) {
            let squared = (dx.abs_diff(4).pow(2) + dy.abs_diff(4).pow(2)) as f32;
            image.pixels[(40 + 2 * frame + dy) * 256 + 30 + 5 * frame + dx] += 200.0 * (-squared / 4.0).exp();
        }
    }
    let results = device.run("satellites", Night::of(images).frames());
    results.exit.assert_logged_once("nothing to lock on");
    assert_eq!(results.statuses(), ["ok"; 30]);
    assert!(matches!(results.table("tracks.csv").column::<u32>("points")[..], [28..=30]));
}

fn a_frame_that_is_flooded_in_part_is_blind(device: Device) {
    let mut images = Night::simulate(&format!("{SMALL} --frames 20")).images();
    let glare = Night::simulate(&format!("{SMALL} --frames 1 --overcast 0..0")).images().remove(0);
    for (row, glare) in images[12].pixels.chunks_mut(256).zip(glare.pixels.chunks(256)) {
        row[..100].iter_mut().zip(glare).for_each(|(pixel, glare)| *pixel += 10.0 * glare);
    }
    let statuses = device.run("satellites", Night::of(images).frames()).statuses();
    assert_eq!(statuses, [&["ok"; 12][..], &["blind"], &["ok"; 7]].concat());
}

fn a_wild_negative_pixel_leaves_no_trace(device: Device) {
    let images = Night::simulate("--size 256x224 --frames 30 --movers 3 --snr 15").images();
    let points =
        |images: Vec<Image>| device.run("satellites", Night::of(images).frames()).table("points.csv").len();
    let expected = points(images.clone());
    for frame in [0, 12] {
        let mut spoiled = images.clone();
        spoiled[frame].pixels.iter_mut().step_by(997).for_each(|pixel| *pixel = -3e38);
        assert!(expected > 20 && points(spoiled).abs_diff(expected) <= 2, "frame {frame}");
    }
}

/// A pipeline file in the night's folder: `calibrate` with these options, then `shift`.
fn calibrating(night: &Night, options: &str) -> String {
    let pipeline = night.path().join("calibrating.toml");
    fs::write(&pipeline, format!(r#"stage = [{{ type = "calibrate", {options} }}, {{ type = "shift" }}]"#))
        .unwrap();
    pipeline.to_str().unwrap().to_owned()
}

fn each_light_gets_the_darks_of_its_own_exposure(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, kind: &str, exposure: u8, value: f32| {
        let path = folder.path().join(format!("{name}.fits"));
        Image::filled(32, 32, value).write(&path);
        let mut bytes = fs::read(&path).unwrap();
        let end = 80 * bytes.chunks(80).position(|card| card.starts_with(b"END")).unwrap();
        let cards = [format!("IMAGETYP= '{kind}'"), format!("EXPTIME = {exposure}"), "END".into()];
        bytes[end..][..240].copy_from_slice(cards.map(|card| format!("{card:<80}")).concat().as_bytes());
        fs::write(path, bytes).unwrap();
    };
    write("short", "Dark Frame", 1, 10.0);
    write("long", "Dark Frame", 4, 40.0);
    for (index, exposure) in [1, 4, 4, 1, 9, 4].into_iter().enumerate() {
        write(&format!("f{index}"), "Light Frame", exposure, 500.0 + index as f32);
    }
    let pipeline = folder.path().join("dark.toml");
    fs::write(&pipeline, "stage = [{ type = 'calibrate', dark = '.' }]\nsink = [{ type = 'frames' }]")
        .unwrap();
    let results = device.run_expecting(3, pipeline.to_str().unwrap(), folder.path());
    let level = |index| Image::read(results.path().join(format!("frames/f{index}.fits"))).pixels[0];
    assert_eq!([0, 1, 2, 3, 5].map(level), [490.0, 461.0, 462.0, 493.0, 465.0]);
    assert!(results.table("frames.csv").column::<String>("reason")[4].contains("exposed for 9 s"));
    results.exit.assert_logged_once("the master dark is made of darks of 4 s, 1 of the 8 files");
    results.exit.assert_logged_once(": long.fits");
}

#[test]
fn bad_darks_are_left_out() {
    let night = Night::simulate(&format!("{SMALL} --frames 3"));
    let darks = night.path().join("darks");
    fs::create_dir(&darks).unwrap();
    Image::filled(64, 64, 500.0).write(darks.join("a.fits"));
    fs::write(darks.join("b.fits"), "SIMPLE  =").unwrap();
    ["c.fits", "d.fits"].iter().for_each(|name| Image::filled(256, 224, 50.0).write(darks.join(name)));
    let [plain, dark] = ["bin = 1", r#"dark = "darks""#]
        .map(|options| CPU.run(&calibrating(&night, options), night.frames()));
    dark.exit.assert_logged_once("it is 64x64");
    dark.exit.assert_logged_once("b.fits");
    let [before, after] = [plain, dark].map(|results| results.table("frames.csv").column::<f64>("sky")[0]);
    assert!((before - after - 50.0).abs() < 0.1, "{before}, {after}");
}

#[test]
fn binning_that_leaves_stars_too_sharp_is_warned_of() {
    let night = Night::simulate("--size 512x448 --movers 0 --frames 4 --star-sigma 1.2");
    for (bin, warnings) in [(2, 0), (3, 1), (4, 1)] {
        let results = CPU.run(&calibrating(&night, &format!("bin = {bin}")), night.frames());
        assert_eq!(results.exit.log.matches("lower calibrate.bin").count(), warnings, "{bin}");
        assert_eq!(results.statuses(), ["ok"; 4], "{bin}");
    }
}
