use bitgrad_autograd::ErrorKind;
use bitgrad_data::{cifar10, cifar100};

use super::{Scratch, assert_refused};

/// Red is the column, green the row, and blue 200.
fn record(labels: &[u8]) -> Vec<u8> {
    let plane = |value: fn(usize) -> usize| (0..1024).map(move |at| value(at) as u8);
    let planes = plane(|at| at % 32).chain(plane(|at| at / 32)).chain(plane(|_| 200));
    labels.iter().copied().chain(planes).collect()
}

#[test]
fn planes_become_channels() {
    let folder = Scratch::new();
    for number in 1..=5 {
        folder.write(&format!("data_batch_{number}.bin"), record(&[number]));
    }
    folder.write("test_batch.bin", [record(&[9]), record(&[0])].concat());
    let (train, test) = cifar10(folder.path("")).unwrap();
    let train = train.tensors().unwrap();
    assert_eq!(train[0].shape(), [5, 32, 32, 3]);
    assert_eq!(train[0].to_vec::<u8>()[((4 * 32 + 7) * 32 + 30) * 3..][..3], [30, 7, 200]);
    assert_eq!(train[1].to_vec::<i32>(), [1, 2, 3, 4, 5]);
    assert_eq!(test.tensors().unwrap()[1].to_vec::<i32>(), [9, 0]);
}

#[test]
fn cifar100_gives_fine_labels_and_refuses_damage() {
    let folder = Scratch::new();
    let read = || cifar100(folder.path(""));
    folder.write("train.bin", record(&[19, 99]));
    assert_refused(read(), ErrorKind::Io, &["test.bin"]);
    for (content, cause) in [
        (vec![], "empty"),
        (record(&[3]), "3073 bytes"),
        ([record(&[1, 1]), record(&[1, 100])].concat(), "record 1 has the label 100"),
    ] {
        folder.write("test.bin", content);
        assert_refused(read(), ErrorKind::Format, &["test.bin", cause]);
    }
    folder.write("test.bin", record(&[0, 0]));
    assert_eq!(read().unwrap().0.tensors().unwrap()[1].to_vec::<i32>(), [99]);
}
