//! Groups a folder's frames by field, for fields that were observed in turn.

use crate::formats::Pointing;

/// Degrees by which the pointing may step within a field, if the frame's width is unknown.
const DEFAULT_MAX_STEP: f64 = 0.2;
/// In bytes, of a name that comes from a header.
const MAX_NAME_LENGTH: usize = 60;

/// Frames that show the same part of the sky through the same filter.
pub struct SkyField<'a> {
    /// Their places in the list, rising.
    pub members: Vec<usize>,
    /// The first frame among those that say most about their target.
    first: &'a Pointing,
    latest: &'a Pointing,
}

/// What tells frames apart, besides their filter.
#[derive(Clone, Copy, PartialEq)]
enum SkyFieldCriteria {
    Position,
    Object,
    Filter,
}

/// The fields, in the order of their first frames. A frame of which nothing is known joins the one before it.
pub fn group_by_field<'a>(frames: &[Option<&'a Pointing>]) -> Vec<SkyField<'a>> {
    // Most frames point somewhere new if the mount follows an object, or the sky turns fast past it.
    let is_plausible = |fields: &Vec<SkyField>| {
        2 * fields.iter().filter(|field| field.members.len() == 1).count() <= frames.len()
    };
    let mut tries = [SkyFieldCriteria::Position, SkyFieldCriteria::Object]
        .into_iter()
        .map(|criteria| group_by(frames, criteria));
    tries.find(is_plausible).unwrap_or_else(|| group_by(frames, SkyFieldCriteria::Filter))
}

fn group_by<'a>(frames: &[Option<&'a Pointing>], criteria: SkyFieldCriteria) -> Vec<SkyField<'a>> {
    let Some(mut pointing) = frames.iter().find_map(|frame| *frame) else { return Vec::new() };
    let mut fields: Vec<SkyField> = Vec::new();
    for (place, frame) in frames.iter().enumerate() {
        pointing = frame.unwrap_or(pointing);
        let candidates =
            fields.iter_mut().filter_map(|field| Some((field.step_to(pointing, criteria)?, field)));
        // Of equals, the one that was observed last.
        let nearest = candidates.min_by(|(one_step, one), (other_step, other)| {
            one_step.total_cmp(other_step).then(other.members.last().cmp(&one.members.last()))
        });
        match nearest {
            Some((_, field)) => field.add(place, pointing),
            None => fields.push(SkyField { members: vec![place], first: pointing, latest: pointing }),
        }
    }
    fields
}

impl<'a> SkyField<'a> {
    /// A name for its folder, as in `M31_R` or `ra10.68_dec+41.27_R`.
    pub fn name(&self) -> String {
        let Pointing { position, object, filter, .. } = self.first;
        let place = position.map(|[ra, dec]| format!("ra{ra:.2}_dec{dec:+.2}"));
        let parts = [object.clone().or(place), filter.clone()].into_iter().flatten();
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "+-._".contains(letter);
        let mut name = Vec::from_iter(parts).join("_").replace(|letter| !is_plain(letter), "_");
        name.truncate(MAX_NAME_LENGTH);
        match name.trim_matches(|letter: char| !letter.is_ascii_alphanumeric()) {
            "" => "field".to_owned(),
            name => name.to_owned(),
        }
    }

    /// How far a frame lies from its latest, if it can belong to it. That lets a field drift.
    fn step_to(&self, frame: &Pointing, criteria: SkyFieldCriteria) -> Option<f64> {
        if frame.filter != self.latest.filter {
            return None;
        }
        if criteria == SkyFieldCriteria::Filter {
            return Some(0.0);
        }
        let max_step = frame.width.or(self.latest.width).map_or(DEFAULT_MAX_STEP, |width| width / 2.0);
        let objects = frame.object.as_ref().zip(self.latest.object.as_ref());
        let positions = frame.position.zip(self.latest.position);
        match positions.filter(|both| {
            criteria == SkyFieldCriteria::Position && *both != (Pointing::UNSET, Pointing::UNSET)
        }) {
            Some((here, there)) => Some(separation(here, there)).filter(|step| *step <= max_step),
            None => objects.is_none_or(|(one, other)| one == other).then_some(max_step),
        }
    }

