//! One device against another, op by op on the same operands.

use bitgrad_autograd::{DType, Device, Result, Step, Tensor, Vars, internal};
use bitgrad_ir::{Conv, Fill, Op, Reduction};

use super::first_op::{Applied, observe};
use super::{difference, mismatch};

/// Tensor cores take an `f32` as three `bf16` terms, which have no bits below 2^-133. That is one
/// epsilon of this number, 2^-110.
const LEAST_CUT_EXACTLY: f32 = 1.0 / (1u128 << 110) as f32;

pub(super) fn check<Mode>(
    step: &Step<'_, Mode>,
    vars: &Vars,
    batch: &[Tensor],
    other: Device,
) -> Result<()> {
    observe(step, vars, batch)?.iter().try_for_each(|op| check_op(op, [vars.device(), other]))
}

fn check_op(applied: &Applied, devices @ [device, other]: [Device; 2]) -> Result<()> {
    let Applied { origin, op, operands, .. } = applied;
    let mut verdict = Ok(());
    // Rounding grows along a sequence. So a scan's ops are compared one by one, and it with them.
    let theirs = if let Op::Scan(_) = op {
        internal::run_step_by_step(device, op, operands, &mut |own, _, op, operands, results| {
            let (origin, op) = (own.unwrap_or(origin).clone(), op.clone());
            let inner = Applied { origin, op, operands: operands.into(), results: results.into() };
            verdict = verdict.clone().and_then(|()| check_op(&inner, devices));
        })?
    } else {
        internal::run_op(other, op, operands)?
    };
    verdict?;
    compare(applied, &theirs, devices)?.map_or(Ok(()), |difference| {
        let name = op.name();
        let message = format!(
            "{device} differs from {other}. The first op that differs is `{name}`: {difference}"
        );
        Err(mismatch(message, Some(origin)))
    })
}

/// How the second device's results differ from those of the first, beyond rounding.
fn compare(applied: &Applied, theirs: &[Tensor], devices: [Device; 2]) -> Result<Option<String>> {
    let mut pairs = applied.results.iter().zip(theirs);
    if pairs.clone().all(|(own, theirs)| difference::same_bytes(own, theirs)) {
        return Ok(None);
    }
    let types: Vec<_> = applied.operands.iter().map(internal::type_of).collect();
    if let Some(dims) = bitgrad_ir::Attention::new(&applied.op, &types) {
        let limits = super::attention::rounding(&dims, &applied.operands, theirs.len());
        return Ok(pairs.zip(limits).find_map(|((own, theirs), limit)| {
            difference::beyond(own, theirs, &vec![limit; own.size()])
        }));
    }
    let limits = rounding(applied, devices)?;
    Ok(pairs.find_map(|(own, theirs)| match &limits {
        Some(limits) => difference::beyond(own, theirs, limits),
        None => difference::in_bits(own, theirs),
    }))
}

