//! Checking and timing one case.

use std::time::{Duration, Instant};

use bitgrad_benches::median;
use bitgrad_cpu::{Buffer, Cpu, FmaPeak, Isa, Kernel};
use bitgrad_ir::{DType, Type};

use crate::case::Case;
use crate::report::Row;
use crate::{Options, Result};

/// About a tenth of a millisecond.
const PEAK_ROUNDS: u64 = 50_000;

/// How long a kernel runs between two samples of the peak, so that both see the same clock.
const TURN: Duration = Duration::from_millis(1);

/// One row for each instruction set.
pub fn case(case: &Case, options: &Options) -> Result<Vec<Row>> {
    let types: Vec<Type> = case.operands.iter().map(|operand| operand.ty).collect();
    let buffers = case.operands.iter().zip(0..).map(|(operand, stream)| operand.random(stream));
    let buffers = buffers.collect::<Result<Vec<_>>>()?;
    let operands: Vec<&[u8]> = buffers.iter().map(|buffer| &**buffer).collect();
    let constants = case.operands.iter().zip(&operands);
    let constants: Vec<_> = constants.map(|(it, &bytes)| it.constant.then_some(bytes)).collect();
    let prepare = |cpu| Kernel::new(cpu, &case.op, &types, &constants);

    let reference = Cpu::new(Isa::Reference).filter(|_| options.checked);
    let expected = reference.map(|cpu| prepare(cpu)?.evaluate(&operands)).transpose()?;
    let result_types = case.op.infer(&types)?;

    let mut rows = Vec::new();
    for cpu in &options.cpus {
        let start = Instant::now();
        let kernel = prepare(cpu.with_threads(options.threads))?;
        let setup_seconds = start.elapsed().as_secs_f64();

        let mut results = kernel.evaluate(&operands)?;
        let mut pairs = results.iter().zip(expected.iter().flatten()).zip(&result_types);
        if !pairs.all(|((got, want), ty)| agrees(ty.dtype, got, want, case.tolerance)) {
            return Err(format!("{} differs from the reference", kernel.name()).into());
        }

        let mut results: Vec<&mut [u8]> = results.iter_mut().map(Buffer::as_mut).collect();
        let mut scratch = Buffer::zeroed(kernel.scratch_bytes())?;
        let run = || Ok(kernel.run(&operands, &mut results, &mut scratch)?);
        let (times, peak) = times_beside_peak(options.duration, run)?;
        let seconds = times.iter().min().expect("it ran").as_secs_f64();
        rows.push(Row {
            group: case.group,
            shape: case.shape.clone(),
            isa: cpu.isa(),
            kernel: kernel.name(),
            setup_seconds,
            seconds,
            median_seconds: median(times),
            rate: case.macs as f64 / seconds,
            peak,
            bandwidth: types.iter().chain(&result_types).map(Type::bytes).sum::<usize>() as f64
                / seconds,
        });
    }
    Ok(rows)
}

pub fn agrees(dtype: DType, got: &[u8], want: &[u8], tolerance: f32) -> bool {
    if dtype != DType::F32 || tolerance == 0.0 {
        return got == want;
    }
    fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes)
    }
    let allowed = tolerance * floats(want).map(f32::abs).fold(0.0, f32::max);
    floats(got).zip(floats(want)).all(|(got, want)| (got - want).abs() <= allowed)
}

/// The time of each run, and the best peak in MACs a second, measured in turns.
fn times_beside_peak(
    duration: Duration,
    mut run: impl FnMut() -> Result,
) -> Result<(Vec<Duration>, f64)> {
    let (mut times, mut peak) = (Vec::new(), 0.0_f64);
    let begun = Instant::now();
    loop {
        let start = Instant::now();
        let macs = FmaPeak::detect().run(PEAK_ROUNDS);
        peak = peak.max(macs as f64 / start.elapsed().as_secs_f64());

        let turn = Instant::now();
        while turn.elapsed() < TURN || times.is_empty() {
            let start = Instant::now();
            run()?;
            times.push(start.elapsed());
        }
        if begun.elapsed() >= duration {
            return Ok((times, peak));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_or_missing_value_fails_the_check() {
        let agrees = |got: f32, tolerance| {
            let [got, want] = [got, 1.0].map(|first| [first, 100.0].map(f32::to_ne_bytes));
            agrees(DType::F32, got.as_flattened(), want.as_flattened(), tolerance)
        };
        assert!(agrees(1.0, 0.0) && agrees(1.05, 1e-3));
        assert!(!agrees(1.05, 0.0) && !agrees(1.2, 1e-3) && !agrees(f32::NAN, 1e-3));
    }
}
