//! Commits a step's new rows of a table, and touches no others.

use super::{Var, Vars};
use crate::storage::Bytes;
use crate::tensor::Content;
use crate::{Result, try_ops};

impl Vars {
    /// All of [`Self::write_rows`] that can fail. It copies a table that a snapshot shares, and
    /// applies the constraint once to the rows that no step has written.
    pub(crate) fn prepare_for_rows(&mut self, var: &Var) -> Result<()> {
        let (position, device) = (var.position(), self.device);
        let table = &mut self.entries[position].1;
        if let Some(constraint) = &var.0.constraint
            && !self.constrained.contains(&position)
        {
            *table = try_ops(|| constraint.apply(table))?.stored()?;
            self.constrained.insert(position);
        }
        let Content::Stored(storage) = &mut table.content else { return Ok(()) };
        storage.host()?;
        Bytes::overwrite(storage, device, 0, &[])
    }

    /// Of the rows for one position, the first counts.
    pub(crate) fn write_rows(&mut self, var: &Var, positions: &[i32], rows: &[u8]) {
        let Content::Stored(storage) = &mut self.entries[var.position()].1.content else { return };
        let table = Bytes::own_buffer(storage).expect("it has been prepared");
        let len = rows.len() / positions.len();
        for (&position, row) in positions.iter().zip(rows.chunks(len)).rev() {
            table[position as usize * len..][..len].copy_from_slice(row);
        }
    }
}
