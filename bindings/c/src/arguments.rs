//! From a caller's pointers to references. Each function needs its pointer to be null, or valid for `'a`.

use alloc::boxed::Box;
use core::ffi::{CStr, c_char};
use core::{fmt, ptr, slice};

use bitgrad_runtime::{Error, ErrorKind, Result};

pub(crate) fn misuse(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Usage, message)
}

/// Refuses a pointer that cannot be to `count` elements.
pub(crate) fn check<T>(name: &str, pointer: *const T, count: usize) -> Result<()> {
    let fits =
        count.checked_mul(size_of::<T>()).is_some_and(|bytes| isize::try_from(bytes).is_ok());
    match () {
        _ if pointer.is_null() => Err(misuse(format_args!("`{name}` is null"))),
        _ if !pointer.is_aligned() => Err(misuse(format_args!("`{name}` is not aligned"))),
        _ if !fits => Err(misuse(format_args!("`{name}` cannot have {count} elements"))),
        _ => Ok(()),
    }
}

pub(crate) unsafe fn shared<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller vouches for all that has not been checked.
    check(name, pointer, 1).map(|()| unsafe { &*pointer })
}

pub(crate) unsafe fn exclusive<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: as above.
    check(name, pointer, 1).map(|()| unsafe { &mut *pointer })
}

/// An empty list may be null.
pub(crate) unsafe fn list<'a, T>(name: &str, pointer: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: as above.
    check(name, pointer, count).map(|()| unsafe { slice::from_raw_parts(pointer, count) })
}

pub(crate) unsafe fn text<'a>(name: &str, pointer: *const c_char) -> Result<&'a str> {
    check(name, pointer, 1)?;
    // SAFETY: as above.
    let text = unsafe { CStr::from_ptr(pointer) }.to_str();
    text.map_err(|_| misuse(format_args!("`{name}` is not UTF-8")))
}

/// Hands the caller a new object, or null if it cannot be made.
pub(crate) unsafe fn create<T>(
    name: &str,
    place: *mut *mut T,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    check(name, place, 1)?;
    // SAFETY: as above.
    unsafe {
        place.write(ptr::null_mut());
        place.write(Box::into_raw(Box::new(make()?)));
    }
    Ok(())
}

/// Takes back what [`create`] has made.
pub(crate) unsafe fn destroy<T>(object: *mut T) {
    // SAFETY: as above.
    drop((!object.is_null()).then(|| unsafe { Box::from_raw(object) }));
}
