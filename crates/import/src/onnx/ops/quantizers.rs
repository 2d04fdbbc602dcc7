//! QONNX's quantizers, and ONNX's own.
//!
//! Each is written as its formula. The writer joins the steps into one quantizer where the
//! parameters are constants that a product can apply to its sums.

use bitgrad_autograd::{Result, Tensor};

use crate::graph::{Binary, Encoder, FixedQuantizer, Rounding, Scale};
use crate::layout::{Kind, Size, View, Writer};
use crate::limits::{damaged, unsupported};
use crate::onnx::node::{Node, missing, open_size};
use crate::onnx::tensors;

/// Each threshold is a comparison of every element.
const MAX_THRESHOLDS: usize = 1024;

pub(super) fn bipolar(node: &Node) -> Result<View> {
    let w = node.writer;
    let signs = w.quantize_alike(&node.floats(0)?, FixedQuantizer::signs(Scale::Number(1.0)));
    w.multiply(&signs, &parameter(node, 1)?)
}

pub(super) fn integer(node: &Node) -> Result<View> {
    let (w, x, scale, zero) =
        (node.writer, node.floats(0)?, parameter(node, 1)?, parameter(node, 2)?);
    let (bits, is_signed) = (bits(node, 3)?, node.flag("signed", true));
    let codes = if bits == 1 && is_signed {
        let is_positive = w.tensor(&scale)?.is_some_and(|scale| is_positive(&scale));
        let keeps_sign = is_positive && w.uniform(&zero)? == Some(0.0);
        let level = if keeps_sign { x } else { w.add(&w.divide(&x, &scale)?, &zero)? };
        w.quantize_alike(&level, FixedQuantizer::signs(Scale::Number(1.0)))
    } else {
        let limits = limits(bits, is_signed, node.flag("narrow", true));
        let rounding = rounding(node, Rounding::TiesToEven)?;
        match w.uniform(&zero)? {
            Some(before) => codes(w, &x, &scale, [before, 0.0], rounding, limits)?,
            None => whole(w, &w.add(&w.divide(&x, &scale)?, &zero)?, rounding, limits),
        }
    };
    values(w, &codes, &zero, &scale)
}

/// The second version has the result's scale among its inputs, and clamps.
pub(super) fn truncate(node: &Node) -> Result<View> {
    let (w, x, scale, zero) =
        (node.writer, node.floats(0)?, parameter(node, 1)?, parameter(node, 2)?);
    let level = w.add(&w.divide(&x, &scale)?, &zero)?;
    let level = w.round_straight_through(&level);
    let rounding = rounding(node, Rounding::Floor)?;
    if node.inputs.len() < 6 {
        let dropped = w.float(((bits(node, 3)? - bits(node, 4)?) as f32).exp2());
        // Its bit widths are only claimed: nothing is clamped.
        let codes = codes(w, &level, &dropped, [0.0; 2], rounding, [i32::MIN, i32::MAX])?;
        return values(w, &codes, &zero, &scale);
    }
    let new_scale = parameter(node, 4)?;
    let ratio = w.tensor(&w.divide(&new_scale, &scale)?)?;
    let ratio = ratio.ok_or_else(|| unsupported("its scales must be constants"))?;
    let powers =
        ratio.to_vec::<f32>().into_iter().map(|ratio| ratio.log2().round_ties_even().exp2());
    let dropped = w.constant(Tensor::from_vec(powers.collect(), ratio.shape())?, Kind::Float, None);
    let limits = limits(bits(node, 5)?, node.flag("signed", true), node.flag("narrow", false));
    let codes = codes(w, &level, &dropped, [0.0; 2], rounding, limits)?;
    values(w, &codes, &w.divide(&zero, &dropped)?, &new_scale)
}

