//! Ops that want their channels last: products, pools and norms.

use bitgrad_autograd::{Padding, Result, Tensor};
use bitgrad_ir::{Axis, Window};
use bitgrad_layers::internal::{LayerKind, LayerShape, ProductSettings};

use super::elementwise::common;
use super::size::Size;
use super::view::{Kind, View};
use super::writer::Writer;
use crate::graph::{Affine, Math, Movement, Op, Pooling, Rules, Value};
use crate::limits::{damaged, unsupported};

/// A constant that becomes a variable, and its elements.
type Weight = (Value, Tensor);

impl Writer {
    /// Of `[images, channels, spatial..]`, with a constant kernel `[out, in, taps..]`, or
    /// `[in, out, taps..]` if it is transposed. `lengths` are the result's spatial sizes.
    pub fn convolve(
        &self,
        x: &View,
        kernel: &View,
        shape: LayerShape,
        lengths: Vec<Option<Size>>,
    ) -> Result<View> {
        if let Some(own) =
            self.rescaling(x).filter(|own| own.scale.shape[1..].iter().all(Size::is_one))
        {
            return self.binary(
                own.function,
                &self.convolve(&own.codes, kernel, shape, lengths)?,
                &own.scale,
            );
        }
        let order: Vec<_> = (2..kernel.rank()).chain([1, 0]).collect();
        let kernel = self.arranged(kernel, &order)?.value;
        self.over_images(x, shape.outputs.into(), lengths, |images| {
            self.product(shape, kernel, self.with_padding_last(images)?)
        })
    }

    /// Of `[images, channels, spatial..]`. With `is_same`, it pads as `Padding::Same` does.
    pub fn pool(
        &self,
        pooling: Pooling,
        x: &View,
        window: Vec<Axis>,
        is_same: bool,
        lengths: Vec<Option<Size>>,
    ) -> Result<View> {
        let (size, stride) = window.iter().map(|axis| (axis.size, axis.stride)).unzip();
        let op = match is_same {
            true => {
                Math::Pool { pooling, rank: window.len(), size, stride, padding: Padding::Same }
            }
            false => Math::PaddedPool { pooling, window: Window::new(&window)? },
        };
        self.over_images(x, x.shape[1].clone(), lengths, |images| Ok(self.call(op, &[images])))
    }

    /// As in NumPy. A product with a constant matrix is a dense layer.
    pub fn matmul(&self, a: &View, b: &View) -> Result<View> {
        let misfit = || {
            damaged(format!("cannot multiply {} by {}", Size::list(&a.shape), Size::list(&b.shape)))
        };
        let is_kernel = |x: &View, other| {
            let is_matrix = x.rank() == 2 && x.known(0) != Some(0) && x.known(1) != Some(0);
            is_matrix && self.is_constant(x) && !self.is_constant(other)
        };
        match (a.rank(), b.rank()) {
            (0, _) | (_, 0) => return Err(misfit()),
            (1, _) => {
                let rows = self.matmul(&a.with_rank(2), b)?;
                return self.squeeze(&rows, &[rows.rank() - b.rank().min(2)]);
            }
            (_, 1) => {
                let columns = self.matmul(a, &self.unsqueeze(b, &[1])?)?;
                return self.squeeze(&columns, &[columns.rank() - 1]);
            }
            (left, right)
                if a.known(left - 1).zip(b.known(right - 2)).is_some_and(|(a, b)| a != b) =>
            {
                return Err(misfit());
            }
            _ if is_kernel(b, a) => return self.dense(a, b),
            _ if is_kernel(a, b) => {
                return self.swapped(&self.dense(&self.swapped(b)?, &self.swapped(a)?)?);
            }
            _ => {}
        }
        let rank = a.rank().max(b.rank());
        let factors = [a.with_rank(rank), b.with_rank(rank)];
        let mut shape =
            (0..rank - 2).map(|axis| common(&factors, axis)).collect::<Result<Vec<_>>>()?;
        let leading = (0..rank - 2).filter(|&axis| shape[axis] != Some(Size::ONE));
        let order: Vec<_> = leading.chain([rank - 2, rank - 1]).collect();
        shape.extend([0, 1].map(|side| Some(factors[side].shape[rank - 2 + side].clone())));
        let operands = [self.arranged(&factors[0], &order)?, self.arranged(&factors[1], &order)?];
        let value = self.call(Math::Matmul { transposed: [false; 2] }, &operands.map(|x| x.value));
        Ok(self.view(value, a.kind, shape, order, a.is_batched || b.is_batched))
    }

