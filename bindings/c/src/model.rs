//! Loading a model, and what it takes and gives.

use alloc::vec::Vec;
use core::ffi::{c_char, c_void};
use core::ptr;

use bitgrad_runtime::{DType, Limits, Model, Port, Result};

use crate::arguments::{check, create, destroy, list, misuse, shared, text};
use crate::status::{bitgrad_error, bitgrad_status, call};

/// The most axes that one sample can have.
pub const BITGRAD_MAX_RANK: usize = 7;

/// The type of a buffer's elements: one of the four that follow.
pub type bitgrad_dtype = i32;
/// `float`.
pub const BITGRAD_F32: bitgrad_dtype = 1;
/// `uint8_t`.
pub const BITGRAD_U8: bitgrad_dtype = 2;
/// `int32_t`.
pub const BITGRAD_I32: bitgrad_dtype = 3;
/// `int8_t`.
pub const BITGRAD_I8: bitgrad_dtype = 4;

pub(crate) fn dtype_of(code: bitgrad_dtype) -> Result<DType> {
    match code {
        BITGRAD_F32 => Ok(DType::F32),
        BITGRAD_U8 => Ok(DType::U8),
        BITGRAD_I8 => Ok(DType::I8),
        BITGRAD_I32 => Ok(DType::I32),
        _ => Err(misuse(format_args!("{code} is no bitgrad_dtype"))),
    }
}

/// Bounds on what loading and running a model may take. Lower them for files from strangers.
/// A field that is 0 has its default.
#[repr(C)]
pub struct bitgrad_limits {
    /// The bytes of the file.
    pub max_file_bytes: u64,
    /// The length of each list in it.
    pub max_ops: u64,
    /// The bytes for loading, and those of a runner for each sample.
    pub max_memory: u64,
    /// Multiply-accumulates and elements, for each sample.
    pub max_work: u64,
}

/// One input or output.
#[repr(C)]
pub struct bitgrad_port {
    /// Its name.
    pub name: *const c_char,
    /// The type of its elements.
    pub dtype: bitgrad_dtype,
    /// The number of axes of one sample, so without the batch's.
    pub rank: usize,
    /// The size of each. One that follows an open axis is 0 until that has a size.
    pub shape: [usize; BITGRAD_MAX_RANK],
    /// For each, the name of the open axis that it is, or null.
    pub axis_names: [*const c_char; BITGRAD_MAX_RANK],
    /// The number of elements in one sample.
    pub size: usize,
}

/// A key and a value that were stored at export.
#[repr(C)]
pub struct bitgrad_metadata {
    /// The key.
    pub key: *const c_char,
    /// The value, with a zero behind it.
    pub value: *const c_char,
    /// The value's bytes, without that zero.
    pub value_size: usize,
}

/// What there is to know of a model. Its pointers last until the model is freed.
#[repr(C)]
pub struct bitgrad_description {
    /// What it takes.
    pub inputs: *const bitgrad_port,
    /// How many.
    pub input_count: usize,
    /// What it gives.
    pub outputs: *const bitgrad_port,
    /// How many.
    pub output_count: usize,
    /// What was stored at export, such as class names.
    pub metadata: *const bitgrad_metadata,
    /// How many.
    pub metadata_count: usize,
    /// The only batch size that it runs at, or 0 for any.
    pub fixed_batch_size: usize,
    /// Whether each run goes on where the last one ended.
    pub has_state: bool,
}

/// A size for an open axis.
#[repr(C)]
pub struct bitgrad_axis_size {
    /// The axis, as in `bitgrad_port.axis_names`.
    pub name: *const c_char,
    /// Its size.
    pub size: usize,
}

/// A loaded model. It never changes, so any number of threads may use it at once.
pub struct bitgrad_model {
    pub(crate) model: Model,
    inputs: Vec<bitgrad_port>,
    outputs: Vec<bitgrad_port>,
    metadata: Vec<bitgrad_metadata>,
    /// What the others point into.
    _texts: Vec<Vec<u8>>,
}

