//! What a runner carries from one run to the next.
//!
//! A run only reads it. Its results replace a state's buffer, or join a cache, once the run has
//! succeeded, so that a failed one changes nothing and a cache is never copied.

use alloc::vec::Vec;
use core::mem::swap;
use core::ops::Range;

use bitgrad_cpu::{Buffer, Cpu, nan};
use bitgrad_ir::{Graph, Type};

use crate::error::damaged;
use crate::format::{Description, checksum_of, crc32};
use crate::{DType, Error, ErrorKind, HAS_OPEN_SIZES, Model};

/// The start of a saved state.
const MAGIC: [u8; 8] = *b"\x89BNS\r\n\x1a\n";

/// The types of a model's state, at one runner's sizes.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// The type of each state.
    pub states: Vec<Type>,
    /// Each cache.
    pub caches: Vec<CacheLayout>,
}

/// A cache as `runs` stretches of memory, each of which has `capacity` positions.
#[derive(Clone, Copy, Debug)]
pub struct CacheLayout {
    /// The type of all of it.
    pub ty: Type,
    /// The positions that each run of the model adds.
    pub added: usize,
    capacity: usize,
    runs: usize,
    position_bytes: usize,
}

impl CacheLayout {
    /// Where these positions lie, in the order in which a tensor of them has its bytes.
    pub fn places(self, positions: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let at = move |run: usize, position: usize| {
            (run * self.capacity + position) * self.position_bytes
        };
        (0..self.runs).map(move |run| at(run, positions.start)..at(run, positions.end))
    }

    /// Refuses a run for which the cache of this name, with `length` positions filled, has no room.
    pub fn check_room(&self, name: &str, length: usize) -> Result<(), Error> {
        let Self { capacity, added, .. } = *self;
        require!(
            OutOfRange: added <= capacity - length,
            "the cache {name:?} is full: it holds {length} of {capacity} positions, and the run would add {added}"
        );
        Ok(())
    }
}

impl Layout {
    /// Checks that the model's `graph` hands on what it takes up.
    pub fn new(description: &Description, graph: &Graph) -> Result<Self, Error> {
        if !HAS_OPEN_SIZES {
            return Ok(Self::default());
        }
        let mut inputs = graph.inputs()[description.inputs.len()..].iter();
        let mut outputs = graph.outputs()[description.outputs.len()..].iter();
        let mut layout = Self { states: Vec::new(), caches: Vec::new() };
        for ((state, &now), &next) in description.states.iter().zip(&mut inputs).zip(&mut outputs) {
            let [now, next] = [now, next].map(|value| graph.type_of(value));
            require!(Shape: now == next, "the state {:?} is {now}, and cannot carry {next}", state.name);
            layout.states.push(now);
        }
        for ((cache, &past), &rows) in description.caches.iter().zip(inputs.step_by(2)).zip(outputs)
        {
            let ([ty, rows], axis) = ([past, rows].map(|value| graph.type_of(value)), cache.axis);
            let others = |ty: Type| Ok::<_, Error>((ty.dtype, ty.shape.with(axis, 1)?));
            require!(Shape: others(ty)? == others(rows)?, "the cache {:?} is {ty}, and cannot take {rows}", cache.name);
            let (capacity, runs) = (ty.shape[axis], ty.shape[..axis].iter().product::<usize>());
            let splits_words = ty.is_packed() && axis + 1 == ty.shape.rank();
            if splits_words || ty.bytes() == 0 || i32::try_from(capacity).is_err() {
                return Err(damaged(format_args!("{ty} cannot be a cache along axis {axis}")));
            }
            let (added, position_bytes) = (rows.shape[axis], ty.bytes() / (runs * capacity));
            layout.caches.push(CacheLayout { ty, added, capacity, runs, position_bytes });
        }
        Ok(layout)
    }

    /// The types of the graph's inputs that it describes.
    pub fn types(&self) -> impl Iterator<Item = Type> {
        let length = Type { dtype: DType::I32, shape: bitgrad_ir::Shape::SCALAR };
        self.states.iter().copied().chain(self.caches.iter().flat_map(move |it| [it.ty, length]))
    }
}

/// A runner's state.
pub struct Carried {
    /// The types.
    pub layout: Layout,
    /// One for each of [`Layout::types`]. A cache is zeros behind its length.
    pub buffers: Vec<Buffer>,
    /// Whether a cache has taken a value that is not moderate. No run scans a whole cache.
    pub(crate) is_doubtful: bool,
    cpu: Cpu,
}

impl Carried {
    /// Zeros, whose memory the system need not provide until it is written.
    pub fn zeroed(layout: Layout, cpu: Cpu) -> Result<Self, Error> {
        let mut buffers = Vec::new();
        if HAS_OPEN_SIZES {
            buffers = layout
                .types()
                .map(|ty| Buffer::zeroed_lazily(ty.bytes()))
                .collect::<Result<_, _>>()?;
        }
        Ok(Self { buffers, layout, is_doubtful: false, cpu })
    }

