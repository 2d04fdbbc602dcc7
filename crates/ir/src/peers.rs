//! The other processes of a job, as an op sees them.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;
use core::hash::{Hash, Hasher};

use crate::{Op, Place, Plan, Result};

/// Adds up values over all ranks of a job.
pub trait Sum: Send + Sync {
    /// Waits for every rank, and gives each the same `total`. The slices have one length.
    ///
    /// If any sums have been started, it finishes the oldest, whose terms `own` must be.
    fn sum(&self, own: &[f32], total: &mut [f32]) -> Result<()>;

    /// Lets a later [`sum`](Self::sum) get under way, and returns at once. Other ranks cannot tell
    /// a sum that was started from one that was not.
    fn start(&self, own: &[f32]);
}

/// Those with whom [`Op::AllReduce`](crate::Op::AllReduce) adds. Clones are equal.
#[derive(Clone)]
pub struct Peers(pub Arc<dyn Sum>);

impl PartialEq for Peers {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Peers {}

impl Hash for Peers {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).addr().hash(state);
    }
}

impl fmt::Debug for Peers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Peers")
    }
}

/// An all-reduce whose terms exist long before its node.
#[derive(Clone, Debug)]
pub struct EarlySum {
    /// It can start once this many of the plan's nodes have run.
    pub start: usize,
    /// The position of its node.
    pub node: usize,
    /// Those with whom it adds.
    pub peers: Peers,
    /// Where its terms lie in the arena, from `start` until the node has run.
    pub terms: core::ops::Range<usize>,
}

impl Plan {
    /// The all-reduces that can be under way while a product runs.
    ///
    /// All sums start in the order of their nodes, early or not. So ranks agree on that order
    /// whatever their plans, and even if some run eagerly.
    pub fn early_sums(&self) -> Vec<EarlySum> {
        let (graph, mut sums) = (self.graph(), Vec::new());
        // How many nodes must have run for each value to exist.
        let mut ready = vec![0; graph.value_count()];
        let (mut earliest, mut last_product) = (0, None);
        for (position, node) in graph.nodes().iter().enumerate() {
            let ran =
                if graph.is_view(node) { ready[node.operands[0].index()] } else { position + 1 };
            node.results.iter().for_each(|result| ready[result.index()] = ran);
            if node.op.is_product() || matches!(node.op, Op::Scan(_)) {
                last_product = Some(position);
            }
            let Op::AllReduce(peers) = &node.op else { continue };
            let own = node.operands[0];
            let start = ready[own.index()].max(earliest);
            earliest = match self.place(own) {
                Place::Arena(offset) if last_product >= Some(start) => {
                    let terms = offset..offset + graph.type_of(own).bytes();
                    sums.push(EarlySum { start, node: position, peers: peers.clone(), terms });
                    start
                }
                _ => position + 1,
            };
        }
        sums
    }
}
