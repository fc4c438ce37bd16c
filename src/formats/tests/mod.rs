//! Every image format but FITS, which has tests of its own.

mod ff;
mod robustness;
mod xisf;

use std::fs;
use std::io::Cursor;

use ::tiff::encoder::compression::{CompressionAlgorithm, Lzw};
use ::tiff::encoder::{Compression, TiffEncoder, TiffValue, colortype};
use ::tiff::tags::Tag;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};

use super::fixtures::*;
use super::time::ExposureTiming;
use super::*;
use crate::core::frame::Shape;

fn png_of(width: u32, colour: ExtendedColorType, samples: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    PngEncoder::new(&mut bytes).write_image(samples, width, 1, colour).unwrap();
    bytes
}

/// Flat colour, whose channels have a mean of 100.
fn jpeg() -> Vec<u8> {
    let mut bytes = Vec::new();
    let pixels = [40, 100, 160].repeat(24 * 16);
    JpegEncoder::new_with_quality(&mut bytes, 95)
        .write_image(&pixels, 24, 16, ExtendedColorType::Rgb8)
        .unwrap();
    bytes
}

/// An LZW-compressed file with a page of two pixels for each of `pages`.
fn tiff_of<C: colortype::ColorType>(pages: &[&[C::Inner]]) -> Vec<u8>
where
    [C::Inner]: TiffValue,
{
    let mut bytes = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut bytes).unwrap().with_compression(Compression::Lzw);
    for page in pages {
        encoder.write_image::<C>(2, 1, page).unwrap();
    }
    bytes.into_inner()
}

/// A file of uncompressed 2x1 grey pages. Each has the given tags, which override the usual ones.
fn tiff_with(pages: &[&[(Tag, &[u32])]], description: &str, samples: &[u8]) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut bytes).unwrap();
    for tags in pages {
        let mut directory = encoder.image_directory().unwrap();
        let offset = directory.write_data(samples).unwrap() as u32;
        let strips: Vec<u32> = (offset..).step_by(2).take(samples.len() / 2).collect();
        let usual: [(Tag, &[u32]); 6] = [
            (Tag::ImageWidth, &[2]),
            (Tag::ImageLength, &[1]),
            (Tag::BitsPerSample, &[8]),
            (Tag::PhotometricInterpretation, &[1]),
            (Tag::StripOffsets, &strips),
            (Tag::StripByteCounts, &vec![2; strips.len()]),
        ];
        for &(tag, values) in usual.iter().chain(tags.iter()) {
            directory.write_tag(tag, values).unwrap();
        }
        directory.write_tag(Tag::ImageDescription, description).unwrap();
        directory.finish().unwrap();
    }
    bytes.into_inner()
}

/// An RGB file of 37x21 pixels in LZW tiles of 16x16, whose samples come from `sample(x, y, channel)`.
fn tiled_tiff(planar: bool, sample: impl Fn(u32, u32, u32) -> u8) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut bytes).unwrap();
    let mut directory = encoder.image_directory().unwrap();
    let (mut offsets, mut lengths) = (Vec::new(), Vec::new());
    let planes: &[&[u32]] = if planar { &[&[0], &[1], &[2]] } else { &[&[0, 1, 2]] };
    for channels in planes {
        for (left, top) in [(0, 0), (16, 0), (32, 0), (0, 16), (16, 16), (32, 16)] {
            let mut tile = Vec::new();
            for (x, y) in (0..256).map(|pixel| (left + pixel % 16, top + pixel / 16)) {
                tile.extend(channels.iter().map(|&channel| sample(x, y, channel)));
            }
            let mut packed = Vec::new();
            lengths.push(Lzw.write_to(&mut packed, &tile).unwrap() as u32);
            offsets.push(directory.write_data(&packed[..]).unwrap() as u32);
        }
    }
    for (tag, value) in [
        (Tag::ImageWidth, 37),
        (Tag::ImageLength, 21),
        (Tag::BitsPerSample, 8),
        (Tag::Compression, 5),
        (Tag::PhotometricInterpretation, 2),
        (Tag::SamplesPerPixel, 3),
        (Tag::PlanarConfiguration, 1 + u16::from(planar)),
        (Tag::TileWidth, 16),
        (Tag::TileLength, 16),
    ] {
        directory.write_tag(tag, value).unwrap();
    }
    directory.write_tag(Tag::TileOffsets, &offsets[..]).unwrap();
    directory.write_tag(Tag::TileByteCounts, &lengths[..]).unwrap();
    directory.finish().unwrap();
    bytes.into_inner()
}

