//! NVIDIA's driver: a context, its streams, and the pinned buffers that copies pass through.

use std::ffi::{CString, c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::{Mutex, OnceLock};

use bitgrad_ir::{ALIGNMENT, ErrorKind, Result};
use cudarc::driver::sys;

use super::calls::{call, check};
use super::card::Card;
use super::copies::Copies;
use super::{Address, Call, Driver, Function, Recording};
use crate::{DeviceSum, lock};

/// The size of each pinned buffer. With pageable memory, the driver makes no promise about when it
/// has done with it, or about whom it keeps waiting.
const STAGE_BYTES: usize = 4 << 20;
/// The shared memory that a kernel may use without asking.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

pub(crate) struct Real {
    context: sys::CUcontext,
    queue: sys::CUstream,
    /// For sums among ranks, with the events that it and the queue wait for.
    second: (sys::CUstream, [sys::CUevent; 2]),
    /// A pinned buffer for uploads in the queue, and how much of it they may still be reading.
    ring: Mutex<(*mut c_void, usize)>,
    /// A pinned buffer for downloads.
    landing: Mutex<*mut c_void>,
    copies: Mutex<Copies>,
    most_shared_bytes: c_int,
    peers: OnceLock<&'static dyn DeviceSum>,
}

// SAFETY: the driver's handles may be used from any thread, and locks guard the pinned buffers.
unsafe impl Send for Real {}
// SAFETY: as above.
unsafe impl Sync for Real {}

/// # Safety
/// A context is current.
pub(super) unsafe fn new_stream() -> Result<sys::CUstream> {
    let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
    // SAFETY: it writes one handle.
    unsafe { call!(cuStreamCreate(&mut stream, flags as u32)) }.map(|()| stream)
}

/// # Safety
/// A context is current.
pub(super) unsafe fn new_event() -> Result<sys::CUevent> {
    let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
    // SAFETY: it writes one handle.
    unsafe { call!(cuEventCreate(&mut event, flags as u32)) }.map(|()| event)
}

/// # Safety
/// A context is current.
pub(super) unsafe fn new_pinned(bytes: usize) -> Result<*mut c_void> {
    let mut buffer = null_mut();
    // SAFETY: it writes one address.
    unsafe { call!(cuMemHostAlloc(&mut buffer, bytes, 0)) }.map(|()| buffer)
}

impl Real {
    pub fn open(card: &Card) -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: the context is released only if nothing has come of it.
        unsafe {
            call!(cuDevicePrimaryCtxRetain(&mut context, card.device))?;
            Self::within(context, card)
                .inspect_err(|_| drop(call!(cuDevicePrimaryCtxRelease_v2(card.device))))
        }
    }

    /// # Safety
    /// The context is the card's, and outlives the result.
    unsafe fn within(context: sys::CUcontext, card: &Card) -> Result<Self> {
        // SAFETY: the context is made current first.
        unsafe {
            call!(cuCtxSetCurrent(context))?;
            Ok(Self {
                context,
                queue: new_stream()?,
                second: (new_stream()?, [new_event()?, new_event()?]),
                ring: Mutex::new((new_pinned(STAGE_BYTES)?, 0)),
                landing: Mutex::new(new_pinned(STAGE_BYTES)?),
                copies: Mutex::new(Copies::new(context)?),
                most_shared_bytes: card.most_shared_bytes,
                peers: OnceLock::new(),
            })
        }
    }

    /// The current context belongs to the thread, and other libraries may change it.
    fn enter(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }

    /// Puts the later work of `waiting` behind all that is in `stream`.
    fn order(
        &self,
        stream: sys::CUstream,
        event: sys::CUevent,
        waiting: sys::CUstream,
    ) -> Result<()> {
        self.enter()?;
        // SAFETY: streams and events are never destroyed. A wait is for the event as it is recorded now.
        unsafe {
            call!(cuEventRecord(event, stream))?;
            call!(cuStreamWaitEvent(waiting, event, 0))
        }
    }

    fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is never destroyed.
        unsafe {
            match call!(@code cuStreamQuery(self.queue))? {
                code if code == sys::CUresult::CUDA_ERROR_NOT_READY as u32 => Ok(false),
                code => check(code, "cuStreamQuery").map(|()| true),
            }
        }
    }

    /// Hands `use_it` the call as the driver wants it. The driver copies the arguments at once.
    ///
    /// # Safety
    /// The call's function is one that `load` returned.
    unsafe fn describe(
        &self,
        call: &Call,
        use_it: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> Result<()>,
    ) -> Result<()> {
        let function = ptr::with_exposed_provenance_mut(call.function.0);
        if call.shared_bytes > DEFAULT_SHARED_BYTES {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the caller vouches for the function. Kernels have no static shared memory.
            unsafe { call!(cuFuncSetAttribute(function, limit, self.most_shared_bytes))? };
        }
        let mut parameters = [call.arguments.as_ptr().cast_mut().cast::<c_void>()];
        use_it(&sys::CUDA_KERNEL_NODE_PARAMS {
            func: function,
            gridDimX: call.grid[0],
            gridDimY: call.grid[1],
            gridDimZ: call.grid[2],
            blockDimX: call.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: call.shared_bytes,
            kernelParams: parameters.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        })
        .map_err(|error| error.context(call.name))
    }
}

