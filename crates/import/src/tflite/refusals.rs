//! Collects all that cannot be imported.

use std::collections::HashMap;

use bitgrad_autograd::{ErrorKind, Result};

use crate::limits::unsupported;

/// An error lists no more kinds of refusal than this.
const LISTED: usize = 100;

const WAYS_ROUND: &str = "In Rust, end the model in front of them with `output_layer`, \
    or import the Keras model that the file was made from, or an ONNX export of it.";

#[derive(Default)]
pub(super) struct Refusals {
    /// For each subject and reason: its place in the order, its first layer, and its count.
    seen: HashMap<(String, String), (usize, Option<String>, usize)>,
}

impl Refusals {
    /// Keeps a refusal, and returns any other error.
    pub fn note(&mut self, subject: &str, layer: Option<&str>, outcome: Result<()>) -> Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        if error.kind() == ErrorKind::Unsupported {
            let first = (self.seen.len(), layer.map(String::from), 0);
            self.seen.entry((subject.into(), error.to_string())).or_insert(first).2 += 1;
        // What follows a refusal is read from stand-ins, which may not fit it.
        } else if self.seen.is_empty() {
            return Err(match layer {
                Some(layer) => error.context(format_args!("{subject} at `{layer}`")),
                None => error.context(subject),
            });
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        if self.seen.is_empty() {
            return Ok(());
        }
        let mut all: Vec<_> = self.seen.into_iter().collect();
        all.sort_by_key(|(_, (order, ..))| *order);
        let mut message = String::from("cannot import this model:\n");
        for ((subject, why), (_, layer, count)) in all.iter().take(LISTED) {
            let place = layer.as_ref().map(|layer| format!(" at `{layer}`")).unwrap_or_default();
            let more = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            message += &format!("  {subject}{place}{more}: {why}\n");
        }
        if all.len() > LISTED {
            message += &format!("  and {} more\n", all.len() - LISTED);
        }
        Err(unsupported(message + WAYS_ROUND))
    }
}
