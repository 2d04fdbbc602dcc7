//! From transformers' packing of ternary weights to bitgrad's, without widening them.

use bitgrad_autograd::{DType, Result, Tensor, internal};
use bitgrad_cpu::Buffer;
use bitgrad_ir::Type;

/// The codes in one word of a `Ternary` row.
const WORD_CODES: usize = 16;
/// The columns that are moved together, so that the rows that they become stay in the cache.
const STRIP: usize = 64;

/// Turns `[outputs / 4, inputs]` bytes into `[inputs, outputs]` codes, or `None` if a field is no code.
///
/// With `R = outputs / 4`, field `i` of the byte `(r, c)` is one more than the weight from input `c`
/// to output `i * R + r`.
pub(super) fn repack(bytes: &[u8], inputs: usize) -> Result<Option<Tensor>> {
    if bytes.iter().fold(0, |threes, byte| threes | byte & byte >> 1) & 0x55 != 0 {
        return Ok(None);
    }
    let quarter = bytes.len() / inputs;
    let ty = Type::new(DType::Ternary, &[inputs, 4 * quarter])?;
    let (mut codes, row_words) = (Buffer::zeroed(ty.bytes())?, ty.row_bytes() / size_of::<u32>());
    let words: &mut [[u8; 4]] = codes.as_chunks_mut().0;
    for (first_input, rows) in (0..).step_by(STRIP).zip(words.chunks_mut(STRIP * row_words)) {
        let strip = first_input..inputs.min(first_input + STRIP);
        for (first_row, block) in (0..).step_by(WORD_CODES).zip(bytes.chunks(WORD_CODES * inputs)) {
            for field in 0..4 {
                let mut gathered = [0u32; STRIP];
                for (row, bytes) in block.chunks_exact(inputs).enumerate() {
                    for (word, byte) in gathered.iter_mut().zip(&bytes[strip.clone()]) {
                        *word |= (u32::from(byte >> (2 * field)).wrapping_sub(1) & 3) << (2 * row);
                    }
                }
                let output = field * quarter + first_row;
                let (start, shift) = (output / WORD_CODES, 2 * (output % WORD_CODES));
                for (row, &word) in rows.chunks_exact_mut(row_words).zip(&gathered) {
                    let moved = u64::from(word) << shift;
                    for (to, half) in
                        row[start..].iter_mut().zip([moved as u32, (moved >> 32) as u32])
                    {
                        *to = (u32::from_le_bytes(*to) | half).to_le_bytes();
                    }
                }
            }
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
                (0..inputs).flat_map(|c| (0..4 * quarter).map(move |r| code(r, c) as i32 - 1));
            let codes = repack(&bytes, inputs).unwrap().unwrap();
            assert_eq!(codes.to_vec::<i32>(), wanted.collect::<Vec<_>>());
        }
        assert!(repack(&[0b0011_0000], 1).unwrap().is_none());
    }
}
