//! What the tests of products of bits and of codes share.

use bitgrad_cpu::{Cpu, Isa};
use bitgrad_ir::{Axis, Op, Type, Window};
use fastrand::Rng;

use crate::support::{Data, Pick, assert_matches, run};

/// Any rank, stride, dilation and padding, and the shape of an input with these channels.
pub fn random_window(rng: &mut Rng, channels: usize) -> (Window, Vec<usize>) {
    let rank = rng.usize(0..=3);
    let (mut axes, mut input) = (Vec::new(), vec![rng.usize(1..=14 - 4 * rank)]);
    for _ in 0..rank {
        let axis = Axis {
            size: rng.usize(1..=5 - rank.min(2)),
            stride: rng.pick(&[1, 1, 2, 3, 4]),
            dilation: rng.pick(&[1, 1, 1, 2, 3, 5]),
            before: rng.usize(0..=3),
            after: rng.usize(0..=3),
        };
        let least = axis.span().saturating_sub(axis.before + axis.after).max(1);
        input.push(least + rng.usize(0..=[0, 70, 8, 3][rank]));
        axes.push(axis);
    }
    input.push(channels);
    (Window::new(&axes).unwrap(), input)
}

/// One family of kernels, and the processors that it is tried on.
pub struct Family {
    pub name: &'static str,
    pub cpus: fn() -> Vec<Cpu>,
}

impl Family {
    /// Holds each of its kernels to these results, alone and on threads, with and without constants.
    #[track_caller]
    pub fn check_against(&self, op: &Op, operands: &[Data], want: &[Data]) {
        let types: Vec<Type> = operands.iter().map(|operand| operand.ty).collect();
        for cpu in (self.cpus)().into_iter().filter(|cpu| cpu.isa() != Isa::Reference) {
            for (threads, constant) in [(1, false), (1, true), (3, true), (3, false)] {
                let cpu = cpu.with_threads(threads);
                let (name, got) = run(cpu, op, operands, constant);
                let context =
                    || format!("{name} on {cpu:?}, constant: {constant}, {op:?} {types:?}");
                assert!(name.contains(self.name), "{}", context());
                assert_matches(&got, want, 0.0, &context);
            }
        }
    }

    /// Against the reference.
    #[track_caller]
    pub fn check(&self, op: &Op, operands: &[Data]) {
        let (_, want) = run(Cpu::new(Isa::Reference).unwrap(), op, operands, false);
        self.check_against(op, operands, &want);
    }
}
