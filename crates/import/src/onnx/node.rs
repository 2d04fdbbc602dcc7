//! One node, as an op sees it.

use bitgrad_autograd::{DType, Error, Result, Tensor};
use bitgrad_onnx::{AttributeProto, NodeProto};

use crate::layout::{Kind, Size, View, Writer};
use crate::limits::{damaged, unsupported};

/// The longest vector of integers that is kept as sizes.
pub(super) const MAX_SIZES: usize = 64;

/// The longest that an op takes as a setting, such as the lengths of a split.
const MAX_LIST: usize = 4096;

/// One of the file's tensors.
#[derive(Clone)]
pub(super) enum Operand {
    View(View),
    /// A few integers, some of which may be open sizes: what shapes are computed with.
    Sizes {
        sizes: Vec<Size>,
        is_scalar: bool,
    },
}

impl Operand {
    pub fn integers(integers: &[i64], is_scalar: bool) -> Self {
        Self::Sizes { sizes: integers.iter().map(|&integer| integer.into()).collect(), is_scalar }
    }

    pub fn view(&self, writer: &Writer) -> Result<View> {
        let (sizes, is_scalar) = match self {
            Self::View(view) => return Ok(view.clone()),
            Self::Sizes { sizes, is_scalar } => (sizes, *is_scalar),
        };
        let fitting = sizes.iter().map(|size| i32::try_from(size.known()?).ok());
        match fitting.collect::<Option<Vec<_>>>() {
            _ if is_scalar => writer.scalar(&sizes[0]),
            Some(integers) => {
                Ok(writer.constant(Tensor::new(&integers, [sizes.len()])?, Kind::INDEX, None))
            }
            None => {
                let parts = sizes.iter().map(|size| Ok(writer.scalar(size)?.with_rank(1)));
                writer.concat(&parts.collect::<Result<Vec<_>>>()?, 0)
            }
        }
    }
}

impl From<View> for Operand {
    fn from(view: View) -> Self {
        Self::View(view)
    }
}

pub(super) struct Node<'a> {
    pub writer: &'a Writer,
    pub proto: &'a NodeProto,
    /// `None` for one that is left out.
    pub inputs: Vec<Option<Operand>>,
    pub opset: i64,
    /// For a cast: the half precision that it rounds to.
    pub rounding: Option<DType>,
}