pub(super) fn thresholds(node: &Node) -> Result<View> {
    let (w, x, table) = (node.writer, node.floats(0)?, parameter(node, 1)?);
    let count =
        table.known(1).filter(|count| table.rank() == 2 && (1..=MAX_THRESHOLDS).contains(count));
    let count = count.ok_or_else(|| {
        unsupported(format!("it needs a matrix with 1 to {MAX_THRESHOLDS} thresholds in a row"))
    })?;
    let axis = x.axis(match node.text("data_layout").find('C') {
        Some(axis) if axis < x.rank() => axis as i64,
        // qonnx has come to take three axes for `NWC`.
        None if x.rank() == 3 && x.shape[2] == table.shape[0] => 2,
        _ => 1.min(x.rank() as i64 - 1),
    })?;
    let rows = w.tensor(&table)?.ok_or_else(|| unsupported("its thresholds must be constants"))?;
    let column = |at| w.along_axis(&w.constant(rows.at(1, at), Kind::Float, None), axis, x.rank());
    let columns = (0..count).map(column).collect::<Result<Vec<_>>>()?;
    let counting = |thresholds| FixedQuantizer {
        encoder: Encoder::Thresholds(thresholds),
        slope: None,
        takes_tanh: false,
        zero_point: 0.0,
        scale: Scale::Number(1.0),
    };
    let counts =
        w.quantize(&x, &columns.iter().collect::<Vec<_>>(), counting)?.ok_or_else(|| {
            let (table, x) = (Size::list(&table.shape), Size::list(&x.shape));
            damaged(format!("the thresholds {table} do not fit the input {x}"))
        })?;
    let scaled = w.multiply(&counts, &w.float(node.float("out_scale", 1.0)))?;
    w.add(&scaled, &w.float(node.float("out_bias", 0.0)))
}

pub(super) fn quantize_linear(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.writer.cast(&node.input(0)?, Kind::Float));
    let kind = match (node.optional(2)?, node.int("output_dtype", 0)) {
        (Some(zero), _) => zero.kind,
        (None, 0) => Kind::Integer([0, 255]),
        (None, code) => tensors::kind(code)?,
    };
    let Kind::Integer(limits @ [_, ..=0xffff]) = kind else {
        return Err(unsupported("only integers of up to 16 bits are supported"));
    };
    let ([scale, zero], rounding) = (linear_parameters(node, &x)?, Rounding::TiesToEven);
    let codes = match w.uniform(&zero)? {
        Some(after) => codes(w, &x, &scale, [0.0, after], rounding, limits)?,
        None => {
            let level = w.round_straight_through(&w.divide(&x, &scale)?);
            whole(w, &w.add(&level, &zero)?, rounding, limits)
        }
    };
    Ok(codes.with_kind(kind))
}

pub(super) fn dequantize_linear(node: &Node) -> Result<View> {
    let (w, codes) = (node.writer, node.input(0)?);
    let Kind::Integer(limits) = codes.kind else {
        return Err(unsupported("only integers are supported"));
    };
    let (x, rounding) = (w.cast(&codes, Kind::Float), Rounding::TiesToEven);
    let [scale, zero] = linear_parameters(node, &x)?;
    if w.is_quantized(&x) || limits[1] > 255 {
        return values(w, &x, &zero, &scale);
    }
    let Some(scales) = w.tensor(&scale)?.filter(|_| w.is_constant(&x) && w.is_constant(&zero))
    else {
        return values(w, &whole(w, &x, rounding, limits), &zero, &scale);
    };
    // Stored codes get latent weights: the values that they stand for.
    let (centred, weights) =
        (w.subtract(&x, &zero)?, w.named_after(values(w, &x, &zero, &scale)?, &x));
    let (zero, held) = match w.uniform(&zero)? {
        Some(zero) => (zero, x),
        None => (0.0, centred),
    };
    let held = w.tensor(&held)?.map(|held| narrowest(&held.to_vec()));
    let Some(limits) = held.flatten().filter(|_| is_positive(&scales)) else { return Ok(weights) };
    let codes = self::codes(w, &weights, &scale, [0.0, zero], rounding, limits)?;
    values(w, &codes, &w.float(zero), &scale)
}

/// `clamp(round(x / step + before) + after, low, high)`.
fn codes(
    w: &Writer,
    x: &View,
    step: &View,
    [before, after]: [f32; 2],
    rounding: Rounding,
    [low, high]: [i32; 2],
) -> Result<View> {
    let quantizer = |step| FixedQuantizer {
        encoder: Encoder::Round { step, before, rounding, after: after as i32, low, high },
        slope: None,
        takes_tanh: false,
        zero_point: 0.0,
        scale: Scale::Number(1.0),
    };
    match w.quantize(x, &[step], |mut steps| quantizer(Scale::of(steps.remove(0))))? {
        Some(codes) => Ok(codes),
        None => Ok(w.quantize_alike(&w.divide(x, step)?, quantizer(Scale::Number(1.0)))),
    }
}

