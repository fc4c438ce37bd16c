//! Sorts the files of a calibration folder into sets, and chooses the set that fits a frame.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use tracing::warn;

use crate::formats::FrameKind::{self, Bias, Dark, Flat, FlatDark, Light};
use crate::formats::time::seconds_in;
use crate::formats::{ImageFile, split_image_name};
use crate::sources::{self, InputFiles, is_named_as_calibration};

/// The shares by which the exposures within a set may differ, and by which a frame's may differ from its set's.
const SAME_EXPOSURE: f64 = 0.01;
const FITTING_EXPOSURE: f64 = 0.05;
/// Seconds. A dark that is no longer than this holds only the bias.
const BIAS_EXPOSURE: f64 = 0.001;
/// Fewer frames have no median that would reject a cosmic ray.
pub const MIN_MEDIAN_FRAMES: usize = 3;

/// The option of `calibrate` that names the files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MasterRole {
    Dark,
    Flat,
    FlatDark,
    Mask,
}

impl MasterRole {
    pub fn key(self) -> &'static str {
        match self {
            Self::Dark => "dark",
            Self::Flat => "flat",
            Self::FlatDark => "flat_dark",
            Self::Mask => "mask",
        }
    }

    /// The kinds that it picks from among others, the best first.
    fn kinds(self) -> &'static [FrameKind] {
        match self {
            Self::Dark => &[Dark],
            Self::Flat => &[Flat],
            Self::FlatDark => &[FlatDark, Bias, Dark],
            Self::Mask => &[],
        }
    }

    /// Whether it also takes frames of this `kind` where there is nothing else.
    fn makes_do_with(self, kind: Option<FrameKind>) -> bool {
        kind.is_none() || self == Self::Dark && matches!(kind, Some(Bias | FlatDark))
    }
}

/// How a frame was taken, as far as that decides its masters.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CaptureSettings {
    /// Seconds.
    pub exposure: Option<f64>,
    pub filter: Option<String>,
}

/// What a file's header says of it, or else its name.
#[derive(Debug, PartialEq)]
pub struct CalibrationFile {
    pub path: PathBuf,
    pub settings: CaptureSettings,
    kind: Option<FrameKind>,
    is_master: bool,
}

impl CalibrationFile {
    fn read(path: &Path, source: &sources::Config) -> Result<Self> {
        let file = ImageFile::open(path, &source.options())
            .with_context(|| format!("can't read {}", path.display()))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let exposure = file.first_timing().exposure.or_else(|| exposure_in(&name));
        Ok(Self {
            path: path.into(),
            settings: CaptureSettings { exposure, filter: file.pointing().filter },
            kind: file.kind().or_else(|| kind_by_name(path)),
            is_master: file.is_master() || name.contains("master"),
        })
    }
}

fn kind_by_name(path: &Path) -> Option<FrameKind> {
    is_named_as_calibration(path).then_some(FrameKind::named_in(&path.file_name()?.to_string_lossy()))
}

/// The seconds in a name such as `dark_2.5s_001.tif`.
fn exposure_in(name: &str) -> Option<f64> {
    split_image_name(name)?.0.split(['_', '-', ' ']).find_map(|word| {
        let (number, unit) = word.split_at(word.find(char::is_alphabetic)?);
        Some(number.parse::<f64>().ok()? * seconds_in(unit).filter(|&seconds| seconds <= 60.0)?)
    })
}

/// The files that make one master.
#[derive(Debug, PartialEq)]
pub struct CalibrationSet {
    kind: Option<FrameKind>,
    /// What a frame must share with them. Whatever is `None` may be anything.
    needs: CaptureSettings,
    pub files: Vec<CalibrationFile>,
}

impl fmt::Display for CalibrationSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.kind.map_or("frames of no stated type", FrameKind::plural))?;
        self.needs.exposure.iter().try_for_each(|seconds| write!(formatter, " of {seconds} s"))?;
        self.needs.filter.iter().try_for_each(|filter| write!(formatter, " through the filter {filter}"))
    }
}

