//! `bitgrad bench`.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bitgrad::prelude::*;
use bitgrad::runtime::{Model, Port, Values};
use bitgrad_autograd::internal::bytes;
use bitgrad_import::Format;
use bitgrad_runtime::internal::from_vec;
use serde_json::json;

use crate::engine::Engine;
use crate::generation::{self, Rates, Workload};
use crate::limits::LimitFlags;
use crate::model::{AnyModel, Unpacked, sized};
use crate::options::{Hardware, ImportFlags, misuse};

const WARM_UP: Duration = Duration::from_millis(200);
const MEASURE: Duration = Duration::from_secs(1);
const MIN_RUNS: usize = 5;
/// The default tokens of a language model.
const PROMPT: usize = 128;
const GENERATE: usize = 32;

#[derive(clap::Args)]
pub struct Options {
    /// A .bnn file, or a model to import.
    model: PathBuf,
    /// The samples in each run. The default is 1.
    #[arg(long, value_name = "N")]
    batch: Option<NonZero<usize>>,
    /// Times a whole Adam step, on random inputs and labels. It takes a model to import.
    #[arg(long)]
    train: bool,
    /// Times a language model on a prompt of so many tokens, read at once. Without other flags, a
    /// Hugging Face folder is timed with --prompt 128 --generate 32.
    #[arg(long, value_name = "TOKENS", conflicts_with_all = ["train", "input_shape"])]
    prompt: Option<usize>,
    /// Times a language model as it writes so many tokens, one at a time, behind the prompt.
    #[arg(long, value_name = "TOKENS", conflicts_with_all = ["train", "input_shape"])]
    generate: Option<usize>,
    /// Prints JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    import: ImportFlags,
    #[command(flatten)]
    hardware: Hardware,
    #[command(flatten)]
    limits: LimitFlags,
}