impl Node<'_> {
    pub fn op(&self) -> &str {
        &self.proto.op_type
    }

    pub fn operand(&self, at: usize) -> Option<&Operand> {
        self.inputs.get(at)?.as_ref()
    }

    pub fn optional(&self, at: usize) -> Result<Option<View>> {
        self.operand(at).map(|operand| operand.view(self.writer)).transpose()
    }

    pub fn input(&self, at: usize) -> Result<View> {
        self.optional(at)?.ok_or_else(|| missing(at))
    }

    /// All inputs. There is at least one.
    pub fn all(&self) -> Result<Vec<View>> {
        (0..self.inputs.len().max(1)).map(|at| self.input(at)).collect()
    }

    /// An input of floats.
    pub fn floats(&self, at: usize) -> Result<View> {
        let x = self.input(at)?;
        (x.kind == Kind::Float).then_some(x).ok_or_else(|| unsupported("only floats are supported"))
    }

    /// An input of floats that follows from constants.
    pub fn weights(&self, at: usize) -> Result<View> {
        Some(self.floats(at)?)
            .filter(|x| self.writer.is_constant(x))
            .ok_or_else(|| not_constant(at))
    }

    /// An input that is a constant with one element.
    pub fn number(&self, at: usize) -> Result<Option<f64>> {
        let number = |x: View| self.writer.number(&x)?.ok_or_else(|| not_constant(at));
        self.optional(at)?.map(number).transpose()
    }

    /// The elements of an input that is a short constant.
    pub fn numbers(&self, at: usize) -> Result<Option<Vec<f32>>> {
        let numbers = |x: View| {
            list_len(&x, at)?;
            Ok(self.writer.tensor(&x)?.ok_or_else(|| not_constant(at))?.to_vec())
        };
        self.optional(at)?.map(numbers).transpose()
    }

    /// The integers of an input that follows from constants and sizes.
    pub fn sizes(&self, at: usize) -> Result<Option<Vec<Size>>> {
        match self.operand(at) {
            None => Ok(None),
            Some(Operand::Sizes { sizes, .. }) => Ok(Some(sizes.clone())),
            Some(Operand::View(x)) => {
                let sizes = self.writer.sizes(x, list_len(x, at)?)?;
                sizes.map(Some).ok_or_else(|| {
                    unsupported(format!("input {at} must follow from constants and shapes alone"))
                })
            }
        }
    }

    /// The same, of an input that must be there.
    pub fn required_sizes(&self, at: usize) -> Result<Vec<Size>> {
        self.sizes(at)?.ok_or_else(|| missing(at))
    }

    /// Integers that older opsets have as an attribute, and newer ones as an input.
    pub fn setting(&self, name: &str, at: usize) -> Result<Option<Vec<Size>>> {
        match self.ints(name) {
            Some(list) if list.len() > MAX_LIST => Err(damaged(format!("`{name}` is too long"))),
            Some(list) => Ok(Some(list.iter().map(|&integer| integer.into()).collect())),
            None => self.sizes(at),
        }
    }

    /// The same, where they must be known.
    pub fn known_setting(&self, name: &str, at: usize) -> Result<Option<Vec<i64>>> {
        let known = |size: &Size| size.known().ok_or_else(|| open_size(&format!("`{name}`")));
        self.setting(name, at)?.map(|sizes| sizes.iter().map(known).collect()).transpose()
    }

    /// Distinct axes among `rank`.
    pub fn axes(&self, at: usize, rank: usize) -> Result<Option<Vec<usize>>> {
        self.known_setting("axes", at)?.map(|axes| distinct_axes(&axes, rank)).transpose()
    }

    pub fn attribute(&self, name: &str) -> Option<&AttributeProto> {
        self.proto.attribute.iter().find(|attribute| attribute.name == name)
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.i.unwrap_or(0))
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub fn float(&self, name: &str, default: f32) -> f32 {
        let value = |given: &AttributeProto| given.f.unwrap_or(given.i.unwrap_or(0) as f32);
        self.attribute(name).map_or(default, value)
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        self.attribute(name).map(|attribute| &attribute.ints[..])
    }

    /// Empty if it is left out.
    pub fn text(&self, name: &str) -> &str {
        let bytes = self.attribute(name).and_then(|attribute| attribute.s.as_deref());
        bytes.map_or("", |bytes| str::from_utf8(bytes).unwrap_or("\u{fffd}"))
    }
}

pub(super) fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = View::axis_among(axis, rank)?;
        if resolved.contains(&axis) {
            return Err(damaged(format!("axis {axis} is named twice")));
        }
        resolved.push(axis);
    }
    Ok(resolved)
}

/// The error for something that cannot be worked out while a size of the inputs is open.
pub(super) fn open_size(what: &str) -> Error {
    unsupported(format!(
        "{what} depends on a size that the file leaves open; give it with `input_shape`, or export \
         the model with fixed sizes"
    ))
}

pub(super) fn missing(at: usize) -> Error {
    damaged(format!("input {at} is missing"))
}

fn not_constant(at: usize) -> Error {
    unsupported(format!("input {at} must be a constant"))
}

fn list_len(x: &View, at: usize) -> Result<usize> {
    let len = Size::product(&x.shape).and_then(|len| len.known());
    let len = len.ok_or_else(|| open_size(&format!("the length of input {at}")))?;
    let len = usize::try_from(len).ok().filter(|&len| len <= MAX_LIST);
    len.ok_or_else(|| damaged(format!("input {at} is too long")))
}
