//! One op, specialised to its operand types, behind checks that make it safe to call.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use bitgrad_ir::{ALIGNMENT, HAS_SCANS, Op, Type, WORD_BITS};

use crate::reference::Reference;
use crate::routine::{Choice, Request, Routine};
use crate::{Buffer, Cpu, Encoded, Fault, Isa, TRAINS};

/// Asked in order. None of them sees `Isa::Reference`, an op with an empty operand or result, or
/// a program that uses `F64`.
#[rustfmt::skip]
const FAMILIES: &[fn(&Request) -> Choice] = &[
    crate::map::choose,
    crate::moments::choose,
    crate::movement::choose,
    crate::pool::choose,
    crate::product::choose,
    |request| if TRAINS { crate::random::choose(request) } else { Ok(None) },
    crate::reduce::choose,
    #[cfg(feature = "std")]
    crate::sort::choose,
];

/// For the programs that use `F64`. Small builds leave them to the reference.
const F64_FAMILIES: &[fn(&Request) -> Choice] = &[
    #[cfg(feature = "std")]
    crate::map::double::choose,
];

/// One op, specialised to its operand types.
pub struct Kernel {
    pub(crate) routine: Box<dyn Routine>,
    operands: Vec<Extent>,
    results: Vec<Extent>,
    scratch: Extent,
}

/// What a buffer must look like.
struct Extent {
    bytes: usize,
    alignment: usize,
}

impl Extent {
    const EMPTY: Self = Self { bytes: 0, alignment: 1 };

    fn of(ty: &Type) -> Self {
        let bits = if ty.is_packed() { WORD_BITS } else { ty.dtype.bits() };
        Self { bytes: ty.bytes(), alignment: bits / 8 }
    }

    fn fits(&self, buffer: &[u8]) -> bool {
        let aligned = buffer.is_empty() || buffer.as_ptr().addr() & (self.alignment - 1) == 0;
        buffer.len() == self.bytes && aligned
    }

    fn all_fit(extents: &[Self], buffers: &[impl AsRef<[u8]>]) -> bool {
        extents.len() == buffers.len()
            && extents.iter().zip(buffers).all(|(extent, buffer)| extent.fits(buffer.as_ref()))
    }
}

impl Kernel {
    /// Runs the shape rule and picks the implementation.
    ///
    /// `constants[i]` is `Some` when operand `i` will have these bytes in every run, so that
    /// weights are repacked once. The slice may be shorter than the operands, or empty. Results
    /// never depend on whether it was given.
    pub fn new(
        cpu: Cpu,
        op: &Op,
        operands: &[Type],
        constants: &[Option<&[u8]>],
    ) -> Result<Self, Fault> {
        Self::with_in_place(cpu, op, operands, constants, None, &vec![None; operands.len()])
    }

    /// `in_place` comes from [`bitgrad_ir::Plan::in_place_results`]. An operand that has one is passed to
    /// [`Kernel::run`] in that result's buffer, and its own is empty. `encoded` is for the second
    /// operand of a node that it [suits](Encoded::suits).
    pub(crate) fn with_in_place(
        cpu: Cpu,
        op: &Op,
        operands: &[Type],
        constants: &[Option<&[u8]>],
        encoded: Option<Encoded>,
        in_place: &[Option<usize>],
    ) -> Result<Self, Fault> {
        let results = op.infer(operands)?;
        let constants = if cpu.is_compact() { &[] } else { constants };
        let constants: Vec<_> =
            (0..operands.len()).map(|index| constants.get(index).copied().flatten()).collect();
        let mut pairs = operands.iter().zip(&constants);
        if !pairs.all(|(ty, bytes)| bytes.is_none_or(|bytes| Extent::of(ty).fits(bytes))) {
            return Err(Fault::BadBuffer);
        }
        let routine = choose(&Request {
            cpu,
            op,
            operands,
            results: &results,
            constants: &constants,
            encoded,
            in_place,
        })?;
        let mut kernel = Self::of(routine, operands, &results);
        for (extent, _) in kernel.operands.iter_mut().zip(in_place).filter(|(_, it)| it.is_some()) {
            *extent = Extent::EMPTY;
        }
        if let Some(encoded) = encoded {
            kernel.operands[1] = Extent { bytes: encoded.bytes(&operands[1]), alignment: 1 };
        }
        Ok(kernel)
    }

