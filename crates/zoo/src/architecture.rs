use std::fmt;

use bitgrad_autograd::{Cx, Scope, Tensor};
use bitgrad_layers::Layer;
use bitgrad_layers::layers::Sequential;

use crate::features::Feature;
use crate::stack::Stack;
use crate::{alexnets, densenets, quicknet, reactnet, resnets, tutorials};

macro_rules! architectures {
    ($($(#[$doc:meta])+ $name:ident,)+) => {
        /// A published network. It is built with random weights.
        ///
        /// ```
        /// # use {bitgrad_autograd::*, bitgrad_layers::{*, layers::*}, bitgrad_zoo::*};
        /// let mut vars = Vars::new(Device::best(), 0);
        /// let base = Architecture::QuickNetSmall.build_without_top(vars.scope("base"), [32, 32, 3]);
        /// assert_eq!(base.output_shape(), [1, 1, 512]);
        /// let model = Sequential::new()
        ///     .then(base)
        ///     .then(GlobalAveragePool2d::new())
        ///     .then(Dense::new(vars.scope("head"), 512, 10));
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Architecture {
            $($(#[$doc])+ $name,)+
        }

        impl Architecture {
            /// Every one.
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

architectures! {
    /// [`QuickNet`](Self::QuickNet) with half the channels in its first two sections.
    QuickNetSmall,
    /// Bannink et al. 2021, "Larq Compute Engine".
    QuickNet,
    /// [`QuickNet`](Self::QuickNet) with twice the blocks.
    QuickNetLarge,
    /// Liu et al. 2018, with 18 layers.
    BiRealNet,
    /// Bethge et al. 2019, "Back to Simplicity".
    BinaryResNetE18,
    /// Bethge et al. 2019, "Back to Simplicity".
    BinaryDenseNet28,
    /// A deeper [`BinaryDenseNet28`](Self::BinaryDenseNet28).
    BinaryDenseNet37,
    /// [`BinaryDenseNet37`](Self::BinaryDenseNet37), with dilation in place of its last two pools.
    BinaryDenseNet37Dilated,
    /// A deeper [`BinaryDenseNet37`](Self::BinaryDenseNet37).
    BinaryDenseNet45,
    /// Bethge et al. 2020.
    MeliusNet22,
    /// Martinez et al. 2020.
    RealToBinaryNet,
    /// Rastegari et al. 2016.
    XnorNet,
    /// Hubara et al. 2016.
    BinaryAlexNet,
    /// Zhou et al. 2016, with one-bit weights and two-bit activations.
    DoReFaNet,
    /// Liu et al. 2020. It is not in Larq Zoo.
    ReActNetA,
    /// The CIFAR-10 network of Courbariaux et al. 2016, as in Larq's tutorial.
    BinaryNet,
    /// The network of Larq's MNIST tutorial.
    MnistTutorial,
}

impl Architecture {
    /// The whole network, from images of `[height, width, channels]` to logits.
    ///
    /// Images that are too small for it fail the first step, and
    /// [`Vars::check`](bitgrad_autograd::Vars::check).
    pub fn build(self, scope: Scope<'_>, input_shape: [usize; 3], classes: usize) -> Built {
        self.builder(scope, input_shape).classes(classes).build()
    }

    /// The network up to its last feature map. Its variables have the paths that they have with a top.
    pub fn build_without_top(self, scope: Scope<'_>, input_shape: [usize; 3]) -> Built {
        self.builder(scope, input_shape).build()
    }

    /// Variables are made in the order of Larq Zoo's weight files.
    pub(crate) fn stacked<'a, 'v>(self, x: Stack<'a, 'v>, classes: Option<usize>) -> Stack<'a, 'v> {
        match self {
            Self::QuickNetSmall => quicknet::quicknet(x, [32, 64, 256, 512], [4; 4], classes),
            Self::QuickNet => quicknet::quicknet(x, [64, 128, 256, 512], [4; 4], classes),
            Self::QuickNetLarge => {
                quicknet::quicknet(x, [64, 128, 256, 512], [6, 8, 12, 6], classes)
            }
            Self::BiRealNet => resnets::bi_real_net(x, classes),
            Self::BinaryResNetE18 => resnets::resnet_e(x, classes),
            Self::BinaryDenseNet28 => {
                densenets::densenet(x, [6, 6, 6, 5], [2.7, 2.7, 2.2], [1; 4], classes)
            }
            Self::BinaryDenseNet37 => {
                densenets::densenet(x, [6, 8, 12, 6], [3.3, 3.3, 4.0], [1; 4], classes)
            }
            Self::BinaryDenseNet37Dilated => {
                densenets::densenet(x, [6, 8, 12, 6], [3.3, 3.3, 4.0], [1, 1, 2, 4], classes)
            }
            Self::BinaryDenseNet45 => {
                densenets::densenet(x, [6, 12, 14, 8], [2.7, 3.3, 4.0], [1; 4], classes)
            }
            Self::MeliusNet22 => densenets::melius_net(x, classes),
            Self::RealToBinaryNet => resnets::real_to_binary_net(x, classes),
            Self::XnorNet => alexnets::xnor_net(x, classes),
            Self::BinaryAlexNet => alexnets::binary_alexnet(x, classes),
            Self::DoReFaNet => alexnets::dorefa_net(x, classes),
            Self::ReActNetA => reactnet::reactnet_a(x, classes),
            Self::BinaryNet => tutorials::binary_net(x, classes),
            Self::MnistTutorial => tutorials::mnist(x, classes),
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// An [`Architecture`] that has been built: a [`Layer`] whose variables live in a [`Vars`](bitgrad_autograd::Vars).
#[derive(Clone, Debug)]
pub struct Built {
    pub(crate) architecture: Architecture,
    pub(crate) path: String,
    pub(crate) input_shape: [usize; 3],
    pub(crate) output_shape: Vec<usize>,
    pub(crate) layers: Sequential,
    pub(crate) features: Vec<Feature>,
}

impl Built {
    /// Which network it is.
    pub fn architecture(&self) -> Architecture {
        self.architecture
    }

    /// The path that its variables lie under.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The shape of the images that it was built for.
    pub fn input_shape(&self) -> [usize; 3] {
        self.input_shape
    }

    /// The shape of the output for one such image: `[classes]`, or `[height, width, channels]`
    /// without a top.
    pub fn output_shape(&self) -> &[usize] {
        &self.output_shape
    }
}

impl Layer for Built {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&self.path, || self.layers.forward(cx, x))
    }
}
