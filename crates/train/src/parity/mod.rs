//! Checks that a step means the same however it runs, and that its gradients are right.
//!
//! Each check is a method of [`Parity`], leaves the step and its `Vars` as they were, and returns
//! an [`ErrorKind::Mismatch`] that names the first op that differs, its layer and line, and by how
//! much. They keep every intermediate value, so give them a small batch.
//!
//! ```
//! # use {bitgrad_autograd::*, bitgrad_train::parity::Parity};
//! let mut vars = Vars::new(Device::best(), 0);
//! let w = vars.scope("model").var("w", [3, 1]).initializer(Initializer::HeNormal).param();
//! let step = Step::new(|cx, [x, y]| {
//!     let loss = (x.matmul(&cx.read(&w)).relu() - y).square().mean(..);
//!     for (param, gradient) in cx.gradients(&loss, &[w.clone()]).iter() {
//!         cx.write(param, &(cx.read(param) - gradient * 0.1));
//!     }
//!     [loss]
//! });
//! let sample = [Tensor::random_normal([8, 3], 1), Tensor::ones([8, 1])];
//! step.check_graph_matches_eager(&vars, &sample)?;
//! step.check_gradients(&vars, &sample)?;
//! step.check_devices_agree(&vars, &sample, Device::cpu_with("reference")?)?;
//! # Ok::<(), Error>(())
//! ```

mod attention;
mod devices;
mod difference;
mod first_op;
mod gradients;
mod modes;
mod pinned;
mod values;

use bitgrad_autograd::internal::Origin;
use bitgrad_autograd::{Device, Error, ErrorKind, Result, Step, Tensor, Vars};

mod sealed {
    pub trait Sealed {}
}

/// The checks of a [`Step`], in either mode. See the [module](self) for an example.
///
/// If the step fails in the same way however it runs, each of them returns that error.
pub trait Parity: sealed::Sealed {
    /// Runs one batch eagerly and compiled, and compares the outputs, the metrics and every
    /// variable bit for bit.
    ///
    /// The compiled run uses the traces that the step has made so far, so it also finds a value
    /// that has changed since it was captured.
    ///
    /// # Errors
    /// If anything differs.
    fn check_graph_matches_eager(&self, vars: &Vars, batch: &[Tensor]) -> Result<()>;

    /// [`check_graph_matches_eager`](Self::check_graph_matches_eager) after each of several
    /// steps, each of which starts from the state that the one before it left.
    ///
    /// # Errors
    /// If anything differs, or there are no batches.
    fn check_graph_matches_eager_over(
        &self,
        vars: &Vars,
        batches: impl IntoIterator<Item = impl AsRef<[Tensor]>>,
    ) -> Result<()>;

    /// Compares each gradient that the step takes with finite differences, both in `f64`.
    ///
    /// Each parameter moves along a random direction, and the two slopes must agree to 1e-5 of the
    /// gradient's norm. While it moves, every choice stays as it was made: the side of a kink, the
    /// winner of a tie, a comparison. What is [detached](Tensor::detach) stays too, and a
    /// straight-through estimator follows its [surrogate](Tensor::with_surrogate).
    ///
    /// # Errors
    /// If a gradient differs, or the step takes none, or cannot be captured.
    fn check_gradients(&self, vars: &Vars, batch: &[Tensor]) -> Result<()>;

    /// Runs each op of the step on the device of `vars`, and on `other` with the same operands.
    ///
    /// Float products and sums may differ by what the order of their additions can explain. All
    /// else must be equal. Whole runs cannot be compared so, since a sign amplifies rounding.
    ///
    /// # Errors
    /// If an op differs.
    fn check_devices_agree(&self, vars: &Vars, batch: &[Tensor], other: Device) -> Result<()>;
}

impl<Mode> sealed::Sealed for Step<'_, Mode> {}

impl<Mode> Parity for Step<'_, Mode> {
    fn check_graph_matches_eager(&self, vars: &Vars, batch: &[Tensor]) -> Result<()> {
        self.check_graph_matches_eager_over(vars, [batch])
    }

    fn check_graph_matches_eager_over(
        &self,
        vars: &Vars,
        batches: impl IntoIterator<Item = impl AsRef<[Tensor]>>,
    ) -> Result<()> {
        modes::check(self, vars, batches)
    }

    fn check_gradients(&self, vars: &Vars, batch: &[Tensor]) -> Result<()> {
        gradients::check(self, vars, batch)
    }

    fn check_devices_agree(&self, vars: &Vars, batch: &[Tensor], other: Device) -> Result<()> {
        devices::check(self, vars, batch, other)
    }
}

/// [`Parity::check_gradients`] for a plain function, with respect to each of its float inputs.
/// Its result may have any shape.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_train::parity::check_gradients};
/// let cube = |x: &Tensor, factor: f32| {
///     custom_vjp([x], |[x]| (x.pow(3.0), [x.square()]), move |dy, [square]| [dy * square * factor])
/// };
/// let x = Tensor::from([1.0, -2.0]);
/// assert!(check_gradients(|[x]| cube(x, 3.0), [&x]).is_ok());
/// assert!(check_gradients(|[x]| cube(x, 2.0), [&x]).is_err());
/// ```
///
/// # Errors
/// If a gradient differs, no input is a float, or the function fails.
pub fn check_gradients<const N: usize>(
    function: impl Fn(&[Tensor; N]) -> Tensor + Send + Sync,
    inputs: [&Tensor; N],
) -> Result<()> {
    gradients::check_function(function, inputs)
}

fn mismatch(message: String, origin: Option<&Origin>) -> Error {
    origin.iter().fold(Error::new(ErrorKind::Mismatch, message), |error, at| at.blame(error))
}
