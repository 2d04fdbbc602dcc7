//! The protocol: every exchange starts with a meeting, at which each rank hands in a [`Note`].
//!
//! Meetings all look alike to the transport, so a rank that has failed or is leaving can answer
//! whichever one the others are waiting at. All ranks read the same notes, and so agree on the outcome.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use bitgrad_ir::{Error, ErrorKind, Result, Sum};

use crate::Transport;
use crate::background::Background;
use crate::note::{LEFT, NOTE_BYTES, Note};

/// One rank's end of a job.
pub struct Group {
    rank: usize,
    count: usize,
    link: Arc<Mutex<Link>>,
    /// Made for the first sum that starts early.
    background: OnceLock<Option<Mutex<Background>>>,
}

struct Link {
    transport: Box<dyn Transport>,
    rank: usize,
    /// Room for one note of each rank.
    notes: Vec<[u8; NOTE_BYTES]>,
    meetings: u64,
    summed_bytes: u64,
    overlapped_bytes: u64,
    /// Whether the last meeting went wrong, so that all ranks know of an error.
    broke_up: bool,
    /// The first rank to have left. There are no more meetings after that.
    left: Option<usize>,
}

impl Group {
    /// Rank `rank` of `count`.
    pub fn new(rank: usize, count: usize, transport: impl Transport + 'static) -> Self {
        let link = Link {
            transport: Box::new(transport),
            rank,
            notes: vec![[0; NOTE_BYTES]; count],
            meetings: 0,
            summed_bytes: 0,
            overlapped_bytes: 0,
            broke_up: false,
            left: None,
        };
        Self { rank, count, link: Arc::new(Mutex::new(link)), background: OnceLock::new() }
    }

