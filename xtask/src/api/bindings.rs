//! What the C header and the Python package offer.

use std::fs;
use std::process::Command;

use crate::{Result, shell};

pub fn c_lines() -> Result<Vec<String>> {
    Ok(declarations(&fs::read_to_string(shell::root().join("bindings/c/include/bitgrad.h"))?))
}

pub fn python_lines() -> Result<Vec<String>> {
    let script = shell::root().join("bindings/python/api.py");
    Ok(shell::output(Command::new("python3").arg(script))?.lines().map(String::from).collect())
}

/// A line for each constant, enumerator, type and function. A struct is one, since a new field
/// changes its size.
fn declarations(header: &str) -> Vec<String> {
    let (mut lines, mut pending, mut is_in_type) = (Vec::new(), Vec::new(), false);
    for line in header.lines().map(str::trim) {
        let is_constant = line.starts_with("#define ") && line.split(' ').count() > 2;
        if is_constant || line.starts_with("BITGRAD_") {
            lines.push(line.trim_end_matches(',').into());
        } else if !["//", "#", "extern ", "}  //"].iter().any(|start| line.starts_with(start)) {
            pending.extend(line.split_whitespace());
            is_in_type = line.ends_with('{') || is_in_type && !line.starts_with('}');
            if line.ends_with(';') && !is_in_type {
                lines.push(std::mem::take(&mut pending).join(" "));
            }
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_declaration_is_one_line_without_its_comments() {
        let header = "#define GUARD\n// Two.\n#define TWO 2\ntypedef enum e {\n  BITGRAD_A = 0,\n} e;\n\
                      typedef struct s {\n  // A field.\n  int a;\n} s;\nextern \"C\" {\nvoid f(int a,\n  int b);\n";
        let wanted = [
            "#define TWO 2",
            "BITGRAD_A = 0",
            "typedef enum e { } e;",
            "typedef struct s { int a; } s;",
            "void f(int a, int b);",
        ];
        assert_eq!(super::declarations(header), wanted);
    }
}
