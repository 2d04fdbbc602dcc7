//! 3x3 convolutions on the first GPU. Each line of the input is `KIND BATCH SIDE CHANNELS REPEATS`, and
//! is answered with a line of JSON. `benches/peers/torch_gpu.py` takes the same lines.

use std::time::Instant;

use bitgrad_cpu::{Buffer, Cpu, Kernel};
use bitgrad_cuda::{Executable, Gpu, Input, Output};
use bitgrad_ir::{DType, Fill, Graph, Op, Shape};

use crate::case::{Case, Operand, same_conv};
use crate::measure::agrees;
use crate::packed::{self, Ending};
use crate::{Options, Result};

/// The case, and how often it runs in one CUDA graph, so that starting the graph counts for little.
fn requested(line: &str) -> Result<(Case, u32)> {
    let [kind, batch, side, channels, repeats] = line.split(' ').collect::<Vec<_>>()[..] else {
        return Err("that is not KIND BATCH SIDE CHANNELS REPEATS".into());
    };
    let (conv, side, channels) = (same_conv(3, Fill::PlusOne)?, side.parse()?, channels.parse()?);
    let input = Shape::new(&[batch.parse()?, side, side, channels])?;
    let weights = conv.weights(channels, channels)?;
    let gradient = |op, operands: [(DType, Shape); 2]| -> Result<Case> {
        let operands = operands.iter().map(|(dtype, dims)| Operand::variable(*dtype, dims));
        Ok(Case {
            group: "gradient",
            shape: line.into(),
            op,
            operands: operands.collect::<Result<_>>()?,
            macs: conv.dims(&input, &input).macs(),
            tolerance: 1e-4,
        })
    };
    let dy = (if kind.starts_with("bf16") { DType::BF16 } else { DType::F32 }, input);
    let case = match kind {
        "forward" => packed::case("packed conv", conv, &input, channels, Ending::Threshold)?,
        "bf16-input-gradient" | "f32-input-gradient" => {
            gradient(Op::ConvInputGrad { conv, input }, [dy, (DType::Bit, weights)])?
        }
        "bf16-weight-gradient" | "f32-weight-gradient" => {
            gradient(Op::ConvWeightGrad(conv), [(DType::Bit, input), dy])?
        }
        _ => return Err(format!("there is no kind {kind:?}").into()),
    };
    Ok((case, repeats.parse()?))
}

/// The median seconds of one op, whose result is checked against the CPU's.
fn measure(gpu: &'static Gpu, case: &Case, repeats: u32, options: &Options) -> Result<f64> {
    let types: Vec<_> = case.operands.iter().map(|operand| operand.ty).collect();
    let buffers = case.operands.iter().zip(0..).map(|(operand, stream)| operand.random(stream));
    let buffers = buffers.collect::<Result<Vec<_>>>()?;
    let operands: Vec<&[u8]> = buffers.iter().map(|buffer| &**buffer).collect();
    let constants = case.operands.iter().zip(&operands);
    let constants: Vec<_> =
        constants.map(|(it, &bytes)| it.constant.then_some(Input::Host(bytes))).collect();

    let uploaded =
        operands.iter().map(|bytes| Ok(gpu.upload(bytes)?)).collect::<Result<Vec<_>>>()?;
    let mut workspace = None;
    let mut run = |executable: &Executable, outputs: &mut [Output]| -> Result<f64> {
        let (start, input) = (Instant::now(), |at: usize| Ok(Input::Device(&uploaded[at])));
        executable.run(input, outputs, &mut workspace).map_err(|failure| failure.error)?;
        gpu.synchronize()?;
        Ok(start.elapsed().as_secs_f64())
    };

    let mut graph = Graph::default();
    let inputs: Vec<_> = types.iter().map(|&ty| graph.input(ty)).collect();
    let result = graph.push(case.op.clone(), &inputs, 0)?[0];
    if options.checked {
        let (mut once, ty) = (graph.clone(), graph.type_of(result));
        once.output(result);
        let mut got = Buffer::zeroed(ty.bytes())?;
        run(&Executable::new(gpu, once, &constants)?, &mut [Output::Host(&mut got)])?;
        let cpu = Cpu::best().with_threads(options.threads);
        let want = Kernel::new(cpu, &case.op, &types, &[])?.evaluate(&operands)?;
        if !agrees(ty.dtype, &got, &want[0], case.tolerance) {
            return Err("the GPU differs from the CPU".into());
        }
    }

    // With no output, all results have one place, so each repeat waits for the last, as in a stream.
    for _ in 1..repeats {
        graph.push(case.op.clone(), &inputs, 0)?;
    }
    let executable = Executable::new(gpu, graph, &constants)?;
    if executable.longest_chain() < repeats as usize {
        return Err("the repeats would run side by side".into());
    }
    run(&executable, &mut [])?;
    let mut times = vec![run(&executable, &mut [])?];
    while times.iter().sum::<f64>() < options.duration.as_secs_f64() {
        times.push(run(&executable, &mut [])?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2] / f64::from(repeats))
}

/// A request that fails does not keep the later ones from being answered.
pub fn run(options: &Options) -> Result {
    let (gpu, mut outcome) = (Gpu::open(0)?, Ok(()));
    for line in std::io::stdin().lines() {
        let line = line?;
        match requested(&line).and_then(|(case, repeats)| measure(gpu, &case, repeats, options)) {
            Ok(seconds) => {
                println!(
                    "{{\"request\": {line:?}, \"device\": \"{gpu}\", \"seconds\": {seconds:e}}}"
                )
            }
            Err(error) => {
                eprintln!("{line}: {error}");
                outcome = Err("not every request was answered".into());
            }
        }
    }
    outcome
}
