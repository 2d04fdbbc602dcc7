//! The loops over pixels and channels.

use core::ops::Range;

use bitgrad_ir::DType;
use bytemuck::{Pod, bytes_of, bytes_of_mut, pod_read_unaligned};

use super::sources::Source;
use super::{Kind, Pool};
use crate::simd::{LANES, Lanes, Vectorized};

/// A task: some pixels, and their part of each result.
pub(super) struct Pixels<'a> {
    pub pool: &'a Pool,
    pub pixels: Range<usize>,
    pub operands: &'a [&'a [u8]],
    pub results: [&'a mut [u8]; 2],
}

impl Vectorized for Pixels<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        if V::IN_REGISTERS && self.pool.is_wide() {
            return super::wide::run::<V>(self);
        }
        if V::IN_REGISTERS && self.pool.has_plain_taps() {
            return super::tapped::run::<V>(self);
        }
        let Self { pool, pixels, operands, results: [values, taps] } = self;
        let has_byte_taps = pool.tap_dtype == DType::U8;
        let (operand, channels, width) = (operands[0], pool.channels, pool.across.len());

        // Runs the body for each vector of each pixel, and stores what it gives. `$own` is the
        // vector's index, and `$sources` are the pixel's sources in row-major order.
        macro_rules! each_vector {
            (|$own:pat_param, $sources:ident| $body:block) => {
                for line in pixels.start / width..pixels.end.div_ceil(width) {
                    let image = line / pool.down.len() * pool.image_len;
                    let down = pool.down.of(line % pool.down.len());
                    for pixel in pixels.start.max(line * width)..pixels.end.min((line + 1) * width)
                    {
                        let across = pool.across.of(pixel - line * width);
                        let mut channel = 0;
                        while channel < channels {
                            let own = (pixel - pixels.start) * channels + channel;
                            let ($own, $sources) = (own, (image + channel, down, across));
                            store::<V>(pool, values, own, $body);
                            channel += LANES;
                        }
                    }
                }
            };
        }
        macro_rules! each_source {
            ($source:ident in $sources:ident => $body:expr) => {
                let (first, down, across) = $sources;
                for outer in down {
                    for inner in across {
                        let mut $source = outer.then(inner);
                        $source.index += first;
                        $body;
                    }
                }
            };
        }
        let lowest = V::splat(f32::NEG_INFINITY.to_bits());
        match pool.kind {
            kind if pool.has_long_sums => each_vector!(|_, sources| {
                let mut sums = [0.0; LANES];
                each_source!(source in sources => {
                    let terms: V = match kind {
                        Kind::MaxGrad => share_of_max(pool, operands, source),
                        Kind::AverageGrad => share_of_average(pool, operand, source),
                        _ => load(pool, operand, source.index),
                    };
                    for (sum, term) in sums.iter_mut().zip(terms.to_array()) {
                        *sum += f64::from(f32::from_bits(term));
                    }
                });
                let count =
                    if kind == Kind::Average { sources.1.len() * sources.2.len() } else { 1 };
                V::from_array(divided(&sums, count))
            }),
            Kind::Max => each_vector!(|_, cells| {
                let mut best = lowest;
                each_source!(cell in cells => best = load::<V>(pool, operand, cell.index).max(best));
                best
            }),
            Kind::MaxOfBits => each_vector!(|_, cells| {
                let mut all = V::splat(!0);
                each_source!(cell in cells => all = all.and(V::from_array(read(operand, cell.index))));
                all
            }),
            Kind::MaxWithTap => each_vector!(|own, cells| {
                let (mut best, mut tap) = (lowest, V::splat(cells.1[0].tap + cells.2[0].tap));
                each_source!(cell in cells => {
                    let x = load::<V>(pool, operand, cell.index);
                    // A NaN wins once, and is never beaten.
                    let wins = x.le(best).xor(best.eq(best));
                    (best, tap) = (wins.select(x, best), wins.select(V::splat(cell.tap), tap));
                });
                if has_byte_taps {
                    write(taps, own, tap.to_bytes())
                } else {
                    write(taps, own, tap.to_array())
                }
                best
            }),
            Kind::Average => each_vector!(|_, cells| {
                let mut sum = V::splat(0);
                each_source!(cell in cells => sum = sum.add(load(pool, operand, cell.index)));
                sum.div(V::splat(((cells.1.len() * cells.2.len()) as f32).to_bits()))
            }),
            Kind::MaxGrad => each_vector!(|_, windows| {
                let mut sum = V::splat(0);
                each_source!(window in windows => sum = sum.add(share_of_max(pool, operands, window)));
                sum
            }),
            Kind::AverageGrad => each_vector!(|_, windows| {
                let mut sum = V::splat(0);
                each_source!(window in windows => sum = sum.add(share_of_average(pool, operand, window)));
                sum
            }),
        }
    }
}

