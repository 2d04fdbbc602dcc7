//! The loops that take strips through a straight-line program.
//!
//! The most common forms are compiled by themselves, and run down a tile with operands such as
//! BatchNorm's scale in registers. Any other takes a *block* of rows at a time, which share each load of
//! an operand, and each branch around a slot that the program lacks.

use super::template::{Form, SLOTS, Slot, bits};
use super::{BoundStraight, Rows};
use crate::map::machine::{lanes, write};
use crate::simd::{LANES, Lanes, Vectorized};

/// Defines the forms that are compiled by themselves, and `with_form!`, which runs its first body with
/// the one that it is given as a constant, or else its second.
macro_rules! compiled_forms {
    ($($name:ident: $flags:expr, [$($slot:ident)+];)+) => {
        $(const $name: Form = Form($flags | bits(&[$(Slot::$slot),+]));)+

        macro_rules! with_form {
            ($form:expr, |$known:ident| $compiled:expr, $other:expr) => {
                match $form {
                    $($name => {
                        let $known = $name;
                        $compiled
                    })+
                    _ => $other,
                }
            };
        }
    };
}

compiled_forms! {
    COPY: 0, [Store];
    HALVES: 0, [Halves];
    RELU: 0, [FirstFloor Store];
    SUM: 0, [Residual Store];
    SIGN: 0, [Negative Signs];
    THRESHOLD: 0, [Threshold Negative Signs];
    NORM: 0, [Scale Offset Store];
    NORM_RELU: 0, [Scale Offset Floor Store];
    NORM_SIGN: 0, [Scale Offset Store Negative Signs];
    RESIDUAL_BLOCK: Form::NUMBERS, [FirstFloor Scale Offset Residual Store Negative Signs];
    FLOAT_BLOCK: 0, [FirstFloor Scale Offset Residual Store Negative Signs];
    LAST_BLOCK: Form::NUMBERS, [FirstFloor Scale Offset Residual Floor Store];
}

pub(super) struct Strips<'a>(pub &'a BoundStraight, pub &'a Rows);

impl Vectorized for Strips<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        // SAFETY: only `Straight::run` makes one, and its caller vouches for the rows.
        unsafe {
            // A block takes half of AVX-512's registers, and three quarters of AVX2's or NEON's.
            if const { !V::IN_REGISTERS } {
                unreachable!("strips need vector registers");
            } else if const { V::HAS_MANY_REGISTERS } {
                with_form!(self.0.form, |form| self.down::<V, 2>(form), self.blocks::<V, 4, 2>());
            } else {
                with_form!(self.0.form, |form| self.down::<V, 1>(form), self.blocks::<V, 3, 1>());
            }
        }
    }
}

impl Strips<'_> {
    /// Where a strip starts.
    #[inline(always)]
    fn place(&self, row: usize, column: usize) -> Place {
        let &Rows { input, stride, first_row, start, pitch, ref columns, .. } = self.1;
        let input = input.wrapping_add(row * stride + column - columns.start);
        let (element, row) = (start + row * pitch + column, first_row + row);
        Place { input, stride, element, pitch, row, row_step: 1, column }
    }

    /// For a form that is known when compiling, and strips of `W` vectors.
    ///
    /// # Safety
    /// As for [`Straight::run`].
    #[inline(always)]
    unsafe fn down<V: Lanes, const W: usize>(&self, form: Form) {
        let (bound, &Rows { count, ref columns, .. }) = (self.0, self.1);
        // Each row of a band is a stream of its own to the prefetchers, unless rows are short.
        let band = match columns.len() {
            len if len == W * LANES => count,
            len if len <= 2 * LANES => 32,
            _ => 8,
        };
        let addresses = bound.addresses;
        let (mut first, mut column) = (0, columns.start);
        while first < count {
            // SAFETY: the caller's promise.
            unsafe {
                let (held, mut place) =
                    (hold::<V, W>(bound, form, column), self.place(first, column));
                for _ in first..count.min(first + band) {
                    block::<V, 1, W>(bound, form, &addresses, Some(&held), place);
                    place.input = place.input.wrapping_add(place.stride);
                    place.element += place.pitch;
                    keep_rolled();
                }
            }
            column += W * LANES;
            if column == columns.end {
                (first, column) = (first + band, columns.start);
            }
        }
    }

    /// For any form.
    ///
    /// # Safety
    /// As for [`Straight::run`].
    #[inline(always)]
    unsafe fn blocks<V: Lanes, const ROWS: usize, const W: usize>(&self) {
        let (bound, &Rows { count, ref columns, .. }) = (self.0, self.1);
        let (mut row, mut column) = (0, columns.start);
        while row < count {
            let (mut place, is_whole) = (self.place(row, column), row + ROWS <= count);
            // A row that is left over fills a block with copies of itself. A slot goes through all
            // of them before the next one starts, so each reads a residual before any overwrites it.
            if !is_whole {
                (place.stride, place.pitch, place.row_step) = (0, 0, 0);
            }
            // SAFETY: the caller's promise.
            unsafe { block::<V, ROWS, W>(bound, bound.form, &bound.addresses, None, place) };
            column += W * LANES;
            if column == columns.end {
                (row, column) = (row + if is_whole { ROWS } else { 1 }, columns.start);
            }
        }
    }
}

