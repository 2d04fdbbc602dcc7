//! The `.bnn` format, which `docs/formats.md` specifies.
//!
//! A file holds plain, unfused ops. The passes run when it is loaded, so old files gain from new
//! kernels, and the format knows nothing of either.

mod checksum;
mod constant;
mod container;
mod ops;
mod scan;
mod sections;
mod sizes;
mod version_1;
mod wire;

use alloc::collections::BinaryHeap;
use alloc::string::String;
use alloc::vec::Vec;

use bitgrad_ir::{DType, MAX_RANK};

pub(crate) use checksum::crc32;
pub use constant::{Constant, Encoding};
#[cfg(feature = "std")]
pub(crate) use container::HEADER_BYTES;
pub use container::{DATA_ALIGNMENT, VERSION, head, read, seal, write};
pub(crate) use container::{checksum_of, claimed_length, read_within};
pub use ops::{Tag, decode, encode};
pub use sections::SECTIONS;
pub use sizes::{OpenAxis, Operator, Size, SizeValue, Sizes, Term};

use crate::error::damaged;
use crate::{Error, HAS_OPEN_SIZES, if_open};
use wire::record;

/// The most axes that a model may leave open, beside the batch's.
pub const MAX_OPEN_AXES: usize = 32;

/// A model, apart from its constants' values.
///
/// Values are numbered in order: the inputs, the states, the caches, the constants, the size values,
/// and then each node's results.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    /// The only batch size that it runs at, or 0 for any.
    pub fixed_batch: usize,
    /// The user's keys and values.
    pub metadata: Vec<(String, String)>,
    /// The axes whose sizes are left open, beside the batch's.
    pub axes: Vec<OpenAxis>,
    /// The axes whose ranges end where export's traces did, each with the code that reads its size.
    pub size_reads: Vec<(String, String)>,
    /// The sizes that follow from those axes.
    pub terms: Vec<Term>,
    /// What it takes.
    pub inputs: Vec<Input>,
    /// What each run replaces for the next.
    pub states: Vec<State>,
    /// What each run adds to.
    pub caches: Vec<Cache>,
    /// Weights, and whatever else was known at export.
    pub constants: Vec<Constant>,
    /// The constants that follow the sizes.
    pub size_values: Vec<SizeValue>,
    /// The ops, each after those that it reads from.
    pub nodes: Vec<Node>,
    /// The name and value of each result.
    pub outputs: Vec<(String, usize)>,
    /// The shape of one sample of each result, if the model has open axes.
    pub output_shapes: Vec<Vec<Size>>,
    /// For summaries and error messages.
    pub layers: Vec<Layer>,
}

record! {
    /// One input.
    pub struct Input {
        /// Its name.
        pub name: String,
        /// The type of its elements.
        pub dtype: DType,
        /// The shape of one sample. Each size is fixed, or an open axis.
        pub shape: Vec<Size>,
    }

    /// A value that each run hands on to the next.
    pub struct State {
        /// Its name, for errors.
        pub name: String,
        /// The type of its elements.
        pub dtype: DType,
        /// Its whole shape.
        pub shape: Vec<Size>,
        /// The value that it starts as, which follows from constants alone.
        pub initial: usize,
        /// The value that it is in the next run.
        pub next: usize,
    }

    /// The rows that all runs so far have given. It is two values: all of it, and its length.
    pub struct Cache {
        /// Its name, for errors.
        pub name: String,
        /// The type of its elements.
        pub dtype: DType,
        /// Its whole shape, with the capacity along its axis.
        pub shape: Vec<Size>,
        /// The axis along which it grows.
        pub axis: usize,
        /// The value that each run adds.
        pub rows: usize,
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
        pub output: Vec<Size>,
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
        /// Multiply-accumulates, which one sample takes `repeats` times.
        pub macs: u64,
        /// The factor of its work that follows the open axes.
        pub repeats: Size,
        /// Why it does not run packed; empty if it does.
        pub remark: String,
    }
}

impl Description {
    /// How many values change from run to run: the inputs, and those of the states and caches.
    pub fn varying(&self) -> usize {
        self.inputs.len() + if_open(&self.states).len() + 2 * if_open(&self.caches).len()
    }

    /// Whether a run leaves anything for the next.
    pub fn has_state(&self) -> bool {
        self.varying() > self.inputs.len()
    }

    /// Every size that it holds.
    pub fn sizes_mut(&mut self) -> impl Iterator<Item = &mut Size> {
        let lists = (self.inputs.iter_mut().map(|input| &mut input.shape))
            .chain(self.states.iter_mut().map(|state| &mut state.shape))
            .chain(self.caches.iter_mut().map(|cache| &mut cache.shape))
            .chain(self.nodes.iter_mut().map(|node| &mut node.attributes))
            .chain(&mut self.output_shapes);
        let of_layers = self.layers.iter_mut().flat_map(|Layer { output, products, .. }| {
            output.iter_mut().chain(products.iter_mut().map(|product| &mut product.repeats))
        });
        (lists.flatten().chain(of_layers))
            .chain(self.terms.iter_mut().flat_map(|term| [&mut term.left, &mut term.right]))
            .chain(self.size_values.iter_mut().map(|value| &mut value.size))
    }

    pub(crate) fn examples(&self) -> Vec<usize> {
        if_open(&self.axes).iter().map(|axis| axis.example).collect()
    }

    fn check(&self) -> Result<(), Error> {
        let is_valid = |size: &Size| match *size {
            Size::Fixed(_) => true,
            Size::Open(symbol) => (1..=self.axes.len()).contains(&symbol),
        };
        let fits = self.axes.len() <= MAX_OPEN_AXES
            && if_open(&self.axes).iter().all(|axis| axis.least > 0 && axis.multiple > 0)
            && self.inputs.iter().all(|input| input.shape.iter().all(is_valid))
            && if_open(&self.size_values).iter().all(|value| value.rank <= 1);
        require!(Format: fits, "the model is damaged: it has impossible open sizes");
        if HAS_OPEN_SIZES {
            check_distinct("axes", self.axes.iter().map(|axis| &*axis.name).collect())?;
        }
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
