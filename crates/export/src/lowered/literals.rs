//! What a constant that is no variable has in common across the traces.

use std::hash::{Hash, Hasher};

use bitgrad_autograd::{DType, Result, Tensor, internal};
use bitgrad_cpu::Buffer;
use bitgrad_ir::{Shape, Type};

use super::symbols::Series;

/// How a file can make one constant at all sizes.
pub(super) enum Pattern {
    /// It is always this.
    Same(Tensor),
    /// It has this scalar everywhere: zeros or ones, perhaps for a whole batch.
    Uniform(Tensor),
    /// It has a size everywhere, such as the count of a mean.
    Size(Series),
    /// It counts its own elements from 0.
    Range,
    /// It is these integers plus a size, such as positions from the end.
    Shifted(Tensor, Series),
}

impl Pattern {
    /// From its value in each trace.
    pub fn of(tensors: &[Tensor]) -> Result<Option<Self>> {
        let first = &tensors[0];
        let is_same = |all: &[Tensor]| all.iter().all(|it| are_equal(it, &all[0]));
        if first.size() < 2 && is_same(tensors) {
            return Ok(Some(Self::Same(first.clone())));
        }
        let elements: Option<Vec<_>> = tensors.iter().map(only_element).collect::<Result<_>>()?;
        if let Some(elements) = elements {
            if is_same(&elements) {
                return Ok(Some(Self::Uniform(elements[0].clone())));
            }
            let sizes = elements.iter().map(|element| whole(numbers(element)[0]));
            return Ok(sizes.collect::<Option<_>>().map(Self::Size));
        }
        if is_same(tensors) {
            return Ok(Some(Self::Same(first.clone())));
        }
        let lists: Vec<_> = tensors.iter().map(numbers).collect();
        if lists.iter().all(|list| list.iter().zip(0..).all(|(&it, at)| it == f64::from(at))) {
            return Ok(Some(Self::Range));
        }
        let (Some(&start), DType::I32) = (lists[0].first(), first.dtype()) else { return Ok(None) };
        let shift = |(list, tensor): (&Vec<f64>, &Tensor)| {
            let mut pairs = list.iter().zip(&lists[0]);
            let is_shifted = pairs.all(|(own, first)| own - list[0] == first - start);
            (tensor.shape() == first.shape() && is_shifted).then(|| whole(list[0]))?
        };
        let Some(shifts) = lists.iter().zip(tensors).map(shift).collect() else { return Ok(None) };
        Ok(Some(Self::Shifted(first - start as i32, shifts)))
    }
}

/// A constant as a key. Two are equal if their types and bytes are.
pub(super) struct Literal(pub Tensor);

impl PartialEq for Literal {
    fn eq(&self, other: &Self) -> bool {
        are_equal(&self.0, &other.0)
    }
}

impl Eq for Literal {}

impl Hash for Literal {
    /// Some of its bytes, since it may be a language model's weights.
    fn hash<H: Hasher>(&self, state: &mut H) {
        let bytes = bytes(&self.0);
        internal::type_of(&self.0).hash(state);
        bytes.chunks(64).step_by(bytes.len() / 1024 + 1).for_each(|part| part.hash(state));
    }
}

fn bytes(tensor: &Tensor) -> &[u8] {
    internal::bytes(tensor).unwrap_or(&[])
}

pub(super) fn are_equal(a: &Tensor, b: &Tensor) -> bool {
    internal::type_of(a) == internal::type_of(b)
        && (std::ptr::eq(bytes(a), bytes(b)) || bytes(a) == bytes(b))
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::F64).to_vec()
}

fn whole(number: f64) -> Option<u64> {
    (f64::from(number as i32) == number && number.is_sign_positive()).then_some(number as u64)
}

/// The one value that a tensor holds everywhere.
fn only_element(tensor: &Tensor) -> Result<Option<Tensor>> {
    let (ty, bytes) = (internal::type_of(tensor), bytes(tensor));
    let unit = if ty.is_packed() { ty.row_bytes() } else { ty.dtype.bits() / 8 };
    if bytes.is_empty() || bytes.chunks(unit).any(|other| other != &bytes[..unit]) {
        return Ok(None);
    }
    let first = Buffer::copy_of(&bytes[..unit])?;
    if !ty.is_packed() {
        return Ok(Some(internal::from_buffer(Type { shape: Shape::SCALAR, ..ty }, first)));
    }
    let row = internal::from_buffer(Type::new(ty.dtype, &[ty.shape.columns()])?, first);
    Ok(only_element(&row.cast(DType::F32))?.map(|element| element.cast(ty.dtype)))
}
