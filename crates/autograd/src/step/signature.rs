use std::fmt;

use crate::{DType, Error, ErrorKind, Result, Tensor};

/// What one input must look like. An axis given as `None` may have any size.
///
/// ```
/// # use bitgrad_autograd::*;
/// let features = TensorSpec::new(DType::F32, [None, Some(8)]);
/// assert_eq!(features, TensorSpec::batch_of(DType::F32, [8]));
/// assert_eq!(features.to_string(), "f32[None, 8]");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    name: Option<String>,
    dtype: DType,
    shape: Vec<Option<usize>>,
    axis_names: Vec<(usize, String)>,
}

impl TensorSpec {
    /// A dtype, and a size or `None` for each axis.
    pub fn new(dtype: DType, shape: impl AsRef<[Option<usize>]>) -> Self {
        Self { name: None, dtype, shape: shape.as_ref().to_vec(), axis_names: Vec::new() }
    }

    /// Any number of samples of one shape.
    pub fn batch_of(dtype: DType, sample: impl AsRef<[usize]>) -> Self {
        Self::new(
            dtype,
            [None].into_iter().chain(sample.as_ref().iter().copied().map(Some)).collect::<Vec<_>>(),
        )
    }

    /// Gives it a name, for errors and exported models.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Names an open axis for export. Axes of one name have one size, in all of a model's inputs.
    #[must_use]
    pub fn named_axis(mut self, axis: usize, name: impl Into<String>) -> Self {
        self.axis_names.retain(|(named, _)| *named != axis);
        self.axis_names.push((axis, name.into()));
        self.axis_names.sort();
        self
    }

    /// The axes that [`named_axis`](Self::named_axis) has named, in order.
    pub fn axis_names(&self) -> impl Iterator<Item = (usize, &str)> {
        self.axis_names.iter().map(|(axis, name)| (*axis, &**name))
    }

    /// Its name, if it has one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis, where it is fixed.
    pub fn shape(&self) -> &[Option<usize>] {
        &self.shape
    }

    pub(crate) fn check_all(specs: &[Self], batch: &[Tensor]) -> Result<()> {
        check_count(specs.len(), batch)?;
        specs
            .iter()
            .zip(batch)
            .enumerate()
            .try_for_each(|(position, (spec, input))| spec.check(position, input))
    }

    fn check(&self, position: usize, input: &Tensor) -> Result<()> {
        let sizes_fit = self
            .shape
            .iter()
            .zip(input.dims())
            .all(|(wanted, &size)| wanted.is_none_or(|wanted| wanted == size));
        let kind = match sizes_fit && self.shape.len() == input.rank() {
            true if self.dtype == input.dtype() => return Ok(()),
            true => ErrorKind::DType,
            false => ErrorKind::Shape,
        };
        let name =
            self.name.as_ref().map_or_else(|| position.to_string(), |name| format!("`{name}`"));
        Err(Error::new(kind, format!("input {name} must be {self}, but is {}", input.ty)))
    }
}

pub(super) fn check_count(wanted: usize, batch: &[Tensor]) -> Result<()> {
    if batch.len() == wanted {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Shape,
        format!("the batch has {} tensors, but must have {wanted}", batch.len()),
    ))
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self
            .shape
            .iter()
            .map(|size| size.map_or("None".into(), |size| size.to_string()))
            .collect();
        write!(f, "{}[{}]", self.dtype, sizes.join(", "))
    }
}
