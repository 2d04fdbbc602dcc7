//! Cuts an image into bands, and works out which rows each stage of a chain makes for each.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use bitgrad_ir::{AxisMap, Graph, Node};

use super::{row_bytes, window_of};

/// What the stage with the largest rows makes for one band.
const BAND_BYTES: usize = 112 << 10;

/// One call of one stage's kernel.
pub(super) struct Band {
    pub stage: usize,
    /// Among the stage's.
    pub kernel: usize,
    /// Rows of an image. Behind the first stage, they start the line buffer of the stage before.
    pub input: Range<usize>,
    pub padding: [usize; 2],
    pub output: Range<usize>,
    /// The rows of the stage's line buffer that the next stage needs again. They move to its start,
    /// and the output follows them.
    pub kept: Range<usize>,
}

/// Cuts the chain's output rows into up to `count` segments, and each of those into bands. Segments
/// make again the rows that they share.
pub(super) fn segments(graph: &Graph, chain: &[Node], count: usize) -> Vec<Vec<Band>> {
    let map = |node: &Node| {
        let [input, output] =
            [node.operands[0], node.results[0]].map(|it| graph.type_of(it).shape[1]);
        AxisMap::new(window_of(&node.op).expect("it is in a chain").axes()[0], input, output)
    };
    let maps: Vec<AxisMap> = chain.iter().map(map).collect();
    // The most bytes that a stage makes for one row of the last.
    let bytes = chain.iter().zip(&maps).skip(1).fold(0, |bytes: usize, (node, map)| {
        bytes.max(row_bytes(graph.type_of(node.operands[0]))).saturating_mul(map.stride)
    });
    let rows = 0..maps[maps.len() - 1].output;
    let bands = |rows: Range<usize>| {
        let mut held = vec![0..0; maps.len()];
        let count = rows.len().div_ceil((BAND_BYTES / bytes).max(1));
        parts(rows, count).flat_map(|rows| calls(&maps, rows, &mut held)).collect()
    };
    parts(rows, count).map(bands).collect()
}

fn parts(rows: Range<usize>, count: usize) -> impl Iterator<Item = Range<usize>> {
    let count = count.min(rows.len());
    let (least, longer) = (rows.len() / count, rows.len() % count);
    let edge = move |part: usize| rows.start + part * least + part.min(longer);
    (0..count).map(move |part| edge(part)..edge(part + 1))
}

/// The calls that make these rows of the last stage. `held` are the rows in each line buffer.
fn calls(maps: &[AxisMap], mut wanted: Range<usize>, held: &mut [Range<usize>]) -> Vec<Band> {
    let mut calls = Vec::new();
    for (stage, map) in maps.iter().enumerate().rev() {
        let before = core::mem::replace(&mut held[stage], wanted.clone());
        // At the bottom, a buffer may hold all that is wanted. Its last row is then made again.
        let output = before.end.clamp(wanted.start, wanted.end - 1)..wanted.end;
        let kept = match output.start > wanted.start {
            true => wanted.start - before.start..output.start - before.start,
            false => 0..0,
        };
        let first = map.position(output.start, 0);
        let end = (first + map.span(output.len()).cast_signed()).cast_unsigned();
        wanted = first.max(0).cast_unsigned()..end.min(map.input);
        let padding = [first.min(0).unsigned_abs(), end - wanted.end];
        calls.push(Band { stage, kernel: 0, input: wanted.clone(), padding, output, kept });
    }
    calls.reverse();
    calls
}
