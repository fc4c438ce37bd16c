//! What the specimens from Astropy don't show.

use crate::formats::fixtures::*;

/// An image of one tile, which is the array in the table's only column.
fn one_tile(column: &str, form: &str, cards: &[&str], count: u32, heap: &[u8]) -> Vec<u8> {
    let own =
        [format!("TTYPE1  = '{column}'"), format!("TFORM1  = '{form}'"), format!("PCOUNT  = {}", heap.len())];
    let usual = ["TFIELDS = 1", "ZIMAGE  = T", "ZBITPIX = 16", "ZNAXIS  = 2", "ZNAXIS1 = 2", "ZNAXIS2 = 1"];
    let cards: Vec<&str> = cards.iter().copied().chain(own.iter().map(String::as_str)).chain(usual).collect();
    let data = [&count.to_be_bytes()[..], &[0; 4], heap].concat();
    [fits_image(8, &[], &[], &[]), fits_unit("XTENSION= 'BINTABLE'", 8, &[8, 1], &cards, &data)].concat()
}

fn compressed(cards: &[&str], heap: &[u8]) -> Vec<u8> {
    one_tile("COMPRESSED_DATA", "1PB", cards, heap.len() as u32, heap)
}

#[test]
fn a_tile_may_be_left_uncompressed() {
    let cards = ["ZCMPTYPE= 'RICE_1'", "ZBITPIX = -32", "ZSCALE  = 2"];
    let file =
        one_tile("UNCOMPRESSED_DATA", "1PE", &cards, 2, &[1.5f32, -2.0].map(f32::to_be_bytes).concat());
    assert_eq!(only_frame(&file), [1.5, -2.0]);
}

#[test]
fn the_header_may_hold_the_scale_and_the_blank() {
    let heap = [3i16, -9].map(i16::to_be_bytes).concat();
    let cards = ["ZCMPTYPE= 'NOCOMPRESS'", "ZBLANK  = -9", "ZBITPIX = -32", "ZSCALE  = 0.5", "ZZERO   = 10"];
    assert_same(&only_frame(&compressed(&cards, &heap)), &[11.5, f32::NAN]);
    assert_same(&only_frame(&compressed(&cards[..2], &heap)), &[3.0, f32::NAN]);
}

#[test]
fn the_cards_of_the_table_are_not_carried() {
    let file = compressed(&["ZCMPTYPE= 'NOCOMPRESS'", "ZTILE1  = 2", "ZD      = 30"], &[0; 4]);
    let cards = frames(&file).remove(0).metadata.cards;
    assert_eq!(cards.iter().map(|card| &card[..8]).collect::<Vec<_>>(), [b"ZD      "]);
}

#[test]
fn bombs_and_unknown_methods_are_refused() {
    let empty_list = [0, 7, -100, 7, 0, 0, 0].map(i16::to_be_bytes).concat();
    let vast = ["ZCMPTYPE= 'PLIO_1'", "ZNAXIS1 = 16384", "ZNAXIS2 = 16384", "ZTILE2  = 16384"];
    assert_refused(&compressed(&vast, &empty_list), "pixels for each byte");
    assert_refused(&compressed(&vast[..3], &empty_list), "needs 16384 tiles");
    let gzip = ["ZCMPTYPE= 'GZIP_1'"];
    assert_refused(&compressed(&gzip, &gzipped(&vec![0; 1 << 19])), "its size is not the tile's");
    assert_refused(&one_tile("COMPRESSED_DATA", "1PB", &gzip, u32::MAX, &[]), "claims 4294967295 bytes");
    assert_refused(&compressed(&["ZCMPTYPE= 'BZIP2_1'"], &[0]), "BZIP2_1 is not supported");
}
