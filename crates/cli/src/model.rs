//! Opens a model of either kind.

use std::path::Path;

use bitgrad::data::Npy;
use bitgrad::runtime::{Limits, Model};
use bitgrad::{
    Device, Error, ErrorKind, Exported, Imported, Network, Result, TensorSpec, Vars, export_network,
};
use bitgrad_import::Format;

use crate::inputs::Source;
use crate::options::{ImportFlags, misuse, with_flags};

pub enum AnyModel {
    Packed(Model),
    Keras(Box<Keras>),
}

pub struct Keras {
    pub imported: Imported,
    pub vars: Vars,
    limits: Limits,
}

impl AnyModel {
    pub fn open(path: &Path, flags: &ImportFlags, device: Device, limits: Limits) -> Result<Self> {
        if Format::of(path).map_err(|error| Error::io(path, error))?.is_none() {
            let model = Model::load_within(path, limits)?;
            if flags.weights.is_some() {
                return Err(misuse("a packed model has its weights; leave out --weights"));
            }
            if !flags.input_shape.is_empty() {
                return Err(misuse("a packed model's shapes are fixed; leave out --input-shape"));
            }
            return Ok(Self::Packed(model));
        }
        let mut vars = Vars::new(device, 0);
        Ok(Self::Keras(Box::new(Keras {
            imported: flags.import(path).read(&mut vars).map_err(with_flags)?,
            vars,
            limits,
        })))
    }

    /// A Keras model that leaves sizes open takes them from its `.npy` inputs.
    pub fn open_for(
        sources: &[Source],
        path: &Path,
        flags: &ImportFlags,
        device: Device,
        limits: Limits,
    ) -> Result<Self> {
        let model = Self::open(path, flags, device, limits);
        let mut shapes = flags.input_shape.clone();
        let lacks_sizes = match &model {
            Ok(model) => matches!(model, Self::Keras(keras) if keras.open_input().is_some()),
            Err(error) => error.to_string().contains("with --input-shape"),
        };
        if lacks_sizes {
            for source in sources.iter().skip(shapes.len()) {
                let Source::Npy(path) = source else { break };
                shapes.push(Npy::open(path)?.shape().get(1..).unwrap_or_default().into());
            }
        }
        if shapes.len() == flags.input_shape.len() {
            return model;
        }
        drop(model);
        Self::open(path, &ImportFlags { input_shape: shapes, ..flags.clone() }, device, limits)
    }

    /// For a task that needs the latent weights.
    pub fn into_keras(self, path: &Path, task: &str) -> Result<Keras> {
        match self {
            Self::Keras(keras) => Ok(*keras),
            Self::Packed(_) => Err(misuse(format_args!(
                "{} is a packed model; {task} takes a .h5 or .keras file",
                path.display()
            ))),
        }
    }
}

impl Keras {
    pub fn network(&self) -> &Network<'static> {
        self.imported.network()
    }

    /// The first input that leaves a size of its samples open.
    pub fn open_input(&self) -> Option<&TensorSpec> {
        self.network().inputs().iter().find(|spec| spec.shape().iter().skip(1).any(Option::is_none))
    }

    /// The batch size that the file fixes, if its ops allow no other.
    pub fn fixed_batch(&self) -> Option<usize> {
        *self.network().inputs().first()?.shape().first()?
    }

    /// Packs it for any batch size, or for one. One that the file fixes goes first.
    pub fn export(&self, batch: Option<usize>) -> Result<Exported> {
        let network = self.network();
        if let Some(open) = self.open_input() {
            let message =
                format!("the model's input {open} leaves sizes open; give them with --input-shape");
            return Err(Error::new(ErrorKind::Shape, message));
        }
        let with_batch = |spec: &TensorSpec| {
            let batch = spec.shape().first().copied().flatten().or(batch);
            let sizes: Vec<_> =
                [batch].into_iter().chain(spec.shape().iter().skip(1).copied()).collect();
            spec.name().into_iter().fold(TensorSpec::new(spec.dtype(), sizes), TensorSpec::named)
        };
        let inputs = network.inputs().iter().map(with_batch).collect();
        let sized = Network::new_variadic(inputs, network.outputs().to_vec(), |cx, inputs| {
            network.call_with_softmax(cx, inputs)
        });
        export_network(&sized, &self.vars)
    }

    /// Packs it for any batch size if it can be, and otherwise for this one.
    pub fn pack(&self, batch: usize) -> Result<Model> {
        let exported = match self.export(None) {
            Err(error) if error.kind() == ErrorKind::Unsupported => self.export(Some(batch)),
            other => other,
        };
        let bytes = exported?.to_bytes();
        Model::from_bytes_within(&bytes, self.limits)
    }
}
