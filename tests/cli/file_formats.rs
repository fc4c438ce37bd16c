//! The format of a file has no bearing on the results.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempDir;
use tiff::decoder::{Decoder, DecodingResult};
use tiff::encoder::TiffEncoder;
use tiff::encoder::colortype::Gray16;

use crate::common::{CPU, Image, TESTDATA, list};

fn counts(image: &Image) -> Vec<u16> {
    image.pixels.iter().map(|&pixel| pixel as u16).collect()
}

fn write_tiff(path: &Path, pages: &[Image]) {
    let mut encoder = TiffEncoder::new(File::create(path).unwrap()).unwrap();
    for page in pages {
        encoder.write_image::<Gray16>(page.width as u32, page.height as u32, &counts(page)).unwrap();
    }
}

#[test]
fn every_input_format_gives_the_same_points() {
    let folder = TempDir::new().unwrap();
    let originals = list(TESTDATA);
    let images: Vec<Image> = originals.iter().map(Image::read).collect();
    for (index, (original, image)) in originals.iter().zip(&images).enumerate() {
        let path = |extension| folder.path().join(format!("f{index}.{extension}"));
        let mut gzip = GzEncoder::new(File::create(path("fits.gz")).unwrap(), Compression::fast());
        gzip.write_all(&fs::read(original).unwrap()).unwrap();
        gzip.finish().unwrap();
        write_tiff(&path("tif"), &images[index..=index]);
        let png = image::ImageBuffer::<image::Luma<u16>, _>::from_raw(
            image.width as u32,
            image.height as u32,
            counts(image),
        );
        png.unwrap().save(path("png")).unwrap();
    }
    write_tiff(&folder.path().join("movie.tiff"), &images);

    let points =
        |input: &Path| CPU.run("satellites", input).table("points.csv").numbers(["frame", "x", "y", "flux"]);
    let expected = points(Path::new(TESTDATA));
    assert!(!expected.is_empty());
    for input in ["*.fits.gz", "*.tif", "*.png", "movie.tiff"] {
        assert_eq!(points(&folder.path().join(input)), expected, "{input}");
    }
}

#[test]
fn every_output_format_holds_the_whitened_frame() {
    let [fits, tiff, png] = ["fits", "tiff", "png"].map(|format| {
        let results = CPU.run(&format!("whiten --set frames.format={format}"), TESTDATA);
        let mut files = list(results.path().join("frames"));
        assert_eq!(files.len(), list(TESTDATA).len());
        (files.swap_remove(7), results)
    });
    let whitened = Image::read(&fits.0);
    assert!(fits.0.ends_with("sky_00007.fits"));
    assert_eq!(whitened.date, Image::read(&list(TESTDATA)[7]).date);

    let mut decoder = Decoder::new(File::open(&tiff.0).unwrap()).unwrap();
    let DecodingResult::F32(floats) = decoder.read_image().unwrap() else {
        panic!("the TIFF holds no floats")
    };
    assert!(floats.into_iter().map(f32::to_bits).eq(whitened.pixels.iter().map(|pixel| pixel.to_bits())));

    let greys = image::open(&png.0).unwrap().into_luma8().into_raw();
    let mut pairs: Vec<(f32, u8)> =
        whitened.pixels.into_iter().zip(greys).filter(|pair| !pair.0.is_nan()).collect();
    pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
    assert!(pairs.is_sorted_by_key(|pair| pair.1) && pairs[0].1 + 100 < pairs[pairs.len() - 1].1);
}
