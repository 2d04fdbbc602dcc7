use std::path::{Path, PathBuf};

use bitgrad_autograd::internal::Origin;
use bitgrad_autograd::{Error, Result, Vars};

use crate::build::build;
use crate::format::Format;
use crate::graph::Graph;
use crate::imported::Imported;
#[cfg(feature = "keras")]
use crate::keras;
use crate::limits::Limits;
use crate::passes;

/// Reads a model that another framework saved, and puts its variables in `vars`. The content tells
/// the format, which needs its feature: `keras`, `onnx`, `tflite` or `transformers`. Nothing in a
/// file is executed. [`Import`] has the settings.
///
/// ```no_run
/// # use {bitgrad_autograd::*, bitgrad_import::import, bitgrad_layers::{*, losses::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let model = import("model.h5", &mut vars)?;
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
    scope: String,
    input_shapes: Vec<Vec<usize>>,
    output_layers: Vec<String>,
    latent_weights: Option<bool>,
    cache_capacity: Option<usize>,
    limits: Limits,
    #[cfg(feature = "keras")]
    pub(crate) keras: keras::Settings,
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
            latent_weights: None,
            cache_capacity: None,
            limits: Limits { max_bytes: 4 << 30, max_layers: 100_000 },
            #[cfg(feature = "keras")]
            keras: keras::Settings::default(),
        }
    }

    /// Puts the variables below this path, so that several models can share a [`Vars`].
    pub fn scope(self, scope: impl Into<String>) -> Self {
        Self { scope: scope.into(), ..self }
    }

    /// Sets the shape of one sample of the next input, where the file leaves sizes open.
    /// Otherwise they stay open.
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

    /// For a Hugging Face model: with true, its ternary weights and its tables become `f32`
    /// parameters, so that it can be trained. With false they are constants, at the width that they
    /// are stored or quantized to. The default is true unless the checkpoint is packed.
    pub fn latent_weights(self, latent_weights: bool) -> Self {
        Self { latent_weights: Some(latent_weights), ..self }
    }

    /// For a Hugging Face model that is exported for streaming: the most tokens that its key-value
    /// cache holds. The default is its `max_position_embeddings`.
    pub fn cache_capacity(self, tokens: usize) -> Self {
        Self { cache_capacity: Some(tokens), ..self }
    }

    /// Refuses a file that takes more than this on disk, once unpacked, or for its weights. The
    /// default is 4 GiB.
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { limits: Limits { max_bytes, ..self.limits }, ..self }
    }

    /// Refuses a model that calls more layers than this, counting nested models at each use, and
    /// activations and each further input as layers. The default is 100,000.
    pub fn max_layers(self, max_layers: usize) -> Self {
        Self { limits: Limits { max_layers, ..self.limits }, ..self }
    }

    /// See [`import`].
    ///
    /// # Errors
    /// As for [`import`], or if a setting does not fit the model.
    pub fn read(&self, vars: &mut Vars) -> Result<Imported> {
        vars.check()?;
        let mut draft = vars.clone();
        let imported = self.built(&mut draft).map_err(|error| self.about_file(error))?;
        *vars = draft;
        Ok(imported)
    }

    /// The layers of an `.h5` file, with or without a model, in the file's order.
    ///
    /// # Errors
    /// If the file is damaged, or is not such a file.
    #[cfg(feature = "keras")]
    pub fn read_weights(&self) -> Result<Vec<keras::SavedLayer>> {
        keras::read_weights(&self.path, self.limits).map_err(|error| self.about_file(error))
    }

    fn built(&self, vars: &mut Vars) -> Result<Imported> {
        let mut graph = self.graph()?;
        if !self.output_layers.is_empty() {
            passes::cut_at(&mut graph, &self.output_layers)?;
        }
        passes::pack(&mut graph);
        build(&graph, vars, &self.scope, &self.input_shapes, self.limits.max_bytes)
    }

    /// The one place that chooses a reader.
    fn graph(&self) -> Result<Graph> {
        let format = Format::to_read(&self.path)?;
        #[cfg(feature = "keras")]
        self.keras.check_fits(format)?;
        match format {
            #[cfg(feature = "keras")]
            Format::Keras => keras::read(&self.path, &self.keras, self.limits),
            #[cfg(feature = "onnx")]
            Format::Onnx => {
                crate::onnx::read(&self.path, self.limits, &self.input_shapes, &self.output_layers)
            }
            #[cfg(feature = "transformers")]
            Format::Transformers => {
                let Self { path, latent_weights, cache_capacity, limits, .. } = self;
                crate::transformers::read(path, *latent_weights, *cache_capacity, *limits)
            }
            #[cfg(feature = "tflite")]
            Format::Tflite => crate::tflite::read(
                &self.path,
                self.limits,
                &self.input_shapes,
                &self.output_layers,
            ),
            #[allow(unreachable_patterns)]
            format => Err(format.is_turned_off()),
        }
    }

    fn about_file(&self, error: Error) -> Error {
        Origin::forget_line(error).context(self.path.display())
    }
}
