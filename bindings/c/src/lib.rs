//! bitgrad's runtime for C. `include/bitgrad.h` is generated from this crate, comments included.
//!
//! Every function trusts its caller as the header says: a pointer is null, or points to what its type
//! and its count claim.

#![cfg_attr(not(feature = "std"), no_std)]
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

extern crate alloc;

mod arguments;
#[cfg(target_os = "none")]
mod bare_metal;
mod model;
mod runner;
mod status;
