//! The sessions whose closures are running on this thread.
//!
//! Tensors know their session, but constants have none. These stand in where one is needed: for the
//! error of an op on constants, and for a `grad` of constants that uses tensors from around it.

use std::cell::RefCell;
use std::sync::Arc;

use bitgrad_cpu::waits_for_pool;

use crate::session::{Execution, Session};
use crate::{Device, Result};

thread_local! {
    static RUNNING: RefCell<Vec<Scope>> = const { RefCell::new(Vec::new()) };
}

struct Scope {
    session: Arc<Session>,
    has_tape: bool,
    /// Work that the thread takes on while a kernel waits is no part of the closure.
    waits: usize,
}

/// Ends a scope when dropped.
pub(crate) struct Entered(());

impl Drop for Entered {
    fn drop(&mut self) {
        drop(RUNNING.with_borrow_mut(Vec::pop));
    }
}

/// Begins the scope of a step or of a `grad`.
pub(crate) fn enter(session: &Arc<Session>) -> Entered {
    push(session, true)
}

fn push(session: &Arc<Session>, has_tape: bool) -> Entered {
    let scope = Scope { session: session.clone(), has_tape, waits: waits_for_pool() };
    RUNNING.with_borrow_mut(|running| running.push(scope));
    Entered(())
}

fn find(is_wanted: impl Fn(&Scope) -> bool) -> Option<Arc<Session>> {
    RUNNING.with_borrow(|running| {
        let mut own = running.iter().rev().take_while(|scope| scope.waits == waits_for_pool());
        own.find(|scope| is_wanted(scope)).map(|scope| scope.session.clone())
    })
}

pub(crate) fn innermost() -> Option<Arc<Session>> {
    find(|_| true)
}

/// The innermost step or `grad`.
pub(crate) fn with_tape() -> Option<Arc<Session>> {
    find(|scope| scope.has_tape)
}

/// The innermost step or [`try_ops`].
pub(crate) fn returning_errors() -> Option<Arc<Session>> {
    find(|scope| scope.session.in_step)
}

/// Runs eager ops, and returns the first one's error where it would otherwise panic.
///
/// Nothing unwinds, so it works with `panic = "abort"` too. As in a [`Step`](crate::Step), `ops` runs on
/// after a failure: the failed op gives a stand-in, on which further ops do nothing and from which
/// zeros are read. It covers the calling thread alone.
///
/// ```
/// # use bitgrad_autograd::*;
/// let weights = Tensor::ones([3, 2]);
/// let answer = |request: &Tensor| try_ops(|| request.matmul(&weights).argmax(-1).to_vec::<i32>());
/// assert_eq!(answer(&Tensor::ones([1, 3]))?, [0]);
/// assert_eq!(answer(&Tensor::ones([1, 4])).unwrap_err().kind(), ErrorKind::Shape);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// If an op or a [`grad`](crate::grad) is misused, or there is no memory for a result.
pub fn try_ops<T>(ops: impl FnOnce() -> T) -> Result<T> {
    let session = Session::open(Device::cpu(), Execution::Eager, true);
    let _scope = push(&session.0, false);
    let result = ops();
    let error = session.0.state().error.take();
    error.map_or(Ok(result), Err)
}
