//! What a packed model holds and does, layer by layer.

mod table;

use std::collections::BTreeMap;

use bitgrad_autograd::Result;
use bitgrad_runtime::Model;
use bitgrad_runtime::internal::{at_example_sizes, description, executable, sizes};

/// A model's layers, sizes, work and kernels. `Display` prints it as a table.
///
/// It is read from the packed file, so its size is the file's, and it sees into nested models.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    layers: Vec<LayerSummary>,
    file_bytes: u64,
    sizes: Vec<(String, usize)>,
}

/// One row of a [`Summary`], or its total.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LayerSummary {
    name: String,
    output_shape: Vec<usize>,
    input_bits: Option<u32>,
    parameters: u64,
    trainable: u64,
    weights: BTreeMap<u32, u64>,
    bytes: u64,
    macs: BTreeMap<u32, u64>,
    kernels: Vec<&'static str>,
    why_not_packed: Option<String>,
}

impl LayerSummary {
    /// The layer's path, or an activation's name. Other ops outside any named layer share a row,
    /// which is called after them, except that each product and pool has its own.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The shape of one sample's output.
    pub fn output_shape(&self) -> &[usize] {
        &self.output_shape
    }

    /// The width of the input to its first product, if it has one.
    pub fn input_bits(&self) -> Option<u32> {
        self.input_bits
    }

    /// The elements of its variables, as Keras counts them.
    pub fn parameters(&self) -> u64 {
        self.parameters
    }

    /// How many of its [`parameters`](Self::parameters) are trained.
    pub fn trainable(&self) -> u64 {
        self.trainable
    }

    /// The values that the file stores, by bit width. BatchNorm folds into two for each channel.
    pub fn weights(&self) -> &BTreeMap<u32, u64> {
        &self.weights
    }

    /// The bytes that its [`weights`](Self::weights) take in the file.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Multiply-accumulates for one sample, by the width of the wider operand.
    pub fn macs(&self) -> &BTreeMap<u32, u64> {
        &self.macs
    }

    /// The kernels that run its products on this processor, at batch size 1. The names are for
    /// people, and may change.
    pub fn kernels(&self) -> &[&str] {
        &self.kernels
    }

    /// Why a product of its does not multiply codes by codes, on the binary or integer kernels.
    pub fn why_not_packed(&self) -> Option<&str> {
        self.why_not_packed.as_deref()
    }
}

impl Summary {
    /// The summary of a loaded model. For one that is being trained, see
    /// [`Exported::summary`](crate::Exported::summary).
    ///
    /// Shapes and work are those at the model's [`axis_sizes`](Self::axis_sizes).
    ///
    /// # Errors
    /// If there is not enough memory to prepare its kernels.
    pub fn of(model: &Model) -> Result<Self> {
        let model = &at_example_sizes(model)?;
        let (description, sizes) = (description(model), sizes(model, 1)?);
        let number = |size| sizes.value(size).unwrap_or(0);
        let mut layers = Vec::new();
        for layer in &description.layers {
            let mut macs = BTreeMap::new();
            layer.products.iter().for_each(|product| {
                let count = product.macs.saturating_mul(number(product.repeats));
                add(&mut macs, width(product.input_bits.max(product.weight_bits)), count)
            });
            layers.push(LayerSummary {
                name: layer.name.clone(),
                output_shape: layer.output.iter().map(|&size| number(size) as usize).collect(),
                input_bits: layer.products.first().map(|product| width(product.input_bits)),
                parameters: layer.parameters,
                trainable: layer.trainable,
                macs,
                why_not_packed: layer
                    .products
                    .iter()
                    .map(|product| product.remark.clone())
                    .find(|remark| !remark.is_empty()),
                ..LayerSummary::default()
            });
        }

        let mut unclaimed: Vec<_> = description.constants.iter().map(Some).collect();
        for node in &description.nodes {
            let positions =
                node.operands.iter().filter_map(|number| number.checked_sub(description.varying()));
            for constant in positions.filter_map(|position| unclaimed.get_mut(position)?.take()) {
                let (ty, layer) = (constant.ty()?, &mut layers[node.layer]);
                // A scalar is a number in a formula, such as the 0 of a ReLU, and not a weight.
                if ty.shape.rank() > 0 {
                    add(
                        &mut layer.weights,
                        constant.encoding.bits(ty.dtype) as u32,
                        ty.shape.elements() as u64,
                    );
                    layer.bytes += constant.encoding.bytes(ty) as u64;
                }
            }
        }

        let runner = model.runner(model.fixed_batch_size().unwrap_or(1))?;
        let executable = executable(&runner);
        for (position, node) in executable.plan().graph().nodes().iter().enumerate() {
            let kernels = &mut layers[node.tag as usize].kernels;
            if node.op.is_product() {
                kernels.push(executable.kernel_name(position));
            } else if let Some(body) = executable.body(position) {
                let nodes = body.plan().graph().nodes().iter().enumerate();
                let products = nodes.filter(|(_, node)| node.op.is_product());
                kernels.extend(products.map(|(position, _)| body.kernel_name(position)));
            }
        }
        let sized = |axis: &str| Some((axis.into(), model.axis_size(axis)?));
        let sizes = model.open_axes().filter_map(sized).collect();
        Ok(Self { layers, file_bytes: model.as_bytes().len() as u64, sizes })
    }

    /// The size of each open axis: what [`Model::with_sizes`] gave it, or else an example.
    pub fn axis_sizes(&self) -> &[(String, usize)] {
        &self.sizes
    }

    /// The rows, in the order in which they run.
    pub fn layers(&self) -> &[LayerSummary] {
        &self.layers
    }

    /// The sum of the rows' parameters, weights, bytes and work.
    pub fn total(&self) -> LayerSummary {
        let mut total = LayerSummary { name: "total".into(), ..LayerSummary::default() };
        for layer in &self.layers {
            total.parameters = total.parameters.saturating_add(layer.parameters);
            total.trainable = total.trainable.saturating_add(layer.trainable);
            total.bytes += layer.bytes;
            layer.weights.iter().for_each(|(&bits, &count)| add(&mut total.weights, bits, count));
            layer.macs.iter().for_each(|(&bits, &count)| add(&mut total.macs, bits, count));
        }
        total
    }

    /// The size of the `.bnn` file: the weights, and a description of a few bytes for each op.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes
    }
}

fn width(bits: u64) -> u32 {
    bits.try_into().unwrap_or(u32::MAX)
}

fn add(counts: &mut BTreeMap<u32, u64>, bits: u32, count: u64) {
    let total = counts.entry(bits).or_default();
    *total = total.saturating_add(count);
}
