//! Reads a description of version 1, which has fixed fields, and no open size but the batch's.

use alloc::string::String;
use alloc::vec::Vec;

use super::wire::{Reader, Wire, take_list};
use super::{Description, Input, Layer, Operator, Product, Size, Term};
use crate::Error;

pub(super) fn take(input: &mut Reader) -> Result<Description, Error> {
    let mut description = Description {
        fixed_batch: Wire::take(input)?,
        metadata: Wire::take(input)?,
        inputs: take_list(input, take_input)?,
        constants: Wire::take(input)?,
        nodes: Wire::take(input)?,
        outputs: Wire::take(input)?,
        layers: take_list(input, take_layer)?,
        ..Description::default()
    };
    // An odd size is a multiple of the batch size.
    for size in description.nodes.iter_mut().flat_map(|node| &mut node.attributes) {
        *size = match *size {
            Size::Fixed(_) => continue,
            Size::Open(1) => Size::BATCH,
            Size::Open(each) => {
                input.memory.spend(2 * size_of::<Term>() as u64)?;
                let (left, right) = (Size::BATCH, Size::Fixed(each));
                description.terms.push(Term { operator: Operator::Multiply, left, right });
                Size::Open(description.terms.len())
            }
        };
    }
    Ok(description)
}

fn take_shape(input: &mut Reader) -> Result<Vec<Size>, Error> {
    take_list(input, |input| usize::take(input).map(Size::Fixed))
}

fn take_input(input: &mut Reader) -> Result<Input, Error> {
    Ok(Input { name: Wire::take(input)?, dtype: Wire::take(input)?, shape: take_shape(input)? })
}

fn take_layer(input: &mut Reader) -> Result<Layer, Error> {
    Ok(Layer {
        name: Wire::take(input)?,
        output: take_shape(input)?,
        parameters: Wire::take(input)?,
        trainable: Wire::take(input)?,
        products: take_list(input, take_product)?,
    })
}

fn take_product(input: &mut Reader) -> Result<Product, Error> {
    Ok(Product {
        input_bits: Wire::take(input)?,
        weight_bits: Wire::take(input)?,
        macs: Wire::take(input)?,
        repeats: Size::Fixed(1),
        remark: String::take(input)?,
    })
}