    /// Puts the checks around a routine that was made for these types.
    pub(crate) fn of(routine: Box<dyn Routine>, operands: &[Type], results: &[Type]) -> Self {
        let [operands, results] =
            [operands, results].map(|types| types.iter().map(Extent::of).collect());
        Self {
            scratch: Extent { bytes: routine.scratch_bytes(), alignment: ALIGNMENT },
            routine,
            operands,
            results,
        }
    }

    /// Which implementation runs, instruction set first: "avx2 packed table", or "reference".
    pub fn name(&self) -> &'static str {
        self.routine.name()
    }

    /// The least scratch that [`Kernel::run`] accepts.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    /// What [`Kernel::run`] allocates and frees again, estimated from above.
    pub fn heap_bytes(&self) -> u64 {
        self.routine.heap_bytes()
    }

    /// Writes every byte of the results. Only the reference allocates.
    ///
    /// Operands and results must have their type's length and natural alignment, and the scratch
    /// must start on a multiple of [`ALIGNMENT`]. Results and scratch may hold anything.
    pub fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let scratch = scratch.get_mut(..self.scratch.bytes).ok_or(Fault::BadBuffer)?;
        if Extent::all_fit(&self.operands, operands)
            && Extent::all_fit(&self.results, results)
            && self.scratch.fits(scratch)
        {
            self.routine.run(operands, results, scratch)
        } else {
            Err(Fault::BadBuffer)
        }
    }

    /// [`Kernel::run`], into new buffers.
    pub fn evaluate(&self, operands: &[&[u8]]) -> Result<Vec<Buffer>, Fault> {
        self.evaluate_in(operands, Buffer::zeroed)
    }

    /// [`Kernel::run`], with results and scratch from `allocate`.
    pub fn evaluate_in(
        &self,
        operands: &[&[u8]],
        allocate: impl Fn(usize) -> Result<Buffer, Fault>,
    ) -> Result<Vec<Buffer>, Fault> {
        let results = self.results.iter().map(|extent| allocate(extent.bytes));
        let mut results = results.collect::<Result<Vec<_>, _>>()?;
        let mut slices: Vec<&mut [u8]> = results.iter_mut().map(Buffer::as_mut).collect();
        self.run(operands, &mut slices, &mut allocate(self.scratch.bytes)?)?;
        Ok(results)
    }
}

fn choose(request: &Request) -> Result<Box<dyn Routine>, Fault> {
    match request.op {
        Op::AllReduce(peers) => return Ok(Box::new(peers.clone())),
        Op::Assert(requirement) => return Ok(Box::new(*requirement)),
        Op::Scan(scan) if HAS_SCANS => return crate::scan::prepare(scan, request),
        _ => {}
    }
    let has_empty = request.operands.iter().chain(request.results).any(|ty| ty.bytes() == 0);
    let has_f64_program = match request.op {
        Op::Map { program, .. } | Op::Conv { epilogue: Some(program), .. } => {
            program.uses_f64(request.operands)
        }
        _ => false,
    };
    if request.cpu.isa() != Isa::Reference && !has_empty {
        for family in if has_f64_program { F64_FAMILIES } else { FAMILIES } {
            if let Some(routine) = family(request)? {
                return Ok(routine);
            }
        }
    }
    if !cfg!(feature = "reference") {
        return Err(Fault::MissingFeature("reference"));
    }
    if request.encoded.is_some() {
        return Err(Fault::BadBuffer);
    }
    Ok(Box::new(Reference::new(request)))
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({})", self.name())
    }
}
