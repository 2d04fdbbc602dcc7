//! What would make the metrics of held-out data wrong.

use bitgrad_autograd::{Error, ErrorKind, Result};
use bitgrad_data::Batches;
use bitgrad_data::internal::{class_names, is_split_after_augmenting};

/// Fails unless each label of `batches` stands for the class that it did in training.
pub fn check_classes(trained: Option<&[String]>, batches: &Batches, purpose: &str) -> Result<()> {
    let (Some(trained), Some(classes)) = (trained, class_names(batches)) else { return Ok(()) };
    let differs = |&(label, class): &(usize, &String)| trained.get(label) != Some(class);
    let Some((label, class)) = classes.iter().enumerate().find(differs) else { return Ok(()) };
    let in_training = trained.get(label).map_or("unused".into(), |class| format!("`{class}`"));
    let message = format!(
        "the label {label} is {in_training} in training, but `{class}` in {purpose}; \
         give both sets one list of classes, with `Images::folder_with_classes`"
    );
    Err(Error::new(ErrorKind::Mismatch, message))
}

pub fn check_not_augmented(validation: &Batches) -> Result<()> {
    if !is_split_after_augmenting(validation) {
        return Ok(());
    }
    let message = "the validation samples are augmented, because they were split off afterwards; \
                   call `split` first, and then augment the part that should be";
    Err(Error::new(ErrorKind::Usage, message))
}
