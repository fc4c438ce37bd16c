//! The order in which files were taken.
//!
//! Their times decide, and names only where there are no times or they tie. But sorting would move a frame whose
//! stamp is wrong, or all those after the clock stepped back. So files that have an order of their own, as by a
//! counter, form a *series*, which stays in that order if it accounts for the stamps at least as well.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rayon::prelude::*;

use super::config::Config;
use super::timestamps::times_in_names;
use crate::core::cadence::Cadence;
use crate::formats::{FormatFidelity, ImageFile, split_image_name};

/// With fewer times than this, a series can't show that one of them is wrong.
const MIN_SERIES_TIMES: usize = 5;
/// A series is no evidence if its times fall at more than one step in this many, besides once.
const STEPS_PER_FALL: usize = 8;
/// A counter may skip this many values, for frames that were deleted, within one series.
const MAX_SKIPPED: u64 = 16;
/// Of an input of so many files with one counter, the headers of only one in [`SAMPLE_STEP`] are read at first.
const MIN_SAMPLED_FILES: usize = 4096;
/// A prime, so that the sample does not keep step with a cycle of filters.
const SAMPLE_STEP: usize = 31;
/// The formats that state no time of day, and so need not be opened.
const UNDATED: [&str; 5] = ["png", "jpg", "jpeg", "npy", "tif"];

/// Sorts `files`, which are relative to `root` and in natural order, as they were taken. It reads their headers.
pub fn sort_by_time(root: &Path, files: &mut Vec<PathBuf>, config: &Config) {
    let time_of = |file: &PathBuf| first_time(&root.join(file), config);
    if files.len() > 1 && !is_long_counted_series(files, time_of) {
        let stated: Vec<_> = files.par_iter().map(time_of).collect();
        let order = time_order(root, files, &stated, config);
        *files = order.into_iter().map(|place| std::mem::take(&mut files[place])).collect();
    }
}

/// Whether there are many `files`, one counter numbers them all, and a sample shows that it follows their times.
/// Such a series would keep its order whatever the few other stamps say, and reading them takes seconds.
fn is_long_counted_series(files: &[PathBuf], time_of: impl Fn(&PathBuf) -> Option<Timestamp> + Sync) -> bool {
    if files.len() < MIN_SAMPLED_FILES {
        return false;
    }
    let is_counted = files.par_windows(2).all(|pair| {
        let [earlier, later] = [&pair[0], &pair[1]].map(|file| NumberedName::of(file));
        let step =
            later.number(0).zip(earlier.number(0)).and_then(|(later, earlier)| later.checked_sub(earlier));
        (earlier.folder, earlier.without_last_number()) == (later.folder, later.without_last_number())
            && step.is_some_and(|step| (1..=MAX_SKIPPED + 1).contains(&step))
    });
    is_counted && {
        let sample = files.par_chunks(SAMPLE_STEP).flat_map_iter(|chunk| chunk.iter().take(2));
        let times: Option<Vec<_>> = sample.chain(files.last()).map(&time_of).collect();
        times.is_some_and(|times| times.is_sorted())
    }
}

/// The time that a file's header gives its first frame.
pub fn first_time(path: &Path, config: &Config) -> Option<Timestamp> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let is_undated = |(stem, fidelity): (&str, _)| {
        fidelity == FormatFidelity::Video
            || UNDATED.iter().any(|extension| name[stem.len() + 1..].starts_with(extension))
    };
    if split_image_name(&name).is_some_and(is_undated) {
        return None;
    }
    ImageFile::open(path, &config.options()).ok()?.first_timing().middle()
}

