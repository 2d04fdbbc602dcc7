//! A [`DeviceRunner`](crate::DeviceRunner)'s state: the runtime's, as tensors on the device.

use std::collections::HashMap;

use bitgrad_autograd::{DType, Device, Error, ErrorKind, Result, Tensor, internal};
use bitgrad_cpu::{Buffer, Cpu};
use bitgrad_runtime::Model;
use bitgrad_runtime::internal::{Carried, Layout, check_saved, description, initial_state};

use crate::device_runner::graph_for;
use crate::predict::sized_for;

#[derive(Clone)]
pub(crate) enum DeviceState {
    /// It has no sizes until a run gives it some.
    Initial,
    /// Nor has one that was restored.
    Saved(Vec<u8>),
    Running(Stream),
}

#[derive(Clone)]
pub(crate) struct Stream {
    /// One for each of the layout's types. A cache's length stays on the host.
    tensors: Vec<Tensor>,
    /// For the run at hand, and for each set of input shapes so far.
    layout: Layout,
    layouts: HashMap<Vec<Vec<usize>>, Layout>,
}

/// The most input shapes whose layouts are kept.
const MAX_LAYOUTS: usize = 16;

impl DeviceState {
    pub fn restored(model: &Model, saved: &[u8]) -> Result<Self> {
        check_saved(model, saved).map(|_| Self::Saved(saved.into()))
    }

    pub fn save(&self, model: &Model) -> Result<Vec<u8>> {
        match self {
            Self::Initial if model.has_state() => {
                Err(Error::new(ErrorKind::Usage, "there is no state to save before the first run"))
            }
            Self::Initial => Ok(Carried::zeroed(Layout::default(), Cpu::best())?.save(model)),
            Self::Saved(saved) => Ok(saved.clone()),
            Self::Running(Stream { tensors, layout, .. }) => {
                let mut carried = Carried::zeroed(layout.clone(), Cpu::best())?;
                for (buffer, tensor) in carried.buffers.iter_mut().zip(tensors) {
                    buffer.copy_from_slice(bytes(&internal::on_host(tensor)?));
                }
                Ok(carried.save(model))
            }
        }
    }

    /// The state that a run on these inputs reads, if it has room for the run.
    pub fn stream_for(&self, model: &Model, inputs: &[Tensor], device: Device) -> Result<Stream> {
        let shapes: Vec<_> = inputs.iter().map(|input| input.shape().to_vec()).collect();
        let mut stream = match self {
            Self::Running(stream) => stream.clone(),
            Self::Initial | Self::Saved(_) => self.begin(model, inputs, device)?,
        };
        if stream.layouts.len() > MAX_LAYOUTS {
            stream.layouts.clear();
        }
        if !stream.layouts.contains_key(&shapes) {
            stream.layouts.insert(shapes.clone(), graph_for(model, inputs, DType::F32)?.layout);
        }
        stream.layout = stream.layouts[&shapes].clone();
        if !stream.layout.types().eq(stream.tensors.iter().map(internal::type_of)) {
            let message =
                "the stream began with another batch size, or other sizes; call `reset` first";
            return Err(Error::new(ErrorKind::Shape, message));
        }
        let lengths = stream.tensors[stream.layout.states.len()..].iter().skip(1).step_by(2);
        for ((cache, length), it) in
            stream.layout.caches.iter().zip(lengths).zip(&description(model).caches)
        {
            cache.check_room(&it.name, length.item::<i32>() as usize)?;
        }
        Ok(stream)
    }

    fn begin(&self, model: &Model, inputs: &[Tensor], device: Device) -> Result<Stream> {
        let mut carried = initial_state(&sized_for(model, inputs)?, inputs[0].dim(0))?;
        if let Self::Saved(saved) = self {
            carried.restore(model, saved)?;
        }
        let Carried { layout, buffers, .. } = carried;
        let on_device = |(ty, buffer): (_, Buffer)| match internal::from_buffer(ty, buffer) {
            scalar if scalar.rank() == 0 => Ok(scalar),
            tensor => internal::moved_to(&tensor, device),
        };
        let tensors = layout.types().zip(buffers).map(on_device).collect::<Result<_>>()?;
        Ok(Stream { tensors, layout, layouts: HashMap::new() })
    }
}

impl Stream {
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Takes over the results of a run: each state's next value, and then each cache's new rows.
    pub fn advance(&mut self, mut next: Vec<Tensor>) -> Result<()> {
        let rows = next.split_off(self.layout.states.len());
        let rows = rows.iter().map(internal::on_host).collect::<Result<Vec<_>>>()?;
        let (states, caches) = self.tensors.split_at_mut(next.len());
        for (([past, length], cache), rows) in
            caches.as_chunks_mut().0.iter_mut().zip(&self.layout.caches).zip(rows)
        {
            let (filled, mut rows) = (length.item::<i32>() as usize, bytes(&rows));
            for place in cache.places(filled..filled + cache.added) {
                let own;
                (own, rows) = rows.split_at(place.len());
                internal::overwrite(past, place.start, own)?;
            }
            *length = Tensor::from((filled + cache.added) as i32);
        }
        states.swap_with_slice(&mut next);
        Ok(())
    }
}

fn bytes(on_host: &Tensor) -> &[u8] {
    internal::bytes(on_host).unwrap_or(&[])
}
