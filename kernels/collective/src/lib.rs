//! Adds and shares values among the ranks of a job.
//!
//! A [`Transport`] moves the bytes. A [`Group`] has the ranks say what they are about to do before
//! each exchange, so that a rank that fails, leaves or does something else is an error on the
//! others, and never a hang.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.

mod background;
#[cfg(feature = "nccl")]
mod gpus;
mod group;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
mod nccl;
mod note;
mod placement;
#[cfg(feature = "threads")]
pub mod threads;
#[cfg(any(feature = "mpi", feature = "nccl"))]
#[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "only MPI starts a job"))]
mod timeout;

#[cfg(feature = "nccl")]
pub use gpus::join_gpus;
pub use group::Group;
pub use launcher::join;
pub use placement::ranks_sharing_cores;

/// The engine under a [`Group`]. Every rank makes the same calls in the same order, with buffers
/// of the same lengths. An engine that fails ends the job.
pub trait Transport: Send {
    /// Fills `all` with every rank's `own`, in the order of the ranks.
    fn gather(&mut self, own: &[u8], all: &mut [u8]);

    /// Gives every rank the bytes of `root`.
    fn broadcast(&mut self, root: usize, bytes: &mut [u8]);

    /// Gives every rank the same sums.
    fn sum(&mut self, own: &[f32], total: &mut [f32]);

    /// Whether a `gather` should sleep while it waits, since another thread of the rank needs the core.
    fn set_patient(&mut self, _: bool) {}

    /// Moves on the messages that are under way, for an engine that only does so when it is called.
    fn make_progress(&mut self) {}
}