    /// Gives each state its `initial` bytes, and empties the caches.
    pub fn reset<'a>(&mut self, initial: impl Iterator<Item = &'a [u8]>) {
        self.buffers
            .iter_mut()
            .zip(initial)
            .for_each(|(state, bytes)| state.copy_from_slice(bytes));
        self.empty_caches();
    }

    pub(crate) fn check_room(&self, model: &Model) -> Result<(), Error> {
        let mut caches = self.caches().zip(&model.loaded.description.caches);
        caches.try_for_each(|((cache, _, length), it)| cache.check_room(&it.name, length))
    }

    /// Takes over the results of a run: each state's next value, and then each cache's new rows.
    pub(crate) fn advance(&mut self, results: &mut [Buffer]) {
        let (states, rows) = results.split_at_mut(self.layout.states.len());
        self.buffers[..states.len()].swap_with_slice(states);
        for (position, rows) in rows.iter().enumerate().take(self.layout.caches.len()) {
            self.append(position, rows, self.layout.caches[position].added);
        }
    }

    /// Trades states with another runner's, which must be of the same model.
    pub(crate) fn swap(&mut self, other: &mut Self) -> Result<(), Error> {
        let fits = self.layout.types().eq(other.layout.types());
        require!(Shape: fits, "the two runners' states differ in size; they need the same batch size");
        swap(&mut self.buffers, &mut other.buffers);
        swap(&mut self.is_doubtful, &mut other.is_doubtful);
        Ok(())
    }

    /// The bytes that `docs/formats.md` specifies.
    pub fn save(&self, model: &Model) -> Vec<u8> {
        let mut saved = [&MAGIC, checksum_of(model.as_bytes())].concat();
        self.sizes().for_each(|size| saved.extend(size));
        self.buffers[..self.layout.states.len()].iter().for_each(|state| saved.extend(&**state));
        for (cache, past, length) in self.caches() {
            saved.extend((length as u32).to_le_bytes());
            cache.places(0..length).for_each(|place| saved.extend(&past[place]));
        }
        saved.extend(crc32(&saved).to_le_bytes());
        saved
    }

    /// The inverse of [`Self::save`]. It changes nothing unless it succeeds.
    pub fn restore(&mut self, model: &Model, saved: &[u8]) -> Result<(), Error> {
        let mut body = check_saved(model, saved)?;
        let fits = self.sizes().all(|size| body.split_off(..size.len()) == Some(&size));
        require!(Shape: fits, "the state was saved for another batch size, or other sizes");
        self.read(body, false).and_then(|()| self.read(body, true)).ok_or_else(broken)
    }

    fn read(&mut self, mut body: &[u8], keeps: bool) -> Option<()> {
        for state in &mut self.buffers[..self.layout.states.len()] {
            let bytes = body.split_off(..state.len())?;
            if keeps {
                state.copy_from_slice(bytes);
            }
        }
        if keeps {
            self.empty_caches();
        }
        for position in 0..self.layout.caches.len() {
            let CacheLayout { capacity, runs, position_bytes, .. } = self.layout.caches[position];
            let length = Some(length_in(body.split_off(..4)?)).filter(|&it| it <= capacity)?;
            let rows = body.split_off(..runs * length * position_bytes)?;
            if keeps {
                self.append(position, rows, length);
            }
        }
        body.is_empty().then_some(())
    }

    fn sizes(&self) -> impl Iterator<Item = [u8; 8]> {
        let sizes = |ty: Type| (0..ty.shape.rank()).map(move |axis| ty.shape[axis] as u64);
        self.layout.types().flat_map(sizes).map(u64::to_le_bytes)
    }

    fn caches(&self) -> impl Iterator<Item = (CacheLayout, &Buffer, usize)> {
        let pairs = self.buffers[self.layout.states.len()..].as_chunks().0.iter();
        pairs.zip(&self.layout.caches).map(|([past, len], &cache)| (cache, past, length_in(len)))
    }

    fn append(&mut self, position: usize, mut rows: &[u8], count: usize) {
        let cache = self.layout.caches[position];
        let [past, length] =
            &mut self.buffers[self.layout.states.len()..].as_chunks_mut().0[position];
        let filled = length_in(length);
        for place in cache.places(filled..filled + count) {
            let own;
            (own, rows) = rows.split_at(place.len());
            past[place.clone()].copy_from_slice(own);
            self.is_doubtful |=
                !nan::is_within(self.cpu, nan::MODERATE, cache.ty.dtype, &past[place]);
        }
        length.copy_from_slice(&((filled + count) as u32).to_le_bytes());
    }

    fn empty_caches(&mut self) {
        let pairs = self.buffers[self.layout.states.len()..].as_chunks_mut().0.iter_mut();
        for ([past, length], cache) in pairs.zip(&self.layout.caches) {
            cache.places(0..length_in(length)).for_each(|place| past[place].fill(0));
            length.fill(0);
        }
        self.is_doubtful = false;
    }
}

/// What a saved state holds, if it is whole and is this model's.
pub fn check_saved<'a>(model: &Model, saved: &'a [u8]) -> Result<&'a [u8], Error> {
    require!(Format: saved.starts_with(&MAGIC), "this is not a runner's saved state");
    let is_whole = |(rest, checksum): &(&[u8], &[u8; 4])| crc32(rest).to_le_bytes() == **checksum;
    let (saved, _) = saved.split_last_chunk().filter(is_whole).ok_or_else(broken)?;
    let body =
        saved.get(MAGIC.len()..).and_then(|it| it.strip_prefix(checksum_of(model.as_bytes())));
    body.ok_or_else(|| Error::new(ErrorKind::Usage, "the state was saved from another model"))
}

fn broken() -> Error {
    Error::new(ErrorKind::Format, "the saved state is damaged")
}

fn length_in(bytes: &[u8]) -> usize {
    bytemuck::pod_read_unaligned::<u32>(bytes) as usize
}
