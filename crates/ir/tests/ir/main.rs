//! Shape rules, passes and plans. That passes keep results is tested where graphs can run, in
//! `bitgrad-cpu`.

mod passes;
mod plans;
mod products;
mod shape_rules;

use bitgrad_ir::{DType, Type};

fn ty(dtype: DType, dims: &[usize]) -> Type {
    Type::new(dtype, dims).unwrap()
}

fn pick<T: Copy>(rng: &mut fastrand::Rng, choices: &[T]) -> T {
    *rng.choice(choices).unwrap()
}
