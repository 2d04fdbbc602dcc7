//! What several subcommands take.

use std::fmt::Display;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use bitgrad::{Device, Error, ErrorKind, Import, Result};

#[derive(clap::Args)]
pub struct Hardware {
    /// The most threads to use. The default is one for each core.
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<u16>>,
    /// Where to compute.
    #[arg(long, value_enum, default_value_t = DeviceName::Cpu)]
    device: DeviceName,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum DeviceName {
    Cpu,
    Cuda,
}

impl Hardware {
    /// Starts the threads. Call it once.
    pub fn start(&self) -> Result<Device> {
        let threads = self.threads.map_or(0, |threads| threads.get().into());
        // As one of the pool's threads, this one hands out work without a system call.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).use_current_thread();
        pool.build_global().map_err(|error| Error::new(ErrorKind::Device, error))?;
        match self.device {
            DeviceName::Cpu => Ok(Device::cpu()),
            DeviceName::Cuda => Device::cuda(0),
        }
    }
}

#[derive(Clone, clap::Args)]
pub struct ImportFlags {
    /// The weights of a Keras model, from `save_weights`. MODEL may then be the JSON of `to_json`.
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// The shape of one sample, such as 224,224,3, for a model that leaves sizes open.
    /// Repeat it for each further input.
    #[arg(long, value_name = "SIZES", value_parser = sizes)]
    pub input_shape: Vec<Box<[usize]>>,
    /// The most tokens in the key-value cache of a Hugging Face model. The default is its
    /// `max_position_embeddings`.
    #[arg(long, value_name = "TOKENS")]
    pub cache_capacity: Option<NonZero<usize>>,
    /// The most bytes in the files of a model to import, and in its weights. The default is 4 GiB.
    #[arg(long, value_name = "BYTES", value_parser = crate::limits::amount, help_heading = "Limits")]
    pub max_bytes: Option<u64>,
    /// Whether the command needs gradients, and so a ternary model's latent weights.
    #[arg(skip)]
    pub trains: bool,
}

impl ImportFlags {
    pub fn import(&self, model: &Path) -> Import {
        let import = self.weights.iter().fold(Import::new(model), Import::weights);
        let import =
            self.cache_capacity.into_iter().map(NonZero::get).fold(import, Import::cache_capacity);
        let import =
            self.max_bytes.into_iter().fold(import, Import::max_bytes).latent_weights(self.trains);
        self.input_shape.iter().fold(import, Import::input_shape)
    }
}

fn sizes(text: &str) -> Result<Box<[usize]>, &'static str> {
    let sizes = text.split(',').map(|size| size.trim().parse().map(NonZero::get));
    sizes.collect::<Result<_, _>>().map_err(|_| "expected sizes of at least 1, such as 224,224,3")
}

/// An error in how the command was called.
pub fn misuse(message: impl Display) -> Error {
    Error::new(ErrorKind::Usage, message)
}

/// The library's advice names its settings. The same advice, naming flags.
pub fn with_flags(error: Error) -> Error {
    let settings = [
        "decimal_comma",
        "decimal_point",
        "header",
        "headerless",
        "input_shape",
        "max_bytes",
        "separator",
        "weights",
    ];
    // There is no flag for this one: predictions would no longer line up with the rows.
    Error::new(error.kind(), as_flags(&error, &settings).replace(" (`drop_incomplete`)", ""))
}

/// The message, with each of these settings spelled as its flag.
pub fn as_flags(error: &Error, settings: &[&str]) -> String {
    settings.iter().fold(error.to_string(), |message, setting| {
        message.replace(&format!("`{setting}`"), &format!("--{}", setting.replace('_', "-")))
    })
}
