use std::sync::{Arc, Mutex};

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor};
use bitgrad_data::{Batches, Data, Dataset};

use super::assert_refused;

struct Computed<F>(usize, F);

impl<F: Fn(usize) -> Result<Tensor> + Send + Sync> Dataset for Computed<F> {
    fn len(&self) -> usize {
        self.0
    }

    fn sample(&self, index: usize) -> Result<Vec<Tensor>> {
        Ok(vec![self.1(index)?])
    }
}

fn numbers(len: usize) -> Data {
    Data::from_tensors([Tensor::arange(len)]).unwrap()
}

fn values(epoch: impl Iterator<Item = Result<Vec<Tensor>>>) -> Vec<Vec<i32>> {
    epoch.map(|batch| batch.unwrap()[0].to_vec()).collect()
}

fn order(data: &Data, epoch: usize) -> Vec<i32> {
    values(data.batches(64).epoch(epoch)).concat()
}

fn sorted(mut values: Vec<i32>) -> Vec<i32> {
    values.sort();
    values
}

#[test]
fn the_last_batch_is_ragged_unless_it_is_dropped() {
    let counts = |batches: &Batches| (batches.len(), batches.samples());
    let batches = numbers(5).batches(2);
    assert_eq!(values(batches.epoch(0)), [vec![0, 1], vec![2, 3], vec![4]]);
    assert_eq!(counts(&batches), (3, 5));
    let batches = batches.drop_last(true);
    assert_eq!(values(batches.epoch(0)), [[0, 1], [2, 3]]);
    assert_eq!(counts(&batches), (2, 4));
    assert_refused(batches.get(0, 2), ErrorKind::OutOfRange, &["batch 2", "0..2"]);
    assert_eq!(values(numbers(3).batches(usize::MAX).into_iter()), [[0, 1, 2]]);
    assert_eq!(numbers(0).shuffled(0).batches(2).into_iter().count(), 0);
}

#[test]
fn a_shuffle_visits_each_sample_once() {
    for len in [1, 2, 3, 16, 255, 256, 257, 1025] {
        assert_eq!(sorted(order(&numbers(len).shuffled(1), 2)), order(&numbers(len), 0));
    }
}

#[test]
fn all_orders_are_about_equally_likely() {
    let data = numbers(4).shuffled(0);
    let mut counts = std::collections::HashMap::<_, f64>::new();
    for epoch in 0..2400 {
        *counts.entry(order(&data, epoch)).or_default() += 1.0;
    }
    assert_eq!(counts.len(), 24);
    let chi_squared: f64 = counts.values().map(|count| (count - 100.0).powi(2) / 100.0).sum();
    assert!(chi_squared < 49.7, "{chi_squared} is past the 99.9th percentile");
}

/// Saved runs depend on these. They come from the same arithmetic on Python's big integers.
#[test]
fn orders_never_change() {
    assert_eq!(order(&numbers(10).shuffled(7), 3), [3, 9, 4, 1, 8, 7, 2, 0, 6, 5]);
    let huge = Data::new(Computed(1_000_000_000, |index| Ok(Tensor::from(index as i32))));
    assert_eq!(
        values(huge.shuffled(7).batches(3).epoch(3).take(1)),
        [[547450216, 273128162, 480440394]]
    );
}

#[test]
fn a_random_split_does_not_leak_between_epochs() {
    let (train, test) = numbers(50).shuffled(3).split(40);
    assert_ne!(sorted(order(&train, 0)), order(&numbers(40), 0));
    assert_ne!(order(&train, 0), order(&train, 1));
    assert_eq!(sorted([order(&train, 1), order(&test, 2)].concat()), order(&numbers(50), 0));
    assert_eq!(order(&numbers(9).split(2).1.split(3).1.take(99), 0), [5, 6, 7, 8]);
}

#[test]
fn maps_apply_to_samples_and_to_batches() {
    let rows = Tensor::from([[1.0, 2.0], [3.0, 4.0]]);
    let data = Data::from_tensors([rows, Tensor::from([10, 20])]).unwrap();
    let summed = data.map(|[x, y]| [x.sum(0) + y.cast(DType::F32)]);
    let batch = summed.batches(2).map(|[x]| [x - x.max(0)]).get(0, 0).unwrap();
    assert_eq!(batch[0].to_vec::<f32>(), [-14.0, 0.0]);
    assert_refused(data.map(|[x]| [x.clone()]).tensors(), ErrorKind::Shape, &["takes 1", "f32[2]"]);
}

