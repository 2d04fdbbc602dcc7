//! QuickNet and the other published binarized networks.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.

#![forbid(unsafe_code)]

mod alexnets;
mod architecture;
mod bitnet;
mod builder;
mod densenets;
mod features;
mod overrides;
mod quicknet;
mod reactnet;
mod resnets;
mod stack;
mod tutorials;
#[cfg(feature = "keras")]
mod weights;
mod window;

pub use architecture::{Architecture, Built};
pub use bitnet::{BitNet, BitNetBuilder};
pub use builder::ArchitectureBuilder;
