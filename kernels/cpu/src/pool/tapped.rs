//! The two halves of a max pool in training, for `f32` pixels of whole vectors and taps of a byte.
//! Nothing then needs converting, and no vector runs over a buffer's end.

use bytemuck::{cast_slice, cast_slice_mut};

use super::Kind;
use super::pixels::Pixels;
use crate::simd::{LANES, Lanes};

/// For a pool that [has plain taps](super::Pool::has_plain_taps).
#[inline(always)]
pub(super) fn run<V: Lanes>(task: Pixels) {
    let Pixels { pool, pixels, operands, results: [values, taps] } = task;
    let floats: &[[u32; LANES]] = cast_slice(operands[0]);
    let mut values = cast_slice_mut::<_, [u32; LANES]>(values).iter_mut();
    let (width, vectors) = (pool.across.len(), pool.channels / LANES);

    // Stores what the body gives for each vector. `$first` is the index of its channels in the image.
    macro_rules! each_vector {
        (|$first:ident, $down:ident, $across:ident| $body:block) => {
            for line in pixels.start / width..pixels.end.div_ceil(width) {
                let image = line / pool.down.len() * pool.image_len / LANES;
                let $down = pool.down.of(line % pool.down.len());
                for pixel in pixels.start.max(line * width)..pixels.end.min((line + 1) * width) {
                    let $across = pool.across.of(pixel - line * width);
                    for ($first, value) in (image..image + vectors).zip(&mut values) {
                        *value = V::to_array($body);
                    }
                }
            }
        };
    }
    if pool.kind == Kind::MaxGrad {
        let winners: &[[u8; LANES]] = &cast_slice(operands[1])[..floats.len()];
        each_vector!(|first, down, across| {
            let mut sum = V::splat(0);
            for outer in down {
                for inner in across {
                    let window = outer.then(inner);
                    let at = first + window.index / LANES;
                    let has_won = V::from_bytes(winners[at]).same_bits(V::splat(window.tap));
                    sum = sum.add(has_won.and(V::from_array(floats[at])));
                }
            }
            sum
        });
        return;
    }
    let mut taps = cast_slice_mut::<_, [u8; LANES]>(taps).iter_mut();
    each_vector!(|first, down, across| {
        let mut best = V::splat(f32::NEG_INFINITY.to_bits());
        let mut tap = V::splat(down[0].tap + across[0].tap);
        for outer in down {
            for inner in across {
                let cell = outer.then(inner);
                let x = V::from_array(floats[first + cell.index / LANES]);
                // A NaN wins once, and is never beaten.
                let wins = x.le(best).xor(best.eq(best));
                (best, tap) = (wins.select(x, best), wins.select(V::splat(cell.tap), tap));
            }
        }
        *taps.next().expect("each value has a tap") = tap.to_bytes();
        best
    });
}
