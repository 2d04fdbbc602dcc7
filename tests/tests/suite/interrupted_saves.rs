//! A save that runs out of room, or whose process dies, leaves the previous file whole.
//!
//! A limit on the size of files stops a child process in the middle of its write. It gets an error,
//! as on a full disk, if it ignores the signal, and is killed otherwise.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use bitgrad::ErrorKind;
use bitgrad::data::{Npy, write_npy};
use bitgrad::prelude::*;
use bitgrad_tests::support::test_device;

const NAMES: [&str; 2] = ["model.bnn", "model.safetensors"];

fn save(path: &Path, seed: u64) -> Result<()> {
    let mut vars = Vars::new(test_device(), seed);
    let dense = Dense::new(vars.scope("dense"), 100, 100);
    if path.ends_with(NAMES[0]) {
        export(&dense, &vars, [100])?.save(path)
    } else {
        Checkpoint::new(&vars)?.save(path)
    }
}

/// Saves to `path`, and then has `test` save over it in a child.
fn save_twice(test: &str, path: &Path, trap: &str) -> Output {
    save(path, 0).unwrap();
    let before = fs::read(path).unwrap();
    let child = Command::new("sh")
        .args(["-c", &format!("{trap} ulimit -c 0; ulimit -f 16; exec \"$@\""), "sh"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", &format!("interrupted_saves::{test}")])
        .env("SAVE_TO", path)
        .output()
        .unwrap();
    assert!(fs::read(path).unwrap() == before, "{child:?}");
    child
}

#[test]
fn without_room() {
    if let Some(path) = env::var_os("SAVE_TO") {
        let error = save(path.as_ref(), 1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        return assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
    }
    for name in NAMES {
        let folder = tempfile::tempdir().unwrap();
        let child = save_twice("without_room", &folder.path().join(name), "trap '' XFSZ;");
        assert!(String::from_utf8_lossy(&child.stdout).contains("ok. 1 passed"), "{child:?}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "the draft is left behind");
    }
}

#[test]
fn killed() {
    if let Some(path) = env::var_os("SAVE_TO") {
        return save(path.as_ref(), 1).unwrap();
    }
    for name in NAMES {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(name);
        let child = save_twice("killed", &path, "");
        assert!(child.status.signal().is_some(), "{child:?}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2, "it died outside the write");
        save(&path, 1).unwrap();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "the draft is left behind");
    }
}

#[test]
fn a_save_under_way_outlives_others_to_its_path() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let read = || Npy::open(&path).unwrap().read().unwrap().to_vec::<i32>();
    let abandoned = folder.path().join(".x.npy.5.bitgrad-draft");
    let rows = (0..3).map(|row| {
        fs::write(&abandoned, "half")?;
        write_npy(&path, [Ok(Tensor::from([-row]))])?;
        assert_eq!((read(), abandoned.exists()), (vec![-row], false));
        Ok(Tensor::from([row]))
    });
    write_npy(&path, rows).unwrap();
    assert_eq!(read(), [0, 1, 2]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn saves_that_race_all_succeed() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("x.npy");
    std::thread::scope(|scope| {
        for saver in 0..4 {
            scope.spawn(move || {
                for _ in 0..25 {
                    write_npy(path, (0..8).map(|_| Ok(Tensor::from([saver])))).unwrap();
                    let rows = Npy::open(path).unwrap().read().unwrap().to_vec::<i32>();
                    assert_eq!(rows, [rows[0]; 8]);
                }
            });
        }
    });
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
