//! Moving whole samples between tensors. Unlike the ops, which panic outside a step, these return
//! errors.

use std::cell::Cell;

use bitgrad_autograd::{DType, Device, Error, ErrorKind, Result, Tensor, internal};
use bitgrad_ir::Type;

thread_local! {
    /// Where the batch that this thread is making will go. A user's `Dataset` could not pass that on.
    static DESTINATION: Cell<Option<Device>> = const { Cell::new(None) };
}

/// Runs `make`, and builds its tensors where `device` takes them from fastest.
pub(crate) fn bound_for<T>(device: Option<Device>, make: impl FnOnce() -> T) -> T {
    struct Restore(Option<Device>);

    impl Drop for Restore {
        fn drop(&mut self) {
            DESTINATION.set(self.0);
        }
    }

    let _outer = Restore(DESTINATION.replace(device));
    make()
}

/// The tensor whose bytes, zero at first, `fill` writes.
pub(crate) fn build(
    dtype: DType,
    shape: &[usize],
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    internal::bound_for(destination(), Type::new(dtype, shape)?, |bytes, are_zero| {
        if !are_zero {
            bytes.fill(0);
        }
        fill(bytes)
    })
}

/// [`build`], for a `fill` that writes every byte.
pub(crate) fn build_whole(
    dtype: DType,
    shape: &[usize],
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    internal::bound_for(destination(), Type::new(dtype, shape)?, |bytes, _| fill(bytes))
}

fn destination() -> Device {
    DESTINATION.get().unwrap_or_else(Device::cpu)
}

/// The bytes of a tensor whose elements are whole bytes.
pub(crate) fn bytes(tensor: &Tensor) -> Result<&[u8]> {
    if internal::type_of(tensor).is_packed() {
        let message = format!("a dataset cannot hold {} tensors; cast them to u8", tensor.dtype());
        return Err(Error::new(ErrorKind::DType, message));
    }
    internal::bytes(tensor).ok_or_else(|| {
        Error::new(ErrorKind::Usage, "a tensor from inside a step cannot be part of a dataset")
    })
}

/// The bytes that a part of `tensor` with this shape takes.
pub(crate) fn span(tensor: &Tensor, shape: &[usize]) -> usize {
    shape.iter().product::<usize>() * (tensor.dtype().bits() / 8)
}

/// Fails unless every tensor has `len` rows.
pub(crate) fn check_len(tensors: &[Tensor], len: usize) -> Result<()> {
    if tensors.iter().all(|tensor| tensor.shape().first() == Some(&len)) {
        return Ok(());
    }
    let message = format!("each of {:?} must have {len} samples on its first axis", types(tensors));
    Err(Error::new(ErrorKind::Shape, message))
}

pub(crate) fn check_index(index: usize, len: usize, what: &str) -> Result<()> {
    if index < len {
        return Ok(());
    }
    Err(Error::new(ErrorKind::OutOfRange, format!("{what} {index} is out of the range 0..{len}")))
}

/// The rows at these indices of the first axis.
pub(crate) fn gather(tensor: &Tensor, indices: &[usize]) -> Result<Tensor> {
    copy_rows(tensor, indices, &[&[indices.len()], &tensor.shape()[1..]].concat())
}

/// One row of each tensor, without the first axis.
pub(crate) fn sample(tensors: &[Tensor], index: usize) -> Result<Vec<Tensor>> {
    tensors.iter().map(|tensor| copy_rows(tensor, &[index], &tensor.shape()[1..])).collect()
}

fn copy_rows(tensor: &Tensor, indices: &[usize], shape: &[usize]) -> Result<Tensor> {
    let (from, size) = (bytes(tensor)?, span(tensor, &tensor.shape()[1..]));
    build_whole(tensor.dtype(), shape, |to| {
        for (row, &index) in indices.iter().enumerate() {
            check_index(index, tensor.shape()[0], "sample")?;
            to[row * size..][..size].copy_from_slice(&from[index * size..][..size]);
        }
        Ok(())
    })
}

/// Joins samples into a batch. `indices` names them in errors.
pub(crate) fn stack(samples: &[Vec<Tensor>], indices: &[usize]) -> Result<Vec<Tensor>> {
    let Some(first) = samples.first() else { return Ok(Vec::new()) };
    let expected = types(first);
    if let Some(odd) = samples.iter().position(|sample| types(sample) != expected) {
        let message = format!(
            "sample {} is {:?}, but sample {} of the same batch is {expected:?}",
            indices[odd],
            types(&samples[odd]),
            indices[0]
        );
        return Err(Error::new(ErrorKind::Shape, message));
    }
    let join = |(part, ty): (usize, &Type)| {
        build_whole(ty.dtype, &[&[samples.len()], &*ty.shape].concat(), |to| {
            for (row, sample) in samples.iter().enumerate() {
                let from = bytes(&sample[part])?;
                to[row * from.len()..][..from.len()].copy_from_slice(from);
            }
            Ok(())
        })
    };
    expected.iter().enumerate().map(join).collect()
}

/// The tensors as the array that a user's closure destructures.
pub(crate) fn as_array<const N: usize>(tensors: &[Tensor]) -> Result<&[Tensor; N]> {
    tensors.try_into().map_err(|_| {
        let message = format!("the map takes {N} tensors, but the data has {:?}", types(tensors));
        Error::new(ErrorKind::Shape, message)
    })
}

pub(crate) fn types(tensors: &[Tensor]) -> Vec<Type> {
    tensors.iter().map(internal::type_of).collect()
}
