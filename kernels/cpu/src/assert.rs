//! Assertions, which are the same on every instruction set.

use bitgrad_ir::Requirement;

use crate::Fault;
use crate::routine::Routine;

impl Routine for Requirement {
    fn name(&self) -> &'static str {
        "assert"
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        _: &mut [u8],
    ) -> Result<(), Fault> {
        results[0].fill(0);
        // Spare bits are 0.
        if operands[0].iter().all(|&bits| bits == 0) { Ok(()) } else { Err(Fault::Unmet(*self)) }
    }
}
