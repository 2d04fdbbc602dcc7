//! Writes a float product as `dequantize(product(quantize(x), codes))`.
//!
//! Both ends are plain maps. The runtime fuses the first into the epilogue of the product that makes
//! `x`, and the last into that of the product itself.

use std::collections::HashMap;

use bitgrad_autograd::{DType, Result, Tensor, internal};
use bitgrad_ir::{
    Binary, Conv, Fill, Graph, Instruction, Node, Op, Program, TypeError, Unary, Value, passes,
};

use super::layers::Layers;
use super::probe::Source;
use super::scales::{InputScale, Quantized};

/// A graph whose inputs are the source's, and then `added`.
pub(super) struct Rewritten {
    pub graph: Graph,
    pub added: Vec<Tensor>,
}

/// The int8 model. A node's tag is the position of the source's node that it stands for.
pub(super) fn replace(
    source: &Source,
    layers: &Layers,
    quantized: &[Quantized],
) -> Result<Rewritten> {
    let old = &source.graph;
    let mut producers = vec![None; old.value_count()];
    for (position, node) in old.nodes().iter().enumerate() {
        node.results.iter().for_each(|result| producers[result.index()] = Some(position));
    }
    let reshape_of = |value: Value| {
        producers[value.index()].filter(|&node| matches!(old.nodes()[node].op, Op::Reshape(_)))
    };
    // A value is quantized as soon as it is made, and before any reshape, or the two would not fuse.
    let mut layer_of = HashMap::new();
    let mut readers = HashMap::<Value, Vec<(usize, InputScale)>>::new();
    for (index, layer) in layers.chosen().enumerate() {
        for &node in &layer.nodes {
            layer_of.insert(node, index);
            let mut made = old.nodes()[node].operands[0];
            while let Some(reshape) = reshape_of(made) {
                made = old.nodes()[reshape].operands[0];
            }
            if let Some(scale) = quantized[index].input
                && old.type_of(made).dtype.is_float()
            {
                readers.entry(made).or_default().push((node, scale));
            }
        }
    }

    let (mut emitter, mut codes, mut positions) = (Emitter::default(), HashMap::new(), 0..);
    let mut graph = old.rewritten(&mut |graph, node, operands| {
        let position = positions.next().expect("the range has no end");
        let tag = position as u32;
        let results = if let Some(&index) = layer_of.get(&position) {
            let mut x = operands[0];
            if let Some(&early) = codes.get(&position) {
                x = early;
                if let Some(reshape) = reshape_of(node.operands[0]) {
                    x = graph.push(old.nodes()[reshape].op.clone(), &[x], reshape as u32)?[0];
                }
            } else if let Some(scale) = scale_for(old, node, &quantized[index]) {
                x = emitter.quantize(graph, x, scale, tag)?;
            }
            let scale = scale_for(old, node, &quantized[index]);
            vec![emitter.multiply(graph, &node.op, x, scale, (index, &quantized[index]), tag)?]
        } else {
            graph.push(node.op.clone(), &operands, tag)?
        };
        for (old, &new) in node.results.iter().zip(&results) {
            for &(reader, scale) in readers.get(old).into_iter().flatten() {
                codes.insert(reader, emitter.quantize(graph, new, scale, tag)?);
            }
        }
        Ok(results)
    })?;
    passes::remove_dead_code(&mut graph);
    Ok(Rewritten { graph, added: emitter.added })
}

/// The float model, with two outputs for each chosen product: its own result, and that of its int8
/// form on the same input.
pub(super) fn side_by_side(
    source: &Source,
    layers: &Layers,
    quantized: &[Quantized],
) -> Result<Rewritten> {
    let (mut graph, mut emitter) = (source.graph.clone(), Emitter::default());
    graph.truncate_outputs(0);
    for (index, (layer, own)) in layers.chosen().zip(quantized).enumerate() {
        for node in layer.nodes.iter().map(|&node| &source.graph.nodes()[node]) {
            let (mut x, scale) = (node.operands[0], scale_for(&source.graph, node, own));
            if let Some(scale) = scale {
                x = emitter.quantize(&mut graph, x, scale, node.tag)?;
            }
            let result =
                emitter.multiply(&mut graph, &node.op, x, scale, (index, own), node.tag)?;
            graph.output(node.results[0]);
            graph.output(result);
        }
    }
    Ok(Rewritten { graph, added: emitter.added })
}

/// `None` for an input of codes, which is multiplied as it is.
fn scale_for(graph: &Graph, node: &Node, layer: &Quantized) -> Option<InputScale> {
    layer.input.filter(|_| graph.type_of(node.operands[0]).dtype.is_float())
}

