//! A binary U-Net labels each pixel, with class weights, an ignored label, paired augmentation and IoU.

use bitgrad::layers::{Branches, Merge, UpSampling};
use bitgrad::prelude::*;
use bitgrad::recompute_batch_norm;

use super::assert_runtime_agrees;

const SIZE: usize = 16;
const UNLABELLED: u8 = 255;

/// Noisy images of a large and a small square. They are equally bright, so only a pixel's
/// surroundings tell its class. The rim of the large one has no label.
fn squares(count: usize) -> Result<Data> {
    let (mut random, mut masks) = (fastrand::Rng::with_seed(0), vec![0u8; count * SIZE * SIZE]);
    for mask in masks.chunks_mut(SIZE * SIZE) {
        let mut draw = |top: usize, left: usize, side: usize, class: u8| {
            (top..top + side).for_each(|y| mask[y * SIZE + left..][..side].fill(class));
        };
        let (top, left) = (random.usize(..=SIZE - 8), random.usize(..3));
        draw(top, left, 8, UNLABELLED);
        draw(top + 1, left + 1, 6, 1);
        draw(random.usize(..=SIZE - 3), random.usize(11..=SIZE - 3), 3, 2);
    }
    let masks = Tensor::new(&masks, [count, SIZE, SIZE])?;
    let images = (masks.equal(1) | masks.equal(2)).select(1.0, 0.0).unsqueeze(-1);
    Data::from_tensors([&images + Tensor::random_normal(images.shape(), 0) * 0.2, masks])
}

fn binary(mut scope: Scope, inputs: usize, outputs: usize) -> Sequential {
    let conv = QuantConv2d::builder(scope.scope("conv"), inputs, outputs, 3);
    let conv = conv.padding(Padding::Same).use_bias(false).build();
    Sequential::new().then(conv).then(BatchNorm::new(scope.scope("norm"), outputs))
}

/// Goes down `depth` times and up again, with a skip connection around each level.
fn level(mut scope: Scope, channels: usize, depth: usize) -> Sequential {
    let encoder =
        Sequential::new().then(Residual::new(binary(scope.scope("encode"), channels, channels)));
    if depth == 0 {
        return encoder;
    }
    let below = level(scope.scope("below"), channels, depth - 1);
    let below = Sequential::new().then(MaxPool2d::new(2)).then(below).then(UpSampling::nearest(2));
    encoder
        .then(Branches::new(Merge::Concatenate(-1)).branch(Activation::Linear).branch(below))
        .then(binary(scope.scope("decode"), 2 * channels, channels))
}

fn u_net(mut net: Scope) -> Sequential {
    Sequential::new()
        .then(Conv2d::builder(net.scope("stem"), 1, 32, 3).padding(Padding::Same).build())
        .then(BatchNorm::new(net.scope("stem_norm"), 32))
        .then(level(net.scope("levels"), 32, 2))
        .then(Conv2d::new(net.scope("head"), 32, 3, 1))
}

#[test]
fn a_binary_u_net_finds_both_squares() -> Result<()> {
    let (validation, train) = squares(128)?.shuffled(0).split(32);
    let augmented = train.random_crop_with_label([SIZE; 2], 1, UNLABELLED.into(), 0).random_flip(0);
    let (batches, validation, epochs) = (augmented.batches(8), validation.batches(10), 5);

    let mut vars = Vars::new(Device::cpu(), 0);
    let net = u_net(vars.scope("net"));
    let params = vars.params("net");
    let rate = Cosine::new(2e-2, (epochs * batches.len()) as u64);
    let adam = Adam::new(&mut vars, &params, rate).averaged(&mut vars, 0.9);
    let loss = Loss::cross_entropy().class_weights([1.0, 2.0, 4.0]).ignore_label(UNLABELLED.into());
    let mut trainer = Trainer::new(&net, |logits, masks| loss.mean(logits, masks), &adam)
        .confusion("pixels", Confusion::new().ignore_label(UNLABELLED.into()));
    let untrained = trainer.evaluate(&vars, &validation)?;
    trainer.fit(&mut vars, &batches, epochs)?;

    let mut vars = adam.averages(&vars)?;
    recompute_batch_norm(&net, &mut vars, &train.batches(32))?;
    let trained = trainer.evaluate(&vars, &validation)?;
    assert!(untrained.get("pixels/iou") < Some(0.4), "{untrained}");
    assert!(trained.get("pixels/iou") > Some(0.9), "{trained}");
    // Each image has 36 pixels of the large square, 9 of the small one, and 28 without a label.
    let matrix = trained.confusion_matrix("pixels").unwrap();
    let labelled: Vec<u64> = matrix.rows().map(|row| row.iter().sum()).collect();
    assert_eq!(labelled, [256 - 36 - 9 - 28, 36, 9].map(|pixels| pixels * 32));

    let file = export(&net, &vars, [SIZE, SIZE, 1])?.to_bytes();
    assert_runtime_agrees(&file, &net, &vars, &validation.get(0, 0)?[0])
}
