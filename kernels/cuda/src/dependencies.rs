//! Which launches must wait for which.

use crate::schedule::Location;

/// Bytes that a launch touches, and whether it may write them.
pub(crate) type Access = (Location, bool);

/// For each launch, the earlier ones that it waits for directly.
///
/// Two launches keep their order if one writes bytes that the other touches. That goes by places and
/// not by values, so a launch that reuses memory waits for the last readers of what lay there. No edge
/// follows from others. Time and memory grow with the square of the launches.
pub(crate) fn dependencies(launches: &[Vec<Access>]) -> Vec<Vec<usize>> {
    let words = launches.len().div_ceil(64);
    // For each launch, a bit for every one that it waits for, directly or not.
    let mut ancestors: Vec<Vec<u64>> = Vec::new();
    let mut edges = Vec::new();
    for (position, own) in launches.iter().enumerate() {
        let (mut behind, mut direct) = (vec![0; words], Vec::new());
        for earlier in (0..position).rev() {
            let (word, bit) = (earlier / 64, 1 << (earlier % 64));
            if behind[word] & bit == 0 && conflict(own, &launches[earlier]) {
                behind[word] |= bit;
                behind.iter_mut().zip(&ancestors[earlier]).for_each(|(own, more)| *own |= more);
                direct.push(earlier);
            }
        }
        ancestors.push(behind);
        edges.push(direct);
    }
    edges
}

/// The most launches that must run one after another.
pub(crate) fn longest_chain(dependencies: &[Vec<usize>]) -> usize {
    let mut depths = Vec::new();
    for earlier in dependencies {
        depths.push(1 + earlier.iter().map(|&position| depths[position]).max().unwrap_or(0));
    }
    depths.into_iter().max().unwrap_or(0)
}

/// Buffers behind different bases are apart, or else both are only read.
fn conflict(first: &[Access], second: &[Access]) -> bool {
    let overlap = |a: &Location, b: &Location| {
        a.base == b.base && a.offset.max(b.offset) < (a.offset + a.bytes).min(b.offset + b.bytes)
    };
    first.iter().any(|(a, writes_a)| {
        second.iter().any(|(b, writes_b)| (*writes_a || *writes_b) && overlap(a, b))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reads(offset: usize, bytes: usize) -> Access {
        (Location { base: 0, offset, bytes }, false)
    }

    fn writes(offset: usize, bytes: usize) -> Access {
        (reads(offset, bytes).0, true)
    }

    #[test]
    fn readers_run_together_and_whatever_reuses_their_memory_waits_for_them_all() {
        let edges = dependencies(&[
            vec![writes(0, 8)],
            vec![reads(0, 8), writes(8, 8)],
            vec![reads(4, 4), writes(16, 8)],
            vec![writes(7, 1)],
            vec![writes(24, 8), writes(4, 0), (Location { base: 1, offset: 0, bytes: 8 }, true)],
            vec![writes(31, 2)],
        ]);
        assert_eq!(edges, [vec![], vec![0], vec![0], vec![2, 1], vec![], vec![4]]);
        assert_eq!(longest_chain(&edges), 3);
    }

    /// Each launch mixes what it reads into what it writes, so any change of order that matters shows.
    #[test]
    fn every_order_that_the_edges_allow_leaves_the_same_memory() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut below = |end: usize| rng.usize(..end);
        for _ in 0..20 {
            let mut launch = |_| {
                vec![
                    reads(below(200), below(6)),
                    reads(below(200), 1),
                    writes(below(200), below(6)),
                ]
            };
            let launches: Vec<_> = (0..150).map(&mut launch).collect();
            let run = |order: &[usize]| {
                let mut memory = [1usize; 206];
                for &position in order {
                    let mut mixed = position;
                    for &(Location { offset, bytes, .. }, writes) in &launches[position] {
                        for cell in &mut memory[offset..][..bytes] {
                            mixed = mixed.wrapping_mul(31).wrapping_add(*cell);
                            *cell = if writes { mixed } else { *cell };
                        }
                    }
                }
                memory
            };
            let (edges, mut order) = (dependencies(&launches), Vec::new());
            let mut has_run = [false; 150];
            while order.len() < 150 {
                let next = below(150);
                if !has_run[next] && edges[next].iter().all(|&earlier| has_run[earlier]) {
                    has_run[next] = true;
                    order.push(next);
                }
            }
            assert!(longest_chain(&edges) < 50);
            assert_eq!(run(&order), run(&Vec::from_iter(0..150)));
        }
    }
}
