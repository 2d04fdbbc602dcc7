//! The arithmetic of one step, as Keras has it.

use bitgrad_autograd::{Cx, Tensor};

use crate::Layer;
use crate::layers::Activation;

/// The kind of a recurrent layer. Its kernels have a block of columns for each gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    /// One block.
    Simple,
    /// The update gate, the reset gate and the candidate.
    Gru {
        /// Whether the reset gate scales the recurrent product, and not the state in front of it.
        reset_after: bool,
    },
    /// The input gate, the forget gate, the candidate and the output gate.
    Lstm,
}

/// One step's sums, gate by gate.
pub(super) trait Sums {
    /// A state in the form in which the recurrent kernel takes it.
    type Operand;

    fn of_input(&self, gate: usize) -> &Tensor;
    fn operand(&self, state: &Tensor) -> Self::Operand;
    fn of_state(&self, gate: usize, state: &Self::Operand) -> Tensor;
}

impl Cell {
    pub(super) fn gates(self) -> usize {
        match self {
            Self::Simple => 1,
            Self::Gru { .. } => 3,
            Self::Lstm => 4,
        }
    }

    /// The first is also the output.
    pub(super) fn state_names(self) -> &'static [&'static str] {
        if self == Self::Lstm { &["h", "c"] } else { &["h"] }
    }

    /// The next states. The activations are those of the candidate and of the gates.
    pub(super) fn step(
        self,
        cx: &Cx,
        [activation, gating]: [Activation; 2],
        states: &[Tensor],
        sums: &impl Sums,
    ) -> Vec<Tensor> {
        let h = sums.operand(&states[0]);
        let both = |gate: usize| sums.of_input(gate) + sums.of_state(gate, &h);
        let gate = |gate: usize| gating.forward(cx, &both(gate));
        match self {
            Self::Simple => vec![activation.forward(cx, &both(0))],
            Self::Gru { reset_after } => {
                let (update, reset) = (gate(0), gate(1));
                let recalled = match reset_after {
                    true => reset * sums.of_state(2, &h),
                    false => sums.of_state(2, &sums.operand(&(reset * &states[0]))),
                };
                let candidate = activation.forward(cx, &(sums.of_input(2) + recalled));
                vec![&update * &states[0] + (1.0 - &update) * candidate]
            }
            Self::Lstm => {
                let c = gate(1) * &states[1] + gate(0) * activation.forward(cx, &both(2));
                vec![gate(3) * activation.forward(cx, &c), c]
            }
        }
    }
}
