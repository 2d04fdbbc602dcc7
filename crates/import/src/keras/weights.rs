//! Finding each leaf's tensors in the file.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use bitgrad_autograd::{Error, ErrorKind, Result, Role, Tensor};

use super::file::{Objects, SavedLayer, Store};
use super::tree::{Model, Part, Place, Wiring};
use crate::graph::Op;

/// For each leaf, one name and value for each of its weights.
pub(crate) type Weights = Vec<Vec<(String, Tensor)>>;

/// A leaf, and one of its weights.
type Slot = (usize, usize);

pub(crate) fn find(model: &Model, store: Store) -> Result<Weights> {
    match store {
        Store::Objects(objects) => in_objects(model, &*objects),
        Store::Layers(layers) => in_layers(model, layers),
    }
}

fn in_objects(model: &Model, objects: &dyn Objects) -> Result<Weights> {
    let of_leaf = |(id, (place, op)): (usize, &(Place, Op))| {
        // A weight's name starts with the path to the inner layer that holds it, if one does.
        let mut by_holder = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (weight, (path, role)) in op.weights().into_iter().enumerate() {
            let (holder, name) = path.rsplit_once('/').unwrap_or(("", path));
            let (weights, variables) = by_holder.entry(holder).or_default();
            weights.push(weight);
            variables.push((name, role));
        }
        let mut found = BTreeMap::new();
        for (holder, (weights, variables)) in by_holder {
            let values = objects.variables(&place.location.attribute(holder), &variables);
            let values =
                values.map_err(|error| error.context(format_args!("layer `{}`", place.path)));
            found.extend(weights.into_iter().zip(values?));
        }
        let named = |(weight, (name, value)): (_, (Option<_>, _))| {
            (name.unwrap_or_else(|| usual_name(model, (id, weight))), value)
        };
        Ok(found.into_iter().map(named).collect())
    };
    model.leaves.iter().enumerate().map(of_leaf).collect()
}

/// The order of `model.get_weights()`: a model has its layers' weights in turn.
pub(crate) fn order(model: &Model) -> Vec<Slot> {
    let (mut order, mut visited, mut waiting) = (Vec::new(), HashSet::new(), vec![&model.root]);
    while let Some(part) = waiting.pop() {
        match part.wiring {
            Wiring::Model(_) if visited.insert(Rc::as_ptr(part)) => {
                waiting.extend(layers_of(part).iter().rev())
            }
            _ => order.extend(slots(model, part, &mut visited).concat()),
        }
    }
    order
}

fn layers_of(model: &Part) -> &[Rc<Part>] {
    &model.children[0].children
}

/// Weights that were saved apart may come from another instance of the model, where Keras numbered
/// the names on. Like `load_weights`, this pairs the layers in order, unless all names are there.
fn rename_in_order(model: &Model, saved: &mut [SavedLayer]) {
    let has_weights = |layer: &&Rc<Part>| slots(model, layer, &mut HashSet::new()) != [[], []];
    let own: Vec<_> = layers_of(&model.root).iter().filter(has_weights).collect();
    let names: HashSet<_> = saved.iter().map(|layer| &*layer.name).collect();
    if own.len() == saved.len() && !own.iter().all(|layer| names.contains(&*layer.name)) {
        saved.iter_mut().zip(own).for_each(|(saved, own)| saved.name = own.name.to_string());
    }
}

fn in_layers(model: &Model, mut layers: Vec<SavedLayer>) -> Result<Weights> {
    layers.retain(|layer| !layer.weights.is_empty());
    rename_in_order(model, &mut layers);
    let mut saved: HashMap<_, _> =
        layers.into_iter().map(|layer| (layer.name, layer.weights)).collect();
    let mut found = HashMap::new();
    for layer in layers_of(&model.root) {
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
    if let Some(stray) = saved.keys().min() {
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
    format!("{}/{}:0", place.name_scope.as_ref().unwrap_or(&place.name), op.weights()[weight].0)
}

fn miscounted(layer: &str, names: &[String], count: usize) -> Error {
    let message =
        format!("layer {layer:?} needs the weights {names:?}, but the file has {count} for it");
    Error::new(ErrorKind::Mismatch, message)
}
