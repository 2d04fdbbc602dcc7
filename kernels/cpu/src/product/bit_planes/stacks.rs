//! Turns a factor into the operands of the binary products.
//!
//! A stack of several planes is a matrix of bits that many times as deep. Within each tap, the
//! planes take turns by *blocks* of 32 channels, of which the last may be shorter:
//!
//! ```text
//! channels   0..32     0..32     32..64    32..64    64..70  64..70
//!          [ plane 0 | plane 1 | plane 0 | plane 1 | pl. 0 | pl. 1 ]
//! ```

use alloc::vec::Vec;
use core::ops::Range;

use bitgrad_ir::{DType, WORD_BITS};
use bytemuck::cast_slice;

use super::decomposition::Stack;
use super::extract::Codes;
use super::task_rows;
use crate::Cpu;
use crate::product::binary::{merge, transpose, words_of};
use crate::product::vectorized;

/// The shape of a factor in its GEMM.
#[derive(Clone, Copy)]
pub(super) enum Factor {
    Left { rows: usize },
    Right { taps: usize, columns: usize },
}

/// All stacks of one factor, one behind another in a buffer of words.
pub(super) struct Stacks {
    dtype: DType,
    factor: Factor,
    channels: usize,
    /// Whether the codes are stored transposed, which only those of a matmul can be.
    is_transposed: bool,
    /// `None` for a stack that the factor already is.
    stacks: Vec<(Stack, Option<Range<usize>>)>,
    /// Where the buffer holds a plane on its way into a stack.
    staging: Range<usize>,
}

impl Stacks {
    pub fn new(
        dtype: DType,
        factor: Factor,
        channels: usize,
        is_transposed: bool,
        stacks: Vec<Stack>,
    ) -> Self {
        let words = |planes: usize| match factor {
            Factor::Left { rows } => rows * (planes * channels).div_ceil(WORD_BITS),
            Factor::Right { taps, columns } => {
                taps * planes * channels * columns.div_ceil(WORD_BITS)
            }
        };
        let staged = match (is_transposed, factor) {
            (true, Factor::Left { rows }) => channels * rows.div_ceil(WORD_BITS),
            (true, Factor::Right { columns, .. }) => columns * channels.div_ceil(WORD_BITS),
            _ if stacks.iter().any(|stack| stack.len() > 1) => words(1),
            _ => 0,
        };
        let mut end = 0;
        let place = |stack: Stack| {
            let is_given = !is_transposed && stack.len() == 1 && stack[0].is_all_of(dtype);
            let start = end;
            end += if is_given { 0 } else { words(stack.len()) };
            (stack, (!is_given).then_some(start..end))
        };
        let stacks = stacks.into_iter().map(place).collect();
        Self { dtype, factor, channels, is_transposed, stacks, staging: end..end + staged }
    }

    pub fn buffer_words(&self) -> usize {
        self.staging.end
    }

    pub fn planes(&self, stack: usize) -> usize {
        self.stacks[stack].0.len()
    }

    /// One stack, from the factor and the buffer that [`Stacks::split`] has filled.
    pub fn get<'a>(&self, stack: usize, codes: &'a [u8], buffer: &'a [u32]) -> &'a [u32] {
        self.stacks[stack].1.clone().map_or_else(|| cast_slice(codes), |words| &buffer[words])
    }

