//! The record of differentiable ops.

mod backward;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use bitgrad_ir::{Origin, Type};

use crate::accumulate::Share;
use crate::rematerialize::Rematerialization;
use crate::session::Session;
use crate::tensor::Content;
use crate::{DType, Result, Tensor};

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
    role: Role,
    /// Whether it belongs to a scan's step: it differs from step to step, or its gradient leads to
    /// something that does.
    is_per_step: bool,
}

#[derive(Clone)]
enum Role {
    /// A tensor with pullbacks of its own.
    Plain,
    /// The result at this position of the op whose [`Joint`] is at a slot.
    Part(Slot, usize),
    /// No tensor, but the rule for the parts that follow it.
    Joint(Arc<Joint>),
}

impl Entry {
    fn targets(&self) -> impl Iterator<Item = Slot> {
        let own = self.pullbacks.iter().flat_map(|it| it.targets.iter().flatten());
        let joint = match &self.role {
            Role::Plain => &[],
            Role::Part(head, _) => std::slice::from_ref(head),
            Role::Joint(joint) => &joint.targets[..],
        };
        own.chain(joint).copied()
    }

    fn saved(&self) -> impl Iterator<Item = &Tensor> {
        let joint = if let Role::Joint(joint) = &self.role { &joint.saved[..] } else { &[] };
        self.pullbacks.iter().flat_map(|pullback| &pullback.saved).chain(joint)
    }
}

type JointBackward = dyn Fn(&JointRequest) -> Result<Vec<(Slot, Tensor)>> + Send + Sync;

/// How the gradients of all of an op's results reach its operands together.
pub(crate) struct Joint {
    pub targets: Vec<Slot>,
    pub saved: Vec<Tensor>,
    /// It may give a target several shares, or none.
    pub backward: Box<JointBackward>,
}

/// What a [`Joint`] rule is given.
pub(crate) struct JointRequest<'a> {
    pub session: &'a Arc<Session>,
    /// By the positions of the results that have one.
    pub gradients: &'a BTreeMap<usize, Tensor>,
    pub saved: &'a [Tensor],
    /// Whether the gradient at a slot is wanted.
    pub is_needed: &'a dyn Fn(Slot) -> bool,
    /// Whether the rule's own ops go on the tape.
    pub taped: bool,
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
        (self.entries.iter().flat_map(Entry::saved))
            .flat_map(|tensor| match &tensor.rematerialization {
                Some(source) if chains.insert(source.chain_key()) => source.kept(),
                Some(_) => Vec::new(),
                None => vec![tensor.clone()],
            })
            .filter(|tensor| match &tensor.content {
                Content::Stored(storage) => seen.insert(Arc::as_ptr(storage).addr()),
                Content::Symbol(value) => seen.insert(usize::MAX - value.index()),
                Content::PerStep(..) | Content::Poisoned | Content::Discarded => false,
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
                entry.targets().for_each(|target| reached[target] = true);
            }
        }
        reached
    }

    /// The entries of a scan's step that a gradient at `outputs` would reach, and those at which it
    /// would leave the step.
    pub fn reached_in_body(&self, mut outputs: Vec<Slot>) -> (BTreeSet<Slot>, BTreeSet<Slot>) {
        let (mut inside, mut outside) = (BTreeSet::new(), BTreeSet::new());
        while let Some(slot) = outputs.pop() {
            if !self.entries[slot].is_per_step {
                outside.insert(slot);
            } else if inside.insert(slot) {
                outputs.extend(self.entries[slot].targets());
            }
        }
        (inside, outside)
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
            if slot < start || self.entries[slot].targets().next().is_none() {
                return false;
            }
            reached.extend(self.entries[slot].targets());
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
            leads[index] =
                leads[index] || entry.targets().any(|it| it >= first && leads[it - first]);
        }
        move |slot| slot >= first && leads[slot - first]
    }
}

impl Session {
    /// The same value at a new position on the tape, so far without a way back.
    #[track_caller]
    pub fn watch(self: &Arc<Self>, tensor: &Tensor) -> Tensor {
        let entry = Entry {
            ty: tensor.ty,
            origin: self.origin(),
            pullbacks: Vec::new(),
            role: Role::Plain,
            is_per_step: tensor.is_per_step(),
        };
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
        let entries = &mut self.state().tape.entries;
        let is_per_step = pullback.targets.iter().flatten().any(|&it| entries[it].is_per_step);
        entries[slot].is_per_step |= is_per_step;
        entries[slot].pullbacks.push(Arc::new(pullback));
    }

    /// The position of a [`Joint`] rule, which must come before its parts.
    #[track_caller]
    pub fn begin_joint(self: &Arc<Self>) -> Slot {
        self.watch(&0.0.into()).slot.expect("it was just watched")
    }

    /// [`watch`](Self::watch), for one result of the op whose rule is at `head`.
    #[track_caller]
    pub fn watch_part(self: &Arc<Self>, result: &Tensor, head: Slot, part: usize) -> Tensor {
        let watched = self.watch(result);
        let slot = watched.slot.expect("it was just watched");
        self.state().tape.entries[slot].role = Role::Part(head, part);
        watched
    }

    pub fn finish_joint(&self, head: Slot, mut joint: Joint) {
        joint.saved.iter_mut().for_each(|tensor| Rematerialization::discard_values(tensor, head));
        self.state().tape.entries[head].role = Role::Joint(Arc::new(joint));
    }
}
