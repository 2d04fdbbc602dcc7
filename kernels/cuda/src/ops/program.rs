//! Turns a scalar program into the C++ struct `Program`, whose `run` computes one run of columns.
//!
//! ```text
//! Program::run(args, row, column)             a map
//! Program::run(args, row, column, sums)       a map that adds to a `Program::Sums`
//! Program::run(args, row, column, products)   an epilogue, of an array of RUN sums
//! Program::run(args, row, column, products, sums)
//! ```
//!
//! `run` is `fetch(args, row, column, inputs)`, which only loads a `Program::Inputs`, and then
//! `finish(args, row, column, inputs, ..)`. `column` is a multiple of `RUN`, and the run starts
//! inside the matrix. The text depends on types and on how operands are broadcast, but not on sizes.

use bitgrad_ir::{DType, Instruction, Output, Product, Program, Repr, Shape, Type};

use super::sums::{BAND_ROWS, SUMS};
use super::{Request, names};
use crate::launch::RUN;
use crate::{Launch, Slot, Source};

pub(crate) struct Code {
    text: String,
    operands: Vec<Slot>,
    /// Where each output goes: to its result, unless the caller says otherwise.
    pub outputs: Vec<Slot>,
    columns: usize,
    /// What the rows of broadcast operands are found with.
    divisors: Vec<usize>,
    /// Those of one column of all its sums.
    sum_bytes: usize,
}

impl Code {
    /// For an `Op::Map`.
    pub fn map(program: &Program, shape: Shape, inputs: &[Type]) -> Self {
        Self::new(program, shape, inputs, None)
    }

    /// For a product without an epilogue, it stores the sums.
    pub fn epilogue(product: &Product, request: &Request) -> Self {
        let Some(program) = product.epilogue else { return Self::behind(request) };
        let inputs = [&[product.sums], &request.operands[2..]].concat();
        Self::new(program, product.sums.shape, &inputs, Some(2))
    }

    /// For the request's follower, or else it stores the op's result.
    pub fn behind(request: &Request) -> Self {
        let (copy, result) = (Program::copy(), request.results[0]);
        let (program, others) = request.follower.unwrap_or((&copy, &[]));
        let inputs = [&[result], others].concat();
        Self::new(program, result.shape, &inputs, Some(request.operands.len()))
    }

    /// Whether the kernel must hand sums to `ColumnSums`.
    pub fn has_sums(&self) -> bool {
        self.sum_bytes > 0
    }

    /// `source`, with `Program` defined in front of its generated lines.
    pub fn define_in(&self, mut source: Source) -> Source {
        source.files.push(names::SCALAR);
        source.files.extend(self.has_sums().then_some(SUMS));
        source.generated.insert_str(0, &self.text);
        source
    }

    /// Appends a `Program::Args`, which must be the last field of the kernel's.
    pub fn pass_to(&self, launch: Launch) -> Launch {
        let launch = self.outputs.iter().copied().fold(launch, Launch::writes);
        let launch = self.operands.iter().copied().fold(launch, Launch::reads);
        let mut launch = Launch { has_program: true, ..launch }.numbers([self.columns]);
        if let Some([rows, columns]) = launch.summed_tile.filter(|_| self.has_sums()) {
            let scratch = launch.shared_bytes.next_multiple_of(size_of::<f64>());
            let bytes = rows / BAND_ROWS * columns * self.sum_bytes;
            launch = launch.shared(scratch + bytes).numbers([scratch]);
        }
        launch.divisors(self.divisors.iter().copied())
    }

