use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bitgrad_autograd::{Cx, Error, ErrorKind, Tensor, TensorSpec, internal};

use crate::Layer;
use crate::floats::wide;

type Body<'a> = dyn Fn(&Cx, &[Tensor]) -> Vec<Tensor> + Send + Sync + 'a;

/// A model with named, typed inputs and named outputs, several of each.
///
/// One with a single input and output is also a [`Layer`].
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::*};
/// let point = |name| TensorSpec::batch_of(DType::F32, [2]).named(name);
/// let distance = Network::new([point("from"), point("to")], ["distance"], |_, [from, to]| {
///     [(to - from).square().sum(-1).sqrt()]
/// });
/// assert_eq!(distance.inputs()[1].name(), Some("to"));
/// ```
#[derive(Clone)]
pub struct Network<'a> {
    inputs: Vec<TensorSpec>,
    outputs: Vec<String>,
    softmaxes: Vec<String>,
    axis_ranges: Vec<(String, RangeInclusive<usize>)>,
    body: Arc<Body<'a>>,
}

impl<'a> Network<'a> {
    /// From a function of `I` tensors that returns `O`.
    pub fn new<const I: usize, const O: usize>(
        inputs: [TensorSpec; I],
        outputs: [&str; O],
        body: impl Fn(&Cx, &[Tensor; I]) -> [Tensor; O] + Send + Sync + 'a,
    ) -> Self {
        Self::new_variadic(inputs.into(), outputs.map(String::from).into(), move |cx, inputs| {
            body(cx, inputs.try_into().expect("the count was checked")).into()
        })
    }

    /// [`Network::new`], for numbers of inputs and outputs that are known only at run time.
    pub fn new_variadic(
        inputs: Vec<TensorSpec>,
        outputs: Vec<String>,
        body: impl Fn(&Cx, &[Tensor]) -> Vec<Tensor> + Send + Sync + 'a,
    ) -> Self {
        let (softmaxes, axis_ranges, body) = (Vec::new(), Vec::new(), Arc::new(body));
        Self { inputs, outputs, softmaxes, axis_ranges, body }
    }

    /// From a layer. Its output is named `output`, and keeps its
    /// [final softmax](Layer::ends_in_softmax).
    #[track_caller]
    pub fn from_layer(layer: impl Layer + 'a, input: TensorSpec) -> Self {
        let softmaxes = layer.ends_in_softmax().then(|| "output".into()).into_iter().collect();
        let caller = std::panic::Location::caller();
        let network = Self::new([input], ["output"], move |cx, [x]| {
            [internal::called_from(cx, caller, || layer.forward(cx, x))]
        });
        Self { softmaxes, ..network }
    }

    /// Turns an output into probabilities for prediction and export. Losses still see its logits.
    #[must_use]
    pub fn with_softmax(mut self, output: &str) -> Self {
        self.softmaxes.push(output.into());
        self
    }

    /// States the sizes that an exported model is to run at, for the open axis of this name, such as
    /// `length` or `height`. Runners refuse the sizes outside it.
    ///
    /// A network whose own code reads the size needs this to run at more sizes than export can trace.
    /// It is your word that the code takes the same branches throughout. Export checks it at every
    /// size where that is cheap, and otherwise at the ends and at some sizes between them.
    #[must_use]
    pub fn with_axis_range(mut self, axis: &str, sizes: RangeInclusive<usize>) -> Self {
        self.axis_ranges.retain(|(name, _)| name != axis);
        self.axis_ranges.push((axis.into(), sizes));
        self
    }

    /// What it takes.
    pub fn inputs(&self) -> &[TensorSpec] {
        &self.inputs
    }

    /// The names of what it returns.
    pub fn outputs(&self) -> &[String] {
        &self.outputs
    }

    /// Whether prediction and export turn this output into probabilities.
    pub fn has_softmax(&self, output: &str) -> bool {
        self.softmaxes.iter().any(|name| name == output)
    }

    /// The outputs without their final softmaxes: what a loss takes.
    #[track_caller]
    pub fn call(&self, cx: &Cx, inputs: &[Tensor]) -> Vec<Tensor> {
        if let Some(unknown) = self.softmaxes.iter().find(|name| !self.outputs.contains(name)) {
            let message = format!("there is no output `{unknown}` among {:?}", self.outputs);
            cx.fail(Error::new(ErrorKind::Usage, message));
        }
        let checked =
            internal::check_inputs(&self.inputs, inputs).map(|()| (self.body)(cx, inputs));
        let error = match checked {
            Ok(outputs) if outputs.len() == self.outputs.len() => return outputs,
            Ok(outputs) => {
                let message = format!(
                    "the network names {} outputs, but returned {}",
                    self.outputs.len(),
                    outputs.len()
                );
                Error::new(ErrorKind::Usage, message)
            }
            Err(error) => error,
        };
        vec![cx.fail(error); self.outputs.len()]
    }

    /// The outputs with their final softmaxes: what prediction and export give.
    #[track_caller]
    pub fn call_with_softmax(&self, cx: &Cx, inputs: &[Tensor]) -> Vec<Tensor> {
        let finish = |(output, name): (Tensor, &String)| {
            if self.has_softmax(name) { final_softmax(cx, &output) } else { output }
        };
        self.call(cx, inputs).into_iter().zip(&self.outputs).map(finish).collect()
    }
}

/// What [`Network::with_axis_range`] has stated.
pub fn axis_ranges<'n>(network: &'n Network) -> &'n [(String, RangeInclusive<usize>)] {
    &network.axis_ranges
}

/// The same network, for inputs that fix more of its sizes.
pub fn with_inputs(network: Network<'_>, inputs: Vec<TensorSpec>) -> Network<'_> {
    Network { inputs, ..network }
}

/// The probabilities of a model's logits, unless they are probabilities already.
#[track_caller]
pub fn final_softmax(cx: &Cx, logits: &Tensor) -> Tensor {
    cx.named("softmax", || match crate::targets::check_logits(logits) {
        Ok(()) => wide(logits).softmax(-1),
        Err(error) => cx.fail(error),
    })
}

impl Layer for Network<'_> {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        match <[Tensor; 1]>::try_from(self.call(cx, std::slice::from_ref(x))) {
            Ok([output]) => output,
            Err(_) => {
                let message = format!(
                    "a layer has one output, but this network has {:?}; use `call`",
                    self.outputs
                );
                cx.fail(Error::new(ErrorKind::Usage, message))
            }
        }
    }

    fn ends_in_softmax(&self) -> bool {
        matches!(&self.outputs[..], [only] if self.has_softmax(only))
    }
}

impl fmt::Debug for Network<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network")
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .finish()
    }
}
