//! Layers that the user supplies, and what to say of those that nobody has.

use std::rc::Rc;
use std::sync::Arc;

use bitgrad_autograd::{Error, ErrorKind};

use crate::graph::{Custom, Op};
use crate::keras::options::Options;
use crate::keras::tree::{Masks, Part};

/// They change their input in training only.
const AUGMENTATIONS: [&str; 9] = [
    "AlphaDropout",
    "RandomBrightness",
    "RandomContrast",
    "RandomFlip",
    "RandomHeight",
    "RandomRotation",
    "RandomTranslation",
    "RandomWidth",
    "RandomZoom",
];

/// `None` if the user has not named it.
pub(crate) fn layer(options: &mut Options) -> Option<Rc<Part>> {
    let Some(layer) = options.supplied(|custom| &custom.layers)? else {
        return Some(options.chain([]));
    };
    if layer.op.weights.is_empty() {
        options.refuse_saved_variables("declare them with `CustomLayer::param` and `state`");
    }
    let leaf = options.leaf(Op::Custom(layer.op));
    Some(options.masked(Masks::Reads { keeps: layer.keeps_mask }, leaf))
}

/// A layer that is the identity in prediction, and cannot be trained through.
pub(super) fn augmentation(options: &mut Options) -> Option<Rc<Part>> {
    AUGMENTATIONS.contains(&options.class.as_str()).then_some(())?;
    options.keys.clear();
    let message = format!(
        "{} is not supported in training; supply it with `Import::custom_layer`",
        options.class
    );
    let keeps = options.class == "AlphaDropout";
    let leaf = options.leaf(Op::Custom(Custom {
        weights: Vec::new(),
        function: Arc::new(move |cx, call| match call.is_training() {
            true => cx.fail(Error::new(ErrorKind::Unsupported, &message)),
            false => call.input().clone(),
        }),
    }));
    Some(options.masked(Masks::Reads { keeps }, leaf))
}

/// Why a class that no reader knows is refused.
pub(crate) fn why_unknown(class: &str) -> &'static str {
    let name = class.rsplit('>').next().unwrap_or(class);
    let is_qkeras = name.strip_prefix('Q').is_some_and(|rest| rest.starts_with(char::is_uppercase));
    match name {
        "Lambda" => "a Lambda is Python code, which is never run",
        _ if is_qkeras => {
            "this is QKeras; convert the model to QONNX with `qonnx.converters.from_keras`"
        }
        _ => "this kind of layer is unknown",
    }
}
