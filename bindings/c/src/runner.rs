//! Running a model, and its state.

use alloc::vec::Vec;
use core::ffi::c_void;

use bitgrad_runtime::{DType, Error, ErrorKind, Model, Port, Result, Runner, Values};

use crate::arguments::{check, create, destroy, exclusive, list, misuse, shared};
use crate::model::{bitgrad_dtype, bitgrad_model, dtype_of};
use crate::status::{bitgrad_error, bitgrad_status, call};

/// One input for a whole batch, in row-major order.
#[repr(C)]
pub struct bitgrad_input {
    /// The type of its elements.
    pub dtype: bitgrad_dtype,
    /// The elements.
    pub data: *const c_void,
    /// Their number: the batch size times the port's `size`.
    pub count: usize,
}

/// Room for one output of a whole batch. It may overlap an input.
#[repr(C)]
pub struct bitgrad_output {
    /// The type of its elements.
    pub dtype: bitgrad_dtype,
    /// Where they go.
    pub data: *mut c_void,
    /// Their number: the batch size times the port's `size`.
    pub count: usize,
}

/// A model with the memory to run one batch, and with its state if it has any. Only one thread at a
/// time may use a runner, but it need not always be the same one.
pub struct bitgrad_runner {
    runner: Runner,
    /// Room for a run's inputs, so that it allocates nothing. They are only read during that run.
    inputs: Vec<Values<'static>>,
}

/// The common part of the three kinds.
unsafe fn new_runner(
    model: *const bitgrad_model,
    runner: *mut *mut bitgrad_runner,
    error: *mut bitgrad_error,
    prepare: impl FnOnce(&Model) -> Result<Runner>,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        let make = || {
            let model = &shared("model", model)?.model;
            let inputs = Vec::with_capacity(model.inputs().len());
            Ok(bitgrad_runner { runner: prepare(model)?, inputs })
        };
        call(error, || create("runner", runner, make))
    }
}

/// Makes a runner for batches of this size, which runs on the calling thread. All runners of a
/// model share its prepared weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_runner_new(
    model: *const bitgrad_model,
    batch_size: usize,
    runner: *mut *mut bitgrad_runner,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { new_runner(model, runner, error, |model| model.runner(batch_size)) }
}

/// Makes a runner for a microcontroller. It is slower, but reads the weights where they lie.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_runner_new_compact(
    model: *const bitgrad_model,
    batch_size: usize,
    runner: *mut *mut bitgrad_runner,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { new_runner(model, runner, error, |model| model.compact_runner(batch_size)) }
}

/// Makes a runner that uses up to this many threads. They are the library's own, one for each core,
/// and last until the process ends, so do not unload the library or use it after `fork`.
#[cfg(feature = "std")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_runner_new_parallel(
    model: *const bitgrad_model,
    batch_size: usize,
    threads: usize,
    runner: *mut *mut bitgrad_runner,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { new_runner(model, runner, error, |model| model.parallel_runner(batch_size, threads)) }
}

/// The bytes of a caller's buffer, if it is what a port needs.
fn checked_size(
    port: &Port,
    batch: usize,
    (dtype, data, count): (bitgrad_dtype, *const c_void, usize),
) -> Result<usize> {
    let (name, dtype, wanted) = (port.name(), dtype_of(dtype)?, batch * port.size());
    if dtype != port.dtype() {
        let message = format_args!("{name:?} is {}, not {dtype}", port.dtype());
        return Err(Error::new(ErrorKind::DType, message));
    }
    if count != wanted {
        let message =
            format_args!("{name:?} has {wanted} elements in a batch of {batch}, not {count}");
        return Err(Error::new(ErrorKind::Shape, message));
    }
    match dtype {
        _ if count == 0 => Ok(0),
        DType::U8 | DType::I8 => check(name, data.cast::<u8>(), count).map(|()| count),
        _ => check(name, data.cast::<u32>(), count).map(|()| count * size_of::<u32>()),
    }
}

/// Runs one batch. There is a buffer for each input and output, in the order of the description.
/// It allocates nothing. If it fails, the outputs and the state are as they were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_runner_run(
    runner: *mut bitgrad_runner,
    inputs: *const bitgrad_input,
    input_count: usize,
    outputs: *const bitgrad_output,
    output_count: usize,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers. No input is read once an output is written.
    unsafe {
        call(error, || {
            let bitgrad_runner { runner, inputs: values } = exclusive("runner", runner)?;
            let (model, batch) = (runner.model(), runner.batch_size());
            let wanted = [model.inputs().len(), model.outputs().len()];
            if [input_count, output_count] != wanted {
                return Err(misuse(format_args!(
                    "the model has {} inputs and {} outputs, not {input_count} and {output_count}",
                    wanted[0], wanted[1]
                )));
            }
            let outputs = list("outputs", outputs, output_count)?;
            for (port, output) in model.outputs().iter().zip(outputs) {
                checked_size(port, batch, (output.dtype, output.data, output.count))?;
            }
            values.clear();
            for (port, input) in model.inputs().iter().zip(list("inputs", inputs, input_count)?) {
                let size = checked_size(port, batch, (input.dtype, input.data, input.count))?;
                values.push(Values::from_bytes(
                    port.dtype(),
                    list("data", input.data.cast(), size)?,
                )?);
            }
            let results = runner.run_values(values);
            values.clear();
            for ((_, result), output) in results?.iter().zip(outputs) {
                let bytes = result.as_bytes();
                output.data.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
            Ok(())
        })
    }
}

/// Begins a new stream: each state has its initial value again, and each cache is empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_runner_reset(
    runner: *mut bitgrad_runner,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { call(error, || exclusive("runner", runner).map(|own| own.runner.reset())) }
}

/// Copies the state into `bytes`, and its size into `size`. With null for `bytes`, it gives only the
/// size, which grows as a cache fills.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_runner_save_state(
    runner: *const bitgrad_runner,
    bytes: *mut c_void,
    capacity: usize,
    size: *mut usize,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        call(error, || {
            check("size", size, 1)?;
            let state = shared("runner", runner)?.runner.save_state();
            size.write(state.len());
            if bytes.is_null() {
                return Ok(());
            }
            if state.len() > capacity {
                let message = format_args!("the state has {} bytes, not {capacity}", state.len());
                return Err(Error::new(ErrorKind::Shape, message));
            }
            bytes.cast::<u8>().copy_from_nonoverlapping(state.as_ptr(), state.len());
            Ok(())
        })
    }
}

/// Goes on from a state that a runner of this model and batch size has saved, on any machine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_runner_restore_state(
    runner: *mut bitgrad_runner,
    bytes: *const c_void,
    size: usize,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        let state = || list("bytes", bytes.cast(), size);
        call(error, || exclusive("runner", runner)?.runner.restore_state(state()?))
    }
}

/// Trades the states of two runners of one model, and copies nothing. So a stream can go on in chunks
/// of another length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_runner_swap_state(
    runner: *mut bitgrad_runner,
    other: *mut bitgrad_runner,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers, and two references are to two runners.
    unsafe {
        call(error, || {
            let own = exclusive("runner", runner)?;
            if other == runner {
                return Ok(());
            }
            own.runner.swap_state(&mut exclusive("other", other)?.runner)
        })
    }
}

/// Frees a runner, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_runner_free(runner: *mut bitgrad_runner) {
    // SAFETY: the caller vouches for the pointer.
    unsafe { destroy(runner) }
}
