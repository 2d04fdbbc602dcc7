//! Which kernels may run on this processor.

use crate::product::{COMPACT, FAST, Families};

macro_rules! x86_has {
            ($($feature:tt),+) => {{
                #[cfg(all(target_arch = "x86_64", feature = "std"))]
                let present = $(std::arch::is_x86_feature_detected!($feature))&&+;
                #[cfg(not(all(target_arch = "x86_64", feature = "std")))]
                let present = cfg!(all(target_arch = "x86_64", $(target_feature = $feature),+));
                present
            }};
        }

/// A family of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// The plain definition of every op, on one thread.
    Reference,
    /// Blocked and threaded Rust that assumes nothing of the processor.
    Portable,
    /// x86-64 with AVX2, FMA, F16C, BMI1, BMI2 and POPCNT.
    Avx2,
    /// `Avx2`, and AVX-512 F, BW, DQ and VL: Skylake-X and all since. See also [`Extension`].
    Avx512,
    /// AArch64.
    Neon,
    /// WebAssembly, built with the target feature `simd128`.
    Simd128,
}

impl Isa {
    /// Every family, slowest first.
    pub const ALL: [Self; 6] =
        [Self::Reference, Self::Portable, Self::Avx2, Self::Avx512, Self::Neon, Self::Simd128];

    /// Its name in tables, and in the `BITGRAD_ISA` variable.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reference => "reference",
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
            Self::Simd128 => "simd128",
        }
    }

    #[inline]
    fn is_present(self) -> bool {
        let has_avx2 = || x86_has!("avx2", "fma", "f16c", "bmi1", "bmi2", "popcnt");
        match self {
            Self::Reference | Self::Portable => true,
            Self::Avx2 => has_avx2(),
            Self::Avx512 => has_avx2() && x86_has!("avx512f", "avx512bw", "avx512dq", "avx512vl"),
            Self::Neon => cfg!(all(target_arch = "aarch64", target_feature = "neon")),
            Self::Simd128 => cfg!(all(target_arch = "wasm32", target_feature = "simd128")),
        }
    }
}

/// A part of an instruction set that only some of its processors have. A kernel that uses one asks
/// [`Cpu::has`], and another kernel takes its place elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extension {
    /// AVX-512's `vpermb`.
    Vbmi,
    /// AVX-512's `vpopcntd`.
    Vpopcntdq,
    /// `vpdpbusd`: AVX-512 VNNI, or AVX-VNNI beside AVX2.
    Vnni,
    /// NEON's `sdot`.
    Dotprod,
}

impl Extension {
    /// Every extension.
    pub const ALL: [Self; 4] = [Self::Vbmi, Self::Vpopcntdq, Self::Vnni, Self::Dotprod];

    /// Its name in the `BITGRAD_ISA` variable.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vbmi => "vbmi",
            Self::Vpopcntdq => "vpopcntdq",
            Self::Vnni => "vnni",
            Self::Dotprod => "dotprod",
        }
    }

    #[inline]
    fn is_present_in(self, isa: Isa) -> bool {
        match self {
            Self::Vbmi => isa == Isa::Avx512 && x86_has!("avx512vbmi"),
            Self::Vpopcntdq => isa == Isa::Avx512 && x86_has!("avx512vpopcntdq"),
            Self::Vnni if isa == Isa::Avx2 => x86_has!("avxvnni"),
            Self::Vnni => isa == Isa::Avx512 && x86_has!("avx512vnni"),
            Self::Dotprod => {
                #[cfg(all(target_arch = "aarch64", feature = "std"))]
                let present = std::arch::is_aarch64_feature_detected!("dotprod");
                #[cfg(not(all(target_arch = "aarch64", feature = "std")))]
                let present = cfg!(all(target_arch = "aarch64", target_feature = "dotprod"));
                isa == Isa::Neon && present
            }
        }
    }
}

