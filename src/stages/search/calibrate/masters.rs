//! Combines calibration frames into masters, when a light first needs them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use rayon::prelude::*;
use tracing::{info, warn};

use super::scale::ValueScale;
use super::sets::{CalibrationFile, CalibrationSets, CaptureSettings, MIN_MEDIAN_FRAMES, MasterRole};
use crate::core::frame::Shape;
use crate::core::statistics::{quantile, sampled};
use crate::sources;
use crate::stages::common::image_view::median;

/// The most calibration frames in memory at once. A larger set is the mean of its groups' medians.
const GROUP_FRAMES: usize = 15;
/// A pixel that gets less than this share of the usual light is dead or in shadow.
const MIN_RESPONSE: f32 = 0.05;
/// How many pixels are sampled for a whole image's median.
const MEDIAN_SAMPLES: usize = 100_000;

/// The master dark and flat with which a frame is corrected.
#[derive(Debug)]
pub struct MasterFrames {
    /// The size of both images.
    shape: Shape,
    /// The master dark, in input units.
    pub(super) dark: Vec<f32>,
    /// That of the dark's files, if there are any.
    pub(super) stored_scale: Option<ValueScale>,
    /// The master flat, with a median of 1. It is blank where a pixel is masked.
    pub(super) response: Vec<f32>,
}

impl MasterFrames {
    /// Fails unless they are for frames of this shape.
    pub fn ensure_shape(&self, input: Shape) -> Result<()> {
        ensure!(self.shape == input, "the calibration files are {}, but the frames are {input}", self.shape);
        Ok(())
    }

    /// Corrects the pixels of a frame of their shape, from the one with the index `first` on.
    pub fn correct_from(&self, first: usize, pixels: &mut [f32]) {
        let masters = self.dark[first..].iter().zip(&self.response[first..]);
        pixels
            .iter_mut()
            .zip(masters)
            .for_each(|(value, (dark, response))| *value = (*value - dark) / response);
    }

    fn scaled(&self, factor: f32) -> Self {
        info!(
            "only one of the master dark and the frames runs from 0 to 1, so the dark is multiplied by {factor}"
        );
        let dark = self.dark.iter().map(|value| factor * value).collect();
        Self { dark, response: self.response.clone(), ..*self }
    }

    /// The calibrated value that the raw value `largest` exceeds on nine tenths of the sensor.
    pub fn calibrated_limit(&self, largest: f32) -> f32 {
        let pixels = sampled(self.dark.iter().zip(&self.response), MEDIAN_SAMPLES);
        quantile(pixels.map(|(dark, response)| (largest - dark) / response), 0.1).unwrap_or(largest)
    }
}

/// The indices of a set of darks and of a set of flats.
type SetChoice = [usize; 2];

/// The calibration files that a stage names, and the masters made of them so far.
#[derive(Debug)]
pub struct CalibrationLibrary {
    source: sources::Config,
    /// One for each option that is set.
    options: Vec<CalibrationSets>,
    /// By their sets and the bits of the dark's factor.
    masters: Mutex<BTreeMap<(SetChoice, u32), Arc<MasterFrames>>>,
}

impl PartialEq for CalibrationLibrary {
    fn eq(&self, other: &Self) -> bool {
        self.options == other.options
    }
}

impl CalibrationLibrary {
    /// Reads the headers at each path. Where they leave no choice, it makes the masters at once.
    pub fn open(paths: &[(MasterRole, &PathBuf)], source: &sources::Config) -> Result<Self> {
        let list = |&(role, path): &(_, &PathBuf)| {
            CalibrationSets::list(role, path, source).with_context(|| refusal(role, path))
        };
        let options = paths.iter().map(list).collect::<Result<_>>()?;
        let library = Self { source: source.clone(), options, masters: Mutex::default() };
        library.only_masters()?;
        Ok(library)
    }

    /// The masters, if the files can make no others.
    pub fn only_masters(&self) -> Result<Option<Arc<MasterFrames>>> {
        let mut chosen_among =
            [MasterRole::Dark, MasterRole::Flat].into_iter().filter_map(|role| self.sets(role));
        chosen_among.all(|option| option.sets.len() == 1).then(|| self.masters_of([0, 0], 1.0)).transpose()
    }

