//! All that a model has and bitgrad cannot import, as one error.

use std::collections::HashMap;

use bitgrad_autograd::internal::Origin;
use bitgrad_autograd::{Error, ErrorKind, Result};

/// How many causes the error has, and how many nodes for each.
const LISTED: (usize, usize) = (100, 3);

#[derive(Default)]
pub(super) struct Refusals {
    /// Each cause, with the nodes that have it.
    causes: Vec<(String, Vec<String>)>,
    positions: HashMap<String, usize>,
    is_damaged: bool,
}

impl Refusals {
    pub fn note(&mut self, op: &str, layer: String, error: Error) {
        self.is_damaged |= error.kind() != ErrorKind::Unsupported;
        let cause = format!("{}: {}", op.escape_debug(), Origin::forget_line(error));
        let position = *self.positions.entry(cause.clone()).or_insert(self.causes.len());
        if position == self.causes.len() {
            self.causes.push((cause, Vec::new()));
        }
        self.causes[position].1.push(layer);
    }

    pub fn check(&self) -> Result<()> {
        if self.causes.is_empty() {
            return Ok(());
        }
        let more = |count: usize, listed: usize| {
            if count > listed { format!(" and {} more", count - listed) } else { String::new() }
        };
        let mut message = String::from("cannot import this model:");
        for (cause, layers) in self.causes.iter().take(LISTED.0) {
            let (first, rest) =
                (layers[..layers.len().min(LISTED.1)].join("`, `"), more(layers.len(), LISTED.1));
            message += &format!("\n- {cause} (in `{first}`{rest})");
        }
        message += &more(self.causes.len(), LISTED.0);
        if self.is_damaged {
            return Err(Error::new(ErrorKind::Format, message));
        }
        message +=
            "\nExport the model without these, or end it in front of them with `output_layer`";
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}
