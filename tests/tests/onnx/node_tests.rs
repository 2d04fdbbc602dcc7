//! ONNX's own tests of single ops, as `fixtures/onnx/node_tests.py` writes them.

use std::collections::BTreeSet;
use std::path::Path;

use bitgrad::{ErrorKind, Import};

use crate::recorded::{Recorded, folders, imported};

enum Verdict {
    Passed,
    /// It misses its own tolerance, by no more than the rounding of `f32` or of its own type.
    Rounded,
    Refused(String),
    Wrong(String),
}

fn verdict(model: &Path, recorded: &Recorded) -> Verdict {
    let model = match imported(&Import::new(model)) {
        Ok(model) => model,
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            return Verdict::Refused(error.to_string());
        }
        Err(error) => return Verdict::Wrong(error.to_string()),
    };
    let [absolute, relative] = ["atol", "rtol"].map(|key| recorded.facts[key].as_f64().unwrap());
    let outputs = match recorded.predicted(&model) {
        Ok(outputs) => outputs,
        Err(error) => return Verdict::Wrong(error.to_string()),
    };
    // A model in half precision is computed in `f32`, where the reference rounds after every op.
    let rounding = if recorded.facts["is_half"] == true { 1.0 / 64.0 } else { 0.0 };
    match recorded.difference(&outputs, absolute, relative) {
        None => Verdict::Passed,
        Some(_) => recorded
            .difference(&outputs, absolute.max(f32::EPSILON.into()), relative.max(rounding))
            .map_or(Verdict::Rounded, Verdict::Wrong),
    }
}

#[test]
#[ignore = "needs ONNX's node tests in BITGRAD_ONNX_NODE_TESTS"]
fn each_passes_or_is_refused() {
    let parent = std::env::var_os("BITGRAD_ONNX_NODE_TESTS").expect("it names a folder");
    let folders = folders(parent.as_ref());
    let (mut as_it_is, mut frozen, mut with_other_ops, mut refused, mut rounded) = (0, 0, 0, 0, 0);
    let (mut wrong, mut read, mut passed) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for folder in &folders {
        let (recorded, name) = (Recorded::read(folder), folder.file_name().unwrap().display());
        let models = ["model.onnx", "frozen.onnx"].map(|file| folder.join(file));
        let models = models.iter().filter(|model| model.exists());
        let verdicts: Vec<_> = models.map(|model| verdict(model, &recorded)).collect();
        let ops: Vec<String> = serde_json::from_value(recorded.facts["ops"].clone()).unwrap();
        wrong.extend(verdicts.iter().find_map(|verdict| match verdict {
            Verdict::Wrong(how) => Some(format!("{name}: {how}")),
            _ => None,
        }));
        match &verdicts[..] {
            [Verdict::Passed, ..] => as_it_is += 1,
            [_, Verdict::Passed] => frozen += 1,
            [.., Verdict::Refused(why)] if why.contains("this op") => with_other_ops += 1,
            [.., Verdict::Refused(why)] => {
                refused += 1;
                println!("{name}: {}", why.lines().nth(1).or(why.split(".onnx: ").last()).unwrap());
                read.extend(ops.iter().filter(|op| why.contains(&format!("- {op}:"))).cloned());
            }
            [.., Verdict::Rounded] => {
                rounded += 1;
                println!("{name}: differs by rounding");
            }
            _ => {}
        }
        if verdicts.iter().any(|verdict| matches!(verdict, Verdict::Passed)) {
            passed.extend(ops);
        }
    }
    println!(
        "Of {} node tests, {} pass, for {} ops: {as_it_is} as they are, and {frozen} with their further \
         inputs as initializers. {with_other_ops} are refused for their ops, and {refused} for a type or a setting. \
         {rounded} miss their tolerance by rounding.",
        folders.len(),
        as_it_is + frozen,
        passed.len(),
    );
    assert!(wrong.is_empty(), "{} are wrong:\n{}", wrong.len(), wrong.join("\n"));
    let untested: Vec<_> = read.difference(&passed).collect();
    assert!(untested.is_empty(), "no test passes for {untested:?}");
    assert!(as_it_is + frozen >= 1188, "fewer pass than did");
}
