use bitgrad_autograd::{Device, Result, Step, Tensor, Vars};
use bitgrad_layers::Layer;

/// On the CPU, whatever the machine has, unless a GPU is asked for.
pub fn fresh() -> Vars {
    let wants_gpu = std::env::var_os("BITGRAD_TEST_GPU").is_some();
    Vars::new(if wants_gpu { Device::cuda(0).unwrap() } else { Device::cpu() }, 7)
}

pub fn tensor(values: &[f32], shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::new(values, shape).unwrap()
}

/// As in `fixtures/inputs.py`.
pub fn pattern(shape: &[usize], seed: u64) -> Tensor {
    let value = |index: u64| (((index * index * 2_654_435_761) >> 13) % 25) as f32 / 8.0 - 1.5;
    tensor(&(1000 * seed + 1..).take(shape.iter().product()).map(value).collect::<Vec<_>>(), shape)
}

pub fn get(vars: &Vars, path: &str) -> Vec<f32> {
    vars.get(&vars.find(path).unwrap()).unwrap().to_vec()
}

pub fn set(vars: &mut Vars, path: &str, values: &[f32]) {
    let var = vars.find(path).unwrap();
    vars.set(&var, &tensor(values, var.shape())).unwrap();
}

pub fn predict(layer: &(impl Layer + ?Sized), vars: &Vars, x: &Tensor) -> Result<Tensor> {
    let outcome =
        Step::eval(|cx, [x]| [layer.forward(cx, x)]).run(vars, std::slice::from_ref(x))?;
    Ok(outcome[0].clone())
}

/// A training pass whose loss is the sum of the outputs times `upstream`. It returns the output,
/// and the gradients of the parameters and then of the input, which becomes the parameter `x`.
pub fn backward_step<'a>(
    layer: &'a dyn Layer,
    vars: &mut Vars,
    x: &Tensor,
    upstream: fn(&[usize]) -> Tensor,
) -> Step<'a> {
    let x = vars.scope("").var("x", x.shape()).value(x).param();
    let params = vars.params("");
    Step::new_variadic(move |cx, _| {
        let y = layer.forward(cx, &cx.read(&x));
        let gradients = cx.gradients(&(&y * upstream(y.shape())).sum(..), &params);
        [y].into_iter().chain(gradients.iter().map(|(_, gradient)| gradient.clone())).collect()
    })
}

/// The results of [`backward_step`] for the plain sum of the outputs.
pub fn backward(layer: &dyn Layer, vars: &mut Vars, x: &Tensor) -> Vec<Vec<f32>> {
    let outcome =
        backward_step(layer, vars, x, |shape| Tensor::ones(shape)).run(vars, &[]).unwrap();
    outcome.outputs().iter().map(Tensor::to_vec).collect()
}

#[track_caller]
pub fn assert_close(got: &[f32], expected: &[f32]) {
    let close = |(got, expected): (&f32, &f32)| (got - expected).abs() <= 1e-4;
    assert!(
        got.len() == expected.len() && got.iter().zip(expected).all(close),
        "{got:?} is not {expected:?}"
    );
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().expect("it should fail").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}
