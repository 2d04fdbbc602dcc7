//! MPI as a transport. It starts on first use, and ends with the process.

use std::ffi::c_int;
use std::sync::{Arc, Barrier, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use bitgrad_ir::{Error, ErrorKind, Result};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root, Source};

use crate::timeout::{limited, start_watching};
use crate::{Group, Transport};

/// MPI counts elements in an `int`.
const MOST_ELEMENTS: usize = 1 << 28;

const OTHERS: &str = "the other ranks";

/// How long a patient rank sleeps before it asks again.
const NAP: Duration = Duration::from_micros(100);

static WORLD: OnceLock<Result<World>> = OnceLock::new();

struct World {
    group: Arc<Group>,
    /// MPI must end on the thread that started it, and any thread may end the process. So a thread
    /// of its own does both. It meets this barrier before it finalizes, and again after.
    ending: Arc<Barrier>,
}

unsafe extern "C" {
    safe fn atexit(function: extern "C" fn()) -> c_int;
}

pub(crate) fn world() -> Result<Arc<Group>> {
    WORLD.get_or_init(start).as_ref().map(|world| world.group.clone()).map_err(Error::clone)
}

fn start() -> Result<World> {
    start_watching()?;
    let (ending, (report, started)) = (Arc::new(Barrier::new(2)), mpsc::channel());
    let own_ending = ending.clone();
    thread::Builder::new().name("bitgrad-mpi".into()).spawn(move || {
        report.send(initialize()).expect("the caller waits for it");
        own_ending.wait();
        // SAFETY: MPI has been started, and a group that has left never calls it again.
        unsafe { mpi::ffi::MPI_Finalize() };
        own_ending.wait();
    })?;
    let group = limited("MPI to start", || started.recv()).expect("the thread reports")?;
    atexit(finish);
    Ok(World { group: Arc::new(group), ending })
}

fn initialize() -> Result<Group> {
    let refuse = |message| Error::new(ErrorKind::Device, message);
    // Steps run on any thread of the pool, and the group's lock lets one of them in at a time.
    let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
        .ok_or_else(|| refuse("MPI has been started already; leave that to `Ranks::join`"))?;
    if threading < Threading::Serialized {
        return Err(refuse("this MPI was built without threads (MPI_THREAD_SERIALIZED)"));
    }
    let world = universe.world();
    std::mem::forget(universe);
    Ok(Group::new(world.rank() as usize, world.size() as usize, Mpi { is_patient: false }))
}

/// This runs after `main` has printed its error or panic. A rank that ends without finalizing
/// makes the launcher end the job.
extern "C" fn finish() {
    if let Some(Ok(world)) = WORLD.get()
        && world.group.leave()
    {
        world.ending.wait();
        limited("MPI to end", || world.ending.wait());
    }
}

struct Mpi {
    is_patient: bool,
}

impl Transport for Mpi {
    /// MPI's own waits spin. A collective that blocks matches none that does not, so none of these does.
    fn gather(&mut self, own: &[u8], all: &mut [u8]) {
        let world = SimpleCommunicator::world();
        limited(OTHERS, || {
            mpi::request::scope(|scope| {
                let mut request = world.immediate_all_gather_into(scope, own, all);
                while let Err(pending) = request.test() {
                    request = pending;
                    if self.is_patient {
                        thread::sleep(NAP);
                    }
                }
            })
        });
    }

    fn broadcast(&mut self, root: usize, bytes: &mut [u8]) {
        let world = SimpleCommunicator::world();
        for part in bytes.chunks_mut(MOST_ELEMENTS) {
            limited(OTHERS, || world.process_at_rank(root as c_int).broadcast_into(part));
        }
    }

    fn sum(&mut self, own: &[f32], total: &mut [f32]) {
        let world = SimpleCommunicator::world();
        for (own, total) in own.chunks(MOST_ELEMENTS).zip(total.chunks_mut(MOST_ELEMENTS)) {
            limited(OTHERS, || world.all_reduce_into(own, total, SystemOperation::sum()));
        }
    }

    fn set_patient(&mut self, is_patient: bool) {
        self.is_patient = is_patient;
    }

    fn make_progress(&mut self) {
        SimpleCommunicator::world().any_process().immediate_probe();
    }
}
