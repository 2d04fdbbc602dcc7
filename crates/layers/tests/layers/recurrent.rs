//! The recurrent layers against what `record_recurrent.py` recorded, and their options.

use bitgrad_autograd::internal::{self, Execution};
use bitgrad_autograd::{DType, Initializer, Scope, Step, Tensor, Var};
use bitgrad_ir::Op;
use bitgrad_layers::Layer;
use bitgrad_layers::layers::*;
use bitgrad_layers::quantizers::{Lsq, MagnitudeAwareSign};
use serde_json::{Map, Value, from_value};

use crate::support::{assert_error, backward, fresh, get, pattern, predict};

fn mask() -> Tensor {
    Tensor::from([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]])
}

fn layer(scope: Scope<'_>, words: &[&str]) -> Recurrent {
    let has = |word| words.contains(&word);
    let gating = if has("hard") { Activation::HardSigmoid } else { Activation::Sigmoid };
    let scaled = MagnitudeAwareSign::default();
    macro_rules! build {
        ($float:ident $quant:ident $($own:tt)*) => {
            match has("quantized") {
                false => build!(@ $float::builder(scope, 3, 2) $($own)*),
                true => build!(@ $quant::builder(scope, 3, 2).kernel_quantizer(scaled).recurrent_quantizer(scaled) $($own)*),
            }
        };
        (@ $builder:expr) => {
            $builder
                .return_sequences(has("sequences"))
                .go_backwards(has("backwards"))
                .zero_output_for_mask(has("zeros"))
                .use_bias(!has("no_bias"))
                .activation(if has("softsign") { Activation::Softsign } else { Activation::Tanh })
                .build()
                .into()
        };
    }
    match words[0] {
        "simple" => build!(SimpleRnn QuantSimpleRnn),
        "lstm" => build!(Lstm QuantLstm.recurrent_activation(gating)),
        cell => build!(Gru QuantGru.recurrent_activation(gating).reset_after(cell == "gru")),
    }
}

#[test]
fn outputs_states_and_gradients_are_kerass() {
    let cases: Map<String, Value> =
        serde_json::from_str(include_str!("../fixtures/recurrent.json")).unwrap();
    for ((name, recorded), eager) in cases.iter().flat_map(|case| [(case, true), (case, false)]) {
        let (words, mut vars) = (name.split(' ').collect::<Vec<_>>(), fresh());
        let first = layer(vars.scope("a"), &words);
        let second = words.contains(&"both").then(|| layer(vars.scope("b"), &words));
        for (seed, weight) in (1..).zip(vars.params("")) {
            vars.set(&weight, &(pattern(weight.shape(), seed) * 0.7)).unwrap();
        }
        let x = vars.scope("").var("x", [4, 5, 3]).value(&pattern(&[4, 5, 3], 0)).param();
        let count = (1 + u64::from(words[0] == "lstm")) * (1 + u64::from(second.is_some()));
        let state =
            |seed| vars.scope("").var(seed, [4, 2]).value(&(pattern(&[4, 2], seed) * 0.7)).param();
        let states: Vec<Var> =
            (10..10 + count).filter(|_| words.contains(&"initial")).map(state).collect();
        let (mask, params) = (words.contains(&"mask").then(mask), vars.params(""));

        let step = Step::new_variadic(|cx, _| {
            let (x, initial) =
                (cx.read(&x), states.iter().map(|it| cx.read(it)).collect::<Vec<_>>());
            let RecurrentOutput { output, states, .. } = match second.clone() {
                Some(second) => {
                    Bidirectional::new(first.clone(), second).call(cx, &x, mask.as_ref(), &initial)
                }
                None => first.call(cx, &x, mask.as_ref(), &initial),
            };
            let results = [vec![output], states].concat();
            let terms =
                (20..).zip(&results).map(|(seed, y)| (y * pattern(y.shape(), seed)).sum(..));
            let gradients = cx.gradients(&terms.reduce(|a, b| a + b).unwrap(), &params);
            results.iter().chain(gradients.iter().map(|(_, gradient)| gradient)).cloned().collect()
        });
        let got = step.eager(eager).run(&mut vars, &[]).unwrap().into_outputs();
        let wanted: Vec<Vec<f32>> = from_value(recorded.clone()).unwrap();
        assert_eq!(got.len(), wanted.len(), "{name}");
        for (position, (got, want)) in got.iter().map(Tensor::to_vec::<f32>).zip(wanted).enumerate()
        {
            let limit = 2e-5 * want.iter().fold(1.0, |largest: f32, x| largest.max(x.abs()));
            let is_close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= limit);
            assert!(
                is_close && got.len() == want.len(),
                "{name}, {position}: {got:?} is not {want:?}"
            );
        }
    }
}

