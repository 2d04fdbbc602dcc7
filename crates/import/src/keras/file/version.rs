use bitgrad_autograd::{Error, ErrorKind, Result};

pub(super) fn check_version(version: Option<&str>) -> Result<()> {
    match version {
        Some(version) if version.starts_with("3.") => {
            let message = format!(
                "saved by Keras {}; only Keras 2, which Larq uses, is read. Convert it to ONNX, \
                 with `model.export(\"model.onnx\", format=\"onnx\")`",
                version.escape_debug()
            );
            Err(Error::new(ErrorKind::Unsupported, message))
        }
        _ => Ok(()),
    }
}
