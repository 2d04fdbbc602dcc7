//! Reading rows from a file in either order.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::ops::Range;

use bitgrad_autograd::{Error, Result};
use tempfile::SpooledTempFile;

use super::header::Header;

/// The largest copy that stays in memory.
const IN_MEMORY: usize = 64 << 20;
/// The bytes of rows that are transposed at a time.
const BLOCK: usize = 16 << 20;
/// The columns that are read at a time, so that each write fills whole cache lines.
const TILE: usize = 64;

#[derive(Debug)]
pub struct Storage {
    file: BufReader<File>,
    /// The values of a Fortran-order file, in C order.
    copy: Option<SpooledTempFile>,
}

impl Storage {
    pub fn new(file: BufReader<File>) -> Self {
        Self { file, copy: None }
    }

    /// Fills `out` with the rows' elements as they are stored, but in C order.
    pub fn read_rows(&mut self, header: &Header, indices: &[usize], out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let row = out.len() / indices.len();
        if !header.fortran || row == header.element.width {
            return Ok(gather(&mut self.file, header.offset, indices, out)?);
        }
        let block = (BLOCK / row).max(1);
        let blocks =
            (0..header.rows()).step_by(block).map(|start| start..header.rows().min(start + block));
        let copy = match &mut self.copy {
            Some(copy) => copy,
            None if indices.iter().copied().eq(0..header.rows()) => {
                let mut blocks = blocks.zip(out.chunks_mut(block * row));
                return Ok(blocks
                    .try_for_each(|(rows, out)| transpose(&mut self.file, header, rows, out))?);
            }
            None => {
                let (mut copy, mut out) = (SpooledTempFile::new(IN_MEMORY), Vec::new());
                for rows in blocks {
                    out.resize(rows.len() * row, 0);
                    transpose(&mut self.file, header, rows, &mut out)?;
                    copy.write_all(&out).map_err(|error| {
                        Error::io(std::env::temp_dir(), error).context("copying it into C order")
                    })?;
                }
                self.copy.insert(copy)
            }
        };
        Ok(gather(copy, 0, indices, out)?)
    }
}

/// Fills `out` with pieces of one size, each at its index among those from `offset` on.
fn gather(
    file: &mut (impl Read + Seek),
    offset: u64,
    indices: &[usize],
    out: &mut [u8],
) -> io::Result<()> {
    let (size, mut reader, mut rest) = (out.len() / indices.len(), Reader::new(file)?, out);
    for run in indices.chunk_by(|a, b| a + 1 == *b) {
        let out = rest.split_off_mut(..run.len() * size).expect("there is a piece for each index");
        reader.read_at(offset + run[0] as u64 * size as u64, out)?;
    }
    Ok(())
}

/// Fills `out` with some rows of a Fortran-order file.
fn transpose(
    file: &mut BufReader<File>,
    header: &Header,
    rows: Range<usize>,
    out: &mut [u8],
) -> io::Result<()> {
    let width = header.element.width;
    let (row, column) = (out.len() / rows.len(), rows.len() * width);
    let (columns, mut reader) = (row / width, Reader::new(file)?);
    let mut tile = vec![0; TILE.min(columns) * column];
    for first in (0..columns).step_by(TILE) {
        let tile = &mut tile[..TILE.min(columns - first) * column];
        for (position, values) in (first..).zip(tile.chunks_exact_mut(column)) {
            let reversed = |(rest, at), dim| (rest / dim, at * dim + rest % dim);
            let (_, stored) = header.row_shape().iter().rfold((position, 0), reversed);
            let element = stored as u64 * header.rows() as u64 + rows.start as u64;
            reader.read_at(header.offset + element * width as u64, values)?;
        }
        let rows = out.chunks_exact_mut(row).map(|row| &mut row[first * width..]);
        match width {
            1 => scatter::<1>(tile, column, rows),
            2 => scatter::<2>(tile, column, rows),
            4 => scatter::<4>(tile, column, rows),
            _ => scatter::<8>(tile, column, rows),
        }
    }
    Ok(())
}

/// Starts each row with its element of each of the tile's columns, which take `column` bytes.
fn scatter<'a, const WIDTH: usize>(
    tile: &[u8],
    column: usize,
    rows: impl Iterator<Item = &'a mut [u8]>,
) {
    let elements = tile.as_chunks::<WIDTH>().0;
    for (at, row) in rows.enumerate() {
        let from = elements[at..].iter().step_by(column / WIDTH);
        row.as_chunks_mut().0.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
    }
}

/// Seeks from where it is, which keeps what a buffer holds.
struct Reader<'f, F> {
    file: &'f mut F,
    position: u64,
}

impl<'f, F: Read + Seek> Reader<'f, F> {
    fn new(file: &'f mut F) -> io::Result<Self> {
        Ok(Self { position: file.stream_position()?, file })
    }

    fn read_at(&mut self, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.seek_relative(start as i64 - self.position as i64)?;
        self.position = start + bytes.len() as u64;
        self.file.read_exact(bytes)
    }
}
