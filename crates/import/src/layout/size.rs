//! Sizes that are known, or that follow from the inputs'.

use crate::graph::Value;

/// Products of sizes in real shapes have a few symbols, and a file must not square them at will.
const MAX_SYMBOLS: usize = 16;

/// A number times some symbols: the graph's values that hold lengths. That is enough to see that
/// `[batch, 8, 4]` reshaped to `[batch, -1]` has 32 columns.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Size {
    pub(super) factor: i64,
    /// Sorted.
    pub(super) symbols: Vec<Value>,
}

impl Size {
    pub const ONE: Self = Self { factor: 1, symbols: Vec::new() };

    pub(super) fn symbol(value: Value) -> Self {
        Self { factor: 1, symbols: vec![value] }
    }

    pub fn known(&self) -> Option<i64> {
        self.symbols.is_empty().then_some(self.factor)
    }

    /// Whether it is known to be 1.
    pub fn is_one(&self) -> bool {
        *self == Self::ONE
    }

    /// `None` if it is too large.
    pub fn times(&self, other: &Self) -> Option<Self> {
        let mut symbols = [&self.symbols[..], &other.symbols].concat();
        symbols.sort_unstable();
        let factor = self.factor.checked_mul(other.factor)?;
        (symbols.len() <= MAX_SYMBOLS).then_some(Self { factor, symbols })
    }

    /// `None` unless it is known to leave no remainder.
    pub fn over(&self, divisor: &Self) -> Option<Self> {
        let mut symbols = self.symbols.clone();
        for symbol in &divisor.symbols {
            symbols.remove(symbols.binary_search(symbol).ok()?);
        }
        let is_exact = self.factor.checked_rem(divisor.factor)? == 0;
        is_exact.then(|| Self { factor: self.factor / divisor.factor, symbols })
    }

    /// `None` if it is too large.
    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        sizes.into_iter().try_fold(Self::ONE, |product, size| product.times(size))
    }

    /// A shape as an error shows it.
    pub fn list(sizes: &[Self]) -> String {
        let text = |size: &Self| size.known().map_or("?".into(), |size| size.to_string());
        format!("[{}]", sizes.iter().map(text).collect::<Vec<_>>().join(", "))
    }
}

impl From<i64> for Size {
    fn from(factor: i64) -> Self {
        Self { factor, symbols: Vec::new() }
    }
}

impl From<usize> for Size {
    fn from(size: usize) -> Self {
        i64::try_from(size).unwrap_or(i64::MAX).into()
    }
}
