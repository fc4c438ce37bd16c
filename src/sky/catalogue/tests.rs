use std::fs;
use std::io::Write;

use flate2::write::GzEncoder;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use sofars::consts::DR2AS;
use sofars::vm::sepp;

use super::*;
use crate::core::wcs::toward;
use crate::formats::fixtures::saved;

fn opened(bytes: &[u8]) -> Result<StarCatalogue> {
    StarCatalogue::open(saved(bytes).path(), None)
}

fn fits_table(kind: &str, row: &[u8], cards: &[&str]) -> Vec<u8> {
    let extension = [
        &format!("XTENSION= '{kind}'"),
        "BITPIX  = 8",
        "NAXIS   = 2",
        &format!("NAXIS1  = {}", row.len()),
        "NAXIS2  = 1",
    ];
    let header = |cards: &[&str]| {
        format!("{:2880}", String::from_iter(cards.iter().chain(&["END"]).map(|card| format!("{card:80}"))))
    };
    [
        header(&["SIMPLE  = T", "BITPIX  = 8", "NAXIS   = 0"]).as_bytes(),
        header(&[&extension[..], cards].concat()).as_bytes(),
        row,
    ]
    .concat()
}

#[test]
fn every_form_of_a_table_gives_the_same_star() {
    let mut gzipped = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzipped.write_all(b"ra,dec,Gmag\n187.5,-20.25,12.5\n").unwrap();
    let binary =
        [&7i64.to_be_bytes()[..], &187.5f64.to_be_bytes(), &(-20.25f32).to_be_bytes(), &125i16.to_be_bytes()]
            .concat();
    let utf16 = "\u{feff}ra\tdec\tGmag\r\n187.5\t-20.25\t12.5\r\n".encode_utf16();
    let utf16 = Vec::from_iter(utf16.flat_map(u16::to_le_bytes));
    #[rustfmt::skip]
    let forms: &[(&[u8], &str)] = &[
        (b"source_id,ra,ra_error,dec,pmra,pmdec,phot_g_mean_mag\n1,187.5,0.1,-20.25,,,12.5\n2,10,0.1,10,1,1,\n", "G"),
        (b"\xef\xbb\xbf\"RA\",\"DEC\",\"Vmag\"\r\n\"187.5\",\"-20.25\",\"12.5\"\r\n,,", "V"),
        (b"RA (deg);Dec (deg);mag\n187,5;-20,25;12,5", "unknown"),
        (b"#\n# VizieR\n\nRA_ICRS\tDE_ICRS\tGmag\ndeg\tdeg\tmag\n---\t---\t---\n187.5\t-20.25\t12.5\n\n#END\n", "G"),
        (b"RAJ2000|DEJ2000|rmag\n\"h:m:s\"|\"d:m:s\"|mag\n---|---|---\n12 30 00.0|-20 15 00|12.5\n", "r"),
        (b"# ra  dec  Rmag\n  187.5   -20.25 12.5\n", "R"),
        (b"ra,dec,mag\n12h30m00s,-20d15m00s,12.5\n", "unknown"),
        (b"ra_hours,dec,gmag\n12.5,-20.25,12.5\n", "g"),
        (b"ra_rad,dec_rad,mag\n3.272492347489,-0.353429173529,12.5\n", "unknown"),
        (b"sep=;\nStars around the field, RA and Dec\n\nraMean;decMean;rMeanPSFMag\n187.5;-20.25;12.5\n1;2;#N/A\n", "r"),
        // These move 1" a year northward, from 2000 and from 2010.
        (b"RAJ2000,DEJ2000,pmRA,pmDE,Gmag\ndeg,deg,arcsec/yr,arcsec/yr,mag\n187.5,-20.25722222,0,1,12.5\n", "G"),
        (b"ra,dec,pmra,pmdec,ref_epoch,Gmag\n187.5,-20.25444444,0,1000,2010,12.5\n", "G"),
        (&gzipped.finish().unwrap(), "G"),
        (&utf16, "G"),
        (&fits_table("BINTABLE", &binary, &[
            "TFIELDS = 4", "TTYPE1  = 'id'", "TFORM1  = 'K'", "TTYPE2  = 'ra'", "TFORM2  = '1D'", "TUNIT2  = 'deg'",
            "TTYPE3  = 'dec'", "TFORM3  = 'E'", "TTYPE4  = 'PHOT_G_MEAN_MAG'", "TFORM4  = 'I'", "TSCAL4  = 0.1",
        ]), "G"),
        (&fits_table("TABLE", b" 187.50 -20.25 12.5", &[
            "TFIELDS = 3", "TTYPE1  = 'RAJ2000'", "TFORM1  = 'F6.2'", "TBCOL1  = 2", "TTYPE2  = 'DEJ2000'",
            "TFORM2  = 'F6.2'", "TBCOL2  = 9", "TTYPE3  = 'VTmag'", "TFORM3  = 'F4.1'", "TBCOL3  = 16",
        ]), "VT"),
    ];
    for (bytes, band) in forms {
        let text = format!("{:.120}", String::from_utf8_lossy(bytes));
        let catalogue = opened(bytes).expect(&text);
        let [star] = catalogue.brightest(SkyCone::WHOLE_SKY, 9, Some(2026.0)).unwrap()[..] else {
            panic!("{text}")
        };
        assert!(DR2AS * sepp(&star.direction, &toward([187.5, -20.25])) < 1e-3, "{text}");
        assert_eq!((star.magnitude, catalogue.band().as_str()), (12.5, *band), "{text}");
    }
}

