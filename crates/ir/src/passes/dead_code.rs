use alloc::sync::Arc;
use alloc::vec;

use crate::{Effect, Graph, HAS_SCANS, Op, Pooling};

/// Removes the nodes that no output depends on.
///
/// An op that can fault stays, so that a bad index fails a compiled step as it fails an eager one.
/// So does an all-reduce, which other ranks wait for.
pub fn remove_dead_code(graph: &mut Graph) {
    let mut needed = vec![false; graph.value_count()];
    graph.outputs.iter().for_each(|output| needed[output.index()] = true);
    graph.nodes.reverse();
    graph.nodes.retain_mut(|node| {
        if let Op::Pool(kind @ Pooling::MaxWithTap, _) = &mut node.op
            && !needed[node.results[1].index()]
        {
            *kind = Pooling::Max;
            node.results.pop();
        }
        if HAS_SCANS
            && let Op::Scan(scan) = &mut node.op
            && node.results.iter().any(|result| !needed[result.index()])
        {
            let scan = Arc::make_mut(scan);
            for result in (scan.layout.carried..node.results.len()).rev() {
                if !needed[node.results[result].index()] && node.results.len() > 1 {
                    scan.layout.stacked.remove(result - scan.layout.carried);
                    scan.body.outputs.remove(result);
                    node.results.remove(result);
                }
            }
            remove_dead_code(&mut scan.body);
        }
        let must_run = match node.op.effect() {
            Effect::MayFail | Effect::Collective => true,
            Effect::Pure | Effect::Random => false,
        };
        let keep = must_run || node.results.iter().any(|result| needed[result.index()]);
        if keep {
            node.operands.iter().for_each(|operand| needed[operand.index()] = true);
        }
        keep
    });
    graph.nodes.reverse();
}
