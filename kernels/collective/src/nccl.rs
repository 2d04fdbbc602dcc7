//! NCCL, loaded at run time. The group introduces the ranks to each other.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use bitgrad_cuda::{DeviceSum, Gpu, library_folders};
use bitgrad_ir::{Error, ErrorKind, Result};
use libloading::Library;

use crate::Group;
use crate::group::lock;
use crate::timeout::{end_job, limited};

/// The name without a version comes only with the headers.
const LIBRARY: &str = "libnccl.so.2";

// From `nccl.h`.
const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

/// How long NCCL gets to release the GPU before the job ends.
const ABORT_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Communicator(*mut c_void);

// SAFETY: any thread may use a communicator, one at a time.
unsafe impl Send for Communicator {}

type AllReduce = unsafe extern "C" fn(
    *const c_void,
    *mut c_void,
    usize,
    c_int,
    c_int,
    Communicator,
    *mut c_void,
) -> c_int;

/// Functions of a library that stays loaded.
#[derive(Clone, Copy)]
struct Functions {
    unique_id: unsafe extern "C" fn(&mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(&mut Communicator, c_int, UniqueId, c_int) -> c_int,
    all_reduce: AllReduce,
    async_error: unsafe extern "C" fn(Communicator, &mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Communicator) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Functions {
    fn load() -> Result<Self> {
        // SAFETY: NCCL's initializers have no preconditions.
        let open = |folder: std::path::PathBuf| unsafe { Library::new(folder.join(LIBRARY)) }.ok();
        let library = library_folders(&["nvidia/nccl"]).find_map(open).ok_or_else(|| {
            failed(format_args!("{LIBRARY} was not found; install libnccl2, or PyTorch for CUDA"))
        })?;
        let library: &Library = Box::leak(Box::new(library));
        // SAFETY: the signatures are those of `nccl.h`.
        unsafe {
            Ok(Self {
                unique_id: *library.get("ncclGetUniqueId").map_err(failed)?,
                init_rank: *library.get("ncclCommInitRank").map_err(failed)?,
                all_reduce: *library.get("ncclAllReduce").map_err(failed)?,
                async_error: *library.get("ncclCommGetAsyncError").map_err(failed)?,
                abort: *library.get("ncclCommAbort").map_err(failed)?,
                error_string: *library.get("ncclGetErrorString").map_err(failed)?,
            })
        }
    }

    fn check(&self, result: c_int) -> Result<()> {
        if matches!(result, SUCCESS | IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: the library has a static string for any number.
        let text = unsafe { CStr::from_ptr((self.error_string)(result)) }.to_string_lossy();
        Err(failed(format_args!("{text}; NCCL_DEBUG=WARN says more")))
    }
}

fn failed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, format!("NCCL: {why}"))
}

pub(crate) struct Nccl {
    group: Arc<Group>,
    functions: Functions,
    /// It lives until the process ends. A thread that uploads may wait for the GPU while another adds.
    communicator: Arc<Mutex<Communicator>>,
}

/// It succeeds on every rank or on none.
pub(crate) fn connect(group: &Arc<Group>, gpu: &Gpu) -> Result<Nccl> {
    let mut id = UniqueId([0; 128]);
    let functions = group.conclude(gpu.enter().and_then(|_| {
        let functions = Functions::load()?;
        if group.rank() == 0 {
            // SAFETY: it writes one id.
            functions.check(unsafe { (functions.unique_id)(&mut id) })?;
        }
        Ok(functions)
    }))?;
    let mut bytes = id.0.to_vec();
    group.broadcast("starting NCCL", &mut bytes)?;
    id.0.copy_from_slice(&bytes);

    let (mut communicator, rank, count) =
        (Communicator(null_mut()), group.rank() as c_int, group.count() as c_int);
    // SAFETY: it writes one handle, and the GPU's context is current.
    let start = || unsafe { (functions.init_rank)(&mut communicator, count, id, rank) };
    group.conclude(functions.check(limited("NCCL to start", start)))?;
    Ok(Nccl { group: group.clone(), functions, communicator: Arc::new(Mutex::new(communicator)) })
}

impl Nccl {
    fn check_state(&self) -> Result<()> {
        // The caller asks again, so it need not wait for another thread's turn.
        let Ok(communicator) = self.communicator.try_lock() else { return Ok(()) };
        let mut state = SUCCESS;
        // SAFETY: it writes one result.
        let result = unsafe { (self.functions.async_error)(*communicator, &mut state) };
        self.functions.check(result).and_then(|()| self.functions.check(state))
    }

