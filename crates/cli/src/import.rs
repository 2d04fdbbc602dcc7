//! `bitgrad import`.

use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};

use bitgrad::runtime::Limits;
use bitgrad::{Device, ErrorKind, Int8Options, Result};
use bitgrad_data::save::FileFormat;
use bitgrad_export::save_file;
use bitgrad_import::Format as ModelFormat;
use walkdir::WalkDir;

use crate::batch::within_budget;
use crate::files::check_output;
use crate::inputs::{Format, Source};
use crate::model::{AnyModel, sized};
use crate::options::{ImportFlags, misuse};

#[derive(clap::Args)]
pub struct Options {
    /// A Keras 2, ONNX, TFLite or Hugging Face model.
    model: PathBuf,
    /// The .bnn file to write.
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    import: ImportFlags,
    /// Packs for this batch size alone, as a model that mixes the samples of a batch needs.
    #[arg(long, value_name = "N")]
    batch: Option<NonZero<usize>>,
    /// Packs for a sequence that arrives in chunks, with what the model keeps of earlier frames as
    /// state. It is the default for a Hugging Face model, unless --input-shape is given.
    #[arg(long, conflicts_with = "input_shape")]
    streaming: bool,
    /// Quantizes the float layers to int8, with ranges from these samples, and reports the error
    /// that each adds. For each of the model's inputs, in order: a .npy file, a CSV file, or images
    /// and folders of them.
    #[arg(long, value_name = "SAMPLES", num_args = 1..)]
    int8: Vec<PathBuf>,
    /// Leaves this layer in float. Repeat it for each further layer.
    #[arg(long, value_name = "LAYER", requires = "int8")]
    keep_float: Vec<String>,
    #[command(flatten)]
    format: Format,
}

pub fn run(options: &Options) -> Result<()> {
    let Options { model, output, import, batch, streaming, int8, keep_float, format } = options;
    let sources = Source::all(int8)?;
    format.check(&sources)?;
    let inputs = sources.iter().flat_map(Source::files).chain([model]).chain(&import.weights);
    check_output(output, FileFormat::PackedModel, inputs.map(PathBuf::as_path))?;
    let mut unpacked =
        AnyModel::open_for(&sources, model, import, Device::cpu(), Limits::default())?
            .into_unpacked(model, "import")?;
    let is_language_model =
        ModelFormat::of(model).is_ok_and(|it| it == Some(ModelFormat::Transformers));
    let streams = *streaming || (is_language_model && import.input_shape.is_empty());
    // The samples' sizes are fixed only if the model's cannot stay open.
    let (batch, of_samples) = (batch.map(NonZero::get), std::mem::take(&mut unpacked.shapes));
    let mut exported = unpacked.export(batch, streams);
    if exported.is_err() && !of_samples.is_empty() && !streams {
        unpacked.shapes = of_samples;
        exported = unpacked.export(batch, streams);
    }
    let exported = exported.map_err(|error| match error.kind() {
        ErrorKind::Unsupported if batch.is_none() && unpacked.export(Some(1), streams).is_ok() => {
            let place = error.layer().map_or(String::new(), |layer| format!(", in `{layer}`"));
            misuse(format_args!(
                "this model depends on its batch{place}; give its size with --batch"
            ))
        }
        _ => error,
    })?;
    drop(unpacked);
    let (exported, report) = if sources.is_empty() {
        (exported, None)
    } else {
        let packed = sized(exported.to_model()?, &sources)?;
        let samples = Source::batches(&sources, &packed, within_budget(&packed)?, format)?;
        let options = keep_float.iter().fold(Int8Options::new(), Int8Options::keep_float);
        exported.to_int8(samples, &options).map(|(exported, report)| (exported, Some(report)))?
    };
    let before = size_on_disk(model) + import.weights.as_deref().map_or(0, size_of_weights);
    let bytes = exported.into_bytes();
    let after = bytes.len();
    save_file(output, bytes)?;
    let mut out = io::stdout();
    report.iter().try_for_each(|report| writeln!(out, "{report}\n"))?;
    writeln!(out, "{}: {before} bytes", model.display())?;
    Ok(writeln!(
        out,
        "{}: {after} bytes, {:.1} times smaller",
        output.display(),
        before as f64 / after as f64
    )?)
}

/// Of a file, or of all in a folder.
fn size_on_disk(path: &Path) -> u64 {
    let entries = WalkDir::new(path).into_iter().flatten();
    let files =
        entries.filter_map(|entry| fs::metadata(entry.path()).ok()).filter(Metadata::is_file);
    files.map(|file| file.len()).sum()
}

/// A TensorFlow checkpoint is an index and the data files beside it.
fn size_of_weights(path: &Path) -> u64 {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let prefix = name.strip_suffix(".index").unwrap_or(&name);
    let is_part = |other: &str| {
        let ending = other.strip_prefix(prefix);
        other == name || ending.is_some_and(|it| it == ".index" || it.starts_with(".data-"))
    };
    let beside = fs::read_dir(path.with_file_name(".")).into_iter().flatten().flatten();
    let parts = beside.filter(|entry| is_part(&entry.file_name().to_string_lossy()));
    parts.map(|part| size_on_disk(&part.path())).sum()
}