#[test]
fn a_table_that_could_be_misread_is_refused_with_the_cause() {
    let truncated = fits_table("BINTABLE", b"abc", &["TFIELDS = 1", "TFORM1  = 'D'"]);
    for (bytes, cause) in [
        (&b""[..], "it holds no table"),
        (b"l,b,mag\n1,2,3\n", "no columns such as ra and dec"),
        (b"ra,dec,flux\n100,2,3\n", "no column of magnitudes"),
        (b"ra,dec,mag\n", "no row with a place"),
        (b"ra,dec,mag\n100,2,3\n100,2\n", "in its row 2: it has 2 cells"),
        (b"ra,dec,mag\n100,2,bright\n", "in the column mag: bright is no number"),
        (b"ra,dec,mag\n100,200,3\n", "no place on the sky"),
        (b"ra,dec,mag\nfurlong,deg,mag\n100,2,3\n", "ra is in furlong"),
        (b"ra,dec,mag\n3.27,-0.35,9\n3.28,-0.36,9\n", "may be in radians"),
        (b"ra,dec,mag\n12.5,20,9\n12.57,21,9\n", "may be in hours"),
        (b"<?xml version", "VOTable"),
        (b"\xef\xbb\xbf<?xml version", "VOTable"),
        (&truncated, "no valid TFORM"),
    ] {
        let refusal = format!("{:#}", opened(bytes).unwrap_err());
        assert!(refusal.contains(cause), "{refusal}");
    }
}

/// Right ascensions, declinations and rising magnitudes.
fn random_stars(count: usize) -> Vec<[f64; 3]> {
    let mut random = Pcg64::seed_from_u64(1);
    let star = |rank| {
        [
            random.random_range(0.0..360.0),
            random.random_range(-1.0..1f64).asin().to_degrees(),
            20.0 * rank as f64 / count as f64,
        ]
    };
    (0..count).map(star).collect()
}

/// Compares cones about a pole, about 0 hours and of most of the sky with a plain search.
#[track_caller]
fn assert_finds(catalogue: &StarCatalogue, stars: &[[f64; 3]], arcseconds: f64) {
    for (centre, radius) in
        [(toward([30.0, -87.0]), 0.2), (toward([0.5, 55.0]), 0.15), (toward([200.0, 3.0]), 2.0)]
    {
        let inside = stars.iter().filter(|[ra, dec, _]| sepp(&toward([*ra, *dec]), &centre) < radius);
        let (expected, found) = (
            Vec::from_iter(inside.take(15)),
            catalogue.brightest(SkyCone { centre, radius }, 15, None).unwrap(),
        );
        assert!(found.len() == expected.len() && found.len() > 1);
        for (star, [ra, dec, magnitude]) in found.iter().zip(expected) {
            assert!(
                DR2AS * sepp(&star.direction, &toward([*ra, *dec])) < arcseconds
                    && (f64::from(star.magnitude) - magnitude).abs() < 1e-3
            );
        }
    }
}

