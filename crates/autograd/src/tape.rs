//! The record of differentiable ops, and the walk back along it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use bitgrad_ir::{Origin, Type};

use crate::accumulate::{Accumulator, Share};
use crate::audit::{Flow, Mark};
use crate::rematerialize::{Rematerialization, Rematerialized};
use crate::session::Session;
use crate::tensor::Content;
use crate::{DType, Error, ErrorKind, Tensor};

/// A tensor's position on the tape.
pub(crate) type Slot = usize;

type Backward = dyn Fn(&Tensor, &[Tensor]) -> Vec<Share> + Send + Sync;

/// How the gradient of a result reaches some of its operands.
pub(crate) struct Pullback {
    /// One per gradient that `backward` returns; `None` for an operand that needs none.
    pub targets: Vec<Option<Slot>>,
    /// All that is kept alive for the backward pass.
    pub saved: Vec<Tensor>,
    pub backward: Box<Backward>,
    /// Whether it is a `custom_vjp`.
    pub is_custom: bool,
}

struct Entry {
    /// That of its gradient, unless it is bits or integers.
    ty: Type,
    origin: Origin,
    pullbacks: Vec<Arc<Pullback>>,
}

#[derive(Default)]
pub(crate) struct Tape {
    entries: Vec<Entry>,
    /// In an audit, the tensor at each position.
    audited: HashMap<Slot, Tensor>,
    /// How many calls of `grad`, and training steps, are waiting for a gradient.
    pub depth: usize,
    /// What the step's layers compute in, if this is a step's tape.
    pub step_dtype: Option<DType>,
}

impl Tape {
    /// Has the gradient at `slot` arrive in another type than the value's.
    pub fn set_gradient_dtype(&mut self, slot: Slot, dtype: DType) {
        self.entries[slot].ty.dtype = dtype;
    }

    pub fn audit(&mut self, slot: Slot, tensor: &Tensor) {
        self.audited.insert(slot, tensor.bare());
    }

    /// The bytes of the distinct tensors that the pullbacks keep alive.
    pub fn saved_bytes(&self) -> usize {
        let (mut seen, mut chains) = (HashSet::new(), HashSet::new());
        let saved = self
            .entries
            .iter()
            .flat_map(|entry| &entry.pullbacks)
            .flat_map(|pullback| &pullback.saved);
        saved
            .flat_map(|tensor| match &tensor.rematerialization {
                Some(source) if chains.insert(source.chain_key()) => source.kept(),
                Some(_) => Vec::new(),
                None => vec![tensor.clone()],
            })
            .filter(|tensor| match &tensor.content {
                Content::Stored(storage) => seen.insert(Arc::as_ptr(storage).addr()),
                Content::Symbol(value) => seen.insert(usize::MAX - value.index()),
                Content::Poisoned | Content::Discarded => false,
            })
            .map(|tensor| tensor.ty.bytes())
            .sum()
    }

    /// For each entry, whether a gradient at `output` would reach it.
    pub fn reached_from(&self, output: Option<Slot>) -> Vec<bool> {
        let mut reached = vec![false; self.entries.len()];
        output.into_iter().for_each(|output| reached[output] = true);
        for (slot, entry) in self.entries.iter().enumerate().rev() {
            if reached[slot] {
                let targets =
                    entry.pullbacks.iter().flat_map(|pullback| pullback.targets.iter().flatten());
                targets.for_each(|&target| reached[target] = true);
            }
        }
        reached
    }

    /// The position of the next entry.
    pub fn end(&self) -> Slot {
        self.entries.len()
    }

    /// Whether every way back from `output` leads to one of `inputs` before it passes `start` or ends.
    pub fn depends_only_on(&self, output: Slot, start: Slot, inputs: &[Option<Slot>]) -> bool {
        let mut reached = BTreeSet::from([output]);
        while let Some(slot) = reached.pop_last() {
            if inputs.contains(&Some(slot)) {
                continue;
            }
            let pullbacks = &self.entries[slot].pullbacks;
            if slot < start || pullbacks.is_empty() {
                return false;
            }
            reached.extend(pullbacks.iter().flat_map(|it| it.targets.iter().flatten()));
        }
        true
    }

    /// The entries up to `output` from which a gradient could flow to one of `inputs`. It looks no
    /// further back than they lie, so a `grad` costs no more for all that came before it.
    fn leading_to(&self, inputs: &[Slot], output: Slot) -> impl Fn(Slot) -> bool + use<> {
        let first = inputs.iter().copied().fold(output, Slot::min);
        let mut leads = vec![false; output + 1 - first];
        inputs.iter().filter(|&&it| it <= output).for_each(|input| leads[input - first] = true);
        for (index, entry) in self.entries[first..=output].iter().enumerate() {
            let mut targets =
                entry.pullbacks.iter().flat_map(|pullback| pullback.targets.iter().flatten());
            leads[index] = leads[index] || targets.any(|&it| it >= first && leads[it - first]);
        }
        move |slot| slot >= first && leads[slot - first]
    }
}

