use super::*;

pub fn file(dtype: &str, fortran_order: bool, axes: &[usize], data: &[u8]) -> Vec<u8> {
    [&crate::formats::npy::header(dtype, fortran_order, axes), data].concat()
}

#[test]
fn every_number_type_is_read_in_both_byte_orders() {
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
            assert_eq!(only_frame(&file(&dtype, false, &[2], &sample.repeat(2))), [expected; 2], "{dtype}");
        }
    }
}

#[test]
fn a_cube_has_the_same_frames_in_either_order() {
    let by_rows: Vec<u8> = (0..24).collect();
    let by_columns: Vec<u8> = (0..24).map(|n| n % 2 * 12 + n / 2 % 3 * 4 + n / 6).collect();
    let expected = [0..12u8, 12..24].map(|frame| Some(frame.map(f32::from).collect()));
    for (fortran_order, data) in [(false, by_rows), (true, by_columns)] {
        let cube = file("|u1", fortran_order, &[2, 3, 4], &data);
        assert_eq!(all_values(&cube), expected);
        assert_eq!(first_frame(&cube, &ReadOptions::default()).unwrap().shape, Shape { width: 4, height: 3 });
    }
}

#[test]
fn a_header_may_be_of_any_version_and_spelling() {
    let text = br#"{"shape":(1L,2L),"fortran_order" : False,"descr":"u1"}"#;
    let file = [&b"\x93NUMPY\x02\0"[..], &(text.len() as u32).to_le_bytes(), text, &[7, 9]].concat();
    assert_eq!(only_frame(&file), [7.0, 9.0]);
}

#[test]
fn refusals_name_their_cause() {
    assert_refused(&file("<c8", false, &[1], &[0; 8]), "\"<c8\" is not supported");
    assert_refused(&file("|O", false, &[1], &[0; 8]), "astype");
    assert_refused(&file("|u1", false, &[], &[0]), "0 axes");
    assert_refused(&file("|u1", false, &[1; 4], &[0]), "4 axes");
    assert_refused(&file("|u1", false, &[0, 1, 1], &[]), "no frames");
    assert_refused(&file("<f8", false, &[9999, 9999], &[0; 64]), "truncated");
    assert_refused(&file("<f8", true, &[usize::MAX, 2, 2], &[0; 64]), "truncated");
}
