//! Which GPU each rank takes.

use std::collections::HashMap;
use std::sync::Arc;

use bitgrad_cuda::{Gpu, Uuid};
use bitgrad_ir::{Error, ErrorKind, Result};

use crate::{Group, nccl};

/// This rank's GPU, or `None` if no rank can use one. All ranks call it together.
///
/// If NCCL cannot connect them, rank 0 says why, and sums go through the hosts.
///
/// # Errors
/// If only some ranks can use their GPU.
pub fn join_gpus(group: &Arc<Group>) -> Result<Option<&'static Gpu>> {
    // A rank that sees none learns why when it opens the first.
    let own = Gpu::visible().unwrap_or_default();
    let lists = group.gather("listing its GPUs", own.as_flattened())?;
    let visible: Vec<&[Uuid]> = lists.iter().map(|bytes| bytes.as_chunks().0).collect();
    let (ordinals, is_shared) = assign(&visible);
    let gpu = Gpu::open(ordinals[group.rank()]);
    let all = group.meet("opening its GPU", [gpu.is_ok().into(), 0])?;
    if all.iter().all(|own| own[0] == 0) {
        return Ok(None);
    }
    let gpu = group.conclude(gpu.map_err(|error| error.context("other ranks have a GPU")))?;
    if !gpu.has_peers() {
        // NCCL may hang where two of its ranks have one card.
        let shared = Error::new(ErrorKind::Device, "several ranks share a GPU");
        match if is_shared { Err(shared) } else { nccl::connect(group, gpu) } {
            Ok(nccl) => gpu.connect_peers(Box::new(nccl)),
            Err(error) if group.rank() == 0 => {
                eprintln!("bitgrad: sums will pass through the hosts, which is slower: {error}")
            }
            Err(_) => {}
        }
    }
    Ok(Some(gpu))
}

/// Gives each rank the least used of the cards that it sees, by its own number for it, and says
/// whether any card has two. Numbers differ between containers, and UUIDs do not.
fn assign(visible: &[&[Uuid]]) -> (Vec<usize>, bool) {
    let mut ranks: Vec<_> = (0..visible.len()).collect();
    // Those with the least choice choose first.
    ranks.sort_by_key(|&rank| visible[rank].len());
    let (mut ordinals, mut users) = (vec![0; visible.len()], HashMap::<Uuid, usize>::new());
    for rank in ranks {
        let least_used = visible[rank].iter().enumerate().min_by_key(|(_, card)| users.get(*card));
        if let Some((ordinal, &card)) = least_used {
            ordinals[rank] = ordinal;
            *users.entry(card).or_default() += 1;
        }
    }
    (ordinals, users.values().any(|&count| count > 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_different_cards_whatever_they_are_shown() {
        let [a, b, c, d] = [1, 2, 3, 4].map(|card| [card; 16]);
        // Two machines; two containers on one; a card for each rank, as under Slurm.
        assert_eq!(assign(&[&[a, b], &[c, d], &[a, b], &[c, d]]), (vec![0, 0, 1, 1], false));
        assert_eq!(assign(&[&[a, b], &[a, b], &[c, d], &[c, d]]), (vec![0, 1, 0, 1], false));
        assert_eq!(assign(&[&[a], &[b]]), (vec![0, 0], false));
        assert_eq!(assign(&[&[a, b], &[a]]), (vec![1, 0], false));
        assert_eq!(assign(&[&[a, b], &[a, b], &[a, b], &[]]), (vec![0, 1, 0, 0], true));
    }
}
