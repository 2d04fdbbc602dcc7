//! Functional models: which results each call of a layer takes.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::convert::Infallible;
use std::rc::Rc;

use serde_json::{Map, Value};

use super::entries::{Entries, input};
use super::operands::{Node, reference, source};
use super::ops;
use super::options::Options;
use super::tree::{ChildCall, Functional, Interface, Keywords, Part, Source, Wiring};
use crate::graph::Input;

struct Unsorted {
    layer: String,
    /// Among the layer's calls in this model.
    ordinal: u64,
    child: usize,
    arguments: Vec<Source<Node>>,
    keywords: Keywords<Source<Node>>,
}

pub(super) fn functional(options: &mut Options) -> Rc<Part> {
    let (mut children, mut calls, mut declared) = (Vec::new(), Vec::new(), HashMap::new());
    let (mut entries, mut sizes) = (Entries::of(options), HashSet::new());
    while let Some(mut entry) = entries.next(options) {
        let layer = entry.place.name.clone();
        let nodes = entry.object.get_mut("inbound_nodes").map_or(Value::Null, Value::take);
        let nodes = nodes.as_array().map_or(&[][..], Vec::as_slice);
        if entry.class == "InputLayer" {
            declared.insert(layer, entry.read(options, input));
        } else if ops::CLASSES.contains(&entry.class.as_str()) {
            // An op's settings are the arguments of its call.
            for (ordinal, node) in (0..).zip(nodes) {
                let (first, keywords) = arguments(node);
                let mut op =
                    Options::new(options.parser, entry.place.clone(), entry.object.clone());
                op.keys.extend(keywords);
                let (part, arguments) = ops::op(&mut op, first, &mut sizes);
                op.finish();
                calls.push(Unsorted {
                    layer: layer.clone(),
                    ordinal,
                    child: children.len(),
                    arguments,
                    keywords: Keywords::default(),
                });
                children.push(part);
            }
        } else {
            for (ordinal, node) in (0..).zip(nodes) {
                let (arguments, keywords) = layer_call(options, &entry.class, &layer, node);
                calls.push(Unsorted {
                    layer: layer.clone(),
                    ordinal,
                    child: children.len(),
                    arguments,
                    keywords,
                });
            }
            children.push(entry.layer(options));
        }
    }

    let (mut inputs, mut input_layers) = (Vec::new(), Vec::new());
    for (name, (layer, _), _) in ends(options, "input_layers") {
        match declared.remove(&layer) {
            Some(input) => inputs.push(Input { name, ..input }),
            None => options.refuse(format_args!("its input {layer:?} is not an InputLayer")),
        }
        input_layers.push(layer);
    }
    let (outputs, sources) = ends(options, "output_layers")
        .into_iter()
        .map(|(name, node, tensor)| (name, Source::Result(node, tensor)))
        .unzip();
    let shapes = inputs.iter().map(|input| input.shape.clone()).collect();
    options.parser.interface = Some(Interface { inputs, outputs });
    match sorted(&input_layers, calls, sources) {
        Ok(graph) => {
            let model = options.part(Wiring::Functional(graph), children);
            options.part(Wiring::Model(shapes), [model])
        }
        Err(cause) => {
            options.refuse(cause);
            options.chain([])
        }
    }
}

/// The lists that start with a name, in the order in which TensorFlow flattens them, and the key
/// that each is under.
fn flatten<'v>(
    value: &'v Value,
    key: Option<&'v str>,
    found: &mut Vec<(Option<&'v str>, &'v Value)>,
) {
    match value {
        Value::Array(items) if !value[0].is_string() => {
            items.iter().for_each(|item| flatten(item, None, found))
        }
        Value::Object(members) => {
            let mut members: Vec<_> = members.iter().collect();
            members.sort_by_key(|(key, _)| *key);
            members.into_iter().for_each(|(key, member)| flatten(member, Some(key), found));
        }
        _ => found.push((key, value)),
    }
}

/// A model's inputs or outputs: the name of each, its node and its tensor.
fn ends(options: &mut Options, key: &str) -> Vec<(String, Node, usize)> {
    let (value, mut found) = (options.take(key).unwrap_or_default(), Vec::new());
    flatten(&value, None, &mut found);
    let named = |(key, end): (Option<&str>, &Value)| {
        reference(end).map(|(node, tensor)| (key.unwrap_or(&node.0).into(), node, tensor))
    };
    let ends: Option<Vec<_>> = found.into_iter().map(named).collect();
    ends.filter(|ends| !ends.is_empty()).unwrap_or_else(|| {
        options.refuse_value(key, &value);
        Vec::new()
    })
}

/// The tensors or constants in a call's first argument, and its other arguments.
fn arguments(node: &Value) -> (Vec<Value>, Map<String, Value>) {
    let mut found = Vec::new();
    flatten(node, None, &mut found);
    let keywords = found.first().and_then(|(_, first)| first[3].as_object()).cloned();
    let first = found
        .into_iter()
        .map(|(_, item)| if item[0] == "_CONSTANT_VALUE" { &item[2] } else { item });
    (first.cloned().collect(), keywords.unwrap_or_default())
}

