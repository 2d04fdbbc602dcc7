//! What a path holds, and whether it may be written.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use bitgrad::{Error, Result};
use bitgrad_data::save::{FileFormat, check_replaceable};
use same_file::is_same_file;

use crate::options::misuse;

/// Of the formats that the command reads or writes.
const ENDINGS: &str = "bmp bnn csv gif h5 hdf5 jpeg jpg json keras npy npz onnx png safetensors tflite tif tiff tsv webp";

/// Enough to tell a format by. Only a plain file is looked at, since a pipe can be read only once.
pub fn first_bytes(path: &Path) -> Result<Vec<u8>> {
    let read = || -> io::Result<Vec<u8>> {
        let mut start = Vec::new();
        if fs::metadata(path)?.is_file() {
            File::open(path)?.take(bitgrad_ir::FileKind::START as u64).read_to_end(&mut start)?;
        }
        Ok(start)
    };
    read().map_err(|error| Error::io(path, error))
}

/// The extension, in lower case.
pub fn ending(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Before any work is done, refuses to replace a file that is being read or that the save would
/// refuse, and to write `format` under the ending of another.
pub fn check_output<'a>(
    output: &Path,
    format: FileFormat,
    inputs: impl IntoIterator<Item = &'a Path>,
) -> Result<()> {
    // Comparing opens both, which a pipe would notice.
    let is_output = |input: &Path| input.is_file() && is_same_file(input, output).unwrap_or(false);
    // A model may be a folder of files.
    let holds_output = |folder: &Path| {
        std::fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .any(|file| is_output(&file.path()))
    };
    if output.is_file() && inputs.into_iter().any(|input| is_output(input) || holds_output(input)) {
        return Err(misuse(format!(
            "{} is also an input; choose another output",
            output.display()
        )));
    }
    let own = match format {
        FileFormat::PackedModel => "bnn",
        FileFormat::Checkpoint | FileFormat::Tensors => "safetensors",
        FileFormat::Onnx => "onnx",
        FileFormat::Npy => "npy",
        FileFormat::History => "csv",
        FileFormat::Svg => "svg",
    };
    let ending = ending(output);
    if ending != own && ENDINGS.split(' ').any(|known| known == ending) {
        return Err(misuse(format!("{}: -o writes .{own}, not .{ending}", output.display())));
    }
    check_replaceable(output, format)
}
