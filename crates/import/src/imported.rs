use bitgrad_autograd::internal::split_mask;
use bitgrad_autograd::{Cx, Tensor, Var};
use bitgrad_layers::Network;

/// An imported model, whose variables are in a [`Vars`](bitgrad_autograd::Vars).
#[derive(Clone, Debug)]
pub struct Imported {
    pub(crate) network: Network<'static>,
    pub(crate) without_sigmoid: Network<'static>,
    pub(crate) sigmoids: Vec<String>,
    pub(crate) weights: Vec<Weight>,
}

impl Imported {
    /// The model, with the file's names for its inputs and outputs. A final softmax is applied in
    /// prediction and export, and left out of what a loss takes.
    ///
    /// Where Keras carries a mask along with an output, the library's losses and metrics leave the
    /// padding out. [`Cx::gradients`] and [`Cx::metric`] refuse anything else that follows from it: see
    /// [`call_with_masks`](Self::call_with_masks).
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

    /// For a loss or a head of your own: the outputs of [`without_sigmoid`](Self::without_sigmoid),
    /// each apart from the mask that Keras carries along with it, if there is one. That is 1 where a
    /// step counts and 0 for padding, and it is then yours to apply, as the weights of
    /// [`Loss::weighted_mean`](bitgrad_layers::losses::Loss::weighted_mean) for example.
    #[track_caller]
    pub fn call_with_masks(&self, cx: &Cx, inputs: &[Tensor]) -> Vec<(Tensor, Option<Tensor>)> {
        self.without_sigmoid.call(cx, inputs).iter().map(split_mask).collect()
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
