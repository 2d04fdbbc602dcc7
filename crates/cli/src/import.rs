//! `bitgrad import`.

use std::fs;
use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;

use bitgrad::runtime::Limits;
use bitgrad::{Device, Error, ErrorKind, Int8Options, Result};
use bitgrad_data::save::FileFormat;

use crate::batch::within_budget;
use crate::files::check_output;
use crate::inputs::{Format, Source};
use crate::model::AnyModel;
use crate::options::{InputShapes, misuse};

#[derive(clap::Args)]
pub struct Options {
    /// A Keras 2 .h5 or .keras file.
    model: PathBuf,
    /// The .bnn file to write.
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    input_shapes: InputShapes,
    /// Packs for this batch size alone, as a model that mixes the samples of a batch needs.
    #[arg(long, value_name = "N")]
    batch: Option<NonZero<usize>>,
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
    let Options { model, output, input_shapes, batch, int8, keep_float, format } = options;
    let sources = Source::all(int8)?;
    format.check(&sources)?;
    let inputs = sources.iter().flat_map(Source::files).chain([model]);
    check_output(output, FileFormat::PackedModel, inputs.map(PathBuf::as_path))?;
    let keras =
        AnyModel::open_for(&sources, model, input_shapes.get(), Device::cpu(), Limits::default())?
            .into_keras(model, "import")?;
    let exported = keras.export(batch.map(NonZero::get)).map_err(|error| match error.kind() {
        ErrorKind::Unsupported if batch.is_none() && keras.export(Some(1)).is_ok() => {
            let place = error.layer().map_or(String::new(), |layer| format!(", in `{layer}`"));
            misuse(format_args!(
                "this model depends on its batch{place}; give its size with --batch"
            ))
        }
        _ => error,
    })?;
    let (exported, report) = if sources.is_empty() {
        (exported, None)
    } else {
        let packed = exported.to_model()?;
        let samples = Source::batches(&sources, &packed, within_budget(&packed)?, format)?;
        let options = keep_float.iter().fold(Int8Options::new(), Int8Options::keep_float);
        exported.to_int8(samples, &options).map(|(exported, report)| (exported, Some(report)))?
    };
    let before = fs::metadata(model).map_err(|error| Error::io(model, error))?.len();
    let after = exported.to_bytes().len();
    exported.save(output)?;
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
