//! `bitgrad export`.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;

use bitgrad::{Device, OnnxOps, Result, export_onnx};
use bitgrad_data::save::FileFormat;

use crate::files::check_output;
use crate::limits::LimitFlags;
use crate::model::AnyModel;
use crate::options::{ImportFlags, misuse};

#[derive(clap::Args)]
pub struct Options {
    /// A model in any format.
    model: PathBuf,
    /// The .onnx file to write.
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Uses standard ops alone, so that ONNX Runtime runs the file. The default is QONNX.
    #[arg(long)]
    standard: bool,
    #[command(flatten)]
    import: ImportFlags,
    /// Exports for this batch size alone, as a model that mixes the samples of a batch needs.
    #[arg(long, value_name = "N")]
    batch: Option<NonZero<usize>>,
    #[command(flatten)]
    limits: LimitFlags,
}

pub fn run(options: &Options) -> Result<()> {
    let Options { model, output, standard, import, batch, limits } = options;
    let inputs = [model].into_iter().chain(&import.weights).map(PathBuf::as_path);
    check_output(output, FileFormat::Onnx, inputs)?;
    let packed = match AnyModel::open(model, import, Device::cpu(), limits.get())? {
        AnyModel::Packed(_) if batch.is_some() => {
            return Err(misuse(
                "a packed model keeps the batch size that it has; leave out --batch",
            ));
        }
        AnyModel::Packed(packed) => packed,
        AnyModel::Unpacked(unpacked) => {
            unpacked.export(batch.map(NonZero::get), false)?.into_model()?
        }
    };
    let file = export_onnx(&packed, if *standard { OnnxOps::Standard } else { OnnxOps::Qonnx })?;
    file.save(output)?;
    Ok(writeln!(io::stdout(), "{}: {} bytes", output.display(), file.as_bytes().len())?)
}
