//! The graph of a decoder: an embedding, blocks of attention and an MLP, and a head.

use bitgrad_autograd::{DType, Result, Tensor, internal};
use bitgrad_layers::internal::Heads;
use bitgrad_layers::layers::Activation;

use super::checkpoint::Checkpoint;
use super::config::{Config, Gate};
use super::fields::unsupported;
use super::linear::{self, Request};
use crate::graph::{
    Binary, Call, Graph, Input, Layer, Math, Node, Op, Output, Transformer, Unary, Value,
};
use crate::limits::{Limits, damaged};

const TOKENS: Value = 0;

pub(super) fn graph(
    config: &Config,
    checkpoint: Checkpoint,
    is_latent: bool,
    limits: Limits,
) -> Result<Graph> {
    let input = Input { name: "input_ids".into(), dtype: DType::I32, shape: Some(vec![None; 2]) };
    let graph = Graph { inputs: vec![input], keeps_dtypes: true, ..Graph::default() };
    let mut decoder = Decoder { config, checkpoint, is_latent, graph };

    let embeddings = decoder.stored_table("model.embed_tokens")?;
    let table = decoder.table("model.embed_tokens", &embeddings)?;
    let look_up = Transformer::LookUp { padding: config.padding_token };
    let mut x = decoder.call("model.embed_tokens", look_up, &[table, TOKENS]);
    for number in 0..config.blocks {
        x = decoder.block(&format!("model.layers.{number}"), x)?;
        if decoder.graph.nodes.len() > limits.max_layers {
            let limit = limits.max_layers;
            return Err(damaged(format!(
                "it has more layers than the limit (`max_layers`) of {limit}"
            )));
        }
    }
    x = decoder.norm("model.norm", x, config.width, config.epsilon)?;
    let logits = decoder.head(x, table, &embeddings)?;

    let Decoder { checkpoint, mut graph, .. } = decoder;
    checkpoint.finish()?;
    graph.outputs.push(Output { name: "logits".into(), value: logits });
    Ok(graph)
}

struct Decoder<'a> {
    config: &'a Config,
    checkpoint: Checkpoint,
    /// Whether the kernels and tables are to be variables.
    is_latent: bool,
    graph: Graph,
}