#[derive(Default)]
struct Emitter {
    added: Vec<Tensor>,
    /// Those among them that are one float, by its bits.
    scalars: HashMap<u32, Value>,
    /// Each layer's weights.
    weights: HashMap<usize, Value>,
    /// Each layer's scales and offsets, for inputs that have a scale and for those that have none.
    vectors: HashMap<(usize, bool), (Value, Option<Value>)>,
    /// Layers that read one value share its codes, if they saw the same range.
    codes: HashMap<(Value, DType, u32, u8), Value>,
}

impl Emitter {
    fn constant(&mut self, graph: &mut Graph, tensor: Tensor) -> Value {
        let value = graph.input(internal::type_of(&tensor));
        self.added.push(tensor);
        value
    }

    fn scalar(&mut self, graph: &mut Graph, x: f32) -> Value {
        let known = self.scalars.get(&x.to_bits()).copied();
        let value = known.unwrap_or_else(|| self.constant(graph, Tensor::from(x)));
        self.scalars.insert(x.to_bits(), value);
        value
    }

    fn quantize(
        &mut self,
        graph: &mut Graph,
        x: Value,
        InputScale { dtype, inverse_scale, zero_point }: InputScale,
        tag: u32,
    ) -> Result<Value, TypeError> {
        let key = (x, dtype, inverse_scale.to_bits(), zero_point);
        if let Some(&codes) = self.codes.get(&key) {
            return Ok(codes);
        }
        let (x, factor) = (cast(graph, x, DType::F32, tag)?, self.scalar(graph, inverse_scale));
        let x = binary(graph, Binary::Mul, x, factor, tag)?;
        let x = if dtype == DType::U8 {
            // The cast truncates and saturates, so half a step more makes it round.
            let shift = self.scalar(graph, f32::from(zero_point) + 0.5);
            binary(graph, Binary::Add, x, shift, tag)?
        } else {
            map(graph, Instruction::Unary(Unary::Round, 0), &[x], tag)?
        };
        let codes = cast(graph, x, dtype, tag)?;
        self.codes.insert(key, codes);
        Ok(codes)
    }

    /// The product of codes `x`, which have this scale, and a layer's weights, as `f32`.
    fn multiply(
        &mut self,
        graph: &mut Graph,
        op: &Op,
        x: Value,
        scale: Option<InputScale>,
        (index, layer): (usize, &Quantized),
        tag: u32,
    ) -> Result<Value, TypeError> {
        if !self.weights.contains_key(&index) {
            let weights = self.constant(graph, layer.weights.clone());
            self.weights.insert(index, weights);
        }
        let key = (index, scale.is_some());
        if !self.vectors.contains_key(&key) {
            let (scales, offsets) = layer.dequantization(scale);
            let mut vector = |values: Vec<f32>| {
                let vector = Tensor::new(&values, [values.len()]).expect("the shape is its length");
                self.constant(graph, vector)
            };
            let vectors = (vector(scales), offsets.map(vector));
            self.vectors.insert(key, vectors);
        }
        let op = match (op, scale) {
            (&Op::Conv { conv, .. }, Some(scale)) => {
                let fill = Fill::of(scale.zero_point.into());
                Op::Conv { conv: Conv { fill, ..conv }, epilogue: None }
            }
            _ => op.clone(),
        };
        let (scales, offsets) = self.vectors[&key];
        let sums = graph.push(op, &[x, self.weights[&index]], tag)?[0];
        let sums = cast(graph, sums, DType::F32, tag)?;
        let scaled = binary(graph, Binary::Mul, sums, scales, tag)?;
        offsets.map_or(Ok(scaled), |offsets| binary(graph, Binary::Add, scaled, offsets, tag))
    }
}

pub(super) fn cast(graph: &mut Graph, x: Value, to: DType, tag: u32) -> Result<Value, TypeError> {
    if graph.type_of(x).dtype == to {
        return Ok(x);
    }
    map(graph, Instruction::Cast(to, 0), &[x], tag)
}

fn binary(graph: &mut Graph, f: Binary, x: Value, y: Value, tag: u32) -> Result<Value, TypeError> {
    map(graph, Instruction::Binary(f, 0, 1), &[x, y], tag)
}

/// The result has the shape of the first operand.
fn map(
    graph: &mut Graph,
    f: Instruction,
    operands: &[Value],
    tag: u32,
) -> Result<Value, TypeError> {
    let shape = graph.type_of(operands[0]).shape;
    Ok(graph.push(Op::Map { shape, program: Program::single(f) }, operands, tag)?[0])
}
