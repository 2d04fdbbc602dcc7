//! Validation and test data whose metrics would be wrong are refused.

use std::fs;

use bitgrad::data::{ImageFolder, Images};
use bitgrad::prelude::*;
use bitgrad_tests::support::{assert_error, test_device};

/// Reports the mean label.
fn trainer() -> Trainer<'static> {
    let test = Step::eval(|cx, [_, label]| {
        cx.metric("label", &label.cast(DType::F32));
        []
    });
    Trainer::from_steps(Step::new(|_, [_, _]| []), test)
}

#[test]
fn a_label_stands_for_one_class_in_training_and_after() -> Result<()> {
    let root = tempfile::tempdir()?;
    for class in
        ["train/ant", "train/cat", "cats/cat", "ants/ant", "more/ant", "more/cat", "more/eel"]
    {
        fs::create_dir_all(root.path().join(class))?;
        let image = include_bytes!("../../fixtures/images/small.gif");
        fs::write(root.path().join(class).join("1.gif"), image)?;
    }
    let images = Images::new([2, 2, 1]);
    let batches = |folder: ImageFolder| Data::new(folder).shuffled(0).batches(2);
    let set = |name| images.folder(root.path().join(name)).map(batches);
    let (mut vars, train) = (Vars::new(test_device(), 0), set("train")?);
    let mut fit = |validation| trainer().validation(&validation).fit(&mut vars, &train, 1);

    assert_error(fit(set("cats")?), &["label 0 is `ant` in training, but `cat` in validation"]);
    assert_error(fit(set("more")?), &["label 2 is unused in training, but `eel`"]);
    assert_eq!(fit(set("ants")?)?.last("val_label"), Some(0.0));
    let listed = images.folder_with_classes(root.path().join("cats"), ["ant", "cat"])?;
    assert_eq!(fit(batches(listed))?.last("val_label"), Some(1.0));

    let mut trainer = trainer();
    trainer.fit(&mut vars, &train, 1)?;
    assert_error(trainer.evaluate(&vars, &set("cats")?), &["`cat` in evaluation"]);
    Ok(())
}

#[test]
fn validation_is_not_augmented_by_accident() -> Result<()> {
    let data = Data::from_tensors([Tensor::ones([4, 2, 2]), Tensor::arange(4)])?;
    let mut vars = Vars::new(test_device(), 0);
    let mut fit = |(train, validation): (Data, Data)| {
        trainer().validation(&validation.batches(2)).fit(&mut vars, &train.batches(2), 1)
    };
    assert_error(fit(data.random_flip(0).split(2)), &["call `split` first"]);
    let (train, validation) = data.map(|sample: &[Tensor; 2]| sample.clone()).split(2);
    let on_purpose = (train.random_flip(0), validation.random_flip(0).take(2));
    assert_eq!(fit(on_purpose)?.last("val_label"), Some(2.5));
    Ok(())
}
