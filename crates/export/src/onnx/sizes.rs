//! A model's open sizes, as ONNX computes them from the shapes of the inputs.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use bitgrad_onnx::Dimension;
use bitgrad_runtime::internal::{Description, Operator, Size, SizeValue, Term};

use super::builder::Builder;

pub(super) struct Symbols<'a> {
    builder: &'a Builder,
    description: &'a Description,
    inputs: &'a [String],
    computed: RefCell<HashMap<usize, String>>,
}

impl<'a> Symbols<'a> {
    /// `inputs` are the names that the model's inputs have in the file.
    pub fn new(builder: &'a Builder, description: &'a Description, inputs: &'a [String]) -> Self {
        Self { builder, description, inputs, computed: RefCell::default() }
    }

    /// For a subgraph, which computes its sizes itself.
    pub fn anew(&self) -> Self {
        Self::new(self.builder, self.description, self.inputs)
    }

    /// Whether any size but the batch's is open.
    pub fn has_open_axes(&self) -> bool {
        !self.description.axes.is_empty()
    }

    /// The size, unless it is open.
    pub fn fixed(&self, size: Size) -> Option<usize> {
        match size {
            Size::Fixed(size) => Some(size),
            Size::BATCH => Some(self.description.fixed_batch).filter(|&batch| batch > 0),
            Size::Open(_) => None,
        }
    }

    /// An `int64` vector of one size.
    pub fn get(&self, size: Size) -> String {
        let (Size::Open(symbol), None) = (size, self.fixed(size)) else {
            return self.builder.indices(self.fixed(size));
        };
        // A term reads only those before it, and a file's chain of them may be too long to recurse.
        let (mut needed, mut pending) = (BTreeSet::new(), vec![symbol]);
        while let Some(symbol) = pending.pop() {
            if !self.computed.borrow().contains_key(&symbol) && needed.insert(symbol) {
                let operands = self.term(symbol).into_iter().flat_map(|it| [it.left, it.right]);
                pending.extend(operands.filter_map(|operand| match operand {
                    Size::Open(symbol) if self.fixed(operand).is_none() => Some(symbol),
                    _ => None,
                }));
            }
        }
        for symbol in needed {
            let name = self.compute(symbol);
            self.computed.borrow_mut().insert(symbol, name);
        }
        self.computed.borrow()[&symbol].clone()
    }

    /// An `int64` vector of sizes.
    pub fn vector(&self, sizes: &[Size]) -> String {
        match sizes.iter().map(|&size| self.fixed(size)).collect::<Option<Vec<_>>>() {
            Some(fixed) => self.builder.indices(fixed),
            None => {
                let sizes: Vec<_> = sizes.iter().map(|&size| self.get(size)).collect();
                self.builder.concat(&sizes, 0)
            }
        }
    }

    /// The `int64` scalar or range that follows a size.
    pub fn value(&self, SizeValue { rank, size }: SizeValue) -> String {
        let size = self.get(size);
        if rank == 0 { self.builder.op("Squeeze", &[&size]) } else { self.builder.range(&size) }
    }

    /// The shape of a port whose samples have these sizes.
    pub fn dimensions(&self, sample: &[Size]) -> Vec<Dimension> {
        let dimension = |&size: &Size| Dimension {
            dim_value: self.fixed(size).map(|size| size as i64),
            dim_param: match size {
                Size::Open(symbol) if self.fixed(size).is_none() => Some(self.name(symbol)),
                _ => None,
            },
        };
        [Size::BATCH].iter().chain(sample).map(dimension).collect()
    }

    /// The shape of an output, whose samples have the shape `example` where no axis is open.
    pub fn output_dimensions(&self, position: usize, example: &[usize]) -> Vec<Dimension> {
        let fixed: Vec<_> = example.iter().copied().map(Size::Fixed).collect();
        self.dimensions(self.description.output_shapes.get(position).unwrap_or(&fixed))
    }

    fn name(&self, symbol: usize) -> String {
        match symbol.checked_sub(1).map(|axis| self.description.axes.get(axis)) {
            None => "batch".into(),
            Some(Some(axis)) => axis.name.clone(),
            Some(None) => format!("size_{symbol}"),
        }
    }

    fn term(&self, symbol: usize) -> Option<Term> {
        let position = symbol.checked_sub(1 + self.description.axes.len())?;
        self.description.terms.get(position).copied()
    }

    fn compute(&self, symbol: usize) -> String {
        if let Some(Term { operator, left, right }) = self.term(symbol) {
            let op = match operator {
                Operator::Add => "Add",
                Operator::Subtract => "Sub",
                Operator::Multiply => "Mul",
                Operator::Divide => "Div",
                Operator::Maximum => "Max",
            };
            return self.builder.op(op, &[&self.get(left), &self.get(right)]);
        }
        let place = self.description.inputs.iter().zip(self.inputs).find_map(|(input, name)| {
            let mut sizes = [Size::BATCH].into_iter().chain(input.shape.iter().copied());
            Some((name, sizes.position(|size| size == Size::Open(symbol))?))
        });
        match place {
            Some((input, axis)) => self.builder.sizes_of(input, axis..axis + 1),
            // No input shows it, so the file has it as the model's example does.
            None => {
                let axis = symbol.checked_sub(1).map(|axis| &self.description.axes[axis]);
                self.builder.indices([axis.map_or(1, |axis| axis.example)])
            }
        }
    }
}
