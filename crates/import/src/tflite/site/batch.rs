//! Whether a file that was made for one size of batch can run at any.
//!
//! It can if the first axis of each tensor that holds data counts the samples, or equal parts of
//! them, and no op works across that axis.

use super::operator::Site;
use crate::tflite::file::Id;

impl Site<'_, '_> {
    /// The size of the batch that the file was made for, unless it leaves that open.
    pub fn batch(&self) -> Option<usize> {
        self.draft.batch
    }

    /// Notes that the op works across these axes of its data.
    pub fn works_across(&mut self, axes: impl IntoIterator<Item = usize>) {
        if self.has_data && axes.into_iter().any(|axis| axis == 0) {
            self.draft.fix_batch();
        }
    }

    /// For an op that regroups its elements: whether each row of the result is within one sample.
    pub fn keeps_samples_apart(&mut self) -> bool {
        let rows = self.info(self.output()).shape.first().copied().flatten();
        let is_apart = rows.zip(self.batch()).is_some_and(|(rows, of)| rows.is_multiple_of(of));
        self.works_across((!is_apart).then_some(0));
        is_apart
    }

    /// Notes if these operands, broadcast to the result, would not line up by samples.
    pub fn check_broadcast(&mut self, ids: &[Id]) {
        let result = &self.info(self.output()).shape;
        let lines_up = |&id: &Id| {
            let shape = &self.info(id).shape;
            match (self.is_data(id), shape.len() == result.len()) {
                (true, is_whole) => is_whole && shape.first() == result.first(),
                (false, is_whole) => !is_whole || shape.first() == Some(&Some(1)),
            }
        };
        self.works_across((!ids.iter().all(lines_up)).then_some(0));
    }
}
