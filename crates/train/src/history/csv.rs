//! A history as a table.

use std::collections::HashMap;
use std::iter::once;
use std::path::Path;

use bitgrad_autograd::Result;
use bitgrad_data::save::{FileFormat, as_text, write_atomically};

use super::History;

impl History {
    /// A header, then a row for each epoch, counted from 1. A metric that an epoch lacks is blank.
    pub fn to_csv(&self) -> String {
        const IN_MEMORY: &str = "rows of one length are written to memory";
        let (names, mut writer) = (self.names(), csv::Writer::from_writer(Vec::new()));
        let header = once("epoch".into()).chain(names.iter().map(|name| as_text(name)));
        writer.write_record(header).expect(IN_MEMORY);
        for (epoch, metrics) in (1usize..).zip(&self.epochs) {
            let means: HashMap<_, _> = metrics.iter().collect();
            let cells =
                names.iter().map(|name| means.get(name).map_or(String::new(), f32::to_string));
            writer.write_record(once(epoch.to_string()).chain(cells)).expect(IN_MEMORY);
        }
        String::from_utf8(writer.into_inner().expect(IN_MEMORY)).expect("every cell is a string")
    }

    /// Writes [`to_csv`](Self::to_csv) to a file, atomically.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save_csv(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path, FileFormat::History, self.to_csv().as_bytes())
    }
}
