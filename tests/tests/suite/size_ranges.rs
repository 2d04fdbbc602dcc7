//! A `forward` may branch on a size. Its file then never runs where the other branch holds.

use bitgrad::layers::{Gru, MultiHeadAttention};
use bitgrad::prelude::*;
use bitgrad::quantizers::{Quantized, Quantizer};
use bitgrad::{Error, ErrorKind, export_network, export_streaming};
use bitgrad_tests::support::assert_error;

use crate::open_sizes::{assert_equals_eval, images, new_vars, of, packed, sequences};

type Body = fn(&Cx, &Tensor) -> Tensor;
/// Of the input's shape.
type Condition = fn(&[usize]) -> bool;

/// Doubles its input, but negates it at the shapes that `is_other` picks.
fn branching(spec: TensorSpec, is_other: Condition) -> Network<'static> {
    of(spec, move |cx, x| cx.named("odd", || if is_other(x.shape()) { -x } else { x * 2.0 }))
}

#[test]
fn a_threshold_ends_the_range() {
    let bodies: [(usize, Body); 4] = [
        (400, |_, x| if x.dim(1) > 400 { -x } else { x * 2.0 }),
        (512, |_, x| x.slice(1, ..x.dim(1).min(512))),
        (777, |_, x| x * if x.dim(1) <= 777 { 2.0 } else { 3.0 }),
        (1000, |cx, x| match x.dim(1) {
            ..=1000 => x * 2.0,
            _ => cx.fail(Error::new(ErrorKind::Shape, "too long")),
        }),
    ];
    for (most, body) in bodies {
        let network = of(sequences(1), body);
        let model = assert_equals_eval(&network, &new_vars(), &[&[1, 1, 1], &[1, most, 1]]);
        assert_eq!(model.axis_range("length"), Some(1..=most));
        let beyond = model.with_sizes(&[("length", most + 1)]);
        assert_error(beyond, &[&format!("\"length\" must be at most {most}")]);
    }
}

#[test]
fn a_size_that_the_code_reads_runs_only_where_it_was_traced() {
    let (network, line) = (of(sequences(1), |_, x| x * (1 + x.dim(1) / 5000) as f32), line!());
    let model = packed(&network, &new_vars());
    assert_eq!(model.axis_range("length"), Some(1..=4096));
    let place = format!("`Tensor::dim` at size_ranges.rs:{line}");
    assert_error(model.with_sizes(&[("length", 4097)]), &[&place, "with_axis_range"]);
    assert!(!model.as_bytes().windows(6).any(|word| word == b"suite/"));

    // Each trace of this one makes a mask of its own, so there are fewer.
    let network = of(sequences(1), |_, x| Tensor::ones([x.dim(1), x.dim(1)]).matmul(x));
    assert_eq!(packed(&network, &new_vars()).axis_range("length"), Some(1..=256));
}

#[test]
fn a_stream_is_refused_if_its_whole_would_take_another_branch() {
    let (vars, network) = (new_vars(), branching(sequences(1), |shape| shape[1] > 400));
    assert_error(export_streaming(&network, &vars), &["length 401", "`odd`"]);
    assert!(export_streaming(&network.with_axis_range("length", 1..=400), &vars).is_ok());
}

#[test]
fn no_way_to_a_size_goes_unnoticed() {
    #[derive(Debug)]
    struct Odd;

    impl Quantizer for Odd {
        fn bits(&self) -> u32 {
            1
        }

        fn quantize(&self, cx: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
            SteSign::default().quantize(cx, &if x.dim(1) == 77 { -x } else { x * 2.0 }, &[])
        }
    }

    fn unless(is_other: bool, x: &Tensor) -> Tensor {
        if is_other { -x } else { x * 2.0 }
    }

    let bodies: [Body; 6] = [
        |_, x| unless(x.size() == 77 * x.dim(0), x),
        |_, x| unless(x.max_pool(2, 2, Padding::Same).dim(1) == 39, x),
        |_, x| unless(x.flatten(0).dim(0) == 77 * x.dim(0), x),
        |_, x| unless(x.chunk(1, 12).len() == 11, x),
        |_, x| unless(x.full_like(1.0).shape()[1] == 77, x),
        |_, x| {
            let rows = x.transpose(1, 2);
            let (_, [y]) =
                bitgrad::scan(1, [], [&rows], |[], [x]| ([], [unless(x.dim(1) == 77, x)]));
            y
        },
    ];
    for body in bodies {
        assert_error(export_network(&of(sequences(1), body), &new_vars()), &["cannot export"]);
    }
    let mut vars = new_vars();
    let layer = QuantDense::builder(vars.scope("dense"), 1, 2).input_quantizer(Odd).build();
    assert_error(export_network(&Network::from_layer(layer, sequences(1)), &vars), &["length 77"]);
}

#[test]
fn layers_and_reads_of_fixed_sizes_leave_an_axis_without_a_limit() {
    let mut vars = new_vars();
    let layers = Sequential::new()
        .then(MultiHeadAttention::builder(vars.scope("attention"), 4, 2, 2).causal(true).build())
        .then(Gru::builder(vars.scope("gru"), 4, 4).return_sequences(true).build())
        .then(Lambda::new(|_, x| x / x.dim(-1) as f32 + Tensor::ones([x.dim(0), 1, 1])));
    let model = packed(&Network::from_layer(layers, sequences(4)), &vars);
    assert_eq!(model.axis_range("length"), Some(1..=usize::MAX));

    let network = of(images(1), |_, x| x.slice(2, ..x.dim(2).min(300)));
    let model = packed(&network.with_axis_range("width", 1..=300), &vars);
    assert_eq!(model.axis_range("height"), Some(1..=usize::MAX));
}

