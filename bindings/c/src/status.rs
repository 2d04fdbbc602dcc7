//! How a call ends.

use core::ffi::c_char;
use core::fmt::{self, Write};

use bitgrad_runtime::{Error, ErrorKind, Result};

/// The room for an error's message, with its terminating zero.
pub const BITGRAD_MESSAGE_SIZE: usize = 512;

/// What a call returns. Later releases may add values.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum bitgrad_status {
    /// The call has succeeded.
    BITGRAD_OK = 0,
    /// An argument is null, or makes no sense.
    BITGRAD_ERROR_USAGE = 1,
    /// A size or a count does not fit the model.
    BITGRAD_ERROR_SHAPE = 2,
    /// A buffer has another type than the model's.
    BITGRAD_ERROR_DTYPE = 3,
    /// A model or a saved state is damaged, of a newer format, or past a limit.
    BITGRAD_ERROR_FORMAT = 4,
    /// A file cannot be read.
    BITGRAD_ERROR_IO = 5,
    /// There is not enough memory.
    BITGRAD_ERROR_OUT_OF_MEMORY = 6,
    /// An index or a token is out of range, or a cache is full.
    BITGRAD_ERROR_OUT_OF_RANGE = 7,
    /// A NaN has reached a sign, which would hide it.
    BITGRAD_ERROR_NON_FINITE = 8,
    /// This build of the library cannot run the model.
    BITGRAD_ERROR_UNSUPPORTED = 9,
    /// A fault in bitgrad itself. Free the runner, if the call had one.
    BITGRAD_ERROR_INTERNAL = 10,
}

/// Where a call leaves its message, if it is given one.
#[repr(C)]
pub struct bitgrad_error {
    /// UTF-8 that ends in a zero, and is cut if it is too long. It is empty after a success.
    pub message: [c_char; BITGRAD_MESSAGE_SIZE],
}

/// Runs the body of a call, and reports how it has ended.
///
/// # Safety
/// `error` is null or writable. It need not be initialized.
pub(crate) unsafe fn call(
    error: *mut bitgrad_error,
    body: impl FnOnce() -> Result<()>,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointer.
    let report = |status, text: &dyn fmt::Display| unsafe { report(error, status, text) };
    #[cfg(target_os = "none")]
    if !crate::bare_metal::has_memory() {
        let text = "call bitgrad_set_arena or bitgrad_set_allocator first";
        return report(bitgrad_status::BITGRAD_ERROR_USAGE, &text);
    }
    #[cfg(feature = "std")]
    let result = match std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)) {
        Ok(result) => result,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            return report(bitgrad_status::BITGRAD_ERROR_INTERNAL, &text);
        }
    };
    #[cfg(not(feature = "std"))]
    let result = body();
    match result {
        Ok(()) => report(bitgrad_status::BITGRAD_OK, &""),
        Err(error) => report(status_of(&error), &error),
    }
}

/// # Safety
/// `error` is null or writable.
pub(crate) unsafe fn report(
    error: *mut bitgrad_error,
    status: bitgrad_status,
    text: &dyn fmt::Display,
) -> bitgrad_status {
    if !error.is_null() {
        let mut message = Message { start: error.cast(), len: 0 };
        // An error only says that the message was cut.
        let _ = write!(message, "{text}");
        // SAFETY: the last byte has been kept free.
        unsafe { message.start.add(message.len).write(0) };
    }
    status
}

/// [`BITGRAD_MESSAGE_SIZE`] writable bytes.
struct Message {
    start: *mut u8,
    len: usize,
}

impl Write for Message {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let len = text.floor_char_boundary(BITGRAD_MESSAGE_SIZE - 1 - self.len);
        // SAFETY: so many bytes are left.
        unsafe { self.start.add(self.len).copy_from_nonoverlapping(text.as_ptr(), len) };
        self.len += len;
        if len == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

fn status_of(error: &Error) -> bitgrad_status {
    use bitgrad_status::*;
    match error.kind() {
        ErrorKind::Usage => BITGRAD_ERROR_USAGE,
        ErrorKind::Shape => BITGRAD_ERROR_SHAPE,
        ErrorKind::DType => BITGRAD_ERROR_DTYPE,
        ErrorKind::Format | ErrorKind::Mismatch => BITGRAD_ERROR_FORMAT,
        ErrorKind::Io => BITGRAD_ERROR_IO,
        ErrorKind::OutOfMemory => BITGRAD_ERROR_OUT_OF_MEMORY,
        ErrorKind::OutOfRange => BITGRAD_ERROR_OUT_OF_RANGE,
        ErrorKind::NonFinite => BITGRAD_ERROR_NON_FINITE,
        ErrorKind::Unsupported => BITGRAD_ERROR_UNSUPPORTED,
        _ => BITGRAD_ERROR_INTERNAL,
    }
}
