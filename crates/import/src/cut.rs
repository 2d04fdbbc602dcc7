//! Ending a model at some of its layers.

use bitgrad_autograd::{Error, ErrorKind, Result};

use crate::config::Model;
use crate::leaf::Kind;
use crate::program::{Flat, Node};

/// How many layers an error lists, from the model's end.
const LISTED: usize = 40;

impl Flat {
    /// Makes the results of these layers the outputs, and drops what they do not need. Returns a
    /// name for each output.
    pub(crate) fn cut(&mut self, model: &Model, layers: &[String]) -> Result<Vec<String>> {
        let (mut outputs, mut names) = (Vec::new(), Vec::new());
        for layer in layers {
            let results = self.results_of(layer)?;
            outputs.extend(results);
            names.extend(results.iter().map(|_| layer.clone()));
        }
        self.outputs = outputs;
        self.keep(&self.needed(model));
        Ok(names)
    }

    fn results_of(&self, layer: &str) -> Result<&[usize]> {
        let mut calls = self.layers.iter().filter(|(part, _)| part.name == layer);
        let message = match (calls.next(), calls.next()) {
            (Some((_, results)), None) => return Ok(results),
            (Some(_), Some(_)) => {
                format!("`{layer}` is called more than once, so it has no single output")
            }
            (None, _) => {
                let last = &self.layers[self.layers.len().saturating_sub(LISTED)..];
                let names: Vec<_> = last.iter().map(|(part, _)| &part.name).collect();
                format!("there is no layer `{layer}`; the model ends with {names:?}")
            }
        };
        Err(Error::new(ErrorKind::Usage, message))
    }

    /// For each value, whether it is an input, leads to an output, or is a penalty on one that does.
    fn needed(&self, model: &Model) -> Vec<bool> {
        let mut needed = [vec![true; self.inputs], vec![false; self.nodes.len()]].concat();
        self.outputs.iter().for_each(|&value| needed[value] = true);
        let calls = self.nodes.iter().enumerate().filter_map(|(at, node)| match node {
            Node::Call { leaf, arguments, .. } => Some((self.inputs + at, *leaf, arguments)),
            Node::Constant(_) => None,
        });
        for (value, _, arguments) in calls.clone().rev() {
            if needed[value] {
                arguments.iter().for_each(|&argument| needed[argument] = true);
            }
        }
        for (value, leaf, arguments) in calls {
            let is_penalty = model.leaves[leaf].1.kind == Kind::Penalty;
            needed[value] |= is_penalty && arguments.iter().all(|&argument| needed[argument]);
        }
        needed
    }

    fn keep(&mut self, needed: &[bool]) {
        let before = |count: &mut usize, &kept: &bool| {
            Some(std::mem::replace(count, *count + usize::from(kept)))
        };
        let numbers: Vec<usize> = needed.iter().scan(0, before).collect();
        let renumber = |values: &mut [usize]| values.iter_mut().for_each(|at| *at = numbers[*at]);
        let mut kept = needed[self.inputs..].iter();
        self.nodes.retain(|_| kept.next() == Some(&true));
        for node in &mut self.nodes {
            if let Node::Call { arguments, .. } = node {
                renumber(arguments);
            }
        }
        renumber(&mut self.outputs);
        self.layers.clear();
    }
}
