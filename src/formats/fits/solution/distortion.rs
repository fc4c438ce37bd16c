//! The cards of SIP and of TPV.

use anyhow::{Result, bail, ensure};

use super::number;
use crate::core::wcs::{Polynomial, PolynomialTerm};
use crate::formats::fits::carry::family;
use crate::formats::fits::header::FitsHeader;

/// Keywords of distortions that lie in tables or in records of their own, and of the Digitized Sky Survey's plates.
const UNSUPPORTED: [&str; 5] = ["CPDIS", "CQDIS", "D2IMDIS", "D2IMEXT", "AMDX"];
const HIGHEST_SIP_ORDER: f64 = 20.0;
const TPV_ORDER: u8 = 7;

/// One polynomial for each axis.
type PolynomialPair = [Polynomial; 2];

/// SIP, and TPV if that is there. A header with both states one distortion twice, and its projection decides.
pub fn read(
    header: &FitsHeader,
    projection: &str,
    dec_axis: usize,
) -> Result<(PolynomialPair, Option<PolynomialPair>)> {
    if let Some(card) = header.cards().iter().find(|card| UNSUPPORTED.contains(&family(&card.keyword))) {
        bail!("it has the distortion {}, and only SIP and TPV are supported", card.keyword);
    }
    // TAN has no parameters on this axis. SCAMP long wrote TPV under that name.
    let prefix = format!("PV{}_", dec_axis + 1);
    let has_tpv = header.cards().iter().any(|card| card.keyword.starts_with(&prefix));
    let has_sip = header.card("A_ORDER").or(header.card("B_ORDER")).is_some();
    if projection == "TPV" || has_tpv && !(has_sip && projection == "TAN-SIP") {
        ensure!(dec_axis == 1, "it has TPV with DEC as its first axis, which readers take in different ways");
        return Ok((PolynomialPair::default(), Some([tpv(header, 1)?, tpv(header, 2)?])));
    }
    Ok((if has_sip { [sip(header, 'A')?, sip(header, 'B')?] } else { PolynomialPair::default() }, None))
}

fn sip(header: &FitsHeader, letter: char) -> Result<Polynomial> {
    let order = number(header, &format!("{letter}_ORDER"))?;
    let Some(order) = order.filter(|order| (0.0..=HIGHEST_SIP_ORDER).contains(order)) else {
        bail!("it has no {letter}_ORDER from 0 to {HIGHEST_SIP_ORDER}");
    };
    let powers = (0..=order as u8).flat_map(of_degree);
    terms(header, powers.map(|powers| (format!("{letter}_{}_{}", powers[0], powers[1]), powers)))
}

/// TPV numbers its terms by degree, and ends each odd degree with that power of the radius.
fn tpv(header: &FitsHeader, axis: u8) -> Result<Polynomial> {
    let powers = (0..=TPV_ORDER)
        .flat_map(|degree| of_degree(degree).chain((degree % 2 == 1).then_some([0, 0, degree])));
    let mut found =
        terms(header, powers.enumerate().map(|(index, powers)| (format!("PV{axis}_{index}"), powers)))?;
    match number(header, &format!("PV{axis}_1"))? {
        Some(scale) => ensure!(scale != 0.0, "its PV{axis}_1 is 0, which leaves TPV no scale"),
        None => found.0.push(PolynomialTerm(1.0, [1, 0, 0])),
    }
    Ok(found)
}

fn of_degree(degree: u8) -> impl Iterator<Item = [u8; 3]> {
    (0..=degree).map(move |of_y| [degree - of_y, of_y, 0])
}

fn terms(header: &FitsHeader, cards: impl Iterator<Item = (String, [u8; 3])>) -> Result<Polynomial> {
    let term = |(keyword, powers): (String, _)| {
        Ok(number(header, &keyword)?.map(|value| PolynomialTerm(value, powers)))
    };
    cards.map(term).filter_map(Result::transpose).collect::<Result<_>>().map(Polynomial)
}