#[test]
fn a_large_table_is_indexed_once_and_again_when_it_or_its_index_changes() {
    let (stars, folder) = (random_stars(10_000), tempfile::tempdir().unwrap());
    let rows = String::from_iter(
        stars.iter().map(|[ra, dec, magnitude]| format!("{ra},{dec},{magnitude},{:400}\n", "")),
    );
    let (path, cache) = (folder.path().join("stars.csv"), folder.path().join("cache"));
    let open = || StarCatalogue::open(&path, Some(&cache));
    fs::write(&path, format!("ra,dec,mag,note\n{rows}")).unwrap();
    assert_finds(&open().unwrap(), &stars, 1e-3);
    let index = fs::read_dir(&cache).unwrap().next().unwrap().unwrap().path();
    fs::write(&index, &fs::read(&index).unwrap()[..300_000]).unwrap();
    assert_finds(&open().unwrap(), &stars, 1e-3);
    // Rows that can't be read go unnoticed while the file keeps its size and time, so they are not read.
    let modified = path.metadata().unwrap().modified().unwrap();
    fs::write(&path, format!("ra,dec,mag,note\n{}", rows.replace('7', "x"))).unwrap();
    let set_time = |time| fs::File::options().write(true).open(&path).unwrap().set_modified(time).unwrap();
    set_time(modified);
    assert_finds(&open().unwrap(), &stars, 1e-3);
    set_time(std::time::UNIX_EPOCH);
    assert!(format!("{:#}", open().unwrap_err()).contains("is no number"));
}

#[test]
fn both_kinds_of_astaps_databases_are_read() {
    let fine = [1, 3, 9, 15, 21, 27, 33, 38, 43, 48, 52, 56, 60, 63, 65, 67, 68, 69];
    let fine_edges = Vec::from_iter((0..17).map(|ring| -87.428_571 + 5.142_857 * f64::from(ring)));
    let coarse_edges = [
        -85.232_244,
        -75.663_488,
        -65.992_866,
        -56.144_974,
        -46.031_631,
        -35.543_077,
        -24.533_481,
        -12.794_406,
    ];
    let kinds = [
        ("d05", "1476", 5, &fine[..], &fine_edges[..], "BP"),
        ("v05", "290", 6, &[1, 4, 8, 12, 16, 20, 24, 28, 32], &coarse_edges, "V"),
    ];
    // Magnitudes are stored in tenths.
    let mut stars = random_stars(20_000);
    stars.retain(|&[ra, dec, _]| dec < -75.0 || (45.0..65.0).contains(&dec) && !(15.0..345.0).contains(&ra));
    stars.truncate(230);
    (0..).zip(&mut stars).for_each(|(rank, star)| star[2] = 0.1 * f64::from(rank));
    for (name, extension, size, cells, edges, band) in kinds {
        let folder = tempfile::tempdir().unwrap();
        for &[ra, dec, magnitude] in &stars {
            let from_pole = edges.iter().filter(|&&edge| -dec.abs() > edge).count();
            let ring = if dec < 0.0 { from_pole + 1 } else { 2 * cells.len() - from_pole };
            let path = folder.path().join(format!(
                "{name}_{ring:02}{:02}.{extension}",
                (ra / 360.0 * f64::from(cells[from_pole])) as u32 + 1
            ));
            let mut bytes = fs::read(&path).unwrap_or_else(|_| [vec![b' '; 109], vec![size]].concat());
            let [[a, b, c, _], [low, middle, top, _]] = [ra / 360.0 * 16_777_215.0, dec / 90.0 * 8_388_607.0]
                .map(|steps| (steps.round() as i32).to_le_bytes());
            for record in
                [[255, 255, 255, top ^ 128, (10.0 * magnitude + 16.5) as u8, 0], [a, b, c, low, middle, 0]]
            {
                bytes.extend(&record[..size.into()]);
            }
            fs::write(path, bytes).unwrap();
        }
        let catalogue = StarCatalogue::open(folder.path(), None).unwrap();
        assert_eq!(catalogue.band().as_str(), band);
        assert_finds(&catalogue, &stars, 0.05);
    }
    let refusal = StarCatalogue::open(tempfile::tempdir().unwrap().path(), None).unwrap_err();
    assert!(format!("{refusal:#}").contains("none of ASTAP's"));
}

#[test]
fn the_embedded_stars_start_with_sirius_and_have_the_neighbours_that_a_search_gives() {
    let sirius = StarCatalogue::embedded().brightest(SkyCone::WHOLE_SKY, 1, None).unwrap()[0];
    assert!(DR2AS * sepp(&sirius.direction, &toward([101.2846, -16.7215])) < 1.0 && sirius.magnitude < -1.0);
    let StarPatterns { directions, neighbours } = StarPatterns::embedded();
    assert_eq!(nearest_brighter::<4>(&directions[..3000]), neighbours[..3000]);
}
