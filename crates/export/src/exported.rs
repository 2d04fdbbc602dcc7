use std::collections::HashSet;
use std::fmt;
use std::io::{self, Write};
use std::panic::Location;
use std::path::Path;

use bitgrad_autograd::{DType, Device, Error, ErrorKind, Result, Tensor, TensorSpec, Vars};
use bitgrad_data::save::{FileFormat, write_atomically};
use bitgrad_layers::{Layer, Network};
use bitgrad_runtime::internal::{Description, bytes_to_run, from_vec};
use bitgrad_runtime::{Limits, Model};

use crate::axes::{Axes, Unnamed};
use crate::capture::Subject;
use crate::data::Data;
use crate::describe::describe;
use crate::probing::Probes;
use crate::{Int8Options, Int8Report, Summary, int8};

/// Packs a layer that takes `f32` samples of this shape. See [`export_network`].
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_export::export, bitgrad_layers::layers::*};
/// let mut vars = Vars::new(Device::best(), 0);
/// let ones = Tensor::ones([64, 2]);
/// let layer = QuantDense::builder(vars.scope("dense"), 64, 2).kernel_value(&ones).build();
///
/// let exported = export(&layer, &vars, [64])?;
/// assert_eq!(exported.summary()?.total().weights()[&1], 64 * 2);
/// assert_eq!(exported.to_model()?.runner(1)?.run(&[-0.5f32; 64])?, [-64.0, -64.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// As [`export_network`].
#[track_caller]
pub fn export(
    model: impl Layer,
    vars: &Vars,
    sample_shape: impl AsRef<[usize]>,
) -> Result<Exported> {
    export_network(
        &Network::from_layer(model, TensorSpec::batch_of(DType::F32, sample_shape)),
        vars,
    )
    .map_err(|error| match error.kind() {
        ErrorKind::DType => {
            error.context("`export` is for samples of f32, and `export_network` for any dtype")
        }
        _ => error,
    })
}

/// Packs a network as it runs in eval mode, with one bit for each binary weight. The runtime then
/// gives the same results, bit for bit.
///
/// The model runs at any batch size, unless the first axis of its inputs has a size. Any other axis
/// that is `None` stays open too, and gets its size from [`Model::with_sizes`]. Export traces the
/// network at many sizes, and the model runs only in the range where they all gave one graph.
/// [`Network::with_axis_range`] states that range.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_export::*, bitgrad_layers::{*, layers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let conv = Conv2d::builder(vars.scope("conv"), 3, 8, 3).strides(2).padding(Padding::Same).build();
/// let network = Network::from_layer(conv, TensorSpec::new(DType::F32, [None, None, None, Some(3)]));
///
/// let model = export_network(&network, &vars)?.to_model()?;
/// let sized = model.with_sizes(&[("height", 15), ("width", 40)])?;
/// assert_eq!(sized.outputs()[0].shape(), [8, 20, 8]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// If the network fails on its inputs, or a variable is not finite. With a free batch size, also
/// if an op mixes the samples of a batch or depends on their number; and with another open axis, if
/// an op follows its size in a way that a file cannot say. The error names the op.
#[track_caller]
pub fn export_network(network: &Network, vars: &Vars) -> Result<Exported> {
    pack(network, vars, false)
}

/// [`export_network`], for a sequence that arrives in chunks of any length.
///
/// Axis 1 of the inputs is time, and must be `None`. What recurrent layers, causal convolutions and
/// attention keep of earlier frames becomes the runner's state, so the chunks' results are those of
/// the whole sequence.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_export::*, bitgrad_layers::{*, layers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let ones = Tensor::ones([3, 1, 1]);
/// let conv = Conv1d::builder(vars.scope("conv"), 1, 1, 3).padding(Padding::Causal).kernel_value(&ones);
/// let network = Network::from_layer(conv.build(), TensorSpec::new(DType::F32, [None, None, Some(1)]));
///
/// let model = export_streaming(&network, &vars)?.to_model()?;
/// let mut runner = model.with_sizes(&[("length", 1)])?.runner(1)?;
/// for (frame, sum_of_three) in [(1.0f32, 1.0), (2.0, 3.0), (4.0, 7.0), (8.0, 14.0)] {
///     assert_eq!(runner.run(&[frame])?, [sum_of_three]);
/// }
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// As [`export_network`], and if an op that carries no state looks from one frame to another.
#[track_caller]
pub fn export_streaming(network: &Network, vars: &Vars) -> Result<Exported> {
    pack(network, vars, true)
}

#[track_caller]
fn pack(network: &Network, vars: &Vars, streams: bool) -> Result<Exported> {
    let caller = Location::caller();
    // Constants fold on the CPU, whose eval mode the runtime equals.
    let vars = &if vars.device().is_gpu() { vars.to_device(Device::cpu()) } else { vars.clone() };
    let apart = &Axes::new(network, streams, Unnamed::Apart)?;
    let tied = &Axes::new(network, streams, Unnamed::Tied)?;
    let probe = |axes| {
        Axes::check_ranges(axes)?;
        Ok::<_, Error>((Probes::new(Subject { network, vars, axes, caller })?, axes))
    };
    let (probes, axes) =
        probe(apart).or_else(|error| if apart == tied { Err(error) } else { probe(tied) })?;
    let (mut lowered, open) = probes.lower()?;
    lowered.fold_constants(vars)?;
    check_distinct("inputs", axes.inputs.iter().map(|input| &input.name))?;
    check_distinct("outputs", network.outputs())?;
    let (description, data) = describe(&lowered, (axes, open), network.outputs());
    Ok(Exported { description, data })
}