impl Driver for Real {
    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        self.enter()?;
        let mut address = 0;
        // SAFETY: it writes one address.
        match unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) } {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            result => result.map(|()| Some(address)),
        }
    }

    unsafe fn free(&self, address: Address) -> Result<()> {
        self.enter()?;
        // SAFETY: the caller owns the memory, and nothing uses it.
        unsafe { call!(cuMemFree_v2(address)) }
    }

    fn allocate_pinned(&self, bytes: usize) -> Option<usize> {
        // SAFETY: the context has been entered.
        let buffer = self.enter().and_then(|()| unsafe { new_pinned(bytes) });
        buffer.ok().map(<*mut c_void>::expose_provenance)
    }

    unsafe fn free_pinned(&self, address: usize, _: usize) {
        let buffer = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the caller owns the memory. A GPU that has failed says so at its next use.
        self.enter().and_then(|()| unsafe { call!(cuMemFreeHost(buffer)) }).ok();
    }

    unsafe fn upload(&self, address: Address, bytes: &[u8]) -> Result<()> {
        self.enter()?;
        let (ring, used) = &mut *lock(&self.ring);
        for (index, chunk) in bytes.chunks(STAGE_BYTES).enumerate() {
            if *used + chunk.len() > STAGE_BYTES {
                self.synchronize()?;
                *used = 0;
            }
            let (stage, target) =
                (ring.wrapping_byte_add(*used), address + (index * STAGE_BYTES) as u64);
            *used += chunk.len().next_multiple_of(ALIGNMENT);
            // SAFETY: the target is the caller's, and no queued copy reads this part of the ring.
            unsafe {
                ptr::copy_nonoverlapping(chunk.as_ptr(), stage.cast(), chunk.len());
                call!(cuMemcpyHtoDAsync_v2(target, stage, chunk.len(), self.queue))?;
            }
        }
        Ok(())
    }

    unsafe fn upload_beside(&self, address: Address, bytes: &[u8], is_pinned: bool) -> Result<()> {
        self.enter()?;
        // SAFETY: it asks no more of the caller.
        unsafe { lock(&self.copies).upload(address, bytes, is_pinned) }
    }

    unsafe fn download(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        self.enter()?;
        let landing = lock(&self.landing);
        for (index, chunk) in bytes.chunks_mut(STAGE_BYTES).enumerate() {
            let source = address + (index * STAGE_BYTES) as u64;
            // SAFETY: the source is the caller's, and the landing holds a chunk.
            unsafe {
                call!(cuMemcpyDtoHAsync_v2(*landing, source, chunk.len(), self.queue))?;
                self.synchronize()?;
                ptr::copy_nonoverlapping(landing.cast(), chunk.as_mut_ptr(), chunk.len());
            }
        }
        Ok(())
    }

    fn queue(&self) -> Result<*mut c_void> {
        self.enter().map(|()| self.queue.cast())
    }

    fn fork(&self) -> Result<*mut c_void> {
        let (second, [event, _]) = self.second;
        self.order(self.queue, event, second).map(|()| second.cast())
    }

    fn join(&self) -> Result<()> {
        let (second, [_, event]) = self.second;
        self.order(second, event, self.queue)
    }

    fn synchronize(&self) -> Result<()> {
        self.enter()?;
        let Some(peers) = self.peers.get() else {
            // SAFETY: the stream is never destroyed.
            return unsafe { call!(cuStreamSynchronize(self.queue)) };
        };
        peers.wait(&|| self.is_idle());
        Ok(())
    }

    fn wait_through(&self, peers: &'static dyn DeviceSum) {
        self.peers.get_or_init(|| peers);
    }

    unsafe fn load(&self, image: &[u8], name: &str) -> Result<Function> {
        self.enter()?;
        let name = CString::new(name).expect("a kernel's name is an identifier");
        // With lazy loading the driver may read the image later, and a module is never unloaded.
        let image = image.to_vec().leak();
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the image is a cubin, or PTX that ends in a zero.
        unsafe {
            call!(cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
        }
        Ok(Function(function.expose_provenance()))
    }

    unsafe fn launch(&self, call: &Call) -> Result<()> {
        self.enter()?;
        // SAFETY: the caller vouches for the call.
        unsafe {
            self.describe(call, |it| {
                call!(cuLaunchKernel(
                    it.func,
                    it.gridDimX,
                    it.gridDimY,
                    it.gridDimZ,
                    it.blockDimX,
                    it.blockDimY,
                    it.blockDimZ,
                    it.sharedMemBytes,
                    self.queue,
                    it.kernelParams,
                    it.extra,
                ))
            })
        }
    }

    /// The graph is built node by node: capturing the stream would catch other threads' work.
    unsafe fn record(
        &'static self,
        calls: &[Call],
        dependencies: &[Vec<usize>],
    ) -> Result<Box<dyn Recording>> {
        self.enter()?;
        let mut graph =
            Graph { driver: self, template: null_mut(), nodes: Vec::new(), instance: null_mut() };
        // SAFETY: the caller vouches for the calls, and each dependency is a node of this graph.
        unsafe {
            call!(cuGraphCreate(&mut graph.template, 0))?;
            for (call, earlier) in calls.iter().zip(dependencies) {
                let earlier: Vec<_> =
                    earlier.iter().map(|&position| graph.nodes[position]).collect();
                let first = if earlier.is_empty() { ptr::null() } else { earlier.as_ptr() };
                let mut node = null_mut();
                self.describe(call, |it| {
                    call!(cuGraphAddKernelNode_v2(
                        &mut node,
                        graph.template,
                        first,
                        earlier.len(),
                        it
                    ))
                })?;
                graph.nodes.push(node);
            }
            call!(cuGraphInstantiateWithFlags(&mut graph.instance, graph.template, 0))?;
        }
        Ok(Box::new(graph))
    }
}

