//! The items of a library, one on each line.

use std::collections::{HashMap, HashSet};
use std::fs;

use public_api::Builder;
use serde_json::Value;

use super::merge::merge;
use super::{features, rustdoc};
use crate::{Result, shell};

/// Modules whose traits users meet in bounds, but cannot name.
const SEALED: [&str; 2] = ["sealed", "can"];

/// Marker traits that the compiler implements, and that bitgrad does not promise.
const NOT_PROMISED: [&str; 6] =
    ["Freeze", "RefUnwindSafe", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe"];

/// Those that have impls of ours with associated items, such as `f32::Output`.
const PRIMITIVES: [&str; 5] = ["f32", "f64", "i8", "i32", "u8"];

pub fn lines(package: &str) -> Result<Vec<String>> {
    let mut features = features::names(package)?;
    // It adds no item, and even its documentation needs an MPI library.
    features.retain(|name| name != "mpi");
    let always: HashSet<_> = with_features(package, &[])?.into_iter().collect();
    let lines = with_features(package, &features)?;
    check_nothing_shows_through(package, &lines)?;
    let marked = |line| if always.contains(&line) { line } else { line + " [needs a feature]" };
    Ok(lines.into_iter().map(marked).collect())
}

fn with_features(package: &str, features: &[String]) -> Result<Vec<String>> {
    let mut merged = merge(rustdoc::crates(package, features)?);
    leave_the_prelude_unexpanded(&mut merged);
    shorten_sealed_paths(&mut merged);
    let file = shell::root().join(rustdoc::TARGET).join("merged.json");
    fs::write(&file, merged.to_string())?;

    let item = |id: u32| &merged["index"][id.to_string()];
    let api = Builder::from_rustdoc_json(file).omit_blanket_impls(true).build()?;
    let texts: HashMap<_, _> = api.items().map(|item| (item.id(), item.to_string())).collect();
    let mut lines = Vec::new();
    for public in api.items() {
        let own = &item(public.id().0)["inner"];
        let parent = public.parent_id().map_or(&Value::Null, |id| &item(id.0)["inner"]);
        let is_the_traits = own["function"].is_object() && parent["impl"]["trait"].is_object();
        if is_the_traits || is_no_promise(&own["impl"]) {
            continue;
        }
        // Lines are compared one by one, so each holds all that a program can rely on in its item.
        let mut line = public.to_string();
        // How many private fields a tuple struct has is no promise.
        while line.contains("(_, _") {
            line = line.replace("(_, _", "(_");
        }
        let required = required_methods(&own["trait"], &merged).join(", ");
        if !required.is_empty() && !line.contains("sealed::") {
            line += &format!(" [requires {required}]");
        }
        for default in defaults(own).map_err(|error| format!("{error}: {line}"))? {
            line += &format!(" [default {default}]");
        }
        if let Some(id) = public.parent_id().filter(|_| has_bounds(&parent["impl"])) {
            line += &format!(" [in {}]", texts[&id]);
        }
        lines.push(line);
    }
    Ok(lines)
}

fn type_parameters(definition: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let all = definition["generics"]["params"].as_array().into_iter().flatten();
    all.filter_map(|one| Some((one["name"].as_str()?, one["kind"].get("type")?)))
}

/// Each is written as `Mode = Train`.
fn defaults(inner: &Value) -> Result<Vec<String>> {
    let definitions = inner.as_object().into_iter().flat_map(|kinds| kinds.values());
    let mut found = Vec::new();
    for (name, parameter) in definitions.flat_map(type_parameters) {
        let default = &parameter["default"];
        let named = &default["resolved_path"];
        match named["path"].as_str().and_then(|path| path.rsplit("::").next()) {
            Some(last) if named["args"].is_null() => found.push(format!("{name} = {last}")),
            _ if default.is_null() => {}
            _ => return Err(format!("the default of {name} is too complex to list").into()),
        }
    }
    Ok(found)
}

fn has_bounds(implementation: &Value) -> bool {
    let has_any = |list: &Value| list.as_array().is_some_and(|list| !list.is_empty());
    has_any(&implementation["generics"]["where_predicates"])
        || type_parameters(implementation).any(|(_, parameter)| has_any(&parameter["bounds"]))
}

fn required_methods<'a>(definition: &Value, merged: &'a Value) -> Vec<&'a str> {
    let ids = definition["items"].as_array().into_iter().flatten();
    let members = ids.map(|id| &merged["index"][id.to_string()]);
    let required = members.filter(|item| item["inner"]["function"]["has_body"] == false);
    let mut names: Vec<_> = required.filter_map(|item| item["name"].as_str()).collect();
    names.sort_unstable();
    names
}

fn is_no_promise(implementation: &Value) -> bool {
    let name = implementation["trait"]["path"].as_str().and_then(|path| path.rsplit("::").next());
    implementation["is_negative"] == true || name.is_some_and(|name| NOT_PROMISED.contains(&name))
}

/// Its names are listed, but their members only at their first path.
fn leave_the_prelude_unexpanded(merged: &mut Value) {
    let items = merged["index"].as_object().into_iter().flat_map(|index| index.values());
    let preludes = items.filter(|item| item["name"] == "prelude");
    let uses = preludes.filter_map(|item| item["inner"]["module"]["items"].as_array()).flatten();
    for id in uses.map(Value::to_string).collect::<Vec<_>>() {
        merged["index"][id]["inner"]["use"]["id"] = Value::Null;
    }
}

/// So that moving such a module changes no line.
fn shorten_sealed_paths(merged: &mut Value) {
    let summaries = merged["paths"].as_object_mut().into_iter().flat_map(|all| all.values_mut());
    for path in summaries.filter_map(|summary| summary["path"].as_array_mut()) {
        let start = path.iter().position(|part| SEALED.iter().any(|name| part == name));
        path.drain(..start.unwrap_or(0));
    }
}

/// Every type in a signature must be the library's own, or the standard library's, or one that a
/// feature of its crate's name converts to.
fn check_nothing_shows_through(package: &str, lines: &[String]) -> Result {
    let own = package.replace('-', "_");
    let is_foreign = |path: &str| {
        path.split_once("::").is_some_and(|(root, _)| {
            root.starts_with(char::is_lowercase)
                && ![&*own, "core", "alloc", "std", "ndarray"].contains(&root)
                && !SEALED.contains(&root)
                && !PRIMITIVES.contains(&root)
        })
    };
    let is_separator = |c: char| !c.is_alphanumeric() && !"_:".contains(c);
    match lines.iter().find(|line| line.split(is_separator).any(is_foreign)) {
        Some(line) => Err(format!("a type that {package} does not export shows in: {line}").into()),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_default_is_listed_or_refused() {
        let with = |default: Value| {
            let mode = json!({"name": "Mode", "kind": {"type": {"default": default}}});
            defaults(&json!({"struct": {"generics": {"params": [mode]}}})).ok()
        };
        let train = json!({"resolved_path": {"path": "crate::Train", "args": null}});
        assert_eq!(with(train), Some(vec!["Mode = Train".into()]));
        assert_eq!(with(Value::Null), Some(vec![]));
        assert_eq!(with(json!({"tuple": []})), None);
    }

    #[test]
    fn inner_and_third_party_types_are_refused() {
        let check = |line: &str| check_nothing_shows_through("bitgrad", &[line.into()]).is_ok();
        assert!(check("pub fn bitgrad::f(&bitgrad::Cx) -> core::option::Option<Self::Item>"));
        assert!(!check("pub fn bitgrad::f(&bitgrad_ir::Op)"));
        assert!(!check("pub trait bitgrad::Element: bytemuck::Pod"));
    }
}
