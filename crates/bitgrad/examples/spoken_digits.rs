//! Trains a binary GRU on spoken digits, exports it, and streams the test recordings frame by frame.
//!
//! ```sh
//! cargo run --release -p bitgrad --example spoken_digits
//! cargo run --release -p bitgrad --example spoken_digits -- --data path/to/spoken_digits
//! ```

use std::path::{Path, PathBuf};
use std::time::Instant;

use bitgrad::data::{Csv, Npy, Padded};
use bitgrad::layers::QuantGru;
use bitgrad::prelude::*;
use bitgrad::quantizers::{Quantized, Quantizer};
use bitgrad::runtime::{Model, Values};
use bitgrad::{export_streaming, try_ops};
use clap::Parser;

const BANDS: usize = 24;
const UNITS: usize = 128;
const DIGITS: usize = 10;

const LEARNING_RATE: f32 = 1e-2;
const LABEL_SMOOTHING: f32 = 0.1;
/// In training, each recording's level moves by a random amount of about this size, which is 4 dB.
const LOUDNESS: f32 = 0.2;

/// Trains a binary recurrent network on spoken digits.
#[derive(Parser)]
struct Options {
    /// A folder with `frames.npy`, which has all recordings end to end as `u8` frames of 24 log-mel
    /// bands, and `recordings.csv`, with the columns first_frame, frames, digit and take. Takes 0 to
    /// 4 are the test set. The default is made-up whistles.
    #[arg(long)]
    data: Option<PathBuf>,
    /// Passes over the training recordings.
    #[arg(long, default_value_t = 20)]
    epochs: usize,
    /// Decides the first weights and the order of the recordings.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Where the packed model is saved.
    #[arg(long, default_value_os_t = std::env::temp_dir().join("spoken_digits.bnn"))]
    output: PathBuf,
}

/// `[frames, BANDS]`, and the digit.
type Recording = [Tensor; 2];

/// The training and the test recordings.
fn read(folder: &Path) -> Result<[Vec<Recording>; 2]> {
    let frames = Npy::open(folder.join("frames.npy"))?.read()?;
    let table = Csv::new(folder.join("recordings.csv")).integers();
    let table = table.columns(["first_frame", "frames", "digit", "take"]).read()?;
    try_ops(|| {
        let mut sets = [Vec::new(), Vec::new()];
        for &[first, count, digit, take] in table.values().to_vec::<i32>().as_chunks().0 {
            let own = frames.slice(0, first as usize..).slice(0, ..count as usize);
            sets[usize::from(take < 5)].push([own, digit.into()]);
        }
        sets
    })
}

/// Noisy tones that glide from one band to another, at any speed. Digits come in pairs that differ
/// only in their direction, so the mean of the frames cannot tell them apart.
fn whistles(count: usize, seed: u64) -> Vec<Recording> {
    let whistle = |index: usize| {
        let (digit, frames) = (index % DIGITS, 15 + index * 7 % 41);
        let progress = Tensor::arange(frames).unsqueeze(1) / frames as f32;
        let progress = if digit % 2 == 0 { progress } else { 1.0 - progress };
        let band = progress * 8.0 + (2 + 3 * (digit / 2)) as f32;
        let distance = Tensor::arange(BANDS).broadcast_to([frames, BANDS]) - band;
        let noise = Tensor::random_normal([frames, BANDS], seed + index as u64);
        let levels = (distance.square() / -4.0).exp() * 80.0 + noise * 20.0 + 90.0;
        [levels.cast(DType::U8), Tensor::from(digit as i32)]
    };
    (0..count).map(whistle).collect()
}

/// Signs, times a learned scale for each output.
#[derive(Debug)]
struct ScaledSign;

impl Quantizer for ScaledSign {
    fn bits(&self) -> u32 {
        1
    }

    fn variables(&self, mut scope: Scope<'_>, channels: usize) -> Vec<Var> {
        vec![scope.var("scale", [channels]).initializer(Initializer::Constant(0.02)).param()]
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, variables: &[Tensor]) -> Quantized {
        SteSign::default().quantize(cx, x, &[]).scaled(&variables[0])
    }
}