/// The places of `files` in the order of [`sort_by_time`], if their headers give the times `stated`.
pub fn time_order(
    root: &Path,
    files: &[PathBuf],
    stated: &[Option<Timestamp>],
    config: &Config,
) -> Vec<usize> {
    let named = times_in_names(files, config);
    let times: Vec<_> = stated.iter().zip(&named).map(|(stated, named)| stated.or(*named)).collect();
    let Some(&epoch) = times.iter().flatten().next() else { return (0..files.len()).collect() };
    let seconds = |time: Option<Timestamp>| Some(time?.duration_since(epoch).as_secs_f64());
    let times: Vec<_> = times.into_iter().map(seconds).collect();

    let names: Vec<_> = files.par_iter().map(|file| NumberedName::of(file)).collect();
    let (mut series, uncounted) = counted_series(&names, &times);
    let modified =
        |file: usize| Timestamp::try_from(root.join(&files[file]).metadata().ok()?.modified().ok()?).ok();
    series.extend(
        series_by_clock(&uncounted, &times, |file| seconds(named[file]))
            .or_else(|| series_by_clock(&uncounted, &times, |file| seconds(modified(file)))),
    );

    let mut keys: Vec<_> =
        (0..).zip(&times).map(|(file, time)| time.map(|time| SortKey::alone(file, time))).collect();
    for members in &series {
        let Some(rising) = rising_times(&Vec::from_iter(members.iter().map(|&file| times[file]))) else {
            continue;
        };
        for (position, (&file, &time)) in members.iter().zip(&rising).enumerate() {
            keys[file] = Some(SortKey { time, series: (rising[0], members[0]), position });
        }
    }
    // A file of which nothing is known stays behind the one that it follows by name.
    let mut last = SortKey::alone(0, f64::NEG_INFINITY);
    let keys = Vec::from_iter(keys.into_iter().map(|key| {
        last = key.unwrap_or(last);
        last
    }));
    let mut order: Vec<usize> = (0..files.len()).collect();
    order.sort_by(|&a, &b| keys[a].partial_cmp(&keys[b]).unwrap_or(a.cmp(&b)));
    order
}

/// What files are sorted by, field after field.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct SortKey {
    time: f64,
    /// The time and the place of its series' first file.
    series: (f64, usize),
    position: usize,
}

impl SortKey {
    fn alone(file: usize, time: f64) -> Self {
        Self { time, series: (time, file), position: 0 }
    }
}

/// A file's name without its extension, and where the numbers are in it.
struct NumberedName<'a> {
    folder: &'a Path,
    stem: String,
    /// From the last to the first.
    numbers: Vec<Range<usize>>,
}

impl<'a> NumberedName<'a> {
    fn of(file: &'a Path) -> Self {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let stem = split_image_name(&name).map_or(&*name, |(stem, _)| stem).to_owned();
        let (mut numbers, mut end) = (Vec::new(), stem.len());
        for run in stem.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).rev() {
            numbers.extend(run[0].is_ascii_digit().then(|| end - run.len()..end));
            end -= run.len();
        }
        Self { folder: file.parent().unwrap_or(file), stem, numbers }
    }

    /// The number that is so many `from_last`.
    fn number(&self, from_last: usize) -> Option<u64> {
        self.stem[self.numbers.get(from_last)?.clone()].parse().ok()
    }

    fn letters(&self) -> String {
        self.stem.replace(|letter: char| !letter.is_alphabetic(), "")
    }

    fn without_last_number(&self) -> String {
        let number = self.numbers.first().cloned().unwrap_or_default();
        [&self.stem[..number.start], &self.stem[number.end..]].join("#")
    }
}

