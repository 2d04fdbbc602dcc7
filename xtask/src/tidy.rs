//! `cargo xtask tidy`: the rules of `ARCHITECTURE.md` that the compiler does not hold.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;
use walkdir::WalkDir;

use crate::{Result, cycles, shell};

const NO_STD: &[&str] = &["ir", "cpu", "runtime"];

/// The libraries that users depend on. Each of the others must say that it is internal.
const STABLE: &[&str] = &["bitgrad", "runtime"];
const INTERNAL: &str = "//! This crate is internal to bitgrad and has no stable API.";

/// The folders whose modules may form no cycle.
const LAYERED: &[&str] = &["crates/import/src"];

/// Build scripts run a C compiler through one of these.
const NEEDS_C: &[&str] = &["bindgen", "cc", "cmake"];

/// What each published crate may depend on, without the `bitgrad-` in front. A crate may also use
/// what those depend on.
type Arrows<'a> = BTreeMap<&'a str, Vec<&'a str>>;

pub fn run() -> Result {
    let cargo = |arguments: &str| shell::output(shell::cargo().args(arguments.split(' ')));
    let metadata: Value = serde_json::from_str(&cargo("metadata --format-version 1 --no-deps")?)?;
    let map = fs::read_to_string(shell::root().join("ARCHITECTURE.md"))?;
    let arrows = arrows(&map);
    let mut faults = c_builders(&cargo("tree --workspace --edges normal,build --prefix none")?);
    for package in list(&metadata["packages"]).iter().filter(|package| package["publish"].is_null())
    {
        faults.extend(stray_arrows(package, &arrows));
        faults.extend(check_roots(package)?);
    }
    for (file, source) in sources(&shell::root().join("crates"))? {
        let fault = |line| format!("crates/{file}:{line}: `unsafe` lives under kernels/");
        faults.extend(unsafe_lines(&source).into_iter().map(fault));
    }
    for folder in LAYERED {
        let cycle = cycles::find(&sources(&shell::root().join(folder))?);
        faults.extend(cycle.map(|cycle| format!("{folder} has an import cycle: {cycle}")));
    }
    if faults.is_empty() { Ok(()) } else { Err(faults.join("\n").into()) }
}

/// From the map's lines, such as `crates/zoo   the published networks   -> layers, keras`.
fn arrows(map: &str) -> Arrows<'_> {
    let lines = map.lines().filter_map(|line| line.split_once(" -> "));
    let arrows = lines.filter_map(|(user, used)| {
        let name = user.split([' ', '/']).nth(1).filter(|_| user.contains('/'))?;
        Some((name, used.split(", ").collect()))
    });
    arrows.collect()
}

fn stray_arrows(package: &Value, arrows: &Arrows) -> Vec<String> {
    let name = short_name(package);
    if !arrows.contains_key(name) {
        return vec![format!("{name} is published, but is not on the map in ARCHITECTURE.md")];
    }
    let is_ours =
        |dependency: &&Value| dependency["path"].is_string() && dependency["kind"] != "dev";
    let used = list(&package["dependencies"]).iter().filter(is_ours).map(short_name);
    used.filter(|used| !may_use(name, used, arrows))
        .map(|used| format!("{name} may not depend on {used}"))
        .collect()
}

fn may_use(user: &str, used: &str, arrows: &Arrows) -> bool {
    arrows.get(user).into_iter().flatten().any(|&next| next == used || may_use(next, used, arrows))
}

/// `tree` has a package on each line, its name first.
fn c_builders(tree: &str) -> Vec<String> {
    let is_used = |name: &&&str| tree.lines().any(|line| line.split(' ').next() == Some(name));
    let fault = |name| format!("a dependency uses `{name}`, but building needs cargo alone");
    NEEDS_C.iter().filter(is_used).map(fault).collect()
}

fn check_roots(package: &Value) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    for target in list(&package["targets"]) {
        let root = Path::new(target["src_path"].as_str().unwrap_or_default());
        let mut required = Vec::new();
        match target["kind"][0].as_str() {
            Some(kind @ ("lib" | "bin")) => {
                let is_inner = kind == "lib" && !STABLE.contains(&short_name(package));
                required.extend(is_inner.then_some(INTERNAL));
                required.extend(
                    root.starts_with(shell::root().join("crates"))
                        .then_some("#![forbid(unsafe_code)]"),
                );
                required.extend(NO_STD.contains(&short_name(package)).then_some("#![no_std]"));
            }
            Some("custom-build") => {
                faults.push(format!("{}: building needs cargo alone", root.display()))
            }
            _ => {}
        }
        let source = fs::read_to_string(root)?;
        required.retain(|attribute| !source.lines().any(|line| line.starts_with(attribute)));
        faults.extend(
            required.iter().map(|attribute| format!("{} lacks {attribute}", root.display())),
        );
    }
    Ok(faults)
}

/// Examples and tests are crates of their own, which a library's `forbid` does not reach.
fn unsafe_lines(source: &str) -> Vec<usize> {
    let has_keyword = |line: &str| {
        let code = line.split("//").next().unwrap_or_default();
        code.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == "unsafe")
    };
    (1..)
        .zip(source.lines())
        .filter(|(_, line)| has_keyword(line))
        .map(|(number, _)| number)
        .collect()
}

/// The text of each Rust file, by its path below `folder`.
fn sources(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut sources = BTreeMap::new();
    for entry in WalkDir::new(folder) {
        let file = entry?.into_path();
        if file.extension().is_some_and(|extension| extension == "rs") {
            let path = file.strip_prefix(folder)?.display().to_string();
            sources.insert(path, fs::read_to_string(&file)?);
        }
    }
    Ok(sources)
}

fn short_name(package: &Value) -> &str {
    package["name"].as_str().unwrap_or_default().trim_start_matches("bitgrad-")
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_arrow_against_the_design_is_found() {
        let on = |name| json!({"name": name, "path": "somewhere", "kind": null});
        let package = json!({"name": "bitgrad-runtime", "dependencies": [on("bitgrad-ir"), on("bitgrad-autograd")]});
        let arrows = arrows("kernels/cpu  kernels  -> ir\ncrates/runtime  files  -> cpu, other");
        assert_eq!(stray_arrows(&package, &arrows), ["runtime may not depend on autograd"]);
    }

    #[test]
    fn a_c_compiler_among_the_dependencies_is_found() {
        assert_eq!(c_builders("ccx v1.0.0\ncc v1.2.0\ncc v1.2.0 (*)\n").len(), 1);
    }

    #[test]
    fn the_keyword_is_found_in_code_alone() {
        assert_eq!(
            unsafe_lines("#![forbid(unsafe_code)]\n// unsafe\nlet x = unsafe { f() };"),
            [3]
        );
    }
}
