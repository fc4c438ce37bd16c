mod damage;
mod npy;
mod ser;
mod specimens;

use std::io::Cursor;

use ::tiff::encoder::compression::{CompressionAlgorithm, Lzw};
use ::tiff::encoder::{Compression, TiffEncoder, TiffValue, colortype};
use ::tiff::tags::Tag;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};

use super::fixtures::*;
use super::*;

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
    assert_refused(b"notes", "not a FITS, TIFF, SER, NumPy, PNG, JPEG or video");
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
