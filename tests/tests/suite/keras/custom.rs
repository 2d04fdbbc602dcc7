//! Python code that a Rust program supplies, and what happens without it.
//! `tests/fixtures/larq/custom_models.py` has the Python.

use std::path::PathBuf;

use bitgrad::keras::{CustomLayer, Import};
use bitgrad::prelude::*;
use bitgrad::quantizers::{Quantized, Quantizer, SteSign};
use bitgrad::{Constraint, Regularizer, Scope, Var, export_network};
use bitgrad_tests::support::assert_error;
use serde_json::json;

use super::configs::layer;
use super::recorded::{agree, check_each, forms};
use super::{case, edited, fixtures, imported};
use crate::importing::arrays;

fn folder() -> PathBuf {
    fixtures().join("custom/custom_objects")
}

fn gate(offset: f64) -> CustomLayer {
    CustomLayer::new(move |_, call| {
        let [x, y] = call.inputs() else { panic!("a gate has two inputs") };
        let x = x * call.weight("alpha") + offset;
        let x = call.mask().unwrap().unsqueeze(-1).broadcast_to(x.shape()).select(&x, 0.0);
        let gate = y.matmul(&call.weight("inner/kernel")) + call.weight("inner/bias");
        x * gate.sigmoid() + call.weight("scale")
    })
    .supports_masking()
}

#[derive(Debug)]
struct ScaledSign;

impl Quantizer for ScaledSign {
    fn bits(&self) -> u32 {
        1
    }

    fn variables(&self, mut scope: Scope<'_>, _: usize) -> Vec<Var> {
        vec![scope.var("alpha", [1]).param()]
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, variables: &[Tensor]) -> Quantized {
        SteSign::default().quantize(cx, x, &[]).scaled(variables[0].reshape([]))
    }
}

fn to_predict(import: Import) -> Import {
    import
        .custom_layer("Gate", |config| {
            let gate = gate(config.number("offset")?).state("scale").param("alpha");
            Ok(gate.param("inner/kernel").param("inner/bias"))
        })
        .custom_layer("times", |config| {
            let by = config.object("arguments")?.number("by")?;
            Ok(CustomLayer::new(move |_, call| call.input() * by))
        })
        .lambda("minus", |_, pair| &pair[0] - &pair[1])
        .lambda("cube", |_, x| x[0].square() * &x[0])
        .custom_quantizer("WideSign", |config| {
            Ok(SteSign::new(config.number("clip_value")? as f32))
        })
        .custom_quantizer("ScaledSign", |_| Ok(ScaledSign))
        .custom_quantizer("binarize", |_| Ok(SteSign::default()))
}

fn with_regularizer(import: Import) -> Import {
    let towards_one = |w: &Tensor| (1.0 - w).square().sum(..) * 0.1;
    to_predict(import).custom_regularizer("TowardsOne", move |_| Ok(Regularizer::new(towards_one)))
}

fn h5() -> Import {
    Import::new(folder().join("model.h5"))
}

#[test]
fn supplied_objects_give_kerass_outputs_and_gradients() {
    let forms = forms(&folder());
    assert_eq!(forms.len(), 3);
    for import in forms {
        check_each(&folder(), &with_regularizer(import), &with_regularizer(h5())).unwrap();
    }
}

#[test]
fn supplied_quantizers_run_packed() {
    let (model, vars) = imported(&to_predict(h5())).unwrap();
    let summary = export_network(model.network(), &vars).unwrap().summary().unwrap();
    let products = summary.layers().iter().filter(|layer| layer.name().starts_with("quant_"));
    let packed = products.map(|layer| (layer.input_bits(), layer.why_not_packed().is_none()));
    assert_eq!(packed.collect::<Vec<_>>(), [(Some(1), true); 3]);
}

