//! What `fit`, checkpoints and the command build on. The facade exports none of it.

use bitgrad_autograd::{Device, Error};

use crate::Batches;
#[cfg(feature = "images")]
pub use crate::images::is_image;
pub use crate::safetensors::header as safetensors_header;

/// [`Batches::shard`], for one of so many ranks.
pub fn shard(batches: Batches, rank: usize, ranks: usize) -> Batches {
    batches.part(rank, ranks)
}

/// For a GPU, another thread makes each batch and sends it while the step before runs.
pub fn sent_to(batches: &Batches, device: Device) -> Batches {
    if device.is_gpu() { batches.clone().to_device(device) } else { batches.clone() }
}

/// Enough of the sizes and the order to tell that two ranks, or two runs, cut the same batches.
pub fn outline(batches: &Batches) -> Vec<usize> {
    batches.outline()
}

/// See [`Dataset::class_names`](crate::Dataset::class_names).
pub fn class_names(batches: &Batches) -> Option<&[String]> {
    batches.data.class_names()
}

/// Whether each epoch has another order.
pub fn is_shuffled(batches: &Batches) -> bool {
    batches.data.shuffle_seed().is_some()
}

/// Whether the samples are sorted by their lengths.
pub fn is_by_length(batches: &Batches) -> bool {
    batches.by_length.is_some()
}

/// Whether the samples are a part of data that was augmented as a whole.
pub fn is_split_after_augmenting(batches: &Batches) -> bool {
    batches.data.is_split_after_augmenting()
}

/// A step's error on a batch, with any sample that it names counted as the dataset counts it.
pub fn in_dataset(batches: &Batches, epoch: usize, batch: usize, error: Error) -> Error {
    match error.sample().and_then(|row| batches.index(epoch, batch, row)) {
        Some(index) => error.in_sample(index),
        None => error,
    }
}
