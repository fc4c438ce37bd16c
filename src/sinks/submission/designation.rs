//! The designation under which a track is submitted: from the name that the observer typed, or else from its orbit.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::observation::{ObservedTrack, TrackNotice};
use crate::core::identity::{KnownObject, ObjectKind};
use crate::core::satellite_id::{parse_catalogue_number, parse_year};
use crate::orbits::unpacked_designation;

/// Matches the whole of a text, in either case.
macro_rules! captures {
    ($pattern:literal, $text:expr) => {{
        static PATTERN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(concat!("(?i)^(?:", $pattern, ")$")).expect("the pattern is valid"));
        PATTERN.captures($text)
    }};
}

/// An asteroid's or a comet's, as ADES tells them apart.
#[derive(Debug, PartialEq)]
pub enum MinorBodyId {
    /// As in "5945" or "12P".
    Permanent(String),
    /// As in "2024 YR4" or "C/2021 A1".
    Provisional(String),
    /// An observer's own, or one from the NEO Confirmation Page.
    Temporary(String),
}

#[derive(Debug, Default, PartialEq)]
pub struct SatelliteId {
    /// In the NORAD catalogue.
    pub number: Option<u32>,
    /// The international designator: the launch's year, and then its number and the piece, as in "067A".
    pub launch: Option<(i16, String)>,
}

impl MinorBodyId {
    pub fn of(track: &ObservedTrack, notify: &mut dyn FnMut(TrackNotice)) -> Option<Self> {
        let parsed = Self::parse(name_of(track, matched(track, ObjectKind::Asteroid))?);
        if parsed.is_none() {
            notify(TrackNotice::UnusableName(
                "5945, 2024 YR4, C/2021 A1, or a tag of up to 7 letters and digits",
            ));
        }
        parsed
    }

    fn parse(name: &str) -> Option<Self> {
        let name = &as_typed(name);
        let provisional =
            |parts: Captures| Self::Provisional(format!("{} {}", &parts[1], &parts[2]).to_uppercase());
        let permanent = |parts: Captures| Self::Permanent(parts[1].to_uppercase());
        if let Some(parts) = captures!(r"\(?(\d{4}|A[89]\d\d)[ _]*([A-HJ-Y][A-HJ-Z]\d*|P-L|T-[123])\)?", name)
            .or_else(|| captures!(r"([ACDPX]/\d{4}) *([A-Z]{1,2}\d*(?:-[A-Z])?)(?: *\(.*\)| +\D+)?", name))
        {
            return Some(provisional(parts));
        }
        // A bare number and two letters may be a mistyped provisional designation, so a name needs three.
        if let Some(parts) = captures!(r"\(0*([1-9]\d{0,7})\).*", name)
            .or_else(|| captures!(r"0*([1-9]\d{0,7})(?: +(?:[^\d ]\D{2,}|\(.*\)))?", name))
            .or_else(|| captures!(r"([1-9]\d{0,3}[PDI](?:-[A-Z]{1,2})?)(?:[/ ].*)?", name))
        {
            return Some(permanent(parts));
        }
        // A packed number, such as A0001, is more likely meant as a tag.
        if let Some(id) = unpacked_designation(name).filter(|id| id.contains(' ')) {
            return Some(Self::Provisional(id));
        }
        // The Minor Planet Center refuses a tag that looks like one of its own designations, packed or not.
        let is_reserved =
            captures!(r"[A-Z\d]\d{4}|\d+|\d{4}[A-Z]{2}\d*|[I-K]\d\d[A-Y]\w\d[A-Z]", name).is_some();
        captures!(r"[A-Z\d]{1,7}", name).filter(|_| !is_reserved).map(|_| Self::Temporary(name.to_owned()))
    }
}

impl SatelliteId {
    /// Neither part is there if the object is unknown.
    pub fn of(track: &ObservedTrack, notify: &mut dyn FnMut(TrackNotice)) -> Self {
        let object = matched(track, ObjectKind::Satellite);
        let Some(name) = name_of(track, object) else { return Self::default() };
        let Some(named) = Self::parse(name) else {
            notify(TrackNotice::UnusableName("25544 or 1998-067A"));
            return Self::default();
        };
        let listed = object.map(|object| Self {
            number: Self::parse(&object.id).and_then(|id| id.number),
            launch: object.cospar_id.as_deref().and_then(Self::parse).and_then(|id| id.launch),
        });
        // The orbit supplies the part that the name lacks, if they are of one object.
        let is_same = |listed: &Self| {
            (named.number.is_none() || named.number == listed.number)
                && (named.launch.is_none() || named.launch == listed.launch)
        };
        listed.filter(is_same).unwrap_or(named)
    }

    /// As in "1998-067A".
    pub fn international_designator(&self) -> Option<String> {
        self.launch.as_ref().map(|(year, piece)| format!("{year}-{piece}"))
    }

    /// The number, or else the designator.
    pub fn shortest(&self) -> Option<String> {
        self.number.map(|number| number.to_string()).or(self.international_designator())
    }

    fn parse(name: &str) -> Option<Self> {
        let name = &as_typed(name);
        let launch_of = |parts: &Captures| Some((parse_year(&parts["year"])?, parts["piece"].to_uppercase()));
        let launch_in = |text: &str| {
            launch_of(&captures!(
                r"\(?(?<year>(?:19|20)?\d\d)[- ]?(?<piece>\d{3}[A-Z]{1,3})\)?(?: .*)?",
                text
            )?)
        };
        if let Some(launch) = launch_in(name) {
            return Some(Self { number: None, launch: Some(launch) });
        }
        let parts = captures!(r"(?:NORAD *|#)?\(?(\d{1,9}|[A-Z]\d{4})\)?(?:[ ,/]+(.*))?", name)?;
        let launch = parts.get(2).and_then(|rest| launch_in(rest.as_str()));
        Some(Self { number: Some(parse_catalogue_number(&parts[1]).filter(|&number| number > 0)?), launch })
    }
}

