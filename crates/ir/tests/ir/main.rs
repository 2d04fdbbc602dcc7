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

/// Xorshift64*.
struct Rng(u64);

impl Rng {
    fn below(&mut self, end: usize) -> usize {
        self.0 ^= self.0 >> 12;
        self.0 ^= self.0 << 25;
        self.0 ^= self.0 >> 27;
        (self.0.wrapping_mul(0x2545_F491_4F6C_DD1D) >> 32) as usize % end
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
