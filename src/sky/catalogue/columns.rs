//! What a table's columns mean, by the names and units that the Gaia archive, VizieR and users give them.

use anyhow::{Context, Result, bail, ensure};

use super::table::StarTable;
use crate::core::photometry::Band;
use crate::formats::fits::{ColumnTitle, TableValue, sexagesimal};

/// The year to which all places are moved: that of Gaia DR3.
pub const EPOCH: f64 = 2016.0;
const MILLIARCSECONDS_PER_DEGREE: f64 = 3.6e6;

/// Names are compared in lower case, with letters and digits alone. A name may end in a unit.
const RA_NAMES: [&str; 3] = ["ra", "rightascension", "alpha"];
const DEC_NAMES: [&str; 4] = ["dec", "de", "declination", "delta"];
/// What may follow both, in order of preference, and whether that puts the places at the year 2000.
const SYSTEMS: [(&str, bool); 7] = [
    ("", false),
    ("icrs", false),
    ("j2016", false),
    ("j2000", true),
    ("2000", true),
    ("mdeg", true),
    ("mean", false),
];
const DEGREES_PER_UNIT: [(&[&str], f64); 5] = [
    (&["deg", "degs", "degree", "degrees", "dms"], 1.0),
    (&["h", "hr", "hrs", "hour", "hours", "hourangle", "hms"], 15.0),
    (&["rad", "radian", "radians"], 180.0 / std::f64::consts::PI),
    (&["arcsec"], 1.0 / 3600.0),
    (&["mas"], 1.0 / MILLIARCSECONDS_PER_DEGREE),
];
const MOTION_NAMES: [&[&str]; 2] = [&["pmra", "pmracosdec"], &["pmdec", "pmde"]];
const MILLIARCSECONDS_PER_UNIT: [(&[&str], f64); 2] = [
    (&["masyr", "masyr1", "masa", "masyear", "mas"], 1.0),
    (&["arcsecyr", "arcsecyr1", "arcseca", "arcsec"], 1e3),
];
/// Only the case of the first letter tells which band these are of.
const CASED_NAMES: [&str; 4] = ["g", "gmag", "r", "rmag"];
/// In order of preference.
const MAGNITUDES: [(&[&str], Band); 9] = [
    (&["photgmeanmag", "Gmag", "G"], Band::GaiaG),
    (&["vmag", "v", "magv"], Band::JohnsonV),
    (&["rmag", "r", "rmeanpsfmag", "magr"], Band::SloanR),
    (&["Rmag", "R"], Band::CousinsR),
    (&["vtmag", "vt"], Band::TychoV),
    (&["gmag", "g", "gmeanpsfmag", "magg"], Band::SloanG),
    (&["photrpmeanmag", "rpmag"], Band::GaiaRp),
    (&["photbpmeanmag", "bpmag"], Band::GaiaBp),
    (&["mag", "magnitude", "fmag", "hpmag"], Band::Unnamed),
];

/// A row of the table.
pub struct ListedStar {
    /// Right ascension and declination at [`EPOCH`], in degrees.
    pub angles: [f64; 2],
    /// Milliarcseconds a year, east and north.
    pub motion: [f64; 2],
    pub magnitude: f64,
}

/// A column's place, and the factor that its unit needs, if it states one.
#[derive(Clone, Copy)]
struct ScaledColumn {
    place: usize,
    factor: Option<f64>,
}

/// The columns that are used.
pub struct StarColumns {
    angles: [ScaledColumn; 2],
    motion: Option<[ScaledColumn; 2]>,
    magnitude: usize,
    pub band: Band,
    /// The year of the places: a column, or else one for all.
    epoch: (Option<usize>, f64),
}