#[test]
fn a_quantized_layer_multiplies_bits_and_quantizes_its_kernel_once() {
    for (cell, gates) in [("simple", 1), ("gru", 3), ("gru_reset_before", 3), ("lstm", 4)] {
        let mut vars = fresh();
        let layer = layer(vars.scope("rnn"), &[cell, "quantized"]);
        let step = Step::eval(|cx, [x]| [layer.forward(cx, x)]);
        let pass = internal::pass(&step, &vars, &[Tensor::ones([4, 5, 3])], Execution::Captured);
        let graph = pass.unwrap().trace.unwrap().graph;
        let Some(Op::Scan(scan)) = graph.nodes().last().map(|node| &node.op) else {
            panic!("{graph}")
        };
        for graph in [&graph, scan.body()] {
            let products = graph.nodes().iter().filter(|node| node.op.is_product());
            let factors: Vec<_> =
                products.flat_map(|node| graph.types_of(&node.operands)).collect();
            assert_eq!(
                factors.iter().map(|ty| ty.dtype).collect::<Vec<_>>(),
                vec![DType::Bit; 2 * gates]
            );
        }
        let body = scan.body();
        let mut products = body.nodes().iter().filter(|node| node.op.is_product());
        assert!(products.all(|node| body.inputs().contains(&node.operands[1])), "{body}");
    }
}

#[test]
fn padding_changes_neither_results_nor_gradients_whatever_it_holds() {
    let x = pattern(&[1, 3, 3], 0);
    let run = |x: &Tensor| {
        let mut vars = fresh();
        let gru = QuantGru::builder(vars.scope("gru"), 3, 4).mask_value(f32::NAN).build();
        let mut results = backward(&gru, &mut vars, x);
        results.last_mut().unwrap().retain(|&gradient| gradient != 0.0);
        results
    };
    let (plain, padded) = (run(&x), run(&x.pad(1, 2, 4, f32::NAN)));
    assert_eq!(plain.len(), padded.len());
    plain
        .iter()
        .zip(&padded)
        .for_each(|(plain, padded)| crate::support::assert_close(padded, plain));
}

#[test]
fn an_lstm_starts_with_its_forget_gate_open() {
    let mut vars = fresh();
    Lstm::builder(vars.scope("open"), 3, 2).bias_initializer(Initializer::Constant(0.5)).build();
    Lstm::builder(vars.scope("plain"), 3, 2).unit_forget_bias(false).build();
    assert_eq!(get(&vars, "open/bias"), [0.5, 0.5, 1.0, 1.0, 0.5, 0.5, 0.5, 0.5]);
    assert_eq!(get(&vars, "plain/bias"), [0.0; 8]);
}

#[test]
fn dropout_drops_the_same_channels_at_each_step_and_only_in_training() {
    let identity = Tensor::from([[1.0]]);
    let x = Tensor::ones([64, 3, 1]);
    for is_recurrent in [false, true] {
        let (mut vars, rates) = (fresh(), if is_recurrent { [0.0, 0.5] } else { [0.5, 0.0] });
        let rnn = SimpleRnn::builder(vars.scope("rnn"), 1, 1).activation(Activation::Linear);
        let rnn = rnn.kernel_value(&identity).recurrent_value(&identity).return_sequences(true);
        let rnn = rnn.dropout(rates[0]).recurrent_dropout(rates[1]).build();
        assert_eq!(predict(&rnn, &vars, &x).unwrap().to_vec::<f32>(), [1.0, 2.0, 3.0].repeat(64));
        let mut rows: Vec<_> = backward(&rnn, &mut vars, &x)[0].chunks(3).map(Vec::from).collect();
        rows.sort_by(|a, b| a.partial_cmp(b).unwrap());
        rows.dedup();
        let want =
            if is_recurrent { [[1.0; 3], [1.0, 3.0, 7.0]] } else { [[0.0; 3], [2.0, 4.0, 6.0]] };
        assert_eq!(rows, want);
    }
}

#[test]
fn a_state_quantizer_sets_its_step_from_the_data_and_learns_it() {
    let mut vars = fresh();
    let quantizer = Lsq::activations(4).signed(true);
    let gru = QuantGru::builder(vars.scope("gru"), 3, 4).state_quantizer(quantizer).build();
    let before = get(&vars, "gru/state_quantizer/step");
    let results = backward(&gru, &mut vars, &pattern(&[4, 5, 3], 0));
    assert_ne!(get(&vars, "gru/state_quantizer/step"), before);
    assert!(results[1].len() == 1 && results[1][0] != 0.0, "{:?}", results[1]);
}

#[test]
fn mistakes_are_named() {
    let mut vars = fresh();
    let lstm = Lstm::new(vars.scope("lstm"), 3, 2);
    for shape in [&[4, 3][..], &[4, 0, 3], &[4, 5, 2]] {
        assert_error(predict(&lstm, &vars, &Tensor::ones(shape)), &["lstm", "[batch, time, 3]"]);
    }
    let call = |mask: Option<Tensor>, initial: &[Tensor]| {
        let mut step = Step::eval(|cx, [x]| [lstm.call(cx, x, mask.as_ref(), initial).output]);
        step.run(&vars, &[Tensor::ones([4, 5, 3])])
    };
    assert_error(call(Some(Tensor::ones([4, 6])), &[]), &["lstm", "mask of shape [4, 5]"]);
    assert_error(
        call(None, &[Tensor::ones([4, 2])]),
        &["lstm", "2 initial states of shape [4, 2]"],
    );
    Gru::builder(vars.scope("gru"), 3, 2).recurrent_dropout(1.0).build();
    assert_error(vars.check(), &["gru", "dropout"]);
    let mut vars = fresh();
    Lstm::new(vars.scope("empty"), 3, 0);
    assert_error(vars.check(), &["empty", "at least 1"]);
}