    /// The masters for a light that was taken with these `settings`, with the dark multiplied by `scale`.
    pub fn masters_for(&self, settings: &CaptureSettings, scale: f32) -> Result<Arc<MasterFrames>> {
        let choose = |role| self.sets(role).map_or(Ok(0), |option| option.choose(settings));
        self.masters_of([choose(MasterRole::Dark)?, choose(MasterRole::Flat)?], scale)
    }

    /// Fails if the file `light` would itself be part of a master.
    pub fn ensure_apart_from(&self, light: &Path) -> Result<()> {
        match self.options.iter().find(|option| option.takes_for_its_own(light)) {
            Some(option) => Err(anyhow!(
                "calibrate.{} names the input's own frames, and none of them says that it is not a light",
                option.role.key()
            )),
            None => Ok(()),
        }
    }

    fn sets(&self, role: MasterRole) -> Option<&CalibrationSets> {
        self.options.iter().find(|option| option.role == role)
    }

    fn masters_of(&self, choice: SetChoice, scale: f32) -> Result<Arc<MasterFrames>> {
        let key = (choice, scale.to_bits());
        if let Some(masters) = self.masters.lock().get(&key) {
            return Ok(Arc::clone(masters));
        }
        // The lock is not held meanwhile, since a thread that waits for its pool may take up another run's work.
        let masters =
            if scale == 1.0 { self.combine(choice)? } else { self.masters_of(choice, 1.0)?.scaled(scale) };
        Ok(Arc::clone(self.masters.lock().entry(key).or_insert(Arc::new(masters))))
    }

    fn combine(&self, [dark, flat]: SetChoice) -> Result<MasterFrames> {
        let mut reader = CalibrationReader { source: &self.source, shape: None };
        let mut master_of =
            |role, set| self.sets(role).map(|option| reader.master(option, set, |_, _| Ok(()))).transpose();
        let (dark, mask) = (master_of(MasterRole::Dark, dark)?, master_of(MasterRole::Mask, 0)?);
        let flat = self
            .sets(MasterRole::Flat)
            .map(|flats| self.master_flat(&mut reader, flats, flat))
            .transpose()?;
        let shape = reader.shape.context("there are no calibration files")?;

        let mut response = flat.unwrap_or_else(|| vec![1.0; shape.pixels()]);
        for (pixel, response) in response.iter_mut().enumerate() {
            if *response < MIN_RESPONSE || mask.as_ref().is_some_and(|mask| mask[pixel] != 0.0) {
                *response = f32::NAN;
            }
        }
        ensure!(
            response.iter().any(|response| !response.is_nan()),
            "the mask leaves no pixel; it must be 0 where pixels are good"
        );
        let stored_scale = dark.as_deref().map(ValueScale::of_master);
        Ok(MasterFrames {
            shape,
            stored_scale,
            dark: dark.unwrap_or_else(|| vec![0.0; shape.pixels()]),
            response,
        })
    }

    /// Twilight flats differ in their exposures, so each has the flat dark that fits it.
    fn master_flat(
        &self,
        reader: &mut CalibrationReader,
        flats: &CalibrationSets,
        set: usize,
    ) -> Result<Vec<f32>> {
        let (flat_darks, mut darks) = (self.sets(MasterRole::FlatDark), BTreeMap::new());
        if let Some(flat_darks) = flat_darks {
            for file in &flats.sets[set].files {
                if let Entry::Vacant(entry) = darks.entry(flat_darks.choose(&file.settings)?) {
                    let master = reader.master(flat_darks, *entry.key(), |_, _| Ok(()))?;
                    entry.insert((ValueScale::of_master(&master), master));
                }
            }
        }
        reader.master(flats, set, |file, flat| {
            if let Some(flat_darks) = flat_darks {
                let (scale, dark) = &darks[&flat_darks.choose(&file.settings)?];
                let factor = scale.factor_for(ValueScale::of_master(flat));
                flat.iter_mut().zip(dark).for_each(|(value, dark)| *value -= factor * dark);
            }
            let level = median(sampled(flat.iter().copied(), MEDIAN_SAMPLES));
            ensure!(level > 0.0, "a flat's median is {level}, so it holds no light");
            flat.iter_mut().for_each(|value| *value /= level);
            Ok(())
        })
    }
}

fn refusal(role: MasterRole, path: &Path) -> String {
    format!("can't use {} = {path:?}", role.key())
}

/// Reads sets of frames that must all have one shape.
struct CalibrationReader<'a> {
    source: &'a sources::Config,
    shape: Option<Shape>,
}

