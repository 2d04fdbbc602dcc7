//! `bitgrad bench --prompt --generate`: the tokens that a language model reads and writes in a second.

use std::time::{Duration, Instant};

use bitgrad::runtime::{DeviceRunner, Model, Runner};
use bitgrad::{DType, Device, Initializer, Result, Tensor};

use crate::options::misuse;

const MEASURE: Duration = Duration::from_secs(2);
const MIN_RUNS: usize = 3;

/// What one run does.
#[derive(Clone, Copy)]
pub struct Workload {
    pub batch: usize,
    /// The tokens of each sequence that are read at once.
    pub prompt: usize,
    /// Those that follow one by one, each the likeliest after the one before.
    pub generate: usize,
}

/// Of all sequences together, from the median run. `None` for a part that has no tokens.
pub struct Rates {
    pub runs: usize,
    pub prompt: Option<f64>,
    pub generated: Option<f64>,
}

/// A streaming model, ready for a prompt and for single tokens.
enum Stream {
    Cpu { reader: Option<Box<Runner>>, writer: Box<Runner> },
    Gpu(Box<DeviceRunner>),
}

pub fn measure(model: &Model, device: Device, workload: Workload) -> Result<Rates> {
    let Workload { batch, prompt, generate } = workload;
    let single = sized(model, 1)?;
    let vocabulary = single.outputs()[0].size();
    let tokens = Initializer::RandomUniform(0.0, vocabulary as f32).draw([batch, prompt], 0)?;
    let tokens = tokens.cast(DType::I32).minimum(vocabulary as i32 - 1).to_vec::<i32>();
    let runner =
        |model: &Model| model.parallel_runner(batch, rayon::current_num_threads()).map(Box::new);
    let mut stream = match device.is_gpu() {
        true => Stream::Gpu(Box::new(DeviceRunner::new(model, device))),
        false => Stream::Cpu {
            reader: (prompt > 0).then(|| runner(&sized(model, prompt)?)).transpose()?,
            writer: runner(&single)?,
        },
    };

    let mut run = || {
        let start = Instant::now();
        let mut last = stream.begin(&tokens, batch)?;
        let read = start.elapsed();
        for _ in 0..generate {
            last = stream.next(&last)?;
        }
        Ok::<_, bitgrad::Error>([read, start.elapsed() - read])
    };
    // The first run touches the memory, and on a GPU compiles the kernels.
    run()?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < MIN_RUNS || start.elapsed() < MEASURE {
        times.push(run()?);
    }
    let mut rate = |part: usize, tokens: usize| {
        times.sort_by_key(|time| time[part]);
        (tokens > 0).then(|| (batch * tokens) as f64 / times[times.len() / 2][part].as_secs_f64())
    };
    let (prompt, generated) = (rate(0, prompt), rate(1, generate));
    Ok(Rates { runs: times.len(), prompt, generated })
}

/// The model for so many tokens at a time, if it is a language model.
fn sized(model: &Model, length: usize) -> Result<Model> {
    let is_of_tokens =
        matches!(model.inputs(), [tokens] if tokens.dtype() == DType::I32 && tokens.shape() == [0]);
    if model.has_state() && is_of_tokens {
        let sized = model.with_input_shapes(&[&[length]])?;
        if let [logits] = sized.outputs()
            && logits.dtype() == DType::F32
            && matches!(*logits.shape(), [positions, (1..)] if positions == length)
        {
            return Ok(sized);
        }
    }
    Err(misuse(
        "--prompt and --generate take a language model: a Hugging Face folder, or a streaming .bnn \
         that turns i32 tokens of any length into logits for each",
    ))
}

impl Stream {
    /// Empties the cache and reads a prompt. Gives the token that follows each sequence.
    fn begin(&mut self, prompt: &[i32], batch: usize) -> Result<Vec<i32>> {
        match self {
            Self::Cpu { reader: Some(reader), writer } => {
                reader.reset();
                let next = likeliest(reader.run(prompt)?, batch, prompt.len() / batch);
                reader.swap_state(writer).map(|()| next)
            }
            Self::Cpu { reader: None, writer } => {
                writer.reset();
                Ok(vec![0; batch])
            }
            Self::Gpu(runner) => {
                runner.reset();
                if prompt.is_empty() { Ok(vec![0; batch]) } else { on_gpu(runner, prompt, batch) }
            }
        }
    }

    fn next(&mut self, tokens: &[i32]) -> Result<Vec<i32>> {
        match self {
            Self::Cpu { writer, .. } => Ok(likeliest(writer.run(tokens)?, tokens.len(), 1)),
            Self::Gpu(runner) => on_gpu(runner, tokens, tokens.len()),
        }
    }
}

fn on_gpu(runner: &mut DeviceRunner, tokens: &[i32], batch: usize) -> Result<Vec<i32>> {
    let length = tokens.len() / batch;
    let logits = runner.run(&[Tensor::new(tokens, [batch, length])?])?.swap_remove(0);
    bitgrad::try_ops(|| logits.at(1, length - 1).argmax(1).to_vec())
}

/// At the last of each sequence's positions.
fn likeliest(logits: &[f32], batch: usize, length: usize) -> Vec<i32> {
    let vocabulary = logits.len() / batch / length;
    let best = |row: &[f32]| {
        (0..).zip(row).max_by(|a, b| a.1.total_cmp(b.1)).map_or(0, |(token, _)| token)
    };
    logits.chunks(vocabulary).skip(length - 1).step_by(length).map(best).collect()
}