    /// An epilogue's input 0 is in registers, and its others are the operands from `first_other` on.
    fn new(program: &Program, shape: Shape, inputs: &[Type], first_other: Option<usize>) -> Self {
        let is_epilogue = first_other.is_some();
        let dtypes = program.register_dtypes(inputs).expect("the shape rule has passed");
        let value = |register: usize| format!("{}::Value", names::dtype(dtypes[register]));
        let whole = shape.columns().is_multiple_of(RUN);
        let [mut fields, mut parameters, mut before, mut body, mut after] =
            [""; 5].map(String::from);
        let [mut sums, mut visits, mut loaded, mut loads, mut passed] = [""; 5].map(String::from);
        let (mut divisors, mut sum_bytes) = (Vec::new(), 0);

        for index in 0..program.outputs.len() {
            fields += &format!("void* out{index}; ");
        }
        for (index, &Type { dtype, shape: from }) in inputs.iter().enumerate() {
            let dtype = names::dtype(dtype);
            let mut element = format!("inputs.in{index}[j]");
            if is_epilogue && index == 0 {
                parameters += &format!(", const {} (&in0)[RUN]", value(0));
                passed += ", in0";
                element = "in0[j]".into();
            } else {
                fields += &format!("const void* in{index}; ");
                let row = operand_row(&from, &shape, &mut divisors);
                loads += &if from.columns() == 1 {
                    element = format!("inputs.in{index}");
                    loaded += &format!("{} in{index}; ", value(index));
                    format!("    {element} = load<{dtype}>(args.in{index}, {row}, 0, 1);\n")
                } else {
                    loaded += &format!("{} in{index}[RUN]; ", value(index));
                    format!(
                        "    load_run<{dtype}, {whole}>(args.in{index}, {row}, column, \
                         args.columns, inputs.in{index});\n"
                    )
                };
            }
            body += &format!("      auto r{index} = {element};\n");
        }
        for (register, &instruction) in (program.inputs..).zip(&program.instructions) {
            body += &format!(
                "      auto r{register} = {};\n",
                expression(instruction, dtypes[register])
            );
        }
        for (index, &output) in program.outputs.iter().enumerate() {
            let (register, dtype) = (output.register(), names::dtype(dtypes[output.register()]));
            match output {
                Output::Store(_) => {
                    before += &format!("    {} out{index}[RUN];\n", value(register));
                    body += &format!("      out{index}[j] = r{register};\n");
                    after += &format!(
                        "    store_run<{dtype}, {whole}>(args.out{index}, row, column, \
                         args.columns, out{index});\n"
                    );
                }
                Output::ColumnSum(_) => {
                    sum_bytes += dtypes[register].bits() / 8;
                    sums += &format!("{} out{index}[RUN]; ", value(register));
                    body += &format!("      sums.out{index}[j] += r{register};\n");
                    visits += &format!("visit(args.out{index}, sums.out{index}); ");
                }
            }
        }
        fields += if program.has_sums() { "u32 columns, scratch; " } else { "u32 columns; " };
        if !divisors.is_empty() {
            fields += &format!("Divisor by[{}]; ", divisors.len());
        }
        let mut text = format!("struct Program {{\n  struct Args {{ {fields}}};\n");
        if program.has_sums() {
            parameters += ", Sums& sums";
            passed += ", sums";
            text += &format!(
                "  struct Sums {{ {sums}}};\n  template <class Visit>\n  static DEVICE void \
                 for_each_sum(const Args& args, const Sums& sums, Visit visit) {{ {visits}}}\n"
            );
        }
        text += &format!(
            "  struct Inputs {{ {loaded}}};
  static DEVICE void fetch(const Args& args, u32 row, u32 column, Inputs& inputs) {{
{loads}  }}
  static DEVICE void finish(const Args& args, u32 row, u32 column, const Inputs& inputs{parameters}) {{
{before}#pragma unroll
    for (u32 j = 0; j < RUN; j++) {{
{body}    }}
{after}  }}
  static DEVICE void run(const Args& args, u32 row, u32 column{parameters}) {{
    Inputs inputs;
    fetch(args, row, column, inputs);
    finish(args, row, column, inputs{passed});
  }}
}};
"
        );
        let (first, count) = (first_other.unwrap_or(0), inputs.len() - usize::from(is_epilogue));
        Self {
            text,
            operands: (first..first + count).map(Slot::Operand).collect(),
            outputs: (0..program.outputs.len()).map(Slot::Result).collect(),
            columns: shape.columns(),
            divisors,
            sum_bytes,
        }
    }
}

/// Arithmetic is done in the operands' `Value`, and then rounded to the type.
fn expression(instruction: Instruction, dtype: DType) -> String {
    let converted = |value: String| format!("{}::from({value})", names::dtype(dtype));
    let rounded = |exact: String| match Repr::of(dtype) {
        Repr::F16 | Repr::BF16 => converted(exact),
        Repr::F32
        | Repr::F64
        | Repr::I32
        | bitgrad_ir::narrow_integers!()
        | Repr::Bool
        | Repr::Bit => exact,
    };
    match instruction {
        Instruction::Unary(f, a) => rounded(format!("op::{}(r{a})", names::unary(f))),
        Instruction::Binary(f, a, b) => rounded(format!("op::{}(r{a}, r{b})", names::binary(f))),
        Instruction::Select(condition, a, b) => format!("r{condition} != 0.0f ? r{a} : r{b}"),
        Instruction::Cast(_, a) => converted(format!("r{a}")),
    }
}

/// The row of an operand that `row` of the op reads, as an expression.
fn operand_row(operand: &Shape, shape: &Shape, divisors: &mut Vec<usize>) -> String {
    if operand.rows() == 1 {
        return "0".into();
    }
    if operand.rows() == shape.rows() {
        return "row".into();
    }
    // From the last axis on, each stretch that the operand has gives one digit of its row.
    let own = operand.iter().rev().chain(std::iter::repeat(&1));
    let axes: Vec<_> =
        shape.iter().rev().zip(own).skip(1).filter(|(size, _)| **size != 1).collect();
    let (mut behind, mut digits) = (1, Vec::new());
    for stretch in axes.chunk_by(|a, b| (*a.1 == 1) == (*b.1 == 1)) {
        let size: usize = stretch.iter().map(|(size, _)| **size).product();
        if *stretch[0].1 != 1 {
            digits.push(divisors.len());
            divisors.extend([behind, size]);
        }
        behind *= size;
    }
    digits.iter().rev().fold("0".into(), |higher, &at| {
        let size = format!("args.by[{}]", at + 1);
        format!("({higher} * {size}.value + {size}.remainder(args.by[{at}].divide(row)))")
    })
}
