//! Random tensors. All of them come from one counter-based op, so they have the same bits in both
//! modes, at any thread count and on every device.

use std::f32::consts::SQRT_2;

use bitgrad_ir::{Op, Shape, Type};

use crate::apply::apply;
use crate::vars::BuiltIn;
use crate::{Cx, DType, Device, Initializer, Result, Step, Tensor, Vars};

/// The share of a normal distribution within two standard deviations.
const WITHIN_TWO: f32 = 0.954_499_7;

/// The polynomials of Giles, "Approximating the erfinv function" (2010), highest power first.
#[expect(clippy::excessive_precision, reason = "as published")]
const CENTRE: [f32; 9] = [
    2.81022636e-8,
    3.43273939e-7,
    -3.5233877e-6,
    -4.39150654e-6,
    2.1858087e-4,
    -1.25372503e-3,
    -4.17768164e-3,
    0.246640727,
    1.50140941,
];
#[expect(clippy::excessive_precision, reason = "as published")]
const TAILS: [f32; 9] = [
    -2.00214257e-4,
    1.00950558e-4,
    1.34934322e-3,
    -3.67342844e-3,
    5.73950773e-3,
    -7.6224613e-3,
    9.43887047e-3,
    1.00167406,
    2.83297682,
];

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
        inverse_erf(&self.random_signed(shape.as_ref())) * SQRT_2
    }

    pub(crate) fn random_truncated_normal(&self, shape: &[usize]) -> Tensor {
        (inverse_erf(&(self.random_signed(shape) * WITHIN_TWO)) * SQRT_2).clamp(-2.0, 2.0)
    }

    /// Symmetric about 0, and never -1 or 1.
    #[track_caller]
    fn random_signed(&self, shape: &[usize]) -> Tensor {
        self.random_uniform(shape) * 2.0 - (1.0 - f32::EPSILON / 2.0)
    }
}

impl Tensor {
    /// `f32` values in `[0, 1)`, decided by the seed. In a step, use [`Cx::random_uniform`].
    #[track_caller]
    pub fn random_uniform(shape: impl AsRef<[usize]>, seed: u64) -> Self {
        let uniform = Initializer::RandomUniform(0.0, 1.0);
        uniform.draw_for("bitgrad/random_uniform", shape.as_ref(), seed).expect("random_uniform")
    }

    /// `f32` values with mean 0 and variance 1, decided by the seed. In a step, use
    /// [`Cx::random_normal`].
    #[track_caller]
    pub fn random_normal(shape: impl AsRef<[usize]>, seed: u64) -> Self {
        let normal = Initializer::RandomNormal(0.0, 1.0);
        normal.draw_for("bitgrad/random_normal", shape.as_ref(), seed).expect("random_normal")
    }
}

/// Runs `sample` as a compiled step, so that its ops make one pass over memory.
pub(crate) fn draw(seed: u64, sample: impl Fn(&Cx) -> Tensor + Send + Sync) -> Result<Tensor> {
    let outcome = Step::eval(|cx, []| [sample(cx)]).run(&Vars::new(Device::cpu(), seed), &[])?;
    Ok(outcome.into_outputs().swap_remove(0))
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
