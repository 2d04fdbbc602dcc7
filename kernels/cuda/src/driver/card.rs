//! Finds a card that the kernels run on, without taking any of its memory.

use std::ffi::{CStr, c_int};

use bitgrad_ir::{Error, ErrorKind, Result};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::calls::call;

/// CUDA 12.0, which has every function that is used here.
const OLDEST_DRIVER: c_int = 12_000;

/// The oldest compute capability that the kernels are written for.
const OLDEST_ARCHITECTURE: u32 = 75;

/// Names a GPU in every process and container.
pub type Uuid = [u8; 16];

/// Having one proves that the driver's library is present.
pub(crate) struct Card {
    pub name: String,
    pub architecture: u32,
    /// The newest major version of CUDA that the driver runs.
    pub cuda_major: u32,
    pub(super) device: sys::CUdevice,
    pub(super) most_shared_bytes: c_int,
}

fn unavailable<T>(message: impl std::fmt::Display) -> Result<T> {
    Err(Error::new(ErrorKind::Device, message))
}

/// Starts the driver, and gives the version of CUDA that it runs and the number of cards that it sees.
fn start_driver() -> Result<(c_int, c_int)> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: the library is there before anything is called, and each call writes one number.
    unsafe {
        if !sys::is_culib_present() {
            return unavailable(
                "NVIDIA's driver (libcuda) was not found; install it, or give the container a GPU",
            );
        }
        call!(cuDriverGetVersion(&mut version))?;
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return unavailable(format!(
                "NVIDIA's driver runs CUDA {major}.{minor}, and bitgrad needs 12.0; update it to 525 or later"
            ));
        }
        call!(cuInit(0))?;
        call!(cuDeviceGetCount(&mut count))?;
    }
    Ok((version, count))
}

/// Those of the cards that this process sees, in the order of their numbers.
pub(crate) fn uuids() -> Result<Vec<Uuid>> {
    let uuid = |ordinal| {
        let (mut device, mut uuid) = (0, sys::CUuuid { bytes: [0; 16] });
        // SAFETY: the driver has started, and each call writes one value. The second version of the
        // function tells the MIG instances of a card apart.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal))?;
            call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
        }
        Ok(bytemuck::cast(uuid.bytes))
    };
    (0..start_driver()?.1).map(uuid).collect()
}

impl Card {
    pub fn find(ordinal: usize) -> Result<Self> {
        let ((version, count), mut device) = (start_driver()?, 0);
        // SAFETY: the driver has started. Every pointer is to a local of the type that is written.
        unsafe {
            let Some(ordinal) = c_int::try_from(ordinal).ok().filter(|&ordinal| ordinal < count)
            else {
                return unavailable(format!(
                    "there is no GPU {ordinal}: the driver sees {count}; check CUDA_VISIBLE_DEVICES"
                ));
            };
            call!(cuDeviceGet(&mut device, ordinal))?;
            let attribute = |which| {
                let mut value = 0;
                call!(cuDeviceGetAttribute(&mut value, which, device)).map(|()| value)
            };
            let mut name = [0; 256];
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            let name = CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned();
            let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let architecture = (major * 10 + minor).cast_unsigned();
            if architecture < OLDEST_ARCHITECTURE {
                return unavailable(format!(
                    "the {name} has compute capability {major}.{minor}; bitgrad needs a card with 7.5 (Turing) or more"
                ));
            }
            let most_shared_bytes =
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
            let cuda_major = version.cast_unsigned() / 1000;
            Ok(Self { name, architecture, cuda_major, device, most_shared_bytes })
        }
    }
}
