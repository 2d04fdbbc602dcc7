use std::path::{Path, PathBuf};

use bitgrad_autograd::internal::Origin;
use bitgrad_autograd::{Error, ErrorKind, Result, Vars};

use crate::file::{self, Saved, Store};
use crate::{Imported, SavedLayer, assemble, config, damaged, weights};

/// Reads a Keras 2 model from an `.h5` or `.keras` file, and puts its variables in `vars`.
/// [`Import`] has the settings.
///
/// ```no_run
/// # use {bitgrad_autograd::*, bitgrad_import as keras, bitgrad_layers::{*, losses::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let model = keras::import("model.h5", &mut vars)?;
/// let params = model.params();
/// let step = Step::new(|cx, [x, y]| {
///     let loss = cross_entropy(&model.network().forward(cx, x), y);
///     [cx.gradients(&loss, &params).global_norm()]
/// });
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// If the file is damaged, or has layers or options that cannot be imported; the error names them
/// all. `vars` is then as it was.
pub fn import(path: impl AsRef<Path>, vars: &mut Vars) -> Result<Imported> {
    Import::new(path).read(vars)
}

/// [`import`], with settings.
#[derive(Clone, Debug)]
#[must_use = "the model is imported by `read`"]
pub struct Import {
    path: PathBuf,
    pub(crate) scope: String,
    pub(crate) input_shapes: Vec<Vec<usize>>,
    pub(crate) output_layers: Vec<String>,
    pub(crate) max_bytes: u64,
    pub(crate) max_layers: usize,
}

impl Import {
    /// For the file at `path`.
    pub fn new(path: impl AsRef<Path>) -> Self {
        let (scope, input_shapes, output_layers) = Default::default();
        Self {
            path: path.as_ref().into(),
            scope,
            input_shapes,
            output_layers,
            max_bytes: 4 << 30,
            max_layers: 100_000,
        }
    }

    /// Puts the variables below this path, so that several models can share a [`Vars`].
    pub fn scope(self, scope: impl Into<String>) -> Self {
        Self { scope: scope.into(), ..self }
    }

    /// Sets the shape of one sample of the next input, where the file leaves sizes open. Export
    /// needs them all.
    pub fn input_shape(mut self, shape: impl AsRef<[usize]>) -> Self {
        self.input_shapes.push(shape.as_ref().into());
        self
    }

    /// Ends the model at the layer or nested model of this name, as Keras's
    /// `Model(model.input, model.get_layer(name).output)` does. Each call adds an output. The
    /// layers behind get no variables, so a head of your own can take their place:
    ///
    /// ```no_run
    /// # use {bitgrad_autograd::*, bitgrad_import::Import, bitgrad_layers::layers::*};
    /// let mut vars = Vars::new(Device::best(), 0);
    /// let base = Import::new("model.h5").output_layer("flatten").read(&mut vars)?;
    /// let model = Sequential::new()
    ///     .then(base.network().clone())
    ///     .then(Dense::new(vars.scope("head"), 576, 3));
    /// let params = [base.params(), vars.params("head")].concat();
    /// # Ok::<(), Error>(())
    /// ```
    pub fn output_layer(mut self, name: impl Into<String>) -> Self {
        self.output_layers.push(name.into());
        self
    }

    /// Refuses a file that takes more than this on disk, once unpacked, or for its weights. The
    /// default is 4 GiB.
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes, ..self }
    }

    /// Refuses a model that calls more layers than this, counting nested models at each use, and
    /// activations and each further input as layers. The default is 100,000.
    pub fn max_layers(self, max_layers: usize) -> Self {
        Self { max_layers, ..self }
    }

    /// See [`import`].
    ///
    /// # Errors
    /// As for [`import`], or if a setting does not fit the model.
    pub fn read(&self, vars: &mut Vars) -> Result<Imported> {
        vars.check()?;
        let mut draft = vars.clone();
        let imported = self.opened(|Saved { config, store }| {
            let config = config.ok_or_else(|| {
                damaged("this file holds weights only (`save_weights`), and no model; save the model with `model.save`")
            })?;
            let archive = match &store {
                Store::Archive(archive) => Some(archive),
                Store::Layers(_) => None,
            };
            let model = config::parse(config, archive)?;
            assemble::assemble(self, &model, &weights::find(&model, store)?, &mut draft).map_err(Origin::forget_line)
        })?;
        *vars = draft;
        Ok(imported)
    }

    /// The layers of an `.h5` file, with or without a model, in the file's order.
    ///
    /// # Errors
    /// If the file is damaged, or is not such a file.
    pub fn read_weights(&self) -> Result<Vec<SavedLayer>> {
        self.opened(|saved| match saved.store {
            Store::Layers(layers) => Ok(layers),
            Store::Archive(_) => Err(Error::new(
                ErrorKind::Unsupported,
                "a .keras file has no names for its weights; import it as a model",
            )),
        })
    }

    fn opened<T>(&self, read: impl FnOnce(Saved) -> Result<T>) -> Result<T> {
        file::open(&self.path, self.max_bytes)
            .and_then(read)
            .map_err(|error| error.context(self.path.display()))
    }
}
