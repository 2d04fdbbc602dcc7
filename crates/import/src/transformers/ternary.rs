//! From transformers' packing of ternary weights to bitgrad's, without widening them.

use bitgrad_autograd::{DType, Result, Tensor, internal};
use bitgrad_cpu::Buffer;
use bitgrad_ir::Type;

/// The codes in one byte.
const FIELDS: usize = 4;

/// Turns `[outputs / 4, inputs]` bytes into `[outputs, inputs]` codes, or `None` if a field is no code.
///
/// With `R = outputs / 4`, field `i` of the byte `(r, c)` is one more than the weight from input `c`
/// to output `i * R + r`.
pub(super) fn repack(bytes: &[u8], inputs: usize) -> Result<Option<Tensor>> {
    if bytes.iter().fold(0, |threes, byte| threes | byte & byte >> 1) & 0x55 != 0 {
        return Ok(None);
    }
    let ty = Type::new(DType::Ternary, &[FIELDS * bytes.len() / inputs, inputs])?;
    let mut codes = Buffer::zeroed(ty.bytes())?;
    let rows = (0..FIELDS).flat_map(|field| bytes.chunks(inputs).map(move |row| (field, row)));
    for (to, (field, row)) in codes.chunks_exact_mut(ty.row_bytes()).zip(rows) {
        let joined = |four: [u8; FIELDS]| {
            let codes = ((u32::from_le_bytes(four) >> (2 * field) & 0x0303_0303) + 0x0303_0303)
                & 0x0303_0303;
            (codes | codes >> 6 | codes >> 12 | codes >> 18) as u8
        };
        let (whole, rest) = row.as_chunks();
        to.iter_mut().zip(whole).for_each(|(to, &four)| *to = joined(four));
        if !rest.is_empty() {
            // The spare fields stand for 0.
            let mut four = [0x55; FIELDS];
            four[..rest.len()].copy_from_slice(rest);
            to[whole.len()] = joined(four);
        }
    }
    Ok(Some(internal::from_buffer(ty, codes)))
}

#[cfg(test)]
mod tests {
    use super::repack;

    #[test]
    fn each_field_lands_at_its_input_and_output() {
        for (quarter, inputs) in [(1, 1), (3, 5), (16, 64), (21, 70), (40, 129)] {
            let code = |output: usize, input: usize| (output * output + 5 * input + output / 7) % 3;
            let byte = |at: usize| {
                let field = |i: usize| code(i * quarter + at / inputs, at % inputs) << (2 * i);
                (0..4).map(field).sum::<usize>() as u8
            };
            let bytes: Vec<u8> = (0..quarter * inputs).map(byte).collect();
            let wanted =
                (0..4 * quarter).flat_map(|r| (0..inputs).map(move |c| code(r, c) as i32 - 1));
            let codes = repack(&bytes, inputs).unwrap().unwrap();
            assert_eq!(codes.to_vec::<i32>(), wanted.collect::<Vec<_>>());
        }
        assert!(repack(&[0b0011_0000], 1).unwrap().is_none());
    }
}
