use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Error, ErrorKind, Operand, Tensor, internal};

use crate::Layer;
use crate::floats::wide;

/// Rotary positions (RoPE), for queries or keys of shape `[batch, length, heads, width]`.
///
/// Elements `j` and `j + width / 2` of a head are a pair, as in Llama, which turns by the position
/// times its frequency. In a streaming model the positions go on from run to run.
#[derive(Clone, Debug)]
pub struct Rotary(Frequencies);

#[derive(Clone, Debug)]
enum Frequencies {
    Geometric(f32),
    Listed(Arc<[f32]>),
}

impl Rotary {
    /// Pair `j` has the frequency `theta^(-2j / width)`. The usual `theta` is 10,000.
    pub fn new(theta: f32) -> Self {
        Self(Frequencies::Geometric(theta))
    }

    /// With the radians that each pair turns by from one position to the next, as for a model whose
    /// frequencies were scaled to a longer context.
    pub fn with_frequencies(frequencies: &[f32]) -> Self {
        Self(Frequencies::Listed(frequencies.into()))
    }

    /// The frequency of each pair of a head of this width.
    pub fn frequencies(&self, width: usize) -> Vec<f32> {
        match &self.0 {
            Frequencies::Listed(frequencies) => frequencies.to_vec(),
            Frequencies::Geometric(theta) => {
                // Rounded where transformers rounds, since a position multiplies the difference.
                let power =
                    |pair| f64::from(*theta).powf((2.0 * pair as f32 / width as f32).into());
                (0..width / 2).map(|pair| 1.0 / power(pair) as f32).collect()
            }
        }
    }

    /// Turns `x`, whose first position is `start`: a number, or an `i32` scalar.
    #[track_caller]
    pub fn rotate(&self, cx: &Cx, x: &Tensor, start: impl Operand) -> Tensor {
        let [x] = self.rotate_all(cx, [x], start);
        x
    }

    /// Turns several tensors of one width. Those of one length share a table of angles.
    #[track_caller]
    pub(super) fn rotate_all<const N: usize>(
        &self,
        cx: &Cx,
        tensors: [&Tensor; N],
        start: impl Operand,
    ) -> [Tensor; N] {
        let first = wide(tensors[0]);
        let frequencies = self.frequencies(first.dims().last().copied().unwrap_or(0));
        let (half, are_finite) = (frequencies.len(), frequencies.iter().all(|it| it.is_finite()));
        let (&[_, length, _, width], true) = (first.dims(), are_finite) else {
            let message = format!(
                "rotary positions need finite frequencies and [batch, length, heads, width], \
                 but got {self:?} and {:?}",
                first.dims()
            );
            return tensors.map(|_| cx.fail(Error::new(ErrorKind::Shape, &message)));
        };
        if width != 2 * half {
            let message = format!("rotary positions turn {half} pairs, but a head is {width} wide");
            return tensors.map(|_| cx.fail(Error::new(ErrorKind::Shape, &message)));
        }
        let frequencies = Tensor::new(&frequencies, [half]).expect("the lengths agree");
        let start = internal::tensor_or_number(start).unwrap_or_else(|start| (start as i32).into());
        let turns = |length: usize| {
            let positions = internal::constant(cx, &Tensor::arange(length)) + &start;
            let positions = positions.cast(first.dtype()).reshape([length, 1, 1]);
            let angles = positions.broadcast_to([length, 1, half]) * &frequencies;
            [angles.cos(), angles.sin()]
        };
        let shared = turns(length);
        tensors.map(|x| {
            let [cos, sin] =
                if x.extent(1) == length { shared.clone() } else { turns(x.extent(1)) };
            let [a, b] = [x.slice(-1, ..half), x.slice(-1, half..)].map(|part| wide(&part));
            let turned = Tensor::concat(&[&a * &cos - &b * &sin, b * &cos + a * &sin], -1);
            if x.dtype().is_float() { turned.cast(x.dtype()) } else { turned }
        })
    }
}

impl Layer for Rotary {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        internal::named_if_alone(cx, "rotary", || {
            if !cx.is_streaming() {
                return self.rotate(cx, x, 0);
            }
            let position = cx.state("position", &Tensor::from(0));
            let y = self.rotate(cx, x, position.value());
            let next = position.value() + x.dims().get(1).map_or(0, |&length| length as i32);
            cx.carry(position, &next);
            y
        })
    }
}
