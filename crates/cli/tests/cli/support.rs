use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use bitgrad::data::{Npy, write_npy};
use bitgrad::export_network;
use bitgrad::prelude::*;
use tempfile::TempDir;
use walkdir::WalkDir;

/// A folder in which the command runs.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With the files of one of Larq's recorded cases.
    pub fn with_case(name: &str) -> Self {
        Self::with_files(&format!("../../tests/fixtures/larq/cases/{name}"))
    }

    /// With the files of a folder, whose path starts at this crate.
    pub fn with_files(path: &str) -> Self {
        let (folder, case) = (Self::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join(path));
        for entry in WalkDir::new(&case).min_depth(1).into_iter().map(Result::unwrap) {
            let copy = folder.0.path().join(entry.path().strip_prefix(&case).unwrap());
            if entry.file_type().is_dir() {
                std::fs::create_dir(copy).unwrap();
            } else {
                std::fs::copy(entry.path(), copy).unwrap();
            }
        }
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// Changes the configuration in `model.h5`, whose length must stay.
    pub fn edit_model(&self, from: &str, to: &str) {
        let mut bytes = self.read("model.h5");
        let at = bytes.windows(from.len()).position(|text| text == from.as_bytes()).unwrap();
        bytes[at..][..from.len()].copy_from_slice(format!("{to:0$}", from.len()).as_bytes());
        self.write("model.h5", bytes);
    }

    pub fn npy(&self, name: &str) -> Tensor {
        Npy::open(self.path(name)).unwrap().read().unwrap()
    }

    pub fn write_npy(&self, name: &str, tensor: Tensor) {
        write_npy(self.path(name), [Ok(tensor)]).unwrap();
    }

    pub fn write_model(&self, name: &str, network: &Network) {
        export_network(network, &Vars::new(Device::cpu(), 0))
            .unwrap()
            .save(self.path(name))
            .unwrap();
    }

    pub fn output(&self, line: &str) -> Output {
        Command::new(env!("CARGO_BIN_EXE_bitgrad"))
            .args(line.split(' '))
            .current_dir(&self.0)
            .output()
            .unwrap()
    }

    /// What a command that must succeed prints.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let output = self.output(line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn assert_fails(&self, line: &str, words: &[&str]) {
        let output = self.output(line);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{line}: {message}");
        assert!(!message.contains(".rs:"), "{line} names a line of source: {message}");
        assert!(
            output.stdout.is_empty() && words.iter().all(|word| message.contains(word)),
            "{line}: {message}"
        );
    }
}

#[track_caller]
pub fn assert_agrees(got: &[f32], wanted: &[f32], what: &str) {
    let scale = wanted.iter().fold(0.01f32, |most, value| most.max(value.abs()));
    let close = got.iter().zip(wanted).all(|(a, b)| (a - b).abs() <= 1e-4 * scale);
    assert!(close && got.len() == wanted.len(), "{what}: {got:?} is not {wanted:?}");
}
