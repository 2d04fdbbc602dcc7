//! `SimpleRNN`, `GRU`, `LSTM`, and `Bidirectional` around them.

use std::rc::Rc;

use bitgrad_layers::internal::{Cell, RecurrentSettings};
use bitgrad_layers::layers::{Activation, Merge};
use serde_json::Value;

use super::activation::function;
use super::rules::{activity_penalty, read_rules};
use crate::graph::{Index, Math, Movement, Op, Sequence};
use crate::keras::options::Options;
use crate::keras::tree::{Masks, Part, Place, Wiring};

/// `None` if the class is not recurrent.
pub(super) fn layer(options: &mut Options) -> Option<Rc<Part>> {
    let (mut settings, cell_name) = match options.class.as_str() {
        "RNN" => {
            let name = options.keys.get("cell").and_then(|it| it["config"]["name"].as_str());
            let name = name.unwrap_or("cell").to_string();
            let read = |inner: &mut Options| cell(inner, inner.class.clone().strip_suffix("Cell")?);
            let Some((settings, _)) = options.object("cell", read) else {
                options.refuse_whole("its cell must be a SimpleRNNCell, a GRUCell or an LSTMCell");
                return Some(options.chain([]));
            };
            (settings, name)
        }
        _ => {
            cell(options, &options.class.clone()).map(|(settings, name)| (settings, name.into()))?
        }
    };
    settings.return_sequences = options.flag("return_sequences", false);
    settings.go_backwards = options.flag("go_backwards", false);
    settings.zero_output_for_mask = options.flag("zero_output_for_mask", false);
    options.take("unroll");
    options.only("time_major", false);
    if options.flag("stateful", false) {
        options.refuse(
            "with `stateful`, each batch would depend on the one before; save it without, and let \
             `export_streaming` carry the state",
        );
    }
    let (sequences, with_states) = (settings.return_sequences, options.flag("return_state", false));
    let states: i64 = if settings.cell == Cell::Lstm { 2 } else { 1 };

    let Place { name, name_scope, location, .. } = &options.place;
    let place = Place {
        name_scope: Some(format!("{}/{cell_name}", name_scope.as_ref().unwrap_or(name))),
        location: location.attribute("cell"),
        ..options.place.clone()
    };
    let steps = options.leaf_at(
        place,
        Op::Sequence(Sequence::Recurrent { settings: settings.into(), with_states }),
    );
    let mut parts = vec![steps];
    if with_states {
        let range = |stop| Index::Range { start: None, stop, step: 1 };
        let output = if sequences { range(Some(-states)) } else { Index::At(0) };
        let results = [output].into_iter().chain((-states..0).map(Index::At));
        let results: Vec<_> =
            results.map(|index| options.leaf(Movement::Index(vec![range(None), index]))).collect();
        parts.push(options.part(Wiring::Fan, results));
    }
    parts.extend(activity_penalty(options));
    Some(options.masked(Masks::Reads { keeps: sequences }, options.chain(parts)))
}

/// The settings of a cell, and Keras's name for it.
fn cell(options: &mut Options, class: &str) -> Option<(RecurrentSettings, &'static str)> {
    let (cell, name) = match class {
        "SimpleRNN" => (Cell::Simple, "simple_rnn_cell"),
        "GRU" => (Cell::Gru { reset_after: options.flag("reset_after", false) }, "gru_cell"),
        "LSTM" => (Cell::Lstm, "lstm_cell"),
        _ => return None,
    };
    let mut settings = RecurrentSettings::new(cell, 1, options.require("units"), None);
    settings.activation = activation(options, "activation", Activation::Tanh);
    settings.recurrent_activation =
        activation(options, "recurrent_activation", Activation::Sigmoid);
    settings.has_bias = options.flag("use_bias", true);
    settings.dropout = options.get("dropout").unwrap_or(0.0);
    settings.recurrent_dropout = options.get("recurrent_dropout").unwrap_or(0.0);
    read_rules(options, "kernel", &mut settings.kernel);
    read_rules(options, "recurrent", &mut settings.recurrent_kernel);
    read_rules(options, "bias", &mut settings.bias);
    for key in ["unit_forget_bias", "implementation", "enable_caching_device"] {
        options.take(key);
    }
    Some((settings, name))
}

fn activation(options: &mut Options, key: &str, default: Activation) -> Activation {
    let read = |inner: &mut Options| match (inner.class.as_str(), function(&inner.class)) {
        ("linear", _) => Some(Activation::Linear),
        (_, Some(Math::Activation(activation))) => Some(activation),
        (_, Some(Math::Softmax(_))) => Some(Activation::Softmax),
        _ => None,
    };
    let absent = if options.has(key) { Activation::Linear } else { default };
    options.object(key, read).unwrap_or(absent)
}

pub(super) fn bidirectional(options: &mut Options) -> Rc<Part> {
    let merges = [
        ("concat", Merge::Concatenate(-1)),
        ("sum", Merge::Add),
        ("ave", Merge::Average),
        ("mul", Merge::Multiply),
    ];
    let is_apart = options.keys.get("merge_mode").is_some_and(Value::is_null);
    let merge = Some(options.choice("merge_mode", &merges)).filter(|_| !is_apart);
    let forward = options.take("layer").filter(|layer| layer["config"].is_object());
    let Some(forward) = forward else {
        options.refuse_whole("`layer` is missing");
        return options.chain([]);
    };
    let is_set = |key: &str| forward["config"][key] == true;
    let sequences = is_set("return_sequences");
    let backward = options.take("backward_layer").filter(|layer| layer["config"].is_object());
    let backward = backward.unwrap_or_else(|| {
        let mut twin = forward.clone();
        twin["config"]["go_backwards"] = (!is_set("go_backwards")).into();
        twin
    });
    let layers = [("forward", forward), ("backward", backward)].map(|(direction, mut object)| {
        object["config"]["zero_output_for_mask"] = sequences.into();
        let name = object["config"]["name"].as_str().unwrap_or("layer");
        let (name, key) = (format!("{direction}_{name}"), format!("{direction}_layer"));
        let place = options.place.inner(&name, &key);
        options.object_at(place, &key, object, layer)
    });
    options.part(Wiring::Bidirectional { merge, sequences }, layers.into_iter().flatten())
}
