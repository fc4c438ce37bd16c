//! The header of one header-and-data unit, and its 80-character cards: parsed leniently, written strictly.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

/// Headers and data are padded to a multiple of this many bytes.
pub const BLOCK: usize = 2880;
/// A block has 36 cards, so this is far more than any real header has.
const MAX_BLOCKS: usize = 4096;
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
    pub fn unquoted(keyword: &str, value: impl ToString, comment: &str) -> Self {
        Self { keyword: keyword.into(), value: value.to_string(), quoted: false, comment: comment.into() }
    }

    pub fn string(keyword: &str, value: impl ToString, comment: &str) -> Self {
        Self { quoted: true, ..Self::unquoted(keyword, value, comment) }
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
        line.iter_mut().zip(text.bytes()).for_each(|(column, byte)| *column = byte);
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

/// A header's cards that have values. Of two with the same keyword, the first counts.
#[derive(Debug, Default)]
pub struct FitsHeader {
    cards: Vec<FitsCard>,
    /// The `COMMENT` lines.
    comments: Vec<[u8; 80]>,
}

impl FitsHeader {
    /// Reads a header that opens with `first_keyword`. `None` if the file has ended.
    pub fn read(stream: &mut impl Read, first_keyword: &str) -> Result<Option<Self>> {
        let mut header = Self::default();
        let mut block = Vec::with_capacity(BLOCK);
        for index in 0..MAX_BLOCKS {
            block.clear();
            stream.take(BLOCK as u64).read_to_end(&mut block).context("can't read the FITS header")?;
            if index == 0 {
                if block.is_empty() {
                    return Ok(None);
                }
                ensure!(block.starts_with(first_keyword.as_bytes()), "not a FITS header: no {first_keyword}");
            }
            ensure!(block.len() == BLOCK, "truncated: the file ends in the FITS header");
            if header.take_lines(block.as_chunks().0.iter().copied()) {
                return Ok(Some(header));
            }
        }
        bail!("the FITS header has no END")
    }

    /// The header that these lines make, whatever their lengths.
    pub fn of_lines<'a>(lines: impl Iterator<Item = &'a [u8]>) -> Self {
        let padded =
            lines.map(|line| std::array::from_fn(|column| line.get(column).copied().unwrap_or(b' ')));
        let mut header = Self::default();
        header.take_lines(padded);
        header
    }

    /// Adds the lines up to `END`, and tells whether that was among them.
    fn take_lines(&mut self, lines: impl Iterator<Item = [u8; 80]>) -> bool {
        let mut lines = lines.peekable();
        while let Some(line) = lines.next() {
            if is_end(&line) {
                // ASTAP of 2022 leaves a header of placeholders just before the true one.
                if !lines.peek().is_some_and(|next| next.starts_with(b"SIMPLE  =")) {
                    return true;
                }
                *self = Self::default();
            } else if line.starts_with(b"COMMENT ") {
                self.comments.push(line);
            }
            self.cards.extend(FitsCard::parse(&line));
        }
        false
    }

    pub fn has_comment(&self, text: &str) -> bool {
        self.comments.iter().any(|line| String::from_utf8_lossy(line).contains(text))
    }

    pub fn retain(&mut self, keep: impl FnMut(&FitsCard) -> bool) {
        self.cards.retain(keep);
    }

    /// Falls back on the cards of `primary`.
    pub fn inherit(&mut self, primary: Self) {
        self.cards.extend(primary.cards);
    }

    pub fn cards(&self) -> &[FitsCard] {
        &self.cards
    }

    /// The card, unless its value is left empty.
    pub fn card(&self, keyword: &str) -> Option<&FitsCard> {
        self.cards.iter().find(|card| card.keyword == keyword && !card.value.is_empty())
    }

    pub fn text(&self, keyword: &str) -> Option<&str> {
        self.card(keyword).map(|card| card.value.as_str())
    }

    pub fn number(&self, keyword: &str) -> Option<f64> {
        self.card(keyword)?.number()
    }

    /// A whole number, even if written as `16.0`.
    pub fn integer(&self, keyword: &str) -> Option<i64> {
        let whole = || self.number(keyword).filter(|number| number.fract() == 0.0);
        self.text(keyword)?.parse().ok().or_else(|| Some(whole()? as i64))
    }

    /// Whether this is the header of a table that holds an image in compressed tiles.
    pub fn is_tiled(&self) -> bool {
        self.text("ZIMAGE") == Some("T")
    }

    /// The length of each axis of the image, columns first.
    pub fn image_axes(&self) -> Result<Vec<u64>> {
        self.axes(if self.is_tiled() { "ZNAXIS" } else { "NAXIS" })
    }

    /// The lengths that `keyword` counts, and that it gives with a number appended.
    pub fn axes(&self, keyword: &str) -> Result<Vec<u64>> {
        let count = self.count(keyword)?;
        ensure!(count <= 999, "the FITS header claims {count} axes");
        (1..=count).map(|axis| self.count(&format!("{keyword}{axis}"))).collect()
    }

    /// The distance from the end of this header to the next one.
    pub fn padded_data_bytes(&self) -> Result<u64> {
        Ok(self.data_bytes()?.checked_next_multiple_of(BLOCK as u64).unwrap_or(u64::MAX))
    }

    /// The length of the data that follow this header.
    pub fn data_bytes(&self) -> Result<u64> {
        let axes = self.axes("NAXIS")?;
        // Random groups are marked by a first axis of 0, which does not count.
        let axes = axes.get(usize::from(self.text("GROUPS") == Some("T"))..).unwrap_or_default();
        let Some(elements) = axes.iter().copied().reduce(u64::saturating_mul) else { return Ok(0) };
        let bits = self.integer("BITPIX").context("the FITS header has no valid BITPIX")?;
        Ok(elements
            .saturating_add(self.count("PCOUNT").unwrap_or(0))
            .saturating_mul(self.count("GCOUNT").unwrap_or(1))
            .saturating_mul(bits.unsigned_abs() / 8))
    }

    /// A whole number that must be there, and not negative.
    pub fn count(&self, keyword: &str) -> Result<u64> {
        let count = self.integer(keyword).and_then(|number| number.try_into().ok());
        count.with_context(|| format!("the FITS header has no valid {keyword}"))
    }
}

fn is_end(line: &[u8; 80]) -> bool {
    line.starts_with(b"END") && line[3..9].iter().all(|&byte| byte <= b' ')
}

/// A keyword without the numbers at its end.
pub fn keyword_stem(keyword: &str) -> &str {
    keyword.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '_')
}
