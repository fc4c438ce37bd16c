//! FF files, in each of their forms.

use jiff::Timestamp;
use rand::SeedableRng;
use rand_distr::{Distribution, Normal};
use rand_pcg::Pcg64;

use super::*;

const NAME: &str = "FF_XX0001_20260301_180000_050_0000512";
const MAXIMUM: [u8; 6] = [14, 200, 13, 35, 16, 12];
const FRAME_OF_MAXIMUM: [u8; 6] = [0, 2, 1, 2, 3, 0];
const MEAN: [u8; 6] = [10, 11, 10, 30, 12, 10];
const IMAGES: [&[u8]; 4] = [&MAXIMUM, &FRAME_OF_MAXIMUM, &MEAN, &[1; 6]];

/// Four frames of 3x2 pixels.
pub fn as_fits(cards: &[&str]) -> Vec<u8> {
    ff_file(3, &[cards, &["NFRAMES = 4"]].concat(), IMAGES)
}

/// The same in the later `.bin` form, at 25 frames per second.
pub fn as_bin() -> Vec<u8> {
    bin_file(&[u32::MAX, 2, 3, 4, 512, 1, 1, 0, 25_000])
}

fn bin_file(header: &[u32]) -> Vec<u8> {
    header.iter().flat_map(|word| word.to_le_bytes()).chain(IMAGES.concat()).collect()
}

fn read(name: &str, bytes: &[u8], options: &ReadOptions) -> Vec<DecodedFrame> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    let mut file = ImageFile::open(&folder.path().join(name), options).unwrap();
    std::iter::from_fn(|| file.next_frame(&BufferPool::on_heap())).collect()
}

fn replaced(bytes: &[u8], from: &str, to: &str) -> Vec<u8> {
    let start = bytes.windows(from.len()).position(|part| part == from.as_bytes()).unwrap();
    [&bytes[..start], to.as_bytes(), &bytes[start + from.len()..]].concat()
}

#[test]
fn a_frame_is_the_mean_but_where_it_holds_the_maximum() {
    let expected: [[u8; 6]; 4] = [
        [14, 11, 10, 30, 12, 12],
        [10, 11, 13, 30, 12, 10],
        [10, 200, 10, 35, 12, 10],
        [10, 11, 10, 30, 16, 10],
    ];
    for (name, bytes) in [
        (format!("{NAME}.fits"), as_fits(&[])),
        (format!("{NAME}.fits"), replaced(&as_fits(&[]), "EXTNAME ", "COMMENT ")),
        ("renamed.fits.gz".into(), gzipped(&as_fits(&[]))),
        ("renamed".into(), as_bin()),
        ("FF451_20260301_180000_050_0000512.bin".into(), bin_file(&[2, 3, 2, 512, 451])),
    ] {
        let frames = read(&name, &bytes, &ReadOptions::default());
        let images = Vec::from_iter(frames.into_iter().map(|frame| frame.image.unwrap()));
        assert_eq!(Vec::from_iter(images.iter().map(|image| &*image.bytes)), expected, "{name}");
        assert_eq!(images[0].shape, Shape { width: 3, height: 2 });
    }
}

#[test]
fn a_camera_of_16_bits_keeps_them() {
    let mut bytes = fits_image(8, &[], &["NFRAMES = 4"], &[]);
    for (image, factor) in IMAGES.into_iter().zip([100, 1, 100, 1]) {
        let words = Vec::from_iter(image.iter().flat_map(|&value| (factor * i16::from(value)).to_be_bytes()));
        bytes.extend(fits_unit("XTENSION= 'IMAGE'", 16, &[3, 2], &[], &words));
    }
    let image = read(&format!("{NAME}.fits"), &bytes, &ReadOptions::default()).remove(2).image.unwrap();
    assert_eq!(image.values().unwrap(), [1000.0, 20_000.0, 1000.0, 3500.0, 1200.0, 1000.0]);
}

/// What a file states for a video with a noise of 3 in squares of this `side`, and a fireball on so many rows.
fn stated_noise(side: usize, lit_rows: usize) -> f32 {
    const SIZE: usize = 64;
    let (mut random, noise) = (Pcg64::seed_from_u64(1), Normal::new(40.0_f32, 3.0).unwrap());
    let mut peak =
        || (0..=255).map(|frame: u8| (noise.sample(&mut random).round() as u8, frame)).max().unwrap();
    let peaks = Vec::from_iter((0..(SIZE / side).pow(2)).map(|_| peak()));
    let at = |pixel: usize| match [pixel % SIZE, pixel / SIZE] {
        [_, y] if y < lit_rows => (250, 99),
        [x, y] => peaks[y / side * (SIZE / side) + x / side],
    };
    let (maxima, frames): (Vec<u8>, Vec<u8>) = (0..SIZE * SIZE).map(at).unzip();
    let file = ff_file(SIZE as u64, &[], [&maxima, &frames, &[40; SIZE * SIZE], &[3; SIZE * SIZE]]);
    first_frame(&file, &ReadOptions::default()).unwrap().encoding.lost_noise
}

