//! Each op as a user writes it. `benches/peers/torch_ops.py` has the same, on the same numbers.

use bitgrad_autograd::{ConvOptions, DType, Device, Padding, Step, Tensor, Vars, custom_vjp, grad};
use bitgrad_benches::Result;
use bitgrad_layers::layers::{LayerNorm, UpSampling};
use bitgrad_layers::{Layer, losses};

/// Computes the op's result, or its gradients.
pub type Run = Box<dyn FnMut() -> Result<Vec<Tensor>>>;

/// The channels of an image, which has as many elements as a matrix.
const CHANNELS: usize = 64;

/// Scattered numbers in `(-2, 2)`, none of them 0.
fn numbers(shape: &[usize], salt: u32, dtype: DType) -> Result<Tensor> {
    let number = |index: usize| {
        let mixed = (index as u32 + salt * 1_000_003).wrapping_mul(0x2545_F491);
        let mixed = (mixed ^ mixed >> 15).wrapping_mul(0x2C1B_3C6D);
        ((mixed >> 9) as f32 + 0.5) / (1 << 21) as f32 - 2.0
    };
    let values: Vec<f32> = (0..shape.iter().product()).map(number).collect();
    Ok(Tensor::new(&values, shape)?.cast(dtype))
}

/// A stand-in for the rest of a network: it costs nothing, and sends `dy` back to `y`.
fn seeded(y: &Tensor, dy: &Tensor) -> Tensor {
    let dy = dy.clone();
    custom_vjp([y], |_| (Tensor::from(0.0f32), []), move |_, []| [dy.clone()])
}

fn plain<const N: usize>(
    inputs: [Tensor; N],
    differentiate: bool,
    op: impl Fn(&[Tensor; N]) -> Tensor + 'static,
) -> Result<Run> {
    if !differentiate {
        return Ok(Box::new(move || Ok(vec![op(&inputs)])));
    }
    let y = op(&inputs);
    let dy = numbers(y.shape(), 3, y.dtype())?;
    Ok(Box::new(move || Ok(grad(|inputs| seeded(&op(inputs), &dy), inputs.each_ref()).1.into())))
}

/// A layer runs only in a step, so this one is eager.
fn layer(
    vars: Vars,
    layer: impl Layer + 'static,
    x: Tensor,
    differentiate: bool,
    output: &[usize],
) -> Result<Run> {
    let dy = numbers(output, 3, x.dtype())?;
    let step = Step::eval(move |cx, [x]| match differentiate {
        true => grad(|[x]| seeded(&layer.forward(cx, x), &dy), [x]).1,
        false => [layer.forward(cx, x)],
    });
    let (mut step, batch) = (step.eager(true), [x]);
    Ok(Box::new(move || Ok(step.run(&vars, &batch)?.into_outputs())))
}

/// The op with this name, on matrices of `side` by `side`. A name may end in `-f64`.
pub fn prepare(name: &str, side: usize, differentiate: bool) -> Result<Run> {
    let (name, dtype) = name.strip_suffix("-f64").map_or((name, DType::F32), |op| (op, DType::F64));
    let matrix = |salt| numbers(&[side, side], salt, dtype);
    let (x, pixels) = (matrix(0)?, side / CHANNELS.isqrt());
    let image = x.reshape([1, pixels, pixels, CHANNELS]);
    let labels: Vec<i32> = (0..side).map(|row| (row * 7 % side) as i32).collect();
    let labels = Tensor::new(&labels, [side])?;
    let mut vars = Vars::new(Device::cpu(), 0);

    let unary = |x: Tensor, op: fn(&Tensor) -> Tensor| plain([x], differentiate, move |[x]| op(x));
    let binary = |x: Tensor, y: Tensor, op: fn(&Tensor, &Tensor) -> Tensor| {
        plain([x, y], differentiate, move |[x, y]| op(x, y))
    };
    match name {
        "add" => binary(x, matrix(1)?, |x, y| x + y),
        "multiply" => binary(x, matrix(1)?, |x, y| x * y),
        "divide" => binary(x, matrix(1)?.abs() + 1.0, |x, y| x / y),
        "scale" => unary(x, |x| x * 0.5),
        "add-row" => binary(x, numbers(&[side], 1, dtype)?, |x, y| x + y),
        "multiply-column" => binary(x, numbers(&[side, 1], 1, dtype)?, |x, y| x * y),
        "select" => binary(x, matrix(1)?, |x, y| x.greater(0.0).select(x, y)),
        "sqrt" => unary(x.abs(), Tensor::sqrt),
        "exp" => unary(x, Tensor::exp),
        "log" => unary(x.abs(), Tensor::log),
        "relu" => unary(x, Tensor::relu),
        "sigmoid" => unary(x, Tensor::sigmoid),
        "tanh" => unary(x, Tensor::tanh),
        "sum" => unary(x, |x| x.sum(..)),
        "sum-axis-0" => unary(x, |x| x.sum(0)),
        "sum-axis-1" => unary(x, |x| x.sum(1)),
        "max-axis-0" => unary(x, |x| x.max(0)),
        "max-axis-1" => unary(x, |x| x.max(1)),
        "variance" => unary(x, |x| x.variance(1)),
        "argmax" => unary(x, |x| x.argmax(1)),
        "softmax" => unary(x, |x| x.softmax(1)),
        "log-softmax" => unary(x, |x| x.log_softmax(1)),
        "layer-norm" => {
            let norm = LayerNorm::new(vars.scope("norm"), side);
            layer(vars, norm, x, differentiate, &[side, side])
        }
        "cross-entropy" => plain([x], differentiate, move |[x]| losses::cross_entropy(x, &labels)),
        "transpose" => unary(x, |x| x.transpose(0, 1)),
        "concat" => binary(x, matrix(1)?, |x, y| Tensor::concat(&[x, y], 1)),
        "gather" => plain([x], differentiate, move |[x]| x.gather(0, &labels)),
        "cast-f16" => unary(x, |x| x.cast(DType::F16)),
        "cast-i32" => unary(x, |x| x.cast(DType::I32)),
        "cast-f32" => unary(x, |x| x.cast(DType::F32)),
        "matmul" => binary(x, matrix(1)?, Tensor::matmul),
        "convolution" => binary(image, numbers(&[3, 3, CHANNELS, CHANNELS], 1, dtype)?, |x, w| {
            x.conv(w, &ConvOptions::default().padding(Padding::Same))
        }),
        "max-pool" => unary(image, |x| x.max_pool(2, 2, Padding::Valid)),
        "average-pool" => unary(image, |x| x.average_pool(2, 2, Padding::Valid)),
        "upsample" => {
            let output = [1, 2 * pixels, 2 * pixels, CHANNELS];
            layer(vars, UpSampling::bilinear(2), image, differentiate, &output)
        }
        "random-uniform" => plain([], false, move |[]| Tensor::random_uniform([side, side], 1)),
        "random-normal" => plain([], false, move |[]| Tensor::random_normal([side, side], 1)),
        "random-normal-one" => plain([], false, |[]| Tensor::random_normal([1], 1)),
        _ => Err(format!("there is no op {name}").into()),
    }
}
