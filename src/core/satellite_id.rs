//! The short forms in which TLEs and IOD write a satellite's catalogue number and a year.

/// What stands for the ten-thousands of a number in Alpha-5.
const ALPHA_5: &str = "0123456789ABCDEFGHJKLMNPQRSTUVWXYZ";
const FIRST_LAUNCH_YEAR: i16 = 1957;

/// A catalogue number in five characters, if it fits them.
pub fn to_alpha_5(number: u32) -> Option<String> {
    Some(format!("{}{:04}", ALPHA_5.chars().nth(number as usize / 10_000)?, number % 10_000))
}

/// A catalogue number in digits or in Alpha-5.
pub fn parse_catalogue_number(text: &str) -> Option<u32> {
    let alpha_5 = || {
        let (letter, digits) = text.split_at_checked(1).filter(|(_, digits)| digits.len() == 4)?;
        Some(ALPHA_5.find(&letter.to_uppercase())? as u32 * 10_000 + digits.parse::<u32>().ok()?)
    };
    text.parse().ok().or_else(alpha_5)
}

/// A year of the space age, from its last two digits or from all four.
pub fn parse_year(digits: &str) -> Option<i16> {
    let year = digits.trim().parse().ok().filter(|&year: &i16| year >= 0)?;
    Some(if year < 100 { FIRST_LAUNCH_YEAR + (year + 2000 - FIRST_LAUNCH_YEAR) % 100 } else { year })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_forms_are_read_as_they_are_written() {
        for (number, text) in [(5, "00005"), (100_000, "A0000"), (182_931, "J2931"), (339_999, "Z9999")] {
            assert_eq!(
                (to_alpha_5(number).as_deref(), parse_catalogue_number(text)),
                (Some(text), Some(number))
            );
        }
        assert_eq!((to_alpha_5(340_000), parse_catalogue_number("I0001")), (None, None));
        assert_eq!(["57", "56", " 5", "1998"].map(parse_year), [1957, 2056, 2005, 1998].map(Some));
    }
}
