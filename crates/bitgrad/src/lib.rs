//! Train and run binarized neural networks.
//!
//! - A [`Tensor`] is an immutable array, and [`grad`] differentiates functions of them.
//! - [`Vars`] holds all that changes. [`layers`] and [`optimizers`] hold handles into it.
//! - A [`Step`] runs a closure on a batch, eagerly or compiled, with the same bits. [`Trainer`] is
//!   the ready-made loop around one.
//! - [`export`] packs a model to one bit for each binary weight, and [`runtime`] runs it.
//!
//! ```
//! use bitgrad::prelude::*;
//!
//! let x = Tensor::random_normal([256, 4], 0);
//! let batches = Data::from_tensors([x.clone(), x.argmax(1)])?.shuffled(0).batches(32);
//!
//! let mut vars = Vars::new(Device::best(), 42);
//! let net = Sequential::new()
//!     .then(Dense::new(vars.scope("net/stem"), 4, 64))
//!     .then(QuantDense::new(vars.scope("net/binary"), 64, 4))
//!     .then(BatchNorm::new(vars.scope("net/norm"), 4));
//! let params = vars.params("net");
//! let adam = Adam::new(&mut vars, &params, 1e-2);
//! Trainer::new(&net, cross_entropy, &adam).fit(&mut vars, &batches, 3)?;
//!
//! let model = export(&net, &vars, [4])?.to_model()?;
//! assert_eq!(model.runner(1)?.run(&[0.0f32, 2.0, 0.0, 0.0])?.len(), 4);
//! # Ok::<(), bitgrad::Error>(())
//! ```
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `csv`, `idx` (default), `npy`, `images` | Readers in [`data`] |
//! | `plot` (default) | A [`History`] as an SVG plot |
//! | `tensorboard` | A callback that writes TensorBoard's event files |
//! | `keras` | The import of Larq's and Keras 2's files |
//! | `onnx`, `tflite`, `transformers` | The import of ONNX, TensorFlow Lite and Hugging Face models, and export to ONNX |
//! | `ndarray` | Tensors to and from the arrays of `ndarray` 0.17 |
//! | `cuda` | NVIDIA GPUs |
//! | `mpi` | Data-parallel training; see [`Ranks`] |

#![forbid(unsafe_code)]

pub use bitgrad_autograd::{
    AttentionOptions, Axes, Axis, Cache, Constraint, ConvOptions, Cx, DType, Device, Distribution,
    Element, Error, ErrorKind, Eval, Fan, Gradients, Initializer, Interpolation, Keep, LossScale,
    Metrics, Operand, Outcome, Padding, PerAxis, Precision, Ranks, Regularizer, Result, Role,
    Scope, State, Step, Tensor, TensorSpec, Train, Var, VarBuilder, Vars, custom_vjp, grad, hvp,
    jvp, scan, scan_reversed, try_ops,
};
pub use bitgrad_export::{
    Exported, Int8Layer, Int8Options, Int8Report, LayerSummary, Summary, export, export_network,
    export_streaming,
};
#[cfg(feature = "onnx")]
pub use bitgrad_export::{OnnxFile, OnnxOps, export_onnx};
#[cfg(any(feature = "keras", feature = "onnx", feature = "tflite", feature = "transformers"))]
pub use bitgrad_import::{Import, Imported, Weight, import};
pub use bitgrad_layers::{Layer, Network, layers, losses, metrics, quantizers};
pub use bitgrad_train::{Checkpoint, History, Predictor, TorchWeights, Trainer, evaluate, predict};
pub use bitgrad_train::{callbacks, optimizers, parity, schedules};
pub use bitgrad_train::{recompute_batch_norm, recompute_network_batch_norm};

/// Datasets, batches, augmentation and readers.
///
/// A [`Data`](data::Data) is a cheap handle on samples that are fetched by index. Their order and augmentation
/// are pure functions of the seed, the epoch and the index, the same on every platform and in
/// every release, so a run can resume at any batch.
///
/// ```
/// # use bitgrad::prelude::*;
/// let data = Data::from_tensors([Tensor::ones([10, 3]), Tensor::arange(10)])?;
/// let batches = data.shuffled(0).batches(4);
/// for epoch in 0..2 {
///     for batch in batches.epoch(epoch) {
///         let batch = batch?;
///         assert!(batch[0].shape() == [4, 3] || batch[0].shape() == [2, 3]);
///     }
/// }
/// # Ok::<(), bitgrad::Error>(())
/// ```
pub mod data {
    pub use bitgrad_data::{
        Batches, Data, Dataset, Epoch, Padded, Safetensors, cifar10, cifar100, write_safetensors,
    };
    #[cfg(feature = "csv")]
    pub use bitgrad_data::{Csv, CsvRows, Table};
    #[cfg(feature = "idx")]
    pub use bitgrad_data::{Idx, mnist};
    #[cfg(feature = "images")]
    pub use bitgrad_data::{ImageFolder, Images};
    #[cfg(feature = "npy")]
    pub use bitgrad_data::{Npy, write_npy};
}

/// Imports Keras 2 and Larq models from `.h5` and `.keras` files, without Python.
///
/// [`import`] puts a file's weights in a [`Vars`], and returns a [`Network`] that
/// predicts, trains and exports like any other. [`Import`] has the settings, among
/// them the layer at which to cut a model for a new head. Nothing in a file is executed.
#[cfg(feature = "keras")]
pub mod keras {
    pub use bitgrad_import::{
        Config, CustomLayer, Import, Imported, LayerCall, SavedLayer, Weight, import,
    };
}

/// Runs packed models. A program that only predicts can depend on `bitgrad-runtime` alone.
pub mod runtime {
    pub use bitgrad_export::DeviceRunner;
    pub use bitgrad_runtime::{Element, Limits, Model, Outputs, Port, Runner, Values};
}

/// Published networks: classifiers for any image size and number of classes, and BitNet.
pub mod zoo {
    pub use bitgrad_zoo::{Architecture, ArchitectureBuilder, BitNet, BitNetBuilder, Built};
}

/// What most programs need: `use bitgrad::prelude::*`.
pub mod prelude {
    pub use crate::callbacks::{EarlyStopping, ModelCheckpoint, Monitor};
    pub use crate::data::{Batches, Data, Dataset};
    pub use crate::layers::{
        Activation, AveragePool2d, BatchNorm, Conv2d, Dense, Dropout, Flatten, Frozen,
        GlobalAveragePool2d, Lambda, MaxPool2d, QuantConv2d, QuantDense, Residual, Sequential,
        WithSoftmax,
    };
    pub use crate::losses::{Loss, cross_entropy, mean_squared_error};
    pub use crate::metrics::{Confusion, accuracy};
    pub use crate::optimizers::{Adam, AdamW, Bop, CaseOptimizer, Optimizer, RmsProp, Sgd};
    pub use crate::parity::Parity;
    pub use crate::quantizers::SteSign;
    pub use crate::schedules::{Cosine, Schedule};
    pub use crate::{
        Checkpoint, Constraint, Cx, DType, Device, Initializer, Keep, Layer, LossScale, Network,
        Padding, Precision, Ranks, Regularizer, Result, Scope, Step, Tensor, TensorSpec, Trainer,
        Var, Vars, export, predict,
    };
}
