//! Enums that know their own variants, so that no list of them is kept by hand.

/// An enum without fields, declared with [`enumeration!`](crate::enumeration!).
pub trait Enumeration: Copy + 'static {
    /// Every variant, in the order of their codes.
    const ALL: &'static [Self];

    /// Its number in files and on GPUs, which is also its position in `ALL`.
    fn code(self) -> usize;

    /// What error messages and `docs/formats.md` call it.
    fn name(self) -> &'static str;
}

/// Declares an [`Enumeration`], with a line `Variant = code, "name";` for each variant. Files hold
/// the codes, so a new variant goes at the end.
#[macro_export]
macro_rules! enumeration {
    (
        $(#[$meta:meta])*
        $visibility:vis enum $enum:ident {
            $($(#[$doc:meta])* $variant:ident = $code:literal, $name:literal;)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $visibility enum $enum {
            $($(#[$doc])* $variant = $code,)+
        }

        impl $crate::Enumeration for $enum {
            const ALL: &'static [Self] = &[$(Self::$variant),+];

            fn code(self) -> usize {
                self as usize
            }

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }

        const _: () = {
            let all = <$enum as $crate::Enumeration>::ALL;
            $(assert!(all[$code] as usize == $code, "codes count up from 0");)+
        };
    };
}
