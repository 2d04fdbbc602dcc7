//! The feature maps between a network's blocks.

use bitgrad_autograd::internal::is_under;
use bitgrad_autograd::{Cx, Error, ErrorKind, Tensor};
use bitgrad_layers::Layer;

use crate::Built;

/// The output of a block or a layer on the main path.
#[derive(Clone, Debug)]
pub(crate) struct Feature {
    /// The path of that part's variables, below the network's.
    pub name: String,
    /// How many of the network's layers it comes behind.
    pub depth: usize,
    pub shape: [usize; 3],
}

impl Built {
    /// The names of its feature maps, in order: the paths of the blocks and layers on its main path,
    /// such as `section2/block1`. A shorter path, such as `section2`, names the last map below it.
    pub fn feature_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.features.iter().map(|feature| feature.name.as_str())
    }

    /// The `[height, width, channels]` of a feature map, if there is one of this name.
    pub fn feature_shape(&self, name: &str) -> Option<[usize; 3]> {
        self.feature(name).map(|feature| feature.shape)
    }

    /// The output, and the feature map of each name, as for distillation or a decoder's skip
    /// connections. An unknown name fails the step.
    ///
    /// ```
    /// # use {bitgrad_autograd::*, bitgrad_zoo::*};
    /// let mut vars = Vars::new(Device::best(), 0);
    /// let net = Architecture::MnistTutorial.build(vars.scope("net"), [28, 28, 1], 10);
    /// let mut step = Step::eval(|cx, [x]| {
    ///     let (logits, maps) = net.forward_with_features(cx, x, &["norm1", "norm3"]);
    ///     [logits, maps[0].clone()]
    /// });
    /// assert_eq!(step.run(&vars, &[Tensor::zeros([2, 28, 28, 1])])?[1].shape(), [2, 13, 13, 32]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward_with_features(
        &self,
        cx: &Cx,
        x: &Tensor,
        names: &[impl AsRef<str>],
    ) -> (Tensor, Vec<Tensor>) {
        cx.named(&self.path, || {
            let depth = |name: &str| {
                let depth = self.feature(name).map(|feature| feature.depth);
                if depth.is_none() {
                    let known: Vec<_> = self.feature_names().collect();
                    let message = format!("there is no feature map `{name}`, only {known:?}");
                    cx.fail(Error::new(ErrorKind::Usage, message));
                }
                depth
            };
            let depths: Vec<_> = names.iter().map(|name| depth(name.as_ref())).collect();
            let (mut y, mut maps) = (x.clone(), vec![x.clone(); names.len()]);
            for (depth, layer) in (1..).zip(self.layers.layers()) {
                y = layer.forward(cx, &y);
                let wanted = maps.iter_mut().zip(&depths).filter(|(_, at)| **at == Some(depth));
                wanted.for_each(|(map, _)| *map = y.clone());
            }
            (y, maps)
        })
    }

    fn feature(&self, name: &str) -> Option<&Feature> {
        self.features.iter().rfind(|feature| is_under(&feature.name, name))
    }
}
