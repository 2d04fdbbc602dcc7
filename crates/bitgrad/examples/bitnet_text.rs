//! Trains a small BitNet to predict the next character of a text, packs it, and lets the runtime
//! write new text through its key-value cache.
//!
//! ```sh
//! cargo run --release -p bitgrad --example bitnet_text -- --data shakespeare.txt
//! ```

use std::collections::BTreeSet;
use std::path::PathBuf;

use bitgrad::layers::Rotary;
use bitgrad::prelude::*;
use bitgrad::runtime::Model;
use bitgrad::zoo::BitNet;
use bitgrad::{Error, ErrorKind, export_streaming};
use clap::Parser;

/// The characters in a training window, and in the cache.
pub const CONTEXT: usize = 64;
const BATCH: usize = 16;
/// The steps that each line of the loss curve is the mean of.
const STEPS_PER_LINE: usize = 50;

/// Trains a character-level BitNet on a text, and writes more of it.
#[derive(Parser)]
struct Options {
    /// A UTF-8 text. The default is made-up sentences.
    #[arg(long)]
    data: Option<PathBuf>,
    /// Training steps, each on 16 windows of 64 characters.
    #[arg(long, default_value_t = 600)]
    steps: usize,
    /// How many characters to write.
    #[arg(long, default_value_t = 400)]
    write: usize,
    /// Where the packed model is saved.
    #[arg(long, default_value_os_t = std::env::temp_dir().join("bitnet_text.bnn"))]
    output: PathBuf,
    /// Saves the first weights and the tokens, so that another framework can train from the same start.
    #[arg(long, value_name = "FILE")]
    save_start: Option<PathBuf>,
}

/// A text as positions in its own alphabet.
pub struct Text {
    /// Its distinct characters, in order.
    pub alphabet: Vec<char>,
    /// One for each character.
    pub tokens: Vec<i32>,
}

impl Text {
    /// It must be longer than a window.
    pub fn new(text: &str) -> Result<Self> {
        let alphabet: Vec<char> = text.chars().collect::<BTreeSet<_>>().into_iter().collect();
        let token = |character| alphabet.partition_point(|&other| other < character) as i32;
        let tokens: Vec<i32> = text.chars().map(token).collect();
        if tokens.len() <= CONTEXT {
            let message =
                format!("the text needs over {CONTEXT} characters, but has {}", tokens.len());
            return Err(Error::new(ErrorKind::Usage, message));
        }
        Ok(Self { alphabet, tokens })
    }

    /// The windows of a step, which a large prime scatters over the text, with one more token each.
    fn batch(&self, step: usize) -> Result<Tensor> {
        let starts = (self.tokens.len() - CONTEXT) as u64;
        let window = |number: usize| {
            &self.tokens[(number as u64 * 2_654_435_761 % starts) as usize..][..=CONTEXT]
        };
        let windows = (step * BATCH..(step + 1) * BATCH).flat_map(window);
        Tensor::from_vec(windows.copied().collect(), [BATCH, CONTEXT + 1])
    }
}

/// Sentences in which the sound follows from the animal, several words before it.
pub fn made_up_text() -> String {
    let animals =
        [("cat", "purrs"), ("dog", "barks"), ("owl", "hoots"), ("frog", "croaks"), ("bee", "hums")];
    let places = ["by the river", "in the old barn", "under the moon", "on the hill"];
    let sentence = |number: u64| {
        let draw = (number * number * 2_654_435_761 % 1_000_003) as usize;
        let ((animal, sound), place) = (animals[draw % 5], places[draw / 5 % 4]);
        format!("The {animal} {place} {sound}.\n")
    };
    (0..2000).map(sentence).collect()
}

/// Two blocks of width 128.
pub fn model(vars: &mut Vars, text: &Text) -> BitNet {
    BitNet::builder(vars.scope("net"), text.alphabet.len(), 128, 2)
        .heads(4)
        .key_value_heads(2)
        .hidden_width(384)
        .rotary(Rotary::new(10_000.0))
        .cache_capacity(CONTEXT)
        .build()
}