#[test]
fn the_noise_is_the_videos_and_more_where_it_comes_in_patches() {
    let [white, blocky, with_fireball] = [stated_noise(1, 0), stated_noise(4, 0), stated_noise(1, 6)];
    assert!((2.7..3.3).contains(&white), "{white}");
    assert!(blocky > 2.0 * white && with_fireball <= 11.0, "{blocky}, {with_fireball}");
}

#[test]
fn a_file_that_states_no_count_has_256_frames() {
    for cards in [&[][..], &["NFRAMES = -1"]] {
        let frames = all_values(&ff_file(3, cards, IMAGES));
        assert_eq!((frames.len(), &frames[255]), (256, &Some(MEAN.map(f32::from).into())));
    }
}

#[test]
fn a_unit_that_is_asked_for_is_one_image() {
    let options = ReadOptions { hdu: Some(Hdu::Name("MAXPIXEL".into())), ..ReadOptions::default() };
    let frames = read(&format!("{NAME}.fits"), &as_fits(&[]), &options);
    assert_eq!(Vec::from_iter(frames.iter().map(|frame| &*frame.image.as_ref().unwrap().bytes)), [MAXIMUM]);
}

#[test]
fn the_start_is_the_headers_or_else_the_names() {
    let at = |seconds: &str| format!("2026-03-01T18:00:{seconds}Z").parse::<Timestamp>().ok();
    for (name, card, ignores_name, start) in [
        (NAME, "", false, at("00.05")),
        ("FF_XX0001_20260301_180000_050123_0000512", "", false, at("00.050123")),
        (NAME, "DATE-OBS= '2026-03-01T18:00:00.050321'", false, at("00.050321")),
        (NAME, "EXPSTART= '2026-03-01 18:00:00.050456'", false, at("00.050456")),
        (NAME, "", true, None),
        ("FF_XX0001_20261301_180000_050_0000512", "", false, None),
    ] {
        let options = ReadOptions { ignores_name, ..ReadOptions::default() };
        let frames = read(&format!("{name}.fits"), &as_fits(&["FPS     = 20.0", card]), &options);
        assert_eq!(
            frames[0].metadata.timing.stated.as_ref().map(|stated| stated.utc),
            start,
            "{name} {card}"
        );
        let third = ExposureTiming { exposure: Some(0.05), elapsed: Some(0.1), ..ExposureTiming::default() };
        assert_eq!(frames[2].metadata.timing, third);
    }
    assert_eq!(frames(&as_bin())[1].metadata.timing.elapsed, Some(0.04));
}

#[test]
fn no_frame_rate_is_guessed() {
    for card in ["", "FPS     = -1", "FPS     = 0"] {
        let timing = frames(&as_fits(&[card])).remove(1).metadata.timing;
        assert_eq!((timing.elapsed, timing.exposure), (None, None));
        assert!(timing.doubts[0].contains("source.interval"));
    }
}

#[test]
fn damage_is_one_unreadable_frame_with_its_cause() {
    const BLOCK: usize = 2880;
    let whole = as_fits(&[]);
    assert_refused(&whole[..3 * BLOCK], "truncated: the FF file lacks some of its images");
    assert_refused(&whole[..6 * BLOCK + 3], "truncated");
    // It was given its full length before it was filled.
    assert_refused(&[&whole[..6 * BLOCK + 3], &[0; 3 * BLOCK - 3]].concat(), "not a FITS header");
    assert_refused(&as_fits(&["NFRAMES = 257"]), "claims 257 frames");
    assert_refused(&as_fits(&["NFRAMES = 3"]), "claims 3 frames, but has pixels of frame 3");
    assert_refused(&ff_file(3, &[], [&MAXIMUM, &[0; 3], &MEAN, &MEAN]), "images differ in size");
    assert_refused(&replaced(&whole, "NAXIS1  = 3     ", "NAXIS1  = 300000"), "too short for a frame");
    assert_refused(&bin_file(&[u32::MAX, 9000, 9000, 4, 0, 1, 1, 0, 0]), "too short for a frame");
    assert_refused(&bin_file(&[u32::MAX, 60_000, 60_000, 4, 0, 1, 1, 0, 0]), "the limit is");
    assert_refused(&as_bin()[..30], "truncated: the file ends in the FF header");
}

#[test]
fn only_the_name_of_an_ff_file_makes_a_bin_file_an_image() {
    let fidelity = |name: &str| split_image_name(name).map(|(_, fidelity)| fidelity);
    for (name, expected) in [
        (format!("night.1/{NAME}.bin"), Some(FormatFidelity::Packed)),
        (format!("{NAME}.fits.gz"), Some(FormatFidelity::Packed)),
        (format!("{NAME}.jpg"), Some(FormatFidelity::Lossy)),
        (format!("{NAME}_000031.fits"), Some(FormatFidelity::Raw)),
        (format!("{}.bin", NAME.replace("FF", "FR")), None),
        ("FF.bin".into(), None),
    ] {
        assert_eq!(fidelity(&name), expected, "{name}");
    }
}
