//! Finding each leaf's tensors in the file.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use bitgrad_autograd::{Error, ErrorKind, Result, Role, Tensor};

use super::file::{Archive, SavedLayer, Store};
use super::tree::{Model, Part, Wiring};

/// For each leaf, one name and value for each of its weights.
pub(crate) type Weights = Vec<Vec<(String, Tensor)>>;

/// A leaf, and one of its weights.
type Slot = (usize, usize);

pub(crate) fn find(model: &Model, store: Store) -> Result<Weights> {
    match store {
        Store::Archive(archive) => in_archive(model, &archive),
        Store::Layers(layers) => in_layers(model, layers),
    }
}

fn in_archive(model: &Model, archive: &Archive) -> Result<Weights> {
    let mut weights = vec![Vec::new(); model.leaves.len()];
    for (id, (place, op)) in
        model.leaves.iter().enumerate().filter(|(_, (_, op))| !op.weights().is_empty())
    {
        let values = archive
            .weights(&place.location)
            .map_err(|error| error.context(format_args!("layer `{}`", place.path)))?;
        let names: Vec<_> =
            (0..op.weights().len()).map(|weight| usual_name(model, (id, weight))).collect();
        if values.len() != names.len() {
            return Err(miscounted(&place.path, &names, values.len()));
        }
        weights[id] = names.into_iter().zip(values).collect();
    }
    Ok(weights)
}

fn in_layers(model: &Model, layers: Vec<SavedLayer>) -> Result<Weights> {
    let mut saved: HashMap<_, _> =
        layers.into_iter().map(|layer| (layer.name, layer.weights)).collect();
    let mut found = HashMap::new();
    for layer in &model.root.children {
        let [trained, fixed] = slots(model, layer, &mut HashSet::new());
        let slots = [trained, fixed].concat();
        let names: Vec<_> = slots.iter().map(|&slot| usual_name(model, slot)).collect();
        let mut tensors = saved.remove(&*layer.name).unwrap_or_default();
        // The state of Larq's flip ratio is no part of the model, should a file have it.
        tensors.retain(|(name, _)| !name.contains("flip_ratio") || names.contains(name));
        if tensors.len() != slots.len() {
            return Err(miscounted(&layer.name, &names, tensors.len()));
        }
        let order = by_name(&names, &tensors).unwrap_or_else(|| (0..slots.len()).collect());
        for (slot, at) in slots.into_iter().zip(order) {
            found.entry(slot).or_insert_with(|| tensors[at].clone());
        }
    }
    if let Some(stray) =
        saved.iter().filter(|(_, weights)| !weights.is_empty()).map(|(name, _)| name).min()
    {
        let message =
            format!("there are weights for a layer {stray:?}, which the model does not have");
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    let of_leaf = |id| (0..).map_while(|weight| found.remove(&(id, weight))).collect();
    Ok((0..model.leaves.len()).map(of_leaf).collect())
}

/// Keras's `trainable_weights` and `non_trainable_weights`, which it saves one after the other.
fn slots(model: &Model, part: &Rc<Part>, visited: &mut HashSet<*const Part>) -> [Vec<Slot>; 2] {
    let [mut trained, mut fixed] = [Vec::new(), Vec::new()];
    if visited.insert(Rc::as_ptr(part)) {
        if let Wiring::Leaf(id) = part.wiring {
            for (weight, &(_, role)) in model.leaves[id].1.weights().iter().enumerate() {
                if role == Role::Param { &mut trained } else { &mut fixed }.push((id, weight));
            }
        }
        for child in &part.children {
            let [more_trained, more_fixed] = slots(model, child, visited);
            trained.extend(more_trained);
            fixed.extend(more_fixed);
        }
    }
    if part.trainable { [trained, fixed] } else { [Vec::new(), [trained, fixed].concat()] }
}

/// Where each name is among the tensors, if they all are there once. Older files do not record that
/// a nested model was frozen, which changes the order.
fn by_name(names: &[String], tensors: &[(String, Tensor)]) -> Option<Vec<usize>> {
    let mut endings = HashMap::<&str, Vec<usize>>::new();
    for (at, (name, _)) in tensors.iter().enumerate() {
        let starts = [0].into_iter().chain(name.match_indices('/').map(|(slash, _)| slash + 1));
        starts.for_each(|start| endings.entry(&name[start..]).or_default().push(at));
    }
    let mut taken = HashSet::new();
    let only = |name: &String| match endings.get(name.as_str())?[..] {
        [at] if taken.insert(at) => Some(at),
        _ => None,
    };
    names.iter().map(only).collect()
}

fn usual_name(model: &Model, (id, weight): Slot) -> String {
    let (place, op) = &model.leaves[id];
    format!("{}/{}:0", place.name, op.weights()[weight].0)
}

fn miscounted(layer: &str, names: &[String], count: usize) -> Error {
    let message =
        format!("layer {layer:?} needs the weights {names:?}, but the file has {count} for it");
    Error::new(ErrorKind::Mismatch, message)
}
