//! To and from the arrays of `ndarray`.

use ndarray::{Array, ArrayView, ArrayViewD, Dimension};

use crate::{Element, Error, Result, Tensor};

impl Tensor {
    /// [`as_slice`](Self::as_slice), as a view for `ndarray` 0.17. It needs the feature `ndarray`.
    ///
    /// # Errors
    /// As for `as_slice`.
    pub fn as_array<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        Ok(ArrayView::from_shape(self.dims(), self.as_slice()?).expect("it fills its shape"))
    }
}

/// Takes over the memory of an array in row-major order, and copies any other. It fails beyond 8 axes.
impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = Error;

    fn try_from(array: Array<T, D>) -> Result<Self> {
        if !array.is_standard_layout() {
            return array.view().try_into();
        }
        let (shape, len) = (array.shape().to_vec(), array.len());
        // An array that was sliced in place still owns the rest.
        let (mut values, start) = array.into_raw_vec_and_offset();
        values.drain(..start.unwrap_or(0));
        values.truncate(len);
        Self::from_vec(values, shape)
    }
}

/// A copy. It fails beyond 8 axes.
impl<T: Element, D: Dimension> TryFrom<ArrayView<'_, T, D>> for Tensor {
    type Error = Error;

    fn try_from(view: ArrayView<'_, T, D>) -> Result<Self> {
        Self::filled(view.shape(), |values| match view.as_slice() {
            Some(slice) => values.copy_from_slice(slice),
            None => values.iter_mut().zip(&view).for_each(|(value, &own)| *value = own),
        })
    }
}
