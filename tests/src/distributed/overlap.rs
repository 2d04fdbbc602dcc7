//! Sums that are under way while a rank goes on computing.

use bitgrad::{Error, ErrorKind};
use bitgrad_ir::Sum;

use super::*;

/// Four matrices make three buckets, of which only the first matrix's is ready last. A rank that runs
/// eagerly starts none early, and has the same bits.
pub fn gradients_cross_during_the_backward_pass(ranks: &Ranks) -> Result<()> {
    const SIDE: usize = 160;
    let step_of = |vars: &mut Vars| {
        let initializer = Initializer::RandomNormal(0.0, 0.1);
        let params = [0, 1, 2, 3].map(|layer| {
            vars.scope("net").var(layer, [SIDE, SIDE]).initializer(initializer).param()
        });
        Step::new(move |cx, [x]| {
            let y = params.iter().fold(x.clone(), |x, param| x.matmul(&cx.read(param)));
            let gradients = cx.gradients(&y.square().mean(..), &params);
            params.each_ref().map(|param| gradients.get(param).unwrap().clone())
        })
    };
    let (mut vars, mut alone) = (own_vars(ranks), lone_vars(ranks));
    let (step, group) = (step_of(&mut vars), internal::group(&vars).unwrap().clone());
    let whole = Tensor::random_normal([2 * ranks.count(), SIDE], 3);
    let shard = [whole.slice(0, 2 * ranks.rank()..2 * ranks.rank() + 2)];
    let wanted = step_of(&mut alone).run(&mut alone, &[whole])?;
    let mut seen = Vec::new();
    for eager in [false, is_last(ranks), true] {
        let before = group.overlapped_bytes();
        let outcome = step.clone().eager(eager).run(&mut vars, &shard)?;
        // NCCL's sums pass the group by.
        if !ranks.device().is_gpu() {
            let early = if eager { 0 } else { 3 * SIDE * SIDE * size_of::<f32>() };
            assert_eq!(group.overlapped_bytes() - before, early as u64);
        }
        for (gradient, expected) in outcome.outputs().iter().zip(wanted.outputs()) {
            assert_near("a gradient", gradient, expected);
            seen.extend(gathered(&vars, internal::bytes(gradient).unwrap()));
        }
    }
    let first = &seen[..4 * ranks.count()];
    assert!(
        seen == [first; 3].concat()
            && first.chunks(ranks.count()).all(|it| it[1..] == it[..it.len() - 1])
    );
    Ok(())
}

/// However many of them the rank has started, the others get its error, and the job can go on.
pub fn a_rank_may_fail_while_sums_are_under_way(ranks: &Ranks) -> Result<()> {
    let group = internal::group(&own_vars(ranks)).unwrap().clone();
    let terms = [vec![1.0], vec![2.0; 2], vec![3.0; 3]];
    let add_up = |fails_after: Option<usize>| -> Result<()> {
        terms.iter().take(fails_after.unwrap_or(terms.len())).for_each(|own| group.start(own));
        if fails_after.is_some() {
            return Err(Error::new(ErrorKind::Io, "the planted error"));
        }
        for own in &terms {
            let mut total = vec![0.0; own.len()];
            group.sum(own, &mut total)?;
            assert_eq!(total, vec![own[0] * ranks.count() as f32; own.len()]);
        }
        Ok(())
    };
    for started in 0..=terms.len() {
        for fails in [true, false] {
            group.meet("starting a check", [0; 2])?;
            let result = group.conclude(add_up((fails && is_last(ranks)).then_some(started)));
            assert_eq!(result.err().map(|error| error.kind()), fails.then_some(ErrorKind::Io));
        }
    }
    Ok(())
}
