//! What each operator's layer is called. A file names only tensors.

use std::collections::HashMap;

use bitgrad_autograd::{Error, ErrorKind};

use super::file::{File, Id, text};

/// How many layers an error lists, from the model's end.
const LISTED: usize = 40;

pub(super) struct Names {
    layers: Vec<String>,
    tensors: HashMap<String, Id>,
}

impl Names {
    /// A layer has the name of the output that it gives, or else of its result. The converter
    /// joins the names of the ops that it fuses with `;`, and the first of them is kept.
    pub fn of(file: &File) -> Self {
        let ports: HashMap<Id, &str> =
            file.outputs.iter().map(|port| (port.tensor, &*port.name)).collect();
        let (mut layers, mut tensors) = (Vec::new(), HashMap::new());
        for (at, operator) in file.operators.iter().enumerate() {
            let mut first = None;
            for &id in &operator.outputs {
                let whole = text(file.tensors[id].name);
                let own = ports.get(&id).copied().or(whole.split(';').find(|own| !own.is_empty()));
                let mut name = own.unwrap_or(&operator.name).to_string();
                if tensors.contains_key(&name) {
                    name = format!("{name}_{at}");
                }
                tensors.entry(name.clone()).or_insert(id);
                first.get_or_insert(name);
            }
            layers.push(first.unwrap_or_default());
        }
        for (id, tensor) in file.tensors.iter().enumerate() {
            tensors.entry(text(tensor.name).into()).or_insert(id);
        }
        Self { layers, tensors }
    }

    pub fn of_operator(&self, at: usize) -> &str {
        &self.layers[at]
    }

    /// By its layer's name, or by its own.
    pub fn tensor(&self, name: &str) -> Option<Id> {
        self.tensors.get(name).or_else(|| self.tensors.get(&*text(name.as_bytes()))).copied()
    }

    pub fn unknown(&self, wanted: &[String]) -> Error {
        let name = wanted.iter().find(|name| self.tensor(name).is_none()).map_or("", |name| name);
        let last = &self.layers[self.layers.len().saturating_sub(LISTED)..];
        let message = format!("there is no layer `{name}`; the model ends with {last:?}");
        Error::new(ErrorKind::Usage, message)
    }
}
