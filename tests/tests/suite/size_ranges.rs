//! A `forward` may branch on a size. Its file then never runs where the other branch holds.

use bitgrad::prelude::*;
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
    let bodies: [(usize, Body); 5] = [
        (400, |_, x| if x.dim(1) > 400 { -x } else { x * 2.0 }),
        (512, |_, x| x.slice(1, ..x.dim(1).min(512))),
        (777, |_, x| x * if x.dim(1) <= 777 { 2.0 } else { 3.0 }),
        (70_000, |_, x| x * x.dim(1).min(70_000) as f32),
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
fn a_range_ends_where_the_traces_do() {
    let network = branching(sequences(1), |shape| shape[1] > 100_000_000);
    let model = export_streaming(&network, &new_vars()).unwrap().into_model().unwrap();
    assert_eq!(model.axis_range("length"), Some(1..=1 << 24));
    // Each trace holds this one's positions, so they stop sooner.
    let network = of(sequences(1), |_, x| x + Tensor::arange(x.dim(1)).unsqueeze(1));
    assert_eq!(packed(&network, &new_vars()).axis_range("length"), Some(1..=1 << 20));
}

#[test]
fn no_pair_of_sizes_in_range_takes_a_branch_on_area_or_aspect() {
    let conditions: [Condition; 3] = [
        |shape| shape[1] * shape[2] > 1_000_000,
        |shape| shape[1] > 8 * shape[2],
        |shape| shape[1] * shape[2] < 20,
    ];
    for is_other in conditions {
        let model = packed(&branching(images(1), is_other), &new_vars());
        let [heights, widths] = ["height", "width"].map(|axis| model.axis_range(axis).unwrap());
        assert!(heights.contains(&224) && widths.contains(&224), "{heights:?} by {widths:?}");
        for height in [*heights.start(), *heights.end()] {
            for width in [*widths.start(), *widths.end()] {
                assert!(!is_other(&[1, height, width]), "{height} by {width}");
            }
        }
    }
}

#[test]
fn a_branch_between_two_sizes_that_agree_is_refused_by_name() {
    let conditions: [(&str, Condition); 3] = [
        ("length 77", |shape| shape[1] == 77),
        ("length 201", |shape| (201..210).contains(&shape[1])),
        ("length 4097", |shape| shape[1] == 4097),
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
