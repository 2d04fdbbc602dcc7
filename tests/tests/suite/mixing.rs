//! Mixup, CutMix, random erasing, and crops that pad with a label.

use bitgrad::prelude::*;
use bitgrad_tests::support::{assert_error, values};

/// Sample `n` is an image of 8 by 12 that is `n` everywhere, a mask that is the same, and the label `n`.
fn numbered(count: usize) -> Result<Data> {
    let numbers = Tensor::arange(count);
    let mask = numbers.reshape([count, 1, 1]).broadcast_to([count, 8, 12]);
    Data::from_tensors([mask.unsqueeze(-1).repeat(-1, 3).cast(DType::U8), mask, numbers])
}

fn without_masks(data: &Data) -> Data {
    data.map(|[image, _, label]| [image.clone(), label.clone()])
}

/// The first tensor of each sample of an epoch.
fn images(data: &Data, size: usize, epoch: usize) -> Result<Vec<f32>> {
    let batches = data.batches(size).epoch(epoch).map(|batch| Ok(values(&batch?[0])));
    Ok(batches.collect::<Result<Vec<_>>>()?.concat())
}

/// The mean of the numbers of the classes, by their shares.
fn mean_label(shares: &Tensor) -> Tensor {
    (shares * Tensor::arange(shares.dim(-1))).sum(-1)
}

#[test]
fn mixup_blends_images_and_labels_in_the_same_shares() -> Result<()> {
    let batch = without_masks(&numbered(40)?).one_hot(40).mixup(1.0, 0).tensors()?;
    let (images, shares) = (batch[0].flatten(1), &batch[1]);
    assert!((images - mean_label(shares).unsqueeze(1)).abs().max(..).item::<f32>() < 1e-4);
    assert!((shares.sum(-1) - 1.0).abs().max(..).item::<f32>() < 1e-6);
    let sources = shares.greater(0.0).sum(-1).to_vec::<i32>();
    assert!(sources.iter().all(|&count| count <= 2) && sources.iter().sum::<i32>() > 70);
    Ok(())
}

/// `Beta(a, a)` has the variance `1 / (8a + 4)`, and the fourth central moment `3 / (16 (2a + 1) (2a + 3))`.
#[test]
fn shares_have_the_beta_distribution() -> Result<()> {
    const COUNT: usize = 1000;
    let data = Data::from_tensors([Tensor::arange(COUNT)])?.one_hot(COUNT);
    for alpha in [1e-3, 0.2, 1.0, 8.0] {
        let mixed = data.mixup(alpha, 1).tensors()?.swap_remove(0);
        let own = mixed.take_along_axis(-1, &Tensor::arange(COUNT).unsqueeze(1)) - 0.5;
        let moment = |power: f32| own.abs().pow(power).mean(..).item::<f32>();
        let (variance, fourth) =
            (1.0 / (8.0 * alpha + 4.0), 3.0 / (16.0 * (2.0 * alpha + 1.0) * (2.0 * alpha + 3.0)));
        // Four standard errors.
        let within = |variance: f32| 4.0 * (variance / COUNT as f32).sqrt();
        assert!(own.mean(..).item::<f32>().abs() < within(variance), "{alpha}");
        assert!((moment(2.0) - variance).abs() < within(fourth - variance * variance), "{alpha}");
    }
    Ok(())
}

/// The places of an 8 by 12 image that are true, if they fill a rectangle.
fn rectangle(changed: &[bool]) -> Option<usize> {
    let rows = changed.chunks(12).filter(|row| row.contains(&true)).count();
    let columns = (0..12).filter(|&x| changed[x..].iter().step_by(12).any(|&cell| cell)).count();
    Some(changed.iter().filter(|&&cell| cell).count()).filter(|&area| area == rows * columns)
}

#[test]
fn cutmix_pastes_a_rectangle_and_shares_the_label_by_area() -> Result<()> {
    let batch = numbered(60)?.one_hot(60).cutmix(1.0, 0).tensors()?;
    let (images, masks) = (&batch[0], &batch[1]);
    assert_eq!((images.dtype(), masks.dtype()), (DType::U8, DType::I32));
    assert_eq!(values(images), values(&masks.unsqueeze(-1).repeat(-1, 3)));
    assert!((masks.mean([1, 2]) - mean_label(&batch[2])).abs().max(..).item::<f32>() < 1e-4);
    let area =
        |(own, mask): (i32, &[i32])| rectangle(&Vec::from_iter(mask.iter().map(|&n| n != own)));
    let areas: Option<Vec<_>> = (0..).zip(masks.to_vec::<i32>().chunks(96)).map(area).collect();
    assert!(areas.unwrap().iter().filter(|&&area| area > 0).count() > 45);
    Ok(())
}

