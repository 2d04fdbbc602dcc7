//! What the recorded cases of recurrent and attention layers do not show.

use bitgrad::Precision;
use bitgrad::keras::Import;
use bitgrad::prelude::*;
use bitgrad_tests::support::assert_error;
use serde_json::{Value, json};

use super::configs::layer;
use super::recorded::{agree, check_outputs};
use super::{case, each_value, edited, imported};
use crate::importing::arrays;

#[test]
fn dropout_acts_in_training_unless_the_call_forbids_it() {
    for (name, class, key) in [
        ("recurrent_states", "GRU", "dropout"),
        ("recurrent_states", "GRU", "recurrent_dropout"),
        ("attention", "MultiHeadAttention", "dropout"),
    ] {
        let [x, want] = ["input", "output"].map(|stem| arrays(&case(name), stem).unwrap());
        for training in [Value::Null, json!(false)] {
            let file = edited(name, |model| {
                let layer = layer(model, class);
                layer["config"][key] = json!(0.5);
                for call in layer["inbound_nodes"].as_array_mut().unwrap() {
                    call[0][3]["training"] = training.clone();
                }
            });
            let (model, mut vars) = check_outputs(&case(name), &Import::new(&file)).unwrap();
            let mut step = Step::new_variadic(|cx, x| model.network().call(cx, x));
            let got = step.run(&mut vars, &x).unwrap();
            assert_eq!(agree(key, &got[0], &want[0]).is_ok(), training == false, "{class} {key}");
        }
    }
}

#[test]
fn padding_behind_a_mask_changes_nothing() {
    // Its first layers, which end in a mean over the steps that count.
    let file = edited("masked_steps", |model| {
        layer(model, "InputLayer")["config"]["batch_input_shape"][1] = Value::Null;
    });
    let import = Import::new(&file).output_layer("global_average_pooling1d");
    let (model, vars) = imported(&import).unwrap();
    let x = arrays(&case("masked_steps"), "input").unwrap().remove(0);
    let [short, long] =
        [&x, &x.pad(1, 0, 3, 0.0)].map(|x| predict(model.network(), &vars, x).unwrap());
    agree("the mean", &long, &short).unwrap();
}

#[test]
fn an_output_comes_with_its_mask() {
    let import = Import::new(case("masked_steps").join("model.h5"));
    let (model, vars) = imported(&import.output_layer("conv1d").output_layer("add")).unwrap();
    let x = arrays(&case("masked_steps"), "input").unwrap();
    let mut step = Step::eval_variadic(|cx, x| {
        let masks = model.call_with_masks(cx, x).into_iter().map(|(_, mask)| mask);
        let [behind_convolution, behind_sum] = Vec::from_iter(masks).try_into().unwrap();
        assert!(behind_convolution.is_none());
        Vec::from_iter(behind_sum)
    });
    let frames = x[0].to_vec::<f32>();
    let want: Vec<f32> = frames.chunks(3).map(|frame| f32::from(frame != [0.0; 3])).collect();
    assert!(want.contains(&0.0));
    assert_eq!(step.run(&vars, &x).unwrap()[0].to_vec::<f32>(), want);
}

#[test]
fn they_train_in_half_precision() {
    for name in ["recurrent_states", "masked_tokens", "attention", "masked_attention"] {
        let (model, mut vars) = imported(&Import::new(case(name).join("model.h5"))).unwrap();
        let [x, want] = ["input", "output"].map(|stem| arrays(&case(name), stem).unwrap());
        let step = Step::new_variadic(|cx, x| {
            let (y, _) = model.call_with_masks(cx, x).remove(0);
            vec![cx.gradients(&y.mean(..), &model.params()).global_norm(), y]
        });
        let got = step.precision(Precision::BF16).run(&mut vars, &x).unwrap();
        let error = (got[1].cast(DType::F32) - &want[0]).abs().max(..).item::<f32>();
        assert!(error < 0.1 && got[0].item::<f32>() > 0.0, "{name}: {error}");
    }
}

#[test]
fn what_would_run_otherwise_in_keras_is_refused() {
    let file = edited("recurrent_cells", |model| {
        layer(model, "SimpleRNN")["config"]["stateful"] = json!(true);
        layer(model, "GRU")["config"]["time_major"] = json!(true);
        layer(model, "LSTM")["config"]["activation"] = json!("ste_sign");
        layer(model, "RNN")["config"]["cell"]["class_name"] = json!("StackedRNNCells");
    });
    let causes =
        ["`stateful`", "export_streaming", "`time_major`", "`ste_sign`", "StackedRNNCells"];
    assert_error(imported(&Import::new(&file)), &causes);
    let file = edited("attention", |model| {
        each_value(model, &mut |value| {
            if let Some(axes) = value.get_mut("attention_axes") {
                *axes = json!([2]);
            }
        });
    });
    assert_error(
        imported(&Import::new(&file)),
        &["multi_head_attention", "cannot attend over [2]"],
    );
}

#[test]
fn an_imported_recurrent_layer_streams() {
    let file = edited("recurrent_cells", |model| {
        layer(model, "InputLayer")["config"]["batch_input_shape"][1] = Value::Null;
    });
    let (model, vars) = imported(&Import::new(&file).output_layer("simple_rnn")).unwrap();
    let x = arrays(&case("recurrent_cells"), "input").unwrap().remove(0);
    let whole = predict(model.network(), &vars, &x).unwrap();
    let packed = bitgrad::export_streaming(model.network(), &vars).unwrap().to_model().unwrap();
    let mut runner = packed.with_sizes(&[("length", 1)]).unwrap().runner(x.dim(0)).unwrap();
    for step in 0..x.dim(1) {
        let got = runner.run(&x.at(1, step).to_vec::<f32>()).unwrap();
        let want = whole.at(1, step);
        agree("a step", &Tensor::new(got, want.shape()).unwrap(), &want).unwrap();
    }
}
