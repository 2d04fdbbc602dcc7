//! A product whose sums all go through its epilogue, as a routine.

use alloc::boxed::Box;

use crate::Fault;
use crate::map::{BoundEpilogue, Epilogue};
use crate::routine::Routine;

/// A kernel that makes its sums a tile at a time.
pub(super) trait Tiled: Send + Sync + 'static {
    /// As [`Routine::name`].
    fn name(&self) -> &'static str;

    /// For all threads together, with what the epilogue needs on each.
    fn scratch_bytes(&self) -> usize;

    /// Hands each sum to the epilogue once. It comes freshly bound, so the tiles are all that it gets.
    fn run(&self, factors: [&[u8]; 2], epilogue: BoundEpilogue, scratch: &mut [u8]);
}

pub(super) fn routine(kernel: impl Tiled, epilogue: Epilogue) -> Box<dyn Routine> {
    Box::new(WithEpilogue { kernel, epilogue })
}

struct WithEpilogue<K> {
    kernel: K,
    epilogue: Epilogue,
}

impl<K: Tiled> Routine for WithEpilogue<K> {
    fn name(&self) -> &'static str {
        self.kernel.name()
    }

    fn scratch_bytes(&self) -> usize {
        self.kernel.scratch_bytes()
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        self.kernel.run([operands[0], operands[1]], self.epilogue.bind(operands, results), scratch);
        Ok(())
    }
}