impl CalibrationSet {
    /// By what share its exposure differs from that of `frame`, or 0 for the same filter.
    /// `None` if either does not say.
    fn distance_to(&self, frame: &CaptureSettings) -> Option<f64> {
        match (self.needs.exposure, &self.needs.filter) {
            (Some(own), _) => {
                frame.exposure.map(|other| (own - other).abs() / own.max(other).max(BIAS_EXPOSURE))
            }
            (_, Some(own)) => {
                frame.filter.as_ref().map(|other| if own.eq_ignore_ascii_case(other) { 0.0 } else { 1.0 })
            }
            (None, None) => None,
        }
    }

    fn fits_any(&self) -> bool {
        self.needs == CaptureSettings::default()
    }

    /// Whether it has enough single frames to do without a master that another program has made and scaled.
    fn has_parts(&self) -> bool {
        self.files.iter().filter(|file| !file.is_master).count() >= MIN_MEDIAN_FRAMES
    }
}

/// The sets of the right type in the file, folder or glob that one option names.
#[derive(Debug, PartialEq)]
pub struct CalibrationSets {
    pub role: MasterRole,
    pub path: PathBuf,
    /// There is at least one.
    pub sets: Vec<CalibrationSet>,
    /// How many readable files there are, of any type.
    pub listed: usize,
}

impl CalibrationSets {
    /// Reads the headers. A single file is the user's own choice, and serves whatever it says.
    pub fn list(role: MasterRole, path: &Path, source: &sources::Config) -> Result<Self> {
        let files = readable_files(path, source)?;
        let listed = files.len();
        let sets = match path.is_file() || role == MasterRole::Mask {
            true => vec![CalibrationSet { kind: files[0].kind, needs: CaptureSettings::default(), files }],
            false => sorted_into_sets(role, of_the_right_type(role, files)?),
        };
        Ok(Self { role, path: path.into(), sets, listed })
    }

    /// The index of the set for a frame that was taken with these `settings`.
    pub fn choose(&self, settings: &CaptureSettings) -> Result<usize> {
        let distances =
            self.sets.iter().enumerate().filter_map(|(index, set)| Some((index, set.distance_to(settings)?)));
        let nearest = distances.min_by(|one, other| one.1.total_cmp(&other.1));
        let fitting = nearest.filter(|&(_, distance)| distance <= FITTING_EXPOSURE).map(|(index, _)| index);
        let only = (nearest.is_none() && self.sets.len() == 1).then_some(0);
        fitting
            .or_else(|| self.sets.iter().position(CalibrationSet::fits_any))
            .or(only)
            .ok_or_else(|| self.misfit(settings))
    }

    fn misfit(&self, settings: &CaptureSettings) -> anyhow::Error {
        let frames = if self.role == MasterRole::FlatDark { "flats" } else { "frames" };
        let problem = match (self.role, settings.exposure, &settings.filter) {
            (MasterRole::Flat, _, Some(filter)) => format!("were taken through the filter {filter}"),
            (MasterRole::Flat, _, None) => "name no filter".into(),
            (_, Some(seconds), _) => format!("were exposed for {seconds} s"),
            (MasterRole::Dark, None, _) => "state no exposure, which `source.exposure` can give".into(),
            (_, None, _) => "state no exposure".into(),
        };
        let sets = Vec::from_iter(self.sets.iter().map(ToString::to_string)).join(", ");
        anyhow!(
            "calibrate.{} holds {sets}, but the {frames} {problem}; add some that fit, or name one file to use it as it is",
            self.role.key()
        )
    }

    /// Whether `light` would be combined into a master, because nothing says what the folder's files are.
    pub fn takes_for_its_own(&self, light: &Path) -> bool {
        let light = sources::canonical_path(light);
        let mut files = self.sets.iter().filter(|set| set.kind.is_none()).flat_map(|set| &set.files);
        !self.path.is_file() && files.any(|file| sources::canonical_path(&file.path) == light)
    }
}

