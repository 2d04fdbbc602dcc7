use bitgrad::prelude::*;

use super::one_to_six;
use crate::parity::{Case, normal, signs};

/// A row with small exact values, and a volume whose axes are not multiples of any vector.
fn reduction(name: &str, op: fn(&Tensor) -> Tensor, x: Tensor, y: impl Into<Tensor>) -> Case {
    Case::op(name, move |[x]| op(x)).gives([x], y).on([normal([5, 3, 37], 1)])
}

/// Ops that combine the elements along axes.
pub fn reductions() -> Vec<Case> {
    let tied = || Tensor::from([[3.0, -1.0, 3.0], [-2.0, 0.0, -2.0]]);
    let large = || [normal([67, 19, 65], 1)];
    // Their exponentials are 1, 3 and 2, 2.
    let logs = || Tensor::from([[0.0, 3f32.ln()], [2f32.ln(), 2f32.ln()]]);
    let shares = [[0.25f32, 0.75], [0.5, 0.5]];
    vec![
        reduction("sum of all", |x| x.sum(..), one_to_six(), 21.0).on_large(large()),
        reduction("sum of the first axis", |x| x.sum(0), one_to_six(), [5.0, 7.0, 9.0]),
        reduction("sum of the last axis", |x| x.sum(Keep(-1)), one_to_six(), [[6.0], [15.0]])
            .on_large(large()),
        Case::op("sum of a middle axis", |[x]| x.sum(1))
            .gives([one_to_six().reshape([1, 3, 2])], [[9.0, 12.0]])
            .on([normal([5, 3, 37], 1)])
            .on_large(large()),
        Case::op("sum of axes apart", |[x]| x.sum([2, 0]))
            .gives([one_to_six().reshape([1, 3, 2])], [3.0, 7.0, 11.0])
            .on([normal([5, 3, 37], 1)]),
        reduction("sum of signs", |x| signs(x).sum(-1), tied(), [1.0, -1.0]),
        reduction("sum of bools", |x| x.less(0.0).sum(-1), tied(), [1, 2]).without_gradient(),
        reduction("sum of integers", |x| x.cast(DType::I32).sum(-1), tied(), [5, -4])
            .without_gradient(),
        reduction("norm", |x| x.norm(-1), Tensor::from([[3.0, -4.0], [0.0, 2.0]]), [5.0, 2.0]),
        reduction("mean", |x| x.mean(-1), one_to_six(), [2.0, 5.0]),
        reduction("variance", |x| x.variance(0), one_to_six(), [2.25; 3]),
        Case::op("variance of leading axes", |[x]| x.variance([0, 1]))
            .on([normal([5, 3, 37], 1)])
            .on_large(large()),
        reduction("max", |x| x.max(-1), tied(), [3.0, 0.0]).on_large(large()),
        reduction("max of all", |x| x.max(..), tied(), 3.0),
        Case::op("max of axes apart", |[x]| x.max([0, 2])).on([normal([5, 3, 37], 1).round()]),
        reduction("min", |x| x.min(1), tied(), [-1.0, -2.0]),
        reduction("argmax", |x| x.argmax(-1), tied(), [0, 1]).without_gradient(),
        reduction("argmin", |x| x.argmin(1), tied(), [1, 0]).without_gradient(),
        reduction("logsumexp", |x| x.logsumexp(-1), logs(), [4f32.ln(); 2])
            .gives([Tensor::from([1000.0, 0.0])], 1000.0),
        reduction("softmax", |x| x.softmax(-1), logs(), shares),
        reduction(
            "softmax of the first axis",
            |x| x.softmax(0),
            logs(),
            [[1.0 / 3.0, 0.6], [2.0 / 3.0, 0.4]],
        ),
        reduction("log_softmax", |x| x.log_softmax(-1), logs(), shares.map(|row| row.map(f32::ln)))
            .gives([Tensor::from([100.0, 0.0, -100.0])], [0.0, -100.0, -200.0]),
    ]
}