    fn add(&mut self, place: usize, frame: &'a Pointing) {
        let detail = |frame: &Pointing| (frame.position.is_some(), frame.object.is_some());
        self.members.push(place);
        if detail(frame) > detail(self.first) {
            self.first = frame;
        }
        if frame.position.is_some() || detail(frame) >= detail(self.latest) {
            self.latest = frame;
        }
    }
}

/// The angle between two positions, all in degrees.
fn separation(one: [f64; 2], other: [f64; 2]) -> f64 {
    let haversine = |axis: usize| ((one[axis] - other[axis]).to_radians() / 2.0).sin().powi(2);
    let whole = haversine(1) + one[1].to_radians().cos() * other[1].to_radians().cos() * haversine(0);
    2.0 * whole.sqrt().min(1.0).asin().to_degrees()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(ra: f64, dec: f64) -> Option<Pointing> {
        Some(Pointing { position: Some([ra, dec]), ..Pointing::default() })
    }

    fn named(object: &str, filter: &str) -> Option<Pointing> {
        Some(Pointing { object: Some(object.into()), filter: Some(filter.into()), ..Pointing::default() })
    }

    fn members(frames: &[Option<Pointing>]) -> Vec<Vec<usize>> {
        let frames = Vec::from_iter(frames.iter().map(Option::as_ref));
        group_by_field(&frames).into_iter().map(|field| field.members).collect()
    }

    #[test]
    fn fields_in_turn_are_separated_even_at_zero_hours_and_the_pole() {
        let round = |ra: f64| [at(ra, 5.0), at(ra / 2.0, 89.99), at(1.0, 5.0)];
        assert_eq!(members(&[round(359.99), round(0.01)].concat()), [[0, 3], [1, 4], [2, 5]]);
    }

    #[test]
    fn the_width_of_the_frame_tells_a_dither_from_a_neighbour() {
        let frames = |width| {
            [0.0, 0.1, 0.0, 0.1].map(|dec| Some(Pointing { width: Some(width), ..at(9.0, dec).unwrap() }))
        };
        assert_eq!(members(&frames(1.0)), [[0, 1, 2, 3]]);
        assert_eq!(members(&frames(0.12)), [[0, 2], [1, 3]]);
    }

    #[test]
    fn a_pointing_that_moves_all_the_time_is_one_field() {
        for step in [0.05, 3.0] {
            assert_eq!(
                members(&Vec::from_iter((0..50).map(|frame| at(step * f64::from(frame), 0.0)))).len(),
                1
            );
        }
    }

    #[test]
    fn objects_count_where_positions_never_repeat_or_are_unset() {
        for step in [3.0, 0.0] {
            let frame = |place: u8| {
                let position = Some([step * f64::from(place), 0.0]);
                Some(Pointing { position, ..named(["A", "B"][usize::from(place % 2)], "R").unwrap() })
            };
            assert_eq!(members(&[0, 1, 2, 3].map(frame)), [[0, 2], [1, 3]]);
        }
    }

    #[test]
    fn filters_and_objects_count_where_positions_lack() {
        let round = [named("M31", "R"), named("M31", "V"), named("M33", "R")];
        assert_eq!(members(&[round.clone(), round].concat()), [[0, 3], [1, 4], [2, 5]]);
    }

    #[test]
    fn frames_that_tell_nothing_stay_with_the_one_before() {
        let silent = Some(Pointing::default());
        let frames = [None, at(1.0, 0.0), at(5.0, 0.0), silent, at(1.0, 0.0), None, at(5.0, 0.0)];
        assert_eq!(members(&frames), [vec![0, 1, 4, 5], vec![2, 3, 6]]);
    }

    #[test]
    fn a_name_is_one_visible_part_of_a_path() {
        for (frame, name) in [
            (named("../C/2026 A1", "r'"), "C_2026_A1_r"),
            (named("..", "/"), "field"),
            (at(10.684, -0.5), "ra10.68_dec-0.50"),
        ] {
            assert_eq!(group_by_field(&[frame.as_ref()])[0].name(), name);
        }
    }
}
