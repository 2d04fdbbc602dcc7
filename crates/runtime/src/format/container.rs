//! The header, and where the description and the data lie behind it.

use alloc::vec::Vec;
use core::ops::Range;

use bitgrad_ir::FileKind;

use super::checksum::crc32;
use super::wire::Reader;
use super::{Description, sections, version_1};
use crate::limits::Budget;
use crate::{Error, Limits};

const MAGIC: [u8; 8] = *b"\x89BNN\r\n\x1a\n";
const VERSION_AT: Range<usize> = 8..12;
const CHECKSUM_AT: Range<usize> = 12..16;
const LENGTH_AT: Range<usize> = 16..24;
pub(crate) const HEADER_BYTES: usize = LENGTH_AT.end;

/// The newest version of the format that this crate reads, and the one that it writes.
pub const VERSION: u32 = 2;

/// The data, and each constant in it, start on a multiple of this many bytes.
pub const DATA_ALIGNMENT: usize = 4;

/// The bytes of a file.
pub fn write(description: &Description, data: &[u8]) -> Vec<u8> {
    let mut file = head(description);
    file.extend(data);
    seal(&mut file);
    file
}

/// All of a file that comes before its data. The whole must then be [sealed](seal).
pub fn head(description: &Description) -> Vec<u8> {
    let mut file = Vec::from(MAGIC);
    file.extend(VERSION.to_le_bytes());
    file.resize(HEADER_BYTES, 0);
    sections::put(description, &mut file);
    file.resize(file.len().next_multiple_of(DATA_ALIGNMENT), 0);
    file
}

/// The checksum in the header of a file that has been read.
pub(crate) fn checksum_of(file: &[u8]) -> &[u8] {
    &file[CHECKSUM_AT]
}

/// Fills in the length and the checksum of a file that has at least its header.
pub fn seal(file: &mut [u8]) {
    let length = file.len() as u64;
    file[LENGTH_AT].copy_from_slice(&length.to_le_bytes());
    let checksum = crc32(&file[CHECKSUM_AT.end..]);
    file[CHECKSUM_AT].copy_from_slice(&checksum.to_le_bytes());
}

/// The length that a file claims, given its first [`HEADER_BYTES`] or all of it.
pub(crate) fn claimed_length(start: &[u8], limits: &Limits) -> Result<u64, Error> {
    require!(Format: !start.is_empty(), "the file is empty");
    let starts_right = start.iter().zip(MAGIC).all(|(&byte, wanted)| byte == wanted);
    require!(Format: starts_right, "this is not a .bnn model{}", FileKind::PackedModel.hint(start));
    require!(Format: start.len() >= HEADER_BYTES, "the model is truncated within its header");
    let (version, length) = (field(start, VERSION_AT), field(start, LENGTH_AT));
    require!(Format: version > 0, "the model is damaged: there is no format version 0");
    require!(
        Unsupported: version <= VERSION.into(),
        "the model has format version {version}, and this bitgrad-runtime reads up to version {VERSION}; upgrade it"
    );
    limits.check_file(length)?;
    Ok(length)
}

/// A file's description, and the offset of its data.
pub fn read(file: &[u8]) -> Result<(Description, usize), Error> {
    let limits = Limits::default();
    read_within(file, &limits, &mut limits.memory(1))
}

pub(crate) fn read_within(
    file: &[u8],
    limits: &Limits,
    memory: &mut Budget,
) -> Result<(Description, usize), Error> {
    let (length, actual) = (claimed_length(file, limits)?, file.len() as u64);
    require!(Format: actual >= length, "the model is truncated: it has {actual} of {length} bytes");
    require!(Format: actual == length, "the model is damaged: it goes on after the {length} bytes that its header claims");
    let intact = field(file, CHECKSUM_AT) == u64::from(crc32(&file[CHECKSUM_AT.end..]));
    require!(Format: intact, "the model is damaged: its checksum does not match");
    let mut reader = Reader { rest: &file[HEADER_BYTES..], limits, memory };
    let take = if field(file, VERSION_AT) == 1 { version_1::take } else { sections::take };
    let description = take(&mut reader)?;
    description.check()?;
    Ok((description, (file.len() - reader.rest.len()).next_multiple_of(DATA_ALIGNMENT)))
}

fn field(file: &[u8], at: Range<usize>) -> u64 {
    file[at].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
