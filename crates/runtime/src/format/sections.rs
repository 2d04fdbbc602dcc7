//! A description as tagged sections, so that a later release can add one without a new version.

use alloc::vec::Vec;

use super::Description;
use super::wire::{Reader, Wire, ends_early, unknown};
use crate::Error;
use crate::error::damaged;

/// A reader may skip a section whose tag is odd. One that holds nothing is left out.
macro_rules! sections {
    ($($tag:literal: $field:ident,)+) => {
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
                $($tag => into.$field = Wire::take(input)?,)+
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
    12: axes,
    14: terms,
    16: size_values,
    18: output_shapes,
    20: states,
    22: caches,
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