/// From frames and their mask to the logits of the digits, after all frames so far.
fn network(mut net: Scope) -> Network<'static> {
    // The recurrent product is of bits by bits. That of the 24 bands stays in float, as first layers do.
    let gru = QuantGru::builder(net.scope("gru"), BANDS, UNITS)
        .input_quantizer(None)
        .kernel_quantizer(None)
        .recurrent_quantizer(ScaledSign)
        .return_sequences(true)
        .zero_output_for_mask(true)
        .build();
    let head = Dense::new(net.scope("head"), UNITS, DIGITS);
    let inputs = [
        TensorSpec::new(DType::U8, [None, None, Some(BANDS)]).named("frames"),
        TensorSpec::new(DType::U8, [None, None]).named("mask"),
    ];
    Network::new(inputs, ["logits"], move |cx, [frames, mask]| {
        let mut levels = (frames.cast(DType::F32) - 110.0) / 40.0;
        if cx.is_training() {
            levels = levels + cx.random_normal([frames.dim(0), 1, 1]) * LOUDNESS;
        }
        let states = gru.call(cx, &levels, Some(mask), &[]);
        let total = running_sum(cx, "total", &states.output);
        let count = running_sum(cx, "count", &mask.cast(DType::F32).unsqueeze(-1));
        [head.forward(cx, &(total / count.maximum(1.0)))]
    })
}

/// The sum along time. In a stream, it goes on from the run before.
fn running_sum(cx: &Cx, name: &str, x: &Tensor) -> Tensor {
    let before = cx.state(name, &Tensor::zeros([x.dim(0), x.dim(2)]));
    let sum = before.value() + x.sum(1);
    cx.carry(before, &sum);
    sum
}

fn main() -> Result<()> {
    let options = Options::parse();
    let [train, test] = match &options.data {
        Some(folder) => read(folder)?,
        None => [whistles(640, 0), whistles(200, 1000)],
    };
    println!("{} training and {} test recordings", train.len(), test.len());
    let batches = Data::new(Padded::new(train)?).shuffled(options.seed).batches(64).by_length()?;

    let mut vars = Vars::new(Device::best(), options.seed);
    let network = network(vars.scope("net"));
    let params = vars.params("net");
    let rate = Cosine::new(LEARNING_RATE, (options.epochs * batches.len()) as u64);
    let adam = Adam::new(&mut vars, &params, rate).clip_global_norm(1.0);
    let loss = |cx: &Cx, [logits]: &[Tensor; 1], [digits]: &[Tensor; 1]| {
        cx.metric("accuracy", &accuracy(logits, digits));
        Loss::cross_entropy().smoothing(LABEL_SMOOTHING).mean(logits, digits)
    };
    let start = Instant::now();
    Trainer::for_network(&network, loss, &adam).fit(&mut vars, &batches, options.epochs)?;
    println!("trained in {:.1} s", start.elapsed().as_secs_f64());

    export_streaming(&network, &vars)?.save(&options.output)?;
    let model = Model::load(&options.output)?;
    println!("saved {} ({} KiB)", options.output.display(), model.as_bytes().len() / 1024);
    stream(&model, &test)
}

/// Gives the runtime one frame at a time, as a microphone would, and takes its last answer.
fn stream(model: &Model, recordings: &[Recording]) -> Result<()> {
    let mut runner = model.with_sizes(&[("length", 1)])?.runner(1)?;
    let (mut correct, mut count, start) = (0, 0, Instant::now());
    for [frames, digit] in recordings {
        runner.reset();
        let mut heard = None;
        for frame in frames.as_slice::<u8>()?.chunks(BANDS) {
            let inputs = [("frames", Values::new(frame)), ("mask", Values::new(&[1u8]))];
            let logits: &[f32] = runner.run_named(&inputs)?.get("logits")?;
            heard = (0..DIGITS).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
            count += 1;
        }
        correct += usize::from(heard == Some(digit.item::<i32>() as usize));
    }
    println!(
        "{:.1} µs for each of {count} frames",
        start.elapsed().as_secs_f64() * 1e6 / count as f64
    );
    println!("streamed test accuracy: {:.2}%", 100.0 * correct as f64 / recordings.len() as f64);
    Ok(())
}
