use serde_json::Value;

use crate::keras::operands::{Node, source};
use crate::keras::options::Options;
use crate::keras::tree::Source;

/// Of one call of an op.
pub(super) struct Arguments<'o, 'p, 'a> {
    pub options: &'o mut Options<'p, 'a>,
    /// Its operands: the tensors of its first argument, then those asked for by name.
    pub tensors: Vec<Source<Node>>,
}

impl<'o, 'p, 'a> Arguments<'o, 'p, 'a> {
    pub fn new(options: &'o mut Options<'p, 'a>, first: &[Value]) -> Self {
        let mut arguments = Self { options, tensors: Vec::new() };
        first.iter().for_each(|value| arguments.push("input", value));
        arguments
    }

    /// Takes the argument `key` as the next operand.
    pub fn tensor(&mut self, key: &str) {
        let value = self.options.take(key).unwrap_or_default();
        self.push(key, &value);
    }

    pub fn push(&mut self, key: &str, value: &Value) {
        match source(value) {
            Some(source) => self.tensors.push(source),
            None => self.options.refuse_value(key, value),
        }
    }
}
