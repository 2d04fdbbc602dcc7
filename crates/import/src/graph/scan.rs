//! Loops over the positions along an axis.
//!
//! A loop's step lies in the graph like any other nodes. It starts with stand-ins for what the step
//! takes, and consists of all that follows from those. So the passes need not know of loops.

#[derive(Clone, Copy)]
pub(crate) enum Scan {
    /// Stands for a state. Its operand is the first value of that.
    State,
    /// Stands for one position along this axis of its operand.
    Position(usize),
    /// Takes the stand-ins for so many states and sequences, which are neighbouring nodes. Then come
    /// the next states, and the outputs of a step. Only [`Scan::Result`] reads it.
    Loop { states: usize, sequences: usize, axis: usize, reverse: bool },
    /// One of a loop's last states, or behind those, of its outputs stacked along its axis.
    Result(usize),
}
