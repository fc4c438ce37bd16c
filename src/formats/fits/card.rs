//! One 80-character line of a header: parsed leniently, written strictly.

/// The longest string that fits between the quotes of a card.
const MAX_STRING: usize = 68;

/// A keyword with a value. Its text is all printable ASCII.
#[derive(Clone, Debug, PartialEq)]
pub struct FitsCard {
    pub keyword: String,
    /// Without quotes or padding.
    pub value: String,
    /// Whether the value is a string, and not a number or a logical.
    pub quoted: bool,
    pub comment: String,
}

impl FitsCard {
    pub fn bare(keyword: &str, value: impl ToString, comment: &str) -> Self {
        Self { keyword: keyword.into(), value: value.to_string(), quoted: false, comment: comment.into() }
    }

    pub fn string(keyword: &str, value: impl ToString, comment: &str) -> Self {
        Self { quoted: true, ..Self::bare(keyword, value, comment) }
    }

    /// `None` for a line with no value: commentary, padding or rubbish.
    pub fn parse(line: &[u8; 80]) -> Option<Self> {
        let line = line.map(|byte| match byte {
            b' '..=b'~' => byte,
            0..b' ' => b' ',
            _ => b'?',
        });
        let (keyword, rest) = str::from_utf8(&line).ok()?.split_at(8);
        let field = rest.strip_prefix('=')?.trim();
        let (value, comment) = match field.strip_prefix('\'') {
            Some(opened) => {
                let (value, rest) = split_string(opened);
                (value.trim().replace("''", "'"), rest.split_once('/').map_or("", |(_, comment)| comment))
            }
            None => {
                let (value, comment) = field.split_once('/').unwrap_or((field, ""));
                (value.trim().to_owned(), comment)
            }
        };
        let keyword = keyword.trim().to_ascii_uppercase();
        Some(Self { keyword, value, quoted: field.starts_with('\''), comment: comment.trim().into() })
    }

    /// The value as a finite number, even if it is in quotes or has Fortran's `D` for an exponent.
    pub fn number(&self) -> Option<f64> {
        let number = self.value.parse().or_else(|_| self.value.replace(['D', 'd'], "E").parse());
        number.ok().filter(|number: &f64| number.is_finite())
    }

    /// The card in the standard's fixed format, with its comment cut to fit; `None` if the value can't.
    pub fn to_line(&self) -> Option<[u8; 80]> {
        let Self { keyword, value, quoted, comment } = self;
        let field = match quoted {
            true => format!("{:<20}", format!("'{:<8}'", value.replace('\'', "''"))),
            false => format!("{:>20}", value.to_ascii_uppercase()),
        };
        let separator = if comment.is_empty() { "" } else { " / " };
        let text = format!("{keyword:<8}= {field}{separator}{comment}");
        let mut line = [b' '; 80];
        line.iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte);
        (field.len() <= MAX_STRING + 2).then_some(line)
    }
}

/// Splits at the closing quote, if there is one. Two quotes in a row stand for one in the string.
fn split_string(opened: &str) -> (&str, &str) {
    let mut searched = 0;
    while let Some(offset) = opened[searched..].find('\'') {
        let quote = searched + offset;
        if !opened[quote + 1..].starts_with('\'') {
            return (&opened[..quote], &opened[quote + 1..]);
        }
        searched = quote + 2;
    }
    (opened, "")
}
