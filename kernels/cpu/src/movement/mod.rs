//! Ops that move elements about without looking at them.

mod indexed;
mod transfer;

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;

use bitgrad_ir::{MAX_RANK, Op, Shape, Type};

use self::transfer::{Transfer, View};
use crate::elements::{self, Run, row_pitch};
use crate::routine::{Choice, Request, Routine};
use crate::{Cpu, Fault};

pub(crate) fn choose(request: &Request) -> Choice {
    let (x, result) = (&request.operands[0], &request.results[0]);
    let (source, target, bits) = (View::of(x), View::of(result), result.dtype.bits());
    let transfer =
        |operand, sizes: &[usize], from, to| Transfer::new(operand, bits, sizes, from, to);
    let transfers = match *request.op {
        Op::Gather { .. } | Op::ScatterAdd { .. } => return indexed::choose(request),
        Op::Reshape(_) if request.op.is_view_of(x) => {
            let whole = View { first: 0, steps: [1; MAX_RANK] };
            vec![Transfer::new(0, 8, &[x.bytes()], whole, whole)]
        }
        Op::Reshape(_) => return Ok(Some(Box::new(Repack { from: *x, to: *result }))),
        Op::Permute(ref order) => vec![transfer(0, &result.shape, source.permuted(order), target)],
        Op::Slice { axis, start, step, .. } => {
            vec![transfer(0, &result.shape, source.sliced(axis, start, step), target)]
        }
        Op::Pad { axis, start, step, size } => {
            // A contiguous operand leaves two margins. Any other is laid over the fill.
            let margins =
                if step == 1 { [0..start, start + x.shape[axis]..size] } else { [0..size, 0..0] };
            let mut transfers = vec![];
            for margin in margins.into_iter().filter(|margin| !margin.is_empty()) {
                let sizes: Shape = result.shape.with(axis, margin.len())?;
                let (fill, to) = (View::default(), target.sliced(axis, margin.start, 1));
                transfers.push(transfer(1, &sizes, fill, to));
            }
            transfers.push(transfer(0, &x.shape, source, target.sliced(axis, start, step)));
            transfers
        }
        Op::Concat(axis) => {
            let mut end = 0;
            let place = |(operand, part): (usize, &Type)| {
                let to = target.sliced(axis, end, 1);
                end += part.shape[axis];
                Transfer::new(operand, bits, &part.shape, View::of(part), to)
            };
            request.operands.iter().enumerate().map(place).collect()
        }
        _ => return Ok(None),
    };
    Ok(Some(Box::new(Movement { cpu: request.cpu, transfers, result: *result })))
}

/// Bits are written into words as they stand, so a result's spare ones must be cleared first.
fn clear_spare_bits(ty: &Type, bytes: &mut [u8]) {
    if row_pitch(ty) != ty.shape.columns() {
        bytes.fill(0);
    }
}

struct Movement {
    cpu: Cpu,
    /// Together they cover the result.
    transfers: Vec<Transfer>,
    result: Type,
}

impl Routine for Movement {
    fn name(&self) -> &'static str {
        "portable copy"
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        _: &mut [u8],
    ) -> Result<(), Fault> {
        clear_spare_bits(&self.result, results[0]);
        for transfer in &self.transfers {
            // SAFETY: the buffers fit the types, and the shape rule keeps the views within them.
            unsafe { transfer.run(self.cpu, operands, results[0]) };
        }
        Ok(())
    }
}

/// Reshapes packed rows whose ends do not fall on whole words.
struct Repack {
    from: Type,
    to: Type,
}

impl Routine for Repack {
    fn name(&self) -> &'static str {
        "portable copy of bits"
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        _: &mut [u8],
    ) -> Result<(), Fault> {
        clear_spare_bits(&self.to, results[0]);
        let mut from = Cursor::new(&self.from, operands[0].as_ptr().cast_mut());
        let mut to = Cursor::new(&self.to, results[0].as_mut_ptr());
        let mut left = self.to.shape.elements();
        while left > 0 {
            let len = from.left_in_row.min(to.left_in_row);
            // SAFETY: both values have `left` elements to go, and `len` of them in this row.
            unsafe { elements::copy(self.to.dtype.bits(), from.take(len), to.take(len), len) };
            left -= len;
        }
        Ok(())
    }
}

/// Goes through the elements of a packed value.
struct Cursor {
    next: Run,
    left_in_row: usize,
    columns: usize,
    spare: usize,
}

impl Cursor {
    fn new(ty: &Type, buffer: *mut u8) -> Self {
        let columns = ty.shape.columns();
        Self {
            next: Run::dense(buffer, 0),
            left_in_row: columns,
            columns,
            spare: row_pitch(ty) - columns,
        }
    }

    fn take(&mut self, len: usize) -> Run {
        let run = self.next;
        self.next.first += len;
        self.left_in_row -= len;
        if self.left_in_row == 0 {
            self.next.first += self.spare;
            self.left_in_row = self.columns;
        }
        run
    }
}