#[test]
fn code_that_reads_two_axes_must_state_their_ranges() {
    let (vars, network) = (new_vars(), branching(images(1), |shape| shape[1] == 7 * shape[2] + 1));
    let height = ".with_axis_range(\"height\", 1..=4096)";
    let width = ".with_axis_range(\"width\", 1..=4096)";
    let words = ["`Tensor::shape`", "`odd`", "size_ranges.rs", &format!("network{height}{width}`")];
    assert_error(export_network(&network, &vars), &words);
    let network = network.with_axis_range("height", 1..=40);
    assert_error(export_network(&network, &vars), &[&format!("network{width}`")]);
    let exported = export_network(&network.clone().with_axis_range("width", 3..=40), &vars);
    assert_error(exported, &["height 22, width 3", "`odd`"]);
    assert_equals_eval(&network.with_axis_range("width", 6..=40), &vars, &[&[1, 36, 6, 1]]);
}

#[test]
fn the_ends_of_stated_ranges_show_a_branch_on_area_or_aspect() {
    let conditions: [Condition; 3] = [
        |shape| shape[1] * shape[2] > 1_000_000,
        |shape| shape[1] > 900 * shape[2],
        |shape| shape[1] * shape[2] < 20,
    ];
    for is_other in conditions {
        let network = branching(images(1), is_other).with_axis_range("height", 1..=1024);
        let exported = export_network(&network.with_axis_range("width", 1..=1024), &new_vars());
        assert_error(exported, &["`odd`"]);
    }
}

#[test]
fn a_branch_between_two_sizes_that_agree_is_refused_by_name() {
    let conditions: [(&str, Condition); 4] = [
        ("length 77", |shape| shape[1] == 77),
        ("length 201", |shape| (201..210).contains(&shape[1])),
        ("length 3333", |shape| shape[1] == 3333),
        ("length 5:", |shape| shape[1] % 97 == 5),
    ];
    for (place, is_other) in conditions {
        let exported = export_network(&branching(sequences(1), is_other), &new_vars());
        assert_error(exported, &[place, "`odd`", "with_axis_range"]);
    }
}

#[test]
fn a_stated_range_is_traced_at_every_size_and_is_the_file_s() {
    let (vars, network) = (new_vars(), branching(sequences(1), |shape| shape[1] > 300));
    assert_error(export_network(&network, &vars), &["`odd`", "with_axis_range"]);
    for (least, most) in [(1, 300), (301, 330), (5, 8), (1000, 1 << 30)] {
        let network = network.clone().with_axis_range("length", least..=most);
        let model = assert_equals_eval(&network, &vars, &[&[2, least, 1], &[1, least + 3, 1]]);
        assert_eq!(model.axis_range("length"), Some(least..=most));
        assert_error(model.with_sizes(&[("length", least - 1)]), &["must be at least"]);
        assert_error(model.with_sizes(&[("length", most + 1)]), &["must be at most"]);
    }
    let stated = |network: &Network<'static>, axis: &str, range| {
        export_network(&network.clone().with_axis_range(axis, range), &vars)
    };
    assert_error(stated(&network, "length", 1..=301), &["length 301", "`odd`"]);
    assert_error(stated(&network, "time", 1..=9), &["`time`", "no open axis", "\"length\""]);
    assert_error(stated(&network, "length", 0..=9), &["0..=9", "within 1..="]);
    assert_error(stated(&network, "length", 9..=9), &["three sizes"]);

    let rare = branching(sequences(1), |shape| shape[1] == 3333);
    assert_error(stated(&rare, "length", 3000..=3400), &["length 3333", "`odd`"]);
    let rare =
        branching(images(1), |shape| shape[1..3] == [13, 7]).with_axis_range("width", 4..=16);
    assert_error(stated(&rare, "height", 4..=16), &["height 13, width 7", "`odd`"]);
}

#[test]
fn a_step_that_only_great_sizes_show_is_followed() {
    let network =
        of(sequences(1), |_, x| x.pad(1, 0, x.dim(1).next_multiple_of(512) - x.dim(1), 1.0));
    assert_equals_eval(&network, &new_vars(), &[&[1, 1, 1], &[1, 513, 1], &[1, 2000, 1]]);
    let network = network.with_axis_range("length", 1..=100_000);
    assert_equals_eval(&network, &new_vars(), &[&[1, 1, 1], &[1, 513, 1], &[1, 5000, 1]]);
}

#[test]
fn a_branch_on_the_batch_size_is_refused_and_a_shortcut_is_not() {
    let (vars, spec) = (new_vars(), TensorSpec::batch_of(DType::F32, [3]));
    let conditions: [(&str, Condition); 2] =
        [("batch of 1:", |shape| shape[0] == 1), ("batch of 1031", |shape| shape[0] > 256)];
    for (place, is_other) in conditions {
        assert_error(export_network(&branching(spec.clone(), is_other), &vars), &[place, "`odd`"]);
    }
    let network = of(spec, |_, x| match x.dim(0) {
        1 => x + x,
        _ => x * 2.0,
    });
    assert_equals_eval(&network, &vars, &[&[1, 3], &[2, 3]]);
}
