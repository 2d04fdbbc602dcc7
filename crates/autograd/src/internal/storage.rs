//! A tensor's type and bytes, and where they lie.

use std::sync::Arc;

use bitgrad_cpu::Buffer;
use bitgrad_ir::{Type, Value};

use crate::session::stray_tensor;
use crate::storage::Bytes;
use crate::tensor::Content;
use crate::{Device, Result, Tensor};

/// A tensor's type.
pub fn type_of(tensor: &Tensor) -> Type {
    tensor.ty
}

/// A tensor's bytes, unless it is being captured, its step has failed, or its GPU has.
pub fn bytes(tensor: &Tensor) -> Option<&[u8]> {
    tensor.storage()?.host().ok()
}

/// A tensor's name in the graph that is being captured.
pub fn symbol(tensor: &Tensor) -> Option<Value> {
    match tensor.content {
        Content::Symbol(value) => Some(value),
        Content::Stored(_) | Content::PerStep(..) | Content::Poisoned | Content::Discarded => None,
    }
}

/// A tensor of these bytes.
///
/// # Panics
/// If their length is not the type's.
pub fn from_buffer(ty: Type, buffer: Buffer) -> Tensor {
    assert_eq!(ty.bytes(), buffer.len(), "the bytes do not fit {ty}");
    Tensor::from_buffer(ty, buffer)
}

/// A tensor of the bytes of a captured constant.
pub fn from_storage(ty: Type, storage: &Arc<Bytes>) -> Tensor {
    Tensor::from_parts(ty, Content::Stored(storage.clone()), Device::cpu())
}

/// A tensor on the host whose bytes `fill` writes. They are in pinned memory if that speeds their way to
/// `device`. `fill` is told whether they are all zero.
pub fn bound_for(
    device: Device,
    ty: Type,
    fill: impl FnOnce(&mut [u8], bool) -> Result<()>,
) -> Result<Tensor> {
    let bytes = Bytes::bound_for(device, ty.bytes(), fill)?;
    Ok(Tensor::from_parts(ty, Content::Stored(bytes), Device::cpu()))
}

/// A tensor's bytes, if they are the host's and no other tensor shares them.
pub fn own_buffer(tensor: &mut Tensor) -> Option<&mut Buffer> {
    let Content::Stored(storage) = &mut tensor.content else { return None };
    Bytes::own_buffer(storage)
}

/// The same values in the host's memory, where [`bytes`] cannot fail to read them.
pub fn on_host(tensor: &Tensor) -> Result<Tensor> {
    tensor.moved_to(tensor.device.host())
}

/// The same values in a device's memory.
pub fn moved_to(tensor: &Tensor, device: Device) -> Result<Tensor> {
    tensor.moved_to(device)
}

/// Writes `bytes` over those of a tensor from `offset` on: in place, unless another tensor shares them.
pub fn overwrite(tensor: &mut Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
    let Content::Stored(storage) = &mut tensor.content else { return Err(stray_tensor()) };
    Bytes::overwrite(storage, tensor.device, offset, bytes)
}

/// A GPU that a test has emulated.
#[cfg(feature = "cuda")]
pub fn device_of(gpu: &'static bitgrad_cuda::Gpu) -> Device {
    Device::of_gpu(gpu)
}
