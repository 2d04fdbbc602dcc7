use bitgrad_autograd::{DType, Role};

use super::rules::Rules;
use crate::config::Options;
use crate::leaf::{Built, Leaf};

pub(super) fn embedding(options: &mut Options) -> Leaf {
    let shape: [usize; 2] = [options.require("input_dim"), options.require("output_dim")];
    options.take("input_length");
    options.only("mask_zero", false);
    options.only("sparse", false);
    options.only("activity_regularizer", ());
    let (rules, trainable) = (Rules::of(options, "embeddings"), options.place.trainable);
    Leaf::new(vec![("embeddings", Role::Param)], move |mut scope, site| {
        let Rules { regularizer, constraint } = rules.clone();
        let table = scope
            .var("embeddings", shape)
            .value(&site.weights[0])
            .regularizer(regularizer)
            .constraint(constraint);
        let table = if trainable { table.param() } else { table.state() };
        Ok(Built::function(move |cx, inputs| {
            cx.read(&table).gather(0, &inputs[0].detach().cast(DType::I32)).cast(cx.dtype())
        }))
    })
}
