//! The `.bnn` format, which `docs/formats.md` specifies.
//!
//! A file holds plain, unfused ops. The passes run when it is loaded, so old files gain from new
//! kernels, and the format knows nothing of either.

mod checksum;
mod constant;
mod container;
mod ops;
mod scan;
mod wire;

use alloc::collections::BinaryHeap;
use alloc::string::String;
use alloc::vec::Vec;

use bitgrad_ir::{DType, MAX_RANK};

pub use constant::{Constant, Encoding};
#[cfg(feature = "std")]
pub(crate) use container::HEADER_BYTES;
pub use container::{DATA_ALIGNMENT, VERSION, read, seal, write};
pub(crate) use container::{claimed_length, read_within};
pub(crate) use ops::decode;
pub use ops::{Tag, encode};

use crate::Error;
use crate::error::damaged;
use wire::record;

/// A whole number that is fixed, or a multiple of the batch size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Size {
    /// The same at every batch size.
    Fixed(usize),
    /// This many for each sample.
    PerSample(usize),
}

impl Size {
    pub(crate) fn at(self, batch: usize) -> Result<usize, Error> {
        match self {
            Self::Fixed(size) => Ok(size),
            Self::PerSample(size) => {
                size.checked_mul(batch).ok_or_else(|| damaged("a size overflows"))
            }
        }
    }
}

record! {
    /// A model, apart from its constants' values.
    ///
    /// Values are numbered in order: the inputs, the constants, and then each node's results.
    #[derive(Default)]
    pub struct Description {
        /// The only batch size that it runs at, or 0 for any.
        pub fixed_batch: usize,
        /// The user's keys and values.
        pub metadata: Vec<(String, String)>,
        /// What it takes.
        pub inputs: Vec<Input>,
        /// Weights, and whatever else was known at export.
        pub constants: Vec<Constant>,
        /// The ops, each after those that it reads from.
        pub nodes: Vec<Node>,
        /// The name and value of each result.
        pub outputs: Vec<(String, usize)>,
        /// For summaries and error messages.
        pub layers: Vec<Layer>,
    }

    /// One input.
    pub struct Input {
        /// Its name.
        pub name: String,
        /// The type of its elements.
        pub dtype: DType,
        /// The shape of one sample.
        pub shape: Vec<usize>,
    }

    /// One op.
    pub struct Node {
        /// Which op.
        pub tag: usize,
        /// Its settings.
        pub attributes: Vec<Size>,
        /// The values that it reads.
        pub operands: Vec<usize>,
        /// The position of its layer.
        pub layer: usize,
    }

    /// One row of a summary.
    #[derive(Default)]
    pub struct Layer {
        /// Its path.
        pub name: String,
        /// The shape of one sample's output.
        pub output: Vec<usize>,
        /// The elements of its variables before export.
        pub parameters: u64,
        /// How many of them were trained.
        pub trainable: u64,
        /// Its convolutions and dense products.
        pub products: Vec<Product>,
    }

    /// The work of one product.
    pub struct Product {
        /// The width of its input.
        pub input_bits: u64,
        /// The width of its weights.
        pub weight_bits: u64,
        /// Multiply-accumulates for one sample.
        pub macs: u64,
        /// Why it does not run packed; empty if it does.
        pub remark: String,
    }
}

impl Description {
    fn check(&self) -> Result<(), Error> {
        check_distinct("inputs", self.inputs.iter().map(|input| &*input.name).collect())?;
        check_distinct("outputs", self.outputs.iter().map(|(name, _)| &**name).collect())?;
        check_distinct("keys", self.metadata.iter().map(|(key, _)| &**key).collect())?;
        self.layers.iter().try_for_each(Layer::check)
    }
}

fn check_distinct(what: &str, names: Vec<&str>) -> Result<(), Error> {
    // A general sort would add kilobytes to every program.
    let mut names = BinaryHeap::from(names);
    while let Some(name) = names.pop() {
        if names.peek() == Some(&name) {
            return Err(damaged(format_args!("two {what} are named {name:?}")));
        }
    }
    Ok(())
}

impl Layer {
    /// A summary has a column for each width, and prints the shape.
    fn check(&self) -> Result<(), Error> {
        let width = |product: &Product| product.input_bits.max(product.weight_bits);
        let fits = self.output.len() <= MAX_RANK
            && self.products.iter().all(|product| width(product) <= 64);
        require!(Format: fits, "the model is damaged: the layer {:?} has an impossible shape or width", self.name);
        Ok(())
    }
}
