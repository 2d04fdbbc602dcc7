//! The real NVRTC on every kernel of the op table. `BITGRAD_FAMILY` picks one family of cases.

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use bitgrad_cuda::{Nvrtc, plan};
use bitgrad_ir::{Op, Type};
use fastrand::Rng;

use crate::support::types;
use crate::table::FAMILIES;

/// The instructions that a product is written for. A card without one would get a slow imitation.
fn instructions(kernel: &str, architecture: u32) -> &'static [&'static str] {
    match (kernel, architecture) {
        ("packed_conv", 75) => &["POPC"],
        ("packed_conv", 80 | 90) => &["BMMA.168256.AND.POPC", "LDGSTS"],
        ("packed_conv", _) => &["IMMA.16832.U8.U8", "LDGSTS"],
        ("integer_product", 75) => &["IDP.4A"],
        ("integer_product", _) => &["IMMA.16832"],
        ("pipelined_product", _) => &["HMMA.16816.F32", "LDGSTS"],
        ("tensor_product" | "tensor_stem" | "tensor_stem_weight_grad", _) => &["HMMA.16816.F32"],
        ("float_product" | "float_stem" | "float_stem_weight_grad", _) => &["FFMA"],
        _ => &[],
    }
}

/// With the `nvdisasm` that lies beside `BITGRAD_NVRTC`, or else the one on the `PATH`.
fn disassemble(image: &[u8]) -> String {
    let beside =
        std::env::var_os("BITGRAD_NVRTC").map(|lib| PathBuf::from(lib).join("../bin/nvdisasm"));
    let program = beside.filter(|path| path.exists()).unwrap_or_else(|| "nvdisasm".into());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, image).unwrap();
    let output = Command::new(program).arg(file.path()).output().expect("nvdisasm is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Each case's family, op and types. Making the operands is slow, so the architectures share it.
static OPS: LazyLock<Vec<(&str, Op, Vec<Type>)>> = LazyLock::new(|| {
    let wanted = std::env::var("BITGRAD_FAMILY").unwrap_or_default();
    let mut ops = Vec::new();
    for (family, cases) in FAMILIES.iter().filter(|(family, _)| family.contains(&wanted)) {
        let cases = cases(&mut Rng::with_seed(1)).into_iter();
        ops.extend(cases.map(|case| (*family, case.op, types(&case.operands))));
    }
    assert!(!ops.is_empty(), "no family is called {wanted}");
    ops
});

fn compile_all(architecture: u32) {
    let nvrtc = Nvrtc::find(u32::MAX, architecture).unwrap();
    let (mut seen, mut disassembled) = (HashSet::new(), HashSet::new());
    for (family, op, operands) in &*OPS {
        for launch in plan(architecture, op, operands).unwrap().launches {
            let source = launch.source;
            if !seen.insert(source.clone()) {
                continue;
            }
            let context = format!(
                "{} of {family}, for sm_{architecture}:\n{}",
                source.name, source.generated
            );
            let (image, log) = nvrtc
                .compile_with_log(&source.text())
                .unwrap_or_else(|error| panic!("{error}\n{context}"));
            assert!(Nvrtc::keeps_to_registers(&log), "local memory is used: {log}\n{context}");
            let wanted = instructions(source.name, architecture);
            if !wanted.is_empty() && disassembled.insert(source.name) {
                let code = disassemble(&image);
                for instruction in wanted {
                    assert!(code.contains(instruction), "no {instruction} is in {context}");
                }
                assert!(!code.contains("mma_bit"), "1-bit products are imitated in {context}");
            }
        }
    }
    println!("sm_{architecture}: {} kernels", seen.len());
}

macro_rules! architectures {
    ($($test:ident: $architecture:literal),+) => {$(
        #[test]
        #[ignore = "needs NVRTC"]
        fn $test() {
            compile_all($architecture);
        }
    )+};
}

architectures!(sm_75: 75, sm_80: 80, sm_90: 90, sm_120: 120);