/// Keeps the compiler from unrolling the loop around it, which would only add code.
#[inline(always)]
fn keep_rolled() {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        core::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// A block's first lane in input 0, in a full buffer and among the rows, each with the step to the next
/// row of the block.
#[derive(Clone, Copy)]
struct Place {
    input: *const u32,
    stride: usize,
    element: usize,
    pitch: usize,
    row: usize,
    row_step: usize,
    column: usize,
}

/// The operand of a slot that is the same in every row.
///
/// # Safety
/// The program has the slot, and a strip at this column.
#[inline(always)]
unsafe fn operand<V: Lanes, const W: usize>(
    bound: &BoundStraight,
    slot: Slot,
    column: usize,
) -> [V; W] {
    let (address, mask) = (bound.addresses[slot as usize], bound.column_masks[slot as usize]);
    // SAFETY: the caller's promise.
    unsafe {
        if matches!(slot, Slot::FirstFloor | Slot::Floor | Slot::Ceiling) {
            return [V::splat(*address.cast()); W];
        }
        let mut strip = [V::splat(0); W];
        for (vector, place) in strip.iter_mut().enumerate() {
            *place = lanes(address.add(size_of::<f32>() * ((column + vector * LANES) & mask)));
        }
        strip
    }
}

/// # Safety
/// The program has this form, and a strip at this column.
#[inline(always)]
unsafe fn hold<V: Lanes, const W: usize>(
    bound: &BoundStraight,
    form: Form,
    column: usize,
) -> Held<V, W> {
    macro_rules! held {
        ($($slot:ident)+) => {[$(match form.has(Slot::$slot) {
            // SAFETY: the caller's promise.
            true => unsafe { operand(bound, Slot::$slot, column) },
            false => [V::splat(0); W],
        }),+]};
    }
    let [first_floor, scale, offset, floor, threshold] =
        held!(FirstFloor Scale Offset Floor Threshold);
    Held { first_floor, scale, offset, floor, threshold }
}

/// The operands that the compiled forms keep in registers.
struct Held<V, const W: usize> {
    first_floor: [V; W],
    scale: [V; W],
    offset: [V; W],
    floor: [V; W],
    threshold: [V; W],
}

/// Takes a strip of each of some rows through the program.
///
/// # Safety
/// As for [`Straight::run`]. The form and the addresses are the program's.
#[inline(always)]
unsafe fn block<V: Lanes, const ROWS: usize, const W: usize>(
    bound: &BoundStraight,
    form: Form,
    addresses: &[*mut u8; SLOTS],
    held: Option<&Held<V, W>>,
    place: Place,
) {
    let mut values = [[V::splat(0); W]; ROWS];
    // Replaces `x`, which is vector `v` of row `r`.
    macro_rules! each {
        (|$x:pat_param, $r:pat_param, $v:pat_param| $result:expr) => {
            for r in 0..ROWS {
                for v in 0..W {
                    let ($x, $r, $v) = (values[r][v], r, v);
                    values[r][v] = $result;
                }
            }
        };
    }
    macro_rules! operand {
        ($slot:ident $($field:ident)?) => {
            match held {
                $(Some(held) => held.$field,)?
                _ => operand::<V, W>(bound, Slot::$slot, place.column),
            }
        };
    }
    macro_rules! apply {
        ($($f:ident $slot:ident $($field:ident)?),+) => {$(
            if form.has(Slot::$slot) {
                let strip = operand!($slot $($field)?);
                each!(|x, _, v| x.$f(strip[v]));
            }
        )+};
    }
    // Runs the body with each vector's address in a full buffer, which has so many bytes for a vector.
    macro_rules! with_full {
        ($slot:ident, $bytes:literal, |$x:ident, $p:ident| $body:expr) => {
            if form.has(Slot::$slot) {
                let bytes = |elements: usize| match $bytes / LANES {
                    0 => elements / (LANES / $bytes).max(1),
                    each => elements * each,
                };
                let (first, pitch) =
                    (addresses[Slot::$slot as usize].add(bytes(place.element)), bytes(place.pitch));
                each!(|$x, r, v| {
                    let $p = first.add(r * pitch + v * $bytes);
                    $body
                });
            }
        };
    }
    macro_rules! store {
        ($slot:ident, $bytes:literal, $to:ident) => {
            with_full!($slot, $bytes, |x, p| {
                write(p, x.$to());
                x
            })
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        each!(|_, r, v| lanes(place.input.add(r * place.stride + v * LANES).cast_mut().cast()));
        if form.0 & Form::INTEGERS != 0 {
            each!(|x, _, _| x.integer_to_float());
        }
        if form.0 & Form::NUMBERS != 0 {
            apply!(max_of_number FirstFloor first_floor);
        } else {
            apply!(max FirstFloor first_floor);
        }
        apply!(sub Mean, mul Scale scale);
        // One branch passes each run of rare slots.
        if form.0 & const { bits(&[Slot::RowScale, Slot::SecondScale]) } != 0 {
            if form.has(Slot::RowScale) {
                let first = addresses[Slot::RowScale as usize].cast::<u32>().add(place.row);
                each!(|x, r, _| x.mul(V::splat(*first.add(r * place.row_step))));
            }
            apply!(mul SecondScale);
        }
        apply!(add Offset offset);
        if form.0 & const { bits(&[Slot::Bias, Slot::Slope, Slot::Intercept]) } != 0 {
            apply!(add Bias, mul Slope, add Intercept);
        }
        with_full!(Residual, 128, |x, p| x.add(lanes(p)));
        apply!(max Floor floor, min Ceiling);
        store!(Store, 128, to_array);
        if form.0
            & const { bits(&[Slot::LastScale, Slot::LastShift, Slot::LastStore, Slot::Halves]) }
            != 0
        {
            apply!(mul LastScale, add LastShift);
            store!(LastStore, 128, to_array);
            store!(Halves, 64, to_f16);
        }
        if form.has(Slot::Signs) {
            // A difference is never rounded to zero, so it is negative just where this holds.
            let threshold = match form.has(Slot::Threshold) {
                true => operand!(Threshold threshold),
                false => [V::splat(0); W],
            };
            each!(|x, _, v| x.lt(threshold[v]));
            store!(Signs, 4, pack);
        } else if form.has(Slot::Saturate) {
            if form.has(Slot::Round) {
                each!(|x, _, _| x.to_codes::<true>(bound.limits));
            } else {
                each!(|x, _, _| x.to_codes::<false>(bound.limits));
            }
            store!(Bytes, 32, to_bytes);
            store!(Nibbles, 16, to_nibbles);
            store!(Pairs, 8, to_pairs);
        }
    }
}
