//! A description as tagged sections, so that a later release can add one without a new version.

use alloc::vec::Vec;

use bitgrad_cpu::Fault;

use super::Description;
use super::wire::{Reader, Wire, ends_early, unknown};
use crate::error::damaged;
use crate::{Error, HAS_OPEN_SIZES};

/// A reader may skip a section whose tag is odd. One that holds nothing is left out.
macro_rules! sections {
    ($($tag:literal: $field:ident $(if $is_linked:ident)?,)+) => {
        /// The tag and the field of each section.
        pub const SECTIONS: &[(usize, &str)] = &[$(($tag, stringify!($field))),+];

        pub(super) fn put(description: &Description, out: &mut Vec<u8>) {
            let mut sections = Vec::new();
            $(
                let mut bytes = Vec::new();
                description.$field.put(&mut bytes);
                sections.extend((bytes != [0]).then_some(($tag as usize, bytes)));
            )+
            sections.len().put(out);
            for (tag, bytes) in sections {
                (tag, bytes.len()).put(out);
                out.extend(bytes);
            }
        }

        fn take_one(tag: usize, input: &mut Reader, into: &mut Description) -> Result<(), Error> {
            match tag {
                $(
                    $tag => {
                        $(if !$is_linked {
                            return Err(Fault::MissingFeature("open-sizes").into());
                        })?
                        into.$field = Wire::take(input)?;
                    }
                )+
                _ if tag % 2 == 1 => input.rest = &[],
                _ => return Err(unknown("section", tag)),
            }
            Ok(())
        }
    };
}

sections! {
    0: inputs,
    1: metadata,
    2: constants,
    4: nodes,
    6: outputs,
    8: layers,
    10: fixed_batch,
    12: axes if HAS_OPEN_SIZES,
    14: terms,
    16: size_values if HAS_OPEN_SIZES,
    18: output_shapes if HAS_OPEN_SIZES,
    20: states if HAS_OPEN_SIZES,
    22: caches if HAS_OPEN_SIZES,
    23: size_reads if HAS_OPEN_SIZES,
}

pub(super) fn take(input: &mut Reader) -> Result<Description, Error> {
    let (mut description, mut last) = (Description::default(), None);
    for _ in 0..usize::take(input)? {
        let (tag, len) = <(usize, usize)>::take(input)?;
        if last.replace(tag) >= Some(tag) {
            return Err(damaged("its sections are out of order"));
        }
        let (section, behind) = input.rest.split_at_checked(len).ok_or_else(ends_early)?;
        input.rest = section;
        take_one(tag, input, &mut description)?;
        if !input.rest.is_empty() {
            return Err(damaged("a section is longer than what it holds"));
        }
        input.rest = behind;
    }
    Ok(description)
}
