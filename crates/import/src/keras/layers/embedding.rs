use super::rules::rules;
use crate::graph::Op;
use crate::keras::options::Options;

pub(super) fn embedding(options: &mut Options) -> Op {
    let shape: [usize; 2] = [options.require("input_dim"), options.require("output_dim")];
    options.take("input_length");
    options.only("sparse", false);
    options.only("activity_regularizer", ());
    Op::Embedding { shape, rules: rules(options, "embeddings") }
}
