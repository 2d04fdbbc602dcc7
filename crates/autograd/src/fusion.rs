//! Runs the elementwise ops of an eager composition in one pass over memory.
//!
//! Under a [`fused`] guard, large maps of one shape wait in a group, and their results are promises. The
//! group runs as one program when any of them is read, and stores only those that are still held.
//! The sums of a result's rows wait too, so their terms need not be stored. Joining programs changes
//! no bit, so nothing but the time shows it.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use bitgrad_cpu::{Buffer, Cpu, Kernel};
use bitgrad_ir::{
    DType, Instruction, MAX_OPERANDS, Op, Output, Program, Reduction, Register, Shape, Type,
};

use crate::Result;
use crate::storage::{Bytes, Storage};

/// Smaller maps stay in the first cache, and gain nothing by waiting.
const LEAST_ELEMENTS: usize = 8 * 1024;

thread_local! {
    static IS_FUSING: Cell<bool> = const { Cell::new(false) };
    static WAITING: RefCell<Option<Arc<Group>>> = const { RefCell::new(None) };
}

/// While the guard lives, this thread's eager maps may share passes. All have run when it ends.
///
/// A value that is held when its group runs is stored. So let go of those on the way first: they
/// must be temporaries of an earlier statement, or be declared after the guard.
#[must_use]
pub fn fused() -> Fused {
    Fused { is_outermost: !IS_FUSING.replace(true), thread: PhantomData }
}

/// See [`fused`].
pub struct Fused {
    is_outermost: bool,
    thread: PhantomData<*const ()>,
}

impl Drop for Fused {
    fn drop(&mut self) {
        if self.is_outermost {
            IS_FUSING.set(false);
            run_waiting();
        }
    }
}

fn run_waiting() {
    // If it fails for want of memory, it runs again for whoever reads a result, who gets the error.
    _ = WAITING.take().map(|group| group.run());
}

/// The promise of an op's result, if the op can wait.
pub(crate) fn defer(cpu: Cpu, op: &Op, types: &[Type], operands: &[&Storage]) -> Option<Storage> {
    if !IS_FUSING.get() {
        return None;
    }
    // Waiting across a product would keep operands alive for long.
    if op.is_product() {
        run_waiting();
    }
    if let Op::Reduce { kind: Reduction::Sum, start, end } = *op {
        let is_last_axis = start + 1 == end && end == types[0].shape.rank();
        let promise = operands[0].promise().filter(|_| is_last_axis)?;
        return promise.group.sum_rows(cpu, types[0], promise);
    }
    let Op::Map { shape, ref program } = *op else { return None };
    let ([] | [_], &[Output::Store(_)]) = (&program.instructions[..], &program.outputs[..]) else {
        return None;
    };
    if shape.elements() < LEAST_ELEMENTS {
        return None;
    }
    let kind = Kind { cpu, shape, uses_f64: program.uses_f64(types) };
    let waiting = WAITING.with_borrow(Clone::clone);
    waiting.and_then(|group| group.join(kind, program, types, operands)).or_else(|| {
        run_waiting();
        let group = Arc::new(Group { kind, maps: Mutex::new(Some(Maps::default())) });
        WAITING.set(Some(group.clone()));
        group.join(kind, program, types, operands)
    })
}

/// A result of a map that has waited.
pub struct Promise {
    group: Arc<Group>,
    register: Register,
    /// Whether it is the register's sum along the last axis.
    is_summed: bool,
    pub(crate) buffer: OnceLock<Buffer>,
}

impl Promise {
    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        if self.buffer.get().is_none() {
            self.group.run()?;
        }
        Ok(self.buffer.get().expect("a group stores every result that is held"))
    }
}

/// What the maps of a group have in common.
#[derive(Clone, Copy, PartialEq)]
struct Kind {
    cpu: Cpu,
    shape: Shape,
    uses_f64: bool,
}

struct Group {
    kind: Kind,
    /// `None` once they have run.
    maps: Mutex<Option<Maps>>,
}

/// Until the inputs are all known, instructions define the registers from [`MAX_OPERANDS`] on.
#[derive(Clone, Default)]
struct Maps {
    inputs: Vec<(Type, Storage)>,
    instructions: Vec<Instruction>,
    results: Vec<Weak<Bytes>>,
    /// A run may fail, or be slower than another thread's, but nothing joins once one has begun.
    is_closed: bool,
}