impl StarColumns {
    pub fn of(titles: &[ColumnTitle]) -> Result<Self> {
        let listed =
            || format!("{:.200}", Vec::from_iter(titles.iter().map(|title| title.name.as_str())).join(", "));
        let mut place = None;
        for (system, is_at_2000) in SYSTEMS {
            let ra = find(titles, &RA_NAMES, system, &DEGREES_PER_UNIT)?;
            let dec = find(titles, &DEC_NAMES, system, &DEGREES_PER_UNIT)?;
            if let Some((ra, dec)) = ra.zip(dec) {
                place = Some(([ra, dec], is_at_2000));
                break;
            }
        }
        let (angles, is_at_2000) = place.with_context(|| {
            format!(
                "it has no columns such as ra and dec, or RAJ2000 and DEJ2000; its first line has {}",
                listed()
            )
        })?;
        let named = |names: &[&str]| {
            let is = |name: &&str, title: &ColumnTitle| {
                let own = plain(title.name.split(['(', '[']).next().unwrap_or_default());
                let has_case = CASED_NAMES.contains(&name.to_lowercase().as_str());
                own.eq_ignore_ascii_case(name) && (!has_case || own[..1] == name[..1])
            };
            names.iter().find_map(|name| titles.iter().position(|title| is(name, title)))
        };
        let (magnitude, band) =
            MAGNITUDES.iter().find_map(|&(names, band)| Some((named(names)?, band))).with_context(|| {
                format!(
                    "it has no column of magnitudes, such as phot_g_mean_mag, Gmag, Vmag or mag; it has {}",
                    listed()
                )
            })?;
        let [east, north] = MOTION_NAMES.map(|names| find(titles, names, "", &MILLIARCSECONDS_PER_UNIT));
        let is_gaia =
            matches!(band, Band::GaiaG | Band::GaiaBp | Band::GaiaRp) || named(&["sourceid"]).is_some();
        let epoch = match is_at_2000 {
            true => (None, 2000.0),
            false => (named(&["refepoch", "epoch"]), if is_gaia { EPOCH } else { 2000.0 }),
        };
        Ok(Self { angles, motion: east?.zip(north?).map(Into::into), magnitude, band, epoch })
    }

    /// Hands over every star that has a place and a magnitude.
    pub fn read_all(&self, table: &mut StarTable, mut take: impl FnMut(ListedStar)) -> Result<()> {
        let mut ranges = [[f64::INFINITY, f64::NEG_INFINITY]; 2];
        let mut is_bare = self.angles[0].factor.is_none();
        for row in 1u64.. {
            let in_row = || format!("in its row {row}");
            if !table.advance().with_context(in_row)? {
                break;
            }
            let Some((star, stated)) = self.star(table).with_context(in_row)? else { continue };
            is_bare &=
                !matches!(table.cell(self.angles[0].place), TableValue::Text(text) if is_sexagesimal(text));
            for ([low, high], angle) in ranges.iter_mut().zip(stated) {
                (*low, *high) = (low.min(angle), high.max(angle));
            }
            take(star);
        }
        ensure!(ranges[0][0].is_finite(), "it has no row with a place and a magnitude");
        if is_bare { ensure_degrees(ranges) } else { Ok(()) }
    }

    /// The row's star, and its place before it was moved.
    fn star(&self, table: &StarTable) -> Result<Option<(ListedStar, [f64; 2])>> {
        let in_column = |place: usize| move || format!("in the column {}", table.columns()[place].name);
        let number = |place| number_in(table.cell(place)).with_context(in_column(place));
        let scaled = |column: ScaledColumn| {
            Ok::<_, anyhow::Error>(number(column.place)?.map(|value| value * column.factor.unwrap_or(1.0)))
        };
        let angle = |column: ScaledColumn, usual_factor: f64| match table.cell(column.place) {
            TableValue::Text(text) if is_sexagesimal(text) => {
                let text = String::from_utf8_lossy(text.trim_ascii());
                let angle = sexagesimal(&text).with_context(|| format!("{text:.40} is no angle"));
                angle
                    .map(|angle| Some(angle * column.factor.unwrap_or(usual_factor)))
                    .with_context(in_column(column.place))
            }
            _ => scaled(column),
        };
        let (Some(ra), Some(dec), Some(magnitude)) =
            (angle(self.angles[0], 15.0)?, angle(self.angles[1], 1.0)?, number(self.magnitude)?)
        else {
            return Ok(None);
        };
        ensure!(
            ra.abs() <= 360.001 && dec.abs() <= 90.001,
            "RA {ra} and Dec {dec} are no place on the sky in degrees"
        );
        let motion = match self.motion {
            Some([east, north]) => [scaled(east)?, scaled(north)?].map(|part| part.unwrap_or(0.0)),
            None => [0.0; 2],
        };
        let epoch =
            self.epoch.0.map(number).transpose()?.flatten().filter(|year| (1900.0..2100.0).contains(year));
        let [east, north] =
            motion.map(|part| part * (EPOCH - epoch.unwrap_or(self.epoch.1)) / MILLIARCSECONDS_PER_DEGREE);
        let angles = [ra + east / dec.to_radians().cos().max(1e-6), (dec + north).clamp(-90.0, 90.0)];
        // Some catalogues mark an unknown magnitude with a number such as -99 or 99.
        Ok((-2.0..40.0).contains(&magnitude).then_some((ListedStar { angles, motion, magnitude }, [ra, dec])))
    }
}

