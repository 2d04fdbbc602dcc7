//! LevelDB's sorted table, as far as TensorFlow writes it: without compression or filters.
//!
//! A block is a list of entries, a list of restart points, a byte for its compression and a checksum.
//! The file's footer points to an index block, whose values point to the blocks with the data.

use std::collections::HashMap;

use bitgrad_autograd::Result;
use crc::{CRC_32_ISCSI, Crc, Table};

use crate::limits::damaged;

const FOOTER: usize = 48;
const MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
/// A key repeats the start of the one before it for free, but only 15 times in a row.
const KEY_GROWTH: usize = 32;

pub(super) static CRC32C: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISCSI);

/// A checksum, as files hold it.
pub(super) fn masked(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xa282_ead8)
}

pub(super) fn read(file: &[u8]) -> Result<HashMap<Vec<u8>, Vec<u8>>> {
    let Some((blocks, footer)) =
        file.split_last_chunk::<FOOTER>().filter(|_| file.ends_with(&MAGIC))
    else {
        return Err(damaged("truncated, or not the index of a TensorFlow checkpoint"));
    };
    let broken = || damaged("its table is damaged");
    let mut footer = &footer[..];
    let (_filters, index) = handle(&mut footer).zip(handle(&mut footer)).ok_or_else(broken)?;
    let (mut table, mut end) = (HashMap::new(), 0);
    for (_, mut value) in entries(block(blocks, index)?).ok_or_else(broken)? {
        // Blocks that overlap could make a table of any size.
        let (start, len) = handle(&mut value).filter(|&(at, _)| at >= end).ok_or_else(broken)?;
        let data = entries(block(blocks, (start, len))?).ok_or_else(broken)?;
        table.extend(data.into_iter().map(|(key, value)| (key, value.to_vec())));
        end = start + len;
    }
    Ok(table)
}

/// Takes a varint off the front.
pub(super) fn number(bytes: &mut &[u8]) -> Option<usize> {
    prost::decode_length_delimiter(bytes).ok()
}

/// Where a block starts, and its length.
fn handle(bytes: &mut &[u8]) -> Option<(usize, usize)> {
    number(bytes).zip(number(bytes))
}

fn block(file: &[u8], (start, len): (usize, usize)) -> Result<&[u8]> {
    let parts = || {
        let (checked, rest) = file.get(start..)?.split_at_checked(len.checked_add(1)?)?;
        Some((checked, u32::from_le_bytes(*rest.first_chunk()?)))
    };
    match parts() {
        None => Err(damaged("a block of its table lies outside the file")),
        Some((checked, crc)) if masked(CRC32C.checksum(checked)) != crc => {
            Err(damaged("a block of its table is damaged: the checksum differs"))
        }
        Some(([block @ .., 0], _)) => Ok(block),
        Some(_) => Err(damaged("its table is compressed, which TensorFlow never does")),
    }
}

fn entries(block: &[u8]) -> Option<Vec<(Vec<u8>, &[u8])>> {
    let (rest, restarts) = block.split_last_chunk()?;
    let restarts = usize::try_from(u32::from_le_bytes(*restarts)).ok()?.checked_mul(4)?;
    let mut rest = &rest[..rest.len().checked_sub(restarts)?];
    let (mut entries, mut key) = (Vec::new(), Vec::new());
    let mut allowance = block.len().saturating_mul(KEY_GROWTH);
    while !rest.is_empty() {
        let (shared, fresh, len) = (number(&mut rest)?, number(&mut rest)?, number(&mut rest)?);
        key = [key.get(..shared)?, rest.split_off(..fresh)?].concat();
        allowance = allowance.checked_sub(key.len())?;
        entries.push((key.clone(), rest.split_off(..len)?));
    }
    Some(entries)
}
