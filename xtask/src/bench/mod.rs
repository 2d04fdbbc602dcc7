//! The benchmark commands. They choose rows, ask workers for figures in turns, and lay them out.

mod chart;
mod figures;
pub mod growth;
pub mod kernels;
pub mod models;
pub mod ops;
pub mod page;
mod peers;
pub mod ranks;
mod rows;
mod session;
mod tables;
pub mod widths;
mod worker;