    /// Counted from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn count(&self) -> usize {
        self.count
    }

    /// How often the ranks have met. It is a clock that reads the same on all of them.
    pub fn meetings(&self) -> u64 {
        self.link().meetings
    }

    /// The bytes that this rank has put into sums.
    pub fn summed_bytes(&self) -> u64 {
        self.link().summed_bytes
    }

    /// Those of them whose sums were [started](Sum::start) early.
    pub fn overlapped_bytes(&self) -> u64 {
        self.link().overlapped_bytes
    }

    /// Waits until every rank is `doing` the same, and returns the values of each.
    pub fn meet(&self, doing: &'static str, values: [u64; 2]) -> Result<Vec<[u64; 2]>> {
        let link = &mut *self.link();
        link.meet(Note::new(doing, 0, values))?;
        Ok(link.notes().map(|note| note.values).collect())
    }

    /// Ends work that began with a [`meet`](Self::meet), so that it succeeds on every rank or on none.
    pub fn conclude<T>(&self, result: Result<T>) -> Result<T> {
        let mut link = self.link();
        match &result {
            Ok(_) => link.meet(Note::new("finishing", 0, [0; 2]))?,
            Err(error) if !link.broke_up => link.fail(error),
            Err(_) => {}
        }
        result
    }

    /// Every rank's bytes, which may differ in length.
    pub fn gather(&self, doing: &'static str, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let link = &mut *self.link();
        link.meet(Note::new(doing, 0, [own.len() as u64, 0]))?;
        let lengths: Vec<_> = link.notes().map(|note| note.values[0] as usize).collect();
        let longest = lengths.iter().copied().fold(1, usize::max);
        let (mut own, mut all) = (own.to_vec(), vec![0; longest * self.count]);
        own.resize(longest, 0);
        link.transport.gather(&own, &mut all);
        Ok(all.chunks(longest).zip(lengths).map(|(bytes, len)| bytes[..len].to_vec()).collect())
    }

    /// Replaces `bytes` with those of rank 0.
    pub fn broadcast(&self, doing: &'static str, bytes: &mut Vec<u8>) -> Result<()> {
        let link = &mut *self.link();
        link.meet(Note::new(doing, 0, [bytes.len() as u64, 0]))?;
        bytes.resize(Note::from_bytes(&link.notes[0]).values[0] as usize, 0);
        link.transport.broadcast(0, bytes);
        Ok(())
    }

    /// Meets before a sum of this many bytes that passes the transport by, and runs it.
    #[cfg(feature = "nccl")]
    pub(crate) fn summing(
        &self,
        doing: &'static str,
        bytes: usize,
        sum: impl FnOnce(),
    ) -> Result<()> {
        let link = &mut *self.link();
        link.meet_to_sum(doing, bytes).map(|()| sum())
    }

    /// For a rank that waits for something else: the others may still be waiting for its last message.
    #[cfg(feature = "nccl")]
    pub(crate) fn make_progress(&self) {
        if let Some(mut link) = self.link.try_lock().ok().filter(|link| link.left.is_none()) {
            link.transport.make_progress();
        }
    }

    /// Tells the others, at their next meeting, that this rank is gone. It cannot while another
    /// thread of this rank is in an exchange, and then returns false.
    pub(crate) fn leave(&self) -> bool {
        let left = |mut link: MutexGuard<Link>| drop(link.meet(Note::new(LEFT, 0, [0; 2])));
        self.link.try_lock().map(left).is_ok()
    }

    /// A step that has failed may have left sums under way. They end first, so that the meetings stay
    /// in order.
    fn link(&self) -> MutexGuard<'_, Link> {
        if let Some(mut background) = self.background() {
            while background.finish().is_some() {}
        }
        lock(&self.link)
    }

    fn background(&self) -> Option<MutexGuard<'_, Background>> {
        self.background.get()?.as_ref().map(lock)
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    fn meet_to_sum(&mut self, doing: &'static str, bytes: usize) -> Result<()> {
        self.meet(Note::new(doing, bytes, [0; 2]))?;
        self.summed_bytes += bytes as u64;
        Ok(())
    }

    fn sum(&mut self, own: &[f32], total: &mut [f32]) -> Result<()> {
        self.meet_to_sum("adding up values", size_of_val(own))?;
        self.transport.sum(own, total);
        Ok(())
    }

    fn sum_in_background(&mut self, own: &[f32], total: &mut [f32]) -> Result<()> {
        // A rank that has failed attends one meeting, and its next belongs to another step.
        if self.broke_up {
            return Err(Error::new(ErrorKind::Device, "an earlier exchange has failed"));
        }
        self.overlapped_bytes += size_of_val(own) as u64;
        self.transport.set_patient(true);
        let result = self.sum(own, total);
        self.transport.set_patient(false);
        result
    }

    fn notes(&self) -> impl Iterator<Item = Note> {
        self.notes.iter().map(Note::from_bytes)
    }

    fn meet(&mut self, own: Note) -> Result<()> {
        self.meet_with(own, Vec::new())
    }

    /// The others get the error of the lowest rank that has one.
    fn fail(&mut self, error: &Error) {
        let message = error.to_string();
        drop(self.meet_with(Note::failure(error, &message), message.into_bytes()));
    }

    fn meet_with(&mut self, own: Note, mut message: Vec<u8>) -> Result<()> {
        self.broke_up = true;
        if self.left.is_none() {
            self.transport.gather(&own.to_bytes(), self.notes.as_flattened_mut());
            self.meetings += 1;
            let left = self.notes().position(|note| note.says(LEFT));
            self.left = left;
        }
        if let Some(rank) = self.left {
            let message = format!(
                "rank {rank} has left the job, while rank {} is {own}; see its output for the reason",
                self.rank
            );
            return Err(Error::new(ErrorKind::Device, message));
        }
        let failure = (0..).zip(self.notes()).find_map(|(at, note)| Some((at, note.as_failure()?)));
        if let Some((rank, (kind, len))) = failure {
            message.resize(len, 0);
            self.transport.broadcast(rank, &mut message);
            let message = format!("rank {rank} failed: {}", String::from_utf8_lossy(&message));
            return Err(Error::new(kind, message));
        }
        let first = Note::from_bytes(&self.notes[0]);
        if let Some((rank, other)) = (0..).zip(self.notes()).find(|(_, it)| !it.agrees_with(&first))
        {
            let message = format!(
                "rank 0 is {first}, but rank {rank} is {other}; all ranks must run the same steps in the same order"
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        self.broke_up = false;
        Ok(())
    }
}

impl Sum for Group {
    fn sum(&self, own: &[f32], total: &mut [f32]) -> Result<()> {
        assert_eq!(own.len(), total.len());
        if let Some(mut background) = self.background()
            && let Some(result) = background.finish()
        {
            return result.map(|sums| total.copy_from_slice(sums));
        }
        self.link().sum(own, total)
    }

    fn start(&self, own: &[f32]) {
        let spawn = || {
            let link = self.link.clone();
            Background::new(move |own, total| lock(&link).sum_in_background(own, total))
        };
        if let Some(background) = self.background.get_or_init(|| spawn().map(Mutex::new)) {
            lock(background).start(own);
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        drop(self.link());
        self.leave();
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.count)
    }
}
