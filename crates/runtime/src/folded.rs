//! What every device runs: a model's graph at one batch size, once the ops on constants have run.

use alloc::vec;
use alloc::vec::Vec;

use bitgrad_cpu::{Buffer, Cpu, Kernel};
use bitgrad_ir::{ALIGNMENT, Graph, passes};

use crate::limits::Budget;
use crate::{Error, Model, cost};

/// A constant of up to this size stays in the first-level cache and is read again and again. There,
/// a vector that straddles two lines takes twice as long, and a file aligns only to 4 bytes.
const REALIGNED_BYTES: usize = 16 << 10;

/// The values of a folded graph's inputs. The model's own come first, and have none.
pub struct Constants(Vec<Option<Constant>>);

enum Constant {
    /// The model's constant at this position, read where it lies.
    OfModel(usize),
    Owned(Buffer),
}

impl Constant {
    fn bytes<'a>(&'a self, model: &'a Model) -> &'a [u8] {
        match self {
            Self::OfModel(position) => model.constant(*position),
            Self::Owned(bytes) => bytes,
        }
    }
}

impl Constants {
    /// Runs the ops of the model's `graph` that read constants alone. The exporter leaves them
    /// where their results would take more of the file than they do.
    pub(crate) fn fold(
        model: &Model,
        graph: &mut Graph,
        cpu: Cpu,
        memory: &mut Budget,
    ) -> Result<Self, Error> {
        let mut constants = vec![];
        constants.resize_with(model.inputs().len(), || None);
        for position in 0..model.0.description.constants.len() {
            let bytes = model.constant(position);
            let pays = !cpu.is_compact() && (ALIGNMENT..=REALIGNED_BYTES).contains(&bytes.len());
            constants.push(Some(if pays {
                memory.spend(bytes.len() as u64)?;
                Constant::Owned(Buffer::copy_of(bytes)?)
            } else {
                Constant::OfModel(position)
            }));
        }
        passes::fold_constants(graph, &mut constants, |graph, node, operands| {
            memory.spend(cost::of_preparing(graph, node))?;
            let kernel = Kernel::new(cpu, &node.op, &graph.types_of(&node.operands), &[])?;
            memory.spend(cost::of_evaluating(graph, node, &kernel))?;
            let operands: Vec<_> = operands.iter().map(|operand| operand.bytes(model)).collect();
            let results = kernel.evaluate(&operands)?;
            Ok::<_, Error>(Some(results.into_iter().map(Constant::Owned).collect()))
        })?;
        Ok(Self(constants))
    }

    /// The bytes of the graph's input at this position, unless it is one of the model's.
    pub fn get<'a>(&'a self, model: &'a Model, position: usize) -> Option<&'a [u8]> {
        self.0[position].as_ref().map(|constant| constant.bytes(model))
    }
}