#[test]
fn tiff_tiles_are_put_in_place() {
    let grey = |x: u32, y: u32| if x < 30 { x * 5 + y * 3 } else { 0 };
    let expected: Vec<f32> = (0..37 * 21).map(|pixel| (grey(pixel % 37, pixel / 37) + 2) as f32).collect();
    for planar in [false, true] {
        let file = tiled_tiff(planar, |x, y, channel| (grey(x, y) + 2 * channel) as u8);
        assert_eq!(only_frame(&file), expected, "planar: {planar}");
    }
}

#[test]
fn extensions_match_in_any_case() {
    let image_stem = |name| split_image_name(name).map(|(stem, _)| stem);
    assert_eq!(image_stem("sky.01.FITS.gz"), Some("sky.01"));
    assert_eq!(image_stem("é.Tif"), Some("é"));
    assert_eq!(image_stem("sky.fits.fz"), Some("sky"));
    assert_eq!(image_stem("éééé.log.gz"), None);
}

#[test]
fn png_gives_the_mean_of_its_colours() {
    let wide = |samples: &[u16]| bytemuck::cast_slice::<u16, u8>(samples).to_vec();
    for (colour, samples, expected) in [
        (ExtendedColorType::L8, vec![1, 255], [1.0, 255.0]),
        (ExtendedColorType::L16, wide(&[1, 60000]), [1.0, 60000.0]),
        (ExtendedColorType::La8, vec![1, 9, 2, 9], [1.0, 2.0]),
        (ExtendedColorType::Rgb8, vec![1, 2, 6, 255, 255, 255], [3.0, 255.0]),
        (ExtendedColorType::Rgba16, wide(&[100, 200, 900, 7, 0, 0, 3, 7]), [400.0, 1.0]),
    ] {
        assert_eq!(only_frame(&png_of(2, colour, &samples)), expected, "{colour:?}");
    }
}

#[test]
fn jpeg_gives_the_mean_of_its_colours() {
    let values = only_frame(&jpeg());
    assert!(values.len() == 24 * 16 && values.iter().all(|value| (value - 100.0).abs() < 1.5), "{values:?}");
}

#[test]
fn a_thumbnail_is_not_the_end_of_a_jpeg() {
    let file = [&b"\xff\xd8\xff\xef\0\x04\xff\xd9"[..], &jpeg()[2..]].concat();
    assert_eq!(only_frame(&file), only_frame(&jpeg()));
    assert_refused(&file[..file.len() - 5], "truncated");
}

#[test]
fn an_imagej_stack_has_intervals_but_no_start() {
    let description = "ImageJ=1.54\nimages=2\nframes=2\nfinterval=250\ntunit=ms\n";
    let stack = frames(&tiff_with(&[&[], &[]], description, &[1, 2]));
    assert_eq!(stack[1].metadata.timing, ExposureTiming { elapsed: Some(0.25), ..ExposureTiming::default() });
}

#[test]
fn tiff_gives_every_number_type() {
    assert_eq!(only_frame(&tiff_of::<colortype::Gray8>(&[&[1, 255]])), [1.0, 255.0]);
    assert_eq!(only_frame(&tiff_of::<colortype::Gray16>(&[&[1, 65535]])), [1.0, 65535.0]);
    assert_eq!(only_frame(&tiff_of::<colortype::GrayI16>(&[&[-5, 300]])), [-5.0, 300.0]);
    assert_eq!(only_frame(&tiff_of::<colortype::Gray32>(&[&[1, 4_000_000_000]])), [1.0, 4e9]);
    assert_eq!(only_frame(&tiff_of::<colortype::GrayI64>(&[&[-1, 1 << 40]])), [-1.0, 2f32.powi(40)]);
    assert_same(&only_frame(&tiff_of::<colortype::Gray64Float>(&[&[0.5, f64::NAN]])), &[0.5, f32::NAN]);
    assert_eq!(only_frame(&tiff_of::<colortype::RGB16>(&[&[1, 2, 6, 0, 0, 900]])), [3.0, 300.0]);
}