/// What a cell gets of a window's gradient: all of it where it was the maximum.
#[inline(always)]
fn share_of_max<V: Lanes>(pool: &Pool, operands: &[&[u8]], window: Source) -> V {
    let winner = match pool.tap_dtype {
        DType::U8 => V::from_bytes(read(operands[1], window.index)),
        _ => V::from_array(read(operands[1], window.index)),
    };
    winner.same_bits(V::splat(window.tap)).and(load(pool, operands[0], window.index))
}

#[inline(always)]
fn share_of_average<V: Lanes>(pool: &Pool, dy: &[u8], window: Source) -> V {
    load::<V>(pool, dy, window.index).div(V::splat((window.cells as f32).to_bits()))
}

/// Ends a long sum, so one copy serves every instruction set.
#[inline(never)]
fn divided(sums: &[f64; LANES], count: usize) -> [u32; LANES] {
    sums.map(|sum| ((sum / count as f64) as f32).to_bits())
}

/// The elements from `index` on. Lanes beyond a pixel's channels are computed, and then dropped.
#[inline(always)]
fn load<V: Lanes>(pool: &Pool, buffer: &[u8], index: usize) -> V {
    if pool.dtype == DType::F32 {
        return V::from_array(read(buffer, index));
    }
    V::from_array(widen(pool, buffer, index))
}

/// Lanes beyond a pixel's channels land on the task's later pixels, which overwrite them.
#[inline(always)]
fn store<V: Lanes>(pool: &Pool, buffer: &mut [u8], index: usize, lanes: V) {
    if pool.dtype == DType::F32 {
        return write(buffer, index, lanes.to_array());
    }
    narrow(pool, buffer, index, lanes.to_array());
}

// Halves are converted out of line, which keeps the loops small.
#[cold]
fn widen(pool: &Pool, buffer: &[u8], index: usize) -> [u32; LANES] {
    let mut lanes = [0; LANES];
    pool.cpu.vectorized(Convert::Widen(pool.dtype, &read(buffer, index), &mut lanes));
    lanes
}

#[cold]
fn narrow(pool: &Pool, buffer: &mut [u8], index: usize, lanes: [u32; LANES]) {
    let mut halves = [0; LANES];
    pool.cpu.vectorized(Convert::Narrow(pool.dtype, &lanes, &mut halves));
    write(buffer, index, halves);
}

enum Convert<'a> {
    Widen(DType, &'a [u16; LANES], &'a mut [u32; LANES]),
    Narrow(DType, &'a [u32; LANES], &'a mut [u16; LANES]),
}

impl Vectorized for Convert<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        match self {
            Self::Widen(DType::F16, from, to) => *to = V::from_f16(*from).to_array(),
            Self::Widen(_, from, to) => *to = V::from_bf16(*from).to_array(),
            Self::Narrow(DType::F16, from, to) => *to = V::from_array(*from).to_f16(),
            Self::Narrow(_, from, to) => *to = V::from_array(*from).round_to_bf16().to_bf16(),
        }
    }
}

/// With zeros beyond the buffer's end.
#[inline(always)]
fn read<T: Pod>(buffer: &[u8], index: usize) -> [T; LANES] {
    #[cold]
    fn read_end<T: Pod>(end: &[u8]) -> [T; LANES] {
        let mut lanes = [T::zeroed(); LANES];
        bytes_of_mut(&mut lanes)[..end.len()].copy_from_slice(end);
        lanes
    }
    let start = index * size_of::<T>();
    match buffer.get(start..start + size_of::<[T; LANES]>()) {
        Some(bytes) => pod_read_unaligned(bytes),
        None => read_end(&buffer[start..]),
    }
}

/// Drops what lies beyond the buffer's end.
#[inline(always)]
fn write<T: Pod>(buffer: &mut [u8], index: usize, lanes: [T; LANES]) {
    let rest = &mut buffer[index * size_of::<T>()..];
    match rest.get_mut(..size_of::<[T; LANES]>()) {
        Some(bytes) => bytes.copy_from_slice(bytes_of(&lanes)),
        None => rest.copy_from_slice(&bytes_of(&{ lanes })[..rest.len()]),
    }
}
