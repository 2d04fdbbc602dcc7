//! Small helpers for writing tests.

use std::ops::Range;

use bitgrad::{Device, Result, Step, Tensor, Vars, grad};

/// Where tests run: on the CPU, whatever the machine has, unless `BITGRAD_TEST_GPU` is set.
///
/// # Panics
/// If it is set, and there is no GPU.
pub fn test_device() -> Device {
    match std::env::var_os("BITGRAD_TEST_GPU") {
        Some(_) => Device::cuda(0).expect("BITGRAD_TEST_GPU asks for a GPU"),
        None => Device::cpu(),
    }
}

/// The CPU with each of its instruction sets, slowest first, and then [`test_device`] if that is a GPU.
pub fn test_devices() -> impl Iterator<Item = Device> {
    let cpus = Device::all().take_while(|device| !device.is_gpu());
    cpus.chain(Some(test_device()).filter(|device| device.is_gpu()))
}

/// The elements of a tensor of any type, as `f32`.
#[track_caller]
pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec()
}

/// The gradient at `x` of the sum of a function's values.
pub fn slope(function: impl FnOnce(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
    let (_, [dx]) = grad(|[x]| function(x).sum(..), [x]);
    dx
}

/// Asserts that each element is within `tolerance` of the one expected.
#[track_caller]
pub fn assert_close(tensor: &Tensor, expected: &[f32], tolerance: f32) {
    let actual = values(tensor);
    let close = actual.len() == expected.len()
        && actual
            .iter()
            .zip(expected)
            .all(|(a, b)| approx::abs_diff_eq!(a, b, epsilon = tolerance));
    assert!(close, "got {actual:?}, expected {expected:?} within {tolerance}");
}

/// Asserts that no element is off by more than this share of the largest magnitude expected.
#[track_caller]
pub fn assert_near(name: &str, actual: &Tensor, expected: &Tensor, share: f64) {
    assert_eq!(actual.shape(), expected.shape(), "{name}");
    let [error, largest] = [&(actual - expected), expected].map(|x| x.abs().max(..).item::<f64>());
    assert!(error <= share * largest, "{name}: off by {error}, among values up to {largest}");
}

/// Asserts that `result` is an error whose message contains each of `words`.
#[track_caller]
pub fn assert_error<T>(result: Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("expected an error that says {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

/// Asserts that `body` panics with a message that contains `words`.
#[track_caller]
pub fn assert_panics<T>(words: &str, body: impl FnOnce() -> T) {
    let Err(payload) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)) else {
        panic!("expected a panic that says {words:?}")
    };
    let message = payload.downcast_ref::<String>().map_or("", String::as_str);
    assert!(message.contains(words), "expected {words:?} in: {message}");
}

/// Every variable's path and bytes, to compare two stores by.
pub fn state(vars: &Vars) -> Vec<(String, Vec<u8>)> {
    let bytes = |value| bitgrad_autograd::internal::bytes(value).unwrap_or_default().to_vec();
    vars.iter().map(|(var, value)| (var.path().into(), bytes(value))).collect()
}

/// The step, eager and then compiled.
pub fn both_modes<'a, Mode>(step: &Step<'a, Mode>) -> [Step<'a, Mode>; 2] {
    [true, false].map(|eager| step.clone().eager(eager))
}

/// The seeds of a search through damaged files. `BITGRAD_MUTATIONS` asks for more than `usual`.
pub fn mutation_seeds(usual: u64) -> Range<u64> {
    0..std::env::var("BITGRAD_MUTATIONS")
        .map_or(usual, |count| count.parse().expect("it is a count"))
}