/// The first column whose name is one of the `stems`, `system` and perhaps one of the `units`.
fn find(
    titles: &[ColumnTitle],
    stems: &[&str],
    system: &str,
    units: &[(&[&str], f64)],
) -> Result<Option<ScaledColumn>> {
    let factor_of =
        |unit: &str| units.iter().find(|(names, _)| names.contains(&unit)).map(|&(_, factor)| factor);
    for (place, title) in titles.iter().enumerate() {
        let (name, unit) = (plain(&title.name).to_lowercase(), plain(&title.unit).to_lowercase());
        let mut endings = stems.iter().filter_map(|stem| name.strip_prefix(stem)?.strip_prefix(system));
        let Some(ending) = endings.find(|ending| ending.is_empty() || factor_of(ending).is_some()) else {
            continue;
        };
        let factor = factor_of(&unit).or(factor_of(ending));
        ensure!(
            factor.is_some() || unit.is_empty(),
            "its column {} is in {}, which is not supported",
            title.name,
            title.unit
        );
        return Ok(Some(ScaledColumn { place, factor }));
    }
    Ok(None)
}

fn plain(text: &str) -> String {
    text.chars().filter(char::is_ascii_alphanumeric).collect()
}

fn is_sexagesimal(text: &[u8]) -> bool {
    let text = text.trim_ascii();
    text.iter().any(|byte| b" :hd".contains(byte)) && text.iter().any(u8::is_ascii_digit)
}

/// `None` if it is blank.
fn number_in(cell: TableValue) -> Result<Option<f64>> {
    let number = match cell {
        TableValue::Number(number) => number,
        TableValue::Text(bytes) => match String::from_utf8_lossy(bytes.trim_ascii()).as_ref() {
            "" | "-" | "--" | "null" | "NULL" | "None" | "NA" | "N/A" | "n/a" | "#N/A" => return Ok(None),
            // A spreadsheet may write a decimal comma.
            text => text
                .parse()
                .or_else(|_| text.replace(',', ".").parse())
                .ok()
                .with_context(|| format!("{text:.40} is no number"))?,
        },
    };
    Ok(Some(number).filter(|number| number.is_finite()))
}

/// Refuses angles that state no unit, if their ranges suggest another than degrees.
fn ensure_degrees([[west, east], [south, north]]: [[f64; 2]; 2]) -> Result<()> {
    /// A field is seldom so many times as high as it is wide.
    const MAX_ASPECT: f64 = 5.0;
    let nearest_equator = 0.0f64.clamp(south, north).to_radians();
    let is_narrow = MAX_ASPECT * (east - west) * nearest_equator.cos() < north - south;
    if west >= -3.15 && east <= 6.29 && south.abs().max(north.abs()) <= 1.571 {
        bail!("its angles may be in radians; name their columns ra_rad and dec_rad, or ra_deg and dec_deg");
    }
    let spans_a_day = west < 0.5 && east > 23.5;
    ensure!(
        !(west >= 0.0 && east <= 24.0 && (is_narrow || spans_a_day)),
        "its right ascensions may be in hours; name their column ra_hours, or ra_deg"
    );
    Ok(())
}
