use std::fs;

use tempfile::TempDir;

use super::*;
use crate::core::buffer::BufferPool;
use crate::formats::fixtures::fits_image;

/// A folder of files of three pixels. Each is given as its name, its type, its exposure, its filter and its
/// first pixel, with `-` for what it does not state. The other pixels are 100.
fn folder_of(files: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in files {
        let [name, kind, exposure, filter, value] = Vec::from_iter(file.split(' '))[..] else {
            panic!("{file}")
        };
        let cards = [("IMAGETYP", kind), ("EXPTIME", exposure), ("FILTER", filter)].into_iter();
        let cards = Vec::from_iter(
            cards.filter(|card| card.1 != "-").map(|(key, text)| format!("{key:<8}= '{text}'")),
        );
        let cards = Vec::from_iter(cards.iter().map(String::as_str));
        let bytes = fits_image(8, &[3, 1], &cards, &[value.parse().unwrap(), 100, 100]);
        fs::write(folder.path().join(format!("{name}.fits")), bytes).unwrap();
    }
    folder
}

fn masters(mut config: Config, exposure: Option<f64>, filter: &str) -> Result<Arc<MasterFrames>, String> {
    let cards = vec![format!("{:<80}", format!("FILTER  = '{filter}'")).as_bytes().try_into().unwrap()];
    let light = FrameOrigin { exposure, cards, ..FrameOrigin::default() };
    let masters = config.load(&sources::Config::default()).and_then(|()| config.masters_for(&light));
    masters.map(Option::unwrap).map_err(|cause| format!("{cause:#}"))
}

/// The first pixel of the master dark for a light of this `exposure`.
fn dark(files: &[&str], exposure: Option<f64>) -> Result<f32, String> {
    let folder = folder_of(files);
    Ok(masters(Config { dark: Some(folder.path().into()), ..Config::default() }, exposure, "")?.dark[0])
}

#[test]
fn only_darks_of_the_light_s_exposure_make_its_master() {
    let files = [
        "a LIGHT 30 - 200",
        "b - 30 - 201",
        "c Dark 30 - 10",
        "d DARK 30.01 - 12",
        "e Dark 60 - 20",
        "f Bias 0 - 5",
        "g DarkFlat 30 - 7",
        "h Flat 30 - 90",
    ];
    assert_eq!([30.0, 30.5, 60.0].map(|seconds| dark(&files, Some(seconds))), [Ok(11.0), Ok(11.0), Ok(20.0)]);
    let refusal = dark(&files, Some(45.0)).unwrap_err();
    assert!(
        refusal.contains("darks of 30 s, darks of 60 s, but the frames were exposed for 45 s"),
        "{refusal}"
    );
    assert!(dark(&files, None).unwrap_err().contains("source.exposure"));
    assert!(dark(&files[..3], Some(60.0)).unwrap_err().contains("darks of 30 s"));
}

#[test]
fn names_tell_what_headers_do_not() {
    let files =
        ["dark_2s_1 - - - 10", "dark_500ms_1 - - - 20", "dark_flat_1 - - - 30", "dark_sky_1 - - - 200"];
    assert_eq!([2.0, 0.5].map(|seconds| dark(&files, Some(seconds))), [Ok(10.0), Ok(20.0)]);
    assert_eq!(dark(&["dark_1 Light 2 - 10", "m31_1 Light 2 - 200"], Some(2.0)), Ok(10.0));
}

#[test]
fn a_folder_without_darks_serves_only_if_it_may_be_meant_as_them() {
    assert_eq!(dark(&["a - - - 10", "b - - - 12"], Some(2.0)), Ok(11.0));
    assert_eq!(dark(&["a - 2 - 10", "b - 2 - 12"], None), Ok(11.0));
    assert_eq!(dark(&["a Bias 0 - 5"], Some(2.0)), Ok(5.0));
    assert!(dark(&["a Light 2 - 10"], Some(2.0)).unwrap_err().contains("no darks, only lights"));
    assert!(dark(&["a - 2 - 10", "b Flat 2 - 90"], Some(2.0)).unwrap_err().contains("no darks"));
}

#[test]
fn a_master_is_not_combined_with_its_parts() {
    let files =
        ["m MasterDark 2 - 1", "master_dark - - - 2", "a Dark 2 - 10", "b Dark 2 - 12", "c Dark 2 - 30"];
    assert_eq!(dark(&files, Some(2.0)), Ok(12.0));
    assert_eq!(dark(&files[..3], Some(2.0)), Ok(1.0));
    assert!(dark(&files, Some(9.0)).is_err());
}

#[test]
fn a_single_file_serves_whatever_it_says() {
    let folder = folder_of(&["a Light 60 - 10"]);
    let config = Config { dark: Some(folder.path().join("a.fits")), ..Config::default() };
    assert_eq!(masters(config, Some(2.0), "").unwrap().dark[0], 10.0);
}