/// There is at least one.
fn readable_files(path: &Path, source: &sources::Config) -> Result<Vec<CalibrationFile>> {
    let source =
        sources::Config { lights_only: false, time_in_name: false, time_keyword: None, ..source.clone() };
    let (mut files, mut causes) = (Vec::new(), Vec::new());
    for path in InputFiles::list(path, &source)?.paths() {
        match CalibrationFile::read(path, &source) {
            Ok(file) => files.push(file),
            Err(cause) => causes.push(cause),
        }
    }
    if files.is_empty() {
        return Err(causes.swap_remove(0));
    }
    causes.iter().for_each(|cause| warn!("a file is left out of the master: {cause:#}"));
    Ok(files)
}

fn of_the_right_type(role: MasterRole, mut files: Vec<CalibrationFile>) -> Result<Vec<CalibrationFile>> {
    let is_wanted = |kind: Option<FrameKind>| kind.is_some_and(|kind| role.kinds().contains(&kind));
    if !files.iter().any(|file| is_wanted(file.kind)) {
        // Darks and flats are often taken with the capture program set to lights.
        let lights = files.iter_mut().filter(|file| file.kind == Some(Light));
        lights.for_each(|file| file.kind = kind_by_name(&file.path).or(file.kind));
    }
    if files.iter().any(|file| is_wanted(file.kind)) {
        files.retain(|file| is_wanted(file.kind));
    } else if !files.iter().all(|file| file.kind == files[0].kind && role.makes_do_with(file.kind)) {
        let mut found = Vec::from_iter(
            files.iter().map(|file| file.kind.map_or("frames of no stated type", FrameKind::plural)),
        );
        found.sort_unstable();
        found.dedup();
        bail!("it holds no {}, only {}", role.kinds()[0].plural(), found.join(", "));
    }
    Ok(files)
}

fn sorted_into_sets(role: MasterRole, files: Vec<CalibrationFile>) -> Vec<CalibrationSet> {
    let mut sets: Vec<CalibrationSet> = Vec::new();
    for file in files {
        let CaptureSettings { exposure, filter } = file.settings.clone();
        let needs = match role {
            MasterRole::Flat => CaptureSettings { exposure: None, filter },
            _ if file.kind == Some(Bias) => CaptureSettings::default(),
            MasterRole::FlatDark if exposure <= Some(BIAS_EXPOSURE) => CaptureSettings::default(),
            _ => CaptureSettings { exposure, filter: None },
        };
        let is_alike = |set: &&mut CalibrationSet| {
            set.kind == file.kind
                && (set.needs == needs || set.distance_to(&needs).is_some_and(|share| share <= SAME_EXPOSURE))
        };
        match sets.iter_mut().find(is_alike) {
            Some(set) => set.files.push(file),
            None => sets.push(CalibrationSet { kind: file.kind, needs, files: vec![file] }),
        }
    }
    // Nothing says what lies in a plain folder, so it may well be biases.
    if let (MasterRole::FlatDark, [CalibrationSet { kind: None, needs, .. }]) = (role, &mut sets[..]) {
        needs.exposure = None;
    }
    keep_masters_or_parts(&mut sets);
    sets.sort_by_key(|set| role.kinds().iter().position(|&kind| Some(kind) == set.kind));
    sets
}

/// Leaves no master beside the frames that it may have been made of.
fn keep_masters_or_parts(sets: &mut Vec<CalibrationSet>) {
    let with_parts = Vec::from_iter(sets.iter().filter(|set| set.has_parts()).map(|set| set.kind));
    for set in &mut *sets {
        // A master that has lost its exposure or its filter would otherwise serve frames of any.
        if set.has_parts() || set.fits_any() && with_parts.contains(&set.kind) {
            set.files.retain(|file| !file.is_master);
        } else if set.files.iter().any(|file| file.is_master) {
            set.files.retain(|file| file.is_master);
        }
    }
    sets.retain(|set| !set.files.is_empty());
}
