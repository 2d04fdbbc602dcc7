//! Layers, quantizers and losses, against Larq and arithmetic.

#![allow(clippy::disallowed_methods, reason = "the tests are users")]

mod builders;
mod known_faults;
mod larq;
mod losses;
mod mistakes;
mod packing;
mod recurrent;
mod settings;
mod support;
mod table;
mod torch;