    /// The other ranks' GPUs are waiting for this one's part of a sum, and nothing else would stop them.
    fn abort(&self, error: &Error) -> ! {
        self.release();
        end_job(format_args!("rank {} failed: {error}", self.group.rank()))
    }

    /// Aborting frees the communicator, so its lock is never given back.
    fn release(&self) {
        let (abort, communicator) = (self.functions.abort, self.communicator.clone());
        let (done, wait) = mpsc::channel();
        thread::spawn(move || {
            let communicator = ManuallyDrop::new(lock(&communicator));
            // SAFETY: no thread uses it again, and the process ends before any of its results is used.
            done.send(unsafe { abort(**communicator) })
        });
        // On a GPU that has failed, aborting can hang too.
        let _ = wait.recv_timeout(ABORT_TIME);
    }
}

impl DeviceSum for Nccl {
    unsafe fn sum(&self, own: u64, total: u64, values: usize, queue: *mut c_void) -> Result<()> {
        let (own, total) =
            (with_exposed_provenance(own as usize), with_exposed_provenance_mut(total as usize));
        let all_reduce = self.functions.all_reduce;
        let sum = || {
            let communicator = lock(&self.communicator);
            // SAFETY: the caller vouches for the addresses and the stream.
            unsafe { all_reduce(own, total, values, FLOAT32, SUM, *communicator, queue) }
        };
        self.group.summing("adding up values with NCCL", values * size_of::<f32>(), || {
            let result = limited("NCCL to take a sum", sum);
            self.functions.check(result).unwrap_or_else(|error| self.abort(&error));
        })
    }

    fn wait(&self, is_idle: &dyn Fn() -> Result<bool>) {
        let poll = || {
            while !is_idle()? {
                self.check_state()?;
                self.group.make_progress();
                thread::yield_now();
            }
            Ok(())
        };
        limited("its GPU and the other ranks' sums", poll)
            .unwrap_or_else(|error| self.abort(&error));
    }
}

#[cfg(all(test, feature = "threads"))]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::{Barrier, LazyLock};

    use super::*;

    static POLLS: AtomicUsize = AtomicUsize::new(0);

    /// A sum meets it when it has begun, and again before it ends.
    static IN_SUM: LazyLock<Barrier> = LazyLock::new(|| Barrier::new(2));

    fn functions() -> Functions {
        extern "C" fn unique_id(_: &mut UniqueId) -> c_int {
            SUCCESS
        }
        extern "C" fn init_rank(_: &mut Communicator, _: c_int, _: UniqueId, _: c_int) -> c_int {
            SUCCESS
        }
        extern "C" fn all_reduce(
            _: *const c_void,
            _: *mut c_void,
            _: usize,
            _: c_int,
            _: c_int,
            _: Communicator,
            _: *mut c_void,
        ) -> c_int {
            IN_SUM.wait();
            IN_SUM.wait();
            SUCCESS
        }
        extern "C" fn async_error(_: Communicator, _: &mut c_int) -> c_int {
            POLLS.fetch_add(1, SeqCst);
            SUCCESS
        }
        extern "C" fn abort(_: Communicator) -> c_int {
            SUCCESS
        }
        extern "C" fn error_string(_: c_int) -> *const c_char {
            c"".as_ptr()
        }
        Functions { unique_id, init_rank, all_reduce, async_error, abort, error_string }
    }

    #[test]
    fn a_communicator_is_polled_neither_during_a_sum_nor_once_it_is_aborted() {
        let communicator = Arc::new(Mutex::new(Communicator(null_mut())));
        let group = Arc::new(crate::threads::groups(1).remove(0));
        let nccl = Nccl { group, functions: functions(), communicator };
        let polls = || nccl.check_state().map(|()| POLLS.swap(0, SeqCst)).unwrap();
        let during_sum = thread::scope(|scope| {
            // SAFETY: this sum touches nothing.
            scope.spawn(|| unsafe { nccl.sum(0, 0, 0, null_mut()) }.unwrap());
            IN_SUM.wait();
            (polls(), IN_SUM.wait()).0
        });
        let afterwards = polls();
        nccl.release();
        assert_eq!([during_sum, afterwards, polls()], [0, 1, 0]);
    }
}
