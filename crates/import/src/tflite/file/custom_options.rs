//! A custom op's options: a FlexBuffers map of whole numbers, words and short lists.
//!
//! The `flexbuffers` crate panics on a damaged map, so this little of the format is read here.

use bitgrad_autograd::Result;

use crate::limits::damaged;

/// More entries, or a longer word, than any op has.
const MOST: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Setting<'a> {
    Number(i64),
    Word(&'a [u8]),
    /// One number for each axis of an image.
    Four([i64; 4]),
    Other,
}

pub(crate) struct CustomOptions<'a>(Vec<(&'a [u8], Setting<'a>)>);

impl<'a> CustomOptions<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        Bytes(bytes).map().map(Self).ok_or_else(|| damaged("its options are damaged"))
    }

    pub fn get(&self, key: &str) -> Option<Setting<'a>> {
        self.0.iter().find(|(name, _)| *name == key.as_bytes()).map(|(_, setting)| *setting)
    }
}

struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    /// The buffer ends with the root's offset, type and width. In front of a map's values lie the
    /// offset of its keys, their width and their number, and behind the values their types.
    fn map(&self) -> Option<Vec<(&'a [u8], Setting<'a>)>> {
        const MAP: u8 = 9;
        let [rest @ .., root_type, root_width] = self.0 else { return None };
        let (root_width, width) = (usize::from(*root_width), 1usize << (root_type & 3));
        let values = self.target(rest.len().checked_sub(root_width)?, root_width)?;
        let head = values.checked_sub(3 * width).filter(|_| root_type >> 2 == MAP)?;
        let (keys, key_width) = (self.target(head, width)?, self.size(head + width, width)?);
        let count = self.size(head + 2 * width, width).filter(|&count| count <= MOST)?;
        let entry = |index: usize| {
            let key = self.target(keys.checked_add(index.checked_mul(key_width)?)?, key_width)?;
            let kind = *self.0.get(values + count * width + index)?;
            Some((self.word(key)?, self.setting(values + index * width, width, kind)?))
        };
        (0..count).map(entry).collect()
    }

    /// The low two bits of a type give the width of what an offset points to.
    fn setting(&self, at: usize, width: usize, kind: u8) -> Option<Setting<'a>> {
        const SIGNED: u8 = 1;
        const UNSIGNED: u8 = 2;
        const STRING: u8 = 5;
        const LIST: u8 = 10;
        const LIST_OF_SIGNED: u8 = 11;
        Some(match kind >> 2 {
            SIGNED => Setting::Number(self.signed(at, width)?),
            UNSIGNED => Setting::Number(self.unsigned(at, width)?.try_into().ok()?),
            STRING => Setting::Word(self.word(self.target(at, width)?)?),
            LIST | LIST_OF_SIGNED => {
                let (first, width) = (self.target(at, width)?, 1 << (kind & 3));
                if self.size(first.checked_sub(width)?, width)? != 4 {
                    return Some(Setting::Other);
                }
                let item = |index: usize| self.signed(first + index * width, width);
                Setting::Four([item(0)?, item(1)?, item(2)?, item(3)?])
            }
            _ => Setting::Other,
        })
    }

    fn signed(&self, at: usize, width: usize) -> Option<i64> {
        let spare = 64 - 8 * width;
        Some((self.unsigned(at, width)? << spare).cast_signed() >> spare)
    }

    fn word(&self, at: usize) -> Option<&'a [u8]> {
        let rest = self.0.get(at..)?;
        rest.get(..rest.iter().take(MOST).position(|&byte| byte == 0)?)
    }

    /// Offsets point backwards.
    fn target(&self, at: usize, width: usize) -> Option<usize> {
        at.checked_sub(self.size(at, width)?)
    }

    fn size(&self, at: usize, width: usize) -> Option<usize> {
        self.unsigned(at, width)?.try_into().ok()
    }

    fn unsigned(&self, at: usize, width: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        bytes.get_mut(..width)?.copy_from_slice(self.0.get(at..)?.get(..width)?);
        Some(u64::from_le_bytes(bytes))
    }
}
