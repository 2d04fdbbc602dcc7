//! What every implementation of an op looks like to the rest of the crate.

use alloc::boxed::Box;

use bitgrad_ir::{Op, Type};

use crate::{Cpu, Encoded, Executable, Fault};

/// An op that has passed its shape rule, and what is known of it before it runs.
pub(crate) struct Request<'a> {
    pub cpu: Cpu,
    pub op: &'a Op,
    pub operands: &'a [Type],
    pub results: &'a [Type],
    /// One per operand: its bytes, if they are the same in every run.
    pub constants: &'a [Option<&'a [u8]>],
    /// The form of a product's second factor, if that is not its type's own.
    pub encoded: Option<Encoded>,
    /// One per operand: the result, of the same type, in whose buffer it arrives. Only the inputs of
    /// a program have one.
    pub in_place: &'a [Option<usize>],
}

/// A family's answer to a [`Request`]: `None` leaves the op to the next family.
pub(crate) type Choice = Result<Option<Box<dyn Routine>>, Fault>;

/// One op, prepared for its shapes.
pub(crate) trait Routine: Send + Sync {
    /// What summaries and profiles call it, instruction set first: "avx2 packed table".
    fn name(&self) -> &'static str;

    /// The scratch that `run` needs, for all threads together.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// What `run` allocates and frees again. Only the reference may.
    fn heap_bytes(&self) -> u64 {
        0
    }

    /// One step, if it is a scan.
    fn body(&self) -> Option<&Executable> {
        None
    }

    /// Writes every byte of the results, and allocates nothing. The caller has checked all lengths
    /// and alignments against the request. Scratch, and results not in place, hold garbage.
    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault>;
}
