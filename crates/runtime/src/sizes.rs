//! Binds a model's open axes to numbers.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::fmt::Write;
use core::ops::RangeInclusive;

use bitgrad_ir::Printable;

use crate::format::{OpenAxis, Size, Sizes};
use crate::{Error, ErrorKind, HAS_OPEN_SIZES, Model, if_open};

impl Model {
    /// The names of the axes that the model leaves open, apart from the batch's.
    pub fn open_axes(&self) -> impl Iterator<Item = &str> {
        if_open(&self.loaded.description.axes).iter().map(|axis| &*axis.name)
    }

    /// The size that [`with_sizes`](Self::with_sizes) has given an open axis.
    pub fn axis_size(&self, axis: &str) -> Option<usize> {
        self.ports.axes.get(self.open_axes().position(|name| name == axis)?).copied()
    }

    /// The sizes of an open axis that the model was exported for. It ends at `usize::MAX` if there is
    /// no limit. The model may refuse sizes within it too, such as those that it cannot halve.
    pub fn axis_range(&self, axis: &str) -> Option<RangeInclusive<usize>> {
        let axis = if_open(&self.loaded.description.axes).iter().find(|own| own.name == axis)?;
        Some(axis.least..=if axis.most == 0 { usize::MAX } else { axis.most })
    }

    /// The same model with a size for each [open axis](Self::open_axes), from which runners can be
    /// made. An axis that has a size already may be left out.
    ///
    /// It shares this model's file, and its runners share their prepared weights with all others.
    ///
    /// ```no_run
    /// # fn main() -> Result<(), bitgrad_runtime::Error> {
    /// let model = bitgrad_runtime::Model::load("unet.bnn")?;
    /// let mut small = model.with_sizes(&[("height", 96), ("width", 128)])?.runner(1)?;
    /// let mut large = model.with_sizes(&[("height", 480), ("width", 640)])?.runner(1)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If an axis is unknown or left without a size, or the model does not run at these sizes.
    pub fn with_sizes(&self, sizes: &[(&str, usize)]) -> Result<Self, Error> {
        let mut axes: Vec<_> = self.open_axes().map(|name| self.axis_size(name)).collect();
        for &(name, size) in sizes {
            let unknown = || {
                let names = self.listed(&[]);
                let known = if names.is_empty() { "none" } else { &names };
                let message = format_args!("the model has no open axis {name:?}; it has {known}");
                Error::new(ErrorKind::Usage, message)
            };
            axes[self.open_axes().position(|axis| axis == name).ok_or_else(unknown)?] = Some(size);
        }
        self.at(axes.into_iter().collect::<Option<_>>().ok_or_else(|| self.needs_sizes())?)
    }

    /// [`with_sizes`](Self::with_sizes), read off the shape of one sample of each input.
    ///
    /// # Errors
    /// If the shapes do not fit the inputs or each other, or the model does not run at these sizes.
    pub fn with_input_shapes(&self, shapes: &[&[usize]]) -> Result<Self, Error> {
        let inputs = &self.loaded.description.inputs;
        require!(Usage: shapes.len() == inputs.len(), "the model takes {} inputs, not {}", inputs.len(), shapes.len());
        let mut axes = vec![None; self.loaded.description.axes.len()];
        for (input, &shape) in inputs.iter().zip(shapes) {
            let name = &input.name;
            require!(Shape: input.shape.len() == shape.len(), "a sample of {name:?} has {} axes, but was given as {shape:?}", input.shape.len());
            for (&wanted, &size) in input.shape.iter().zip(shape) {
                let wanted = match wanted {
                    Size::Fixed(wanted) => wanted,
                    Size::Open(symbol) => *axes[symbol - 1].get_or_insert(size),
                };
                require!(Shape: size == wanted, "a sample of {name:?} was given as {shape:?}, with {size} where it must have {wanted}");
            }
        }
        self.at(axes.into_iter().collect::<Option<_>>().ok_or_else(|| self.needs_sizes())?)
    }

    pub(crate) fn at(&self, axes: Vec<usize>) -> Result<Self, Error> {
        if !HAS_OPEN_SIZES || axes == self.ports.axes {
            return Ok(self.clone());
        }
        let bind = || {
            let pairs = || self.loaded.description.axes.iter().zip(&axes);
            for (OpenAxis { name, least, multiple, .. }, size) in pairs() {
                require!(Shape: size.is_multiple_of(*multiple), "{name:?} must be a multiple of {multiple}");
                require!(Shape: size >= least, "{name:?} must be at least {least}");
            }
            // An op that does not fit says more, so it comes first.
            let bound = self.bound_to(&axes)?;
            for (OpenAxis { name, most, .. }, size) in pairs() {
                require!(Shape: size <= most || *most == 0, "{name:?} must be at most {most}, {}", self.why_limited(name));
            }
            Ok(bound)
        };
        bind().map_err(|error| {
            error.context(format_args!("the model does not run at {}", self.listed(&axes)))
        })
    }

    /// The model as it is if its axes have sizes, and else at those that its file suggests.
    pub(crate) fn at_example_sizes(&self) -> Result<Self, Error> {
        if self.has_sizes() {
            Ok(self.clone())
        } else {
            self.at(self.loaded.description.examples())
        }
    }

    /// The value of each of the file's symbols.
    pub(crate) fn sizes(&self, batch: usize) -> Result<Sizes, Error> {
        if !self.has_sizes() {
            return Err(self.needs_sizes());
        }
        Ok(Sizes::new(batch, &self.ports.axes, &self.loaded.description.terms))
    }

    pub(crate) fn has_sizes(&self) -> bool {
        !HAS_OPEN_SIZES || self.ports.axes.len() == self.loaded.description.axes.len()
    }

    fn why_limited(&self, name: &str) -> String {
        match self.loaded.description.size_reads.iter().find(|(axis, _)| axis == name) {
            None => "where the range ends that the model was exported for".into(),
            Some((_, place)) => format!(
                "where export's traces end; {} lets the model's code branch on it, so export a \
                 longer range with `Network::with_axis_range`",
                Printable(place)
            ),
        }
    }

    fn needs_sizes(&self) -> Error {
        let names = self.listed(&[]);
        let message =
            format_args!("the model leaves {names} open; give each a size with `with_sizes`");
        Error::new(ErrorKind::Usage, message)
    }

    /// The open axes, each with its size if it has one.
    fn listed(&self, sizes: &[usize]) -> String {
        let mut list = String::new();
        for (position, name) in self.open_axes().enumerate() {
            // A string takes any text.
            let _ = write!(list, "{}{name:?}", if position == 0 { "" } else { ", " });
            let _ = sizes.get(position).map(|size| write!(list, " {size}"));
        }
        list
    }
}
