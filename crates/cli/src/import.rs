//! `bitgrad import`.

use std::fs;
use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;

use bitgrad::runtime::Limits;
use bitgrad::{Device, Error, ErrorKind, Result};
use bitgrad_data::save::FileFormat;

use crate::files::check_output;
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
}

pub fn run(options: &Options) -> Result<()> {
    let Options { model, output, input_shapes, batch } = options;
    check_output(output, FileFormat::PackedModel, [model.as_path()])?;
    let keras = AnyModel::open(model, input_shapes.get(), Device::cpu(), Limits::default())?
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
    let before = fs::metadata(model).map_err(|error| Error::io(model, error))?.len();
    let after = exported.to_bytes().len();
    exported.save(output)?;
    let mut out = io::stdout();
    writeln!(out, "{}: {before} bytes", model.display())?;
    Ok(writeln!(
        out,
        "{}: {after} bytes, {:.1} times smaller",
        output.display(),
        before as f64 / after as f64
    )?)
}
