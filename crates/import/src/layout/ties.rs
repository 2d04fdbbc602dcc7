//! Finds the weights that are one constant, however it was moved on its way to each layer.

use std::collections::BTreeMap;

use bitgrad_autograd::Result;

use super::writer::{Taken, Writer};
use crate::graph::{Tie, TiedWeight, Value};

/// What following one movement counts as, in elements, since any number of layers may follow it.
const COST_OF_A_MOVE: usize = 64;

impl Writer {
    /// Among these weights, of which only the parameters count.
    pub(super) fn ties(&self, weights: &[Taken]) -> Result<Vec<Tie>> {
        let mut sources: BTreeMap<Value, Vec<_>> = BTreeMap::new();
        for &(layer, place, mut value) in weights {
            let mut moves = Vec::new();
            while let Some(moved) = self.facts(value, |facts| facts.moved.clone()) {
                self.spend(COST_OF_A_MOVE)?;
                value = moved.1[0];
                moves.push(moved);
            }
            sources.entry(value).or_default().push((layer, place, moves));
        }
        let mut ties = Vec::new();
        for (source, weights) in sources.into_iter().filter(|(_, weights)| weights.len() > 1) {
            // Exporters store equal tensors once, as all of a fresh model's zeros and ones are.
            let value = self.scanned(source)?;
            if value.to_vec::<f32>().windows(2).all(|pair| pair[0] == pair[1]) {
                continue;
            }
            let mut uses = Vec::new();
            for (layer, place, backwards) in weights {
                let mut moves = Vec::new();
                for (op, operands) in backwards.iter().rev().map(|moved| &**moved) {
                    let further = operands[1..].iter().map(|&operand| self.evaluated(operand));
                    moves.push((op.clone(), further.collect::<Result<_>>()?));
                }
                uses.push(TiedWeight { layer, place, moves });
            }
            ties.push(Tie { value, uses });
        }
        Ok(ties)
    }
}
