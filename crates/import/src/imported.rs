use bitgrad_autograd::{Cx, Tensor, Var};
use bitgrad_layers::Network;

/// An imported model, whose variables are in a [`Vars`](bitgrad_autograd::Vars).
#[derive(Clone, Debug)]
pub struct Imported {
    pub(crate) network: Network<'static>,
    pub(crate) without_sigmoid: Network<'static>,
    /// `without_sigmoid`, and behind its outputs the masks of those that have one.
    pub(crate) with_masks: Network<'static>,
    pub(crate) are_masked: Vec<bool>,
    pub(crate) sigmoids: Vec<String>,
    pub(crate) weights: Vec<Weight>,
}

impl Imported {
    /// The model, with the file's names for its inputs and outputs. A final softmax is applied in
    /// prediction and export, and left out of what a loss takes.
    pub fn network(&self) -> &Network<'static> {
        &self.network
    }

    /// [`network`](Self::network) without a final sigmoid, for losses that take logits.
    pub fn without_sigmoid(&self) -> &Network<'static> {
        &self.without_sigmoid
    }

    /// Whether [`without_sigmoid`](Self::without_sigmoid) has taken one off this output.
    pub fn has_sigmoid(&self, output: &str) -> bool {
        self.sigmoids.iter().any(|name| name == output)
    }

    /// The outputs of [`without_sigmoid`](Self::without_sigmoid), each with the mask that Keras
    /// carries along with it, if there is one. That is 1 where a step counts and 0 for padding: the
    /// weights for [`Loss::weighted_mean`](bitgrad_layers::losses::Loss::weighted_mean).
    #[track_caller]
    pub fn call_with_masks(&self, cx: &Cx, inputs: &[Tensor]) -> Vec<(Tensor, Option<Tensor>)> {
        let mut outputs = self.with_masks.call(cx, inputs);
        let mut masks = outputs.split_off(self.are_masked.len()).into_iter();
        let masks = self.are_masked.iter().map(|&is_masked| is_masked.then(|| masks.next())?);
        let of_rows = |(output, mask): (Tensor, Option<Tensor>)| {
            // A softmax's mask is one of elements, and has done its work. But behind a `Concatenate`,
            // Keras counts only the rows that it leaves whole.
            let mask = mask.filter(|mask| mask.shape() != output.shape());
            let mask = mask.map(|it| if it.rank() == output.rank() { it.min(-1) } else { it });
            (output, mask)
        };
        outputs.into_iter().zip(masks).map(of_rows).collect()
    }

    /// What to give an optimizer: Keras's `trainable_weights`.
    pub fn params(&self) -> Vec<Var> {
        self.weights
            .iter()
            .filter(|weight| weight.trainable)
            .map(|weight| weight.var.clone())
            .collect()
    }

    /// All variables. Those of a Keras model have the order and the layouts of its `get_weights`,
    /// and any other's the order in which the model first uses them.
    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }
}

/// A variable, and what the file calls it.
#[derive(Clone, Debug)]
pub struct Weight {
    pub(crate) var: Var,
    pub(crate) layer: String,
    pub(crate) name: String,
    pub(crate) trainable: bool,
}

impl Weight {
    /// The variable. Its path has the names of the nested models, the layer and the weight.
    pub fn var(&self) -> &Var {
        &self.var
    }

    /// The name of its layer, or ONNX node.
    pub fn layer(&self) -> &str {
        &self.layer
    }

    /// Its name in the file, such as `dense/kernel:0`. A `.keras` file has none, so there it is made in
    /// that form.
    pub fn name(&self) -> &str {
        &self.name
    }
}
