//! Keeps threads of the rayon pool at hand for a whole run, so that a short kernel can use them.
//!
//! The leader announces each job in one shared word, which its helpers watch. It never waits for a
//! helper that has not started, so a busy pool or a descheduled thread costs only the help.

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Takes the number of the thread that runs it; the leader's is 0.
pub(super) type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Polls before a waiting thread starts to offer its core to others.
const SPINS: u32 = 256;

/// How long a helper without a job stays awake: a few times what waking it would cost.
const PATIENCE: Duration = Duration::from_micros(300);

// The fields of `Team::state`. The count of jobs so far lies above them, and may wrap.
const OPEN: usize = 1;
const DISMISSED: usize = 2;
const ONE_HELPER: usize = 4;
const ONE_JOB: usize = 1 << 16;
const HELPERS: usize = ONE_JOB - ONE_HELPER;

#[derive(Clone, Copy)]
enum Duty {
    None,
    /// Between the jobs of this team.
    Leading(*const Team),
    /// Inside a job, or waiting for one.
    Working,
}

std::thread_local! {
    static DUTY: Cell<Duty> = const { Cell::new(Duty::None) };
    static WAITS: Cell<usize> = const { Cell::new(0) };
}

/// How many kernels on this thread's stack wait for the pool. Meanwhile rayon may give the thread
/// unrelated work, which tells by this number that a thread-local is not meant for it.
pub fn waits_for_pool() -> usize {
    WAITS.get()
}

#[derive(Default)]
#[repr(align(64))]
struct Team {
    state: AtomicUsize,
    /// A `Job`, valid while the state is open or counts a helper.
    job: AtomicPtr<()>,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    alarm: Condvar,
}

/// Whether this thread belongs to a team already.
fn is_formed() -> bool {
    !matches!(DUTY.get(), Duty::None)
}

/// Runs `work` as the leader of up to `threads` threads. It must not wait for other rayon jobs.
pub(super) fn lead<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    let (mut work, mut result) = (Some(work), None);
    lead_dyn(threads, &mut || result = work.take().map(|work| work()));
    result.expect("the leader runs its work once")
}

fn lead_dyn(threads: usize, work: &mut (dyn FnMut() + Send)) {
    if is_formed() {
        return work();
    }
    let team = Team::default();
    let threads = threads.min(rayon::current_num_threads()).min(HELPERS / ONE_HELPER);
    let lead = || {
        let _duty = assume(Duty::Leading(&team));
        let _dismissal = OnExit(|| team.announce(DISMISSED));
        work();
    };
    WAITS.set(WAITS.get() + 1);
    let _waiting = OnExit(|| WAITS.set(WAITS.get() - 1));
    rayon::join(lead, || team.recruit(1, threads));
}

/// Runs `job` here, and at the same time on any helpers that turn up before it returns.
pub(super) fn share(job: Job) {
    let Duty::Leading(team) = DUTY.get() else { return job(0) };
    // SAFETY: a thread has this duty only inside `lead_dyn`, which owns the team.
    let team = unsafe { &*team };
    let _duty = assume(Duty::Working);
    team.job.store((&raw const job).cast_mut().cast(), Relaxed);
    team.announce(ONE_JOB + OPEN);
    let _closing = OnExit(|| {
        team.state.fetch_sub(OPEN, Relaxed);
        while !spin_until(|| team.state.load(Acquire) & HELPERS == 0) {
            std::thread::yield_now();
        }
    });
    job(0);
}

impl Team {
    fn announce(&self, change: usize) {
        self.state.fetch_add(change, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            // Once the lock has been free, each sleeper either waits or will see the change.
            drop(self.bed.lock());
            self.alarm.notify_all();
        }
    }

    /// Offers the places `first..end` to the pool's idle threads.
    fn recruit(&self, first: usize, end: usize) {
        if first >= end || self.state.load(Relaxed) & DISMISSED != 0 || is_formed() {
            return;
        }
        if first + 1 == end {
            return self.help(first);
        }
        let middle = first.midpoint(end);
        rayon::join(|| self.recruit(first, middle), || self.recruit(middle, end));
    }

    fn help(&self, number: usize) {
        let _duty = assume(Duty::Working);
        let mut last_job = None;
        loop {
            let is_news = |state: usize| {
                state & DISMISSED != 0 || state & OPEN != 0 && last_job != Some(state / ONE_JOB)
            };
            self.wait_until(|| is_news(self.state.load(SeqCst)));
            let enter = |state| (is_news(state) && state & OPEN != 0).then_some(state + ONE_HELPER);
            match self.state.fetch_update(Acquire, Relaxed, enter) {
                Ok(state) => {
                    last_job = Some(state / ONE_JOB);
                    let _leaving = OnExit(|| _ = self.state.fetch_sub(ONE_HELPER, Release));
                    // SAFETY: the job was open, and `share` keeps it until this helper has left.
                    let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                    job(number);
                }
                Err(state) if state & DISMISSED != 0 => return,
                Err(_) => {}
            }
        }
    }

    fn wait_until(&self, is_ready: impl Fn() -> bool) {
        let mut since = None;
        while !spin_until(&is_ready) {
            if since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                std::thread::yield_now();
                continue;
            }
            let bed = self.bed.lock().unwrap_or_else(PoisonError::into_inner);
            self.sleepers.fetch_add(1, SeqCst);
            // Any job is a reason to stay up, even one that ended before this thread woke.
            let job = self.state.load(SeqCst) / ONE_JOB;
            drop(
                self.alarm
                    .wait_while(bed, |()| !is_ready() && self.state.load(SeqCst) / ONE_JOB == job),
            );
            self.sleepers.fetch_sub(1, SeqCst);
            since = None;
        }
    }
}

/// Gives up after a few microseconds.
fn spin_until(is_ready: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        is_ready() || {
            core::hint::spin_loop();
            false
        }
    })
}

/// Gives this thread a duty until the result is dropped.
fn assume(duty: Duty) -> impl Drop {
    let before = DUTY.replace(duty);
    OnExit(move || DUTY.set(before))
}

/// Runs its function at the end of a scope, even one that a panic ends.
struct OnExit<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnExit<F> {
    fn drop(&mut self) {
        self.0();
    }
}