impl bitgrad_model {
    fn new(model: Model) -> Self {
        let mut texts = Vec::new();
        let mut terminated = |text: &str| {
            texts.push([text.as_bytes(), &[0]].concat());
            texts[texts.len() - 1].as_ptr().cast::<c_char>()
        };
        let mut describe = |port: &Port| bitgrad_port {
            name: terminated(port.name()),
            dtype: match port.dtype() {
                DType::U8 => BITGRAD_U8,
                DType::I8 => BITGRAD_I8,
                DType::I32 => BITGRAD_I32,
                _ => BITGRAD_F32,
            },
            rank: port.shape().len(),
            shape: core::array::from_fn(|axis| port.shape().get(axis).copied().unwrap_or(0)),
            axis_names: core::array::from_fn(|axis| {
                port.axis_name(axis).map_or(ptr::null(), &mut terminated)
            }),
            size: port.size(),
        };
        let inputs = model.inputs().iter().map(&mut describe).collect();
        let outputs = model.outputs().iter().map(&mut describe).collect();
        let entry = |(key, value): (&str, &str)| bitgrad_metadata {
            key: terminated(key),
            value: terminated(value),
            value_size: value.len(),
        };
        let metadata = model.metadata().map(entry).collect();
        Self { model, inputs, outputs, metadata, _texts: texts }
    }
}

/// The common part of the three ways to load.
unsafe fn load(
    limits: *const bitgrad_limits,
    model: *mut *mut bitgrad_model,
    error: *mut bitgrad_error,
    read: impl FnOnce(Limits) -> Result<Model>,
) -> bitgrad_status {
    let make = || {
        let mut chosen = Limits::default();
        if !limits.is_null() {
            // SAFETY: the caller vouches for it.
            let given = unsafe { shared("limits", limits) }?;
            let mut set = |limit: u64, setter: fn(Limits, u64) -> Limits| {
                chosen = if limit == 0 { chosen } else { setter(chosen, limit) };
            };
            set(given.max_file_bytes, Limits::max_file_bytes);
            set(given.max_ops, |limits, ops| limits.max_ops(ops.try_into().unwrap_or(usize::MAX)));
            set(given.max_memory, Limits::max_memory);
            set(given.max_work, Limits::max_work);
        }
        read(chosen).map(bitgrad_model::new)
    };
    // SAFETY: the caller vouches for the pointers.
    unsafe { call(error, || create("model", model, make)) }
}

/// Loads a `.bnn` file, whose path is UTF-8. `limits` may be null.
#[cfg(feature = "std")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_model_load(
    path: *const c_char,
    limits: *const bitgrad_limits,
    model: *mut *mut bitgrad_model,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { load(limits, model, error, |limits| Model::load_within(text("path", path)?, limits)) }
}

/// Loads a copy of a `.bnn` file's bytes. `limits` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_model_from_bytes(
    bytes: *const c_void,
    size: usize,
    limits: *const bitgrad_limits,
    model: *mut *mut bitgrad_model,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        let read = |limits| Model::from_bytes_within(list("bytes", bytes.cast(), size)?, limits);
        load(limits, model, error, read)
    }
}

/// Loads a model without copying it, as from flash. The bytes must stay as they are until the model,
/// and all that was made from it, is freed. If they start on a multiple of 4, the weights are read in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_model_from_static(
    bytes: *const c_void,
    size: usize,
    limits: *const bitgrad_limits,
    model: *mut *mut bitgrad_model,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers, and for how long the bytes last.
    unsafe {
        let read = |limits| Model::from_static_within(list("bytes", bytes.cast(), size)?, limits);
        load(limits, model, error, read)
    }
}

/// Makes the same model with a size for each open axis, from which runners can be made. The two share
/// their weights, and may be freed in any order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_model_with_sizes(
    model: *const bitgrad_model,
    sizes: *const bitgrad_axis_size,
    count: usize,
    sized: *mut *mut bitgrad_model,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        let named = |axis: &bitgrad_axis_size| Ok((text("name", axis.name)?, axis.size));
        let make = || {
            let sizes =
                list("sizes", sizes, count)?.iter().map(named).collect::<Result<Vec<_>>>()?;
            shared("model", model)?.model.with_sizes(&sizes).map(bitgrad_model::new)
        };
        call(error, || create("sized", sized, make))
    }
}

/// Lists a model's inputs, outputs and metadata.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_model_describe(
    model: *const bitgrad_model,
    description: *mut bitgrad_description,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        call(error, || {
            let bitgrad_model { model, inputs, outputs, metadata, .. } = shared("model", model)?;
            check("description", description, 1)?;
            description.write(bitgrad_description {
                inputs: inputs.as_ptr(),
                input_count: inputs.len(),
                outputs: outputs.as_ptr(),
                output_count: outputs.len(),
                metadata: metadata.as_ptr(),
                metadata_count: metadata.len(),
                fixed_batch_size: model.fixed_batch_size().unwrap_or(0),
                has_state: model.has_state(),
            });
            Ok(())
        })
    }
}

/// Frees a model, which may be null. Its runners go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_model_free(model: *mut bitgrad_model) {
    // SAFETY: the caller vouches for the pointer.
    unsafe { destroy(model) }
}
