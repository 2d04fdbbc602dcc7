//! Random tensors. All of them come from one counter-based op, so they have the same bits in both
//! modes, at any thread count and on every device.

use std::f32::consts::SQRT_2;

use bitgrad_cpu::distribution::{CENTRE, NEARLY_ONE, Standard, TAILS};
use bitgrad_ir::{Op, Shape, Type};

use crate::apply::apply;
use crate::fusion::fused;
use crate::vars::BuiltIn;
use crate::{Cx, DType, Device, Initializer, Result, Tensor, Vars};

impl Cx {
    /// `f32` values in `[0, 1)`, new for each call and each training step.
    #[track_caller]
    pub fn random_uniform(&self, shape: impl AsRef<[usize]>) -> Tensor {
        let shape = match Shape::new(shape.as_ref()) {
            Ok(shape) => shape,
            Err(error) => return self.fail(error.into()),
        };
        let ty = Type::new(DType::I32, &[4]).expect("a key is small");
        // The rank takes the top word of the count of steps, which no run reaches.
        let rank = self.shard().map_or(0, |shard| shard.rank as u32).to_le_bytes();
        let key = self.feed(ty, move |vars, bytes| {
            bytes.copy_from_slice(vars.built_in(BuiltIn::RandomKey));
            bytes[12..].iter_mut().zip(rank).for_each(|(byte, rank)| *byte ^= rank);
        });
        apply(Op::Random { shape, stream: self.next_stream() }, &[&key])
    }

    /// `f32` values with mean 0 and variance 1, new for each call and each training step.
    #[track_caller]
    pub fn random_normal(&self, shape: impl AsRef<[usize]>) -> Tensor {
        let uniform = self.random_uniform(shape);
        let _pass = fused();
        inverse_erf(&(uniform * 2.0 - NEARLY_ONE)) * SQRT_2
    }
}

impl Tensor {
    /// `f32` values in `[0, 1)`, decided by the seed. In a step, use [`Cx::random_uniform`].
    #[track_caller]
    pub fn random_uniform(shape: impl AsRef<[usize]>, seed: u64) -> Self {
        let uniform = Initializer::RandomUniform(0.0, 1.0);
        Self::made(
            "random_uniform",
            uniform.draw_for("bitgrad/random_uniform", shape.as_ref(), seed),
        )
    }

    /// `f32` values with mean 0 and variance 1, decided by the seed. In a step, use
    /// [`Cx::random_normal`].
    #[track_caller]
    pub fn random_normal(shape: impl AsRef<[usize]>, seed: u64) -> Self {
        let normal = Initializer::RandomNormal(0.0, 1.0);
        Self::made("random_normal", normal.draw_for("bitgrad/random_normal", shape.as_ref(), seed))
    }
}

/// `standard * scale + shift`, with the values of the first draw of a step under this seed.
pub(crate) fn draw(
    standard: Standard,
    scale_and_shift: [f32; 2],
    shape: &[usize],
    seed: u64,
) -> Result<Tensor> {
    let key = [seed as u32, (seed >> 32) as u32, 0, 0];
    Tensor::filled(shape, |values| {
        standard.draw(Device::cpu().kernels(), key, scale_and_shift, values)
    })
}

/// The seed of one use of `seed`. FNV-1a, since the standard library's hashes may change between
/// releases. Philox does the mixing.
pub(crate) fn seed_for(seed: u64, path: &str) -> u64 {
    let bytes = seed.to_le_bytes().into_iter().chain(path.bytes());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

/// Moves the key on, so that the next step draws other values.
pub(crate) fn advance(vars: &mut Vars) {
    let key: [u64; 2] = bytemuck::pod_read_unaligned(vars.built_in(BuiltIn::RandomKey));
    vars.set_built_in(BuiltIn::RandomKey, bytemuck::bytes_of(&[key[0], key[1].wrapping_add(1)]));
}

fn inverse_erf(x: &Tensor) -> Tensor {
    let polynomial = |[first, second, rest @ ..]: [f32; 9], at: Tensor| {
        rest.into_iter().fold(&at * first + second, |sum, coefficient| sum * &at + coefficient)
    };
    let w = -((1.0 - x) * (x + 1.0)).log();
    w.less(5.0).select(polynomial(CENTRE, &w - 2.5), polynomial(TAILS, w.abs().sqrt() - 3.0)) * x
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Step;

    #[test]
    fn a_draw_has_the_bits_of_a_step() -> Result<()> {
        let (shape, seed) = ([3, 7001], 0x1234_5678_9ABC);
        let bits = |x: &Tensor| x.to_vec::<f32>().into_iter().map(f32::to_bits).collect::<Vec<_>>();
        for eager in [false, true] {
            for standard in [Standard::Uniform, Standard::Normal] {
                let sample = |cx: &Cx| match standard {
                    Standard::Uniform => cx.random_uniform(shape),
                    _ => cx.random_normal(shape),
                };
                let mut step = Step::eval(|cx, []| [sample(cx) * 0.3 + 0.1]).eager(eager);
                let want = step.run(&Vars::new(Device::cpu(), seed), &[])?.into_outputs();
                assert_eq!(bits(&draw(standard, [0.3, 0.1], &shape, seed)?), bits(&want[0]));
            }
        }
        Ok(())
    }
}
