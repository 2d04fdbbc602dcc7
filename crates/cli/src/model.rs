//! Opens a model of either kind.

use std::path::Path;

use bitgrad::data::Npy;
use bitgrad::runtime::{Limits, Model};
use bitgrad::{
    Device, Error, ErrorKind, Exported, Imported, Network, Result, Tensor, TensorSpec, Vars,
    export_network, export_streaming,
};
use bitgrad_import::Format;
use bitgrad_layers::internal::with_inputs;
use bitgrad_runtime::internal::from_vec;

use crate::inputs::Source;
use crate::options::{ImportFlags, misuse, with_flags};

pub enum AnyModel {
    Packed(Model),
    Unpacked(Box<Unpacked>),
}

/// An imported model, with its latent weights.
pub struct Unpacked {
    pub imported: Imported,
    pub vars: Vars,
    /// One sample's shape for the first inputs, which export fixes where the model leaves it open.
    pub shapes: Vec<Box<[usize]>>,
    limits: Limits,
}

impl AnyModel {
    pub fn open(path: &Path, flags: &ImportFlags, device: Device, limits: Limits) -> Result<Self> {
        if Format::of(path).map_err(|error| Error::io(path, error))?.is_none() {
            let model = Model::load_within(path, limits)?;
            if flags.weights.is_some() {
                return Err(misuse("a packed model has its weights; leave out --weights"));
            }
            if flags.input_shape.is_empty() {
                return Ok(Self::Packed(model));
            }
            if model.open_axes().next().is_none() {
                return Err(misuse("this model's shapes are fixed; leave out --input-shape"));
            }
            return with_shapes(&model, &flags.input_shape).map(Self::Packed);
        }
        let mut vars = Vars::new(device, 0);
        Ok(Self::Unpacked(Box::new(Unpacked {
            imported: flags.import(path).read(&mut vars).map_err(with_flags)?,
            vars,
            shapes: Vec::new(),
            limits,
        })))
    }

    /// A model that leaves sizes open takes them from its `.npy` inputs.
    pub fn open_for(
        sources: &[Source],
        path: &Path,
        flags: &ImportFlags,
        device: Device,
        limits: Limits,
    ) -> Result<Self> {
        let shapes = || shapes_of(sources, &flags.input_shape);
        match Self::open(path, flags, device, limits) {
            Ok(Self::Packed(model)) => sized(model, sources).map(Self::Packed),
            Ok(Self::Unpacked(unpacked)) if unpacked.open_input().is_some() => {
                Ok(Self::Unpacked(Box::new(Unpacked { shapes: shapes()?, ..*unpacked })))
            }
            // The file cannot even be read without them.
            Err(error) if error.to_string().contains("with --input-shape") => match shapes()? {
                input_shape if input_shape == flags.input_shape => Err(error),
                input_shape => {
                    Self::open(path, &ImportFlags { input_shape, ..flags.clone() }, device, limits)
                }
            },
            other => other,
        }
    }

    /// For a task that needs the latent weights.
    pub fn into_unpacked(self, path: &Path, task: &str) -> Result<Unpacked> {
        match self {
            Self::Unpacked(unpacked) => Ok(*unpacked),
            Self::Packed(_) => Err(misuse(format_args!(
                "{} is a packed model; {task} takes a model to import, such as a .h5 or .onnx file",
                path.display()
            ))),
        }
    }
}

