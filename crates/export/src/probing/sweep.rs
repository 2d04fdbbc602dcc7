//! Traces the sizes between the ends of the axes whose sizes the user's code reads.
//!
//! Such code may branch on any one of them. So a range that nobody has stated holds only sizes that
//! were traced. A stated one is traced in full where that is cheap, and else rests on the user's word.

use std::collections::HashSet;
use std::path::Path;

use bitgrad_autograd::internal::SizeRead;
use bitgrad_autograd::{Error, ErrorKind, Result};
use bitgrad_runtime::internal::OpenAxis;

use super::ranges::Trial;

/// How many sizes are traced in full: at least the first, and up to the second while that is cheap.
const EVERY_SIZE: [usize; 2] = [256, 4096];
/// The ops that the traces of a cheap range have together.
const CHEAP_OPS: usize = 1 << 20;
/// Those of the samples from any other, and their least number for each axis.
const SAMPLE_OPS: usize = 1 << 14;
const LEAST_SAMPLES: usize = 32;
/// What a trace costs beyond its ops.
const TRACE_OPS: usize = 24;
/// So many bytes of constants cost as much as an op.
const BYTES_PER_OP: usize = 1 << 10;

impl Trial<'_, '_> {
    /// The first size that the user's code reads and that follows this axis. What the library's
    /// ops make of a size grows with it, so that which is the same at both ends does not follow it.
    pub(super) fn read_of(&self, axis: usize) -> Result<Option<SizeRead>> {
        let reads = &self.probes.captures[0].reads;
        for is_high in [false, true].into_iter().filter(|_| !reads.is_empty()) {
            let end = self.trace(&self.probes.with(axis, self.end(axis, is_high)))?;
            if let Some(at) = (0..reads.len()).find(|&at| end.reads.get(at) != Some(&reads[at])) {
                return Ok(Some(reads[at].clone()));
            }
        }
        Ok(None)
    }

    /// `is_cut` says that the network is another behind the ranges that have been found.
    pub(super) fn sweep(&mut self, reads: &[(usize, SizeRead)], is_cut: bool) -> Result<()> {
        let axes: Vec<_> = reads.iter().map(|&(axis, _)| axis).collect();
        let is_free = |(axis, _): &&(usize, _)| self.probes.subject.axes.range(*axis).is_none();
        let Some(&(axis, ref read)) = reads.iter().find(is_free) else {
            return if self.is_cheap(&axes) { self.trace_all(&axes) } else { self.sample(&axes) };
        };
        let OpenAxis { ref name, most: found, multiple, .. } = self.axes[axis].clone();
        // A stream gets as long as it likes, so its whole must not take a branch that no chunk takes.
        if is_cut
            && self.probes.subject.axes.time == Some(axis + 1)
            && let Ok(beyond) = self.trace(&self.probes.with(axis, found + multiple))
        {
            self.admit(beyond)?;
        }
        let mut end = (self.base[axis] / multiple).next_power_of_two() * multiple;
        self.axes[axis].most = end.min(found);
        if axes.len() > 1 || self.count(&axes) > EVERY_SIZE[1] {
            return Err(self.needs_ranges(&axes, read));
        }
        while end < found {
            self.axes[axis].most = (2 * end).min(found);
            if !self.is_cheap(&axes) {
                self.axes[axis].most = end;
                break;
            }
            end *= 2;
        }
        if end < found || !is_cut {
            self.size_reads.push((name.clone(), place_in_file(read)));
        }
        self.trace_all(&axes)
    }

    /// How many combinations of sizes these axes have.
    fn count(&self, axes: &[usize]) -> usize {
        axes.iter().fold(1, |count, &axis| sizes_of(&self.axes[axis]).len().saturating_mul(count))
    }

    fn is_cheap(&self, axes: &[usize]) -> bool {
        let dearest = || {
            let mut sizes = self.base.clone();
            axes.iter().for_each(|&axis| sizes[axis] = self.end(axis, true));
            let bytes = self.trace(&sizes).map_or(0, |capture| self.grown_bytes(&capture));
            self.ops() + bytes / BYTES_PER_OP
        };
        let count = self.count(axes);
        count <= EVERY_SIZE[0] || (count <= EVERY_SIZE[1] && count * dearest() <= CHEAP_OPS)
    }

    fn trace_all(&mut self, axes: &[usize]) -> Result<()> {
        let refits = self.refits;
        for mut point in 0..self.count(axes) {
            let mut sizes = self.base.clone();
            for &axis in axes {
                let (own, count) = (&self.axes[axis], self.count(&[axis]));
                sizes[axis] = own.least + point % count * own.multiple;
                point /= count;
            }
            self.check(&sizes)?;
            // The trial begins again.
            if self.refits > refits {
                break;
            }
        }
        Ok(())
    }

    fn sample(&mut self, axes: &[usize]) -> Result<()> {
        let count = (SAMPLE_OPS / self.ops() / axes.len()).max(LEAST_SAMPLES);
        for &axis in axes {
            let (own, mut seen) = (self.axes[axis].clone(), HashSet::new());
            let is_taken = |size: &usize| {
                (own.least..=own.most).contains(size) && size.is_multiple_of(own.multiple)
            };
            let sizes = usual_sizes().filter(is_taken).chain(sizes_of(&own));
            for size in sizes.filter(|&size| seen.insert(size)).take(count) {
                self.check(&self.probes.with(axis, size))?;
            }
        }
        Ok(())
    }

    fn ops(&self) -> usize {
        self.lowered.nodes.len() + TRACE_OPS
    }

    fn needs_ranges(&self, axes: &[usize], read: &SizeRead) -> Error {
        let names: Vec<_> = axes.iter().map(|&axis| &*self.axes[axis].name).collect();
        let call = |&axis: &usize| {
            let OpenAxis { name, least, .. } = &self.axes[axis];
            format!(".with_axis_range({name:?}, {least}..={})", (4 * self.base[axis]).max(4096))
        };
        let is_free = |&&axis: &&usize| self.probes.subject.axes.range(axis).is_none();
        let message = format!(
            "`Tensor::{}` lets the model's code branch on `{}`, and export cannot trace every size; \
             state a range in which it does not, as in `network{}`",
            read.method,
            names.join("` and `"),
            axes.iter().filter(is_free).map(call).collect::<String>(),
        );
        read.origin.blame(Error::new(ErrorKind::Unsupported, message))
    }
}

fn sizes_of(axis: &OpenAxis) -> impl ExactSizeIterator<Item = usize> + use<> {
    (axis.least..axis.most + 1).step_by(axis.multiple)
}

/// Those that code is likeliest to name, first.
fn usual_sizes() -> impl Iterator<Item = usize> {
    let powers = || (1..=14).map(|exponent| 1 << exponent);
    let round = [10, 50, 100, 200, 224, 300, 500, 1000, 2000, 8000, 10_000, 16_000];
    powers().chain(round).chain(powers().flat_map(|power| [power - 1, power + 1]))
}

/// Without the source's folders, which are no business of whoever gets the model.
fn place_in_file(read: &SizeRead) -> String {
    let location = read.origin.location;
    let file = Path::new(location.file()).file_name().unwrap_or_default();
    format!("`Tensor::{}` at {}:{}", read.method, file.display(), location.line())
}
