//! Calls into the library: without the GIL, on threads of our own, and with its errors as exceptions.

use std::error::Error as _;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bitgrad::{Error, ErrorKind, Result};
use bitgrad_autograd::internal::Origin;
use pyo3::exceptions::{
    PyFileExistsError, PyFileNotFoundError, PyFloatingPointError, PyMemoryError,
    PyNotImplementedError, PyOSError, PyPermissionError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// A lock here is only taken without the GIL, or for a moment. A step that fails changes nothing, so
/// none guards anything that a panic could leave half done.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A pool of so many threads, or of one for each core if that is less.
///
/// Rayon's global pool has no threads in the child of a `fork`, and work for it would hang there.
pub fn pool(threads: Option<usize>) -> Result<&'static ThreadPool> {
    type Key = (u32, Option<usize>);
    static POOLS: Mutex<Vec<(Key, &ThreadPool)>> = Mutex::new(Vec::new());
    let (key, mut pools) = ((std::process::id(), threads), lock(&POOLS));
    if let Some((_, pool)) = pools.iter().find(|(own, _)| *own == key) {
        return Ok(pool);
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let builder = ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0).min(cores));
    // Imports and traces recurse as they do on a program's main thread.
    let builder = builder.stack_size(8 << 20);
    let pool = builder.build().map_err(|error| Error::new(ErrorKind::Device, error))?;
    let pool = &*Box::leak(Box::new(pool));
    pools.push((key, pool));
    Ok(pool)
}

/// Runs `work` in a [`pool`], and lets other Python threads run meanwhile.
pub fn on_threads<T: Send>(
    py: Python,
    threads: Option<usize>,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    py.detach(|| pool(threads)?.install(work)).map_err(exception)
}

/// [`on_threads`], for work on what a lock guards. The lock is taken outside the pool, whose threads
/// take on other calls while they wait.
pub fn with_locked<S: Send, T: Send>(
    py: Python,
    threads: Option<usize>,
    mutex: &Mutex<S>,
    work: impl FnOnce(&mut S) -> Result<T> + Send,
) -> PyResult<T> {
    let call = || {
        let guarded = &mut *lock(mutex);
        pool(threads)?.install(|| work(guarded))
    };
    py.detach(call).map_err(exception)
}

pub fn exception(error: Error) -> PyErr {
    let cause = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    let (kind, cause) = (error.kind(), cause.map(io::Error::kind));
    // A line of the Rust source would tell a Python user nothing.
    let message = Origin::forget_line(error).to_string();
    match (kind, cause) {
        (ErrorKind::Io, Some(io::ErrorKind::NotFound)) => PyFileNotFoundError::new_err(message),
        (ErrorKind::Io, Some(io::ErrorKind::AlreadyExists)) => PyFileExistsError::new_err(message),
        (ErrorKind::Io, Some(io::ErrorKind::PermissionDenied)) => {
            PyPermissionError::new_err(message)
        }
        (ErrorKind::Io, _) => PyOSError::new_err(message),
        (ErrorKind::DType, _) => PyTypeError::new_err(message),
        (ErrorKind::NonFinite, _) => PyFloatingPointError::new_err(message),
        (ErrorKind::OutOfMemory, _) => PyMemoryError::new_err(message),
        (ErrorKind::Unsupported, _) => PyNotImplementedError::new_err(message),
        (ErrorKind::Device, _) => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}
