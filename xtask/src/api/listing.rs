//! One file of `api/`, against what the code now has.

use std::collections::HashSet;
use std::path::PathBuf;
use std::{fs, io};

use crate::{Result, shell};

pub struct Listing {
    name: &'static str,
    committed: Vec<String>,
    current: Vec<String>,
}

impl Listing {
    pub fn new(name: &'static str, mut current: Vec<String>) -> Result<Self> {
        let mut seen = HashSet::new();
        current.retain(|line| seen.insert(line.clone()));
        let committed = match fs::read_to_string(path(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            read => read?,
        };
        Ok(Self { name, committed: committed.lines().map(String::from).collect(), current })
    }

    /// The lines that have disappeared or changed.
    pub fn lost(&self) -> Vec<&str> {
        only_in(&self.committed, &self.current)
    }

    pub fn changes(&self) -> String {
        self.show('-', &self.lost()) + &self.show('+', &only_in(&self.current, &self.committed))
    }

    pub fn show(&self, sign: char, lines: &[&str]) -> String {
        lines.iter().map(|line| format!("api/{}.txt: {sign} {line}\n", self.name)).collect()
    }

    pub fn save(&self) -> Result {
        Ok(fs::write(path(self.name), self.current.join("\n") + "\n")?)
    }
}

fn only_in<'a>(lines: &'a [String], others: &[String]) -> Vec<&'a str> {
    let others: HashSet<_> = others.iter().collect();
    lines.iter().filter(|line| !others.contains(line)).map(String::as_str).collect()
}

fn path(name: &str) -> PathBuf {
    shell::root().join(format!("api/{name}.txt"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_line_is_lost_and_a_moved_one_is_not() {
        let lines = |text: &str| text.split(' ').map(String::from).collect();
        let listing =
            Listing { name: "x", committed: lines("a b(i32) c"), current: lines("c a b(u32)") };
        assert_eq!(listing.lost(), ["b(i32)"]);
        assert_eq!(listing.changes(), "api/x.txt: - b(i32)\napi/x.txt: + b(u32)\n");
    }
}
