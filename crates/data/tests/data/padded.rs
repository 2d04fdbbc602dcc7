//! Padding with masks, and batching by length.

use std::collections::BTreeSet;

use bitgrad_autograd::{DType, Device, Result, Step, Tensor, Vars};
use bitgrad_data::{Batches, Data, Padded};

fn length(index: usize) -> usize {
    10 + index * 7919 % 200
}

/// Sample `i` counts from 1 to its length, and has the label `i`.
fn counting(samples: usize) -> Padded {
    let sample = |index| [Tensor::arange(length(index)) + 1, Tensor::from(index as i32)];
    Padded::new((0..samples).map(sample).collect::<Vec<_>>()).unwrap()
}

fn labels(batches: &Batches, epoch: usize) -> Vec<i32> {
    batches.epoch(epoch).flat_map(|batch| batch.unwrap()[2].to_vec::<i32>()).collect()
}

#[test]
fn each_sample_comes_once_whole_and_with_its_mask() -> Result<()> {
    let plain = Data::new(counting(203)).shuffled(1).batches(8);
    for batches in [plain.clone(), plain.by_length()?.prefetch(2)] {
        for batch in batches.epoch(3) {
            let [steps, mask, labels] = <[_; 3]>::try_from(batch?).unwrap();
            for (row, label) in labels.to_vec::<i32>().into_iter().enumerate() {
                let is_real = Tensor::arange(steps.dim(1)).less(length(label as usize) as i32);
                assert_eq!(mask.at(0, row).to_vec::<u8>(), is_real.to_vec::<u8>());
                let want = is_real.select(Tensor::arange(steps.dim(1)) + 1, 0);
                assert_eq!(steps.at(0, row).to_vec::<i32>(), want.to_vec::<i32>());
            }
        }
        let mut seen = labels(&batches, 3);
        seen.sort_unstable();
        assert_eq!(seen, Vec::from_iter(0..203));
    }
    Ok(())
}

#[test]
fn batching_by_length_pads_little_and_compiles_a_few_times() -> Result<()> {
    let batches = Data::new(counting(1000)).shuffled(0).batches(10).by_length()?;
    let (mut step, vars) =
        (Step::eval(|_, [_, mask, _]| [mask.sum(..)]), Vars::new(Device::cpu(), 0));
    let (mut real, mut padded) = (0, 0);
    for batch in (0..3).flat_map(|epoch| batches.epoch(epoch)) {
        let batch = batch?;
        real += step.run(&vars, &batch)?[0].item::<i32>() as usize;
        padded += batch[1].size();
    }
    assert_eq!(real, 3 * (0..1000).map(length).sum::<usize>());
    assert!(step.trace_count() <= 12, "{}", step.trace_count());
    assert!(padded < real * 5 / 4, "{padded} steps for {real}");
    Ok(())
}

#[test]
fn epochs_differ_but_each_is_always_the_same() -> Result<()> {
    let make = || Data::new(counting(203)).shuffled(1).split(150).0.batches(8).by_length();
    let (batches, other) = (make()?, make()?);
    assert_ne!(labels(&batches, 0), labels(&batches, 1));
    assert_eq!(labels(&batches, 0), labels(&other, 0));
    let lengths: Vec<_> = batches.epoch(0).map(|batch| batch.unwrap()[0].dim(1)).take(18).collect();
    assert!(!lengths.is_sorted());
    // What `drop_last` leaves out changes, so every sample is trained on.
    let full = batches.drop_last(true);
    assert_eq!((0..6).flat_map(|epoch| labels(&full, epoch)).collect::<BTreeSet<_>>().len(), 150);
    let shards = [0, 1].map(|rank| bitgrad_data::internal::shard(other.clone(), rank, 2).get(2, 5));
    let joined: Vec<i32> =
        shards.into_iter().flat_map(|shard| shard.unwrap()[2].to_vec()).collect();
    assert_eq!(joined, other.get(2, 5)?[2].to_vec::<i32>());
    Ok(())
}

#[test]
fn targets_are_padded_on_request_and_the_mask_can_be_left_out() -> Result<()> {
    let sample = |steps| [Tensor::ones([steps, 2]), Tensor::arange(steps)];
    let padded = Padded::new(vec![sample(1), sample(0), sample(3)])?.pad(0, -0.5).pad(1, -1.0);
    let batch = Data::new(padded.buckets(1).mask(false)).batches(2).get(0, 0)?;
    assert_eq!(batch.len(), 2);
    assert_eq!(batch[0].to_vec::<f32>(), [&[1.0; 2][..], &[-0.5; 10]].concat());
    assert_eq!(batch[1].to_vec::<i32>(), [0, -1, -1, -1, -1, -1]);
    Ok(())
}

#[test]
fn mistakes_are_named() {
    let said = |padded: Result<Padded>| {
        padded.and_then(|it| Data::new(it).tensors()).unwrap_err().to_string()
    };
    let pair = || vec![[Tensor::ones([2]).cast(DType::U8), Tensor::ones([3])]];
    assert!(said(Padded::new(vec![[Tensor::from(1.0)]])).contains("must be a sequence"));
    assert!(said(Padded::with_lengths(pair(), vec![])).contains("0 lengths for 1 samples"));
    assert!(said(Padded::with_lengths(pair(), vec![1])).contains("has 2 steps, not 1"));
    assert!(said(Padded::new(pair()).map(|it| it.pad(1, 0.0))).contains("has 3 steps, not 2"));
    assert!(said(Padded::new(pair()).map(|it| it.pad(0, -1.0))).contains("cannot pad u8 with -1"));
    let error = Data::new(pair()).batches(1).by_length().unwrap_err();
    assert!(error.to_string().contains("`Padded`"));
}
