//! Einstein summation, as a chain of batched matrix products.

mod equation;

use std::borrow::Borrow;

use bitgrad_ir::MAX_OPERANDS;
use equation::{Equation, Label};

use super::promotion::common_float;
use crate::apply::fail;
use crate::{Error, ErrorKind, Result, Tensor};

impl Tensor {
    /// Sums of products of up to 32 float tensors, in NumPy's notation: a letter for each axis, and
    /// `...` for any others. A letter that the result lacks is summed over. Without `->`, the result
    /// has the letters that appear once, in alphabetical order. Axes of size 1 broadcast.
    ///
    /// Operands are multiplied in pairs, each time the pair whose product saves the most memory.
    ///
    /// ```
    /// # use bitgrad_autograd::*;
    /// let (queries, keys) = (Tensor::ones([2, 5, 4, 8]), Tensor::ones([2, 7, 4, 8]));
    /// let scores = Tensor::einsum("bqhd,bkhd->bhqk", &[&queries, &keys]);
    /// assert_eq!(scores.shape(), [2, 4, 5, 7]);
    /// ```
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[impl Borrow<Self>]) -> Self {
        let operands: Vec<&Self> = operands.iter().map(Borrow::borrow).collect();
        let Equation { operands: labels, result, sizes } = match read(equation, &operands) {
            Ok(equation) => equation,
            Err(error) => {
                return fail(&operands, error.context(format_args!("einsum `{equation}`")));
            }
        };
        let (dtype, mut terms) = (common_float(&operands), Vec::new());
        for (operand, labels) in operands.iter().zip(labels) {
            let axes = labels.into_iter().zip(operand.dims().iter().copied()).collect();
            let term = Term { values: operand.cast(dtype), axes }.diagonal();
            let full = term.axes.iter().filter(|(label, size)| sizes[label] == *size);
            terms.push(term.reshaped(full.copied().collect()));
        }
        let result: Vec<Axis> = result.into_iter().map(|label| (label, sizes[&label])).collect();
        while let Some([first, second]) = best_pair(&terms, &result) {
            let kept = kept_axes(&terms, [first, second], &result);
            let right = terms.remove(second);
            terms[first] = terms[first].times(&right, &kept);
        }
        terms[0].summed_to(&result).permuted(&result)
    }
}

fn read(equation: &str, operands: &[&Tensor]) -> Result<Equation> {
    if operands.len() > MAX_OPERANDS {
        return Err(Error::new(ErrorKind::Shape, format!("more than {MAX_OPERANDS} operands")));
    }
    if let Some(other) = operands.iter().find(|operand| !operand.dtype().is_float()) {
        let message = format!("{} must be cast to a float type first", other.dtype());
        return Err(Error::new(ErrorKind::DType, message));
    }
    Equation::parse(equation, &operands.iter().map(|operand| operand.dims()).collect::<Vec<_>>())
}

/// A label and its size.
type Axis = (Label, usize);

fn span(axes: &[Axis]) -> usize {
    axes.iter().fold(1, |span, &(_, size)| span.saturating_mul(size))
}

/// The axes of a pair that the result or another term has too.
fn kept_axes(terms: &[Term], pair: [usize; 2], result: &[Axis]) -> Vec<Axis> {
    let others = || terms.iter().enumerate().filter(|(at, _)| !pair.contains(at));
    let mut kept = pair.map(|at| &terms[at].axes[..]).concat();
    kept.sort_unstable();
    kept.dedup();
    kept.retain(|axis| result.contains(axis) || others().any(|(_, term)| term.axes.contains(axis)));
    kept
}

fn best_pair(terms: &[Term], result: &[Axis]) -> Option<[usize; 2]> {
    let pairs = (0..terms.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
    pairs.min_by_key(|&pair| {
        let [first, second] = pair.map(|at| span(&terms[at].axes) as i128);
        span(&kept_axes(terms, pair, result)) as i128 - first - second
    })
}

/// It has its own record of the sizes, which a failed tensor's shape would not keep to.
struct Term {
    values: Tensor,
    axes: Vec<Axis>,
}

impl Term {
    /// The elements at which axes with one label have one position.
    #[track_caller]
    fn diagonal(self) -> Self {
        let Self { values, mut axes } = self;
        let twin = |second: usize| {
            Some([axes[..second].iter().position(|&it| it == axes[second])?, second])
        };
        let Some(pair @ [first, second]) = (0..axes.len()).find_map(twin) else {
            return Self { values, axes };
        };
        let order: Vec<usize> =
            (0..axes.len()).filter(|at| !pair.contains(at)).chain(pair).collect();
        let (_, axis @ (_, side)) = (axes.remove(second), axes.remove(first));
        let shape: Vec<usize> = axes.iter().map(|&(_, size)| size).chain([side * side]).collect();
        axes.push(axis);
        Self { values: values.permute(order).reshape(shape).slice_by(-1, .., side + 1), axes }
            .diagonal()
    }

    #[track_caller]
    fn reshaped(&self, axes: Vec<Axis>) -> Self {
        let shape: Vec<usize> = axes.iter().map(|&(_, size)| size).collect();
        Self { values: self.values.reshape(shape), axes }
    }

    #[track_caller]
    fn permuted(&self, axes: &[Axis]) -> Tensor {
        let position = |axis| self.axes.iter().position(|own| own == axis);
        self.values.permute(axes.iter().filter_map(position).collect::<Vec<_>>())
    }

    /// With its axes in these groups, each merged into one.
    #[track_caller]
    fn grouped<const N: usize>(&self, groups: [&[Axis]; N]) -> Tensor {
        self.permuted(&groups.concat()).reshape(groups.map(span))
    }

    /// Summed over all but these axes.
    #[track_caller]
    fn summed_to(&self, kept: &[Axis]) -> Self {
        let (stay, go): (Vec<usize>, Vec<usize>) =
            (0..self.axes.len()).partition(|&at| kept.contains(&self.axes[at]));
        let values = if go.is_empty() { self.values.clone() } else { self.values.sum(go) };
        Self { values, axes: stay.into_iter().map(|at| self.axes[at]).collect() }
    }

    #[track_caller]
    fn times(&self, other: &Self, kept: &[Axis]) -> Self {
        let a = self.summed_to(&[kept, &other.axes].concat());
        let b = other.summed_to(&[kept, &self.axes].concat());
        let (shared, rows): (Vec<Axis>, Vec<Axis>) =
            a.axes.iter().partition(|it| b.axes.contains(it));
        let (batch, depth): (Vec<Axis>, Vec<Axis>) =
            shared.iter().partition(|it| kept.contains(it));
        let columns: Vec<Axis> = b.axes.iter().filter(|it| !shared.contains(it)).copied().collect();
        let (left, right) =
            (a.grouped([&batch, &rows, &depth]), b.grouped([&batch, &depth, &columns]));
        // A matrix kernel would spend its time on padding these two.
        let values = if depth.is_empty() {
            left.broadcast_with(&right) * &right
        } else if rows.is_empty() && columns.is_empty() {
            let [left, right] = [left.flatten(1), right.flatten(1)];
            left.narrowed((left.widened() * right).sum(1))
        } else {
            left.matmul(&right)
        };
        Self { values, axes: Vec::new() }.reshaped([batch, rows, columns].concat())
    }
}