/// Proof that this processor has an instruction set, and limits on threads and memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cpu {
    isa: Isa,
    /// A bit for each [`Extension`] that kernels must do without.
    withheld: u8,
    /// See [`Cpu::with_bit_planes`].
    pub(crate) bit_planes: Option<bool>,
    threads: u32,
    families: &'static Families,
}

impl Cpu {
    /// One thread of `isa`, if the processor has it.
    pub fn new(isa: Isa) -> Option<Self> {
        isa.is_present().then_some(Self {
            isa,
            withheld: 0,
            bit_planes: None,
            threads: 1,
            families: &FAST,
        })
    }

    /// One thread of each instruction set present, slowest first.
    pub fn all() -> impl Iterator<Item = Self> {
        Isa::ALL.into_iter().filter_map(Self::new)
    }

    /// One thread of the fastest instruction set present, or of the one that the environment
    /// variable `BITGRAD_ISA` names as for [`Cpu::named`], if that is present.
    pub fn best() -> Self {
        Self::best_with(&FAST)
    }

    /// [`Cpu::best`] and [`Cpu::compact`] in one, so that no other kernel for products is linked.
    pub fn best_compact() -> Self {
        Self::best_with(&COMPACT)
    }

    fn best_with(families: &'static Families) -> Self {
        let isa = Isa::ALL.into_iter().rfind(|isa| isa.is_present()).unwrap_or(Isa::Portable);
        let fastest = Self { isa, withheld: 0, bit_planes: None, threads: 1, families };
        #[cfg(feature = "std")]
        if let Some(name) = std::env::var_os("BITGRAD_ISA") {
            return Self { families, ..name.to_str().and_then(Self::named).unwrap_or(fastest) };
        }
        fastest
    }

    /// One thread of an instruction set, less any extensions: `avx512`, or
    /// `avx512-vbmi-vpopcntdq-vnni` for what a Skylake-X runs.
    pub fn named(name: &str) -> Option<Self> {
        let mut words = name.split('-');
        let isa = words.next().and_then(|word| Isa::ALL.into_iter().find(|isa| isa.name() == word));
        words.try_fold(Self::new(isa?)?, |cpu, word| {
            Some(cpu.without(Extension::ALL.into_iter().find(|known| known.name() == word)?))
        })
    }

    /// As if the processor lacked an extension.
    pub fn without(self, extension: Extension) -> Self {
        Self { withheld: self.withheld | 1 << extension as u8, ..self }
    }

    /// Whether kernels may use an extension.
    #[inline]
    pub fn has(self, extension: Extension) -> bool {
        self.withheld >> extension as u8 & 1 == 0 && extension.is_present_in(self.isa)
    }

    /// Splits work among up to this many threads of the rayon pool that is current when a kernel
    /// runs. With 1, kernels stay on the calling thread. No result depends on it.
    pub fn with_threads(self, threads: usize) -> Self {
        let threads = if cfg!(feature = "std") { threads.clamp(1, u32::MAX as usize) } else { 1 };
        Self { threads: threads as u32, ..self }
    }

    /// Trades speed for memory: kernels keep no copy of constants, and work in small blocks.
    /// Products of floats may then add in another order.
    pub fn compact(self) -> Self {
        Self { families: &COMPACT, ..self }
    }

    /// Runs products of codes as bit planes wherever it can, or never, without asking what is
    /// faster. It is for tests and measurements, and changes no result.
    pub fn with_bit_planes(self, is_wanted: bool) -> Self {
        Self { bit_planes: Some(is_wanted), ..self }
    }

    /// Whether it is [`Cpu::compact`].
    pub fn is_compact(self) -> bool {
        self.families.is_compact
    }

    pub(crate) fn families(self) -> &'static Families {
        self.families
    }

    /// The instruction set.
    #[inline]
    pub fn isa(self) -> Isa {
        // It is always present. Where that is known when compiling, this drops the others' kernels.
        if cfg!(feature = "std") || self.isa.is_present() { self.isa } else { Isa::Portable }
    }

    /// The limit on threads.
    pub fn threads(self) -> usize {
        self.threads as usize
    }
}
