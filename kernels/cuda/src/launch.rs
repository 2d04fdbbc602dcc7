//! What an op becomes: kernels, and how to launch them. Nothing here needs a GPU.

use bitgrad_ir::{Conv, ConvDims, Shape, Window};

/// The size of a block, for kernels with no reason to choose another.
pub(crate) const THREADS: usize = 256;

/// The columns that a thread owns: `RUN` in `cu/common.cu`.
pub(crate) const RUN: usize = 8;

/// The text of one kernel. Sizes are best left to its arguments, so that it is compiled once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// The entry point, which profilers show.
    pub name: &'static str,
    /// The size of its blocks: a multiple of 32.
    pub threads: usize,
    /// The files of `cu/` that it needs behind `common.cu`.
    pub files: Vec<&'static str>,
    /// Defines `Kernel`, a type with a struct `Args` and a function `run(const Args&)`.
    pub generated: String,
}

impl Source {
    /// The kernel that the C++ type `kernel` is, in blocks of [`THREADS`].
    pub(crate) fn new(name: &'static str, files: &[&'static str], kernel: &str) -> Self {
        let generated = format!("typedef {kernel} Kernel;\n");
        Self { name, threads: THREADS, files: files.to_vec(), generated }
    }

    /// All that follows `cu/hardware.cu`, or the emulator's stand-in for it.
    pub fn text(&self) -> String {
        let (common, files) = (include_str!("../cu/common.cu"), self.files.concat());
        format!("{common}{files}{}ENTRY({}, {})\n", self.generated, self.name, self.threads)
    }
}

/// One of a routine's buffers. Each starts on a multiple of 64 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Slot {
    /// The op's operand at this position.
    Operand(usize),
    /// The op's result at this position. It may hold anything, and every byte must be written.
    Result(usize),
    /// One of [`Routine::temporaries`]. It may hold anything.
    Temporary(usize),
    /// Three words for the host: the fault's code or 0, and for an index, itself and its range.
    Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Argument {
    Buffer { slot: Slot, writable: bool },
    Null,
    Number(u32),
}

/// One launch of a kernel. The arguments are the fields of its `Args` in order, laid out as in C.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Launch {
    /// The kernel.
    pub source: Source,
    pub(crate) grid: [usize; 3],
    /// The size of its shared memory.
    pub shared_bytes: usize,
    pub(crate) arguments: Vec<Argument>,
    /// The `mma.sync` of all its warps.
    pub(crate) matrix_instructions: u64,
    /// The buffers of which it touches no more than so many bytes.
    pub(crate) parts: Vec<(Slot, usize)>,
    /// Whether it ends in a generated `Program`.
    pub(crate) has_program: bool,
    /// The rows and columns of a block, if it can add up that program's column sums.
    pub(crate) summed_tile: Option<[usize; 2]>,
}

impl Launch {
    /// With these numbers of blocks. The second and third may be at most 65,535.
    pub(crate) fn new(source: Source, grid: [usize; 3]) -> Self {
        debug_assert!(grid[1].max(grid[2]) <= u16::MAX.into(), "{} has {grid:?}", source.name);
        Self {
            source,
            grid,
            shared_bytes: 0,
            arguments: Vec::new(),
            matrix_instructions: 0,
            parts: Vec::new(),
            has_program: false,
            summed_tile: None,
        }
    }

    /// With at least `threads` threads.
    pub(crate) fn for_threads(source: Source, threads: usize) -> Self {
        let blocks = threads.div_ceil(source.threads);
        Self::new(source, [blocks, 1, 1])
    }

    /// With a thread for each run of a matrix. The kernel takes [`Launch::runs`] of the same.
    pub(crate) fn for_runs(source: Source, rows: usize, columns: usize) -> Self {
        Self::for_threads(source, rows * columns.div_ceil(RUN))
    }