impl Group {
    fn maps(&self) -> MutexGuard<'_, Option<Maps>> {
        self.maps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn join(
        self: &Arc<Self>,
        kind: Kind,
        program: &Program,
        types: &[Type],
        operands: &[&Storage],
    ) -> Option<Storage> {
        let mut maps = self.maps();
        let maps = maps.as_mut().filter(|maps| !maps.is_closed && self.kind == kind)?;
        let own = |operand: &Storage| {
            let promise = operand.promise().filter(|promise| Arc::ptr_eq(&promise.group, self));
            promise.map(|promise| promise.register)
        };
        let operands = || types.iter().copied().zip(operands.iter().copied());
        let is_reshaped = operands().any(|(ty, it)| ty.shape != kind.shape && own(it).is_some());
        if is_reshaped || maps.results.len().max(maps.inputs.len() + types.len()) >= MAX_OPERANDS {
            return None;
        }
        let mut input = |ty: Type, operand: &Storage| {
            let is_same = |input: &(Type, Storage)| input.0 == ty && Arc::ptr_eq(&input.1, operand);
            maps.inputs.iter().position(is_same).unwrap_or_else(|| {
                maps.inputs.push((ty, operand.clone()));
                maps.inputs.len() - 1
            })
        };
        let mut registers: Vec<Register> =
            operands().map(|(ty, it)| own(it).unwrap_or_else(|| input(ty, it))).collect();
        for instruction in &program.instructions {
            maps.instructions.push(instruction.renamed(|register| registers[register]));
            registers.push(MAX_OPERANDS + maps.instructions.len() - 1);
        }
        Some(self.promise(maps, registers[program.outputs[0].register()], false))
    }

    fn sum_rows(self: &Arc<Self>, cpu: Cpu, ty: Type, terms: &Promise) -> Option<Storage> {
        let fits = self.kind == Kind { cpu, shape: ty.shape, uses_f64: false }
            && ty.dtype == DType::F32
            && Kernel::sums_rows_of(cpu, &ty.shape);
        let mut maps = self.maps();
        let maps =
            maps.as_mut().filter(|maps| !maps.is_closed && maps.results.len() < MAX_OPERANDS);
        Some(self.promise(maps.filter(|_| fits)?, terms.register, true))
    }

    fn promise(self: &Arc<Self>, maps: &mut Maps, register: Register, is_summed: bool) -> Storage {
        let promise = Promise { group: self.clone(), register, is_summed, buffer: OnceLock::new() };
        let result = Arc::new(Bytes::Promised(promise));
        maps.results.push(Arc::downgrade(&result));
        result
    }

    /// It holds no lock while the kernel runs, since a thread of the pool may want a result too.
    fn run(&self) -> Result<()> {
        let closed = self.maps().as_mut().map(|maps| {
            maps.is_closed = true;
            maps.clone()
        });
        let Some(Maps { inputs, instructions, results, .. }) = closed else { return Ok(()) };
        let held: Vec<Storage> = results.iter().filter_map(Weak::upgrade).collect();
        let promises = || held.iter().filter_map(|result| result.promise());
        let name = |register: Register| {
            register.checked_sub(MAX_OPERANDS).map_or(register, |step| inputs.len() + step)
        };
        if !held.is_empty() {
            let program = Program {
                inputs: inputs.len(),
                instructions: instructions.iter().map(|step| step.renamed(name)).collect(),
                outputs: promises().map(|promise| Output::Store(name(promise.register))).collect(),
            };
            let types: Vec<Type> = inputs.iter().map(|input| input.0).collect();
            let bytes = inputs.iter().map(|input| input.1.host()).collect::<Result<Vec<_>>>()?;
            let Kind { cpu, shape, .. } = self.kind;
            let is_summed: Vec<bool> = promises().map(|promise| promise.is_summed).collect();
            let kernel = match is_summed.contains(&true) {
                true => Kernel::map_with_row_sums(cpu, shape, &program, &types, &is_summed),
                false => Kernel::new(cpu, &Op::Map { shape, program }, &types, &[]),
            }?;
            for (promise, buffer) in promises().zip(kernel.evaluate_in(&bytes, Buffer::recycled)?) {
                promise.buffer.get_or_init(|| buffer);
            }
        }
        *self.maps() = None;
        Ok(())
    }
}