#[test]
fn planar_tiff_uses_every_plane() {
    let tags: &[(Tag, &[u32])] = &[
        (Tag::PhotometricInterpretation, &[2]),
        (Tag::SamplesPerPixel, &[3]),
        (Tag::PlanarConfiguration, &[2]),
    ];
    assert_eq!(only_frame(&tiff_with(&[tags], "", &[1, 10, 2, 20, 6, 60])), [3.0, 30.0]);
}

#[test]
fn tiff_pages_are_frames_but_previews_are_not() {
    let stack = tiff_of::<colortype::Gray8>(&[&[1, 2], &[3, 4], &[5, 6]]);
    assert_eq!(all_values(&stack), [Some(vec![1.0, 2.0]), Some(vec![3.0, 4.0]), Some(vec![5.0, 6.0])]);
    assert_eq!(all_values(&stack[..stack.len() - 40]), [Some(vec![1.0, 2.0]), Some(vec![3.0, 4.0]), None]);
    assert_eq!(only_frame(&tiff_with(&[&[], &[(Tag::NewSubfileType, &[1])]], "", &[1, 2])), [1.0, 2.0]);
}

#[test]
fn refusals_name_their_cause() {
    let tiff = |tags| tiff_with(&[tags], "", &[1, 2]);
    assert_refused(&tiff(&[(Tag::BitsPerSample, &[24])]), "24-bit");
    assert_refused(&tiff(&[(Tag::FillOrder, &[2])]), "reverse order");
    assert_refused(&tiff(&[(Tag::ImageWidth, &[1 << 30])]), "limit is");
    assert_refused(&tiff(&[(Tag::ImageWidth, &[1 << 20])]), "truncated");
    assert_refused(&tiff(&[(Tag::ImageWidth, &[1 << 28]), (Tag::Compression, &[5])]), "truncated");
    assert_refused(&tiff_with(&[&[]], "ImageJ=1.54\nimages=6\nchannels=2\nframes=3", &[1, 2]), "hyperstack");
    assert_refused(&tiff_of::<colortype::CMYK8>(&[&[0; 8]]), "CMYK");
    assert_refused(b"\xff\xd8\xff\xe0 JFIF", "JPEG file has no end");
    assert_refused(b"LUCAM-RECORDER", "SER");
    assert_refused(b"\0\0\0\x20ftypisom", "video");
    assert_refused(b"notes", "not a FITS, XISF, TIFF, SER, NumPy, PNG, JPEG or video");
    assert_refused(b"", "empty");
}

#[test]
fn a_png_too_short_for_its_size_is_refused() {
    for (side, cause) in [(16_384u32, "truncated"), (65_536, "limit is")] {
        let mut file = png_of(2, ExtendedColorType::L8, &[1, 2]);
        file[16..24].copy_from_slice(&[side.to_be_bytes(); 2].concat());
        let mut checksum = flate2::Crc::new();
        checksum.update(&file[12..29]);
        file[29..33].copy_from_slice(&checksum.sum().to_be_bytes());
        assert_refused(&file, cause);
    }
}

#[test]
fn a_panic_while_decoding_is_the_last_frame() {
    let pool = BufferPool::new(|_| panic!("out of order"));
    let mut frames = frames_with(&fits_image(8, &[1, 1, 3], &[], &[1, 2, 3]), &pool);
    assert_eq!(frames.len(), 1);
    assert_eq!(frames.remove(0).image.err().unwrap().to_string(), "the decoder failed: out of order");
}

fn npy_file(dtype: &str, fortran_order: bool, axes: &[usize], data: &[u8]) -> Vec<u8> {
    [&npy::header(dtype, fortran_order, axes), data].concat()
}

