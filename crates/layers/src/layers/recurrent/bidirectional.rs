use bitgrad_autograd::{Cx, Tensor};

use super::{Course, Recurrent, RecurrentOutput};
use crate::Layer;
use crate::layers::Merge;

/// One recurrent layer that runs forward and one that runs backward, with their outputs merged.
///
/// As in Keras, both sequences are in the order of the input, and have zeros at masked steps.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{*, layers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let [forward, backward] = ["forward", "backward"].map(|name| Lstm::new(vars.scope(name), 8, 3));
/// let both = Bidirectional::new(forward, backward);
/// let y = Step::eval(|cx, [x]| [both.forward(cx, x)]).run(&vars, &[Tensor::ones([5, 20, 8])])?;
/// assert_eq!(y[0].shape(), [5, 6]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Bidirectional {
    layers: [Recurrent; 2],
    merge: Merge,
}

impl Bidirectional {
    /// It decides their directions, whatever their `go_backwards` says.
    pub fn new(forward: impl Into<Recurrent>, backward: impl Into<Recurrent>) -> Self {
        Self { layers: [forward.into(), backward.into()], merge: Merge::Concatenate(-1) }
    }

    /// How the two outputs become one. By default their channels are joined.
    #[must_use]
    pub fn merge(self, merge: Merge) -> Self {
        Self { merge, ..self }
    }

    /// [`Recurrent::call`]. The forward layer's states come first, in `initial` and in the result.
    #[track_caller]
    pub fn call(
        &self,
        cx: &Cx,
        x: &Tensor,
        mask: Option<&Tensor>,
        initial: &[Tensor],
    ) -> RecurrentOutput {
        // Each checks its own part, but would take an empty one for zeros.
        let first = self.layers[0].0.settings.cell.state_names().len();
        let initial: [&[Tensor]; 2] =
            initial.split_at(first.min(initial.len().saturating_sub(1))).into();
        let (mut outputs, mut states) = (Vec::new(), Vec::new());
        for ((layer, initial), is_backward) in self.layers.iter().zip(initial).zip([false, true]) {
            let course =
                Course { is_backward, zeroes_masked_outputs: layer.0.settings.return_sequences };
            let result = layer.run(cx, x, mask, initial, course);
            outputs.push(result.output);
            states.extend(result.states);
        }
        RecurrentOutput { output: self.merge.apply(cx, &outputs), states }
    }
}

impl Layer for Bidirectional {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        self.call(cx, x, None, &[]).output
    }
}