/// The series that counters make, and the other files. One counter may run through a folder, or start anew for
/// each target or filter, or for each exposure too.
fn counted_series(names: &[NumberedName], times: &[Option<f64>]) -> (Vec<Vec<usize>>, Vec<usize>) {
    let letters = |file: usize| names[file].letters();
    let of_timed = LazyCell::new(|| {
        HashSet::<String>::from_iter((0..names.len()).filter(|&file| times[file].is_some()).map(letters))
    });
    // A file with no time and a name unlike the others' may fit the folder's counter by chance.
    let of_folder = |file: usize| {
        if times[file].is_some() || of_timed.contains(&letters(file)) { String::new() } else { letters(file) }
    };
    let kinds: [&dyn Fn(usize) -> String; 3] =
        [&of_folder, &letters, &|file| names[file].without_last_number()];
    let (mut series, mut rest) = (Vec::new(), Vec::from_iter(0..names.len()));
    for kind_of in kinds {
        let mut groups: HashMap<_, Vec<usize>> = HashMap::new();
        for file in rest.drain(..) {
            groups.entry((names[file].folder, kind_of(file))).or_default().push(file);
        }
        for group in groups.into_values() {
            let numbers = names[group[0]].numbers.len();
            match (0..numbers).find_map(|from_last| counted(&group, |file| names[file].number(from_last))) {
                Some(found) => series.extend(found),
                None => rest.extend(group),
            }
        }
    }
    rest.sort_unstable();
    (series, rest)
}

/// The `files` in the order of their `number`, if that counts them. Where it leaps, as at a rollover, a series ends.
fn counted(files: &[usize], number: impl Fn(usize) -> Option<u64>) -> Option<Vec<Vec<usize>>> {
    let mut counted: Vec<_> = files.iter().map(|&file| Some((number(file)?, file))).collect::<Option<_>>()?;
    counted.sort_unstable();
    let steps = || counted.array_windows().map(|[(earlier, _), (later, _)]| later - earlier);
    let is_counter =
        steps().all(|step| step > 0) && 2 * steps().filter(|&step| step == 1).count() >= files.len();
    let runs = counted.chunk_by(|(earlier, _), (later, _)| later - earlier <= MAX_SKIPPED + 1);
    is_counter.then(|| runs.map(|run| run.iter().map(|&(_, file)| file).collect()).collect())
}

/// The `files` in the order of a second `clock`, if that keeps step with their `times`. The modification times of
/// copies don't.
fn series_by_clock(
    files: &[usize],
    times: &[Option<f64>],
    clock: impl Fn(usize) -> Option<f64> + Sync,
) -> Option<Vec<usize>> {
    let mut read: Vec<_> = files.par_iter().map(|&file| Some((clock(file)?, file))).collect::<Option<_>>()?;
    read.sort_by(|(a, _), (b, _)| a.total_cmp(b));
    let agrees = |&&[(from, earlier), (to, later)]: &&[(f64, usize); 2]| {
        times[earlier].zip(times[later]).is_some_and(|(a, b)| ((b - a) - (to - from)).abs() < (b - a) / 2.0)
    };
    let keeps_step = 2 * read.array_windows().filter(agrees).count() > files.len();
    keeps_step.then(|| read.into_iter().map(|(_, file)| file).collect())
}

/// Times for a series' files that never fall, or `None` if its order is not that in which they were taken.
fn rising_times(times: &[Option<f64>]) -> Option<Vec<f64>> {
    let known: Vec<f64> = times.iter().copied().flatten().collect();
    let cadence = Cadence::of(&steps(&known))?;
    if !known.is_sorted() && !is_clock_at_fault(&known, cadence) {
        return None;
    }
    let mut sound = (0..known.len()).map(|place| Some(known[place]).filter(|_| !stands_out(&known, place)));
    let (mut last, mut correction) = (sound.clone().flatten().next()?, 0.0);
    let rising = times.iter().map(|time| {
        if let Some(time) = time.and_then(|_| sound.next()?) {
            if time + correction < last {
                correction = last + cadence.seconds - time;
            }
            last = last.max(time + correction);
        }
        last
    });
    Some(rising.collect())
}