struct Graph {
    driver: &'static Real,
    /// Updates name its nodes, so it lives as long as the instance.
    template: sys::CUgraph,
    nodes: Vec<sys::CUgraphNode>,
    instance: sys::CUgraphExec,
}

// SAFETY: a graph may be used from any thread, one at a time.
unsafe impl Send for Graph {}

impl Recording for Graph {
    unsafe fn update(&mut self, position: usize, call: &Call) -> Result<()> {
        self.driver.enter()?;
        let node = self.nodes[position];
        // SAFETY: the caller vouches for the call. Launches in flight keep their old arguments.
        unsafe {
            self.driver.describe(call, |it| {
                call!(cuGraphExecKernelNodeSetParams_v2(self.instance, node, it))
            })
        }
    }

    unsafe fn launch(&mut self) -> Result<()> {
        self.driver.enter()?;
        // SAFETY: the caller vouches for the calls.
        unsafe { call!(cuGraphLaunch(self.instance, self.driver.queue)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.driver.enter().ok();
        // SAFETY: the handles are this graph's own. An instance in flight is freed when it ends.
        unsafe {
            if !self.instance.is_null() {
                call!(cuGraphExecDestroy(self.instance)).ok();
            }
            if !self.template.is_null() {
                call!(cuGraphDestroy(self.template)).ok();
            }
        }
    }
}
