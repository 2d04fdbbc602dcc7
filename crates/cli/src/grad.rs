//! `bitgrad grad`.

use std::collections::HashMap;
use std::path::PathBuf;

use bitgrad::data::{Npy, write_safetensors};
use bitgrad::runtime::Limits;
use bitgrad::{DType, Error, ErrorKind, Result, Step, Tensor, Var};
use bitgrad_autograd::internal::on_host;
use bitgrad_data::save::FileFormat;

use crate::files::check_output;
use crate::loss::Head;
use crate::model::{AnyModel, Unpacked};
use crate::options::{Hardware, ImportFlags};

#[derive(clap::Args)]
pub struct Options {
    /// A model to import, with one input and one output.
    model: PathBuf,
    /// A .npy file with one batch.
    input: PathBuf,
    /// A .npy file with each sample's class, or with rows of probabilities, such as one-hot ones.
    labels: PathBuf,
    /// The safetensors file to write. Its keys are `loss` (the mean cross-entropy, binary after a
    /// sigmoid, plus penalties), `output`, `grad/WEIGHT` and `after/MOVING_STATISTIC`.
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Runs op by op, not compiled. The results are the same.
    #[arg(long)]
    eager: bool,
    #[command(flatten)]
    import: ImportFlags,
    #[command(flatten)]
    hardware: Hardware,
}

pub fn run(options: &Options) -> Result<()> {
    let inputs = [&options.model, &options.input, &options.labels].into_iter();
    let inputs = inputs.chain(&options.import.weights).map(PathBuf::as_path);
    check_output(&options.output, FileFormat::Tensors, inputs)?;
    let model = AnyModel::open(
        &options.model,
        &ImportFlags { trains: true, ..options.import.clone() },
        options.hardware.start()?,
        Limits::default(),
    )?;
    let unpacked = model.into_unpacked(&options.model, "grad")?;
    let ([spec], [_]) = (unpacked.network().inputs(), unpacked.network().outputs()) else {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "grad takes a model with one input and one output",
        ));
    };
    let input = Npy::open(&options.input)?.with_dtype(spec.dtype())?.read()?;
    let labels = |dtype| Npy::open(&options.labels)?.with_dtype(dtype)?.read();
    let labels = labels(DType::I32).or_else(|_| labels(DType::F32))?;
    let blame_labels = |error: Error| error.context(options.labels.display());
    let are_probabilities = labels.to_vec::<f32>().iter().all(|label| (0.0..=1.0).contains(label));
    let head = Head::of(&unpacked, &input)?;
    let Unpacked { imported, mut vars, .. } = unpacked;
    let params = imported.params();

    let step = Step::new_variadic(|cx, batch| {
        let [logits, output] = head.forward(cx, &imported, &batch[..1]);
        let loss = head.loss(&logits, &batch[1], are_probabilities);
        let loss = loss.unwrap_or_else(|error| cx.fail(blame_labels(error)));
        let gradients = cx.gradients(&loss, &params);
        [loss + cx.penalties(), output]
            .into_iter()
            .chain(gradients.iter().map(|(_, gradient)| gradient.clone()))
            .collect()
    });
    let outcome = step.eager(options.eager).run(&mut vars, &[input, labels])?;

    let floats = |tensor: &Tensor| on_host(&tensor.cast(DType::F32));
    let mut tensors =
        vec![("loss".to_string(), floats(&outcome[0])?), ("output".into(), floats(&outcome[1])?)];
    let positions: HashMap<_, _> = params.iter().map(Var::path).zip(0..).collect();
    let mut repeats = HashMap::new();
    for weight in imported.weights() {
        let (prefix, tensor) = match positions.get(weight.var().path()) {
            Some(position) => ("grad", &outcome[2 + position]),
            None if weight.var().path().contains("moving_") => ("after", vars.get(weight.var())?),
            None => continue,
        };
        // Nested models can repeat a name, which Keras tells apart only by position.
        let key = match *repeats.entry((prefix, weight.name())).and_modify(|n| *n += 1).or_insert(0)
        {
            0 => format!("{prefix}/{}", weight.name()),
            repeat => format!("{prefix}/{}#{repeat}", weight.name()),
        };
        tensors.push((key, floats(tensor)?));
    }
    write_safetensors(&options.output, tensors.iter().map(|(key, tensor)| (key, tensor)))
}
