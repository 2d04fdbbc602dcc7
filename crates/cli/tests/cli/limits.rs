//! The loader's limits.

use std::process::Command;

use bitgrad::export_network;
use bitgrad::prelude::*;
use bitgrad::runtime::Model;

use crate::support::Folder;

#[test]
fn each_has_a_flag_that_its_error_names() {
    let folder = Folder::with_case("dense");
    folder.run("import model.h5 -o model.bnn");
    for flag in ["--max-file-bytes", "--max-memory", "--max-ops", "--max-work"] {
        for command in ["run model.bnn input.npy", "summary model.h5", "bench model.bnn"] {
            folder.assert_fails(&format!("{command} {flag} 3"), &[&format!("({flag}) is 3")]);
        }
    }
    folder.run("summary model.bnn --max-file-bytes 1MiB --max-work 1e6");
    assert_eq!(folder.output("summary model.bnn --max-ops=-1").status.code(), Some(2));
}

#[test]
fn a_long_recurrence_and_a_large_image_are_within_the_defaults() -> Result<()> {
    let folder = Folder::new();
    let recurrent = Network::new([TensorSpec::batch_of(DType::F32, [1])], ["y"], |_, [x]| {
        [(0..12_000).fold(x.clone(), |state, _| state + x)]
    });
    folder.write_model("long.bnn", &recurrent);
    folder.write("x.csv", "x\n2\n");
    assert_eq!(folder.run("run long.bnn x.csv"), "24002.0\n");
    let mut vars = Vars::new(Device::cpu(), 0);
    let conv = Conv2d::new(vars.scope("conv"), 3, 32, 3);
    export(&conv, &vars, [4200, 4200, 3])?.save(folder.path("large.bnn"))?;
    bitgrad_runtime::internal::bytes_to_run(&Model::load(folder.path("large.bnn"))?).map(drop)
}

#[test]
fn saving_a_model_that_is_past_one_says_so() -> Result<()> {
    if let Ok(billions) = std::env::var("BILLIONS") {
        let (folder, billions) = (Folder::new(), billions.parse::<usize>().unwrap());
        let network =
            Network::new([TensorSpec::batch_of(DType::F32, [1])], ["a", "b"], |_, [x]| {
                [0.0, 1.0].map(|fill| x.pad(1, 0, billions * 1_000_000_000, fill))
            });
        let exported = export_network(&network, &Vars::new(Device::cpu(), 0))?;
        exported.save(folder.path("huge.bnn"))?;
        assert_eq!(folder.read("huge.bnn"), exported.to_model()?.as_bytes());
        return Ok(());
    }
    // Two outputs of so many billion floats, against 64 GiB.
    for (billions, warns) in [("0", false), ("8", false), ("9", true)] {
        let mut child = Command::new(std::env::current_exe()?);
        child.args(["--exact", "limits::saving_a_model_that_is_past_one_says_so"]);
        let output = child.env("BILLIONS", billions).output()?;
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(said.contains("huge.bnn") && said.contains("`max_memory`"), warns, "{said}");
    }
    Ok(())
}
