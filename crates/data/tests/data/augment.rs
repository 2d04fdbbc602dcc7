use std::collections::HashSet;

use bitgrad_autograd::{DType, ErrorKind, Tensor};
use bitgrad_data::Data;

use super::assert_refused;

fn copies(image: &Tensor, count: usize) -> Data {
    Data::from_tensors([image.broadcast_to([&[count], image.shape()].concat())]).unwrap()
}

fn epoch(data: &Data, epoch: usize) -> Vec<Vec<i32>> {
    data.batches(1).epoch(epoch).map(|batch| batch.unwrap()[0].to_vec()).collect()
}

#[test]
fn crops_are_all_the_windows_of_the_padded_image() {
    let image = (Tensor::arange(24) + 1).reshape([3, 4, 2]);
    for (size, padding) in [([3, 4], 1), ([2, 3], 0), ([1, 1], 2), ([5, 6], 1)] {
        let padded = image.pad(0, padding, padding, 0).pad(1, padding, padding, 0);
        let mut windows = HashSet::new();
        for top in 0..=padded.dim(0) - size[0] {
            for left in 0..=padded.dim(1) - size[1] {
                let window = padded.slice(0, top..top + size[0]).slice(1, left..left + size[1]);
                windows.insert(window.to_vec::<i32>());
            }
        }
        let crops = epoch(&copies(&image, 600).random_crop(size, padding, 0), 0);
        assert_eq!(HashSet::from_iter(crops), windows);
    }
}

#[test]
fn flips_mirror_pixels_and_keep_channels() {
    let image = Tensor::arange(12).reshape([2, 3, 2]);
    let seen = HashSet::from_iter(epoch(&copies(&image, 20).random_flip(0), 0));
    assert_eq!(seen, HashSet::from([image.to_vec(), vec![4, 5, 2, 3, 0, 1, 10, 11, 8, 9, 6, 7]]));
}

/// Saved runs depend on these. They come from the same arithmetic on Python's big integers.
#[test]
fn augmentation_never_changes() {
    let corners = |data: Data| epoch(&data, 3).iter().map(|image| image[0]).collect::<Vec<_>>();
    let images = |side| copies(&Tensor::arange(side * side).reshape([side, side]), 8);
    assert_eq!(corners(images(2).random_flip(7)), [1, 0, 0, 1, 0, 1, 0, 0]);
    assert_eq!(corners(images(3).random_crop([1, 1], 0, 7)), [5, 0, 4, 1, 0, 2, 4, 5]);
}

#[test]
fn a_sample_is_augmented_alike_in_any_order_and_batch() {
    let images = Tensor::arange(12 * 9).reshape([12, 3, 3]);
    let data = Data::from_tensors([images, Tensor::arange(12)]).unwrap();
    let data = data.random_crop([3, 3], 1, 0).random_flip(0);
    let data = data.augment(0, |bits, [x, y]| [x + Tensor::from(bits as i32), y.clone()]);
    let plain = epoch(&data, 1);
    for batch in data.shuffled(9).batches(5).epoch(1).map(Result::unwrap) {
        for (row, index) in batch[1].to_vec::<i32>().into_iter().enumerate() {
            assert_eq!(batch[0].at(0, row).to_vec::<i32>(), plain[index as usize]);
        }
    }
    assert!(plain.iter().zip(epoch(&data, 2)).all(|(first, second)| *first != second));
}

#[test]
fn impossible_crops_are_refused() {
    let crop =
        |shape: &[usize]| copies(&Tensor::ones(shape), 1).random_crop([5, 5], 1, 0).tensors();
    assert_refused(crop(&[2, 9, 1]), ErrorKind::Shape, &["[5, 5]", "[2, 9]"]);
    assert_refused(crop(&[9]), ErrorKind::Shape, &["[height, width, channels]", "[9]"]);
}

#[test]
fn whatever_has_the_images_height_and_width_moves_with_it() {
    let places = (Tensor::arange(12) + 1).reshape([1, 3, 4]).broadcast_to([40, 3, 4]);
    let spread = |axes: &[usize]| {
        let ones = [&[40, 3, 4], &vec![1; axes.len()][..]].concat();
        places.reshape(ones).broadcast_to([&[40, 3, 4], axes].concat())
    };
    let others = [Tensor::arange(40), places.reshape([40, 4, 3])];
    let moving =
        [spread(&[3]).cast(DType::F32), places.cast(DType::U8), spread(&[2, 2]), spread(&[0])];
    let data = Data::from_tensors(moving.into_iter().chain(others.clone())).unwrap();
    let batch = data.random_flip(0).random_crop([2, 3], 1, 0).tensors().unwrap();
    let image = batch[0].at(3, 0).to_vec::<i32>();
    assert!(HashSet::<&[i32]>::from_iter(image.chunks(6)).len() > 10);
    assert_eq!(batch[1].to_vec::<i32>(), image);
    assert_eq!(batch[2].at(4, 1).at(3, 1).to_vec::<i32>(), image);
    assert_eq!(batch[3].shape(), [40, 2, 3, 0]);
    for (got, given) in batch[4..].iter().zip(others) {
        assert_eq!(got.to_vec::<i32>(), given.to_vec::<i32>());
    }
}

#[test]
fn stages_with_one_seed_draw_apart_and_the_first_draws_as_it_would_alone() {
    let draw = |bits: u64, [x]: &[Tensor; 1]| [x * 2 + (bits & 1) as i32];
    let zeros = copies(&Tensor::from(0), 400);
    let twice = epoch(&zeros.map(|[x]| [x.clone()]).augment(0, draw).augment(0, draw), 0).concat();
    let first: Vec<_> = twice.iter().map(|bits| bits >> 1).collect();
    assert_eq!(first, epoch(&zeros.augment(0, draw), 0).concat());
    // Each count is 100, give or take 8.7.
    for pair in 0..4 {
        assert!(twice.iter().filter(|&&bits| bits == pair).count().abs_diff(100) < 35);
    }
    let flipped = epoch(&copies(&Tensor::from([[0, 1]]), 400).random_flip(0).random_flip(0), 0);
    assert!(flipped.iter().filter(|image| image[0] == 1).count().abs_diff(200) < 40);
}
