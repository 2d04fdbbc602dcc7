//! Weights in a kernel's own layout: packed once if they are constant, and otherwise in every run.

use crate::scratch::Carver;
use crate::{Buffer, Cpu, Fault, SharedBuffer};

/// Packs the weights into the first slice. The second is scratch for all threads.
pub(super) type Pack<'a> = dyn Fn(Cpu, &[u32], &mut [u8], &mut [u8]) + 'a;

pub(super) struct PackedWeights {
    bytes: usize,
    /// What packing needs on each thread.
    thread_bytes: usize,
    constant: Option<SharedBuffer>,
}

impl PackedWeights {
    /// Constant weights are packed here, on one thread.
    pub fn new(
        cpu: Cpu,
        [bytes, thread_bytes]: [usize; 2],
        constant: Option<&[u32]>,
        pack: &Pack,
    ) -> Result<Self, Fault> {
        let Some(weights) = constant else {
            return Ok(Self { bytes, thread_bytes, constant: None });
        };
        let (cpu, mut packed) = (cpu.with_threads(1), Buffer::zeroed(bytes)?);
        pack(
            cpu,
            weights,
            &mut packed,
            &mut Buffer::zeroed(cpu.scratch_for_threads(thread_bytes))?,
        );
        Ok(Self { bytes: 0, thread_bytes: 0, constant: Some(packed.shared()) })
    }

    /// For [`PackedWeights::get`], which then leaves each thread `own` bytes.
    pub fn scratch_bytes(&self, cpu: Cpu, own: usize) -> usize {
        Carver::measure(|carver| carver.take::<u8>(self.bytes))
            .saturating_add(cpu.scratch_for_threads(own.max(self.thread_bytes)))
    }

    /// The packed weights, and the rest of the scratch. Constant `weights` are not read.
    pub fn get<'a>(
        &'a self,
        cpu: Cpu,
        weights: &[u32],
        scratch: &'a mut [u8],
        pack: &Pack,
    ) -> (&'a [u8], &'a mut [u8]) {
        if let Some(packed) = &self.constant {
            return (packed, scratch);
        }
        let mut carver = Carver::new(scratch);
        let (packed, scratch) = (carver.take(self.bytes), carver.rest());
        pack(cpu, weights, packed, scratch);
        (packed, scratch)
    }
}
