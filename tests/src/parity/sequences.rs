//! The table of scans and recurrent layers. The layers' values are held against Keras's by their own
//! crate, and the scan's gradient against that of a loop by the suite.

use bitgrad::layers::*;
use bitgrad::prelude::*;
use bitgrad::quantizers::{AbsMax, AbsMean, MagnitudeAwareSign};
use bitgrad::{scan, scan_reversed};

use super::{Case, normal, positions};

fn row<L: Layer + 'static>(name: &str, build: fn(Scope) -> L) -> Case {
    Case::layer(name, build).on([normal([2, 3, 5], 1)])
}

pub fn sequences() -> Vec<Case> {
    let sums = |[total]: &[Tensor; 1], [x]: &[Tensor; 1]| ([total * 2.0 + x], [total + x]);
    let small = || [Tensor::from([1.0, 0.0]), Tensor::from([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])];
    let padded =
        || normal([2, 3, 5], 1) * Tensor::from([[1.0, 1.0, 0.0], [0.0, 1.0, 1.0]]).unsqueeze(-1);
    vec![
        Case::op("scan", move |[first, x]| scan(1, [first], [x], sums).1[0].clone())
            .gives(small(), [[2.0, 5.0, 11.0], [4.0, 9.0, 19.0]])
            .on([normal([3, 37], 1), normal([3, 4, 37], 2)]),
        Case::op("scan_reversed", move |[first, x]| {
            scan_reversed(1, [first], [x], sums).1[0].clone()
        })
        .gives(small(), [[13.0, 7.0, 4.0], [21.0, 11.0, 6.0]]),
        Case::op("scan along the first axis, with a gather", |[table, ids]| {
            let first = table.slice(0, ..2);
            scan(0, [&first], [ids], |[h], [ids]| ([(h * table.gather(0, ids)).sin()], [])).0[0]
                .clone()
        })
        .on([normal([7, 3], 1), positions([4, 2], 7)]),
        row("SimpleRnn", |s| SimpleRnn::builder(s, 5, 3).return_sequences(true).build()),
        row("QuantSimpleRnn", |s| QuantSimpleRnn::new(s, 5, 3)),
        row("Gru", |s| Gru::builder(s, 5, 3).dropout(0.25).recurrent_dropout(0.25).build()),
        row("QuantGru", |s| {
            let gru =
                QuantGru::builder(s, 5, 33).recurrent_quantizer(MagnitudeAwareSign::default());
            gru.reset_after(false).return_sequences(true).go_backwards(true).build()
        })
        .on_large([normal([512, 3, 5], 1)]),
        row("Lstm", |s| Lstm::new(s, 5, 3)),
        row("QuantLstm", |s| {
            QuantLstm::builder(s, 5, 3).state_quantizer(AbsMax).recurrent_quantizer(AbsMean).build()
        }),
        Case::layer("Masking", |_| Masking::new(0.0)).on([padded()]),
        Case::model("Bidirectional: Recurrent, RecurrentOutput", |mut s| {
            let [a, b] = ["a", "b"]
                .map(|name| SimpleRnn::builder(s.scope(name), 5, 2).return_sequences(true).build());
            let both = Bidirectional::new(a, b);
            move |cx: &Cx, [x, h]: &[Tensor; 2]| {
                both.call(cx, x, Some(&Masking::new(0.0).mask(x)), &[h.clone(), -h]).output
            }
        })
        .on([padded(), normal([2, 2], 2)]),
    ]
}
