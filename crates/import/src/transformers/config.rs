//! `config.json`, with transformers' defaults.

use bitgrad_autograd::Result;
use serde_json::Value;

use super::fields::{Fields, unsupported};
use super::rope::Rope;
use crate::limits::damaged;

pub(super) struct Config {
    pub tokens: usize,
    pub width: usize,
    pub hidden_width: usize,
    pub blocks: usize,
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_width: usize,
    pub cache_capacity: usize,
    pub epsilon: f32,
    pub gate: Gate,
    pub rope: Rope,
    /// Whether a block has BitNet's two extra norms.
    pub has_sub_norms: bool,
    pub has_attention_bias: bool,
    pub has_mlp_bias: bool,
    pub attention_dropout: f32,
    pub ties_embeddings: bool,
    pub padding_token: Option<usize>,
    pub quantization: Option<Quantization>,
}

/// The activation in an MLP.
#[derive(Clone, Copy)]
pub(super) enum Gate {
    Silu,
    Relu,
    SquaredRelu,
    Gelu,
}

pub(super) struct Quantization {
    pub storage: Storage,
    /// The epsilon of the norm inside each quantized layer, if they have one.
    pub norm_epsilon: Option<f32>,
    /// The names, or their beginnings or ends, of the linear layers that stay in float.
    float_modules: Vec<String>,
}

/// What the checkpoint holds for a quantized layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Storage {
    /// Codes, and what their sums are divided by.
    Divisor,
    /// Codes, and what their sums and the bias are multiplied by.
    Factor,
    Latent,
}

impl Config {
    pub fn of(json: &Value) -> Result<Self> {
        let fields = Fields(json);
        let is_bitnet = match fields.text("model_type", "")? {
            "bitnet" => true,
            "llama" => false,
            other => {
                return Err(unsupported(format!("the `model_type` {other:?}"), "bitnet and llama"));
            }
        };
        let class = if is_bitnet { "BitNetForCausalLM" } else { "LlamaForCausalLM" };
        if let Some(named) = json["architectures"].as_array()
            && !named.iter().any(|name| name == class)
        {
            return Err(unsupported(format!("the architecture {}", json["architectures"]), class));
        }
        let size = |name, bitnet, llama| fields.size(name, if is_bitnet { bitnet } else { llama });
        let (tokens, width) =
            (size("vocab_size", 128_256, 32_000)?, size("hidden_size", 2560, 4096)?);
        let heads = size("num_attention_heads", 20, 32)?;
        let key_value_heads = match json.get("num_key_value_heads") {
            None if is_bitnet => 5,
            _ => fields.size("num_key_value_heads", heads)?,
        };
        let head_width = fields.size("head_dim", width / heads)?;
        if !heads.is_multiple_of(key_value_heads) || head_width % 2 == 1 || head_width == 0 {
            return Err(damaged(format!(
                "{heads} heads of width {head_width} cannot turn in pairs and share {key_value_heads} heads of keys"
            )));
        }
        let attention_dropout = fields.number("attention_dropout", 0.0)? as f32;
        if attention_dropout >= 1.0 {
            return Err(damaged("`attention_dropout` must be less than 1"));
        }
        let padding =
            json["pad_token_id"].as_i64().map(|id| if id < 0 { id + tokens as i64 } else { id });
        Ok(Self {
            tokens,
            width,
            hidden_width: size("intermediate_size", 6912, 11_008)?,
            blocks: size("num_hidden_layers", 30, 32)?,
            heads,
            key_value_heads,
            head_width,
            cache_capacity: fields.size("max_position_embeddings", 2048)?,
            epsilon: fields.number("rms_norm_eps", if is_bitnet { 1e-5 } else { 1e-6 })? as f32,
            gate: match fields.text("hidden_act", if is_bitnet { "relu2" } else { "silu" })? {
                "silu" | "swish" => Gate::Silu,
                "relu" => Gate::Relu,
                "relu2" => Gate::SquaredRelu,
                "gelu" => Gate::Gelu,
                other => {
                    return Err(unsupported(
                        format!("the `hidden_act` {other:?}"),
                        "silu, relu, relu2 and gelu",
                    ));
                }
            },
            rope: Rope::of(fields, if is_bitnet { 500_000.0 } else { 10_000.0 })?,
            has_sub_norms: is_bitnet,
            has_attention_bias: fields.flag("attention_bias")?,
            has_mlp_bias: !is_bitnet && fields.flag("mlp_bias")?,
            attention_dropout,
            ties_embeddings: fields.flag("tie_word_embeddings")?,
            padding_token: padding
                .and_then(|id| usize::try_from(id).ok())
                .filter(|&id| id < tokens),
            quantization: fields.part("quantization_config")?.map(Quantization::of).transpose()?,
        })
    }

    /// Whether the checkpoint holds codes, and no latent weights.
    pub fn is_packed(&self) -> bool {
        self.quantization.as_ref().is_some_and(|it| it.storage != Storage::Latent)
    }

    /// How the linear layer of this name is quantized, if it is.
    pub fn quantization_of(&self, module: &str) -> Option<&Quantization> {
        let is_named = |key: &String| {
            let rest = module.strip_prefix(&**key);
            let is_whole =
                |rest: &str| rest.is_empty() || rest.starts_with('.') || key.ends_with('.');
            rest.is_some_and(is_whole) || module.ends_with(&**key)
        };
        self.quantization.as_ref().filter(|it| !it.float_modules.iter().any(is_named))
    }
}

impl Quantization {
    fn of(fields: Fields) -> Result<Self> {
        let method = fields.text("quant_method", "")?;
        if method != "bitnet" {
            return Err(unsupported(format!("the `quant_method` {method:?}"), "bitnet"));
        }
        let class = fields.text("linear_class", "bitlinear")?;
        let storage = match (class, fields.text("quantization_mode", "offline")?) {
            ("bitlinear", "offline" | "online") => Storage::Divisor,
            ("autobitlinear", "offline") => Storage::Factor,
            ("autobitlinear", "online") => Storage::Latent,
            (class, mode) => {
                let what = format!("the `linear_class` {class:?} in the mode {mode:?}");
                return Err(unsupported(what, "bitlinear and autobitlinear, offline or online"));
            }
        };
        let is_plain =
            |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
        let name = |name: &Value| {
            let pattern =
                || unsupported(format!("{name} in `modules_to_not_convert`"), "plain names");
            name.as_str().filter(is_plain).map(String::from).ok_or_else(pattern)
        };
        // Each layer is held against each entry.
        let short = |list: &&Vec<Value>| list.len() <= 1000;
        let listed = fields.get("modules_to_not_convert", "at most 1000 names", |it| {
            it.as_array().filter(short)
        })?;
        let epsilon = fields.number("rms_norm_eps", 1e-6)? as f32;
        Ok(Self {
            storage,
            norm_epsilon: fields.flag("use_rms_norm")?.then_some(epsilon),
            float_modules: match listed {
                Some(names) => names.iter().map(name).collect::<Result<_>>()?,
                None => vec!["lm_head".into()],
            },
        })
    }
}
