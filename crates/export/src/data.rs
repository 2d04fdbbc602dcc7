//! The data of a file that is not written yet.

use bitgrad_autograd::{Tensor, internal};
use bitgrad_runtime::internal::{DATA_ALIGNMENT, Description, head, seal};

/// The stored bytes of each constant. One that is stored as it lies stays in its tensor, so an
/// exported model shares its weights with the network.
#[derive(Clone, Default)]
pub(crate) struct Data {
    parts: Vec<Tensor>,
    len: usize,
}

impl Data {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds a tensor's bytes, and gives their offset.
    pub fn push(&mut self, part: Tensor) -> usize {
        let offset = self.len.next_multiple_of(DATA_ALIGNMENT);
        self.len = offset + bytes(&part).len();
        self.parts.push(part);
        offset
    }

    /// That of the constant at this position.
    pub fn part(&self, position: usize) -> &Tensor {
        &self.parts[position]
    }

    /// The whole file. Bytes that nothing else shares leave their memory as they enter it.
    pub fn into_file(self, description: &Description) -> Vec<u8> {
        let mut file = head(description);
        file.reserve_exact(self.len);
        for mut part in self.parts {
            file.resize(file.len().next_multiple_of(DATA_ALIGNMENT), 0);
            match internal::own_buffer(&mut part) {
                Some(buffer) => buffer.drain_into(&mut file),
                None => file.extend(bytes(&part)),
            }
        }
        seal(&mut file);
        file
    }
}

fn bytes(part: &Tensor) -> &[u8] {
    internal::bytes(part).unwrap_or(&[])
}
