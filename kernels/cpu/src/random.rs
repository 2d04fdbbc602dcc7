//! Uniform random numbers, many counters at a time.

use alloc::boxed::Box;

use bitgrad_ir::Op;
use bytemuck::{cast_slice_mut, pod_read_unaligned};

use crate::parallel::TASK_ELEMENTS;
use crate::routine::{Choice, Request, Routine};
use crate::scalar::philox;
use crate::simd::{Lanes, Vectorized, name_on};
use crate::{Cpu, Fault};

pub(crate) fn choose(request: &Request) -> Choice {
    let Op::Random { stream, .. } = *request.op else { return Ok(None) };
    Ok(Some(Box::new(Random { cpu: request.cpu, stream })))
}

struct Random {
    cpu: Cpu,
    stream: u32,
}

struct Draw<'a> {
    key: [u32; 4],
    stream: u32,
    first_block: u32,
    values: &'a mut [f32],
}

impl Vectorized for Draw<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { key, stream, first_block, values } = self;
        let (blocks, rest) = values.as_chunks_mut();
        for (block, values) in blocks.iter_mut().enumerate() {
            *values = philox::uniform(key, stream, first_block.wrapping_add(block as u32));
        }
        let last = philox::uniform(key, stream, first_block.wrapping_add(blocks.len() as u32));
        rest.copy_from_slice(&last[..rest.len()]);
    }
}

impl Routine for Random {
    fn name(&self) -> &'static str {
        name_on!(self.cpu, "random")
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        _: &mut [u8],
    ) -> Result<(), Fault> {
        let (key, values) = (pod_read_unaligned(operands[0]), cast_slice_mut(results[0]));
        uniform(self.cpu, key, self.stream, values, &|_| {});
        Ok(())
    }
}

/// Fills `values` as `Op::Random` does, and calls `then` on each part while it is in the cache.
pub(crate) fn uniform(
    cpu: Cpu,
    key: [u32; 4],
    stream: u32,
    values: &mut [f32],
    then: &(dyn Fn(&mut [f32]) + Sync),
) {
    cpu.for_elements(4 * values.len()).for_chunks(values, TASK_ELEMENTS, &|start, values| {
        cpu.vectorized(Draw { key, stream, first_block: (start / 4) as u32, values });
        then(values);
    });
}
