//! Rustdoc's JSON, from one pinned toolchain, since its format and contents change with each.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::{Result, shell};

pub const TARGET: &str = "target/api";

/// The JSON of a package, then that of each crate of ours that it depends on.
pub fn crates(package: &str, features: &[String]) -> Result<Vec<Value>> {
    let features: Vec<_> = features.iter().map(|name| format!("{package}/{name}")).collect();
    let chosen = ["--no-default-features", "--features", &features.join(",")];

    let mut tree = shell::cargo();
    tree.args(["tree", "--edges", "normal", "--prefix", "none", "--package", package]);
    let tree = shell::output(tree.args(chosen))?;
    let mut names = Vec::new();
    for name in tree.lines().filter_map(|line| line.split(' ').next()) {
        if name.starts_with("bitgrad") && !names.contains(&name) {
            names.push(name);
        }
    }

    // Each set of features writes the same files, and cargo would take another's for its own.
    let written = shell::root().join(TARGET).join("doc");
    if written.exists() {
        fs::remove_dir_all(written)?;
    }
    let mut doc = oldest_cargo();
    doc.args(["doc", "--quiet", "--no-deps", "--lib", "--target-dir", TARGET]).args(chosen);
    doc.args(names.iter().flat_map(|name| ["--package", name]));
    doc.env("RUSTC_BOOTSTRAP", "1");
    shell::run(doc.env("RUSTDOCFLAGS", "-Z unstable-options --output-format json -A warnings"))?;

    let read = |name: &&str| {
        let file = format!("{TARGET}/doc/{}.json", name.replace('-', "_"));
        Ok(serde_json::from_slice(&fs::read(shell::root().join(file))?)?)
    };
    names.iter().map(read).collect()
}

fn oldest_cargo() -> Command {
    let mut bash = Command::new("bash");
    let script = r#"source .ci/tools.sh; use_oldest_rust >&2; cargo "$@""#;
    bash.current_dir(shell::root()).args(["-euo", "pipefail", "-c", script, "cargo"]);
    bash
}