#[test]
fn resuming_fetches_only_what_is_left() {
    for depth in [0, 1, 3, usize::MAX] {
        let fetched = Arc::new(Mutex::new(Vec::new()));
        let log = fetched.clone();
        let data = Data::new(Computed(11, move |index| {
            log.lock().unwrap().push(index as i32);
            Ok(Tensor::from(index as i32))
        }));
        let batches = data.shuffled(5).batches(2).prefetch(depth);
        let whole = values(numbers(11).shuffled(5).batches(2).epoch(4));
        assert_eq!(values(batches.epoch(4).skip(3)), whole[3..]);
        assert_eq!(*fetched.lock().unwrap(), whole[3..].concat());
        assert_eq!(values(batches.epoch(4).step_by(2)), [&whole[0][..], &whole[2], &whole[4]]);
    }
}

#[test]
fn prefetching_passes_on_errors_and_panics() {
    let data = Data::new(Computed(4, |index| match index {
        1 => Err(Error::new(ErrorKind::Io, "unplugged")),
        3 => panic!("a bug"),
        _ => Ok(Tensor::from(0)),
    }));
    let mut epoch = data.batches(1).prefetch(2).epoch(0);
    epoch.next().unwrap().unwrap();
    assert_refused(epoch.next().unwrap(), ErrorKind::Io, &["unplugged"]);
    epoch.next().unwrap().unwrap();
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| epoch.next()));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"a bug"));
}

#[test]
fn samples_that_do_not_fit_together_are_refused() {
    let uneven = Data::from_tensors([Tensor::ones([3, 2]), Tensor::arange(4)]);
    assert_refused(uneven, ErrorKind::Shape, &["f32[3, 2]", "i32[4]"]);
    assert_refused(Data::from_tensors([Tensor::from(1)]), ErrorKind::Shape, &["first axis"]);
    assert_refused(Data::from_tensors([Tensor::ones([3]).less(2.0)]), ErrorKind::DType, &["u8"]);
    let ragged = Data::new(Computed(3, |index| Ok(Tensor::arange(1 + index / 2))));
    assert_refused(ragged.tensors(), ErrorKind::Shape, &["sample 2 is [i32[2]]", "[i32[1]]"]);
}

#[test]
fn each_loop_over_the_batches_is_the_next_epoch() {
    let data = numbers(20).shuffled(1);
    let batches = data.batches(64);
    let pure: Vec<_> = (0..4).map(|epoch| values(batches.epoch(epoch))).collect();
    let loops = [
        (&batches).into_iter(),
        (&batches).into_iter(),
        batches.clone().prefetch(1).into_iter(),
        data.batches(64).map(|[x]| [x.clone()]).into_iter(),
    ];
    assert_eq!(loops.map(values)[..], pure);
    assert_ne!(pure[0], pure[1]);
    assert_eq!(values(batches.epoch(0)), pure[0]);
    assert_eq!(values(data.shuffled(1).batches(64).into_iter()), pure[0]);

    let (train, test) = data.split(15);
    assert_eq!(test.batches(5).into_iter().count(), 1);
    assert_eq!(values(train.batches(64).into_iter()), [order(&train, 0)]);
}

#[test]
fn a_part_that_is_cut_anew_for_each_loop_goes_on() {
    let data = numbers(20).shuffled(1);
    for epoch in 0..3 {
        let part = data.take(15);
        assert_eq!(values(part.batches(64).into_iter()), [order(&part, epoch)]);
    }
}

#[test]
fn unshuffled_data_has_one_order_and_a_part_keeps_its_samples() {
    let data = numbers(20).shuffled(1);
    assert_eq!(order(&data.unshuffled(), 3), order(&numbers(20), 0));
    assert_eq!(order(&data.split(15).1.unshuffled(), 3), order(&data, 0)[15..]);
}