/// One text for each object of a kind, however its name was typed.
pub fn designation_of(track: &ObservedTrack, kind: ObjectKind) -> Option<String> {
    use MinorBodyId::*;
    match kind {
        ObjectKind::Asteroid => {
            MinorBodyId::of(track, &mut drop).map(|(Permanent(id) | Provisional(id) | Temporary(id))| id)
        }
        ObjectKind::Satellite => SatelliteId::of(track, &mut drop).shortest(),
        _ => None,
    }
}

/// With a keyboard's spaces and hyphens in place of those that are pasted from a web page.
fn as_typed(name: &str) -> String {
    Vec::from_iter(name.split_whitespace())
        .join(" ")
        .replace(['\u{2010}', '\u{2011}', '\u{2013}', '\u{2212}'], "-")
}

/// The object whose orbit fits, if it is of this kind. A satellite's number is also some asteroid's.
fn matched(track: &ObservedTrack, kind: ObjectKind) -> Option<&KnownObject> {
    track.object.as_ref().filter(|object| object.kind == kind)
}

/// The observer's name for it, unless that is just the matched object's.
fn name_of<'a>(track: &'a ObservedTrack, object: Option<&'a KnownObject>) -> Option<&'a str> {
    let is_objects = |given: &str| {
        object.and_then(|object| object.name.as_deref()).is_some_and(|name| name.eq_ignore_ascii_case(given))
    };
    track.given_name.as_deref().filter(|given| !is_objects(given)).or(object.map(|object| object.id.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minor_bodys_name_is_read_as_it_is_typed() {
        let all_give = |names: &[&str], expected: Option<MinorBodyId>| {
            names.iter().for_each(|name| assert_eq!(MinorBodyId::parse(name), expected, "{name}"));
        };
        let [permanent, provisional, temporary] =
            [MinorBodyId::Permanent, MinorBodyId::Provisional, MinorBodyId::Temporary]
                .map(|variant| move |text: &str| Some(variant(text.into())));
        all_give(
            &["5945", "05945", "(5945)", "(5945) Roachapproach", "5945 Roachapproach"],
            permanent("5945"),
        );
        all_give(&["(5945) 1990 SQ28", "5945 (1990 SQ28)"], permanent("5945"));
        all_give(&["1981 Midas"], permanent("1981"));
        all_give(&["12P", "12p/Pons-Brooks"], permanent("12P"));
        all_give(&["2024 YR4", "2024YR4", "2024  yr4", "(2024 YR4)", "2024_YR4"], provisional("2024 YR4"));
        all_give(&["2024\u{a0}YR4", "K24Y04R"], provisional("2024 YR4"));
        all_give(&["2020 AB"], provisional("2020 AB"));
        all_give(&["2040 P-L"], provisional("2040 P-L"));
        all_give(&["C/2021 A1", "c/2021A1", "C/2021 A1 (Leonard)"], provisional("C/2021 A1"));
        all_give(&["P21vXy3"], temporary("P21vXy3"));
        all_give(&["2024 YI", "2024 YR 4", "k24y04r", "A0001", "0", "my faint one", "a|b", "5945?"], None);
    }

    #[test]
    fn a_satellites_name_overrules_its_orbit_or_is_completed_by_it() {
        let object = KnownObject {
            kind: ObjectKind::Satellite,
            id: "25544".into(),
            name: Some("ISS (ZARYA)".into()),
            cospar_id: Some("1998-067A".into()),
        };
        let id_for = |name: Option<&str>| {
            let (object, given_name) = (Some(object.clone()), name.map(str::to_owned));
            let (track, mut is_told) = (ObservedTrack { object, given_name, ..Default::default() }, false);
            let id = SatelliteId::of(&track, &mut |_| is_told = true);
            assert!(MinorBodyId::of(&ObservedTrack { given_name: None, ..track }, &mut drop).is_none());
            (id.number, id.international_designator(), is_told)
        };
        for name in ["25544", "NORAD 25544", "25544 ISS", "iss (zarya)", "1998-067A", "98067a", "98 067A"] {
            assert_eq!(id_for(Some(name)), id_for(None), "{name}");
        }
        assert_eq!(id_for(Some("25544\u{a0}1998\u{2011}067A")), id_for(None));
        assert_eq!(id_for(None), (Some(25544), Some("1998-067A".into()), false));
        assert_eq!(id_for(Some("20580")), (Some(20580), None, false));
        assert_eq!(id_for(Some("32378 07 060A")), (Some(32378), Some("2007-060A".into()), false));
        assert_eq!(id_for(Some("2007-060ab")), (None, Some("2007-060AB".into()), false));
        for name in ["182931", "J2931", "j2931", "NORAD J2931"] {
            assert_eq!(id_for(Some(name)), (Some(182_931), None, false), "{name}");
        }
        assert_eq!(id_for(Some("J2931 26 001ABC")), (Some(182_931), Some("2026-001ABC".into()), false));
        assert_eq!(
            ["Hubble", "I2931"].map(|name| id_for(Some(name))),
            [(None, None, true), (None, None, true)]
        );
    }
}
