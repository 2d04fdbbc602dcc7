//! `Einsum`, as sums, transposes and matrix products.

use bitgrad_autograd::{Error, Result};
use bitgrad_ir::MAX_RANK;

use super::elementwise::{check_does_not_wrap, comparison};
use super::indexing::zero;
use super::shapes::product;
use crate::graph::{Binary, Reduction};
use crate::layout::{Kind, Size, View, Writer};
use crate::limits::{damaged, unsupported};
use crate::onnx::node::Node;

/// Each product looks at the labels of all factors behind it.
const MAX_FACTORS: usize = 32;

/// A letter or, for the axes that an ellipsis stands for, a number that is highest for the last.
type Label = u8;

struct Term {
    x: View,
    labels: Vec<Label>,
}

pub(super) fn einsum(node: &Node) -> Result<View> {
    let (w, all, equation) = (node.writer, node.all()?, node.text("equation").replace(' ', ""));
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(a, b)| (a, Some(b)));
    if left.split(',').count() != all.len() {
        return Err(misfit());
    }
    if all.len() > MAX_FACTORS
        || all[1..].iter().chain(all.get(1).and(all.first())).any(|x| x.kind != Kind::Float)
    {
        return Err(unsupported(format!("it can multiply up to {MAX_FACTORS} tensors of floats")));
    }
    check_does_not_wrap(&all[0])?;
    let term = |(text, x): (&str, View)| {
        let letters = text.bytes().filter(u8::is_ascii_alphabetic).count();
        let labels = labels(text, x.rank().saturating_sub(letters))?;
        (labels.len() == x.rank()).then_some(Term { x, labels }).ok_or_else(misfit)?.diagonal(w)
    };
    let terms = left.split(',').zip(all).map(term).collect::<Result<Vec<_>>>()?;
    let count = |label: &Label| terms.iter().filter(|term| term.labels.contains(label)).count();
    let spanned: Vec<_> = (0..MAX_RANK as Label).filter(|label| count(label) > 0).collect();
    let wanted = match right {
        Some(text) => labels(text, spanned.len())?,
        None => {
            spanned.into_iter().chain((b'A'..=b'z').filter(|label| count(label) == 1)).collect()
        }
    };
    if wanted.iter().any(|label| count(label) == 0) || repeat(&wanted).is_some() {
        return Err(misfit());
    }
    let needed_from = |at: usize| -> Vec<Label> {
        terms[at..].iter().flat_map(|term| &term.labels).chain(&wanted).copied().collect()
    };
    let mut result = terms[0].summed(w, &needed_from(1))?;
    for (at, term) in terms.iter().enumerate().skip(1) {
        let needed = needed_from(at + 1);
        result =
            result.times(w, &term.summed(w, &[&needed[..], &result.labels].concat())?, &needed)?;
    }
    w.transpose(&result.x, &result.axes(&wanted))
}

impl Term {
    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Size> {
        self.axes(labels).into_iter().map(|axis| self.x.shape[axis].clone()).collect()
    }

    /// Its labels that are among these, and those that are not.
    fn parted(&self, by: &[Label]) -> (Vec<Label>, Vec<Label>) {
        self.labels.iter().partition(|label| by.contains(label))
    }

    /// Keeps the elements whose positions agree along all axes of one label.
    fn diagonal(mut self, w: &Writer) -> Result<Self> {
        while let Some([first, second]) = repeat(&self.labels) {
            let along = |at| w.along_axis(&w.iota(&self.x.shape[at])?, at, self.x.rank());
            let is_kept = comparison(w, Binary::Equal, &along(first)?, &along(second)?)?;
            let kept = w.select(&is_kept, &self.x, &zero(w, self.x.kind))?;
            self.x = w.squeeze(&w.reduce(Reduction::Sum, &kept, &[second])?, &[second])?;
            self.labels.remove(second);
        }
        Ok(self)
    }

    fn summed(&self, w: &Writer, kept: &[Label]) -> Result<Self> {
        let (labels, others) = self.parted(kept);
        let axes = self.axes(&others);
        Ok(Self { x: w.squeeze(&w.reduce(Reduction::Sum, &self.x, &axes)?, &axes)?, labels })
    }

    fn times(&self, w: &Writer, other: &Self, kept: &[Label]) -> Result<Self> {
        let ((common, rows), (_, columns)) =
            (self.parted(&other.labels), other.parted(&self.labels));
        let (outer, inner): (Vec<_>, Vec<_>) =
            common.iter().partition(|label| kept.contains(label));
        let matrices = |term: &Self, rows: &[Label], columns: &[Label]| {
            let sides = [product(&term.sizes(rows))?, product(&term.sizes(columns))?];
            let x = w.transpose(&term.x, &term.axes(&[&outer, rows, columns].concat()))?;
            w.reshape(&x, &[&term.sizes(&outer)[..], &sides].concat())
        };
        let y = w.matmul(&matrices(self, &rows, &inner)?, &matrices(other, &inner, &columns)?)?;
        let shape = [&y.shape[..outer.len()], &self.sizes(&rows), &other.sizes(&columns)].concat();
        Ok(Self { x: w.reshape(&y, &shape)?, labels: [outer, rows, columns].concat() })
    }
}

/// Those of one term, whose ellipsis, if it has one, stands for so many axes.
fn labels(text: &str, spanned: usize) -> Result<Vec<Label>> {
    let (before, spanned, after) =
        text.split_once("...").map_or((text, 0, ""), |(before, after)| (before, spanned, after));
    let letters = || before.bytes().chain(after.bytes());
    if letters().count() + spanned > MAX_RANK || !letters().all(|it| it.is_ascii_alphabetic()) {
        return Err(misfit());
    }
    let numbers = (MAX_RANK - spanned..MAX_RANK).map(|number| number as Label);
    Ok(before.bytes().chain(numbers).chain(after.bytes()).collect())
}

/// The first two places that have one label.
fn repeat(labels: &[Label]) -> Option<[usize; 2]> {
    (1..labels.len())
        .find_map(|at| Some([labels[..at].iter().position(|&it| it == labels[at])?, at]))
}

fn misfit() -> Error {
    damaged("its equation does not fit its inputs")
}
