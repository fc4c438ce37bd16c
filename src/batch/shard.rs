//! Divides a list among machines.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::str::FromStr;

use super::list::SequenceListEntry;

/// One of several parts of a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers =
            text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        let shard = numbers.map(|(index, count)| Self { index, count });
        shard.filter(|shard| shard.index < shard.count).ok_or("expected I/N, with I from 0 to N-1, as in 0/4")
    }
}

impl Shard {
    /// Its entries, in their order.
    pub(super) fn select(self, entries: Vec<SequenceListEntry>) -> Vec<SequenceListEntry> {
        let mut is_mine = vec![false; entries.len()];
        // Apart, so that the few new nights of a large archive are spread evenly too.
        for was_finished in [false, true] {
            let group = entries.iter().enumerate().filter(|(_, entry)| entry.was_finished == was_finished);
            for place in self.share(group.map(|(place, entry)| (place, entry.sequence.bytes)).collect()) {
                is_mine[place] = true;
            }
        }
        entries.into_iter().zip(is_mine).filter_map(|(entry, is_mine)| is_mine.then_some(entry)).collect()
    }

    /// Deals out places with sizes, largest first, each to the shard that has the least so far.
    fn share(self, mut sizes: Vec<(usize, u64)>) -> Vec<usize> {
        sizes.sort_by_key(|&(_, bytes)| Reverse(bytes));
        let mut loads: BinaryHeap<_> =
            (0..self.count.min(sizes.len())).map(|shard| Reverse((0, shard))).collect();
        let deal = |(place, bytes): (usize, u64)| {
            let Reverse((load, shard)) = &mut *loads.peek_mut()?;
            *load += u128::from(bytes.max(1));
            (*shard == self.index).then_some(place)
        };
        sizes.into_iter().filter_map(deal).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(count: usize, sizes: &[u64]) -> Vec<Vec<usize>> {
        let share = |index| Shard { index, count }.share(sizes.iter().copied().enumerate().collect());
        (0..count).map(share).collect()
    }

    #[test]
    fn shares_are_even_by_size_and_not_by_number() {
        assert_eq!(shares(2, &[1, 2, 9, 3, 3]), [vec![2], vec![3, 4, 1, 0]]);
        assert_eq!(shares(3, &[0, 0]), [vec![0], vec![1], vec![]]);
    }

    #[test]
    fn shards_count_from_zero() {
        assert_eq!("3/4".parse(), Ok(Shard { index: 3, count: 4 }));
        for text in ["4/4", "0/0", "-1/2", "1", "a/b"] {
            assert!(text.parse::<Shard>().is_err(), "{text}");
        }
    }
}
