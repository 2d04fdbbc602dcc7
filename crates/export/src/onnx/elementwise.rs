//! Functions, operators, selects and casts.

use bitgrad_autograd::DType;
use bitgrad_ir::{Binary, Instruction, Node, Op, Reduction, Repr, Unary, Value, narrow_integers};
use bitgrad_onnx::DataType;

use super::translator::Translator;
use super::values::{Layout, working_type};

impl Translator<'_> {
    pub fn elementwise(&self, node: &Node, instruction: Instruction) {
        self.follow_range(node, instruction);
        let (builder, values, result) = (self.builder, self.values, node.results[0]);
        let layout = self.common_layout(node);
        let operand = |at: usize, element| values.get(node.operands[at], element, layout);
        let element = working_type(values.dtype(node.operands[node.operands.len() - 1]));
        let name = match instruction {
            Instruction::Cast(dtype, _) => return self.cast(node, dtype, layout),
            Instruction::Select(..) => {
                let condition = operand(0, DataType::Bool);
                builder.op("Where", &[&condition, &operand(1, element), &operand(2, element)])
            }
            Instruction::Unary(function, _) => {
                builder.op(unary_name(function), &[&operand(0, element)])
            }
            Instruction::Binary(Binary::Max, ..) if self.is_relu(node) => {
                builder.op("Relu", &[&operand(0, element)])
            }
            Instruction::Binary(Binary::Div, ..) if self.softmax(node).is_some() => return,
            Instruction::Binary(function, ..) => {
                let name = self.binary(function, &operand(0, element), &operand(1, element));
                if function.is_comparison() {
                    return values.define(result, name, DataType::Bool, layout);
                }
                name
            }
        };
        values.define(result, self.rounded(name, values.dtype(result)), element, layout);
    }

    /// That of an operand which has another than the plain one, if the rest can take it.
    fn common_layout(&self, node: &Node) -> Layout {
        let (values, rank) = (self.values, self.values.rank(node.results[0]));
        let native = |&operand: &Value| values.native(operand).map(|holder| holder.layout);
        let suits = |&layout: &Layout| match layout {
            Layout::Plain => false,
            Layout::ChannelsFirst(own) => own == rank,
            Layout::RowsOf(_) => {
                let is_row = |operand: Value| values.rank(operand) < 2;
                let fits = |operand: &Value| is_row(*operand) || native(operand) == Some(layout);
                node.operands.iter().all(fits)
            }
        };
        node.operands.iter().filter_map(native).find(suits).unwrap_or(Layout::Plain)
    }

    fn binary(&self, function: Binary, a: &str, b: &str) -> String {
        let op = |name| self.builder.op(name, &[a, b]);
        match function {
            Binary::Add => op("Add"),
            Binary::Sub => op("Sub"),
            Binary::Mul => op("Mul"),
            Binary::Div => op("Div"),
            Binary::Max => op("Max"),
            Binary::Min => op("Min"),
            Binary::Eq => op("Equal"),
            Binary::Ne => self.builder.op("Not", &[&op("Equal")]),
            Binary::Lt => op("Less"),
            Binary::Le => op("LessOrEqual"),
            Binary::Rem => self.builder.op_with("Mod", &[a, b], vec![("fmod", true.into())]),
        }
    }

    fn is_relu(&self, node: &Node) -> bool {
        let (values, limit) = (self.values, node.operands[1]);
        let is_zero = values.rank(limit) == 0 && values.number(limit) == Some(0.0);
        is_zero && values.dtype(limit) == DType::F32
    }

    /// Writes a division that ends a softmax as that one op, which readers know as the final activation.
    fn softmax(&self, division: &Node) -> Option<()> {
        let behind = |value, wanted| {
            let node = self.producer(value)?;
            matches!(&node.op, Op::Map { program, .. } if program.instructions == [wanted])
                .then_some(&node.operands)
        };
        let reduced = |value, wanted| match self.producer(value)? {
            &Node { op: Op::Reduce { kind, start, end }, ref operands, .. } => {
                (kind == wanted && end == start + 1).then_some((operands[0], start))
            }
            _ => None,
        };
        let (weights, axis) = reduced(division.operands[1], Reduction::Sum)?;
        let shifted = behind(weights, Instruction::Unary(Unary::Exp, 0))?[0];
        let &[x, peak] = &behind(shifted, Instruction::Binary(Binary::Sub, 0, 1))?[..] else {
            return None;
        };
        if weights != division.operands[0] || reduced(peak, Reduction::Max)? != (x, axis) {
            return None;
        }
        let (element, layout) = (working_type(self.values.dtype(x)), self.values.layout(x));
        let (x, axis) = (self.values.get(x, element, layout), layout.axis(axis));
        let name = self.builder.op_with("Softmax", &[&x], vec![("axis", axis.into())]);
        self.values.define(division.results[0], name, element, layout);
        Some(())
    }

    fn cast(&self, node: &Node, to: DType, layout: Layout) {
        let (builder, values, x) = (self.builder, self.values, node.operands[0]);
        let (from, element) = (values.dtype(x), working_type(to));
        let (name, element) = match Repr::of(to) {
            Repr::Bit | narrow_integers!() => return self.cast_to_codes(node, layout),
            Repr::I32 if !from.is_float() => return self.alias(node),
            Repr::I32 => {
                // ONNX leaves open what becomes of a float that is out of range.
                let float = working_type(from);
                let most = if from == DType::F64 { i32::MAX } else { i32::MAX - 127 };
                let [low, high] = [i32::MIN, most].map(|end| builder.scalar(float, end.into()));
                let clipped = builder.op("Clip", &[&values.get(x, float, layout), &low, &high]);
                (builder.cast(&clipped, element), element)
            }
            Repr::Bool => {
                let x = values.get(x, working_type(from), layout);
                (builder.cast(&x, DataType::Bool), DataType::Bool)
            }
            Repr::F32 | Repr::F64 | Repr::F16 | Repr::BF16 => {
                (self.rounded(values.get(x, element, layout), to), element)
            }
        };
        values.define(node.results[0], name, element, layout);
    }

    /// Half-precision values are held as floats, and rounded after each op.
    pub fn rounded(&self, x: String, dtype: DType) -> String {
        let half = match dtype {
            DType::F16 => DataType::Float16,
            DType::BF16 => DataType::Bfloat16,
            _ => return x,
        };
        self.builder.cast(&self.builder.cast(&x, half), DataType::Float)
    }
}

fn unary_name(function: Unary) -> &'static str {
    match function {
        Unary::Neg => "Neg",
        Unary::Abs => "Abs",
        Unary::Sqrt => "Sqrt",
        Unary::Exp => "Exp",
        Unary::Log => "Log",
        Unary::Tanh => "Tanh",
        Unary::Floor => "Floor",
        Unary::Round => "Round",
        Unary::Sin => "Sin",
        Unary::Cos => "Cos",
        Unary::Sigmoid => "Sigmoid",
    }
}
