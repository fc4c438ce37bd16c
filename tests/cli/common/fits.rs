//! Just enough FITS to alter simulated frames and to read whitened ones, sharing no code with skysift.

use std::fs;
use std::path::Path;

const BLOCK: usize = 2880;
const CARD: usize = 80;

/// A frame in physical units, row after row.
#[derive(Clone)]
pub struct Image {
    pub width: usize,
    pub height: usize,
    pub pixels: Vec<f32>,
    /// `DATE-OBS`, without its quotes.
    pub date: Option<String>,
}

impl Image {
    pub fn filled(width: usize, height: usize, value: f32) -> Self {
        Self { width, height, pixels: vec![value; width * height], date: None }
    }

    /// Reads a whole file of 16-bit integers or 32-bit floats.
    pub fn read(path: impl AsRef<Path>) -> Self {
        let bytes = fs::read(&path).unwrap();
        let cards = bytes.chunks(CARD).map(|card| str::from_utf8(card).unwrap());
        let cards: Vec<&str> = cards.take_while(|card| card.trim() != "END").collect();
        let text = |key: &str| {
            let card = cards.iter().find(|card| card[..8].trim() == key)?;
            card[10..].split('/').next().map(|value| value.trim_matches([' ', '\'']))
        };
        let number = |key| text(key).map_or(0.0, |value| value.parse::<f32>().unwrap());
        let (width, height, zero) = (number("NAXIS1") as usize, number("NAXIS2") as usize, number("BZERO"));
        let data = &bytes[((cards.len() + 1) * CARD).next_multiple_of(BLOCK)..];
        let pixels: Vec<f32> = match text("BITPIX") {
            Some("16") => {
                data.as_chunks().0.iter().map(|&pair| f32::from(i16::from_be_bytes(pair)) + zero).collect()
            }
            Some("-32") => data.as_chunks().0.iter().copied().map(f32::from_be_bytes).collect(),
            other => panic!("{} has BITPIX {other:?}", path.as_ref().display()),
        };
        let date = text("DATE-OBS").map(str::to_owned);
        Self { width, height, pixels: pixels[..width * height].to_vec(), date }
    }

    /// Writes 32-bit floats.
    pub fn write(&self, path: impl AsRef<Path>) {
        let mut bytes = header(self.width, self.height, self.date.as_deref());
        bytes.extend(self.pixels.iter().flat_map(|pixel| pixel.to_be_bytes()));
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        fs::write(path, bytes).unwrap();
    }

    /// The top left corner.
    pub fn cropped(&self, width: usize, height: usize) -> Self {
        let rows = self.pixels.chunks(self.width).take(height);
        let pixels = rows.flat_map(|row| &row[..width]).copied().collect();
        Self { width, height, pixels, date: self.date.clone() }
    }

    pub fn mapped(&self, change: impl Fn(f32) -> f32) -> Self {
        Self { pixels: self.pixels.iter().copied().map(change).collect(), ..self.clone() }
    }

    /// The square of pixels within `reach` of one that is at least that far from every edge.
    pub fn around(&self, x: usize, y: usize, reach: usize) -> impl Iterator<Item = f32> {
        (y - reach..=y + reach)
            .flat_map(move |row| &self.pixels[row * self.width..][x - reach..=x + reach])
            .copied()
    }
}

/// The header of an image of 32-bit floats.
pub fn header(width: usize, height: usize, date: Option<&str>) -> Vec<u8> {
    let (width, height, date) = (width.to_string(), height.to_string(), date.map(|date| format!("'{date}'")));
    let mut cards =
        vec![("SIMPLE", "T"), ("BITPIX", "-32"), ("NAXIS", "2"), ("NAXIS1", &width), ("NAXIS2", &height)];
    cards.extend(date.as_deref().map(|date| ("DATE-OBS", date)));
    unit(&cards, &[])
}

/// A header of one block with these keywords and values, and then the data.
pub fn unit(cards: &[(&str, &str)], data: &[u8]) -> Vec<u8> {
    let cards = cards.iter().map(|(key, value)| format!("{key:<8}= {value:>20}"));
    let mut bytes = [&header_block(cards), data].concat();
    bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
    bytes
}

/// Changes the cards of a file whose header is one block.
pub fn edit_header(path: &Path, edit: impl FnOnce(&mut Vec<String>)) {
    let mut bytes = fs::read(path).unwrap();
    let cards = bytes[..BLOCK].chunks(CARD).map(|card| String::from_utf8(card.into()).unwrap());
    let mut cards = cards.take_while(|card| card.trim() != "END").collect();
    edit(&mut cards);
    bytes[..BLOCK].copy_from_slice(&header_block(cards));
    fs::write(path, bytes).unwrap();
}

fn header_block(cards: impl IntoIterator<Item = String>) -> Vec<u8> {
    let header: String = cards.into_iter().map(|card| format!("{card:<CARD$}")).collect();
    format!("{:<BLOCK$}", header + "END").into_bytes()
}
