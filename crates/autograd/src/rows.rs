//! The gradient of a table of which a step looks up a few rows.

use crate::Tensor;

/// A tensor that is zero but for some positions along its first axis.
#[derive(Clone, Debug)]
pub(crate) struct Rows {
    /// They rise, and may repeat, since shapes cannot follow the data.
    pub positions: Tensor,
    /// A row for each. One whose position repeats the one before is zeros.
    pub values: Tensor,
    /// That of the first axis.
    pub size: usize,
}

impl Rows {
    /// Adds up the rows of equal positions, in the order in which a scatter would.
    #[track_caller]
    pub fn merged(positions: &Tensor, values: &Tensor, size: usize) -> Self {
        let (count, order) = (positions.elements(), positions.argsort(0));
        let positions = positions.gather(0, &order);
        let is_first = positions.not_equal(positions.pad(0, 1, 0, -1).slice(0, ..count));
        let run = is_first.cumsum(0) - 1;
        let sums = values.gather(0, &order).scatter_add(0, &run, count).gather(0, &run);
        let column = [vec![count], vec![1; values.rank() - 1]].concat();
        Self { positions, values: is_first.reshape(column).select(sums, 0.0), size }
    }

    #[track_caller]
    pub fn to_dense(&self) -> Tensor {
        self.values.scatter_add(0, &self.positions, self.size)
    }
}