    /// The size of `shared()`.
    pub(crate) fn shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Each block takes so many rows and columns, and hands its program's sums to `ColumnSums`.
    pub(crate) fn summing(self, tile: impl Into<Option<[usize; 2]>>) -> Self {
        Self { summed_tile: tile.into(), ..self }
    }

    /// For the counts: its warps run so many `mma.sync` in all.
    pub(crate) fn multiplies(self, instructions: usize) -> Self {
        Self { matrix_instructions: instructions as u64, ..self }
    }

    /// For the counts: it needs no more than so many bytes of a buffer.
    pub(crate) fn touches(mut self, slot: Slot, bytes: usize) -> Self {
        self.parts.push((slot, bytes));
        self
    }

    fn with(mut self, argument: Argument) -> Self {
        self.arguments.push(argument);
        self
    }

    /// A pointer that the kernel only reads through.
    pub(crate) fn reads(self, slot: Slot) -> Self {
        self.with(Argument::Buffer { slot, writable: false })
    }

    /// A pointer that the kernel writes through, and may read through.
    pub(crate) fn writes(self, slot: Slot) -> Self {
        self.with(Argument::Buffer { slot, writable: true })
    }

    /// A pointer that this instance of a template does not use.
    pub(crate) fn null(self) -> Self {
        self.with(Argument::Null)
    }

    /// `u32`s. [`plan`](crate::plan) has made sure that any count of elements fits one.
    pub(crate) fn numbers(self, numbers: impl IntoIterator<Item = usize>) -> Self {
        let word = |number| Argument::Number(u32::try_from(number).expect("sizes were checked"));
        numbers.into_iter().map(word).fold(self, Self::with)
    }

    /// An `int`.
    pub(crate) fn signed(self, number: i32) -> Self {
        self.with(Argument::Number(number.cast_unsigned()))
    }

    /// `Divisor`s. Zero, the size of an empty axis, divides as 1 does.
    pub(crate) fn divisors(self, divisors: impl IntoIterator<Item = usize>) -> Self {
        self.numbers(divisors.into_iter().flat_map(divisor))
    }

    /// The `Runs` of a matrix.
    pub(crate) fn runs(self, rows: usize, columns: usize) -> Self {
        self.numbers([rows]).divisors([columns.div_ceil(RUN)])
    }

    /// The `Window` of `cu/window.cu`, between values of these shapes.
    pub(crate) fn window(self, window: &Window, input: &Shape, output: &Shape) -> Self {
        self.window_of(&Conv { window: *window, ..Conv::DENSE }.dims(input, output))
    }

    /// The `Window` of a convolution.
    pub(crate) fn window_of(mut self, dims: &ConvDims) -> Self {
        for (index, axis) in dims.axes.into_iter().enumerate() {
            self = self
                .divisors([dims.input[index], dims.output[index], axis.size, axis.stride])
                .numbers([axis.dilation, axis.before]);
        }
        self.numbers([dims.taps()])
    }

    /// Appends a kernel's sizes, which are all numbers, and defines the `Known` of `cu/tile.cu`
    /// that it reads them through. If `fixed`, the kernel is compiled for these very sizes.
    pub(crate) fn sizes(self, fixed: bool, append: impl FnOnce(Self) -> Self) -> Self {
        let first = self.arguments.len();
        let mut launch = append(self);
        let words = launch.arguments[first..].iter().map(|argument| match argument {
            Argument::Number(word) => format!("{word}u"),
            Argument::Buffer { .. } | Argument::Null => unreachable!("sizes are numbers"),
        });
        let known = if fixed {
            format!("Fixed<{}>", words.collect::<Vec<_>>().join(", "))
        } else {
            "Given".into()
        };
        launch.source.generated.insert_str(0, &format!("typedef {known} Known;\n"));
        launch
    }

