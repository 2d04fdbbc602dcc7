//! Codes: floats behind one of QONNX's quantizers, or behind standard ops that do the same.

use bitgrad_autograd::{DType, Tensor};
use bitgrad_ir::{Binary, Instruction, Node, Unary, Value};
use bitgrad_onnx::DataType::{self, Float};

use super::OnnxOps;
use super::builder::Attribute;
use super::translator::Translator;
use super::values::{Holder, Layout, arranged, initializer};

/// What is known of a value's elements. It tells 3-bit codes from the 4-bit type that holds them.
#[derive(Clone, Copy)]
pub(super) struct Range {
    low: f64,
    high: f64,
    is_whole: bool,
}

impl Range {
    pub const ANY: Self = Self { low: f64::NEG_INFINITY, high: f64::INFINITY, is_whole: false };
}

impl Translator<'_> {
    fn range(&self, value: Value) -> Range {
        if let Some(number) = self.values.number(value) {
            return Range { low: number, high: number, is_whole: number.fract() == 0.0 };
        }
        let range = self.ranges.borrow()[value.index()];
        Range { is_whole: range.is_whole || !self.values.dtype(value).is_float(), ..range }
    }

    /// Follows the ops with which quantizers round and clamp.
    pub fn follow_range(&self, node: &Node, instruction: Instruction) {
        let operands: Vec<_> = node.operands.iter().map(|&operand| self.range(operand)).collect();
        let is_whole = operands.iter().all(|operand| operand.is_whole);
        let range = match (instruction, &operands[..]) {
            (Instruction::Unary(Unary::Round | Unary::Floor, _), [x]) => {
                Range { low: x.low.floor(), high: x.high.ceil(), is_whole: true }
            }
            (Instruction::Binary(Binary::Max, ..), [a, b]) => {
                Range { low: a.low.max(b.low), high: a.high.max(b.high), is_whole }
            }
            (Instruction::Binary(Binary::Min, ..), [a, b]) => {
                Range { low: a.low.min(b.low), high: a.high.min(b.high), is_whole }
            }
            (Instruction::Binary(Binary::Add | Binary::Sub | Binary::Mul, ..), _)
            | (Instruction::Select(..) | Instruction::Cast(DType::F32 | DType::F64, _), _) => {
                Range { is_whole, ..Range::ANY }
            }
            _ => Range::ANY,
        };
        self.ranges.borrow_mut()[node.results[0].index()] = range;
    }

    pub fn cast_to_codes(&self, node: &Node, layout: Layout) {
        let (x, result) = (node.operands[0], node.results[0]);
        let (floats, dtype) = (self.values.get(x, Float, layout), self.values.dtype(result));
        let name = match self.values.ops {
            OnnxOps::Qonnx => self.quantizer(&floats, dtype, self.range(x)),
            OnnxOps::Standard => self.standard_quantizer(&floats, dtype, self.range(x)),
        };
        self.values.add_holder(result, Holder { name, element: Float, layout, is_quantized: true });
    }

    /// One side of a product, with a quantizer in front if it is of codes.
    pub fn factor(&self, value: Value, element: DataType, layout: Layout) -> String {
        if let Some(tensor) = self.values.constant(value) {
            return self.constant_factor(&arranged(&tensor, layout), element);
        }
        let (holder, dtype) =
            (self.values.holder(value, element, layout), self.values.dtype(value));
        let is_plain = !dtype.is_code() || element != Float || self.values.ops != OnnxOps::Qonnx;
        if is_plain || holder.is_quantized {
            return holder.name;
        }
        let name = self.quantizer(&holder.name, dtype, self.range(value));
        self.values.add_holder(value, Holder { name: name.clone(), is_quantized: true, ..holder });
        name
    }

    /// Weights, as they are to lie in the file.
    pub fn constant_factor(&self, tensor: &Tensor, element: DataType) -> String {
        let dtype = tensor.dtype();
        if !dtype.is_code() || element != Float || tensor.size() == 0 {
            return initializer(self.builder, tensor, element);
        }
        if self.values.ops == OnnxOps::Standard {
            let byte = if dtype.is_signed() { DataType::Int8 } else { DataType::Uint8 };
            return self.builder.cast(&initializer(self.builder, tensor, byte), Float);
        }
        let floats = tensor.cast(DType::F32);
        let (low, high) = (floats.min(..).item(), floats.max(..).item());
        let range = Range { low, high, is_whole: true };
        self.quantizer(&initializer(self.builder, &floats, Float), dtype, range)
    }

    fn quantizer(&self, x: &str, dtype: DType, range: Range) -> String {
        let number = |number| self.builder.scalar(Float, number);
        if dtype == DType::Bit {
            return self.builder.qonnx_op("BipolarQuant", &[x, &number(1.0)], Vec::new());
        }
        let holds_range = |&bits: &usize| {
            let count = f64::from(1 << bits);
            let least = if dtype.is_signed() { -count / 2.0 } else { 0.0 };
            least <= range.low && range.high < least + count
        };
        let bits = (dtype.bits() / 2 + 1..dtype.bits()).find(holds_range).unwrap_or(dtype.bits());
        // A cast truncates. Whole numbers get the mode that every reader knows.
        let attributes = vec![
            ("signed", dtype.is_signed().into()),
            ("narrow", (dtype == DType::Ternary).into()),
            ("rounding_mode", Attribute::Text(if range.is_whole { "ROUND" } else { "DOWN" })),
        ];
        let inputs = [x, &number(1.0), &number(0.0), &number(bits as f64)];
        self.builder.qonnx_op("Quant", &inputs, attributes)
    }

    fn standard_quantizer(&self, x: &str, dtype: DType, range: Range) -> String {
        let (builder, number) =
            (self.builder, |number: i32| self.builder.scalar(Float, number.into()));
        if dtype == DType::Bit {
            let is_negative = builder.op("Less", &[x, &number(0)]);
            return builder.op("Where", &[&is_negative, &number(-1), &number(1)]);
        }
        let codes = dtype.codes().expect("the type is one of codes");
        let clipped = builder.op("Clip", &[x, &number(*codes.start()), &number(*codes.end())]);
        if range.is_whole {
            return clipped;
        }
        let magnitude = builder.op("Floor", &[&builder.op("Abs", &[&clipped])]);
        builder.op("Mul", &[&builder.op("Sign", &[&clipped]), &magnitude])
    }
}
