//! Offsets for buffers whose lifetimes are known.
//!
//! The method is greedy by size: the largest buffer goes first, and each takes the lowest gap among
//! those that are alive together with it. A segment tree over the nodes finds that gap. It holds
//! the bytes that are taken as merged ranges, so a stack of thousands of saved activations is passed
//! in a few steps, and a search is only as long as the arena is fragmented.

use alloc::collections::BinaryHeap;
use alloc::vec;
use alloc::vec::Vec;
use core::cmp::Reverse;
use core::ops::Range;

use crate::Value;

/// A buffer of the arena, and the first and last node that need it.
#[derive(Clone, Copy)]
pub(super) struct Lifetime {
    /// The first value that it holds.
    pub value: Value,
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// Which buffers may have the same bytes at different times.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sharing {
    Any,
    EqualSizes,
}

/// Those of equal size keep their order. A general sort would add kilobytes to every program.
pub(super) fn largest_first(lifetimes: &[Lifetime]) -> Vec<Lifetime> {
    let mut keys = BinaryHeap::with_capacity(lifetimes.len());
    for (position, lifetime) in lifetimes.iter().enumerate() {
        keys.push((lifetime.bytes, Reverse(position)));
    }
    core::iter::from_fn(|| keys.pop()).map(|(_, Reverse(position))| lifetimes[position]).collect()
}

/// The offset of each buffer and the arena's size, unless that passes the limit. The buffers come
/// largest first, and their lifetimes lie within `0..nodes`.
pub(super) fn pack(
    lifetimes: &[Lifetime],
    nodes: usize,
    sharing: Sharing,
    limit: usize,
) -> Option<(Vec<usize>, usize)> {
    let mut taken = vec![Ranges::default(); 4 * nodes];
    let (mut offsets, mut sets) = (Vec::with_capacity(lifetimes.len()), Vec::new());
    let (mut total, mut floor, mut size) = (0, 0, 0);
    for lifetime @ &Lifetime { bytes, .. } in lifetimes {
        if core::mem::replace(&mut size, bytes) != bytes && sharing == Sharing::EqualSizes {
            floor = total;
        }
        list_sets(lifetime, nodes, &mut sets);
        let skip = |offset, &set: &usize| taken[set ^ 1].first_gap(offset, bytes);
        let mut offset = floor;
        while let higher = sets.iter().rev().fold(offset, skip)
            && higher > offset
        {
            offset = higher;
        }
        total = total.max(offset + bytes);
        if total > limit {
            return None;
        }
        sets.iter().for_each(|&set| taken[set].insert(offset..offset + bytes));
        offsets.push(offset);
    }
    Some((offsets, total))
}

/// The sets that a buffer belongs to. For each, set `^ 1` holds buffers that it must avoid.
///
/// Two lifetimes meet if one holds the other's start. So segment `s` of the tree has two sets: `2s`
/// for the lifetimes that start in it, and `2s + 1` for those that hold it but not its parent.
fn list_sets(lifetime: &Lifetime, nodes: usize, sets: &mut Vec<usize>) {
    sets.clear();
    let mut start = nodes + lifetime.first;
    let mut held = start..nodes + lifetime.last + 1;
    while start > 0 {
        sets.push(2 * start);
        if held.start % 2 == 1 {
            sets.extend(held.next().map(|segment| 2 * segment + 1));
        }
        if held.end % 2 == 1 {
            sets.extend(held.next_back().map(|segment| 2 * segment + 1));
        }
        (start, held) = (start / 2, held.start / 2..held.end / 2);
    }
}

/// In order, with gaps between them.
#[derive(Clone, Default)]
struct Ranges(Vec<Range<usize>>);

impl Ranges {
    /// The lowest offset, from this one on, at which `bytes` are free.
    fn first_gap(&self, mut offset: usize, bytes: usize) -> usize {
        let mut later = self.0[self.0.partition_point(|range| range.end <= offset)..].iter();
        while let Some(range) = later.next().filter(|range| range.start < offset + bytes) {
            offset = range.end;
            #[cfg(test)]
            tests::SKIPS.set(tests::SKIPS.get() + 1);
        }
        offset
    }

    fn insert(&mut self, mut new: Range<usize>) {
        let from = self.0.partition_point(|range| range.end < new.start);
        let to = self.0.partition_point(|range| range.start <= new.end);
        for joined in self.0.drain(from..to) {
            new = new.start.min(joined.start)..new.end.max(joined.end);
        }
        self.0.insert(from, new);
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use core::cell::Cell;

    use super::*;
    use crate::{DType, Graph, Type};

    std::thread_local! {
        /// How many ranges the searches have passed.
        pub static SKIPS: Cell<usize> = const { Cell::new(0) };
    }

    fn sorted(buffers: impl Iterator<Item = [usize; 3]>) -> Vec<Lifetime> {
        let value = Graph::default().input(Type::new(DType::F32, &[]).unwrap());
        let all: Vec<_> =
            buffers.map(|[bytes, first, last]| Lifetime { value, bytes, first, last }).collect();
        largest_first(&all)
    }

    #[test]
    fn each_buffer_takes_the_lowest_gap_that_a_search_of_all_offsets_finds() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (nodes, sharing) in (1..70).zip([Sharing::Any, Sharing::EqualSizes].iter().cycle()) {
            let lifetimes = sorted((0..40).map(|_| {
                let first = rng.usize(..nodes);
                [rng.usize(1..=6), first, rng.usize(first..nodes)]
            }));
            let (offsets, total) = pack(&lifetimes, nodes, *sharing, usize::MAX).unwrap();
            for (position, new) in lifetimes.iter().enumerate() {
                let is_free = |&offset: &usize| {
                    lifetimes[..position].iter().zip(&offsets).all(|(old, &start)| {
                        let may_share = (old.last < new.first || new.last < old.first)
                            && (*sharing == Sharing::Any || old.bytes == new.bytes);
                        may_share || offset + new.bytes <= start || start + old.bytes <= offset
                    })
                };
                assert_eq!((0..=total - new.bytes).find(is_free), Some(offsets[position]));
            }
        }
    }

    #[test]
    fn ten_times_the_layers_take_about_ten_times_the_search() {
        let skips = |layers: usize| {
            // Each saves two buffers for its backward pass, which leaves a third for the end.
            let nodes = 4 * layers;
            let lifetimes = sorted((0..layers).flat_map(|layer| {
                let (forward, backward) = (2 * layer, nodes - 2 - 2 * layer);
                let passing = [forward, backward].map(|node| [8, node, node + 1]);
                let kept =
                    [[2, forward, backward], [1, forward + 1, backward], [1, backward, nodes - 1]];
                passing.into_iter().chain(kept)
            }));
            SKIPS.set(0);
            pack(&lifetimes, nodes, Sharing::Any, usize::MAX).unwrap();
            SKIPS.get()
        };
        let (few, many) = (skips(200), skips(2000));
        assert!(many < 16 * few, "{few} skips, and then {many}");
    }
}