#[test]
fn erasing_zeroes_one_rectangle_in_some_images_and_spares_masks() -> Result<()> {
    let data = Data::from_tensors([Tensor::ones([400, 8, 12, 2]), Tensor::ones([400, 8, 12])])?;
    let batch = data.random_erase(0.25, 0.2..=0.3, 0).tensors()?;
    assert_eq!(batch[1].min(..).item::<f32>(), 1.0);
    assert_eq!(values(&batch[0].at(-1, 0)), values(&batch[0].at(-1, 1)));
    let erased: Vec<bool> = values(&batch[0].at(-1, 0)).iter().map(|&x| x == 0.0).collect();
    let mut areas: Vec<_> = erased.chunks(96).map(|image| rectangle(image).unwrap()).collect();
    areas.retain(|&area| area > 0);
    assert!((70..130).contains(&areas.len()), "{}", areas.len());
    // From 19 to 29 pixels, before the sides are rounded.
    assert!(areas.iter().all(|area| (14..=36).contains(area)), "{areas:?}");
    Ok(())
}

#[test]
fn a_sample_follows_from_the_seed_the_epoch_and_its_index_alone() -> Result<()> {
    let data = without_masks(&numbered(12)?).one_hot(12).random_crop([8, 12], 1, 0);
    let stages: [fn(&Data, u64) -> Data; 3] = [
        |data, seed| data.mixup(0.5, seed),
        |data, seed| data.cutmix(1.0, seed),
        |data, seed| data.random_erase(0.5, 0.02..=0.33, seed),
    ];
    for stage in stages {
        let first = images(&stage(&data, 0), 12, 0)?;
        assert_eq!(first, images(&stage(&data, 0), 5, 0)?);
        assert_ne!(first, images(&stage(&data, 1), 12, 0)?);
        assert_ne!(first, images(&stage(&data, 0), 12, 1)?);
        let total = |images: &[f32]| images.iter().map(|&x| f64::from(x)).sum::<f64>();
        assert!((total(&first) - total(&images(&stage(&data.shuffled(3), 0), 5, 0)?)).abs() < 1e-6);
    }
    Ok(())
}

#[test]
fn no_partner_comes_from_across_a_split() -> Result<()> {
    let data = without_masks(&numbered(40)?).one_hot(40);
    for part in [data.split(20).0.mixup(1.0, 0), data.mixup(1.0, 0).take(20)] {
        assert_eq!(part.tensors()?[1].slice(1, 20..).max(..).item::<f32>(), 0.0);
    }
    Ok(())
}

#[test]
fn a_crop_pads_masks_with_the_label_and_images_with_zeros() -> Result<()> {
    let data =
        Data::from_tensors([Tensor::ones([20, 3, 3]), Tensor::ones([20, 3, 3]).cast(DType::U8)])?;
    let batch = data.random_crop_with_label([3, 3], 2, 255, 0).tensors()?;
    assert_eq!(values(&batch[0]), values(&data.random_crop([3, 3], 2, 0).tensors()?[0]));
    assert_eq!(values(&batch[1]), values(&batch[0].equal(0.0).select(255.0, 1.0)));
    assert_error(data.random_crop_with_label([3, 3], 2, -1, 0).tensors(), &["u8", "-1"]);
    Ok(())
}

#[test]
fn misuse_is_refused() -> Result<()> {
    let data = without_masks(&numbered(4)?);
    assert_error(data.mixup(0.2, 0).tensors(), &["one_hot"]);
    assert_error(data.cutmix(1.0, 0).tensors(), &["one_hot"]);
    assert_error(data.one_hot(3).tensors(), &["label 3", "0..3"]);
    assert_error(data.one_hot(4).one_hot(4).tensors(), &["f32"]);
    assert_error(data.one_hot(4).mixup(0.0, 0).tensors(), &["alpha"]);
    assert_error(data.random_erase(1.5, 0.1..=0.2, 0).tensors(), &["1.5"]);
    assert_error(Data::from_tensors([Tensor::ones([4, 5])])?.cutmix(1.0, 0).tensors(), &["images"]);
    Ok(())
}
