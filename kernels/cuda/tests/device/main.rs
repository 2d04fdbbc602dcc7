//! Tests that need a GPU, the emulator or NVRTC. They are ignored unless asked for, and then fail
//! if it is missing. `cargo xtask cuda-check` runs them without a GPU.

mod compiler;
mod counts;
#[cfg(feature = "emulator")]
mod emulated_faults;
mod fusion;
mod instructions;
#[cfg(all(feature = "emulator", unix))]
mod mock_driver;
mod plans;
mod support;
mod table;