#[test]
fn flats_go_by_their_filter_and_flat_darks_by_the_flats_exposure() {
    let folder = folder_of(&[
        "a Flat 1 R 160",
        "b Flat 3 V 160",
        "c FlatDark 1 - 10",
        "d Dark 60 - 70",
        "e Bias 0 - 40",
    ]);
    // The flat darks' other pixels must leave the flats some light.
    for name in ["a.fits", "b.fits"] {
        let mut bytes = fs::read(folder.path().join(name)).unwrap();
        bytes[2881..2883].fill(200);
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let path = Some(folder.path().to_owned());
    let config = Config { flat: path.clone(), flat_dark: path, ..Config::default() };
    let response = |filter| masters(config.clone(), None, filter).map(|masters| masters.response[0]);
    assert_eq!(["r", "V"].map(response), [Ok(1.5), Ok(1.2)]);
    assert!(response("B").unwrap_err().contains("were taken through the filter B"));
}

#[test]
fn an_input_is_refused_if_no_light_fits_or_if_it_is_its_own_dark() {
    let check = |files: &[&str], lights: &[&str]| {
        let (folder, source) = (folder_of(files), sources::Config::default());
        let mut config = Config { dark: Some(folder.path().into()), ..Config::default() };
        config.load(&source).unwrap();
        let lights = Vec::from_iter(lights.iter().map(|name| folder.path().join(format!("{name}.fits"))));
        config.check_files(&lights, &source).map_err(|cause| cause.to_string())
    };
    let files = ["a Dark 2 - 10", "b Light 9 - 200", "c Light 2 - 200"];
    assert_eq!(check(&files, &["a", "b", "c"]), Ok(()));
    assert!(check(&files, &["a", "b"]).unwrap_err().contains("exposed for 9 s"));
    assert!(check(&["a - 2 - 10"], &["a"]).unwrap_err().contains("the input's own frames"));
}

/// A file of three pixels, with this `BITPIX`.
fn image_file(folder: &TempDir, name: &str, bits: i32, pixels: [f32; 3]) -> PathBuf {
    let sample = |value: f32| match bits {
        8 => vec![value as u8],
        16 => (value as i16).to_be_bytes().into(),
        _ => value.to_be_bytes().into(),
    };
    let path = folder.path().join(format!("{name}.fits"));
    fs::write(&path, fits_image(bits, &[3, 1], &[], &pixels.map(sample).concat())).unwrap();
    path
}

#[test]
fn a_dark_is_brought_to_the_scale_of_its_light_or_flat() {
    let (dark, light) = ([500.0, 510.0, 9000.0], [900.0, 910.0, 9400.0]);
    let (dark_8, light_8) = ([5.0, 6.0, 90.0], [25.0, 26.0, 110.0]);
    let of = |full_scale: f32, counts: [f32; 3]| counts.map(|count| count / full_scale);
    for (stored, bits, light, expected) in [
        (dark, 16, light, dark),
        (of(65535.0, dark), 16, light, dark),
        (of(65535.0, dark), -32, light, dark),
        (of(255.0, dark_8), 8, light_8, dark_8),
        (of(65535.0, dark), -32, of(65535.0, light), of(65535.0, dark)),
        (dark, -32, of(65535.0, light), of(65535.0, dark)),
        (dark_8, -32, of(255.0, light_8), of(255.0, dark_8)),
        // These are small, and in the light's own unit.
        ([0.3, 0.4, 0.9], -32, light, [0.3, 0.4, 0.9]),
        ([0.0, 0.0, 1.0], 8, light_8, [0.0, 0.0, 1.0]),
    ] {
        let (folder, source) = (tempfile::tempdir().unwrap(), sources::Config::default());
        let [dark, flat] = [("a", -32, stored), ("b", bits, light)]
            .map(|(name, bits, pixels)| Some(image_file(&folder, name, bits, pixels)));
        let mut file = ImageFile::open(flat.as_deref().unwrap(), &source.options()).unwrap();
        let image = file.next_frame(&BufferPool::on_heap()).unwrap().image.unwrap();
        let mut config = Config { dark: dark.clone(), flat, flat_dark: dark, ..Config::default() };
        let mut origin = FrameOrigin::default();
        config.load(&source).and_then(|()| config.fit_to_frame(&mut origin, &image)).unwrap();
        let masters = config.masters_for(&origin).unwrap().unwrap();
        let is_close = |found: f32, expected: f32| (found - expected).abs() <= 1e-4 * expected;
        assert!(
            masters.dark.iter().zip(expected).all(|(&found, value)| is_close(found, value)),
            "{masters:?}"
        );
        let response = (light[2] - expected[2]) / (light[1] - expected[1]);
        assert!(is_close(masters.response[2], response), "{masters:?}");
    }
}
