//! Fits a saved optimizer to one that has lost parameters, because they are fixed now.

use std::collections::BTreeMap;

use bitgrad_autograd::{Role, Tensor, Vars};

use crate::optimizers::SlotPath;

/// Drops what an optimizer had for the variables that are state in `vars`. Its count lies beside the
/// slots of its first parameter, so that moves on to the first one that is left.
pub(super) fn without_their_slots(
    saved: &BTreeMap<String, Tensor>,
    vars: &Vars,
) -> BTreeMap<String, Tensor> {
    let is_fixed =
        |slot: SlotPath| vars.find(slot.param).is_some_and(|it| it.role() == Role::State);
    let is_surplus =
        |path: &str| vars.find(path).is_none() && SlotPath::of(path).is_some_and(is_fixed);
    let mut kept = saved.clone();
    let mut surplus: Vec<_> = kept.extract_if(.., |path, _| is_surplus(path)).collect();

    let is_first = |slot: SlotPath| saved.contains_key(&slot.of_count());
    for (var, _) in vars.iter().filter(|(var, _)| var.shape().is_empty()) {
        let Some(new) = SlotPath::of(var.path()) else { continue };
        if saved.contains_key(var.path()) || is_first(new) || vars.find(&new.of_count()).is_none() {
            continue;
        }
        let was_it = |old: SlotPath| {
            (old.optimizer, old.name) == (new.optimizer, new.name)
                && old.param < new.param
                && is_first(old)
        };
        let nearest = surplus.iter().rposition(|(path, _)| SlotPath::of(path).is_some_and(was_it));
        kept.extend(nearest.map(|position| (var.path().into(), surplus.remove(position).1)));
    }
    kept
}