/// Calls `report` with the loss of each step.
pub fn train(
    model: &BitNet,
    vars: &mut Vars,
    text: &Text,
    steps: usize,
    mut report: impl FnMut(f32),
) -> Result<()> {
    let params = vars.params("net");
    let adam = AdamW::new(vars, &params, Cosine::new(3e-3, steps as u64));
    let mut step = Step::new(|cx, [windows]| {
        let logits = model.forward(cx, &windows.slice(1, ..CONTEXT));
        let loss = cross_entropy(&logits, &windows.slice(1, 1..));
        adam.update(cx, &cx.gradients(&loss, &params));
        [loss]
    });
    for number in 0..steps {
        report(step.run(vars, &[text.batch(number)?])?[0].item());
    }
    Ok(())
}

/// Goes on from `tokens` by so many. Each takes one run of one token, which reads the others' keys
/// and values from the cache. When that is full, the last half of it is read again as a prompt.
pub fn write(model: &Model, mut tokens: Vec<i32>, count: usize) -> Result<Vec<i32>> {
    let mut prompt = model.with_sizes(&[("length", CONTEXT / 2)])?.runner(1)?;
    let mut next = model.with_sizes(&[("length", 1)])?.runner(1)?;
    for (written, draw) in
        Tensor::random_uniform([count], 0).to_vec::<f32>().into_iter().enumerate()
    {
        let last = tokens.len() - 1;
        if written % (CONTEXT / 2) == 0 {
            prompt.reset();
            prompt.run(&tokens[last - CONTEXT / 2..last])?;
            prompt.swap_state(&mut next)?;
        }
        let token = sample(next.run(&tokens[last..])?, draw);
        tokens.push(token);
    }
    Ok(tokens)
}

/// The token at which the running total of the probabilities passes `draw`.
pub fn sample(logits: &[f32], draw: f32) -> i32 {
    const TEMPERATURE: f32 = 0.8;
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights: Vec<f32> =
        logits.iter().map(|logit| ((logit - peak) / TEMPERATURE).exp()).collect();
    let mut left = draw * weights.iter().sum::<f32>();
    let passes = |weight: &f32| {
        left -= weight;
        left < 0.0
    };
    weights.iter().position(passes).unwrap_or(weights.len() - 1) as i32
}

fn main() -> Result<()> {
    let options = Options::parse();
    let text = Text::new(&match &options.data {
        Some(path) => std::fs::read_to_string(path).map_err(|error| Error::io(path, error))?,
        None => made_up_text(),
    })?;
    let mut vars = Vars::new(Device::best(), 0);
    let model = model(&mut vars, &text);
    if let Some(path) = &options.save_start {
        let tokens = Tensor::new(&text.tokens, [text.tokens.len()])?;
        let weights = vars.iter().map(|(var, value)| (var.path(), value));
        bitgrad::data::write_safetensors(path, weights.chain([("tokens", &tokens)]))?;
    }

    let (mut losses, mut loss) = (Vec::new(), f32::NAN);
    train(&model, &mut vars, &text, options.steps, |latest| {
        losses.push(latest);
        if losses.len() % STEPS_PER_LINE == 0 || losses.len() == options.steps {
            let recent = &losses[losses.len().saturating_sub(STEPS_PER_LINE)..];
            loss = recent.iter().sum::<f32>() / recent.len() as f32;
            println!("step {}: loss {loss:.4}", losses.len());
        }
    })?;

    let network =
        Network::from_layer(&model, TensorSpec::new(DType::I32, [None, None]).named("tokens"));
    let exported = export_streaming(&network, &vars)?;
    exported
        .with_metadata("alphabet", text.alphabet.iter().collect::<String>())
        .save(&options.output)?;
    let packed = Model::load(&options.output)?;
    println!("saved {} bytes to {}\n", packed.as_bytes().len(), options.output.display());

    let tokens = write(&packed, text.tokens[..=CONTEXT / 2].to_vec(), options.write)?;
    let shown = |&token: &i32| match text.alphabet[token as usize] {
        control if control.is_control() && control != '\n' => ' ',
        character => character,
    };
    println!("{}\n", tokens.iter().map(shown).collect::<String>());
    println!("final loss: {loss:.4}");
    Ok(())
}
