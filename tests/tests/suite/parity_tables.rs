//! Every row of every table through every check, and the random graphs.

use bitgrad::Result;
use bitgrad_tests::parity::{Check, TABLES, graphs};

fn assert_all_pass<T>(results: impl Iterator<Item = Result<T>>) {
    let failures: Vec<String> = results.filter_map(Result::err).map(|e| e.to_string()).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

fn check_every_row(check: Check) {
    assert_all_pass(TABLES.iter().flat_map(|(_, cases)| cases).map(|case| check.run(case)));
}

#[test]
fn values_are_the_expected_ones() {
    check_every_row(Check::Values);
}

#[test]
fn every_instruction_set_agrees_with_the_reference() {
    check_every_row(Check::Devices);
}

#[test]
fn gradients_agree_with_finite_differences() {
    check_every_row(Check::Gradients);
}

#[test]
fn compiled_steps_have_the_bits_of_eager_ones() {
    check_every_row(Check::Modes);
}

#[test]
fn several_threads_give_the_bits_of_one() {
    check_every_row(Check::Threads);
}

#[test]
fn the_runtime_gives_the_bits_of_eval_mode() {
    check_every_row(Check::Export);
}

#[test]
fn random_graphs_pass_every_check() {
    assert_all_pass((0..graphs::IN_TESTS).map(graphs::check));
}

/// One has products that underflow, and the other a loss far smaller than the values that it is made of.
#[test]
fn graphs_at_the_edge_of_the_bounds_pass() {
    assert_all_pass([9849, 7490].into_iter().map(graphs::check));
}
