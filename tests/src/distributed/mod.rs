//! Checks of data-parallel training. Every rank runs each of them: as a thread in the test suite,
//! and as an MPI process in the `ranks` binary.

mod failures;
mod fitting;
mod overlap;
mod steps;
mod weights;

use bitgrad::data::Batches;
use bitgrad::prelude::*;
use bitgrad_autograd::internal;

use crate::support::{state, values};

/// It panics or returns an error if it finds a fault.
pub type Check = fn(&Ranks) -> Result<()>;

/// Hands the name of every check to a macro.
#[macro_export]
macro_rules! distributed_checks {
    ($take:ident) => {
        $take! {
            uneven_and_empty_shards_give_the_gradient_of_the_whole_batch
            synchronized_batch_norm_matches_one_process
            batch_norm_is_per_rank_by_default_and_its_moving_statistics_are_averaged
            ranks_hold_the_same_bits_after_every_step_eager_or_compiled
            gradients_cross_in_several_buckets
            gradients_cross_during_the_backward_pass
            a_rank_may_fail_while_sums_are_under_way
            ranks_take_the_first_ranks_variables_at_the_start_and_after_a_change
            dropout_differs_by_rank
            an_overflow_on_one_rank_skips_the_step_on_all
            bop_sees_the_averaged_gradient
            shards_are_disjoint_and_cover_each_batch
            fit_and_evaluate_report_the_metrics_of_one_process
            the_first_rank_saves_and_any_number_of_ranks_resumes
            weighted_losses_and_counts_are_those_of_one_process
            counts_add_up_exactly
            different_models_are_refused
            different_data_or_histories_are_refused
            an_error_in_one_ranks_step_fails_it_on_all_and_changes_nothing
            a_nan_is_traced_to_its_rank
            an_error_in_one_ranks_callback_ends_fit_on_all
            an_integer_that_differs_by_rank_is_refused
        }
    };
}

pub use {failures::*, fitting::*, overlap::*, steps::*, weights::*};

fn own_vars(ranks: &Ranks) -> Vars {
    Vars::new(ranks.device(), 7).distributed(ranks)
}

/// The same variables for a process that is alone.
fn lone_vars(ranks: &Ranks) -> Vars {
    Vars::new(ranks.device(), 7)
}

fn is_last(ranks: &Ranks) -> bool {
    ranks.rank() + 1 == ranks.count()
}

/// What each rank has.
fn gathered(vars: &Vars, own: &[u8]) -> Vec<Vec<u8>> {
    let group = internal::group(vars).expect("there are several ranks");
    group.gather("in a check", own).expect("all ranks are in the check")
}

#[track_caller]
fn assert_same_on_all_ranks(vars: &Vars) {
    let own: Vec<u8> = state(vars).into_iter().flat_map(|(_, bytes)| bytes).collect();
    assert!(gathered(vars, &own).iter().all(|theirs| *theirs == own), "the ranks differ");
}

/// Within rounding: a few units in the last place of sums of some tens of terms.
#[track_caller]
fn assert_near(name: &str, actual: &Tensor, expected: &Tensor) {
    let (actual, expected) = (values(actual), values(expected));
    let largest = expected.iter().fold(1.0_f32, |largest, x| largest.max(x.abs()));
    let near = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-5 * largest;
    assert!(
        actual.len() == expected.len() && actual.iter().zip(&expected).all(near),
        "{name}: got {actual:?}, expected {expected:?}"
    );
}

#[track_caller]
fn assert_vars_near(actual: &Vars, expected: &Vars) {
    assert_eq!(actual.iter().len(), expected.iter().len());
    for ((var, actual), (_, expected)) in actual.iter().zip(expected.iter()) {
        assert_near(var.path(), actual, expected);
    }
}

/// Images of 6 by 6 by 2 in three classes, in batches of 7. The last has one row.
fn images() -> Batches {
    let labels = Tensor::new(&[0, 1, 2].repeat(5), [15]).expect("the shape fits");
    let data = Data::from_tensors([Tensor::random_normal([15, 6, 6, 2], 1) + 3.0, labels]);
    data.expect("the lengths agree").shuffled(2).batches(7)
}

/// It has no sign, so that rounding stays rounding.
fn smooth_network(mut net: Scope, normalized: bool) -> Sequential {
    let conv = Conv2d::builder(net.scope("conv"), 2, 4, 3).kernel_regularizer(Regularizer::l2(0.1));
    let mut network = Sequential::new().then(conv.build());
    if normalized {
        network.push(BatchNorm::builder(net.scope("norm"), 4).momentum(0.5).build());
    }
    network.then(Activation::Tanh).then(Flatten::new()).then(Dense::new(net.scope("head"), 64, 3))
}

/// A step of SGD that returns the gradients.
fn sgd_step(vars: &mut Vars, network: Sequential) -> Step<'static> {
    let params = vars.params("net");
    let sgd = Sgd::new(vars, &params, 0.05);
    Step::new_variadic(move |cx, batch| {
        let loss = cross_entropy(&network.forward(cx, &batch[0]), &batch[1]);
        let gradients = cx.gradients(&loss, &params);
        sgd.update(cx, &gradients);
        cx.metric("loss", &loss);
        gradients.iter().map(|(_, gradient)| gradient.clone()).collect()
    })
}

fn smooth_step(vars: &mut Vars, normalized: bool) -> Step<'static> {
    let network = smooth_network(vars.scope("net"), normalized);
    sgd_step(vars, network)
}