    pub fn split(&self, cpu: Cpu, bytes: &[u8], buffer: &mut [u32]) {
        let (rows, columns) = match self.factor {
            Factor::Left { rows } => (rows, self.channels),
            Factor::Right { taps, columns } => (taps * self.channels, columns),
        };
        let (rows, columns) = if self.is_transposed { (columns, rows) } else { (rows, columns) };
        let codes = Codes { dtype: self.dtype, columns, row_bytes: bytes.len() / rows, bytes };
        let (buffer, staging) = buffer.split_at_mut(self.staging.start);
        for (planes, words) in &self.stacks {
            let Some(words) = words else { continue };
            let stack = &mut buffer[words.clone()];
            if let ([plane], false) = (&planes[..], self.is_transposed) {
                codes.extract(cpu, *plane, stack);
                continue;
            }
            // Short blocks are merged into words that they share.
            if !self.channels.is_multiple_of(WORD_BITS) {
                stack.fill(0);
            }
            for (index, &plane) in planes.iter().enumerate() {
                let bits = if plane.is_all_of(self.dtype) {
                    cast_slice(bytes)
                } else {
                    codes.extract(cpu, plane, staging);
                    &*staging
                };
                let turn = Turn { index, planes: planes.len(), channels: self.channels };
                match (self.factor, self.is_transposed) {
                    (Factor::Left { .. }, false) => turn.join_left(cpu, bits, stack),
                    (Factor::Right { .. }, false) => turn.join_right(&codes, bits, stack),
                    (factor, true) => turn.join_transposed(cpu, factor, &codes, bits, stack),
                }
            }
        }
    }
}

/// One plane's share of a stack.
#[derive(Clone, Copy)]
struct Turn {
    index: usize,
    planes: usize,
    channels: usize,
}

impl Turn {
    /// Where a block of `len` channels starts along the stack's depth.
    fn depth(self, first_channel: usize, len: usize) -> usize {
        first_channel * self.planes + self.index * len
    }

    fn left_words(self) -> usize {
        (self.planes * self.channels).div_ceil(WORD_BITS)
    }

    fn put_left(self, row: &mut [u32], (first_channel, len): (usize, usize), word: u32) {
        let depth = self.depth(first_channel, len);
        if len == WORD_BITS { row[depth / WORD_BITS] = word } else { merge(row, depth, len, word) }
    }

    fn join_left(self, cpu: Cpu, bits: &[u32], stack: &mut [u32]) {
        let (from_words, to_words) = (self.channels.div_ceil(WORD_BITS), self.left_words());
        cpu.for_chunks(stack, task_rows(self.channels) * to_words, &|start, stack| {
            let bits = &bits[start / to_words * from_words..];
            if self.channels.is_multiple_of(WORD_BITS) {
                let turns = stack.chunks_exact_mut(self.planes);
                return turns.zip(bits).for_each(|(words, &word)| words[self.index] = word);
            }
            for (row, bits) in stack.chunks_exact_mut(to_words).zip(bits.chunks(from_words)) {
                words_of(self.channels)
                    .zip(bits)
                    .for_each(|(at, &word)| self.put_left(row, at, word));
            }
        });
    }

    fn join_right(self, codes: &Codes, bits: &[u32], stack: &mut [u32]) {
        let (words, tap_words) = (codes.row_words(), self.channels * codes.row_words());
        for (to, from) in stack.chunks_mut(self.planes * tap_words).zip(bits.chunks(tap_words)) {
            for (first, len) in words_of(self.channels) {
                to[self.depth(first, len) * words..][..len * words]
                    .copy_from_slice(&from[first * words..][..len * words]);
            }
        }
    }

    /// By squares of 32 by 32 bits.
    fn join_transposed(
        self,
        cpu: Cpu,
        factor: Factor,
        codes: &Codes,
        bits: &[u32],
        stack: &mut [u32],
    ) {
        let (from_words, right_words) = (codes.row_words(), codes.rows().div_ceil(WORD_BITS));
        for rows @ (first_row, height) in words_of(codes.rows()) {
            for (first_column, width) in words_of(codes.columns) {
                let mut square = [0; WORD_BITS];
                for (row, word) in (first_row..).zip(&mut square[..height]) {
                    *word = bits[row * from_words + first_column / WORD_BITS];
                }
                vectorized(
                    cpu,
                    #[inline(always)]
                    || square = transpose(square),
                );
                let square = square[..width].iter().copied();
                if let Factor::Left { .. } = factor {
                    let to = stack.chunks_exact_mut(self.left_words()).skip(first_column);
                    to.zip(square).for_each(|(row, word)| self.put_left(row, rows, word));
                } else {
                    let to =
                        stack.chunks_exact_mut(right_words).skip(self.depth(first_column, width));
                    to.zip(square).for_each(|(row, word)| row[first_row / WORD_BITS] = word);
                }
            }
        }
    }
}
