//! Reading `"ij,jk->ik"`.

use std::collections::BTreeMap;

use crate::{Error, ErrorKind, Result};

/// A letter's code, or for an axis under `...` its position there, which sorts before any letter.
pub(super) type Label = u8;

pub(super) struct Equation {
    /// A label for each axis of each operand.
    pub operands: Vec<Vec<Label>>,
    pub result: Vec<Label>,
    /// Axes of size 1 are broadcast to these.
    pub sizes: BTreeMap<Label, usize>,
}

/// The letters before an ellipsis, and those behind it if there is one.
struct Subscripts<'a>(&'a str, Option<&'a str>);

impl<'a> Subscripts<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let (front, back) = text.split_once("...").map_or((text, None), |(a, b)| (a, Some(b)));
        match front.chars().chain(back.unwrap_or("").chars()).find(|it| !it.is_ascii_alphabetic()) {
            Some(other) => Err(misfit(format!("`{other}` is not a letter from a to z"))),
            None => Ok(Self(front, back)),
        }
    }

    /// How many axes of this shape the ellipsis stands for.
    fn unnamed(&self, shape: &[usize]) -> Result<usize> {
        let named = self.0.len() + self.1.map_or(0, str::len);
        let rest = shape.len().checked_sub(named).filter(|&rest| rest == 0 || self.1.is_some());
        rest.ok_or_else(|| misfit(format!("{named} letters do not fit the shape {shape:?}")))
    }

    /// With the last `own` of all the unnamed axes.
    fn labels(&self, own: usize, all: usize) -> Vec<Label> {
        let unnamed = (all - own..all).map(|position| position as Label);
        self.0.bytes().chain(unnamed).chain(self.1.unwrap_or("").bytes()).collect()
    }
}

impl Equation {
    pub(super) fn parse(text: &str, shapes: &[&[usize]]) -> Result<Self> {
        let text = text.replace(' ', "");
        let (left, right) = text.split_once("->").map_or((&*text, None), |(a, b)| (a, Some(b)));
        let written = left.split(',').map(Subscripts::parse).collect::<Result<Vec<_>>>()?;
        if written.len() != shapes.len() {
            return Err(misfit(format!(
                "it takes {} operands, not {}",
                written.len(),
                shapes.len()
            )));
        }
        let unnamed = written.iter().zip(shapes).map(|(own, shape)| own.unnamed(shape));
        let unnamed = unnamed.collect::<Result<Vec<_>>>()?;
        let all = unnamed.iter().copied().max().unwrap_or(0);
        let operands: Vec<_> =
            written.iter().zip(unnamed).map(|(it, own)| it.labels(own, all)).collect();
        let sizes = sizes(&operands, shapes)?;

        let uses = |label: Label| operands.iter().flatten().filter(|&&it| it == label).count();
        let result: Vec<Label> = match right.map(Subscripts::parse).transpose()? {
            None => {
                sizes.keys().copied().filter(|&it| usize::from(it) < all || uses(it) == 1).collect()
            }
            Some(Subscripts(_, None)) if all > 0 => return Err(misfit("the result lacks `...`")),
            Some(written) => written.labels(all, all),
        };
        for (position, &label) in result.iter().enumerate() {
            if uses(label) == 0 {
                return Err(misfit(format!("no operand has {}", name(label))));
            }
            if result[..position].contains(&label) {
                return Err(misfit(format!("the result has {} twice", name(label))));
            }
        }
        Ok(Self { operands, result, sizes })
    }
}

fn sizes(operands: &[Vec<Label>], shapes: &[&[usize]]) -> Result<BTreeMap<Label, usize>> {
    let mut sizes = BTreeMap::new();
    for (labels, shape) in operands.iter().zip(shapes) {
        let mut own = BTreeMap::new();
        for (&label, &size) in labels.iter().zip(*shape) {
            let differs =
                |other| misfit(format!("{} has the sizes {other} and {size}", name(label)));
            if let Some(side) = own.insert(label, size).filter(|&side| side != size) {
                return Err(differs(side));
            }
            match sizes.entry(label).or_insert(size) {
                known @ 1 => *known = size,
                known if *known != size && size != 1 => return Err(differs(*known)),
                _ => {}
            }
        }
    }
    Ok(sizes)
}

fn name(label: Label) -> String {
    if label.is_ascii_alphabetic() { format!("`{}`", char::from(label)) } else { "`...`".into() }
}

fn misfit(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Shape, message)
}