    /// With its last two axes swapped.
    pub fn swapped(&self, x: &View) -> Result<View> {
        let rank = x.rank();
        self.transpose(x, &(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>())
    }

    /// Along axis 1. The constant `weights` are the scale, the shift, the mean and the variance.
    pub fn batch_norm(
        &self,
        x: &View,
        weights: &[View],
        epsilon: f32,
        momentum: f32,
    ) -> Result<View> {
        let x =
            self.ending_in(&if x.rank() == 2 { x.clone() } else { self.shuffled(x, None)? }, &[1])?;
        let weight = |weight: &View| self.weight(&self.shuffled(weight, x.shuffle.as_ref())?);
        let weights: Vec<_> = weights.iter().map(weight).collect::<Result<_>>()?;
        let key = (
            weights.iter().map(|weight| weight.0).collect(),
            [epsilon, momentum].map(f32::to_bits),
        );
        // With the same statistics it is the same module, unless they are a fresh model's.
        if let Some(&earlier) = self.norms.borrow().get(&key)
            && self.uniform_value(weights[2].0)?.is_none()
        {
            return Ok(x.with_value(self.call_again(earlier, &[x.value])));
        }
        let affine =
            Affine { epsilon, gamma: Some(Rules::default()), beta: Some(Rules::default()) };
        let op = Op::BatchNorm { affine, axis: -1, momentum, is_unbiased: true };
        let value = self.call_layer(op, weights, &[x.value]);
        self.norms.borrow_mut().insert(key, value);
        Ok(x.with_value(value))
    }

    /// Over the last axes, whose shape the constant `weights` have: a scale, and perhaps a shift.
    /// `x` has a further axis.
    pub fn layer_norm(&self, x: &View, weights: &[View], epsilon: f32) -> Result<View> {
        let count = weights[0].rank();
        let axes: Vec<_> = (x.rank() - count..x.rank()).collect();
        let x = self.ending_in(&self.shuffled(x, None)?, &axes)?;
        let beta = weights.get(1).map(|_| Rules::default());
        let affine = Affine { epsilon, gamma: Some(Rules::default()), beta };
        let op = Op::LayerNorm { affine, axes: (-(count as i32)..0).collect() };
        let weights = weights.iter().map(|weight| self.weight(weight)).collect::<Result<_>>()?;
        Ok(x.with_value(self.call_layer(op, weights, &[x.value])))
    }

    /// A layer whose slopes are learned, if they are a constant that the samples share.
    pub fn prelu(&self, x: &View, slopes: &View) -> Result<Option<View>> {
        let own = slopes.with_rank(x.rank());
        let fits = |axis: usize| own.shape[axis].is_one() || own.shape[axis] == x.shape[axis];
        let is_shared = x.is_batched || x.order.first().is_some_and(|&at| own.shape[at].is_one());
        let has_rows = x.order.len() + usize::from(x.is_batched) > 1;
        let is_layer = self.is_constant(slopes) && !self.is_constant(x) && is_shared && has_rows;
        if !is_layer || own.rank() != x.rank() || !(0..x.rank()).all(fits) {
            return Ok(None);
        }
        let aligned = self.aligned_with(0, &[x, slopes])?;
        let slopes = self.evaluated(aligned.values[1])?;
        let slopes = if slopes.rank() == 0 { slopes.reshape([1]) } else { slopes };
        let weights = vec![(aligned.values[1], slopes)];
        let value = self.call_layer(Op::LearnedLeakyRelu, weights, &aligned.values[..1]);
        Ok(Some(self.result(value, &aligned, Kind::Float)))
    }

    fn dense(&self, x: &View, kernel: &View) -> Result<View> {
        let last = x.rank() - 1;
        if let Some(own) = self.rescaling(x).filter(|own| own.scale.shape[last].is_one()) {
            return self.binary(own.function, &self.dense(&own.codes, kernel)?, &own.scale);
        }
        let x = self.ending_in(x, &[last])?;
        let columns = self.shuffled(&self.swapped(kernel)?, x.shuffle.as_ref())?;
        let [inputs, outputs] = [0, 1].map(|axis| kernel.known(axis).unwrap_or(0));
        let shape = LayerShape::new(LayerKind::Dense, 0, inputs, outputs, Vec::new());
        let value = self.product(shape, self.reordered(&columns, &[1, 0])?.value, x.value)?;
        let shape = [&x.shape[..last], &[outputs.into()]].concat();
        Ok(View { value, shape, shuffle: None, ..x })
    }

    /// A layer without a bias. A quantized kernel's variable holds its latent values.
    fn product(&self, shape: LayerShape, kernel: Value, x: Value) -> Result<Value> {
        let is_transposed = shape.kind == LayerKind::Transposed;
        let mut settings = ProductSettings { has_bias: false, ..ProductSettings::new(shape, None) };
        let mut latent = kernel;
        if let Some((source, mut quantizer)) = self.facts(kernel, |facts| facts.quantized.clone()) {
            let rank = self.evaluated(source)?.rank();
            for parameter in quantizer.tensors() {
                self.spend(parameter.size())?;
                let compact = compacted(parameter, rank);
                *parameter = if is_transposed { compact.transpose(-2, -1) } else { compact };
            }
            settings.kernel.quantizer = Some(quantizer.for_kernel());
            latent = source;
        }
        let weight = (latent, self.scanned(latent)?);
        Ok(self.call_layer(Op::Product(settings.into()), vec![weight], &[x]))
    }

    fn weight(&self, x: &View) -> Result<Weight> {
        if !self.is_constant(x) {
            return Err(unsupported("its weights must be constants"));
        }
        let value = self.reordered(x, &(0..x.rank()).collect::<Vec<_>>())?.value;
        Ok((value, self.evaluated(value)?))
    }

    /// Applies `op` to `[images, spatial.., channels]`, where a sample may have several images.
    fn over_images(
        &self,
        x: &View,
        channels: Size,
        lengths: Vec<Option<Size>>,
        op: impl FnOnce(Value) -> Result<Value>,
    ) -> Result<View> {
        let is_the_batch = x.is_batched && x.shape[0].is_one();
        let images = (!is_the_batch).then_some(0);
        let order: Vec<_> = images.into_iter().chain(2..x.rank()).chain([1]).collect();
        let x = self.arranged(x, &order)?;
        let value = if x.is_batched && !is_the_batch {
            let result = op(self.call(Movement::FoldTime, &[x.value]))?;
            self.call(Movement::UnfoldTime, &[result, x.value])
        } else {
            op(x.value)?
        };
        let shape = [vec![Some(x.shape[0].clone()), Some(channels)], lengths].concat();
        Ok(self.view(value, x.kind, shape, order, x.is_batched))
    }
}

/// At this rank, with size 1 along each axis that it does not vary on.
fn compacted(parameter: &Tensor, rank: usize) -> Tensor {
    let missing = vec![1; rank.saturating_sub(parameter.rank())];
    (0..rank).fold(parameter.reshape([&missing, parameter.shape()].concat()), |all, axis| {
        let first = all.slice(axis, ..all.dim(axis).min(1));
        if all.equal(&first).to_vec::<i32>().contains(&0) { all } else { first }
    })
}