impl Unpacked {
    pub fn network(&self) -> &Network<'static> {
        self.imported.network()
    }

    /// The first input that leaves a size of its samples open.
    fn open_input(&self) -> Option<&TensorSpec> {
        self.network().inputs().iter().find(|spec| spec.shape().iter().skip(1).any(Option::is_none))
    }

    /// The batch size that the file fixes, if its ops allow no other.
    pub fn fixed_batch(&self) -> Option<usize> {
        *self.network().inputs().first()?.shape().first()?
    }

    /// Packs it for any batch size, or for one. One that the file fixes goes first.
    pub fn export(&self, batch: Option<usize>, streams: bool) -> Result<Exported> {
        let network = self.network();
        let spec = |(position, spec): (usize, &TensorSpec)| {
            let mut sizes = vec![spec.shape().first().copied().flatten().or(batch)];
            sizes.extend(spec.shape().iter().skip(1));
            // A sample that does not fit is refused as it is read.
            let given = self.shapes.get(position).filter(|shape| shape.len() + 1 == sizes.len());
            for (size, &given) in sizes[1..].iter_mut().zip(given.into_iter().flatten()) {
                size.get_or_insert(given);
            }
            let names = spec.axis_names().filter(|&(axis, _)| sizes[axis].is_none());
            let own = spec
                .name()
                .into_iter()
                .fold(TensorSpec::new(spec.dtype(), &sizes), TensorSpec::named);
            names.fold(own, |own, (axis, name)| own.named_axis(axis, name))
        };
        let inputs: Vec<_> = network.inputs().iter().enumerate().map(spec).collect();
        let is_open = inputs.iter().any(|spec| spec.shape()[1..].contains(&None));
        let sized = match self.fixed_batch() {
            Some(1) if !is_open => {
                Network::new_variadic(inputs, network.outputs().to_vec(), |cx, x| {
                    network.call_with_softmax(cx, x).into_iter().map(with_batch_of_one).collect()
                })
            }
            _ => with_inputs(network.clone(), inputs),
        };
        if streams {
            return export_streaming(&sized, &self.vars);
        }
        export_network(&sized, &self.vars).map_err(|error| match error.kind() {
            ErrorKind::Shape | ErrorKind::Unsupported if is_open => {
                error.context("its sizes cannot stay open, so give them with --input-shape")
            }
            _ => error,
        })
    }

    /// Packs it for any batch size if it can be, and otherwise for this one. No size may be open.
    pub fn pack(&self, batch: usize) -> Result<Model> {
        sized(load(self.export_for(batch)?.0, self.limits)?, &[])
    }

    /// [`Unpacked::pack`], with sizes that may stay open. It comes back too if another batch size needs another model.
    pub fn into_packed(self: Box<Self>, batch: usize) -> Result<(Model, Option<Box<Self>>)> {
        let ((exported, is_for_batch), limits) = (self.export_for(batch)?, self.limits);
        // Otherwise its weights go before the model's are made.
        let kept = (is_for_batch && self.fixed_batch().is_none()).then_some(self);
        Ok((load(exported, limits)?, kept))
    }

    /// And whether it is for that batch size alone.
    fn export_for(&self, batch: usize) -> Result<(Exported, bool)> {
        match self.export(None, false) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                Ok((self.export(Some(batch), false)?, true))
            }
            other => Ok((other?, false)),
        }
    }
}

/// A `squeeze()` drops the batch axis of a file for one sample, and a packed model needs it.
fn with_batch_of_one(output: Tensor) -> Tensor {
    if output.shape().first() == Some(&1) { output } else { output.unsqueeze(0) }
}

/// The model with a size for each open axis: those that it has, or else those of its `.npy` inputs.
pub fn sized(model: Model, sources: &[Source]) -> Result<Model> {
    if model.open_axes().all(|axis| model.axis_size(axis).is_some()) {
        return Ok(model);
    }
    with_shapes(&model, &shapes_of(sources, &[])?)
}

/// `shapes` are those of the first inputs.
fn with_shapes(model: &Model, shapes: &[Box<[usize]>]) -> Result<Model> {
    let mut all: Vec<&[usize]> = shapes.iter().map(|shape| &**shape).collect();
    for port in model.inputs().iter().skip(shapes.len()) {
        if let Some(axis) = (0..port.shape().len()).find_map(|position| port.axis_name(position)) {
            let name = port.name();
            let message = format!(
                "the input {name:?} leaves {axis:?} open; give its sizes with --input-shape"
            );
            return Err(Error::new(ErrorKind::Shape, message));
        }
        all.push(port.shape());
    }
    model.with_input_shapes(&all)
}

/// `given`, and then one sample's shape for each further source, as long as they are `.npy` files.
fn shapes_of(sources: &[Source], given: &[Box<[usize]>]) -> Result<Vec<Box<[usize]>>> {
    let mut shapes = given.to_vec();
    for source in sources.iter().skip(given.len()) {
        let Source::Npy(path) = source else { break };
        shapes.push(Npy::open(path)?.shape().get(1..).unwrap_or_default().into());
    }
    Ok(shapes)
}

fn load(exported: Exported, limits: Limits) -> Result<Model> {
    from_vec(exported.into_bytes(), limits)
}
