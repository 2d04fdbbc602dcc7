//! What the tests of every importer share.

use std::path::Path;

use bitgrad::data::Npy;
use bitgrad::prelude::*;
use bitgrad::{Import, Imported};
use bitgrad_tests::support::test_device;

pub fn imported(import: &Import) -> Result<(Imported, Vars)> {
    let mut vars = Vars::new(test_device(), 0);
    Ok((import.read(&mut vars)?, vars))
}

/// `stem.npy`, `stem_1.npy` and so on.
pub fn arrays(folder: &Path, stem: &str) -> Result<Vec<Tensor>> {
    let name = |at| if at == 0 { format!("{stem}.npy") } else { format!("{stem}_{at}.npy") };
    let paths = (0..).map(|at| folder.join(name(at))).take_while(|path| path.exists());
    paths.map(|path| Npy::open(path)?.read()).collect()
}
