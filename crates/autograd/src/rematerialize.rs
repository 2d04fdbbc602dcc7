//! Rematerialization: the tape does not keep floats that codes can give back.
//!
//! The sums of a product of codes take 32 bits each, and its operands are saved for backward anyway.
//! So the sums, and what cheap ops make of them on the way to BatchNorm, remember those ops. The tape
//! discards their values, and the backward pass applies the same ops again, which gives the same bits.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bitgrad_ir::Op;

use crate::apply::apply_all;
use crate::session::Session;
use crate::tape::Slot;
use crate::tensor::Content;
use crate::{Result, Tensor};

/// The position of an op in a [`Chain`], and of one of its results.
type Position = (usize, usize);

type ChainKey = (Option<Slot>, usize);

/// How to compute a tensor again.
#[derive(Clone)]
pub(crate) struct Rematerialization {
    chain: Arc<Mutex<Chain>>,
    position: Position,
}

/// A product of codes, and the ops that followed from it.
#[derive(Default)]
struct Chain {
    ops: Vec<(Op, Vec<Operand>)>,
    /// What the tape would otherwise have kept.
    saved: Vec<Position>,
    /// The first entry of the tape that saved any.
    first_slot: Option<Slot>,
}

#[derive(Clone)]
enum Operand {
    Kept(Tensor),
    Computed(Position),
}

impl Rematerialization {
    /// Lets the results of an op be rematerialized, if they can be.
    pub fn extend(op: &Op, operands: &[&Tensor], results: &mut [Tensor]) {
        let inherited = operands.iter().find_map(|operand| operand.rematerialization.as_ref());
        let chain = match (op, inherited) {
            (Op::Conv { .. }, _) if operands.iter().all(|operand| operand.dtype().is_code()) => {
                Arc::default()
            }
            // The next product's codes are kept, or each chain would reach back to the input.
            _ if results[0].dtype().is_code() => return,
            (Op::Map { program, .. }, Some(source)) if !program.has_sums() => source.chain.clone(),
            (Op::Reshape(_) | Op::Pool(..), Some(source)) => source.chain.clone(),
            _ => return,
        };
        // A value for each channel, or one for each row, such as a token's scale.
        let is_small = |tensor: &Tensor| {
            tensor.rank() <= 1
                || (tensor.extent(-1) == 1 && tensor.elements() < results[0].elements())
        };
        let operand = |tensor: &&Tensor| match &tensor.rematerialization {
            Some(source) if Arc::ptr_eq(&source.chain, &chain) => {
                Some(Operand::Computed(source.position))
            }
            _ if is_small(tensor) || tensor.dtype().is_code() => Some(Operand::Kept(tensor.bare())),
            _ => None,
        };
        let Some(operands) = operands.iter().map(operand).collect() else { return };
        let ops = &mut lock(&chain).ops;
        for (index, result) in results.iter_mut().enumerate() {
            result.rematerialization =
                Some(Self { chain: chain.clone(), position: (ops.len(), index) });
        }
        ops.push((op.clone(), operands));
    }

    /// Discards the values of a tensor that the tape saves at `slot`, if they can be rematerialized.
    pub fn discard_values(tensor: &mut Tensor, slot: Slot) {
        if let Some(source) = &tensor.rematerialization {
            let mut chain = lock(&source.chain);
            chain.saved.push(source.position);
            chain.first_slot.get_or_insert(slot);
            tensor.content = Content::Discarded;
        }
    }

    /// Tells the chains of saved tensors apart, and orders them as they stand on the tape.
    pub fn chain_key(&self) -> ChainKey {
        (lock(&self.chain).first_slot, Arc::as_ptr(&self.chain).addr())
    }

    /// What its chain keeps alive.
    pub fn kept(&self) -> Vec<Tensor> {
        let kept = |operand| if let Operand::Kept(tensor) = operand { Some(tensor) } else { None };
        self.needed_ops()
            .into_iter()
            .flat_map(|(_, _, operands)| operands)
            .filter_map(kept)
            .collect()
    }

    /// The ops behind the saved tensors, in order.
    fn needed_ops(&self) -> Vec<(usize, Op, Vec<Operand>)> {
        let chain = lock(&self.chain);
        let mut needed = vec![false; chain.ops.len()];
        chain.saved.iter().for_each(|&(at, _)| needed[at] = true);
        let mut ops = Vec::new();
        for (at, (op, operands)) in chain.ops.iter().enumerate().rev() {
            if needed[at] {
                for operand in operands {
                    if let Operand::Computed((earlier, _)) = operand {
                        needed[*earlier] = true;
                    }
                }
                ops.push((at, op.clone(), operands.clone()));
            }
        }
        ops.reverse();
        ops
    }
}

/// The results of the chains that a backward pass has run.
///
/// A chain's results are dropped when another chain is needed. If it is then needed again, they stay
/// until the pass is past it, so that chains whose uses alternate run twice and not once for each.
#[derive(Default)]
pub(crate) struct Rematerialized {
    chains: BTreeMap<ChainKey, HashMap<Position, Tensor>>,
    /// The last chain that ran, if that was its first time.
    fresh: Option<ChainKey>,
}

impl Rematerialized {
    /// A saved tensor, with its values.
    pub fn restore(&mut self, session: &Arc<Session>, saved: &Tensor) -> Tensor {
        let mut restored = saved.clone();
        let Some(source) = restored.rematerialization.take() else { return restored };
        let key = source.chain_key();
        if !self.chains.get(&key).is_some_and(|results| results.contains_key(&source.position)) {
            if let Some(results) = self.fresh.and_then(|fresh| self.chains.get_mut(&fresh)) {
                results.clear();
            }
            self.fresh = Some(key).filter(|key| !self.chains.contains_key(key));
            match run(&source, session) {
                Ok(results) => self.chains.insert(key, results),
                Err(error) => {
                    session.fail(error);
                    restored.content = Content::Poisoned;
                    return restored;
                }
            };
        }
        restored.content = self.chains[&key][&source.position].content.clone();
        restored
    }

    /// Drops the results that only entries after `slot` saved.
    pub fn release_after(&mut self, slot: Slot) {
        while let Some(last) = self.chains.last_entry().filter(|last| last.key().0 > Some(slot)) {
            last.remove();
        }
    }
}

/// All that was saved of a chain is made at once, so that it fuses into one epilogue.
fn run(source: &Rematerialization, session: &Arc<Session>) -> Result<HashMap<Position, Tensor>> {
    let mut results: HashMap<Position, Tensor> = HashMap::new();
    for (at, op, operands) in source.needed_ops() {
        let value = |operand| match operand {
            Operand::Kept(tensor) => Tensor::in_session(tensor, Some(session.clone())),
            Operand::Computed(position) => results[&position].clone(),
        };
        let operands: Vec<Tensor> = operands.into_iter().map(value).collect();
        let made = apply_all(&op, &operands.iter().collect::<Vec<_>>())?;
        results.extend(made.into_iter().enumerate().map(|(index, it)| ((at, index), it)));
    }
    Ok(results)
}

fn lock(chain: &Mutex<Chain>) -> MutexGuard<'_, Chain> {
    chain.lock().unwrap_or_else(PoisonError::into_inner)
}
