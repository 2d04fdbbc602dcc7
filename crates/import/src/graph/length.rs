/// A number in an op's settings.
#[derive(Clone, Copy)]
pub(crate) enum Length {
    Fixed(i64),
    /// The operand at this position: an `i32` scalar that follows from sizes and constants alone.
    Operand(usize),
}
