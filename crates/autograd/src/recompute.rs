//! The tape does not keep floats that bits can give back.
//!
//! The sums of a binary product take 32 bits each, and its operands are saved for backward anyway.
//! So the sums, and what cheap ops make of them on the way to BatchNorm, carry a recipe. The tape
//! keeps the recipe, and the backward pass applies the same ops again, which gives the same bits.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bitgrad_ir::Op;

use crate::apply::apply_all;
use crate::session::Session;
use crate::tape::Slot;
use crate::tensor::Content;
use crate::{DType, Result, Tensor};

/// A step of a [`Chain`], and one of its results.
type Place = (usize, usize);

type ChainKey = (Option<Slot>, usize);

/// How to compute a tensor again.
#[derive(Clone)]
pub(crate) struct Recipe {
    chain: Arc<Mutex<Chain>>,
    place: Place,
}

/// A binary product, and the ops that followed from it.
#[derive(Default)]
struct Chain {
    steps: Vec<(Op, Vec<Operand>)>,
    /// What the tape would otherwise have kept.
    saved: Vec<Place>,
    /// The first entry of the tape that saved any.
    first_slot: Option<Slot>,
}

#[derive(Clone)]
enum Operand {
    Kept(Tensor),
    Computed(Place),
}

impl Recipe {
    /// Gives the results of an op a recipe, if they can have one.
    pub fn extend(op: &Op, operands: &[&Tensor], results: &mut [Tensor]) {
        let inherited = operands.iter().find_map(|operand| operand.recipe.as_ref());
        let chain = match (op, inherited) {
            (Op::Conv { .. }, _)
                if operands.iter().all(|operand| operand.dtype() == DType::Bit) =>
            {
                Arc::default()
            }
            // The next product's bits are kept, or each chain would reach back to the input.
            _ if results[0].dtype() == DType::Bit => return,
            (Op::Map { program, .. }, Some(recipe)) if !program.has_sums() => recipe.chain.clone(),
            (Op::Reshape(_) | Op::Pool(..), Some(recipe)) => recipe.chain.clone(),
            _ => return,
        };
        let operand = |tensor: &&Tensor| match &tensor.recipe {
            Some(recipe) if Arc::ptr_eq(&recipe.chain, &chain) => {
                Some(Operand::Computed(recipe.place))
            }
            _ if tensor.rank() <= 1 || tensor.dtype() == DType::Bit => {
                Some(Operand::Kept(tensor.bare()))
            }
            _ => None,
        };
        let Some(operands) = operands.iter().map(operand).collect() else { return };
        let steps = &mut lock(&chain).steps;
        for (index, result) in results.iter_mut().enumerate() {
            result.recipe = Some(Self { chain: chain.clone(), place: (steps.len(), index) });
        }
        steps.push((op.clone(), operands));
    }

    /// Lets go of the values of a tensor that the tape saves at `slot`, if it has a recipe.
    pub fn forget_values(tensor: &mut Tensor, slot: Slot) {
        if let Some(recipe) = &tensor.recipe {
            let mut chain = lock(&recipe.chain);
            chain.saved.push(recipe.place);
            chain.first_slot.get_or_insert(slot);
            tensor.content = Content::Poisoned;
        }
    }

    /// Tells the chains of saved tensors apart, and orders them as they stand on the tape.
    pub fn chain_key(&self) -> ChainKey {
        (lock(&self.chain).first_slot, Arc::as_ptr(&self.chain).addr())
    }

    /// What its chain keeps alive.
    pub fn kept(&self) -> Vec<Tensor> {
        let kept = |operand| if let Operand::Kept(tensor) = operand { Some(tensor) } else { None };
        self.needed_steps()
            .into_iter()
            .flat_map(|(_, _, operands)| operands)
            .filter_map(kept)
            .collect()
    }

    /// The steps behind the saved tensors, in order.
    fn needed_steps(&self) -> Vec<(usize, Op, Vec<Operand>)> {
        let chain = lock(&self.chain);
        let mut needed = vec![false; chain.steps.len()];
        chain.saved.iter().for_each(|&(step, _)| needed[step] = true);
        let mut steps = Vec::new();
        for (step, (op, operands)) in chain.steps.iter().enumerate().rev() {
            if needed[step] {
                for operand in operands {
                    if let Operand::Computed((source, _)) = operand {
                        needed[*source] = true;
                    }
                }
                steps.push((step, op.clone(), operands.clone()));
            }
        }
        steps.reverse();
        steps
    }
}

/// The results of the chains that a backward pass has run.
///
/// A chain's results are dropped when another chain is needed. If it is then needed again, they stay
/// until the pass is past it, so that chains whose uses alternate run twice and not once for each.
#[derive(Default)]
pub(crate) struct Recomputed {
    chains: BTreeMap<ChainKey, HashMap<Place, Tensor>>,
    /// The last chain that ran, if that was its first time.
    fresh: Option<ChainKey>,
}

impl Recomputed {
    /// A saved tensor, with its values.
    pub fn restore(&mut self, session: &Arc<Session>, saved: &Tensor) -> Tensor {
        let mut restored = saved.clone();
        let Some(recipe) = restored.recipe.take() else { return restored };
        let key = recipe.chain_key();
        if !self.chains.get(&key).is_some_and(|results| results.contains_key(&recipe.place)) {
            if let Some(results) = self.fresh.and_then(|fresh| self.chains.get_mut(&fresh)) {
                results.clear();
            }
            self.fresh = Some(key).filter(|key| !self.chains.contains_key(key));
            match run(&recipe, session) {
                Ok(results) => self.chains.insert(key, results),
                Err(error) => {
                    session.fail(error);
                    return restored;
                }
            };
        }
        restored.content = self.chains[&key][&recipe.place].content.clone();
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
fn run(recipe: &Recipe, session: &Arc<Session>) -> Result<HashMap<Place, Tensor>> {
    let mut results: HashMap<Place, Tensor> = HashMap::new();
    for (step, op, operands) in recipe.needed_steps() {
        let value = |operand| match operand {
            Operand::Kept(tensor) => Tensor::in_session(tensor, Some(session.clone())),
            Operand::Computed(place) => results[&place].clone(),
        };
        let operands: Vec<Tensor> = operands.into_iter().map(value).collect();
        let made = apply_all(&op, &operands.iter().collect::<Vec<_>>())?;
        results.extend(made.into_iter().enumerate().map(|(index, it)| ((step, index), it)));
    }
    Ok(results)
}

fn lock(chain: &Mutex<Chain>) -> MutexGuard<'_, Chain> {
    chain.lock().unwrap_or_else(PoisonError::into_inner)
}