#[test]
fn all_that_is_missing_is_named_with_the_way_round() {
    let names = ["Gate", "`cube`", "`times` (Lambda)", "`minus`", "`binarize`", "`WideSign`"];
    for import in forms(&folder()) {
        assert_error(imported(&import), &[&names[..], &["custom_layer", "ONNX"]].concat());
    }
}

#[test]
fn an_unknown_constraint_or_regularizer_stops_only_training() {
    let [x, labels, want] =
        ["input", "labels", "output"].map(|stem| arrays(&folder(), stem).unwrap().remove(0));
    // The last kernel before and after a step that only its constraint can change it in.
    let train = |import: Import| -> Result<[Tensor; 2]> {
        let (model, mut vars) = imported(&import).unwrap();
        agree("the output", &predict(model.network(), &vars, &x).unwrap(), &want).unwrap();
        export_network(model.network(), &vars).unwrap();
        let (params, kernel) = (model.params(), vars.find("last/kernel").unwrap());
        let (sgd, before) = (Sgd::new(&mut vars, &params, 0.0), vars.get(&kernel)?.clone());
        let mut step = Step::new(|cx, [x, y]| {
            sgd.update(
                cx,
                &cx.gradients(&cross_entropy(&model.network().forward(cx, x), y), &params),
            );
            []
        });
        step.run(&mut vars, &[x.clone(), labels.clone()])?;
        Ok([before, vars.get(&kernel)?.clone()])
    };
    assert_error(
        train(to_predict(h5())),
        &["not train", "`last`", "TowardsOne", "custom_regularizer"],
    );
    let (model, vars) = imported(&to_predict(h5())).unwrap();
    let mut evaluate = Step::eval(|cx, [x]| [model.network().forward(cx, x), cx.penalties()]);
    assert!(evaluate.run(&vars, std::slice::from_ref(&x)).unwrap()[1].item::<f32>().is_nan());
    assert_error(train(with_regularizer(h5())), &["not train", "Halved", "custom_constraint"]);
    let whole =
        with_regularizer(h5()).custom_constraint("Halved", |_| Ok(Constraint::new(|w| w / 2.0)));
    let [before, after] = train(whole).unwrap();
    assert_eq!((before / 2.0).to_vec::<f32>(), after.to_vec::<f32>());
}

#[test]
fn a_supplied_layer_must_fit_the_file() {
    for import in forms(&folder()).into_iter().map(to_predict) {
        let with = |layer: CustomLayer| {
            imported(&import.clone().custom_layer("Gate", move |_| Ok(layer.clone())))
        };
        let forgetful = import.clone().custom_quantizer("ScaledSign", |_| Ok(SteSign::default()));
        assert_error(imported(&forgetful), &["quant_dense_2", "weights"]);
        assert_error(with(gate(0.5)), &["weights"]);
        assert_error(with(gate(0.5).param("alpha")), &["block", "alpha:0"]);
    }
    let misread = to_predict(h5()).custom_layer("Gate", |config| Ok(gate(config.number("name")?)));
    assert_error(imported(&misread), &["`block/gate`", "`name` is not a number", "offset"]);
    let undeclared = CustomLayer::new(|_, call| call.weight("gamma"));
    let undeclared = to_predict(h5()).custom_layer("minus", move |_| Ok(undeclared.clone()));
    assert_error(imported(&undeclared), &["minus", "gamma"]);
}

#[test]
fn augmentation_is_left_out_of_prediction_and_refused_in_training() {
    let file = edited("lone_quantizers", |model| {
        layer(model, "Dropout")["class_name"] = json!("RandomFlip");
    });
    let (model, mut vars) = imported(&Import::new(&file)).unwrap();
    let [x, want] = ["input", "output"].map(|stem| arrays(&case("lone_quantizers"), stem).unwrap());
    agree("the output", &predict(model.network(), &vars, &x[0]).unwrap(), &want[0]).unwrap();
    let mut step = Step::new_variadic(|cx, x| model.network().call(cx, x));
    assert_error(step.run(&mut vars, &x), &["RandomFlip", "training"]);
}
