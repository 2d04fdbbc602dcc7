//! Nothing public, and no op of the IR, is left without a row in the parity suite's tables.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::fs;
use std::path::Path;

use bitgrad::DType;
use bitgrad_ir::Instruction::{Binary, Cast, Select, Unary};
use bitgrad_ir::{Enumeration, Fill, Op, Output, Repr};
use bitgrad_tests::parity::{TABLES, applied_ops};

/// A file of the workspace, or all those below a folder, without comments.
fn source(path: impl AsRef<Path>) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates").join(path);
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| source(entry.unwrap().path())).collect();
    }
    let code = |line: &&str| !line.trim_start().starts_with("//");
    fs::read_to_string(path).unwrap().lines().filter(code).flat_map(|line| [line, "\n"]).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The word after each `marker`, unless a macro fills it in.
fn after<'a>(marker: &str, text: &'a str) -> Vec<&'a str> {
    let rests = text.split(marker).skip(1).filter(|rest| !rest.starts_with('$'));
    rests.filter_map(|rest| words(rest).next()).collect()
}

/// The capitalized words from each `start` to the next `end`.
fn capitalized<'a>(start: &str, end: &str, text: &'a str) -> Vec<&'a str> {
    let spans = text.split(start).skip(1).filter_map(|rest| rest.split(end).next());
    spans.flat_map(words).filter(|word| word.starts_with(char::is_uppercase)).collect()
}

#[track_caller]
fn assert_covered(names: &[&str], one_of_them: &str, covered: &str) {
    assert!(names.contains(&one_of_them), "the search is broken: it found only {names:?}");
    let missing: BTreeSet<_> =
        names.iter().filter(|name| words(covered).all(|word| word != **name)).collect();
    assert!(missing.is_empty(), "add a row to tests/src/parity for each of {missing:?}");
}

fn row_names(headings: &[&str]) -> String {
    let chosen = TABLES.iter().filter(|(heading, _)| headings.contains(heading));
    chosen.flat_map(|(_, cases)| cases).map(|case| format!("{}\n", case.name)).collect()
}

#[test]
fn every_tensor_op_has_a_row() {
    let text = source("autograd/src/tensor");
    let of_macros = text.lines().filter(|line| line.ends_with(");") || line.ends_with(';'));
    let of_macros =
        of_macros.filter_map(|line| line.trim().split_once(" => ")).map(|(name, _)| name);
    let mut names = after("pub fn ", &text);
    names.extend(of_macros.filter(|name| words(name).eq([*name]) && *name != "_"));
    let not_ops = "shape rank dim size dtype device to_device new zeros ones full arange to_vec \
                   from_vec as_slice as_array item strides dilation_rate padding pad_values groups";
    let tables = [
        "elementwise ops",
        "reductions",
        "shapes and indexing",
        "products and pools",
        "ops beside PyTorch",
        "attention",
    ];
    assert_covered(&names, "greater_equal", &(row_names(&tables) + not_ops));
}

#[test]
fn every_layer_and_activation_has_a_row() {
    let text = source("layers/src/layers");
    let mut names = capitalized("pub use ", ";", &text);
    names.extend(capitalized("_pool: ", ");", &text));
    names.extend(capitalized("global_pools!(", ");", &text));
    names.extend(capitalized("pub enum Activation", "}", &text));
    names.extend(capitalized("pub enum Merge", "}", &text));
    names.retain(|name| !name.ends_with("Builder") && *name != "Merge");
    assert!(["QuantDense", "MaxPool3d", "GlobalMaxPool1d"].iter().all(|name| names.contains(name)));
    assert_covered(
        &names,
        "Gelu",
        &row_names(&[
            "layers",
            "layers of transformers",
            "scans and recurrent layers",
            "activations",
        ]),
    );
}

#[test]
fn every_quantizer_loss_metric_and_optimizer_has_a_row() {
    let quantizers = source("layers/src/quantizers");
    assert_covered(&after(" Quantizer for ", &quantizers), "RSign", &row_names(&["quantizers"]));
    let functions = source("layers/src/losses.rs") + &source("layers/src/metrics.rs");
    assert_covered(&after("pub fn ", &functions), "accuracy", &row_names(&["losses and metrics"]));
    let optimizers = source("train/src/optimizers");
    assert_covered(&after(" Optimizer for ", &optimizers), "Bop", &row_names(&["optimizers"]));
}