#[test]
fn npy_gives_every_number_type_in_both_byte_orders() {
    for (dtype, big_endian, expected) in [
        ("b1", &[1][..], 1.0),
        ("u1", &[200], 200.0),
        ("i1", &[200], -56.0),
        ("u2", &60000u16.to_be_bytes(), 60000.0),
        ("i2", &(-300i16).to_be_bytes(), -300.0),
        ("u4", &4_000_000_000u32.to_be_bytes(), 4e9),
        ("i4", &(-70000i32).to_be_bytes(), -70000.0),
        ("u8", &(1u64 << 63).to_be_bytes(), 2f32.powi(63)),
        ("i8", &(-5i64).to_be_bytes(), -5.0),
        ("f2", &[0xbe, 0], -1.5),
        ("f4", &0.1f32.to_be_bytes(), 0.1),
        ("f8", &0.1f64.to_be_bytes(), 0.1),
    ] {
        let little_endian: Vec<u8> = big_endian.iter().rev().copied().collect();
        for (order, sample) in [('>', big_endian), ('<', &little_endian)] {
            let dtype = format!("{order}{dtype}");
            assert_eq!(
                only_frame(&npy_file(&dtype, false, &[2], &sample.repeat(2))),
                [expected; 2],
                "{dtype}"
            );
        }
    }
}

#[test]
fn an_npy_cube_has_the_same_frames_in_either_order() {
    let by_rows: Vec<u8> = (0..24).collect();
    let by_columns: Vec<u8> = (0..24).map(|n| n % 2 * 12 + n / 2 % 3 * 4 + n / 6).collect();
    let expected = [0..12u8, 12..24].map(|frame| Some(frame.map(f32::from).collect()));
    for (fortran_order, data) in [(false, by_rows), (true, by_columns)] {
        let cube = npy_file("|u1", fortran_order, &[2, 3, 4], &data);
        assert_eq!(all_values(&cube), expected);
        assert_eq!(first_frame(&cube, &ReadOptions::default()).unwrap().shape, Shape { width: 4, height: 3 });
    }
}

#[test]
fn npy_refusals_name_their_cause() {
    assert_refused(&npy_file("<c8", false, &[1], &[0; 8]), "\"<c8\" is not supported");
    assert_refused(&npy_file("|O", false, &[1], &[0; 8]), "astype");
    assert_refused(&npy_file("<M8[25s]", false, &[1], &[0; 8]), "astype");
    assert_refused(&npy_file("|u1", false, &[], &[0]), "0 axes");
    assert_refused(&npy_file("|u1", false, &[1; 4], &[0]), "4 axes");
    assert_refused(&npy_file("|u1", false, &[0, 1, 1], &[]), "no frames");
    assert_refused(&npy_file("<f8", false, &[9999, 9999], &[0; 64]), "truncated");
    assert_refused(&npy_file("<f8", true, &[usize::MAX, 2, 2], &[0; 64]), "truncated");
}

/// A file of version 2 with any text as its header, and the numbers 7 and 9 as bytes.
fn npy_with_header(text: &str) -> Vec<u8> {
    [&b"\x93NUMPY\x02\0"[..], &(text.len() as u32).to_le_bytes(), text.as_bytes(), &[7, 9]].concat()
}

#[test]
fn an_npy_header_may_be_of_any_version_and_spelling() {
    for text in [
        r#"{"shape":(1L,2L),"fortran_order" : False,"descr":"u1"}"#,
        "{'descr': '=u1',\n 'fortran_order': False,\n 'shape': (2,), }\n\0\0",
    ] {
        assert_eq!(only_frame(&npy_with_header(text)), [7.0, 9.0], "{text}");
    }
}

