//! Which nodes form a chain. `tests/kernels/graphs.rs` checks what chains compute.

use alloc::vec;

use bitgrad_ir::{Axis, Conv, DType, Fill, Graph, Op, Type, Window};

use super::find_chains;
use crate::Cpu;

/// Whether two depthwise convolutions of a large image run as one, given their vertical dilations.
fn are_chained(cpu: Cpu, dilations: [usize; 2]) -> bool {
    let (mut graph, float) = (Graph::default(), |dims: &[usize]| Type::new(DType::F32, dims));
    let mut x = graph.input(float(&[1, 256, 256, 64]).unwrap());
    let weights = graph.input(float(&[3, 3, 1, 64]).unwrap());
    for dilation in dilations {
        let axis = Axis { size: 3, ..Axis::UNIT };
        let window = Window::new(&[Axis { dilation, ..axis }, axis]).unwrap();
        let conv = Conv { window, groups: 64, fill: Fill::Zero };
        x = graph.push(Op::Conv { conv, epilogue: None }, &[x, weights], 0).unwrap()[0];
    }
    graph.output(x);
    let bytes = vec![0; graph.type_of(weights).bytes()];
    let mut constants = vec![None; graph.value_count()];
    constants[weights.index()] = Some(&bytes[..]);
    !find_chains(cpu, &graph, &constants).is_empty()
}

#[test]
fn widely_dilated_windows_stay_out_of_chains() {
    for cpu in Cpu::all() {
        for dilations in [[1, 1], [2, 2]] {
            assert_eq!(are_chained(cpu, dilations), cpu.has_vector_registers(), "{cpu:?}");
        }
        for dilations in [[1, 4], [1, 36], [12, 1]] {
            assert!(!are_chained(cpu, dilations), "{cpu:?} at {dilations:?}");
        }
    }
}
