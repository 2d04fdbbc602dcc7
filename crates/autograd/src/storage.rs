//! A tensor's bytes, on the host or on a GPU.

use std::sync::Arc;

use bitgrad_cpu::Buffer;

use crate::fusion::Promise;
use crate::{Device, Element, Result};

/// They never change while they are shared.
pub(crate) type Storage = Arc<Bytes>;

/// Where bytes lie need not be where ops on them run: the host keeps a GPU's scalars and counters,
/// and sends them along with each op or step.
pub enum Bytes {
    /// In the host's memory.
    Host(Buffer),
    /// In a `Vec` that the user gave up, or in pinned memory.
    Given(Box<dyn Elements>),
    /// In the host's, once the ops that it waits with have run.
    Promised(Promise),
    /// In a GPU's, with the host's copy once that has been asked for.
    #[cfg(feature = "cuda")]
    Gpu(bitgrad_cuda::Memory, std::sync::OnceLock<Buffer>),
}

/// A `Vec` of any [`Element`], which must be freed as what it was made as.
pub trait Elements: Send + Sync {
    fn bytes(&self) -> &[u8];
}

impl<T: Element> Elements for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

#[cfg(feature = "cuda")]
impl Elements for bitgrad_cuda::Pinned {
    fn bytes(&self) -> &[u8] {
        self
    }
}

impl Bytes {
    /// Host bytes that `fill` writes, where `device` takes them from fastest. It is told whether they
    /// are all zero.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn bound_for(
        device: Device,
        len: usize,
        fill: impl FnOnce(&mut [u8], bool) -> Result<()>,
    ) -> Result<Storage> {
        #[cfg(feature = "cuda")]
        if let Some(mut pinned) = device.gpu.and_then(|gpu| gpu.pinned(len)) {
            return fill(&mut pinned, false).map(|()| Arc::new(Self::Given(Box::new(pinned))));
        }
        let mut buffer = Buffer::zeroed(len)?;
        fill(&mut buffer, true).map(|()| Self::on_host(buffer))
    }

    /// The bytes, downloaded if need be.
    pub fn host(&self) -> Result<&[u8]> {
        match self {
            Self::Host(buffer) => Ok(buffer),
            Self::Given(elements) => Ok(elements.bytes()),
            Self::Promised(promise) => promise.bytes(),
            #[cfg(feature = "cuda")]
            Self::Gpu(memory, copy) => match copy.get() {
                Some(copy) => Ok(copy),
                None => download(memory).map(|fresh| &**copy.get_or_init(|| fresh)),
            },
        }
    }

    /// The buffer, if it is the host's and nothing else shares it.
    pub(crate) fn own_buffer(storage: &mut Storage) -> Option<&mut Buffer> {
        match Arc::get_mut(storage)? {
            Self::Host(buffer) => Some(buffer),
            Self::Given(_) => None,
            Self::Promised(promise) => promise.buffer.get_mut(),
            #[cfg(feature = "cuda")]
            Self::Gpu(..) => None,
        }
    }

    /// Writes `bytes` from `offset` on. Bytes that are shared are first copied, to `device`.
    pub(crate) fn overwrite(
        storage: &mut Storage,
        device: Device,
        offset: usize,
        bytes: &[u8],
    ) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(Self::Gpu(memory, copy)) = Arc::get_mut(storage) {
            copy.take();
            return memory.write_at(offset, bytes);
        }
        if let Some(buffer) = Self::own_buffer(storage) {
            buffer[offset..][..bytes.len()].copy_from_slice(bytes);
            return Ok(());
        }
        let mut copy = Buffer::copy_of(storage.host()?)?;
        copy[offset..][..bytes.len()].copy_from_slice(bytes);
        *storage = Self::on_host(copy).moved_to(device)?;
        Ok(())
    }

    /// The same bytes in a device's memory.
    pub(crate) fn moved_to(self: &Arc<Self>, device: Device) -> Result<Storage> {
        match (&**self, device.gpu) {
            (Self::Host(_) | Self::Given(_) | Self::Promised(_), None) => Ok(self.clone()),
            #[cfg(feature = "cuda")]
            (Self::Host(_) | Self::Given(_) | Self::Promised(_), Some(gpu)) => {
                Ok(Self::on_gpu(gpu.upload(self.host()?)?))
            }
            #[cfg(feature = "cuda")]
            (Self::Gpu(memory, _), Some(gpu)) if memory.gpu() == gpu => Ok(self.clone()),
            #[cfg(feature = "cuda")]
            (Self::Gpu(memory, _), _) => Self::on_host(download(memory)?).moved_to(device),
        }
    }

    pub(crate) fn promise(&self) -> Option<&Promise> {
        if let Self::Promised(promise) = self { Some(promise) } else { None }
    }

    pub(crate) fn on_host(buffer: Buffer) -> Storage {
        Arc::new(Self::Host(buffer))
    }
}

#[cfg(feature = "cuda")]
impl Bytes {
    pub(crate) fn on_gpu(memory: bitgrad_cuda::Memory) -> Storage {
        Arc::new(Self::Gpu(memory, Default::default()))
    }

    /// As an operand on `gpu`.
    pub(crate) fn input(&self, gpu: &bitgrad_cuda::Gpu) -> Result<bitgrad_cuda::Input<'_>> {
        match self {
            Self::Gpu(memory, _) if memory.gpu() == gpu => Ok(bitgrad_cuda::Input::Device(memory)),
            _ => self.host().map(bitgrad_cuda::Input::Host),
        }
    }
}

#[cfg(feature = "cuda")]
fn download(memory: &bitgrad_cuda::Memory) -> Result<Buffer> {
    let mut buffer = Buffer::zeroed(memory.bytes())?;
    memory.read(&mut buffer)?;
    Ok(buffer)
}
