//! `bitgrad grad`.

use std::path::PathBuf;

use bitgrad::data::Npy;
use bitgrad::losses::{cross_entropy, soft_cross_entropy};
use bitgrad::{DType, Error, ErrorKind, Result, Step, Tensor};
use bitgrad_autograd::internal::{FileFormat, write_atomically};
use safetensors::tensor::TensorView;

use crate::files::check_output;
use crate::model::{AnyModel, Keras};
use crate::options::{Hardware, misuse};

#[derive(clap::Args)]
pub struct Options {
    /// A Keras 2 .h5 or .keras file, with one input and one output.
    model: PathBuf,
    /// A .npy file with one batch.
    input: PathBuf,
    /// A .npy file with each sample's class, or with one-hot rows.
    labels: PathBuf,
    /// The safetensors file to write. Its keys are `loss` (the mean cross-entropy plus penalties),
    /// `output`, `grad/WEIGHT` and `after/MOVING_STATISTIC`.
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Runs op by op, not compiled. The results are the same.
    #[arg(long)]
    eager: bool,
    #[command(flatten)]
    hardware: Hardware,
}

pub fn run(options: &Options) -> Result<()> {
    check_output(
        &options.output,
        FileFormat::Tensors,
        [&options.model, &options.input, &options.labels].map(PathBuf::as_path),
    )?;
    let model = AnyModel::open(&options.model, &[], options.hardware.start()?)?;
    let Keras { imported, mut vars } = model.into_keras(&options.model, "grad")?;
    let (network, params) = (imported.network(), imported.params());
    let ([spec], [output_name]) = (network.inputs(), network.outputs()) else {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "grad takes a model with one input and one output",
        ));
    };
    let input = Npy::open(&options.input)?.with_dtype(spec.dtype())?.read()?;
    let labels = |dtype| Npy::open(&options.labels)?.with_dtype(dtype)?.read();
    let labels = labels(DType::I32).or_else(|_| labels(DType::F32))?;

    let step = Step::new_variadic(|cx, batch| {
        let logits = network.call(cx, &batch[..1]).swap_remove(0);
        let loss = match &batch[1] {
            rows if rows.shape() == logits.shape() => soft_cross_entropy(&logits, rows),
            classes if classes.dtype() == DType::I32 => cross_entropy(&logits, classes),
            _ => cx.fail(misuse(format_args!(
                "{}: expected whole class numbers, or rows of the output's shape {:?}",
                options.labels.display(),
                logits.shape()
            ))),
        };
        let gradients = cx.gradients(&loss, &params);
        let output = if network.has_softmax(output_name) { logits.softmax(-1) } else { logits };
        [loss + cx.penalties(), output]
            .into_iter()
            .chain(gradients.iter().map(|(_, gradient)| gradient.clone()))
            .collect()
    });
    let outcome = step.eager(options.eager).run(&mut vars, &[input, labels])?;

    let mut tensors =
        vec![("loss".to_string(), outcome[0].clone()), ("output".to_string(), outcome[1].clone())];
    for weight in imported.weights() {
        let mut add = |prefix: &str, tensor: &Tensor| {
            // Nested models can repeat a name, which Keras tells apart only by position.
            let plain = format!("{prefix}/{}", weight.name());
            let mut keys =
                [plain.clone()].into_iter().chain((1..).map(|repeat| format!("{plain}#{repeat}")));
            let key =
                keys.find(|key| tensors.iter().all(|(taken, _)| taken != key)).unwrap_or(plain);
            tensors.push((key, tensor.clone()));
        };
        if let Some(position) = params.iter().position(|param| param == weight.var()) {
            add("grad", &outcome[2 + position]);
        } else if weight.name().contains("moving_") {
            add("after", vars.get(weight.var())?);
        }
    }
    write_atomically(
        &options.output,
        FileFormat::Tensors,
        &serialize(&tensors).map_err(|error| Error::new(ErrorKind::Format, error))?,
    )
}

fn serialize(tensors: &[(String, Tensor)]) -> Result<Vec<u8>, safetensors::SafeTensorError> {
    let bytes = |(_, tensor): &(String, Tensor)| {
        tensor.to_vec().into_iter().flat_map(f32::to_le_bytes).collect()
    };
    let data: Vec<Vec<u8>> = tensors.iter().map(bytes).collect();
    let mut views = Vec::new();
    for ((key, tensor), data) in tensors.iter().zip(&data) {
        views.push((key, TensorView::new(safetensors::Dtype::F32, tensor.shape().into(), data)?));
    }
    safetensors::serialize(views, None)
}