#[test]
fn a_damaged_npy_header_is_refused_at_once() {
    let with_dtype = |dtype: &str| format!("{{'descr': {dtype}, 'fortran_order': False, 'shape': (2,)}}");
    assert_refused(&npy_with_header(&with_dtype("[('x', '|u1')]")), "plain numbers");
    assert_refused(&npy_with_header(&with_dtype(&"[".repeat(10_000))), "plain numbers");
    assert_refused(&npy_with_header(&with_dtype("'|u1")), "bad .npy header");
    assert_refused(&npy_with_header("{'descr': '|u1', 'fortran_order': False}"), "'shape'");
    assert_refused(b"\x93NUMPY\x02\0\xff\xff\xff\xff{", "claims to be 4294967295 bytes");
    assert_refused(b"\x93NUMPY\x01\0\x40\0{", "truncated");
}

/// 12-bit sky whose high byte is nearly constant.
fn ser_sky() -> Vec<u16> {
    (0..48).map(|pixel| 1000 + pixel * 37 % 61).collect()
}

fn bytes_of(samples: &[u16], store: fn(u16) -> [u8; 2]) -> Vec<u8> {
    samples.iter().copied().flat_map(store).collect()
}

fn floats(samples: &[u16]) -> Vec<f32> {
    samples.iter().copied().map(f32::from).collect()
}

fn ser_times(file: &[u8]) -> Vec<Option<String>> {
    frames(file).into_iter().map(|frame| Some(frame.metadata.timing.stated?.utc.to_string())).collect()
}

#[test]
fn ser_pixels_overrule_the_endian_flag() {
    for store in [u16::to_le_bytes, u16::to_be_bytes] {
        for flag in [0, 1] {
            let file = ser_file([0, flag, 8, 6, 16, 1], &bytes_of(&ser_sky(), store), &[]);
            assert_eq!(only_frame(&file), floats(&ser_sky()), "flag {flag}");
        }
    }
}

#[test]
fn ambiguous_ser_pixels_are_read_as_common_programs_write_them() {
    let pixel = |flag, depth| only_frame(&ser_file([0, flag, 1, 1, depth, 1], &[32, 0], &[]))[0];
    assert_eq!([pixel(0, 16), pixel(1, 16), pixel(1, 12)], [32.0, 8192.0, 32.0]);
}

#[test]
fn the_length_of_a_ser_file_overrules_its_depth() {
    let wide = bytes_of(&ser_sky(), u16::to_le_bytes);
    assert_eq!(only_frame(&ser_file([0, 0, 8, 6, 8, 1], &wide, &[])), floats(&ser_sky()));
    assert_eq!(only_frame(&ser_file([0, 0, 8, 6, 8, 1], &wide, &[0.0])), floats(&ser_sky()));
    assert_eq!(only_frame(&ser_file([0, 0, 8, 6, 16, 1], &[7; 48], &[0.0])), [7.0; 48]);
    assert_refused(&ser_file([0, 0, 8, 6, 16, 1], &[7; 48], &[]), "truncated");
}

#[test]
fn ser_settings_overrule_everything() {
    let file = ser_file([0, 0, 8, 6, 16, 1], &bytes_of(&ser_sky(), u16::to_le_bytes), &[]);
    let first = |options| values(&first_frame(&file, &options).unwrap())[0];
    assert_eq!(
        first(ReadOptions { ser_byte_order: Some(ByteOrder::Big), ..ReadOptions::default() }),
        59395.0
    );
    assert_eq!(first(ReadOptions { ser_depth: Some(8), ..ReadOptions::default() }), 232.0);
}

#[test]
fn each_ser_frame_has_its_own_time() {
    let file = ser_file([0, 0, 1, 1, 8, 3], &[1, 2, 3], &[0.0, 0.04, 1.5]);
    let expected = ["00Z", "00.04Z", "01.5Z"].map(|second| Some(format!("2026-03-01T18:00:{second}")));
    assert_eq!(ser_times(&file), expected);
    assert_eq!(ser_times(&file[..181]), [None, None, None]);
}