fn layer_call(
    model: &mut Options,
    class: &str,
    layer: &str,
    node: &Value,
) -> (Vec<Source<Node>>, Keywords<Source<Node>>) {
    let (first, mut named) = arguments(node);
    named.retain(|_, value| !value.is_null());
    let flag = |named: &mut Map<_, _>, key| named.remove(key).map(|it| it != false && it != 0);
    // One that is no tensor stays, to be refused.
    let tensor = |named: &mut Map<_, _>, key| {
        let tensor = named.get(key).and_then(source)?;
        named.remove(key);
        Some(tensor)
    };
    let (training, mask) = (flag(&mut named, "training"), tensor(&mut named, "mask"));
    let mut keywords = Keywords { training, mask, ..Keywords::default() };
    if class == "MultiHeadAttention" {
        [keywords.value, keywords.key, keywords.attention_mask] =
            ["value", "key", "attention_mask"].map(|key| tensor(&mut named, key));
        [keywords.use_causal_mask, keywords.return_attention_scores] =
            ["use_causal_mask", "return_attention_scores"]
                .map(|key| flag(&mut named, key) == Some(true));
    }
    for key in named.keys() {
        model
            .refuse(format_args!("the argument {key:?} of the call of {layer:?} is not supported"));
    }
    let sources: Option<Vec<_>> = first.iter().map(source).collect();
    if sources.is_none() {
        model.refuse(format_args!("the inputs of {layer:?} are neither tensors nor numbers"));
    }
    (sources.unwrap_or_default(), keywords)
}

/// Puts each call behind those whose results it takes, and otherwise keeps the file's order.
fn sorted(
    inputs: &[String],
    calls: Vec<Unsorted>,
    outputs: Vec<Source<Node>>,
) -> Result<Functional, String> {
    // A nested model's own inputs may or may not count as its call 0, so the lowest number in use
    // is taken for its first call here.
    let mut first = HashMap::<&str, u64>::new();
    let sources =
        calls.iter().flat_map(|call| call.arguments.iter().chain(call.keywords.tensors()));
    for source in sources.chain(&outputs) {
        if let Source::Result((layer, number), _) = source {
            let lowest = first.entry(layer).or_insert(1);
            *lowest = (*lowest).min(*number);
        }
    }
    let nodes = inputs.iter().map(|layer| (layer.as_str(), 0));
    let nodes = nodes.chain(calls.iter().map(|call| (call.layer.as_str(), call.ordinal)));
    let ids: HashMap<_, usize> = nodes.zip(0..).collect();
    let identified = |source: &Source<Node>| match source {
        Source::Constant(value) => Ok(Source::Constant(value.clone())),
        Source::Result((layer, number), tensor) => {
            match ids.get(&(layer.as_str(), number - first[layer.as_str()])) {
                Some(&id) => Ok(Source::Result(id, *tensor)),
                None => Err(format!(
                    "it uses call {number} of the layer {layer:?}, which does not exist"
                )),
            }
        }
    };
    let all_identified =
        |sources: &[Source<Node>]| sources.iter().map(identified).collect::<Result<Vec<_>, _>>();

    let total = inputs.len() + calls.len();
    let (mut linked, mut waiting, mut users) =
        (Vec::new(), vec![0; total], vec![Vec::new(); total]);
    for (id, call) in (inputs.len()..).zip(&calls) {
        let (arguments, keywords) =
            (all_identified(&call.arguments)?, call.keywords.try_map(identified)?);
        for source in arguments.iter().chain(keywords.tensors()) {
            if let &Source::Result(used, _) = source {
                users[used].push(id);
                waiting[id] += 1;
            }
        }
        linked.push(ChildCall { child: call.child, arguments, keywords });
    }
    let mut ready: BinaryHeap<_> = (0..total).filter(|&id| waiting[id] == 0).map(Reverse).collect();
    let (mut order, mut positions) = (Vec::new(), vec![0; total]);
    while let Some(Reverse(id)) = ready.pop() {
        positions[id] = order.len();
        order.push(id);
        for &user in &users[id] {
            waiting[user] -= 1;
            ready.extend((waiting[user] == 0).then_some(Reverse(user)));
        }
    }
    if let Some(stuck) = waiting.iter().position(|&count| count > 0) {
        return Err(format!(
            "its layers form a cycle, which {:?} waits for",
            calls[stuck - inputs.len()].layer
        ));
    }
    let placed = |source: &Source| match *source {
        Source::Result(id, tensor) => Source::Result(positions[id], tensor),
        ref constant => constant.clone(),
    };
    let call = |&id: &usize| {
        let ChildCall { child, ref arguments, ref keywords } = linked[id - inputs.len()];
        let Ok(keywords) = keywords.try_map(|source| Ok::<_, Infallible>(placed(source)));
        ChildCall { child, arguments: arguments.iter().map(placed).collect(), keywords }
    };
    let outputs = all_identified(&outputs)?.iter().map(placed).collect();
    Ok(Functional {
        inputs: inputs.len(),
        calls: order[inputs.len()..].iter().map(call).collect(),
        outputs,
    })
}
