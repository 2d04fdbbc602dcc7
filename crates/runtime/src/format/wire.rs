//! How a description becomes bytes. One declaration of a record gives its writer and its reader.

use alloc::string::String;
use alloc::vec::Vec;

use bitgrad_ir::{DType, Enumeration, Repr};

use crate::error::damaged;
use crate::limits::Budget;
use crate::{Error, ErrorKind, Limits};

pub(super) fn from_code<T: Enumeration>(code: usize, what: &str) -> Result<T, Error> {
    T::ALL.get(code).copied().ok_or_else(|| unknown(what, code))
}

pub(super) fn unknown(what: &str, code: usize) -> Error {
    let message = format_args!("the model uses {what} {code}, which needs a newer bitgrad-runtime");
    Error::new(ErrorKind::Unsupported, message)
}

/// What is left of a description, and of the memory that it may take.
pub(super) struct Reader<'a> {
    pub rest: &'a [u8],
    pub limits: &'a Limits,
    pub memory: &'a mut Budget,
}

pub(super) trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Takes at least one byte, so that no count can make a reader outlast its input.
    fn take(input: &mut Reader) -> Result<Self, Error>;
}

macro_rules! record {
    ($($(#[$meta:meta])+ pub struct $name:ident { $($(#[$doc:meta])+ pub $field:ident: $type:ty,)+ })+) => {$(
        $(#[$meta])+
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$doc])+ pub $field: $type,)+
        }

        impl $crate::format::wire::Wire for $name {
            fn put(&self, out: &mut alloc::vec::Vec<u8>) {
                $($crate::format::wire::Wire::put(&self.$field, out);)+
            }

            fn take(input: &mut $crate::format::wire::Reader) -> Result<Self, $crate::Error> {
                Ok(Self { $($field: $crate::format::wire::Wire::take(input)?,)+ })
            }
        }
    )+};
}
pub(super) use record;

/// LEB128.
impl Wire for u64 {
    fn put(&self, out: &mut Vec<u8>) {
        let mut rest = *self;
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }

    fn take(input: &mut Reader) -> Result<Self, Error> {
        let mut value = 0;
        // Nine bytes hold 63 bits, which is more than any count needs.
        for shift in (0..63).step_by(7) {
            let &byte = input.rest.split_off_first().ok_or_else(ends_early)?;
            value |= Self::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(damaged("a number is too long"))
    }
}

impl Wire for usize {
    fn put(&self, out: &mut Vec<u8>) {
        (*self as u64).put(out);
    }

    fn take(input: &mut Reader) -> Result<Self, Error> {
        u64::take(input)?.try_into().map_err(|_| damaged("a number is too large for this machine"))
    }
}

impl Wire for DType {
    fn put(&self, out: &mut Vec<u8>) {
        Repr::of(*self).code().put(out);
    }

    fn take(input: &mut Reader) -> Result<Self, Error> {
        from_code(usize::take(input)?, "dtype").map(Repr::dtype)
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        out.extend(self.bytes());
    }

    fn take(input: &mut Reader) -> Result<Self, Error> {
        let len = usize::take(input)?;
        let bytes = input.rest.split_off(..len).ok_or_else(ends_early)?;
        input.memory.spend(len as u64)?;
        str::from_utf8(bytes).map(Self::from).map_err(|_| damaged("a name is not UTF-8"))
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(input: &mut Reader) -> Result<Self, Error> {
        take_list(input, T::take)
    }
}

pub(super) fn take_list<T>(
    input: &mut Reader,
    take: fn(&mut Reader) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    let len = take_count(input, size_of::<T>())?;
    let mut items = Vec::with_capacity(len);
    for _ in 0..len {
        items.push(take(input)?);
    }
    Ok(items)
}

fn take_count(input: &mut Reader, item_bytes: usize) -> Result<usize, Error> {
    let len = usize::take(input)?;
    if len > input.rest.len() {
        return Err(ends_early());
    }
    input.limits.check_items(len)?;
    input.memory.spend(len as u64 * item_bytes as u64)?;
    Ok(len)
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(input: &mut Reader) -> Result<Self, Error> {
        Ok((A::take(input)?, B::take(input)?))
    }
}

pub(super) fn ends_early() -> Error {
    damaged("its description ends early")
}
