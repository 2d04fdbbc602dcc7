//! What each of the library's saves may replace.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use bitgrad::data::{write_npy, write_safetensors};
use bitgrad::prelude::*;

type Save = Box<dyn Fn(&Path) -> Result<()>>;

/// One for each format.
fn saves() -> Result<[Save; 5]> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let dense = Dense::new(vars.scope("dense"), 2, 1);
    let params = vars.params("dense");
    let sgd = Sgd::new(&mut vars, &params, 0.1);
    let batches = Data::from_tensors([Tensor::ones([2, 2]), Tensor::ones([2, 1])])?.batches(2);
    let history = Trainer::new(&dense, mean_squared_error, &sgd).fit(&mut vars, &batches, 1)?;
    let (exported, checkpoint) = (export(&dense, &vars, [2])?, Checkpoint::new(&vars)?);
    let plotted = history.clone();
    Ok([
        Box::new(move |path| exported.save(path)),
        Box::new(move |path| checkpoint.save(path)),
        Box::new(|path| write_npy(path, [Ok(Tensor::ones([2]))]).map(drop)),
        Box::new(move |path| history.save_csv(path)),
        Box::new(move |path| plotted.save_svg(path)),
    ])
}

#[track_caller]
fn assert_kept(save: &Save, path: &Path, cause: &str) {
    let before = fs::read(path).unwrap();
    let message = save(path).unwrap_err().to_string();
    assert!(message.contains(path.to_str().unwrap()) && message.contains(cause), "{message}");
    assert_eq!(fs::read(path).unwrap(), before);
}

#[test]
fn only_its_own_format() -> Result<()> {
    let (folder, saves) = (tempfile::tempdir()?, saves()?);
    let path = folder.path().join("n".repeat(255));
    let weights =
        b"\x35\0\0\0\0\0\0\0{\"w\":{\"dtype\":\"U8\",\"shape\":[1],\"data_offsets\":[0,1]}}\x07";
    for (at, save) in saves.iter().enumerate() {
        for foreign in [&b"\x89HDF\r\n\x1a\n"[..], b"area,rent\n61,900\n", weights] {
            fs::write(&path, foreign)?;
            assert_kept(save, &path, "not replaced");
        }
        fs::write(&path, "")?;
        save(&path)?;
        let whole = fs::read(&path)?;
        fs::write(&path, &whole[..whole.len() / 2])?;
        save(&path)?;
        assert_eq!(fs::read(&path)?, whole);
        for (_, other) in saves.iter().enumerate().filter(|&(other, _)| other != at) {
            assert_kept(other, &path, "not replaced");
        }
    }
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}

#[test]
fn plain_tensors_with_the_names_of_variables_are_no_checkpoint() -> Result<()> {
    let (folder, vars) = (tempfile::tempdir()?, Vars::new(Device::cpu(), 0));
    let (path, checkpoint) = (folder.path().join("file"), Checkpoint::new(&vars)?);
    let as_checkpoint: Save = Box::new(move |path| checkpoint.save(path));
    let as_tensors: Save =
        Box::new(move |path| write_safetensors(path, vars.iter().map(|(var, x)| (var.path(), x))));
    for (save, other) in [(&as_tensors, &as_checkpoint), (&as_checkpoint, &as_tensors)] {
        save(&path)?;
        save(&path)?;
        assert_kept(other, &path, "not replaced");
        fs::remove_file(&path)?;
    }
    Ok(())
}

#[test]
fn not_a_read_only_file() -> Result<()> {
    for save in saves()? {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("file");
        save(&path)?;
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
        save(&path)?;
        assert_eq!(fs::metadata(&path)?.permissions().mode() & 0o777, 0o600);
        fs::set_permissions(&path, PermissionsExt::from_mode(0o444))?;
        assert_kept(&save, &path, "read-only");
    }
    Ok(())
}

#[test]
fn the_end_of_a_link_even_if_it_dangles() -> Result<()> {
    for save in saves()? {
        let folder = tempfile::tempdir()?;
        let path = |name| folder.path().join(name);
        fs::create_dir(path("runs"))?;
        symlink("runs/latest", path("link"))?;
        symlink("7", path("runs/latest"))?;
        symlink("loop", path("loop"))?;
        for _ in 0..2 {
            save(&path("link"))?;
            assert!(path("link").is_symlink() && path("runs/latest").is_symlink());
            assert!(fs::metadata(path("runs/7"))?.len() > 0);
            fs::write(path("runs/7"), "")?;
        }
        assert!(save(&path("loop")).is_err() && path("loop").is_symlink());
    }
    Ok(())
}