/// Asserts that each pattern matches one of the items, and compiles only if the patterns leave out
/// nothing but the exceptions.
macro_rules! assert_all_reached {
    ($items:expr, [$($pattern:pat),+ $(,)?] $(, except $exception:pat)?) => {
        for item in &$items {
            match item {
                $($pattern => {})+
                $($exception => {})?
            }
        }
        $(assert!(
            $items.iter().any(|item| matches!(item, $pattern)),
            "add a row to tests/src/parity that reaches {}",
            stringify!($pattern)
        );)+
    };
}

/// Asserts that `pick` finds every variant among the items.
#[track_caller]
fn assert_all_picked<I, T: Enumeration + Debug>(items: &[I], pick: impl Fn(&I) -> Option<T>) {
    let reached: BTreeSet<usize> = items.iter().filter_map(pick).map(T::code).collect();
    let missing: Vec<_> = T::ALL.iter().filter(|one| !reached.contains(&one.code())).collect();
    assert!(missing.is_empty(), "add a row to tests/src/parity for each of {missing:?}");
}

#[test]
fn every_op_of_the_ir_is_reached() {
    let cases: Vec<_> = TABLES.iter().flat_map(|(_, cases)| cases).collect();
    let applied: Vec<_> = cases.iter().flat_map(|case| applied_ops(case).unwrap()).collect();
    let ops: Vec<&Op> = applied.iter().map(|(op, _)| op).collect();
    assert_all_reached!(
        ops,
        [
            Op::Map { .. },
            Op::Reduce { .. },
            Op::ArgSort { .. },
            Op::Moments,
            Op::Gather { .. },
            Op::ScatterAdd { .. },
            Op::Reshape(_),
            Op::Permute(_),
            Op::Slice { .. },
            Op::Pad { .. },
            Op::Concat(_),
            Op::Matmul { .. },
            Op::Conv { epilogue: None, .. },
            Op::Conv { epilogue: Some(_), .. },
            Op::ConvInputGrad { .. },
            Op::ConvWeightGrad(_),
            Op::Attention { .. },
            Op::AttentionGrad { .. },
            Op::Pool(..),
            Op::PoolGrad { .. },
            Op::Random { .. },
            Op::Assert(_),
            Op::Scan(_),
        ],
        // A row is one process. `distributed` compares the modes on several ranks.
        except Op::AllReduce(_)
    );
    macro_rules! field {
        ($pattern:pat => $field:expr) => {
            |item| if let $pattern = item { Some($field) } else { None }
        };
    }
    assert_all_picked(&ops, field!(Op::Reduce { kind, .. } => *kind));
    assert_all_picked(&ops, field!(Op::Pool(kind, _) => *kind));
    let fills: Vec<_> =
        ops.iter().filter_map(field!(Op::Conv { conv, .. } => &conv.fill)).collect();
    assert_all_reached!(fills, [Fill::Zero, Fill::PlusOne, Fill::MinusOne, Fill::Code(_)]);
    assert_all_picked(&ops, field!(Op::Assert(requirement) => *requirement));

    let programs = ops.iter().copied().filter_map(field!(Op::Map { program, .. } => program));
    let outputs: Vec<_> = programs.clone().flat_map(|program| &program.outputs).collect();
    assert_all_reached!(outputs, [Output::Store(_), Output::ColumnSum(_)]);
    let instructions: Vec<_> = programs.flat_map(|program| &program.instructions).collect();
    assert_all_reached!(instructions, [Unary(..), Binary(..), Select(..), Cast(..)]);
    assert_all_picked(&instructions, field!(Unary(function, _) => *function));
    assert_all_picked(&instructions, field!(Binary(function, ..) => *function));
    assert_all_picked(&instructions, field!(Cast(dtype, _) => Repr::of(*dtype)));

    let packed: BTreeSet<_> = applied
        .iter()
        .filter(|(op, _)| op.name().starts_with("conv"))
        .map(|(op, types)| (op.name(), [0, 1].map(|side| types[side].dtype == DType::Bit)))
        .collect();
    for operands in [[false, false], [false, true], [true, false], [true, true]] {
        assert!(packed.contains(&("conv", operands)));
        assert!(packed.contains(&("conv_input_grad", operands)));
    }
    assert!(packed.contains(&("conv_weight_grad", [true, false])));
}
