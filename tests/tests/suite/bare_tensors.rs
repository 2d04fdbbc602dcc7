//! Models that are written from tensors and variables, with none of the library's layers.

use bitgrad::prelude::*;
use bitgrad::{Int8Options, try_ops};
use bitgrad_tests::support::{assert_error, values};

#[test]
fn bytes_are_indices_and_masks_are_not() -> Result<()> {
    let table = Tensor::from([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]);
    let ids = Tensor::new(&[2u8, 0], [2])?;
    assert_eq!(values(&table.gather(0, &ids)), [5.0, 6.0, 1.0, 2.0]);
    assert_eq!(values(&table.take_along_axis(0, &ids.unsqueeze(0))), [5.0, 2.0]);
    assert_eq!(values(&table.at(0, 0).scatter_add(0, &ids, 3)), [2.0, 0.0, 1.0]);
    assert_eq!(values(&ids.one_hot(3)), [0.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
    assert_error(try_ops(|| ids.one_hot(2)), &["out of the range 0..2"]);
    assert_error(try_ops(|| table.gather(0, &ids.greater(0))), &["not bool"]);
    Ok(())
}

#[test]
fn a_product_outside_any_layer_has_the_path_of_its_weights() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let [up, gain, down] =
        [("up", &[4, 8][..]), ("gain", &[1]), ("down", &[3, 8])].map(|(name, shape)| {
            let first = Tensor::random_normal(shape, 1);
            vars.scope("net").var(name, shape).value(&first).param()
        });
    let net = Lambda::new(|cx, x| {
        let hidden = x.matmul(&cx.read(&up)).relu();
        hidden.matmul(&(cx.read(&down) * cx.read(&gain)).transpose(0, 1))
    });
    let samples = [Ok(vec![Tensor::random_normal([20, 4], 0)])];
    let options = Int8Options::new().keep_float("net/down");
    let (packed, report) = export(&net, &vars, [4])?.to_int8(samples, &options)?;
    let layers = report.layers().iter().map(|layer| (layer.name(), layer.error().is_some()));
    assert_eq!(layers.collect::<Vec<_>>(), [("net/up", true), ("net/down", false)]);
    assert_eq!(packed.summary()?.layers()[0].name(), "net/up");
    Ok(())
}

#[test]
fn an_error_in_a_layer_of_ones_own_names_the_line_of_the_op() {
    struct Mistaken;
    const LINE: u32 = line!() + 3;
    impl Layer for Mistaken {
        fn forward(&self, _: &Cx, x: &Tensor) -> Tensor {
            x.reshape([7])
        }
    }
    let (vars, place) = (Vars::new(Device::cpu(), 0), format!("{}:{LINE}:", file!()));
    let nested = Sequential::new().then(Residual::new(Frozen::new(Mistaken)));
    for model in [&Mistaken as &dyn Layer, &nested] {
        let mut step = Step::eval(|cx, [x]| [model.forward(cx, x)]);
        assert_error(step.run(&vars, &[Tensor::ones([1, 2])]), &[&place]);
        assert_error(predict(model, &vars, &Tensor::ones([1, 2])), &[&place]);
        assert_error(export(model, &vars, [2]), &[&place]);
    }
}

#[test]
fn a_loss_outside_a_step_names_the_line_that_called_it() {
    let (logits, labels) = (Tensor::ones([2, 3]), Tensor::from([0, -100]));
    let (result, line) = (try_ops(|| cross_entropy(&logits, &labels)), line!());
    assert_error(result, &["`cross_entropy`", &format!("{}:{line}:", file!())]);
}

#[test]
fn exporting_a_model_of_tokens_as_one_of_floats_names_the_way() {
    let lookup = Lambda::new(|_, tokens| Tensor::ones([5, 2]).gather(0, tokens));
    assert_error(
        export(lookup, &Vars::new(Device::cpu(), 0), [3]),
        &["`export_network`", "not f32"],
    );
}
