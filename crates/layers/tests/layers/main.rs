//! Layers, quantizers and losses, against Larq and arithmetic.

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
