//! Gives the layers that are tied one variable.

use std::collections::HashMap;
use std::sync::Arc;

use bitgrad_autograd::internal::{self, Extents, Shared};
use bitgrad_autograd::{Cx, Tensor, Vars};

use super::movement;
use crate::graph::{Graph, Op, TiedWeight};

pub(super) struct Ties<'a> {
    graph: &'a Graph,
    /// For a layer and a place among its weights: the position of its tie, and its part in that.
    uses: HashMap<(usize, usize), (usize, &'a TiedWeight)>,
    /// The variable of each tie has the path of the first weight that is built.
    paths: HashMap<usize, String>,
}

impl<'a> Ties<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let uses = graph.ties.iter().enumerate().flat_map(|(at, tie)| {
            tie.uses.iter().map(move |own| ((own.layer, own.place), (at, own)))
        });
        Self { graph, uses: uses.collect(), paths: HashMap::new() }
    }

    /// Prepares the weight that a layer is about to make at `path`, and tells whether it is tied.
    pub fn share(&mut self, vars: &mut Vars, (layer, place): (usize, usize), path: &str) -> bool {
        let Some(&(at, own)) = self.uses.get(&(layer, place)) else { return false };
        let (tie, moves) = (&self.graph.ties[at], own.moves.clone());
        let shape = self.graph.layers[layer].weights[place].1.dims().to_vec();
        let arrangement = Arc::new(move |cx: &Cx, stored: &Tensor| {
            let moved = moves.iter().fold(stored.clone(), |x, (op, further)| {
                movement::apply(cx, op, &[&[x], &further[..]].concat())
            });
            moved.reshape(&shape)
        });
        let is_first = !self.paths.contains_key(&at);
        let shared = Shared {
            path: self.paths.entry(at).or_insert_with(|| path.into()).clone(),
            value: tie.value.clone(),
            is_constrained: is_first && tie.uses.iter().all(|own| self.is_clipped(own)),
            arrangement,
        };
        internal::share(vars, path, shared);
        true
    }

    fn is_clipped(&self, weight: &TiedWeight) -> bool {
        let Op::Product(settings) = &self.graph.layers[weight.layer].op else { return false };
        let quantizer = settings.kernel.quantizer.as_ref().filter(|_| weight.place == 0);
        quantizer.is_some_and(|quantizer| quantizer.constraint().is_some())
    }
}