fn check_distinct<'a>(what: &str, names: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.into_iter().find(|&name| !seen.insert(name)) {
        Some(name) => Err(Error::new(ErrorKind::Usage, format!("two {what} are named `{name}`"))),
        None => Ok(()),
    }
}

/// A packed model, ready to be saved as a `.bnn` file.
#[derive(Clone)]
pub struct Exported {
    description: Description,
    data: Data,
}

impl Exported {
    /// Stores a value of your own, such as class names, for [`Model::metadata`] to return.
    #[must_use]
    pub fn with_metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        let key = key.into();
        self.description.metadata.retain(|(known, _)| *known != key);
        self.description.metadata.push((key, value.into()));
        self
    }

    /// The same model with its float layers in int8, and the error that this adds to each.
    ///
    /// Weights get a scale for each output channel. A layer's input gets one scale and zero point,
    /// which minimize its error on `samples`, so those should be like the real data. Each item is a
    /// batch of any size, with a tensor for each of the model's inputs; labels behind them are
    /// ignored. They are read once, in a fixed amount of memory.
    ///
    /// ```
    /// # use {bitgrad_autograd::*, bitgrad_export::*, bitgrad_layers::layers::*};
    /// let mut vars = Vars::new(Device::best(), 0);
    /// let layer = Dense::new(vars.scope("head"), 3, 2);
    /// let samples = [Ok(vec![Tensor::from([[0.5, -1.0, 2.0], [1.5, 0.25, -0.5]])])];
    ///
    /// let (packed, report) = export(&layer, &vars, [3])?.to_int8(samples, &Int8Options::new())?;
    /// assert_eq!(packed.summary()?.total().weights()[&8], 3 * 2);
    /// assert!(report.layers()[0].error().unwrap() < 0.02);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// If there are no samples or they do not fit the model, if NaN or an infinity reaches a layer
    /// that is quantized, if such a layer sees only zeros, or if `options` name no float layer.
    pub fn to_int8(
        &self,
        samples: impl IntoIterator<Item = Result<Vec<Tensor>>>,
        options: &Int8Options,
    ) -> Result<(Self, Int8Report)> {
        let (description, data, report) =
            int8::convert(&self.to_model()?, &self.data, &mut samples.into_iter(), options)?;
        Ok((Self { description, data }, report))
    }

    /// Writes the file. If that fails, a file that was there stays whole.
    ///
    /// A model that is past the default [`Limits`] is saved, with a warning on standard error that
    /// names the limit to raise when loading it.
    ///
    /// # Errors
    /// If the operating system refuses, or a file at `path` is read-only or is not a `.bnn` model.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        save_file(path.as_ref(), self.to_bytes())
    }

    /// The bytes of the file.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.data.clone().into_file(&self.description)
    }

    /// [`Exported::to_bytes`], without a copy of the weights, once the network that shares them
    /// has been dropped.
    pub fn into_bytes(self) -> Vec<u8> {
        self.data.into_file(&self.description)
    }

    /// The model as the runtime would load it from the file, but with no [`Limits`].
    ///
    /// # Errors
    /// If there is not enough memory.
    pub fn to_model(&self) -> Result<Model> {
        from_vec(self.to_bytes(), no_limits())
    }

    /// [`Exported::to_model`], by way of [`Exported::into_bytes`].
    ///
    /// # Errors
    /// If there is not enough memory.
    pub fn into_model(self) -> Result<Model> {
        from_vec(self.into_bytes(), no_limits())
    }

    /// Its layers, sizes, work and kernels.
    ///
    /// # Errors
    /// If there is not enough memory.
    pub fn summary(&self) -> Result<Summary> {
        Summary::of(&self.to_model()?)
    }
}

/// [`Exported::save`], for the bytes of [`Exported::into_bytes`].
pub fn save_file(path: &Path, bytes: Vec<u8>) -> Result<()> {
    write_atomically(path, FileFormat::PackedModel, &bytes)?;
    let loaded = from_vec(bytes, Limits::default()).and_then(|model| bytes_to_run(&model));
    if let Some(error) = loaded.err().filter(|error| error.kind() == ErrorKind::Format) {
        let path = path.display();
        // The file is saved, so a closed stream is no reason to fail.
        let _ = writeln!(io::stderr(), "warning: {path} loads only with a higher limit: {error}");
    }
    Ok(())
}

fn no_limits() -> Limits {
    let limits = Limits::default().max_file_bytes(u64::MAX).max_ops(usize::MAX);
    limits.max_memory(u64::MAX).max_work(u64::MAX)
}

impl fmt::Debug for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exported")
            .field("inputs", &self.description.inputs)
            .field("data_bytes", &self.data.len())
            .finish()
    }
}
