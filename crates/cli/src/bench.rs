//! `bitgrad bench`.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bitgrad::prelude::*;
use bitgrad::runtime::{Model, Port};
use bitgrad_autograd::internal::bytes;
use bitgrad_runtime::internal::run_on_bytes;
use serde_json::json;

use crate::engine::Engine;
use crate::limits::LimitFlags;
use crate::model::{AnyModel, Keras};
use crate::options::{Hardware, ImportFlags};

const WARM_UP: Duration = Duration::from_millis(200);
const MEASURE: Duration = Duration::from_secs(1);
const MIN_RUNS: usize = 5;

#[derive(clap::Args)]
pub struct Options {
    /// A .bnn, .h5 or .keras file.
    model: PathBuf,
    /// The samples in each run. The default is 1.
    #[arg(long, value_name = "N")]
    batch: Option<NonZero<usize>>,
    /// Times a whole Adam step, on random inputs and labels. It takes a Keras model.
    #[arg(long)]
    train: bool,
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
    let model = AnyModel::open(&options.model, &options.import, device, options.limits.get())?;
    let fixed = match &model {
        AnyModel::Packed(model) => model.fixed_batch_size(),
        AnyModel::Keras(keras) => keras.fixed_batch(),
    };
    let batch = options.batch.map(NonZero::get).or(fixed).unwrap_or(1);
    let times = match model {
        model if options.train => {
            time_training(model.into_keras(&options.model, "--train")?, batch)?
        }
        AnyModel::Keras(keras) => time_prediction(keras.pack(batch)?, batch, device)?,
        AnyModel::Packed(model) => time_prediction(model, batch, device)?,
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

fn time_prediction(model: Model, batch: usize, device: Device) -> Result<Vec<f64>> {
    let inputs = random_batch(&model, batch)?;
    if device.is_gpu() {
        // From the host's memory to the host's memory, which also waits for the GPU.
        let mut engine = Engine::new(model, device);
        return time(|| engine.predict(&inputs).map(drop));
    }
    // As a program would run it, which need not copy the outputs.
    let mut runner = model.parallel_runner(batch, rayon::current_num_threads())?;
    let inputs: Vec<_> =
        inputs.iter().map(|input| bytes(input).expect("it is on the host")).collect();
    time(|| run_on_bytes(&mut runner, &inputs).map(drop))
}

fn time_training(keras: Keras, batch: usize) -> Result<Vec<f64>> {
    let packed = keras.pack(batch)?;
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
    let Keras { imported, mut vars, .. } = keras;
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
