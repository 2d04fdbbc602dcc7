//! Other people's models, which are not part of this project.

use std::path::PathBuf;

use bitgrad::data::{Idx, Npy};
use bitgrad::prelude::*;
use bitgrad::{Import, export_network};
use bitgrad_export::Predict;

use crate::recorded::imported;

#[test]
#[ignore = "needs imports/published and data/mnist_test below BITGRAD_SHARED"]
fn the_networks_of_brevitas_and_finn_classify_digits_on_codes() {
    let shared = PathBuf::from(std::env::var_os("BITGRAD_SHARED").expect("it names a folder"));
    let idx = |name| Idx::new(shared.join("data/mnist_test").join(name)).read().unwrap();
    let pixels = idx("t10k-images-idx3-ubyte.gz").unsqueeze(1).cast(DType::F32) / 255.0;
    let labels = idx("t10k-labels-idx1-ubyte.gz").cast(DType::I32);
    for (name, correct) in
        [("tfc_1w1a", Some(9296)), ("tfc_2w2a", Some(9660)), ("finn_tfc_w1a1", None)]
    {
        let folder = shared.join("imports/published").join(name);
        let (model, vars) = imported(&Import::new(folder.join("model.onnx"))).unwrap();
        let exported = export_network(model.network(), &vars).unwrap();
        let run = |x: &Tensor| {
            let mut runner = exported.to_model().unwrap().runner(x.dim(0)).unwrap();
            runner.predict(&[x.cast(model.network().inputs()[0].dtype())]).unwrap().remove(0)
        };
        let [x, expected] = ["input.npy", "output.npy"]
            .map(|file| Npy::open(folder.join(file)).unwrap().read().unwrap());
        let actual = run(&x).cast(DType::F32);
        assert_eq!(actual.shape(), expected.shape(), "{name}");
        assert!((actual - expected).abs().max(..).item::<f32>() < 1e-4, "{name}");

        let summary = exported.summary().unwrap();
        let products = summary.layers().iter().filter(|layer| layer.input_bits().is_some());
        assert_eq!(
            products.filter(|layer| layer.why_not_packed().is_none()).count(),
            4,
            "{summary}"
        );
        if let Some(correct) = correct {
            assert_eq!(
                run(&pixels).argmax(1).equal(&labels).sum(..).item::<i32>(),
                correct,
                "{name}"
            );
        }
    }
}
