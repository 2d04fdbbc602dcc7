//! bitgrad's side of `cargo xtask bench-widths`, under the protocol in `xtask/src/bench/worker.rs`.
//!
//! A request names a pair of types, as `u8*i8`, where others name a model. Its kind is `conv` for one
//! of the four convolutions, or `matrix` for BATCH rows times a matrix of depth SIDE that outgrows the
//! caches. `bandwidth` and `peak` give the time that the core's limits would allow that product.
//! `layer-SIZE-STRIDE-INPUTS-OUTPUTS` is one convolution, depthwise if it keeps its channels.
//!
//! With `--has NAME`, it prints whether the processor has that instruction set, and VNNI with it.

#![forbid(unsafe_code)]

mod layer;

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Duration;

use bitgrad_benches::{Result, exit_code, median_seconds, serve};
use bitgrad_cpu::{Cpu, Extension, run_int8_peak, run_read_peak};
use bitgrad_ir::{Axis, Conv, DType, Enumeration, Repr, Window};

use layer::Layers;

/// At a depth of 1536 and 2 bits a weight, 192 MiB.
const MATRIX_COLUMNS: usize = 1 << 19;

/// The layers of the two chains whose difference is timed, as for the peers.
const CHAINS: [usize; 2] = [2, 10];

/// About a millisecond.
const PEAK_ROUNDS: u64 = 500_000;

#[derive(Clone, Copy, PartialEq)]
enum Workload {
    Chain,
    Matrix,
    Layer { size: usize, stride: usize, inputs: usize, outputs: usize },
}

#[derive(Clone, Copy, PartialEq)]
struct Case {
    workload: Workload,
    dtypes: [DType; 2],
    batch: usize,
    side: usize,
}

impl Case {
    fn layers(self, cpu: Cpu) -> Result<Layers> {
        let Self { workload, dtypes, batch, side } = self;
        let square = |size, stride, groups| -> Result<Conv> {
            let axis = Axis { size, stride, ..Axis::UNIT }.padded_same(side);
            Ok(Conv { window: Window::new(&[axis; 2])?, groups, ..Conv::DENSE })
        };
        match workload {
            Workload::Chain => {
                let channels = 56 * 64 / side;
                let (input, result) = ([batch, side, side, channels], (dtypes[0], channels));
                Layers::new(cpu, square(3, 1, 1)?, dtypes, &input, result, CHAINS[1])
            }
            Workload::Matrix => {
                let result = (DType::F32, MATRIX_COLUMNS);
                Layers::new(cpu, Conv::DENSE, dtypes, &[batch, side], result, 1)
            }
            // In QuickNet, the windows feed another such layer, and the others a residual sum.
            Workload::Layer { size, stride, inputs, outputs } => {
                let conv = square(size, stride, if inputs == outputs { inputs } else { 1 })?;
                let result = (if size > 1 { dtypes[0] } else { DType::F32 }, outputs);
                Layers::new(cpu, conv, dtypes, &[batch, side, side, inputs], result, 1)
            }
        }
    }
}

fn workload(kind: &str) -> Result<Workload> {
    Ok(match kind.split('-').collect::<Vec<_>>()[..] {
        ["conv"] => Workload::Chain,
        ["matrix" | "bandwidth" | "peak"] => Workload::Matrix,
        ["layer", size, stride, inputs, outputs] => Workload::Layer {
            size: size.parse()?,
            stride: stride.parse()?,
            inputs: inputs.parse()?,
            outputs: outputs.parse()?,
        },
        _ => return Err(format!("{kind:?} is no kind of request").into()),
    })
}

fn dtype(name: &str) -> Result<DType> {
    let known = Repr::ALL.iter().map(|repr| repr.dtype()).find(|dtype| dtype.to_string() == name);
    Ok(known.ok_or(format!("{name:?} is no type"))?)
}

/// `prepared` is kept from the last request.
fn answer(cpu: Cpu, request: &str, prepared: &mut Option<(Case, Layers)>) -> Result<f64> {
    let [kind, x, w, batch, side, millis] = request.split([' ', '*']).collect::<Vec<_>>()[..]
    else {
        return Err(format!("{request:?} is no request").into());
    };
    let (dtypes, duration) = ([dtype(x)?, dtype(w)?], Duration::from_millis(millis.parse()?));
    let case =
        Case { workload: workload(kind)?, dtypes, batch: batch.parse()?, side: side.parse()? };
    prepared.take_if(|(known, _)| *known != case);
    let (_, layers) = match prepared {
        Some(prepared) => prepared,
        None => prepared.insert((case, case.layers(cpu)?)),
    };
    match kind {
        "conv" => {
            let [short, long] = CHAINS.map(|n| median_seconds(|| layers.run(n), duration / 2));
            Ok((long? - short?) / (CHAINS[1] - CHAINS[0]) as f64)
        }
        "bandwidth" => [1, 2, 4].into_iter().try_fold(f64::INFINITY, |least, streams| {
            let lines = bytemuck::cast_slice(layers.weights());
            let read = || {
                black_box(run_read_peak(cpu, lines, streams));
                Ok(())
            };
            Ok(least.min(median_seconds(read, duration / 3)?))
        }),
        "peak" => {
            let run = || run_int8_peak(cpu, PEAK_ROUNDS).ok_or("only x86 has a loop for the peak");
            let share = (case.batch * case.side * MATRIX_COLUMNS) as f64 / run()? as f64;
            Ok(share * median_seconds(|| Ok(run().map(drop)?), duration)?)
        }
        _ => median_seconds(|| layers.run(1), duration),
    }
}

fn run() -> Result {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => {
            let mut prepared = None;
            serve(|request| match rayon::current_num_threads() {
                1 => answer(Cpu::best(), request, &mut prepared),
                // As a runner does, it enters the pool once and not for each layer.
                threads => rayon::scope(|_| {
                    answer(Cpu::best().with_threads(threads), request, &mut prepared)
                }),
            })?;
        }
        [option, name] if option == "--has" => {
            let cpu = Cpu::named(name);
            println!("[{}, {}]", cpu.is_some(), cpu.is_some_and(|cpu| cpu.has(Extension::Vnni)));
        }
        arguments => return Err(format!("unknown options {arguments:?}").into()),
    }
    Ok(())
}

fn main() -> ExitCode {
    exit_code(run())
}
