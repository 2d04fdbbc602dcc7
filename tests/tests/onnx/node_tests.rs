//! ONNX's own tests of single ops, as `fixtures/onnx/node_tests.py` writes them.

use std::collections::BTreeSet;
use std::path::Path;

use bitgrad::{DType, ErrorKind, Import};

use crate::recorded::{Recorded, folders, imported};

enum Verdict {
    Passed,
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
    let [absolute, mut relative] =
        ["atol", "rtol"].map(|key| recorded.facts[key].as_f64().unwrap());
    let mut outputs = match recorded.predicted(&model) {
        Ok(outputs) => outputs,
        Err(error) => return Verdict::Wrong(error.to_string()),
    };
    // ONNX's own runner compares in the output's type, and allows bfloat16 two of its steps.
    for (at, output) in outputs.iter_mut().enumerate() {
        match recorded.facts["types"][at].as_str() {
            Some("float16") => *output = output.cast(DType::F16),
            Some("bfloat16") => {
                (*output, relative) = (output.cast(DType::BF16), relative.max(1.0 / 64.0))
            }
            _ => {}
        }
    }
    recorded.difference(&outputs, absolute, relative).map_or(Verdict::Passed, Verdict::Wrong)
}

#[test]
#[ignore = "needs ONNX's node tests in BITGRAD_ONNX_NODE_TESTS"]
fn each_passes_or_is_refused() {
    let parent = std::env::var_os("BITGRAD_ONNX_NODE_TESTS").expect("it names a folder");
    let folders = folders(parent.as_ref());
    let (mut as_it_is, mut frozen, mut with_other_ops, mut refused) = (0, 0, 0, 0);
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
            _ => {}
        }
        if verdicts.iter().any(|verdict| matches!(verdict, Verdict::Passed)) {
            passed.extend(ops);
        }
    }
    println!(
        "Of {} node tests, {} pass, for {} ops: {as_it_is} as they are, and {frozen} with their further \
         inputs as initializers. {with_other_ops} are refused for their ops, and {refused} for a type or a setting.",
        folders.len(),
        as_it_is + frozen,
        passed.len(),
    );
    assert!(wrong.is_empty(), "{} are wrong:\n{}", wrong.len(), wrong.join("\n"));
    let untested: Vec<_> = read.difference(&passed).collect();
    assert!(untested.is_empty(), "no test passes for {untested:?}");
    assert!(as_it_is + frozen >= 1303, "fewer pass than did");
}
