//! Losses and metrics in which the ranks' rows count differently.

use super::*;

/// The last rank has nothing but the ignored label in the first batch, and no row in the last.
pub fn weighted_losses_and_counts_are_those_of_one_process(ranks: &Ranks) -> Result<()> {
    let labels = Tensor::from([0, 2, 1, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 2, 0, 0, 9, 1, 2, 2, 1]);
    let batches = Data::from_tensors([Tensor::random_normal([22, 6, 6, 2], 1), labels])?.batches(7);
    let fit = |vars: &mut Vars| {
        let network = smooth_network(vars.scope("net"), false);
        let params = vars.params("net");
        let loss = Loss::cross_entropy().class_weights([1.0, 5.0, 0.5]).ignore_label(9);
        let (plain, sgd) = (Loss::cross_entropy().ignore_label(9), Sgd::new(vars, &params, 0.02));
        Trainer::new(
            network,
            move |y, labels| loss.mean(y, labels) * 2.0 + y.square().mean(..),
            sgd,
        )
        .metric("plain", move |y, labels| plain.mean(y, labels))
        .confusion("classes", Confusion::new().ignore_label(9))
        .validation(&batches)
        .fit(vars, &batches, 2)
    };
    let (mut vars, mut alone) = (own_vars(ranks), lone_vars(ranks));
    let (together, expected) = (fit(&mut vars)?, fit(&mut alone)?);
    assert_vars_near(&vars, &alone);
    assert_eq!(together.names(), expected.names());
    // In an eval step, a sum of two losses leaves each shard to count by its rows.
    for name in expected.names().into_iter().filter(|&name| name != "val_loss") {
        let [actual, expected] = [&together, &expected].map(|history| history.last(name).unwrap());
        assert_near(name, &actual.into(), &expected.into());
    }
    Ok(())
}

/// Each rank's count is odd, and their sum is past the integers that `f32` holds.
pub fn counts_add_up_exactly(ranks: &Ranks) -> Result<()> {
    const COUNT: i32 = (1 << 24) + 1;
    let mut step = Step::new(|cx, [counts]| {
        internal::report_confusion_matrix(cx, "all", counts, false);
        []
    });
    let outcome = step.run(&mut own_vars(ranks), &[Tensor::from([[COUNT, 0], [1, 4097]])])?;
    let matrix = outcome.metrics().confusion_matrix("all").expect("it was reported");
    let expected = [COUNT as u64, 0, 1, 4097].map(|count| count * ranks.count() as u64);
    assert_eq!(matrix.rows().collect::<Vec<_>>().concat(), expected);
    Ok(())
}
