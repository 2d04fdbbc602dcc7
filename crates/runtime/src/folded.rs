//! What every device runs: a model's graph at one batch size, once the ops on constants have run.

use alloc::vec;
use alloc::vec::Vec;

use bitgrad_cpu::{Buffer, Cpu, Encoded, Kernel, SharedBuffer};
use bitgrad_ir::{ALIGNMENT, Graph, passes};

use crate::format::Sizes;
use crate::limits::Budget;
use crate::{Error, Model, cost, if_open};

/// A constant of up to this size stays in the first-level cache and is read again and again. There,
/// a vector that straddles two lines takes twice as long, and a file aligns only to 4 bytes.
const REALIGNED_BYTES: usize = 16 << 10;

/// The values of a graph's inputs. The model's own and its state's come first, and have none.
pub struct Constants(Vec<Option<Constant>>);

enum Constant {
    /// The model's constant at this position, read where it lies. Only products read one that is
    /// encoded.
    OfModel(usize, Option<Encoded>),
    Owned(SharedBuffer),
}

impl Constant {
    fn bytes<'a>(&'a self, model: &'a Model) -> &'a [u8] {
        match self {
            Self::OfModel(position, _) => model.stored(*position),
            Self::Owned(bytes) => bytes,
        }
    }

    fn encoded(&self) -> Option<Encoded> {
        match self {
            Self::OfModel(_, encoded) => *encoded,
            Self::Owned(_) => None,
        }
    }
}

impl Constants {
    /// The model's constants, each in a form that the kernels of its unfused `graph` can read.
    pub(crate) fn new(
        model: &Model,
        graph: &Graph,
        sizes: &Sizes,
        cpu: Cpu,
        memory: &mut Budget,
    ) -> Result<Self, Error> {
        let mut plain_uses = graph.use_counts();
        for node in graph.nodes().iter().filter(|node| Encoded::suits(cpu, graph, node)) {
            plain_uses[node.operands[1].index()] -= 1;
        }
        let mut constants = vec![];
        constants.resize_with(model.loaded.description.varying(), || None);
        let values = &graph.inputs()[constants.len()..];
        for (position, constant) in model.loaded.description.constants.iter().enumerate() {
            let (value, bytes) = (values[position], model.stored(position));
            let encoded = constant.encoded(graph.type_of(value));
            let alignment = (constant.dtype.bits() / 8).max(4);
            let stays = match encoded {
                Some(_) => cpu.is_compact() && plain_uses[value.index()] == 0,
                None if !bytes.as_ptr().addr().is_multiple_of(alignment) => false,
                None => cpu.is_compact() || !(ALIGNMENT..=REALIGNED_BYTES).contains(&bytes.len()),
            };
            constants.push(Some(if stays {
                Constant::OfModel(position, encoded)
            } else {
                Constant::Owned(constant.expand(bytes, memory)?.shared())
            }));
        }
        for value in if_open(&model.loaded.description.size_values) {
            // The graph's types have shown that the size fits.
            let (size, ty) =
                (sizes.get(value.size)? as i32, graph.type_of(graph.inputs()[constants.len()]));
            memory.spend(ty.bytes() as u64)?;
            let (mut bytes, first) =
                (Buffer::zeroed(ty.bytes())?, if value.rank == 0 { size } else { 0 });
            let numbers = bytes.as_chunks_mut().0.iter_mut().zip(first..=i32::MAX);
            numbers.for_each(|(place, number)| *place = number.to_le_bytes());
            constants.push(Some(Constant::Owned(bytes.shared())));
        }
        Ok(Self(constants))
    }

    /// Runs the ops of the model's `graph` that read constants alone. The exporter leaves them
    /// where their results would take more of the file than they do.
    pub(crate) fn fold(
        &mut self,
        model: &Model,
        graph: &mut Graph,
        cpu: Cpu,
        memory: &mut Budget,
    ) -> Result<(), Error> {
        passes::fold_constants(graph, &mut self.0, |graph, node, operands| {
            if operands.iter().any(|operand| operand.encoded().is_some()) {
                return Ok(None);
            }
            memory.spend(cost::of_preparing(cpu, graph, node))?;
            let kernel = Kernel::new(cpu, &node.op, &graph.types_of(&node.operands), &[])?;
            memory.spend(cost::of_evaluating(graph, node, &kernel))?;
            let operands: Vec<_> = operands.iter().map(|operand| operand.bytes(model)).collect();
            let results = kernel.evaluate(&operands)?;
            Ok::<_, Error>(Some(
                results.into_iter().map(|it| Constant::Owned(it.shared())).collect(),
            ))
        })
    }

    /// The form of the graph's input at this position, if it is not its type's own.
    pub(crate) fn encoded(&self, position: usize) -> Option<Encoded> {
        self.0[position].as_ref()?.encoded()
    }

    /// The bytes of the graph's input at this position, unless it is one of the model's.
    pub fn get<'a>(&'a self, model: &'a Model, position: usize) -> Option<&'a [u8]> {
        self.0[position].as_ref().map(|constant| constant.bytes(model))
    }
}
