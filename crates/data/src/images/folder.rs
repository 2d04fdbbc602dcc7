//! Finding the images in folders, and their classes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use bitgrad_autograd::{Error, ErrorKind, Result, Tensor};
use walkdir::{DirEntry, WalkDir};

use super::decode::FORMATS;
use super::{Images, is_image};
use crate::file::damaged;
use crate::{Dataset, rows};

/// Images in one subfolder for each class. A sample is an image and an `i32` label.
#[derive(Clone, Debug)]
pub struct ImageFolder {
    images: Images,
    classes: Vec<String>,
    files: Vec<(PathBuf, i32)>,
}

impl ImageFolder {
    /// The subfolders' names, sorted, or the list that was given. A label is a position in it.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }
}

impl Dataset for ImageFolder {
    fn len(&self) -> usize {
        self.files.len()
    }

    fn sample(&self, index: usize) -> Result<Vec<Tensor>> {
        rows::check_index(index, self.len(), "image")?;
        let (path, label) = &self.files[index];
        Ok(vec![self.images.read(path)?, Tensor::from(*label)])
    }

    fn class_names(&self) -> Option<&[String]> {
        Some(&self.classes)
    }
}

impl Images {
    /// The images of a folder that has one subfolder for each class. None is decoded yet.
    ///
    /// # Errors
    /// If the folder cannot be read, has no subfolders, or has one without images.
    pub fn folder(&self, path: impl AsRef<Path>) -> Result<ImageFolder> {
        self.size()?;
        let mut folder = ImageFolder { images: *self, classes: Vec::new(), files: Vec::new() };
        for (label, (class, path)) in (0..).zip(subfolders(path.as_ref())?) {
            folder.files.extend(Self::list(path)?.into_iter().map(|file| (file, label)));
            folder.classes.push(class);
        }
        Ok(folder)
    }

    /// [`folder`](Self::folder), with each label a position in `classes`. A class may have no
    /// images here, as in a small validation set.
    ///
    /// # Errors
    /// If the folder cannot be read, has no images, or has some of a class that is not listed; or
    /// if a class is listed twice.
    pub fn folder_with_classes(
        &self,
        path: impl AsRef<Path>,
        classes: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<ImageFolder> {
        self.size()?;
        let classes: Vec<String> = classes.into_iter().map(|name| name.as_ref().into()).collect();
        let mut labels = HashMap::new();
        for (label, class) in (0..).zip(&classes) {
            if labels.insert(class, label).is_some() {
                let message = format!("the class `{class}` is listed twice");
                return Err(Error::new(ErrorKind::Usage, message));
            }
        }
        let mut files = Vec::new();
        for (class, subfolder) in subfolders(path.as_ref())? {
            for file in images_below(&subfolder)? {
                let label = labels.get(&class).ok_or_else(|| {
                    let message = format!("`{class}` is not in the list of classes");
                    Error::new(ErrorKind::Mismatch, message).context(subfolder.display())
                })?;
                files.push((file, *label));
            }
        }
        Ok(ImageFolder { images: *self, files: at_least_one(files, path.as_ref())?, classes })
    }

    /// The images in a folder and below it, in order of name. Hidden ones are
    /// left out.
    ///
    /// # Errors
    /// If there are none, or something in the folder cannot be read.
    pub fn list(folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        at_least_one(images_below(folder.as_ref())?, folder.as_ref())
    }
}

fn at_least_one<T>(files: Vec<T>, folder: &Path) -> Result<Vec<T>> {
    if files.is_empty() {
        return Err(damaged(format!("there are no {FORMATS} files")).context(folder.display()));
    }
    Ok(files)
}

/// The name and path of each.
fn subfolders(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut found = Vec::new();
    for entry in walk(folder, 1) {
        let entry = entry?;
        if entry.file_type().is_dir() {
            found.push((entry.file_name().display().to_string(), entry.into_path()));
        } else if is_image(entry.path())? {
            let cause = "this image has no class; move it into its class's subfolder";
            return Err(damaged(cause).context(entry.path().display()));
        }
    }
    if found.is_empty() {
        return Err(damaged("there are no subfolders of images").context(folder.display()));
    }
    Ok(found)
}

fn images_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in walk(folder, usize::MAX) {
        let entry = entry?;
        if !entry.file_type().is_dir() && is_image(entry.path())? {
            found.push(entry.into_path());
        }
    }
    Ok(found)
}

/// What is below a folder, in order of name, through links.
fn walk(folder: &Path, depth: usize) -> impl Iterator<Item = Result<DirEntry>> {
    let walk = WalkDir::new(folder).follow_links(true).min_depth(1).max_depth(depth);
    let entries =
        walk.sort_by_file_name().into_iter().filter_entry(|entry| !is_litter(entry.path()));
    entries.filter_map(move |entry| {
        let error = match entry {
            Ok(entry) => return Some(Ok(entry)),
            Err(error) => error,
        };
        let path = error.path().unwrap_or(folder).to_owned();
        // An editor's lock is a hidden link to nothing.
        if path != folder && is_litter(&path) {
            return None;
        }
        Some(Err(match error.into_io_error() {
            Some(error) => Error::io(&path, error),
            None => damaged("this link leads back to a folder above it").context(path.display()),
        }))
    })
}

/// What operating systems and editors leave behind.
fn is_litter(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX"
}
