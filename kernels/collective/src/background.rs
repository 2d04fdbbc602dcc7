//! A thread that takes a rank's part in sums, one after another, while the rank goes on computing.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use bitgrad_ir::Result;

/// The terms and the total of one sum.
type Buffers = [Vec<f32>; 2];

pub(crate) struct Background {
    jobs: Sender<Buffers>,
    done: Receiver<(Buffers, Result<()>)>,
    under_way: usize,
    /// Each step starts the same sums in the same order, so the oldest has the size wanted next.
    spare: VecDeque<Buffers>,
}

impl Background {
    /// `None` if the system has no thread to give. The thread ends when this is dropped.
    pub fn new(sum: impl Fn(&[f32], &mut [f32]) -> Result<()> + Send + 'static) -> Option<Self> {
        let ((jobs, waiting), (report, done)) = (channel::<Buffers>(), channel());
        let work = move || {
            waiting.into_iter().try_for_each(|[own, mut total]| {
                total.resize(own.len(), 0.0);
                let result = sum(&own, &mut total);
                report.send(([own, total], result)).ok()
            })
        };
        thread::Builder::new().name("bitgrad-sums".into()).spawn(work).ok()?;
        Some(Self { jobs, done, under_way: 0, spare: VecDeque::new() })
    }

    pub fn start(&mut self, own: &[f32]) {
        let [mut terms, total] = self.spare.pop_front().unwrap_or_default();
        own.clone_into(&mut terms);
        self.jobs.send([terms, total]).expect("the thread waits for jobs");
        self.under_way += 1;
    }

    /// Waits for the oldest sum, if any is under way.
    pub fn finish(&mut self) -> Option<Result<&[f32]>> {
        self.under_way = self.under_way.checked_sub(1)?;
        let (buffers, result) = self.done.recv().expect("the thread answers each job");
        self.spare.push_back(buffers);
        self.spare.back().map(|[_, total]| result.map(|()| &total[..]))
    }
}