/// Whether `times` are out of order because some are wrong, rather than because their files are.
fn is_clock_at_fault(times: &[f64], cadence: Cadence) -> bool {
    let falls = steps(times).iter().filter(|&&step| step < 0.0).count();
    if times.len() < MIN_SERIES_TIMES || falls > 1 + times.len() / STEPS_PER_FALL {
        return false;
    }
    // Stamps this coarse look regular in any order.
    if cadence.is_rounded && cadence.seconds < 2.0 {
        return true;
    }
    // Sorted into each other, the frames before and after a step back are half the cadence apart, or less.
    let slack = (cadence.seconds / 4.0).max(if cadence.is_rounded { 1.0 } else { 0.0 });
    let breaks =
        |times: &[f64]| steps(times).iter().filter(|&step| (step - cadence.seconds).abs() > slack).count();
    let mut sorted = times.to_vec();
    sorted.sort_by(f64::total_cmp);
    // One wrong stamp breaks two steps.
    let wrong = (1..times.len() - 1).filter(|&place| stands_out(times, place)).count();
    breaks(times).saturating_sub(wrong).max(1) <= breaks(&sorted)
}

/// Whether the time at `place` is out of order with its neighbours, while they are in order.
fn stands_out(times: &[f64], place: usize) -> bool {
    match (&times[..place], times[place], &times[place + 1..]) {
        ([.., before], time, [after, ..]) => before <= after && !(before..=after).contains(&&time),
        ([], time, [next, after, ..]) => time > *after && next <= after,
        _ => false,
    }
}