impl CalibrationReader<'_> {
    /// Combines the frames of one `set` of an `option`, each changed by `prepare` first, and logs their files.
    fn master(
        &mut self,
        option: &CalibrationSets,
        set: usize,
        prepare: impl Fn(&CalibrationFile, &mut [f32]) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let CalibrationSets { role, path, sets, listed } = option;
        let (master, used) = self.combine(&sets[set].files, prepare).with_context(|| refusal(*role, path))?;
        let mut names = Vec::from_iter(
            used.iter().map(|file| file.path.file_name().unwrap_or_default().to_string_lossy()),
        );
        names.dedup();
        let (key, place, count) = (role.key(), path.display(), names.len());
        match path.is_file() {
            true => info!("the master {key} is {place}"),
            false => info!(
                "the master {key} is made of {}, {count} of the {listed} files in {place}: {}",
                sets[set],
                names.join(", ")
            ),
        }
        Ok(master)
    }

    /// The master, and the file of each frame in it.
    fn combine<'f>(
        &mut self,
        files: &'f [CalibrationFile],
        prepare: impl Fn(&CalibrationFile, &mut [f32]) -> Result<()>,
    ) -> Result<(Vec<f32>, Vec<&'f CalibrationFile>)> {
        let mut frames = self.usable_frames(files)?.peekable();
        let (mut master, mut used) = (Vec::new(), Vec::new());
        while frames.peek().is_some() {
            let (files, mut group): (Vec<_>, Vec<_>) = frames.by_ref().take(GROUP_FRAMES).unzip();
            if !used.is_empty() && group.len() < MIN_MEDIAN_FRAMES {
                break;
            }
            files.iter().zip(&mut group).try_for_each(|(file, values)| prepare(file, values))?;
            used.extend(files);
            master.resize(group[0].len(), 0.0);
            let share = group.len() as f32 / used.len() as f32;
            let means = master.par_iter_mut().enumerate();
            means.for_each(|(pixel, mean)| *mean += share * (pixel_median(&group, pixel) - *mean));
        }
        Ok((master, used))
    }

    /// Returns the frames that can be read and have the set's usual shape. There is at least one.
    fn usable_frames<'f>(
        &mut self,
        files: &'f [CalibrationFile],
    ) -> Result<impl Iterator<Item = (&'f CalibrationFile, Vec<f32>)> + use<'f>> {
        let source = self.source.clone();
        let mut frames = files.iter().flat_map(move |file| {
            let (frames, cause) = match sources::read_all(&file.path, &source) {
                Ok(frames) => (Some(frames), None),
                Err(cause) => (None, Some(Err(cause))),
            };
            frames.into_iter().flatten().chain(cause).map(move |frame| (file, frame))
        });
        let first: Vec<_> = frames.by_ref().take(GROUP_FRAMES).collect();
        let shapes = || first.iter().filter_map(|(_, frame)| Some(frame.as_ref().ok()?.0));
        let frequency = |&shape: &Shape| shapes().filter(|&other| other == shape).count();
        let Some(usual) = shapes().rev().max_by_key(frequency) else {
            let cause = first.into_iter().find_map(|(_, frame)| frame.err());
            return Err(cause.unwrap_or_else(|| anyhow!("it holds no frame")));
        };
        let expected = *self.shape.get_or_insert(usual);
        ensure!(usual == expected, "it has frames of {usual}, but other calibration frames are {expected}");
        Ok(first.into_iter().chain(frames).filter_map(move |(file, frame)| {
            let cause = match frame {
                Ok((shape, values)) if shape == usual => return Some((file, values)),
                Ok((shape, _)) => anyhow!("it is {shape}, and the others are {usual}"),
                Err(cause) => cause,
            };
            warn!("a frame of {} is left out of the master: {cause:#}", file.path.display());
            None
        }))
    }
}

/// The median of one pixel over a group of frames, ignoring blanks.
fn pixel_median(group: &[Vec<f32>], pixel: usize) -> f32 {
    let (mut values, mut known) = ([f32::NAN; GROUP_FRAMES], 0);
    for value in group.iter().map(|frame| frame[pixel]).filter(|value| !value.is_nan()) {
        values[known] = value;
        known += 1;
    }
    values[..known].sort_unstable_by(f32::total_cmp);
    values[known.saturating_sub(1) / 2].midpoint(values[known / 2])
}
