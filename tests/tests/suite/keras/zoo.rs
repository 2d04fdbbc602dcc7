//! Loading the weights-only files that `zoo_weights.py` has Larq save.

use std::path::{Path, PathBuf};

use bitgrad::prelude::*;
use bitgrad::zoo::{Architecture, Built};
use bitgrad_tests::support::{assert_error, state};

use super::recorded::agree;
use crate::importing::arrays;

const CLASSES: usize = 10;

/// Larq Zoo's names. Each network is also given the next one's files, so relatives are neighbours.
const LARQ_ZOO: [(Architecture, &str); 14] = [
    (Architecture::QuickNetSmall, "QuickNetSmall"),
    (Architecture::QuickNet, "QuickNet"),
    (Architecture::QuickNetLarge, "QuickNetLarge"),
    (Architecture::BiRealNet, "BiRealNet"),
    (Architecture::BinaryResNetE18, "BinaryResNetE18"),
    (Architecture::RealToBinaryNet, "RealToBinaryNet"),
    (Architecture::BinaryDenseNet37, "BinaryDenseNet37"),
    (Architecture::BinaryDenseNet28, "BinaryDenseNet28"),
    (Architecture::BinaryDenseNet37Dilated, "BinaryDenseNet37Dilated"),
    (Architecture::BinaryDenseNet45, "BinaryDenseNet45"),
    (Architecture::MeliusNet22, "MeliusNet22"),
    (Architecture::XnorNet, "XNORNet"),
    (Architecture::BinaryAlexNet, "BinaryAlexNet"),
    (Architecture::DoReFaNet, "DoReFaNet"),
];

fn tutorial() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/larq/zoo/MnistTutorial")
}

fn built(architecture: Architecture, shape: [usize; 3], classes: Option<usize>) -> (Built, Vars) {
    let mut vars = Vars::new(Device::cpu(), 0);
    let model = match classes {
        Some(classes) => architecture.build(vars.scope("net"), shape, classes),
        None => architecture.build_without_top(vars.scope("net"), shape),
    };
    (model, vars)
}

/// The whole network, and the one without its top from either file, give Larq's outputs.
fn check(architecture: Architecture, folder: &Path) -> Result<()> {
    let recorded = |stem| arrays(folder, stem).map(|mut arrays| arrays.remove(0));
    let x = recorded("input")?;
    let shape = x.shape()[1..].try_into().unwrap();

    let (whole, mut vars) = built(architecture, shape, Some(CLASSES));
    whole.load_weights(&mut vars, folder.join("weights.h5"))?;
    agree("the output", &predict(&whole, &vars, &x)?, &recorded("logits")?)?;

    for file in ["weights_notop.h5", "weights.h5"] {
        let (base, mut vars) = built(architecture, shape, None);
        base.load_weights(&mut vars, folder.join(file))?;
        agree(file, &predict(&base, &vars, &x)?, &recorded("features")?)?;
    }
    Ok(())
}

#[track_caller]
fn assert_refused((model, mut vars): (Built, Vars), file: &Path, words: &[&str]) {
    let before = state(&vars);
    let (name, file_name) = (model.architecture().to_string(), file.to_str().unwrap());
    assert_error(model.load_weights(&mut vars, file), &[words, &[&name, file_name]].concat());
    assert!(state(&vars) == before, "{name} was changed by {file:?}");
}

#[test]
fn a_network_without_its_top_has_the_same_features_from_either_file() -> Result<()> {
    check(Architecture::MnistTutorial, &tutorial())
}

#[test]
fn weights_that_do_not_fit_are_refused_by_name_and_change_nothing() {
    let (whole, base) = (tutorial().join("weights.h5"), tutorial().join("weights_notop.h5"));
    let mnist = |classes| built(Architecture::MnistTutorial, [18, 18, 1], Some(classes));
    assert_refused(mnist(7), &whole, &["net/top/logits/kernel", "[64, 10]", "[64, 7]"]);
    assert_refused(mnist(CLASSES), &base, &["net/top/dense/kernel", "build_without_top"]);
    let other = built(Architecture::BinaryAlexNet, [64, 64, 1], None);
    assert_refused(other, &whole, &["quant_conv2d/kernel:0", "net/conv1/kernel"]);
}

#[test]
#[ignore = "needs the output of zoo_weights.py in BITGRAD_LARQ_ZOO"]
fn each_network_of_larq_zoo_takes_its_own_files_and_not_its_neighbours() {
    let root = std::env::var_os("BITGRAD_LARQ_ZOO").expect("BITGRAD_LARQ_ZOO names a folder");
    let root = Path::new(&root);
    let failure = |&(architecture, name): &(Architecture, &str)| {
        Some(format!("{name}: {}", check(architecture, &root.join(name)).err()?))
    };
    let failures: Vec<_> = LARQ_ZOO.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));

    for [(architecture, _), (_, other)] in LARQ_ZOO.array_windows() {
        let file = root.join(other).join("weights_notop.h5");
        assert_refused(built(*architecture, [224, 224, 3], None), &file, &["do not fit"]);
    }
}
