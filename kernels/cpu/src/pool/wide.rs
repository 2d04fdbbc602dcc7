//! Max and average pools over `f32` pixels of whole strips, where finding the cells would otherwise
//! take longer than combining them.

use super::Kind;
use super::pixels::Pixels;
use crate::simd::{LANES, Lanes};

/// The channels that share one walk over a window.
pub(super) const STRIP: usize = 2 * LANES;

/// For a pool that [is wide](super::Pool::is_wide).
#[inline(always)]
pub(super) fn run<V: Lanes>(task: Pixels) {
    let Pixels { pool, pixels, operands, results: [values, _] } = task;
    let operand: &[u32] = bytemuck::cast_slice(operands[0]);
    let mut strips = bytemuck::cast_slice_mut::<_, [[u32; LANES]; 2]>(values).iter_mut();
    let width = pool.across.len();
    for line in pixels.start / width..pixels.end.div_ceil(width) {
        let image = &operand[line / pool.down.len() * pool.image_len..][..pool.image_len];
        let down = pool.down.of(line % pool.down.len());
        for pixel in pixels.start.max(line * width)..pixels.end.min((line + 1) * width) {
            let across = pool.across.of(pixel - line * width);
            for (strip, result) in (0..pool.channels / STRIP).zip(&mut strips) {
                macro_rules! cell {
                    ($outer:expr, $inner:expr) => {{
                        let first = image
                            .as_ptr()
                            .wrapping_add(strip * STRIP + $outer.index + $inner.index);
                        // SAFETY: the tables lead to whole pixels of an image.
                        let [low, high] = unsafe { first.cast::<[[u32; LANES]; 2]>().read() };
                        [V::from_array(low), V::from_array(high)]
                    }};
                }
                // Takes in every cell but the first.
                macro_rules! fold {
                    ($start:expr, |$total:ident, $x:ident| $next:expr) => {{
                        let (mut totals, mut rest) = ($start, &across[1..]);
                        for outer in down {
                            for inner in core::mem::replace(&mut rest, across) {
                                let cell = cell!(outer, inner);
                                for half in 0..2 {
                                    let ($total, $x) = (totals[half], cell[half]);
                                    totals[half] = $next;
                                }
                            }
                        }
                        totals
                    }};
                }
                let first = cell!(down[0], across[0]);
                let [low, high] = if pool.kind == Kind::Max {
                    fold!(first, |best, x| x.max(best))
                } else {
                    let count = V::splat(((down.len() * across.len()) as f32).to_bits());
                    // A sum starts from +0, even if every cell is -0.
                    let first = [first[0].add(V::splat(0)), first[1].add(V::splat(0))];
                    let [low, high] = fold!(first, |sum, x| sum.add(x));
                    [low.div(count), high.div(count)]
                };
                *result = [low.to_array(), high.to_array()];
            }
        }
    }
}