/// The nearest codes to `x` itself.
fn whole(w: &Writer, x: &View, rounding: Rounding, limits: [i32; 2]) -> View {
    w.quantize_alike(x, FixedQuantizer::linear(Scale::Number(1.0), 0, limits, rounding))
}

/// `(codes - zero) * scale`.
fn values(w: &Writer, codes: &View, zero: &View, scale: &View) -> Result<View> {
    let centred = match w.uniform(zero)? {
        Some(number) => w.subtract(codes, &w.float(number))?,
        None => w.subtract(codes, zero)?,
    };
    w.multiply(&centred, scale)
}

/// The least and the greatest code.
fn limits(bits: i32, is_signed: bool, is_narrow: bool) -> [i32; 2] {
    let (levels, narrow) = (1i64 << bits, i64::from(is_narrow));
    let limits =
        if is_signed { [-levels / 2 + narrow, levels / 2 - 1] } else { [0, levels - 1 - narrow] };
    limits.map(|code| code.min(i32::MAX.into()) as i32)
}

/// The range of the narrowest type of codes that holds these. Formats store narrower ones as int8.
fn narrowest(codes: &[f32]) -> Option<[i32; 2]> {
    let ranges = [[-1, 1], [0, 3], [-2, 1], [0, 15], [-8, 7], [-128, 127], [0, 255]];
    ranges
        .into_iter()
        .find(|&[low, high]| codes.iter().all(|&code| (low..=high).contains(&(code as i32))))
}

fn is_positive(scale: &Tensor) -> bool {
    scale.to_vec::<f32>().iter().all(|&scale| scale.is_normal() && scale > 0.0)
}

fn parameter(node: &Node, at: usize) -> Result<View> {
    Ok(node.writer.cast(&node.input(at)?, Kind::Float))
}

fn bits(node: &Node, at: usize) -> Result<i32> {
    match node.number(at)?.ok_or_else(|| missing(at))? {
        bits @ 1.0..=32.0 if bits.fract() == 0.0 => Ok(bits as i32),
        bits => Err(unsupported(format!("{bits} bits are not supported, only 1 to 32"))),
    }
}

fn rounding(node: &Node, default: Rounding) -> Result<Rounding> {
    Ok(match &*node.text("rounding_mode").to_uppercase() {
        "" => default,
        "ROUND" | "HALF_EVEN" => Rounding::TiesToEven,
        "HALF_UP" => Rounding::TiesAway,
        "HALF_DOWN" => Rounding::TiesToZero,
        "FLOOR" => Rounding::Floor,
        "CEIL" => Rounding::Ceil,
        "UP" => Rounding::AwayFromZero,
        "DOWN" | "ROUND_TO_ZERO" => Rounding::ToZero,
        mode => return Err(unsupported(format!("the rounding mode {mode:?} is not supported"))),
    })
}

/// The scale and the zero point, as floats that broadcast to `x`.
fn linear_parameters(node: &Node, x: &View) -> Result<[View; 2]> {
    let (w, block) = (node.writer, node.int("block_size", 0));
    let aligned = |given: View| {
        if given.is_scalar() {
            return w.reshape(&given, &[]);
        }
        let axis = x.axis(node.int("axis", 1))?;
        if block <= 0 {
            return w.along_axis(&given, axis, x.rank());
        }
        if given.rank() != x.rank() {
            return Err(damaged("its blocks do not have the rank of its input"));
        }
        let len = x.shape[axis].known().ok_or_else(|| open_size("the number of blocks"))?;
        let block = w.integer(block.min(i32::MAX.into()) as i32);
        w.gather(&given, axis, &w.binary(Binary::FloorDivide, &w.iota(&len.into())?, &block)?)
    };
    let zero = node.optional(2)?.map_or(w.float(0.0), |zero| w.cast(&zero, Kind::Float));
    Ok([aligned(parameter(node, 1)?)?, aligned(zero)?])
}