#[test]
fn ser_colour_ids_are_understood() {
    assert_eq!(only_frame(&ser_file([101, 0, 2, 1, 8, 1], &[1, 2, 6, 0, 0, 90], &[])), [3.0, 30.0]);
    for (colour, is_mosaic) in [(0, false), (9, true)] {
        let file = saved(&ser_file([colour, 0, 1, 1, 8, 1], &[1], &[]));
        assert_eq!(ImageFile::open(file.path(), &ReadOptions::default()).unwrap().is_mosaic(), is_mosaic);
    }
    assert_refused(&ser_file([55, 0, 1, 1, 8, 1], &[1], &[]), "colour id 55");
}

#[test]
fn a_ser_recording_that_was_cut_off_gives_its_whole_frames() {
    for count in [0, u32::MAX] {
        let file = ser_file([0, 0, 2, 1, 8, count], &[1, 2, 3, 4, 5], &[]);
        assert_eq!(all_values(&file), [Some(vec![1.0, 2.0]), Some(vec![3.0, 4.0]), None]);
    }
    assert_refused(&ser_file([0, 0, 16384, 16384, 16, 1], &[0; 9], &[]), "truncated");
}

/// A SER file of two frames from 18:00 by their stamps, whose header starts these seconds from then.
fn ser_started(local: i64, utc: i64) -> Vec<u8> {
    let mut file = ser_file([0, 0, 1, 1, 8, 2], &[1, 2], &[0.5, 1.5]);
    let ticks = [local, utc].map(|seconds| (639_079_848_000_000_000 + seconds * 10_000_000).to_le_bytes());
    file[162..178].copy_from_slice(ticks.as_flattened());
    file
}

#[test]
fn ser_stamps_in_local_time_are_brought_to_utc() {
    for (local, utc, second) in
        [(0, -19_801, "12:30:01.5"), (0, 25_200, "01:00:01.5"), (7200, 0, "18:00:01.5")]
    {
        let time = frames(&ser_started(local, utc))[1].metadata.timing.middle().unwrap();
        assert_eq!(time.strftime("%T%.f").to_string(), second);
    }
}

#[test]
fn indi_stamps_mark_the_end_and_are_in_doubt() {
    let mut file = ser_started(0, 0);
    file[..14].copy_from_slice(b"INDI-RECORDER\0");
    let timing = ImageFile::open(saved(&file).path(), &ReadOptions::default()).unwrap().first_timing();
    assert_eq!(timing.stated.unwrap().marks, time::ExposureMoment::End);
    assert!(timing.doubts[0].contains("INDI"));
}

#[test]
fn whole_frames_are_counted_and_skipped_as_reading_would() {
    let samples = [1, 2, 3, 4, 5, 6];
    let pages = tiff_of::<colortype::Gray8>(&[&[1, 2], &[3, 4], &[5, 6]]);
    for (file, whole) in [
        (&fits_image(8, &[2, 1, 3], &[], &samples)[..], Some(3)),
        (&fits_image(8, &[2, 1, 3], &[], &samples)[..2885], Some(2)),
        (&gzipped(&fits_image(8, &[2, 1, 3], &[], &samples)), None),
        (&ser_file([0, 0, 2, 1, 8, 3], &samples, &[0.0, 1.0, 2.0]), Some(3)),
        (&ser_file([0, 0, 2, 1, 8, 0], &samples[..5], &[]), Some(2)),
        (&npy_file("|u1", false, &[3, 1, 2], &samples[..5]), Some(2)),
        (&npy_file("|u1", true, &[3, 1, 2], &samples), Some(3)),
        (&pages, Some(3)),
        (&pages[..pages.len() - 20], Some(2)),
        (&png_of(2, ExtendedColorType::L8, &[1, 2]), Some(1)),
    ] {
        let (path, all) = (saved(file), all_values(file));
        let open = || ImageFile::open(path.path(), &ReadOptions::default()).unwrap();
        assert_eq!(open().whole_frames(), whole, "{}", open().format());
        for count in 0..5 {
            let mut file = open();
            file.skip_frames(count as u64);
            let rest = std::iter::from_fn(|| file.next_frame(&BufferPool::on_heap()));
            let rest = Vec::from_iter(rest.map(|frame| frame.image.as_ref().ok().map(values)));
            assert_eq!(rest, all.get(count..).unwrap_or_default(), "{} after {count}", open().format());
        }
    }
}