impl Session {
    /// The same value at a new position on the tape, so far without a way back.
    #[track_caller]
    pub fn watch(self: &Arc<Self>, tensor: &Tensor) -> Tensor {
        let entry = Entry { ty: tensor.ty, origin: self.origin(), pullbacks: Vec::new() };
        let mut watched =
            self.alias(tensor).unwrap_or_else(|| tensor.clone()).in_session(Some(self.clone()));
        let tape = &mut self.state().tape;
        watched.slot = Some(tape.entries.len());
        if self.audited {
            tape.audit(tape.entries.len(), &watched);
        }
        tape.entries.push(entry);
        watched
    }

    pub fn add_pullback(&self, slot: Slot, mut pullback: Pullback) {
        pullback
            .saved
            .iter_mut()
            .for_each(|tensor| Rematerialization::discard_values(tensor, slot));
        self.state().tape.entries[slot].pullbacks.push(Arc::new(pullback));
    }

    /// The gradient at each of `inputs`, given `seed` at `output`; `None` where there is no path.
    ///
    /// With `taped`, the ops that compute them are on the tape too.
    pub fn backward(
        self: &Arc<Self>,
        output: &Tensor,
        seed: Tensor,
        inputs: &[Slot],
        taped: bool,
    ) -> Vec<Option<Tensor>> {
        let Some(last) = output.live_slot() else { return vec![None; inputs.len()] };
        let _pass = crate::fusion::fused();
        let leads = self.state().tape.leading_to(inputs, last);
        let mut found: HashMap<Slot, Option<Tensor>> =
            inputs.iter().map(|&input| (input, None)).collect();
        let mut start = Accumulator::new(seed.ty);
        start.add(seed.clone().in_session(Some(self.clone())).into());
        let mut gradients = BTreeMap::from([(last, start)]);
        let mut rematerialized = Rematerialized::default();

        while let Some((slot, gradient)) = gradients.pop_last() {
            rematerialized.release_after(slot);
            let (origin, pullbacks) = {
                let entry = &self.state().tape.entries[slot];
                (Origin { backward: true, ..entry.origin.clone() }, entry.pullbacks.clone())
            };
            self.within(origin, || {
                let gradient = gradient.finish();
                // Later operands first: a product's weight gradient is then out of the way before
                // the chain of elementwise ops on its input gradient begins.
                for pullback in pullbacks.iter().rev() {
                    if !pullback.targets.iter().flatten().any(|&target| leads(target)) {
                        continue;
                    }
                    let saved = pullback.saved.iter().map(|it| rematerialized.restore(self, it));
                    let shares = self.pull_back(slot, pullback, saved.collect(), &gradient, taped);
                    for (target, ty, share) in shares.into_iter().filter(|it| leads(it.0)) {
                        gradients.entry(target).or_insert_with(|| Accumulator::new(ty)).add(share);
                    }
                }
                found.entry(slot).and_modify(|input| *input = Some(gradient));
            });
        }
        let reached = || inputs.iter().map(|&input| (input, found[&input].clone()));
        self.mark(|| Mark::Gradients(self.flow(last, &seed, reached().collect())));
        reached().map(|(_, gradient)| gradient).collect()
    }

    fn flow(&self, output: Slot, seed: &Tensor, inputs: Vec<(Slot, Option<Tensor>)>) -> Flow {
        let tensors = &self.state().tape.audited;
        let bare = |(slot, share): &(Slot, Option<Tensor>)| {
            (tensors[slot].clone(), share.as_ref().map(Tensor::bare))
        };
        let inputs = inputs.iter().map(bare).collect();
        Flow { output: tensors[&output].clone(), seed: seed.bare(), inputs }
    }

    /// Each target, the type of its gradient, and its share.
    fn pull_back(
        self: &Arc<Self>,
        slot: Slot,
        pullback: &Pullback,
        saved: Vec<Tensor>,
        gradient: &Tensor,
        taped: bool,
    ) -> Vec<(Slot, Type, Share)> {
        let prepare = |tensor: &Tensor| if taped { tensor.clone() } else { tensor.untaped() };
        let saved: Vec<Tensor> = saved.iter().map(prepare).collect();
        let shares = (pullback.backward)(&prepare(gradient), &saved);
        self.mark(|| {
            let shares = shares.iter().zip(&pullback.targets);
            let inputs =
                shares.filter_map(|(share, &target)| Some((target?, Some(share.to_dense()))));
            let flow = self.flow(slot, gradient, inputs.collect());
            Mark::Rule { origin: self.origin(), custom: pullback.is_custom, flow }
        });
        let mut checked = Vec::new();
        for (mut share, &target) in shares.into_iter().zip(&pullback.targets) {
            let Some(target) = target else { continue };
            let ty = self.state().tape.entries[target].ty;
            // Only these can come from a user's rule.
            if let Share::Dense(share) = &mut share {
                *share = prepare(share).in_session(Some(self.clone()));
                if share.ty.shape != ty.shape || !share.dtype().is_float() {
                    let message =
                        format!("the gradient {} does not fit its tensor, {ty}", share.ty);
                    self.fail(Error::new(ErrorKind::Shape, message));
                    break;
                }
            }
            checked.push((target, ty, share));
        }
        checked
    }
}
