//! The rows of attention, and of the layers that transformers are made of.

use bitgrad::AttentionOptions;
use bitgrad::layers::{Embedding, MultiHeadAttention, RmsNorm, Rotary};
use bitgrad::prelude::*;
use bitgrad::quantizers::{AbsMax, AbsMean};
use bitgrad_autograd::internal::weigh_values;

use super::{Case, normal, positions, tensor};

/// Queries, keys and values for so many positions, with two heads on each key.
fn operands(batch: usize, queries: usize, keys: usize) -> [Tensor; 3] {
    [
        normal([batch, queries, 4, 5], 1),
        normal([batch, keys, 2, 5], 2),
        normal([batch, keys, 2, 3], 3),
    ]
}

/// It hides a third of the keys, and all of them from the first query.
fn mask(q: &Tensor, k: &Tensor) -> Tensor {
    let [rows, columns] = [q, k].map(|x| Tensor::arange(x.dim(1)));
    (rows.unsqueeze(1).broadcast_with(&columns) * (columns + 1)).remainder(3).greater(0)
}

pub fn ops() -> Vec<Case> {
    let options = AttentionOptions::default;
    // The scores are 0 and ln 3, so the weights are 1/4 and 3/4.
    let known = || {
        let keys = tensor([1, 2, 1, 1], &[0.0, 3f32.ln()]);
        [Tensor::ones([1, 2, 1, 1]), keys, tensor([1, 2, 1, 1], &[4.0, 8.0])]
    };
    let column = |values: [f32; 2]| tensor([1, 2, 1, 1], &values);
    vec![
        Case::op("attention", move |[q, k, v]| q.attention(k, v, &options()))
            .gives(known(), column([7.0, 7.0]))
            .on(operands(2, 3, 4))
            .on_large(operands(3, 150, 140)),
        Case::op("causal attention", move |[q, k, v]| q.attention(k, v, &options().causal(true)))
            .gives(known(), column([4.0, 7.0]))
            .on(operands(1, 5, 5))
            .on_large(operands(3, 150, 150)),
        Case::op("attention with a mask and a scale", move |[q, k, v]| {
            q.attention(k, v, &options().mask(&mask(q, k)).scale(2.0))
        })
        .gives(known(), column([0.0, 7.6]))
        .on(operands(2, 3, 4)),
        Case::op("attention_weights and weigh_values", move |[q, k, v]| {
            weigh_values(&q.attention_weights(k, &options().causal(true).mask(&mask(q, k))), v)
        })
        .gives(known(), column([0.0, 7.0]))
        .on(operands(2, 4, 4)),
        Case::op("attention over the past", move |[q, k, v]| {
            let [q, k, v] = [q, k, v].map(|x| x.detach().cast(DType::F32));
            let last = |x: &Tensor| x.slice(1, 1..);
            last(&q).attention(&last(&k), &last(&v), &options().past(&k, &v, &Tensor::from(1)))
        })
        .gives(known(), tensor([1, 1, 1, 1], &[7.0]))
        .on(operands(2, 3, 4))
        .without_gradient(),
    ]
}

pub fn layers() -> Vec<Case> {
    let (tokens, sequence) = (|| [positions([2, 5], 9)], || [normal([2, 5, 8], 1)]);
    let (cos, sin) = (1f32.cos(), 1f32.sin());
    vec![
        Case::layer("Embedding", |s| Embedding::new(s, 9, 4)).on(tokens()),
        Case::layer("Embedding of bits", |s| {
            Embedding::builder(s, 9, 33).embeddings_quantizer(SteSign::default()).build()
        })
        .on(tokens()),
        Case::layer("Embedding with a scale for each row", |s| {
            Embedding::builder(s, 9, 4).embeddings_quantizer(AbsMax).build()
        })
        .on(tokens()),
        Case::layer("Embedding with one scale", |s| {
            Embedding::builder(s, 9, 4).embeddings_quantizer(AbsMean).build()
        })
        .on(tokens()),
        Case::model("Embedding with a tied head", |s| {
            let table = Embedding::new(s, 9, 4);
            move |cx: &Cx, [x]: &[Tensor; 1]| table.logits(cx, &table.forward(cx, x))
        })
        .on(tokens()),
        Case::layer("RmsNorm", |s| RmsNorm::new(s, 8)).on(sequence()),
        Case::layer("RmsNorm without gamma", |s| {
            RmsNorm::builder(s, 2).scale(false).epsilon(12.5).build()
        })
        .gives([Tensor::from([[3.0, -4.0]])], [[0.6, -0.8]]),
        Case::layer("Rotary", |_| Rotary::new(100.0))
            .gives(
                [tensor([1, 2, 1, 2], &[1.0, 2.0, 1.0, 0.0])],
                tensor([1, 2, 1, 2], &[1.0, 2.0, cos, sin]),
            )
            .on([normal([2, 5, 3, 6], 1)]),
        Case::layer("MultiHeadAttention", |s| {
            MultiHeadAttention::builder(s, 8, 2, 3).use_bias(false).build()
        })
        .on(sequence()),
        Case::layer("MultiHeadAttention as BitNet has it", |s| {
            let layer = MultiHeadAttention::builder(s, 8, 4, 2).key_value_heads(2).causal(true);
            let layer = layer.rotary(Rotary::new(100.0)).output_norm(1e-5).use_bias(false);
            layer.input_quantizer(AbsMax).kernel_quantizer(AbsMean).build()
        })
        .on(sequence()),
        Case::layer("MultiHeadAttention with dropout", |s| {
            MultiHeadAttention::builder(s, 8, 2, 3).use_bias(false).dropout(0.25).build()
        })
        .on(sequence()),
    ]
}
