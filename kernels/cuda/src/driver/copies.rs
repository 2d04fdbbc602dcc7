//! Uploads in a stream of their own, beside the kernels.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use bitgrad_ir::Result;
use cudarc::driver::sys;

use super::Address;
use super::calls::call;
use super::real::{new_event, new_pinned, new_stream};

const CHUNK_BYTES: usize = 2 << 20;

/// One thread copies memory several times slower than the bus carries it.
const MOST_THREADS: usize = 4;

pub(super) struct Copies {
    context: sys::CUcontext,
    stream: sys::CUstream,
    /// Two pinned buffers for each thread, which fills one while the other is on its way.
    stages: Vec<[(*mut c_void, sys::CUevent); 2]>,
}

// SAFETY: the driver's handles may be used from any thread, and each thread has its own buffers.
unsafe impl Sync for Copies {}

impl Copies {
    /// # Safety
    /// The context is current, and outlives the result.
    pub unsafe fn new(context: sys::CUcontext) -> Result<Self> {
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        // SAFETY: the caller vouches for the context.
        unsafe {
            let stage = || -> Result<_> { Ok((new_pinned(CHUNK_BYTES)?, new_event()?)) };
            let stages = (0..threads).map(|_| Ok([stage()?, stage()?])).collect::<Result<_>>()?;
            Ok(Self { context, stream: new_stream()?, stages })
        }
    }

    /// As [`Driver::upload_beside`](super::Driver::upload_beside), with the context current.
    pub unsafe fn upload(&mut self, address: Address, bytes: &[u8], is_pinned: bool) -> Result<()> {
        // SAFETY: the target is the caller's, and the source is borrowed until the stream is idle.
        unsafe {
            let sent = if is_pinned {
                call!(cuMemcpyHtoDAsync_v2(
                    address,
                    bytes.as_ptr().cast(),
                    bytes.len(),
                    self.stream
                ))
            } else {
                self.stage(address, bytes)
            };
            sent.and(call!(cuStreamSynchronize(self.stream)))
        }
    }

    unsafe fn stage(&self, address: Address, bytes: &[u8]) -> Result<()> {
        let taken = AtomicUsize::new(0);
        // SAFETY: each thread has another number.
        let send = |thread| unsafe { self.send_chunks(thread, address, bytes, &taken) };
        let threads = self.stages.len().min(bytes.len().div_ceil(CHUNK_BYTES));
        thread::scope(|scope| {
            // The others take the chunks of a thread that cannot be started.
            let start = |it| thread::Builder::new().spawn_scoped(scope, move || send(it)).ok();
            let others: Vec<_> = (1..threads).filter_map(start).collect();
            let results = others.into_iter().map(|it| it.join().expect("copying does not panic"));
            results.fold(send(0), Result::and)
        })
    }

    /// Sends the chunks that no other thread has `taken`.
    unsafe fn send_chunks(
        &self,
        thread: usize,
        address: Address,
        bytes: &[u8],
        taken: &AtomicUsize,
    ) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.context))? };
        for &(stage, sent) in self.stages[thread].iter().cycle() {
            let index = taken.fetch_add(1, Relaxed);
            let Some(chunk) = bytes.chunks(CHUNK_BYTES).nth(index) else { break };
            let target = address + (index * CHUNK_BYTES) as Address;
            // SAFETY: the stage holds a chunk, and its last copy has ended. Waiting for an event
            // that was never recorded returns at once.
            unsafe {
                call!(cuEventSynchronize(sent))?;
                ptr::copy_nonoverlapping(chunk.as_ptr(), stage.cast(), chunk.len());
                call!(cuMemcpyHtoDAsync_v2(target, stage, chunk.len(), self.stream))?;
                call!(cuEventRecord(sent, self.stream))?;
            }
        }
        Ok(())
    }
}
