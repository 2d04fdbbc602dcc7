//! Calls into NVIDIA's driver, with the library and the signatures that cudarc has.
//!
//! cudarc's own wrappers panic on a missing function, and return an enum that the codes of a newer
//! driver are not in.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use bitgrad_ir::{Error, ErrorKind, Result};
use cudarc::driver::sys::{self, CUresult};

/// Calls a function of the driver, and names it in the error. The library must be present.
macro_rules! call {
    (@any $argument:expr) => { _ };
    // Gives the function's own result.
    (@code $function:ident($($argument:expr),* $(,)?)) => {{
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let wrapper: unsafe fn($(call!(@any $argument)),*) -> _ = cudarc::driver::sys::$function;
        match $crate::driver::calls::find(wrapper, stringify!($function), &ADDRESS) {
            Ok(function) => Ok(function($($argument),*)),
            Err(error) => Err(error),
        }
    }};
    ($function:ident($($argument:expr),* $(,)?)) => {
        call!(@code $function($($argument),*))
            .and_then(|code| $crate::driver::calls::check(code, stringify!($function)))
    };
}
pub(super) use call;

/// One of cudarc's wrappers.
pub(super) trait Wrapper {
    /// The driver's function behind it.
    type Wrapped: Copy;
}

macro_rules! wrappers {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Wrapper for unsafe fn($first, $($rest),*) -> CUresult {
            type Wrapped = unsafe extern "system" fn($first, $($rest),*) -> u32;
        }
        wrappers!($($rest)*);
    };
}
wrappers!(A B C D E F G H I J K);

/// # Safety
/// The library is present, and `name` and `address` are those of this wrapper.
pub(super) unsafe fn find<W: Wrapper>(
    _: W,
    name: &str,
    address: &OnceLock<Option<usize>>,
) -> Result<W::Wrapped> {
    // SAFETY: the symbol is only taken as an address, in a library that stays loaded.
    let look_up = || Some(unsafe { sys::culib().get::<*const ()>(name) }.ok()?.expose_provenance());
    let Some(address) = *address.get_or_init(look_up) else {
        let message = format!("NVIDIA's driver has no {name}; install version 525 or later");
        return Err(Error::new(ErrorKind::Device, message));
    };
    // SAFETY: the caller vouches for the type, which is a function pointer.
    Ok(unsafe { std::mem::transmute_copy(&std::ptr::with_exposed_provenance::<()>(address)) })
}

/// What a user can do about a result.
const ADVICE: &[(&[CUresult], &str)] = {
    use CUresult::*;
    &[
        (&[CUDA_ERROR_OUT_OF_MEMORY], "use smaller batches, or end other programs on the GPU"),
        (&[CUDA_ERROR_NO_DEVICE], "check `nvidia-smi` and CUDA_VISIBLE_DEVICES"),
        (&[CUDA_ERROR_STUB_LIBRARY], "take the toolkit's `stubs` folder off LD_LIBRARY_PATH"),
        (&[CUDA_ERROR_DEVICE_UNAVAILABLE], "another program has the GPU to itself"),
        (
            &[CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE],
            "libcuda does not match the running driver, so reboot, or take `compat` off LD_LIBRARY_PATH",
        ),
        (
            &[
                CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
                CUDA_ERROR_INVALID_IMAGE,
                CUDA_ERROR_NO_BINARY_FOR_GPU,
            ],
            "update NVIDIA's driver, or use an older NVRTC",
        ),
    ]
};

/// The results of which `cuda.h` says that the process must be relaunched, and an uncorrectable ECC
/// error. Some are newer than cudarc's names.
const STICKY: [u32; 13] = [214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810];

/// # Safety
/// The library is present.
pub(super) unsafe fn check(code: u32, function: &str) -> Result<()> {
    let is = |&result: &CUresult| result as u32 == code;
    if is(&CUresult::CUDA_SUCCESS) {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: that is its signature in `cuda.h`, and it leaves null or a static string in `text`.
    let text = unsafe {
        type Explain = unsafe extern "system" fn(u32, *mut *const c_char) -> u32;
        if let Ok(explain) = sys::culib().get::<Explain>("cuGetErrorString") {
            explain(code, &mut text);
        }
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let mut message = format!("CUDA: {} ({function}: {code})", text.to_string_lossy());
    if let Some((_, advice)) = ADVICE.iter().find(|(results, _)| results.iter().any(is)) {
        message += &format!("; {advice}");
    } else if STICKY.contains(&code) {
        message += "; the GPU cannot be used again until the program is restarted";
    }
    let is_full = is(&CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    Err(Error::new(if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Device }, message))
}