fn steps(times: &[f64]) -> Vec<f64> {
    times.array_windows().map(|[earlier, later]| later - earlier).collect()
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::sources::selection::natural_order;

    const FRAMES: usize = 24;

    /// Files that were taken in the order of their `name`s' arguments and stamped with `stamp` come out so.
    #[track_caller]
    fn assert_order(root: &Path, name: impl Fn(usize) -> String, stamp: impl Fn(usize) -> Option<f64>) {
        let mut frames = Vec::from_iter(0..FRAMES);
        frames.sort_by(|&a, &b| natural_order(name(a).as_ref(), name(b).as_ref()));
        let files = Vec::from_iter(frames.iter().map(|&frame| PathBuf::from(name(frame) + ".fits")));
        let time = |&frame: &usize| Timestamp::from_millisecond((1e3 * (1.7e9 + stamp(frame)?)) as i64).ok();
        let order = time_order(root, &files, &Vec::from_iter(frames.iter().map(time)), &Config::default());
        assert_eq!(Vec::from_iter(order.iter().map(|&place| frames[place])), Vec::from_iter(0..FRAMES));
    }

    fn nowhere() -> &'static Path {
        Path::new("missing")
    }

    const COUNTED: [fn(usize) -> String; 5] = [
        |frame| format!("f{frame}"),
        |frame| format!("Light_M31_-10.{}C_{frame:04}", frame * 7 % 3),
        |frame| format!("light_{}s_{frame:04}", [24, 8, 48][frame / 8]),
        |frame| format!("{}_{frame}_{}.5C", ["R", "V", "B"][frame % 3], 9 + frame % 2),
        |frame| format!("M31_{}_{}", ["V", "B"][frame / 12], frame % 12),
    ];

    #[test]
    fn times_decide_whatever_the_names() {
        let others: [fn(usize) -> String; 8] = [
            |frame| format!("IMG_{:04}", (9990 + frame) % 10_000),
            |frame| format!("ring_{}", (frame + 9) % FRAMES),
            |frame| format!("backward_{}", FRAMES - frame),
            |frame| format!("shuffled_{}", frame * 7 % FRAMES),
            |frame| format!("swapped_{}", if frame / 2 == 4 { frame ^ 1 } else { frame }),
            |frame| format!("{}_{}", ["R", "V", "B"][frame % 3], frame / 3),
            |frame| format!("{}/f{}", ["west", "east"][frame / 12], frame % 12),
            |frame| format!("{:x}", (frame as u32).wrapping_mul(2_654_435_761)),
        ];
        for name in COUNTED.into_iter().chain(others) {
            assert_order(nowhere(), name, |frame| Some(frame as f64 * 2.5 + (frame / 20) as f64 * 100.0));
        }
    }

    #[test]
    fn a_long_series_is_sampled_unless_its_counter_is_not_in_order_of_time() {
        const FILES: usize = 10_000;
        let files = Vec::from_iter((0..FILES).map(|number| PathBuf::from(format!("sky_{number}.fits"))));
        let reads = AtomicUsize::new(0);
        let is_in_order = |second: fn(usize) -> usize| {
            is_long_counted_series(&files, |file| {
                reads.fetch_add(1, Ordering::Relaxed);
                Timestamp::from_second(second(NumberedName::of(file).number(0)? as usize) as i64).ok()
            })
        };
        assert!(is_in_order(|number| number));
        assert!(reads.load(Ordering::Relaxed) < FILES / 10);
        let disorders: [fn(usize) -> usize; 4] = [
            |number| (number + 3) % FILES,
            |number| (number + FILES - 3) % FILES,
            |number| number ^ 1,
            |number| FILES - number,
        ];
        assert!(!disorders.into_iter().any(is_in_order));
    }

    #[test]
    fn counters_break_ties_and_place_files_with_no_time() {
        for name in COUNTED {
            assert_order(nowhere(), name, |frame| Some((frame / 5) as f64));
            assert_order(nowhere(), name, |frame| (frame % 7 != 0).then_some(frame as f64));
        }
        assert_order(nowhere(), |frame| format!("{}_{}", ["a", "b"][frame / 12], frame % 12), |_| Some(0.0));
        assert_order(
            nowhere(),
            |frame| format!("{}_{}", ["a", "b"][frame / 12], 99 - frame / 12 * 50 + frame),
            |_| None,
        );
    }

    #[test]
    fn counters_keep_a_wrong_stamp_and_a_clock_that_steps_back_in_place() {
        for name in &COUNTED[..4] {
            for cadence in [0.5, 60.0] {
                for error in [-3e8, -3600.0, -4.5 * cadence, -3.0 * cadence, 2.4 * cadence, 300.0, 3e8] {
                    for wrong in [4..5, 9..11, 14..FRAMES] {
                        let stamp =
                            |frame| frame as f64 * cadence + if wrong.contains(&frame) { error } else { 0.0 };
                        assert_order(nowhere(), name, |frame| Some(stamp(frame)));
                        assert_order(nowhere(), name, |frame| Some(stamp(frame).floor()));
                    }
                }
            }
            assert_order(nowhere(), name, |frame| Some(if frame == 0 { 300.0 } else { frame as f64 }));
            assert_order(nowhere(), name, |frame| {
                Some(if frame == FRAMES - 1 { -3e8 } else { frame as f64 })
            });
        }
    }

    #[test]
    fn a_second_clock_stands_in_for_a_counter() {
        let stamp = |frame| Some(frame as f64 * 2.0 + if frame == 5 { 300.0 } else { 0.0 });
        assert_order(nowhere(), |frame| format!("20260301_2114{:02}", 2 * frame), stamp);

        let (folder, name) = (tempfile::tempdir().unwrap(), |frame| format!("{}x", frame * 7 % FRAMES * 5));
        let write_every = |seconds: u64, place: &dyn Fn(usize) -> usize| {
            for frame in 0..FRAMES {
                let written =
                    std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds * place(frame) as u64);
                File::create(folder.path().join(name(frame) + ".fits"))
                    .unwrap()
                    .set_modified(written)
                    .unwrap();
            }
        };
        write_every(2, &|frame| frame);
        assert_order(folder.path(), name, stamp);
        // The later half was copied first.
        write_every(1, &|frame| (frame + 12) % FRAMES);
        assert_order(folder.path(), name, |frame| Some(frame as f64 * 30.0 + (frame / 12) as f64 * 500.0));
    }
}
