//! Recurrent layers in a packed model: with an open length, and as a stream.

use bitgrad::layers::{Bidirectional, Gru, QuantGru, QuantLstm, QuantSimpleRnn};
use bitgrad::prelude::*;
use bitgrad::quantizers::{DoReFa, MagnitudeAwareSign};
use bitgrad::runtime::{DeviceRunner, Limits, Model};
use bitgrad::{ErrorKind, export_network, export_streaming, scan};
use bitgrad_tests::parity::normal;
use bitgrad_tests::support::assert_error;

fn network<'a>(layer: impl Layer + 'a) -> Network<'a> {
    Network::from_layer(layer, TensorSpec::new(DType::F32, [None, None, Some(5)]))
}

/// One layer of each kind, whose products are all of codes.
fn stack(vars: &mut Vars) -> Sequential {
    let scaled = MagnitudeAwareSign::default();
    let gru =
        QuantGru::builder(vars.scope("gru"), 5, 33).recurrent_quantizer(scaled).mask_value(0.0);
    let gru = gru.return_sequences(true).build();
    let lstm = QuantLstm::builder(vars.scope("lstm"), 33, 8).kernel_quantizer(scaled);
    let lstm = lstm.recurrent_quantizer(DoReFa::weights(3)).return_sequences(true).build();
    let rnn = QuantSimpleRnn::builder(vars.scope("rnn"), 8, 4).return_sequences(true).build();
    Sequential::new().then(gru).then(lstm).then(rnn)
}

/// A fifth of its frames are padding.
fn frames(batch: usize, length: usize) -> Tensor {
    normal([batch, length, 5], 1) * normal([batch, length, 1], 2).greater(-0.85).cast(DType::F32)
}

#[test]
fn one_file_runs_at_any_length_with_the_bits_of_eval_mode() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 3);
    let [forward, backward] =
        ["a", "b"].map(|name| Gru::builder(vars.scope(name), 4, 3).return_sequences(true).build());
    let last =
        Gru::builder(vars.scope("last"), 6, 2).go_backwards(true).return_sequences(true).build();
    let net = stack(&mut vars).then(Bidirectional::new(forward, backward)).then(last);
    let model = export_network(&network(&net), &vars)?.to_model()?;
    for (batch, length) in [(1, 1), (3, 7), (2, 41)] {
        let x = frames(batch, length);
        let want = predict(&net, &vars, &x)?.to_vec::<f32>();
        let mut runner = model.with_sizes(&[("length", length)])?.runner(batch)?;
        assert_eq!(runner.run(&x.to_vec::<f32>())?, want);
        assert_eq!(DeviceRunner::new(&model, Device::cpu()).run(&[x])?[0].to_vec::<f32>(), want);
    }
    Ok(())
}

#[test]
fn a_stream_has_the_bits_of_the_whole_sequence_and_allocates_nothing() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 3);
    let (net, x) = (stack(&mut vars), frames(2, 12));
    let model = export_streaming(&network(&net), &vars)?.to_model()?;
    let whole = predict(&net, &vars, &x)?;
    for (length, is_compact) in [(1, false), (4, false), (1, true)] {
        let sized = model.with_sizes(&[("length", length)])?;
        let mut runner = if is_compact { sized.compact_runner(2)? } else { sized.runner(2)? };
        for (chunk, want) in x.chunk(1, 12 / length).iter().zip(whole.chunk(1, 12 / length)) {
            let (chunk, want) = (chunk.to_vec::<f32>(), want.to_vec::<f32>());
            let heap = allocation_counter::measure(|| assert!(runner.run(&chunk).unwrap() == want));
            assert_eq!(heap.count_total, 0);
        }
    }
    Ok(())
}

#[test]
fn a_layer_that_runs_backward_cannot_stream() {
    let mut vars = Vars::new(Device::cpu(), 3);
    let gru = Gru::builder(vars.scope("gru"), 5, 3).go_backwards(true).build();
    assert_error(export_streaming(&network(gru), &vars), &["`gru`", "scan"]);
}

#[test]
fn the_summary_counts_each_step_and_the_file_has_packed_weights() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 3);
    let lstm = QuantLstm::builder(vars.scope("lstm"), 5, 64)
        .recurrent_quantizer(DoReFa::weights(3))
        .build();
    let open = export_network(&network(&lstm), &vars)?.to_model()?.with_sizes(&[("length", 7)])?;
    for model in [open, export(&lstm, &vars, [7, 5])?.to_model()?] {
        let summary = bitgrad::Summary::of(&model)?;
        let total = summary.total();
        assert_eq!(
            *total.macs(),
            std::collections::BTreeMap::from([(1, 7 * 5 * 256), (3, 7 * 64 * 256)])
        );
        assert_eq!([1, 3].map(|bits| total.weights()[&bits]), [5 * 256, 64 * 256]);
        let row = summary.layers().iter().find(|row| row.name() == "lstm").unwrap();
        assert!(row.why_not_packed().is_none() && row.kernels().len() >= 8, "{row:?}");
    }
    Ok(())
}

#[test]
fn the_int8_report_says_that_the_products_of_a_step_stay_in_float() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 3);
    let gru = Gru::new(vars.scope("gru"), 5, 8);
    let samples = [Ok(vec![normal([16, 7, 5], 1)])];
    let (int8, report) = export(&gru, &vars, [7, 5])?.to_int8(samples, &Default::default())?;
    assert_eq!(int8.summary()?.total().weights()[&8], 5 * 24);
    let kept = report.layers().iter().filter_map(|it| Some((it.name(), it.why_float()?)));
    assert!(kept.eq([("gru", "these are the products in its loop over time")]), "{report}");
    Ok(())
}

#[test]
fn a_runner_finds_a_nan_that_a_step_would_hide_and_keeps_its_state() -> Result<()> {
    let vars = Vars::new(Device::cpu(), 0);
    let signs_of_roots = Lambda::new(|cx, x| {
        let state = cx.state("total", &Tensor::zeros([x.dim(0), 5]));
        let ([last], []) = scan(1, [state.value()], [x], |[total], [x]| {
            ([total + x.sqrt().cast(DType::Bit).cast(DType::F32)], [])
        });
        cx.carry(state, &last);
        last
    });
    let model = export_streaming(&network(signs_of_roots), &vars)?.to_model()?;
    let mut runner = model.with_sizes(&[("length", 2)])?.runner(1)?;
    assert_eq!(runner.run(&[1.0f32; 10])?, [2.0; 5]);
    assert_error(
        runner.run(&[[1.0f32; 5], [-1.0; 5]].concat()),
        &["`sqrt`", "position 1", "would hide"],
    );
    assert_eq!(runner.run(&[1.0f32; 10])?, [4.0; 5]);
    Ok(())
}

#[test]
fn the_limit_on_work_counts_each_step() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 3);
    let gru = Gru::new(vars.scope("gru"), 5, 100);
    // Each step has 30,000 products of the state, and 1,500 of the input.
    let limits = Limits::default().max_work(1_000_000);
    let load = |length| {
        Model::from_bytes_within(export(&gru, &vars, [length, 5])?.to_model()?.as_bytes(), limits)
    };
    load(5)?;
    let error = load(40).unwrap_err();
    assert!(error.kind() == ErrorKind::Format && error.to_string().contains("max_work"), "{error}");
    Ok(())
}
