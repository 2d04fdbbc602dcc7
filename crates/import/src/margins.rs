//! Moves a padding with zeros into the convolution behind it.
//!
//! Zeros around signs make three levels, which no bit can hold. A convolution that pads by itself
//! takes the signs alone, and stays packed.

use crate::config::Model;
use crate::program::{Flat, Node};

/// Before and after each spatial axis.
pub(crate) type Margins = Vec<(usize, usize)>;

/// What a leaf has to do with padding.
pub(crate) enum Border {
    Other,
    /// It only surrounds its input with zeros.
    Adds(Margins),
    /// It is a convolution that neither pads nor quantizes its input. Its windows span this much.
    Takes(Vec<usize>),
}

/// Has each convolution that can read its input from before the padding. Returns the margins that
/// each leaf must then add by itself.
pub(crate) fn absorb(flat: &mut Flat, model: &Model) -> Vec<Option<Margins>> {
    let levels = flat.levels(model);
    // The margins that hide the levels of a leaf's input, and the value inside them.
    let padded = |leaf: usize, input: usize| {
        let Border::Takes(spans) = &model.leaves[leaf].1.border else { return None };
        let (padding, inner) = flat.producer(model, input)?;
        let Border::Adds(margins) = &padding.border else { return None };
        let within =
            |(&(before, after), &span): (&(usize, usize), &usize)| before.max(after) < span;
        let fits = margins.len() == spans.len() && margins.iter().zip(spans).all(within);
        (fits && levels[inner].is_some() && levels[input].is_none()).then_some((margins, inner))
    };
    let mut calls = vec![Vec::new(); model.leaves.len()];
    for (at, node) in flat.nodes.iter().enumerate() {
        if let Node::Call { leaf, arguments, .. } = node {
            calls[*leaf].push(padded(*leaf, arguments[0]).map(|found| (at, found)));
        }
    }
    // A shared layer is built once, so all its calls must agree.
    let rewire = |calls: Vec<Option<_>>| {
        let calls: Vec<(usize, (&Margins, usize))> = calls.into_iter().collect::<Option<_>>()?;
        let &(_, (margins, _)) = calls.first()?;
        if calls.iter().any(|(_, (other, _))| *other != margins) {
            return None;
        }
        for (at, (_, inner)) in calls {
            if let Node::Call { arguments, .. } = &mut flat.nodes[at] {
                arguments[0] = inner;
            }
        }
        Some(margins.clone())
    };
    calls.into_iter().map(rewire).collect()
}