    /// With other buffers.
    pub(crate) fn renamed(mut self, name: impl Fn(Slot) -> Slot) -> Self {
        for argument in &mut self.arguments {
            if let Argument::Buffer { slot, .. } = argument {
                *slot = name(*slot);
            }
        }
        self.parts.iter_mut().for_each(|(slot, _)| *slot = name(*slot));
        self
    }

    /// Its buffers, and whether it writes them.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = (Slot, bool)> {
        self.arguments.iter().filter_map(|argument| match *argument {
            Argument::Buffer { slot, writable } => Some((slot, writable)),
            Argument::Null | Argument::Number(_) => None,
        })
    }
}

/// The fields of a `Divisor`.
pub(crate) fn divisor(value: usize) -> [usize; 3] {
    let divisor = value.max(1) as u64;
    let shift = divisor.next_power_of_two().ilog2();
    let magic = (((1 << shift) - divisor) << 32) / divisor + 1;
    [value, magic as usize, shift as usize]
}

/// The launches that compute one op, in order.
///
/// A launch that only turns constant operands into temporaries, such as one that repacks weights,
/// runs once when a plan is made.
#[derive(Clone, Debug, Default)]
pub struct Routine {
    /// None of them has an empty grid.
    pub launches: Vec<Launch>,
    /// The size of each temporary.
    pub temporaries: Vec<usize>,
    pub(crate) repeat: Option<Repeat>,
}

/// The launches from one on run several times over.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Repeat {
    pub from: usize,
    pub times: usize,
}

impl Routine {
    pub(crate) fn can_fault(&self) -> bool {
        self.launches.iter().flat_map(Launch::buffers).any(|(slot, _)| slot == Slot::Fault)
    }

    pub(crate) fn push(&mut self, launch: Launch) {
        if !launch.grid.contains(&0) {
            self.launches.push(launch);
        }
    }

    pub(crate) fn temporary(&mut self, bytes: usize) -> Slot {
        self.temporaries.push(bytes);
        Slot::Temporary(self.temporaries.len() - 1)
    }
}

impl From<Launch> for Routine {
    fn from(launch: Launch) -> Self {
        let mut routine = Self::default();
        routine.push(launch);
        routine
    }
}

/// Which launches need to run only once, and which temporaries they fill.
pub(crate) fn split_preparation(
    routine: &Routine,
    is_constant: impl Fn(usize) -> bool,
) -> (Vec<bool>, Vec<bool>) {
    let buffers = || routine.launches.iter().flat_map(|launch| launch.buffers());
    let mut is_prepared = vec![false; routine.temporaries.len()];
    let mut is_preparation = Vec::new();
    for launch in &routine.launches {
        let once = launch.buffers().all(|buffer| match buffer {
            (Slot::Operand(operand), _) => is_constant(operand),
            (Slot::Temporary(temporary), false) => is_prepared[temporary],
            (Slot::Temporary(_), true) => buffers().filter(|&other| other == buffer).count() == 1,
            (Slot::Result(_) | Slot::Fault, _) => false,
        });
        for (slot, _) in launch.buffers().filter(|_| once) {
            if let Slot::Temporary(temporary) = slot {
                is_prepared[temporary] = true;
            }
        }
        is_preparation.push(once);
    }
    (is_preparation, is_prepared)
}

#[cfg(test)]
mod tests {
    use super::divisor;

    #[test]
    fn divisors_divide_every_word() {
        let edges = |power: u32| [(1u64 << power) - 1, 1 << power, (1 << power) + 1];
        for value in (1..200).chain((1..=31).flat_map(edges)) {
            let [_, magic, shift] = divisor(value as usize).map(|field| field as u64);
            assert!(magic <= u32::MAX.into());
            let last = u64::from(u32::MAX) / value * value;
            for n in (0..32).flat_map(edges).chain([value - 1, value, last - 1, last, 0xFFFF_FFFF])
            {
                assert_eq!((((n * magic) >> 32) + n) >> shift, n / value, "{n} / {value}");
            }
        }
    }
}
