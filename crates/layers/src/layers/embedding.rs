use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, DType, Error, ErrorKind, Initializer, Scope, Tensor, Var, internal};
use bitgrad_ir::{Conv, Op, Shape};

use super::weight::{WeightSettings, weight_options};
use crate::Layer;
use crate::quantizers::effect::works_row_by_row;
use crate::quantizers::{Attached, OptionalQuantizer};

/// Looks up a row of a `[tokens, width]` table for each integer of its input.
///
/// A token out of range fails the step. A quantized table is exported as its codes, and only the
/// rows that are looked up become floats.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{*, layers::*, quantizers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let words = Embedding::builder(vars.scope("words"), 1000, 64).embeddings_quantizer(AbsMax).build();
/// let y = Step::eval(|cx, [x]| [words.forward(cx, x)]).run(&vars, &[Tensor::from([[7, 0, 7]])])?;
/// assert_eq!(y[0].shape(), [1, 3, 64]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Embedding {
    path: Arc<str>,
    table: Var,
    quantizer: Option<Attached>,
    /// Whether the quantizer needs no more than the rows that are looked up.
    quantizes_rows: bool,
}

impl Embedding {
    /// For the tokens `0..tokens`, with floats that start uniform within ±0.05.
    #[track_caller]
    pub fn new(scope: Scope<'_>, tokens: usize, width: usize) -> Self {
        Self::builder(scope, tokens, width).build()
    }

    /// As [`new`](Self::new), with settings to change.
    pub fn builder(scope: Scope<'_>, tokens: usize, width: usize) -> EmbeddingBuilder<'_> {
        let table = WeightSettings::new(Initializer::RandomUniform(-0.05, 0.05));
        EmbeddingBuilder { scope, shape: [tokens, width], table, trainable: true }
    }

    /// The table; the latent one, if it is quantized.
    pub fn embeddings(&self) -> &Var {
        &self.table
    }

    /// The product of `x`, whose last axis is `width`, with each token's row: a head that is tied
    /// to the embedding.
    #[track_caller]
    pub fn logits(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&format!("{}/logits", self.path), || {
            let table = cx.read(&self.table);
            let table = match &self.quantizer {
                Some(quantizer) => quantizer.peek(cx, &table).values(),
                None => table,
            };
            matmul_transposed(&x.cast(cx.dtype()), &table.cast(cx.dtype()))
        })
    }
}

/// `x` times the transpose of `table`, which is read as it lies. Beside `f32` it may be a half type.
#[track_caller]
pub fn matmul_transposed(x: &Tensor, table: &Tensor) -> Tensor {
    let (tokens, width) = (table.extent(0), table.extent(1));
    if let Err(error) = super::check_last_axes(x.dims(), &[width]) {
        return internal::fail(&[x], error);
    }
    let leading = &x.dims()[..x.rank() - 1];
    let rows = x.reshape([leading.iter().product(), width]);
    let op = match Shape::new(&[rows.extent(0), tokens]) {
        Ok(input) => Op::ConvInputGrad { conv: Conv::DENSE, input },
        Err(error) => return internal::fail(&[x], error.into()),
    };
    internal::apply(op, &[&rows, table]).cast(x.dtype()).reshape([leading, &[tokens]].concat())
}

/// The rows of `table` for these tokens.
#[track_caller]
pub fn look_up(table: &Tensor, tokens: &Tensor) -> Tensor {
    if tokens.dtype().is_float() {
        let message = format!("tokens are integers, not {}; cast them to i32", tokens.dtype());
        return internal::fail(&[tokens, table], Error::new(ErrorKind::DType, message));
    }
    table.gather(0, &tokens.cast(DType::I32))
}

impl Layer for Embedding {
    #[track_caller]
    fn forward(&self, cx: &Cx, tokens: &Tensor) -> Tensor {
        cx.named(&self.path, || {
            let table = cx.read(&self.table);
            let rows = match &self.quantizer {
                None => look_up(&table, tokens),
                // Export folds what follows from the table alone, and so keeps only its codes.
                Some(quantizer) if self.quantizes_rows && !internal::is_exporting(cx) => {
                    let rows = look_up(&table, tokens);
                    let matrix = rows.reshape([tokens.elements(), table.extent(1)]);
                    quantizer.quantize(cx, &matrix).values().reshape(rows.dims())
                }
                Some(quantizer) => {
                    let of_tokens = |x: &Tensor| match x.extent(0) == table.extent(0) {
                        true => look_up(x, tokens),
                        false => x.squeeze(0),
                    };
                    quantizer.quantize(cx, &table).moved(of_tokens).values()
                }
            };
            rows.cast(cx.dtype())
        })
    }
}

/// The settings of an [`Embedding`].
#[derive(Debug)]
#[must_use = "the layer is made by `build`"]
pub struct EmbeddingBuilder<'v> {
    scope: Scope<'v>,
    shape: [usize; 2],
    table: WeightSettings,
    trainable: bool,
}

impl EmbeddingBuilder<'_> {
    /// What the table goes through. The default is `None`.
    ///
    /// One that treats each row by itself, as [`SteSign`](crate::quantizers::SteSign) and
    /// [`AbsMax`](crate::quantizers::AbsMax) do, sees only the rows of a step's tokens. One that has
    /// variables, or takes a statistic of the table, sees all of it.
    pub fn embeddings_quantizer(mut self, quantizer: impl OptionalQuantizer) -> Self {
        self.table.quantizer = quantizer.into_option();
        self
    }

    weight_options!(table, "the table":
        embeddings_initializer, embeddings_regularizer, embeddings_constraint, embeddings_value);

    /// With false, the table is fixed, and is not among the parameters.
    pub fn trainable(self, trainable: bool) -> Self {
        Self { trainable, ..self }
    }

    /// Makes the layer and its variables.
    #[track_caller]
    pub fn build(self) -> Embedding {
        let Self { scope, shape, table, trainable } = self;
        let mut scope = internal::with_trainable(scope, trainable);
        if shape.contains(&0) {
            let message = format!("needs at least one token and a width, not {shape:?}");
            scope.fail(Error::new(ErrorKind::Usage, message));
        }
        let own_scope = scope.scope("embeddings_quantizer");
        let quantizer = Attached::optional(own_scope, table.quantizer.clone(), shape[1]);
        Embedding {
            path: scope.path().into(),
            quantizes_rows: table.quantizer.as_ref().is_some_and(works_row_by_row),
            table: table.make_quantized(
                &mut scope,
                "embeddings",
                &shape,
                trainable,
                quantizer.clone(),
            ),
            quantizer,
        }
    }
}
