//! The kinds of frames, and the words by which capture programs name them.

/// What a frame was taken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// The sky.
    Light,
    Dark,
    Bias,
    Flat,
    /// A dark as long as the flats.
    FlatDark,
}

impl FrameKind {
    /// The kind that a text such as `Dark Frame`, `DARKFLAT` or `master_bias_01` names. Any other is a light.
    pub fn named_in(text: &str) -> Self {
        let text = text.to_ascii_lowercase();
        let words = text.split(|letter: char| !letter.is_ascii_alphabetic()).filter(|word| !word.is_empty());
        let from_first = words.skip_while(|word| !is_calibration_word(word));
        let name: String = from_first.take_while(|word| is_calibration_word(word)).collect();
        match (name.contains("dark"), name.contains("flat")) {
            (true, true) => Self::FlatDark,
            (true, false) => Self::Dark,
            (false, true) => Self::Flat,
            (false, false) if name.is_empty() => Self::Light,
            (false, false) => Self::Bias,
        }
    }

    /// As messages call several of them.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Light => "lights",
            Self::Dark => "darks",
            Self::Bias => "biases",
            Self::Flat => "flats",
            Self::FlatDark => "flat darks",
        }
    }
}

/// Whether a word, such as `DARK`, `flats` or `MasterBias`, names a kind of calibration frame.
pub fn is_calibration_word(word: &str) -> bool {
    const KINDS: [&str; 9] =
        ["dark", "bias", "zero", "offset", "flat", "flatfield", "skyflat", "domeflat", "darkflat"];
    let word = word.to_ascii_lowercase();
    let word = word.trim_start_matches("master");
    KINDS.iter().any(|kind| matches!(word.strip_prefix(kind), Some("" | "s" | "es" | "dark" | "frame")))
}