impl Decoder<'_> {
    fn block(&mut self, module: &str, x: Value) -> Result<Value> {
        let Config { width, epsilon, .. } = *self.config;
        let normalized = self.norm(&format!("{module}.input_layernorm"), x, width, epsilon)?;
        let attended = self.attention(&format!("{module}.self_attn"), normalized)?;
        let x = self.call(&format!("{module}.residual"), Math::Binary(Binary::Add), &[x, attended]);
        let normalized =
            self.norm(&format!("{module}.post_attention_layernorm"), x, width, epsilon)?;
        let mixed = self.mlp(&format!("{module}.mlp"), normalized)?;
        Ok(self.call(module, Math::Binary(Binary::Add), &[x, mixed]))
    }

    fn attention(&mut self, module: &str, x: Value) -> Result<Value> {
        let config @ &Config { width, heads, key_value_heads, head_width, .. } = self.config;
        let [wide, narrow] = [heads, key_value_heads].map(|count| count.saturating_mul(head_width));
        let mut project = |name: &str, outputs: usize| {
            self.linear(&format!("{module}.{name}"), x, [outputs, width], config.has_attention_bias)
        };
        let operands =
            [project("q_proj", wide)?, project("k_proj", narrow)?, project("v_proj", narrow)?];
        let heads = Heads {
            heads,
            key_value_heads,
            head_width,
            causal: true,
            // The tensors have shown by now that the heads are so wide.
            rotary: Some(config.rope.rotary(head_width)?),
            cache_capacity: Some(config.cache_capacity),
            dropout: config.attention_dropout,
        };
        let mut y = self.call(module, Transformer::Attention(Box::new(heads)), &operands);
        if config.has_sub_norms {
            y = self.norm(&format!("{module}.attn_sub_norm"), y, wide, config.epsilon)?;
        }
        self.linear(&format!("{module}.o_proj"), y, [width, wide], config.has_attention_bias)
    }

    fn mlp(&mut self, module: &str, x: Value) -> Result<Value> {
        let Config { width, hidden_width, has_mlp_bias, gate, epsilon, .. } = *self.config;
        let up =
            self.linear(&format!("{module}.up_proj"), x, [hidden_width, width], has_mlp_bias)?;
        let mut y =
            self.linear(&format!("{module}.gate_proj"), x, [hidden_width, width], has_mlp_bias)?;
        let activation = match gate {
            Gate::Silu => Activation::Swish,
            Gate::Relu | Gate::SquaredRelu => Activation::Relu,
            Gate::Gelu => Activation::Gelu,
        };
        let name = format!("{module}.act_fn");
        y = self.push(&name, Math::Activation(activation).into(), Vec::new(), &[y]);
        if let Gate::SquaredRelu = gate {
            y = self.push(&name, Math::Unary(Unary::Square).into(), Vec::new(), &[y]);
        }
        y = self.push(&name, Math::Binary(Binary::Multiply).into(), Vec::new(), &[y, up]);
        if self.config.has_sub_norms {
            y = self.norm(&format!("{module}.ffn_sub_norm"), y, hidden_width, epsilon)?;
        }
        self.linear(&format!("{module}.down_proj"), y, [width, hidden_width], has_mlp_bias)
    }

    fn head(&mut self, x: Value, mut table: Value, embeddings: &Tensor) -> Result<Value> {
        let config = self.config;
        if config.quantization_of("lm_head").is_some() {
            if config.ties_embeddings {
                let what = "a tied `lm_head` that `modules_to_not_convert` leaves out";
                return Err(unsupported(what.into(), "tied heads in float"));
            }
            return self.linear("lm_head", x, [config.tokens, config.width], false);
        }
        if !config.ties_embeddings || self.checkpoint.has("lm_head.weight") {
            let own = self.stored_table("lm_head")?;
            // Like transformers, it does not tie two tables that differ.
            let content = |table| (internal::type_of(table), internal::bytes(table));
            if !config.ties_embeddings || content(&own) != content(embeddings) {
                table = self.table("lm_head", &own)?;
            }
        }
        Ok(self.call("lm_head", Transformer::Logits, &[x, table]))
    }

    fn stored_table(&mut self, module: &str) -> Result<Tensor> {
        let shape = [self.config.tokens, self.config.width];
        self.checkpoint.take_floats(&format!("{module}.weight"), &shape)
    }

    /// One that is not trained keeps half precision, since it may be as large as all the blocks.
    fn table(&mut self, module: &str, stored: &Tensor) -> Result<Value> {
        let name = format!("{module}.weight");
        let stays = !self.is_latent && stored.dtype() != DType::F64;
        let table =
            self.checkpoint.keep(&name, stored, if stays { stored.dtype() } else { DType::F32 })?;
        Ok(match self.is_latent {
            true => self.push(module, Transformer::Table.into(), vec![(name, table)], &[TOKENS]),
            false => self.graph.push(Node::Constant(table)),
        })
    }

    fn norm(&mut self, module: &str, x: Value, width: usize, epsilon: f32) -> Result<Value> {
        let gamma = self.checkpoint.take_weight(format!("{module}.weight"), &[width])?;
        Ok(self.labelled(module, Transformer::RmsNorm { epsilon }.into(), vec![gamma], &[x]))
    }

    fn linear(
        &mut self,
        module: &str,
        mut x: Value,
        shape: [usize; 2],
        has_bias: bool,
    ) -> Result<Value> {
        let quantization = self.config.quantization_of(module);
        if let Some(epsilon) = quantization.and_then(|it| it.norm_epsilon) {
            x = self.norm(&format!("{module}.rms_norm"), x, shape[1], epsilon)?;
        }
        let (storage, is_latent) = (quantization.map(|it| it.storage), self.is_latent);
        let request = Request { module, shape, has_bias, storage, is_latent };
        let (linear, weights) = linear::read(&mut self.checkpoint, request)?;
        Ok(self.labelled(module, Transformer::Linear(Box::new(linear)).into(), weights, &[x]))
    }

    /// Of an op without weights.
    fn call(&mut self, module: &str, op: impl Into<Op>, operands: &[Value]) -> Value {
        self.labelled(module, op.into(), Vec::new(), operands)
    }

    /// [`Self::push`], for a module at which a user may cut the model.
    fn labelled(
        &mut self,
        module: &str,
        op: Op,
        weights: Vec<(String, Tensor)>,
        operands: &[Value],
    ) -> Value {
        let value = self.push(module, op, weights, operands);
        self.graph.labels.push((module.into(), vec![value]));
        value
    }

    fn push(
        &mut self,
        module: &str,
        op: Op,
        weights: Vec<(String, Tensor)>,
        operands: &[Value],
    ) -> Value {
        let (name, path) = (module.into(), module.replace('.', "/"));
        self.graph.layers.push(Layer { name, path, op, weights, trainable: true, frozen: false });
        let (layer, operands) = (self.graph.layers.len() - 1, operands.into());
        self.graph.push(Node::Call(Call { layer, operands, training: None }))
    }
}
