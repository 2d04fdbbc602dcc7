//! A loop over time, as one op.

use alloc::vec::Vec;
use core::hash::{Hash, Hasher};

use crate::{Effect, Graph, Op, Origin, Shape, Type, TypeError};

/// Whether the `scan` feature is on. Without it no [`Scan`] can be made, and a program links none of the
/// code that this guards.
pub const HAS_SCANS: bool = cfg!(feature = "scan");

/// The most operands, and the most results, that a scan may have.
pub const MAX_SCAN_OPERANDS: usize = 128;

/// Runs a body graph once for each position of some sequences.
///
/// The operands are the *carried* values' first states, the *sequences*, and the *shared* values, such
/// as weights. The body's inputs are the same, but for one position of each sequence. Its outputs are
/// the next states, and then the values to be *stacked* along a new axis. The results are the last
/// states and the stacks.
///
/// The body is unfused, and each backend runs the passes on it. So a scan has the bits of the loop
/// that it stands for.
#[derive(Clone, Debug)]
pub struct Scan {
    pub(crate) body: Graph,
    pub(crate) layout: ScanLayout,
    origins: Vec<Origin>,
}

/// Which of a scan's operands and results are what.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScanLayout {
    /// How many values are carried.
    pub carried: usize,
    /// The time axis of each sequence. It is not the last axis of a packed dtype.
    pub sequences: Vec<usize>,
    /// The time axis of each stack, likewise.
    pub stacked: Vec<usize>,
    /// Whether it starts at the last position. Stacks keep the order of the sequences.
    pub reverse: bool,
}

impl Scan {
    /// Checks that the body fits the layout. `origins` has an entry for each of the body's tags, or none.
    pub fn new(body: Graph, layout: ScanLayout, origins: Vec<Origin>) -> Result<Self, TypeError> {
        require!(Shape: HAS_SCANS, "a scan needs the `scan` feature");
        let (inputs, outputs) = (body.types_of(&body.inputs), body.types_of(&body.outputs));
        let ScanLayout { carried, ref sequences, ref stacked, .. } = layout;
        require!(
            Shape: carried.saturating_add(sequences.len()) <= inputs.len() && carried + stacked.len() == outputs.len(),
            "the body does not fit the scan"
        );
        // One result is left for the probe for NaN.
        require!(
            Shape: inputs.len().max(outputs.len()) < MAX_SCAN_OPERANDS,
            "a step takes or gives {MAX_SCAN_OPERANDS} tensors or more"
        );
        for (position, (before, after)) in inputs.iter().zip(&outputs).take(carried).enumerate() {
            require!(Shape: before.shape == after.shape, "state {position} is {before}, but a step makes it {after}");
            require!(DType: before == after, "state {position} is {before}, but a step makes it {after}");
        }
        for node in &body.nodes {
            let is_plain = !matches!(node.op, Op::Scan(_))
                && matches!(node.op.effect(), Effect::Pure | Effect::MayFail);
            require!(Shape: is_plain, "a step cannot hold `{}`", node.op.name());
        }
        Ok(Self { body, layout, origins })
    }

    /// One step.
    pub fn body(&self) -> &Graph {
        &self.body
    }

    /// Which operands and results are what.
    pub fn layout(&self) -> &ScanLayout {
        &self.layout
    }

    /// Where the body's node with this tag came from, if that is known.
    pub fn origin(&self, tag: u32) -> Option<&Origin> {
        self.origins.get(tag as usize)
    }

    /// The position of the first shared operand.
    pub fn first_shared(&self) -> usize {
        self.layout.carried + self.layout.sequences.len()
    }

    /// The number of steps, given operands that have passed the shape rule.
    pub fn length(&self, operands: &[Type]) -> usize {
        operands[self.layout.carried].shape[self.layout.sequences[0]]
    }

    /// The positions, in the order in which the steps take them.
    pub fn positions(&self, length: usize) -> impl Iterator<Item = usize> + use<> {
        let reverse = self.layout.reverse;
        (0..length).map(move |step| if reverse { length - 1 - step } else { step })
    }

    pub(crate) fn infer(&self, operands: &[Type]) -> Result<Vec<Type>, TypeError> {
        let ScanLayout { carried, ref sequences, ref stacked, .. } = self.layout;
        let mut expected = self.body.types_of(&self.body.inputs);
        let first = operands.get(carried).zip(sequences.first());
        let length = first.and_then(|(ty, &axis)| ty.shape.get(axis)).copied().unwrap_or(0);
        require!(Shape: length > 0, "a scan needs a sequence of at least one step");
        require!(Shape: i32::try_from(length).is_ok(), "a sequence of {length} steps is too long");
        for (ty, &axis) in expected[carried..].iter_mut().zip(sequences) {
            *ty = ty.stacked(axis, length)?;
        }
        require!(Shape: expected == operands, "expected {expected:?}, but got {operands:?}");
        let mut results = self.body.types_of(&self.body.outputs);
        for (ty, &axis) in results[carried..].iter_mut().zip(stacked) {
            *ty = ty.stacked(axis, length)?;
        }
        Ok(results)
    }
}

/// Origins say nothing of what it computes.
impl PartialEq for Scan {
    fn eq(&self, other: &Self) -> bool {
        HAS_SCANS && self.layout == other.layout && self.body == other.body
    }
}

impl Eq for Scan {}

impl Hash for Scan {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.layout, self.body.nodes.len()).hash(state);
    }
}

impl Type {
    /// That of `length` such values, stacked along a new axis. Each keeps its rows.
    pub fn stacked(self, axis: usize, length: usize) -> Result<Self, TypeError> {
        let fits = axis.saturating_add(self.is_packed().into()) <= self.shape.rank();
        require!(Shape: fits, "{self} cannot be stacked along axis {axis}");
        let (front, back) = self.shape.split_at(axis);
        Ok(Self { shape: Shape::join(&[front, &[length], back])?, ..self })
    }

    /// How such a value lies in a stack along `axis`: in so many runs, of so many bytes each.
    pub fn runs_in_stack(self, axis: usize) -> (usize, usize) {
        let runs: usize = self.shape[..axis].iter().product();
        (runs, self.bytes() / runs.max(1))
    }
}