pub fn run(options: &Options) -> Result<()> {
    let device = options.hardware.start()?;
    let mut flags = ImportFlags { trains: options.train, ..options.import.clone() };
    let mut tokens = [options.prompt, options.generate];
    let is_folder = Format::of(&options.model).is_ok_and(|it| it == Some(Format::Transformers));
    if is_folder && tokens == [None; 2] && flags.input_shape.is_empty() {
        match options.train {
            true => flags.input_shape.push([PROMPT].into()),
            false => tokens = [Some(PROMPT), Some(GENERATE)],
        }
    }
    let model = AnyModel::open(&options.model, &flags, device, options.limits.get())?;
    let fixed = match &model {
        AnyModel::Packed(model) => model.fixed_batch_size(),
        AnyModel::Unpacked(unpacked) => unpacked.fixed_batch(),
    };
    let batch = options.batch.map(NonZero::get).or(fixed).unwrap_or(1);
    if tokens != [None; 2] {
        let [prompt, generate] = tokens.map(Option::unwrap_or_default);
        return time_tokens(options, model, device, Workload { batch, prompt, generate });
    }
    let times = match model {
        model if options.train => {
            time_training(model.into_unpacked(&options.model, "--train")?, batch)?
        }
        AnyModel::Unpacked(unpacked) => {
            time_prediction(sized(unpacked.into_packed(batch)?.0, &[])?, batch, device)?
        }
        AnyModel::Packed(model) => time_prediction(sized(model, &[])?, batch, device)?,
    };

    let (median, fastest, runs) = (times[times.len() / 2], times[0], times.len());
    let (mode, threads) =
        (if options.train { "train" } else { "predict" }, rayon::current_num_threads());
    let rate = batch as f64 * 1e3 / median;
    let text = if options.json {
        let device = device.to_string();
        json!({"mode": mode, "device": device, "threads": threads, "batch": batch, "runs": runs, "median_ms": median, "min_ms": fastest, "samples_per_second": rate}).to_string()
    } else {
        format!(
            "{mode} on {device}, threads {threads}, batch {batch}\nmedian {median:.3} ms of {runs} runs, fastest {fastest:.3} ms, {rate:.1} samples/s"
        )
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn time_tokens(
    options: &Options,
    model: AnyModel,
    device: Device,
    workload: Workload,
) -> Result<()> {
    let Workload { batch, prompt, generate } = workload;
    if prompt == 0 && generate == 0 {
        return Err(misuse("--prompt or --generate must be at least 1"));
    }
    let model = match model {
        AnyModel::Packed(model) => model,
        AnyModel::Unpacked(imported) => {
            let exported = bitgrad::export_streaming(imported.network(), &imported.vars)?;
            // The weights can then move into the model.
            drop(imported);
            from_vec(exported.into_bytes(), options.limits.get())?
        }
    };
    let Rates { runs, prompt: read, generated } = generation::measure(&model, device, workload)?;
    let (device, threads) = (device.to_string(), rayon::current_num_threads());
    let text = if options.json {
        json!({"mode": "generate", "device": device, "threads": threads, "batch": batch, "runs": runs, "prompt_tokens": prompt, "generated_tokens": generate, "prompt_tokens_per_second": read, "generated_tokens_per_second": generated}).to_string()
    } else {
        let line = |(what, tokens, rate): (&str, usize, Option<f64>)| {
            Some(format!("\n{what} {tokens} tokens, {:.1} tokens/s", rate?))
        };
        let lines = [("prompt:", prompt, read), ("generated:", generate, generated)];
        let lines: String = lines.into_iter().filter_map(line).collect();
        format!(
            "generate on {device}, threads {threads}, batch {batch}, median of {runs} runs{lines}"
        )
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn time_prediction(model: Model, batch: usize, device: Device) -> Result<Vec<f64>> {
    let inputs = random_batch(&model, batch)?;
    if device.is_gpu() {
        // From the host's memory to the host's memory, which also waits for the GPU.
        let mut engine = Engine::new(model, device);
        return time(|| engine.predict(&inputs).map(drop));
    }
    // As a program would run it, which need not copy the outputs.
    let mut runner = model.parallel_runner(batch, rayon::current_num_threads())?;
    let values =
        |input| Values::from_bytes(Tensor::dtype(input), bytes(input).expect("it is on the host"));
    let inputs = inputs.iter().map(values).collect::<Result<Vec<_>>>()?;
    time(|| {
        // Otherwise a cache would fill.
        runner.reset();
        runner.run_values(&inputs).map(drop)
    })
}

fn time_training(unpacked: Unpacked, batch: usize) -> Result<Vec<f64>> {
    let packed = unpacked.pack(batch)?;
    let (mut tensors, inputs) = (random_batch(&packed, batch)?, packed.inputs().len());
    for port in packed.outputs() {
        tensors.push(match *port.shape() {
            [classes @ (2..)] => {
                (Initializer::RandomUniform(0.0, classes as f32).draw([batch], 1)?.cast(DType::I32))
                    .minimum(classes as i32 - 1)
            }
            _ => random(port, batch)?,
        });
    }
    let Unpacked { imported, mut vars, .. } = unpacked;
    let params = imported.params();
    let adam = Adam::new(&mut vars, &params, 1e-3);
    let mut step = Step::new_variadic(|cx, tensors| {
        let outputs = imported.without_sigmoid().call(cx, &tensors[..inputs]);
        let loss = |(output, target): (&Tensor, &Tensor)| {
            if target.dtype() == DType::I32 {
                cross_entropy(output, target)
            } else {
                mean_squared_error(output, target)
            }
        };
        let loss = outputs
            .iter()
            .zip(&tensors[inputs..])
            .map(loss)
            .fold(Tensor::from(0.0), |sum, loss| sum + loss);
        adam.update(cx, &cx.gradients(&loss, &params));
        vec![loss]
    });
    time(|| step.run(&mut vars, &tensors).map(drop))
}

fn random_batch(model: &Model, batch: usize) -> Result<Vec<Tensor>> {
    model.inputs().iter().map(|port| random(port, batch)).collect()
}

fn random(port: &Port, batch: usize) -> Result<Tensor> {
    let initializer = match port.dtype() {
        DType::F32 => Initializer::RandomNormal(0.0, 1.0),
        DType::U8 => Initializer::RandomUniform(0.0, 256.0),
        // Indices, of which only 0 is sure to be in range.
        _ => Initializer::Zeros,
    };
    Ok(initializer.draw([&[batch], port.shape()].concat(), 0)?.cast(port.dtype()))
}

/// The milliseconds of each run, fastest first.
fn time(mut work: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
    let mut repeat = |duration: Duration, at_least: usize| {
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.len() < at_least || start.elapsed() < duration {
            let before = Instant::now();
            work()?;
            times.push(before.elapsed().as_secs_f64() * 1e3);
        }
        times.sort_by(f64::total_cmp);
        Ok(times)
    };
    repeat(WARM_UP, 2).and_then(|_| repeat(MEASURE, MIN_RUNS))
}
