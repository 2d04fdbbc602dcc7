//! Launches whose buffers are offsets from a few base addresses, which each run supplies.

use bitgrad_ir::{ALIGNMENT, Enumeration, Error, ErrorKind, Requirement, Result};

use crate::dependencies::Access;
use crate::driver::{Address, Call, Extent, Function};
use crate::launch::Argument;
use crate::{Gpu, Launch, Memory, Slot};

/// `Slot::Fault` is three words.
pub(crate) const FAULT_BYTES: usize = 12;

/// The codes of faults: an index out of range, and then each of `Requirement::ALL`.
pub(crate) const BAD_INDEX: usize = 1;
pub(crate) const FIRST_REQUIREMENT: usize = 2;

/// Host inputs up to this size travel together.
const SMALL_BYTES: usize = 1024;

/// Bytes that an op or plan reads.
#[derive(Clone, Copy, Debug)]
pub enum Input<'a> {
    /// They are uploaded for this run.
    Host(&'a [u8]),
    /// They are on the GPU that runs.
    Device(&'a Memory),
}

/// Where a result goes.
#[derive(Debug)]
pub enum Output<'a> {
    /// The run waits for it. All such results and the faults come back in one copy.
    Host(&'a mut [u8]),
    /// It stays on the GPU that runs.
    Device(&'a mut Memory),
}

/// A range of bytes behind one of a run's base addresses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    pub base: usize,
    pub offset: usize,
    pub bytes: usize,
}

/// A launch whose kernel is loaded, and whose buffers have their places.
#[derive(Debug)]
pub(crate) struct LoadedLaunch {
    /// Without its addresses.
    call: Call,
    /// For each of the call's extents: the word of the arguments that points at it, and its place.
    pointers: Vec<(usize, Location)>,
}

impl LoadedLaunch {
    pub fn new(launch: &Launch, function: Function, locate: impl Fn(Slot) -> Location) -> Self {
        let (mut words, mut extents, mut pointers) = (Vec::new(), Vec::new(), Vec::new());
        for &argument in &launch.arguments {
            if let Argument::Buffer { slot, writable } = argument {
                let location = locate(slot);
                pointers.push((words.len().div_ceil(2), location));
                extents.push(Extent { address: 0, bytes: location.bytes, writable });
            }
            match argument {
                Argument::Buffer { .. } | Argument::Null => {
                    words.resize(words.len().next_multiple_of(2) + 2, 0)
                }
                Argument::Number(number) => words.push(number),
            }
        }
        let join = |pair: &[u32]| pair.iter().rfold(0, |wide, &word| wide << 32 | u64::from(word));
        let narrow = |size: usize| u32::try_from(size).expect("sizes were checked");
        let call = Call {
            name: launch.source.name,
            function,
            grid: launch.grid.map(narrow),
            threads: narrow(launch.source.threads),
            shared_bytes: narrow(launch.shared_bytes),
            arguments: words.chunks(2).map(join).collect(),
            extents,
        };
        Self { call, pointers }
    }

    pub fn call(&self, bases: &[Address]) -> Call {
        let mut call = self.call.clone();
        for (&(word, location), extent) in self.pointers.iter().zip(&mut call.extents) {
            extent.address = bases[location.base] + location.offset as Address;
            call.arguments[word] = extent.address;
        }
        call
    }

    pub fn accesses(&self) -> Vec<Access> {
        let buffers = self.pointers.iter().zip(&self.call.extents);
        buffers.map(|(&(_, location), extent)| (location, extent.writable)).collect()
    }

    pub fn moves_between(&self, old: &[Address], new: &[Address]) -> bool {
        self.pointers.iter().any(|(_, location)| old[location.base] != new[location.base])
    }
}

/// The buffers of one run.
pub(crate) struct Bindings {
    /// The inputs, the outputs, and then the faults.
    pub bases: Vec<Address>,
    /// The faults, and then the host's outputs.
    report: Memory,
    faults: usize,
    /// With exact allocations, the host's outputs are here instead.
    downloads: Vec<Memory>,
    held: Vec<Memory>,
}

/// The offset of `bytes` more behind `end`, which moves past them.
pub(crate) fn place(end: &mut usize, bytes: usize) -> usize {
    let offset = end.next_multiple_of(ALIGNMENT);
    *end = offset + bytes;
    offset
}

impl Bindings {
    /// Checks the buffers against `sizes`, which lists inputs and then outputs, and uploads.
    pub fn new(
        gpu: &'static Gpu,
        sizes: &[usize],
        inputs: &[Input],
        outputs: &[Output],
        faults: usize,
    ) -> Result<Self> {
        let on_device = |memory: &Memory| Some(memory.bytes()).filter(|_| memory.gpu() == gpu);
        let input_sizes = inputs.iter().map(|input| match input {
            Input::Host(bytes) => Some(bytes.len()),
            Input::Device(memory) => on_device(memory),
        });
        let output_sizes = outputs.iter().map(|output| match output {
            Output::Host(bytes) => Some(bytes.len()),
            Output::Device(memory) => on_device(memory),
        });
        if !input_sizes.chain(output_sizes).eq(sizes.iter().copied().map(Some)) {
            return Err(Error::new(
                ErrorKind::Device,
                "a buffer does not fit its type, or is on another GPU",
            ));
        }

        let is_small = |bytes: &[u8]| bytes.len() <= SMALL_BYTES && !gpu.is_exact;
        let mut small = Vec::new();
        for input in inputs {
            if let Input::Host(bytes) = input
                && is_small(bytes)
            {
                small.resize(small.len().next_multiple_of(ALIGNMENT), 0);
                small.extend_from_slice(bytes);
            }
        }
        let (mut uploads, mut end) = (vec![gpu.upload(&small)?], 0);
        let mut bases = Vec::with_capacity(sizes.len() + 3);
        for input in inputs {
            bases.push(match input {
                Input::Device(memory) => memory.address(),
                Input::Host(bytes) if is_small(bytes) => {
                    uploads[0].address() + place(&mut end, bytes.len()) as Address
                }
                Input::Host(bytes) => {
                    uploads.push(gpu.upload(bytes)?);
                    uploads[uploads.len() - 1].address()
                }
            });
        }

        let mut end = faults * FAULT_BYTES;
        let offsets: Vec<_> = outputs
            .iter()
            .map(|output| match output {
                Output::Host(bytes) if !gpu.is_exact => place(&mut end, bytes.len()),
                Output::Host(_) | Output::Device(_) => 0,
            })
            .collect();
        let (report, mut downloads) = (gpu.allocate(end)?, Vec::new());
        for (output, offset) in outputs.iter().zip(offsets) {
            bases.push(match output {
                Output::Host(bytes) if gpu.is_exact => {
                    downloads.push(gpu.allocate(bytes.len())?);
                    downloads[downloads.len() - 1].address()
                }
                Output::Host(_) => report.address() + offset as Address,
                Output::Device(memory) => memory.address(),
            });
        }
        bases.push(report.address());
        Ok(Self { bases, report, faults, downloads, held: uploads })
    }

    /// Makes this the next base.
    pub fn bind(&mut self, memory: Memory) {
        self.bases.push(memory.address());
        self.held.push(memory);
    }

    /// Fills the host's outputs, and returns the first fault and its number. With neither to wait
    /// for, the GPU goes on by itself.
    pub fn finish(self, outputs: &mut [Output]) -> Result<Option<(usize, Error)>> {
        let mut report = vec![0; self.report.bytes()];
        self.report.read(&mut report)?;
        let mut end = self.faults * FAULT_BYTES;
        let mut faults = report[..end].chunks(FAULT_BYTES).enumerate();
        let mut downloads = self.downloads.iter();
        for output in outputs {
            let Output::Host(bytes) = output else { continue };
            match downloads.next() {
                Some(memory) => memory.read(bytes)?,
                None => {
                    bytes.copy_from_slice(&report[place(&mut end, bytes.len())..][..bytes.len()])
                }
            }
        }
        Ok(faults.find_map(|(number, fault)| {
            let [code, index, size] =
                [0, 1, 2].map(|word| i32::from_le_bytes(fault.as_chunks().0[word]));
            let message = match code as usize {
                0 => return None,
                BAD_INDEX => format!("the label or index {index} is out of the range 0..{size}"),
                code => Requirement::ALL[code - FIRST_REQUIREMENT].message().into(),
            };
            Some((number, Error::new(ErrorKind::OutOfRange, message)))
        }))
    }
}
