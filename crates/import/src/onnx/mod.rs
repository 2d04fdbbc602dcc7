//! Reads ONNX models, with or without QONNX's quantizers.
//!
//! `file` decodes the messages, and `tensors` their elements. `walk` visits the nodes that the
//! outputs need, and `ops` writes each in terms of `layout`, which keeps the channels last and
//! folds the constants. Whatever cannot be imported is noted on the way, so that one error names it all.

mod file;
mod interface;
mod node;
mod ops;
mod parameters;
mod precisions;
mod refusals;
mod tensors;
mod walk;

use std::path::Path;

use bitgrad_autograd::Result;

use crate::graph::Graph;
use crate::layout::Writer;
use crate::limits::{Budget, Limits};
use file::File;
use interface::Port;
use walk::Walk;

/// `input_shapes` has one sample's shape for the first inputs. With `output_layers`, those nodes or
/// tensors are the outputs, and what lies behind them is not read.
pub(crate) fn read(
    path: &Path,
    limits: Limits,
    input_shapes: &[Vec<usize>],
    output_layers: &[String],
) -> Result<Graph> {
    let file = File::open(path, limits)?;
    let inputs = interface::inputs(&file.graph, input_shapes)?;
    let outputs = interface::outputs(&file.graph, output_layers)?;
    let written = |is_per_sample| {
        let plain = inputs.iter().map(|port| port.input.clone()).collect();
        let budget =
            Budget::from_source(file.max_constant_bytes, "by the file's size and `max_bytes`");
        let writer = Writer::new(plain, is_per_sample, budget);
        let results = Walk::new(&file, &writer, &inputs, limits.max_layers).results(&outputs)?;
        writer.finish(&results)
    };
    // What cannot be done for each sample by itself keeps the file's batch of 1.
    if !inputs.is_empty() && inputs.iter().all(Port::has_one_sample) {
        return written(true).or_else(|_| written(false));
    }
    written(false)
}
