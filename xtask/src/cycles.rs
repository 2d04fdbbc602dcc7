//! Import cycles among the modules of a crate.
//!
//! A module depends on its children and on each module that it names by `crate::` or `super::`. So
//! a child that uses its parent's items is in a cycle too.

use std::collections::{BTreeMap, BTreeSet};

/// A module's path below the crate's root.
type Module<'a> = Vec<&'a str>;

/// One cycle, if there is any. `files` has each source by its path below `src/`, such as `a/mod.rs`.
pub fn find(files: &BTreeMap<String, String>) -> Option<String> {
    let modules: BTreeMap<Module, &str> =
        files.iter().map(|(path, source)| (module(path), source.as_str())).collect();
    let mut uses: BTreeMap<&Module, BTreeSet<&Module>> = BTreeMap::new();
    for (user, source) in &modules {
        let owner = |path: Module| modules.keys().rfind(|module| path.starts_with(module));
        let children = modules.keys().filter(|other| other.starts_with(user));
        let used = paths(user, source).into_iter().filter_map(owner).chain(children);
        uses.insert(user, used.filter(|&used| used != user).collect());
    }
    // What is left once all that uses nothing is taken away lies on a cycle, or leads to one.
    while let Some((&leaf, _)) = uses.iter().find(|(_, used)| used.is_empty()) {
        uses.remove(leaf);
        uses.values_mut().for_each(|used| _ = used.remove(leaf));
    }
    let mut walk = vec![*uses.keys().next()?];
    loop {
        let next = *uses[walk.last()?].first()?;
        let start = walk.iter().position(|&module| module == next);
        walk.push(next);
        if let Some(start) = start {
            let name = |module: &&Module| [&["crate"], &module[..]].concat().join("::");
            return Some(walk[start..].iter().map(name).collect::<Vec<_>>().join(" -> "));
        }
    }
}

fn module(file: &str) -> Module<'_> {
    let names = file.trim_end_matches(".rs").split(['/', '\\']);
    names.filter(|name| !["lib", "mod"].contains(name)).collect()
}

/// The paths that a module's code names, in full. Its tests may use anything.
fn paths<'a>(module: &Module<'a>, source: &'a str) -> Vec<Module<'a>> {
    let code = source.split("#[cfg(test)]").next().unwrap_or_default();
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut paths = Vec::new();
    for (at, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
        let before = code[..at].rsplit('\n').next().unwrap_or_default();
        if before.contains("//") || before.ends_with(|c| is_in_word(c) || c == ':') {
            continue;
        }
        let len = code[at..].find(|c| !is_in_word(c) && c != ':').unwrap_or(code.len() - at);
        let (stem, rest) = code[at..].split_at(len);
        let group = rest.strip_prefix('{').and_then(|rest| rest.split('}').next());
        for item in group
            .unwrap_or_default()
            .trim_end()
            .split_terminator(',')
            .chain(group.is_none().then_some(""))
        {
            let mut path = module.clone();
            for name in stem.split("::").chain(item.trim().split("::")) {
                match name {
                    "crate" => path.clear(),
                    "super" => _ = path.pop(),
                    "" => {}
                    name => path.push(name),
                }
            }
            paths.push(path);
        }
    }
    paths
}

#[cfg(test)]
mod tests {
    fn cycle(files: &[(&str, &str)]) -> Option<String> {
        super::find(&files.iter().map(|&(path, source)| (path.into(), source.into())).collect())
    }

    #[test]
    fn modules_that_use_each_other_are_found() {
        let with = |last| {
            let (a, b) = ("use crate::{\n    b::c::C,\n    d,\n};", "use super::super::d::D;");
            cycle(&[("lib.rs", ""), ("a.rs", a), ("b/mod.rs", ""), ("b/c.rs", b), ("d.rs", last)])
        };
        assert_eq!(with("// crate::a\nuse other_crate::a;"), None);
        assert_eq!(
            with("fn f() { crate::a::g() }").unwrap(),
            "crate::a -> crate::b::c -> crate::d -> crate::a"
        );
    }

    #[test]
    fn a_child_that_uses_its_parent_is_found() {
        let with = |child| cycle(&[("a/mod.rs", ""), ("a/b.rs", child)]);
        assert_eq!(with("use super::Item;").unwrap(), "crate::a -> crate::a::b -> crate::a");
        assert_eq!(with("#[cfg(test)]\nmod tests { use super::*; }"), None);
    }
}
