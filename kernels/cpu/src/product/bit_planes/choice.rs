//! Which products run as bit planes. Times are counted in multiply-accumulates (MACs) of the
//! integer family, and were fitted on a Zen 5.

use bitgrad_ir::{DType, Product, ProductKind, WORD_BITS};

use super::decomposition::Decomposition;
use crate::routine::Request;
use crate::{Cpu, Extension, Isa};

/// With at most [`MAX_PRODUCTS`], this keeps the sums of a pass below 2^22, and totals within `i32`.
const MAX_DEPTH: usize = 1 << 20;
const MAX_PRODUCTS: usize = 8;

/// What a pass costs for each sum, beyond its MACs.
const PASS: f32 = 48.0;

/// Gathering patches costs as much as this many columns, so fewer are no faster.
const LEAST_COLUMNS: usize = 48;

/// It costs this many more if the taps of a patch do not end on words.
const UNALIGNED_COLUMNS: usize = 96;

/// Splitting and packing weights that are not constant costs as much as this many rows.
const PACKING_ROWS: f32 = 32.0;

/// Fewer rows wait for the weights, which the planes make larger, or read more than once.
const FEW_ROWS: usize = 4;
const FEW_ROWS_SLOWDOWN: f32 = 3.0;

/// Whether bit planes can run a product, and are the fastest way to.
pub(in crate::product) fn pays(product: &Product, request: &Request) -> bool {
    let (dims, dtypes) = (&product.dims, product.dtypes());
    let is_plain = matches!(product.kind, ProductKind::Forward | ProductKind::Matmul { .. });
    if !is_plain || dims.groups > 1 || !dtypes.iter().all(|dtype| dtype.is_code()) {
        return false;
    }
    if dtypes == [DType::Bit; 2] {
        return true;
    }
    let planes = Decomposition::new(dtypes, dims.fill);
    dims.depth() <= MAX_DEPTH
        && planes.products() <= MAX_PRODUCTS
        && request.cpu.bit_planes.unwrap_or_else(|| is_faster(product, request, &planes))
}

fn is_faster(product: &Product, request: &Request, planes: &Decomposition) -> bool {
    let (dims, [rows, columns, depth]) = (&product.dims, product.gemm());
    let is_constant = request.constants[1].is_some() && product.matrices == 1;
    let mut macs = (planes.products() * depth) as f32 / binary_macs(request.cpu);
    if !is_constant {
        macs *= 1.0 + PACKING_ROWS / rows as f32;
    }
    if rows < FEW_ROWS {
        macs *= FEW_ROWS_SLOWDOWN;
    }
    let is_aligned = dims.taps() == 1 || dims.in_channels.is_multiple_of(WORD_BITS);
    let padded = columns.next_multiple_of(WORD_BITS).max(LEAST_COLUMNS) as f32;
    let gathering = if is_aligned { 0.0 } else { UNALIGNED_COLUMNS as f32 * macs };
    let row = padded * (macs + PASS * planes.passes.len() as f32) + gathering;
    row < columns.next_multiple_of(16) as f32 * depth as f32
}

/// The binary MACs that take as long as one of bytes. Those of NEON and SIMD128 are estimates, from
/// the instructions that each needs.
fn binary_macs(cpu: Cpu) -> f32 {
    match cpu.isa() {
        Isa::Avx2 | Isa::Avx512 => 5.0,
        Isa::Neon if cpu.has(Extension::Dotprod) => 3.5,
        Isa::Neon | Isa::Simd128 => 8.0,
        Isa::Portable | Isa::Reference => 20.0,
    }
}
