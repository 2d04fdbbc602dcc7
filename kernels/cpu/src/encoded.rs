//! Weights as a file holds them, which the compact kernels read without expanding them.

use bitgrad_ir::{Graph, Node, Product, ProductKind, Type};

use crate::{Cpu, Isa};

/// A palette of values, each in whole bytes, and then a field for each element. The fields run on
/// from row to row, lowest bit first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoded {
    /// 0 if the fields are the elements themselves, and not positions in a palette.
    pub palette_bytes: usize,
    /// At most 16, unless the fields are the elements.
    pub field_bits: usize,
}

impl Encoded {
    /// Whether the node's kernel can take its second operand in this form.
    pub fn suits(cpu: Cpu, graph: &Graph, node: &Node) -> bool {
        let is_plain = |product: Product| {
            let mut types = product.factors.iter().chain([&product.sums]);
            product.kind != ProductKind::WeightGrad
                && types.all(|ty| ty.bytes() > 0 && ty.dtype.bits() <= 32)
        };
        cpu.is_compact()
            && cpu.isa() != Isa::Reference
            && Product::of_node(graph, node).is_some_and(is_plain)
    }

    /// The bytes that a value of this type takes.
    pub fn bytes(self, ty: &Type) -> usize {
        let bits = ty.shape.elements() as u64 * self.field_bits as u64;
        self.palette_bytes + bits.div_ceil(8) as usize
    }
}
