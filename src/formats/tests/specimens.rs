//! Files that Astropy and tifffile wrote, from `testdata/generate.py`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::{Value as Json, json};

use crate::formats::fixtures::*;

const FOLDER: &str = "testdata/specimens";

fn expected_in(folder: &Path) -> BTreeMap<String, Json> {
    serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap()
}

pub fn all() -> impl Iterator<Item = Vec<u8>> {
    let folder = Path::new(FOLDER);
    expected_in(folder).into_keys().map(|name| fs::read(folder.join(name)).unwrap())
}

fn summary(file: &[u8]) -> Json {
    let mut checksum = flate2::Crc::new();
    let (mut count, mut size) = (0, (0, 0));
    for frame in frames(file) {
        let image = match frame.image {
            Ok(image) => image,
            Err(cause) => return json!(format!("{cause:#}")),
        };
        values(&image).iter().for_each(|value| checksum.update(&value.to_le_bytes()));
        (count, size) = (count + 1, (image.shape.width, image.shape.height));
    }
    json!({ "frames": count, "width": size.0, "height": size.1, "crc32": checksum.sum() })
}

#[test]
fn specimens_match_bit_for_bit() {
    let folder = env::var_os("SKYSIFT_SPECIMENS").map_or(FOLDER.into(), PathBuf::from);
    let expected = expected_in(&folder);
    assert!(!expected.is_empty());
    let wrong = expected.iter().filter_map(|(name, expected)| {
        let actual = summary(&fs::read(folder.join(name)).unwrap());
        (actual != *expected).then(|| format!("{name}: {actual}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn tiles_can_be_gzipped_as_a_whole() {
    let file = fs::read(Path::new(FOLDER).join("rice_u16_cube.fz")).unwrap();
    assert_eq!(summary(&gzipped(&file)), summary(&file));
}
