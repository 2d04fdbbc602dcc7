//! Which sizes a user's code has seen, while a model is captured for export with open sizes.
//!
//! Such code may do anything with a number, so export must trace each size that it can see.
//! [`Tensor::shape`], [`Tensor::dim`] and [`Tensor::size`] therefore note their calls. The library,
//! whose ops and layers mean the same at all sizes, reads through [`Extents`], which notes nothing.
//! Each crate's `clippy.toml` holds it to that.

use std::sync::{Mutex, PoisonError};

use bitgrad_ir::Origin;

use crate::{Axis, Tensor};

/// One look at a tensor's sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SizeRead {
    /// The method of [`Tensor`] that gave them.
    pub method: &'static str,
    /// Where it was called.
    pub origin: Origin,
    /// What it gave away.
    pub sizes: Vec<usize>,
}

/// Those of one capture, in order.
#[derive(Default)]
pub(crate) struct SizeReads(Mutex<Vec<SizeRead>>);

impl SizeReads {
    pub fn take(&self) -> Vec<SizeRead> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Tensor {
    /// Notes that the caller of `method` gets to know these sizes.
    #[track_caller]
    pub(crate) fn reveal(&self, method: &'static str, sizes: &[usize]) {
        if let Some(session) = &self.session
            && let Some(SizeReads(reads)) = session.size_reads.get()
        {
            let read = SizeRead { method, origin: session.own_origin(), sizes: sizes.into() };
            reads.lock().unwrap_or_else(PoisonError::into_inner).push(read);
        }
    }

    /// Whether its sizes stand for others, as they do in an export with open axes.
    pub(crate) fn has_open_sizes(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.has_open_sizes())
    }

    pub(crate) fn dims(&self) -> &[usize] {
        &self.ty.shape
    }

    #[track_caller]
    pub(crate) fn extent(&self, axis: impl Axis) -> usize {
        match axis.resolve(self.rank()) {
            Ok(axis) => self.ty.shape[axis],
            Err(error) => crate::apply::fail(&[self], error.context("dim")).ty.shape.columns(),
        }
    }

    pub(crate) fn elements(&self) -> usize {
        self.ty.shape.elements()
    }
}

/// A tensor's sizes, for code that has no branch on a rare one.
#[doc(hidden)]
pub trait Extents {
    /// [`Tensor::shape`].
    fn dims(&self) -> &[usize];

    /// [`Tensor::dim`].
    #[track_caller]
    fn extent(&self, axis: impl Axis) -> usize;

    /// [`Tensor::size`].
    fn elements(&self) -> usize;
}

impl Extents for Tensor {
    fn dims(&self) -> &[usize] {
        Self::dims(self)
    }

    fn extent(&self, axis: impl Axis) -> usize {
        Self::extent(self, axis)
    }

    fn elements(&self) -> usize {
        Self::elements(self)
    }
}
