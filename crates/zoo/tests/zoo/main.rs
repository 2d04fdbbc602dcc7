//! The networks' sizes against the published ones, and their use on small images.

use bitgrad_autograd::internal::{self, Execution};
use bitgrad_autograd::{Device, ErrorKind, Step, Tensor, Vars};
use bitgrad_ir::Product;
use bitgrad_layers::losses::cross_entropy;
use bitgrad_layers::{Layer, internal::Factors};
use bitgrad_zoo::Architecture::{self, *};
use bitgrad_zoo::Built;

/// The variables' elements, and the quantized and float MACs of one image, found without running it.
fn count(model: &Built, vars: &Vars) -> (usize, u64, u64) {
    let step = Step::eval(|cx, [x]| [model.forward(cx, x)]);
    let image = Tensor::zeros(model.input_shape()).unsqueeze(0);
    let pass = internal::pass(&step, vars, &[image], Execution::Captured).unwrap();
    assert_eq!(&pass.results[0].shape()[1..], model.output_shape());
    let (mut quantized, mut float) = (0, 0);
    let trace = pass.trace.unwrap();
    for node in trace.graph.nodes() {
        let Some(factors) = Factors::of(&trace, node.tag as usize) else { continue };
        let width = factors.input.bits.max(factors.weights.bits);
        let product = Product::of_node(&trace.graph, node).unwrap();
        assert_eq!(factors.why_not_packed(product.dtypes()).is_none(), width < 32, "{factors:?}");
        let macs = product.macs();
        *(if width < 32 { &mut quantized } else { &mut float }) += macs;
    }
    let own = vars.iter().filter(|(var, _)| var.is_under(model.path()));
    (own.map(|(_, value)| value.size()).sum(), quantized, float)
}

fn sizes(architecture: Architecture, input: [usize; 3], classes: usize) -> (usize, u64, u64) {
    let mut vars = Vars::new(Device::cpu(), 0);
    count(&architecture.build(vars.scope("net"), input, classes), &vars)
}

/// From Keras's `count_params` and Larq's `summary` of larq-zoo 2.4.0.
#[test]
fn parameters_and_macs_are_larq_zoos() {
    let published = [
        (QuickNet, 13_243_720, 1_849_688_064, 29_651_712),
        (QuickNetLarge, 23_359_304, 3_699_376_128, 29_651_712),
        (QuickNetSmall, 12_664_344, 1_156_055_040, 15_941_120),
        (BinaryAlexNet, 61_859_192, 768_512_000, 72_855_552),
        (BiRealNet, 11_699_112, 1_676_279_808, 137_793_536),
        (BinaryResNetE18, 11_699_368, 1_676_279_808, 137_793_536),
        (BinaryDenseNet28, 5_150_504, 3_587_383_296, 202_484_224),
        (BinaryDenseNet37, 8_734_120, 4_506_808_320, 199_738_368),
        (BinaryDenseNet37Dilated, 8_734_120, 7_774_470_144, 452_625_408),
        (BinaryDenseNet45, 13_939_240, 6_430_556_160, 244_103_424),
        (DoReFaNet, 62_403_912, 2_924_609_536, 125_028_352),
        (MeliusNet22, 6_969_672, 4_624_220_160, 136_388_608),
        (RealToBinaryNet, 11_995_624, 1_676_279_808, 138_087_936),
        (XnorNet, 62_396_768, 1_025_744_896, 113_379_328),
    ];
    for (architecture, parameters, quantized, float) in published {
        let counted = sizes(architecture, [224, 224, 3], 1000);
        assert_eq!(counted, (parameters, quantized, float), "{architecture}");
    }
}

#[test]
fn reactnet_has_its_papers_operations() {
    let (_, binary, float) = sizes(ReActNetA, [224, 224, 3], 1000);
    assert_eq!(
        format!("{:.2}e9 {:.2}e8", binary as f64 / 1e9, float as f64 / 1e8),
        "4.82e9 0.12e8"
    );
}

#[test]
fn the_tutorial_networks_have_larqs_sizes() {
    let norms = 3 * (32 + 64 + 64 + 64 + 10);
    assert_eq!(sizes(MnistTutorial, [28, 28, 1], 10), (93_088 + norms, 2_599_552, 194_688));

    let convolutions = 9 * (3 * 128 + 128 * 128 + 128 * 256 + 256 * 256 + 256 * 512 + 512 * 512);
    let dense = 4608 * 1024 + 1024 * 1024 + 1024 * 10;
    let norms = 3 * (2 * (128 + 256 + 512 + 1024) + 10);
    assert_eq!(sizes(BinaryNet, [32, 32, 3], 10).0, convolutions + dense + norms);
}

#[test]
fn dropping_the_top_leaves_the_other_variables_as_they_are() {
    let variables = |vars: &Vars| -> Vec<(String, Vec<f32>)> {
        let below_top = vars.iter().filter(|(var, _)| !var.is_under("net/top"));
        below_top.map(|(var, value)| (var.path().into(), value.to_vec())).collect()
    };
    for (architecture, features) in [(MnistTutorial, [4, 4, 64]), (MeliusNet22, [1, 1, 512])] {
        let (mut whole, mut headless) = (Vars::new(Device::cpu(), 1), Vars::new(Device::cpu(), 1));
        architecture.build(whole.scope("net"), [32, 32, 3], 10);
        let base = architecture.build_without_top(headless.scope("net"), [32, 32, 3]);
        assert_eq!(base.output_shape(), features);
        count(&base, &headless);
        assert!(whole.iter().len() > headless.iter().len());
        assert!(variables(&whole) == variables(&headless), "{architecture}");
    }
}

#[test]
fn every_parameter_has_a_gradient_on_small_images() {
    for architecture in [QuickNetSmall, RealToBinaryNet, MeliusNet22, MnistTutorial] {
        let mut vars = Vars::new(Device::cpu(), 2);
        let model = architecture.build(vars.scope("net"), [32, 32, 3], 10);
        let params = vars.params("net");
        let mut step = Step::new(|cx, [x, y]| {
            [cx.gradients(&cross_entropy(&model.forward(cx, x), y), &params).global_norm()]
        });
        let batch = [Tensor::random_normal([4, 32, 32, 3], 3), Tensor::from([0, 3, 9, 1])];
        assert!(step.run(&mut vars, &batch).unwrap()[0].item::<f32>() > 0.0, "{architecture}");
    }
}

#[test]
fn images_that_are_too_small_are_refused() {
    let mut vars = Vars::new(Device::cpu(), 0);
    MnistTutorial.build(vars.scope("net"), [8, 8, 1], 10);
    let error = vars.check().unwrap_err();
    assert_eq!((error.kind(), error.layer()), (ErrorKind::Shape, Some("net")));
    assert!(error.to_string().contains("images of this size"), "{error}");
}