/// For an op that adds floats, how far two orders of addition can take each result apart: the
/// number of terms, times the machine epsilon, times the sum of their magnitudes.
///
/// A product that underflows is also off by up to half the smallest subnormal, on each device.
/// Additions are exact in that range.
fn rounding(applied: &Applied, devices: [Device; 2]) -> Result<Option<Vec<f64>>> {
    let Applied { op, operands, results, .. } = applied;
    let (x, y) = (&operands[0], &results[0]);
    let weights = || internal::type_of(&operands[1]).shape;
    let terms = match op {
        _ if !operands.iter().any(|operand| operand.dtype().is_float()) => return Ok(None),
        Op::Reduce { kind: Reduction::Sum, .. } => x.size() / y.size().max(1),
        Op::Moments => return Ok(Some(rounding_of_moments(x.dim(-1), y))),
        Op::Map { program, .. } if program.has_sums() => x.size() / y.size().max(1),
        Op::Matmul { transposed } => x.dim(if transposed[0] { -2 } else { -1 }),
        Op::Conv { .. } => weights().rows(),
        Op::ConvInputGrad { .. } => weights().elements() / y.dim(-1).max(1),
        Op::ConvWeightGrad(_) => weights().rows(),
        Op::Attention { .. } | Op::AttentionGrad { .. } => unreachable!("it has limits of its own"),
        // These add in one order on every device, or not at all.
        Op::Reduce { kind: Reduction::Max | Reduction::ArgMax, .. }
        | Op::Map { .. }
        | Op::Pool(..)
        | Op::PoolGrad { .. }
        | Op::ArgSort { .. }
        | Op::Gather { .. }
        | Op::ScatterAdd { .. }
        | Op::Reshape(_)
        | Op::Permute(_)
        | Op::Slice { .. }
        | Op::Pad { .. }
        | Op::Concat(_)
        | Op::Random { .. }
        | Op::AllReduce(_)
        | Op::Scan(_)
        | Op::Assert(_) => return Ok(None),
    };
    let is_cut = op.is_product()
        && devices.iter().any(|device| device.is_gpu())
        && x.dtype() != operands[1].dtype();
    let magnitude = |operand: &Tensor| match operand.dtype() {
        DType::F32 if is_cut => operand.abs().maximum(LEAST_CUT_EXACTLY),
        DType::Bit => operand.cast(DType::F32).abs().cast(DType::Bit),
        dtype if dtype.is_code() => operand.cast(DType::I32).abs().cast(DType::U8),
        _ => operand.abs(),
    };
    // Padding beside bits counts, since a kernel may add it as +1 and take it out again.
    let positive = |conv: Conv| match x.dtype() {
        DType::Bit => Conv { fill: Fill::PlusOne, ..conv },
        _ => Conv { fill: Fill::of(conv.fill.value().abs()), ..conv },
    };
    let op = match *op {
        Op::Conv { conv, .. } => Op::Conv { conv: positive(conv), epilogue: None },
        Op::ConvWeightGrad(conv) => Op::ConvWeightGrad(positive(conv)),
        _ => op.clone(),
    };
    let magnitudes: Vec<_> = operands.iter().map(magnitude).collect();
    let sums = internal::run_op(devices[0], &op, &magnitudes)?;
    let (epsilon, subnormal) = match y.dtype() {
        DType::F64 => (f64::EPSILON, f64::from_bits(1)),
        _ => (f32::EPSILON.into(), f32::from_bits(1).into()),
    };
    let underflow = if op.is_product() { terms as f64 * subnormal } else { 0.0 };
    let limit = |sum: f64| (terms + 1) as f64 * epsilon * sum + underflow;
    Ok(Some(sums[0].to_vec().into_iter().map(limit).collect()))
}

/// The terms' mean magnitude is at most that of their mean plus their deviation.
fn rounding_of_moments(terms: usize, moments: &Tensor) -> Vec<f64> {
    let epsilon = if moments.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let limit = |pair: &[f64]| [(terms + 1) as f64 * epsilon * (pair[0].abs() + pair[1]); 2];
    moments.to_vec().chunks_exact(2).flat_map(limit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is said of a device that is off by this share in the last op of `function`.
    fn verdict(function: fn(&Tensor) -> Tensor, share: f32) -> Option<String> {
        let (step, vars) = (Step::eval(|_, [x]| [function(x)]), Vars::new(Device::cpu(), 0));
        let last = observe(&step, &vars, &[Tensor::ones([64, 64])]).unwrap().pop().unwrap();
        compare(&last, &[&last.results[0] * (1.0 + share)], [vars.device(); 2]).unwrap()
    }

    #[test]
    fn only_float_products_and_sums_may_differ_and_only_by_rounding() {
        let adding: [fn(&Tensor) -> Tensor; 2] = [|x| x.matmul(x), |x| x.sum(0)];
        for function in adding {
            assert_eq!(verdict(function, 4.0 * f32::EPSILON), None);
            assert!(verdict(function, 2e-5).unwrap().contains("64.0 against 64.001"));
        }
        let of_bits = |x: &Tensor| x.cast(DType::Bit).matmul(&x.cast(DType::Bit));
        assert!(verdict(of_bits, f32::EPSILON).is_some());
        assert!(verdict(Tensor::exp, f32::EPSILON).is_some());
    }

    #[test]
    fn each_product_that_underflows_may_differ_by_one_subnormal_step() {
        // Four products of 1.5 steps each. Rounded one by one they make 8 steps, and exactly 6.
        let (step, vars) = (Step::eval(|_, [x, w]| [x.matmul(w)]), Vars::new(Device::cpu(), 0));
        let batch = [Tensor::ones([1, 4]) * f32::from_bits(3), Tensor::ones([4, 1]) / 2.0];
        let mut applied = observe(&step, &vars, &batch).unwrap();
        let mut product = applied.remove(applied.iter().position(|it| it.op.is_product()).unwrap());
        let steps = |count| Tensor::from([[f32::from_bits(count)]]);
        product.results = vec![steps(6)];
        let agrees =
            |count| compare(&product, &[steps(count)], [vars.device(); 2]).unwrap().is_none();
        assert_eq!([8, 11].map(agrees), [true, false]);
    }
}
