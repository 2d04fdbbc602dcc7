//! The yardsticks that benchmarks measure kernels against.

use core::hint::black_box;

use crate::simd::{Lanes, Vectorized};
use crate::{Cpu, Isa};

/// A loop of nothing but independent `f32` multiply-adds: on AVX2 or NEON, where there is one.
#[derive(Clone, Copy, Debug)]
pub struct FmaPeak(Isa);

impl FmaPeak {
    /// The loop for this processor.
    pub fn detect() -> Self {
        let cpu = Cpu::new(Isa::Avx2).or(Cpu::new(Isa::Neon));
        Self(cpu.map_or(Isa::Portable, Cpu::isa))
    }

    /// The instruction set of the loop.
    pub fn isa(self) -> Isa {
        self.0
    }

    /// Runs the loop, and returns the number of multiply-accumulates done.
    pub fn run(self, rounds: u64) -> u64 {
        let rounds = rounds.max(1);
        let per_round = match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `detect` found AVX2 and FMA.
            Isa::Avx2 => unsafe { avx2(rounds) },
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => neon(rounds),
            _ => portable(rounds),
        };
        rounds.saturating_mul(per_round)
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn avx2(rounds: u64) -> u64 {
    // SAFETY: it touches only registers that it declares, and `rounds` is not 0.
    unsafe {
        core::arch::asm!(
            "vzeroall",
            ".p2align 5",
            "2:",
            ".irp sum,0,1,2,3,4,5,6,7,8,9,10,11",
            r"vfmadd231ps ymm\sum, ymm12, ymm13",
            ".endr",
            "dec rax",
            "jnz 2b",
            "vzeroupper",
            inout("rax") rounds => _,
            clobber_abi("sysv64"),
            options(nomem, nostack),
        );
    }
    12 * 8
}

#[cfg(target_arch = "aarch64")]
fn neon(rounds: u64) -> u64 {
    // SAFETY: it touches only registers that it declares, and `rounds` is not 0.
    unsafe {
        core::arch::asm!(
            ".irp sum,0,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            r"movi v\sum\().4s, 0",
            ".endr",
            "2:",
            ".irp sum,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            r"fmla v\sum\().4s, v0.4s, v0.4s",
            ".endr",
            "subs x0, x0, 1",
            "b.ne 2b",
            inout("x0") rounds => _,
            clobber_abi("C"),
            options(nomem, nostack),
        );
    }
    16 * 4
}

fn portable(rounds: u64) -> u64 {
    let (factor, term) = black_box((0.5_f32, 1.0_f32));
    let mut sums = black_box([0.0_f32; 48]);
    for _ in 0..rounds {
        sums = sums.map(|sum| sum * factor + term);
    }
    black_box(sums).len() as u64
}

/// A loop of nothing but the instruction that multiplies bytes: `vpdpbusd`, or else `vpmaddubsw`,
/// whose products a kernel still has to add. Returns the multiply-accumulates done, or `None` for an
/// instruction set that has neither.
#[cfg(target_arch = "x86_64")]
pub fn run_int8_peak(cpu: Cpu, rounds: u64) -> Option<u64> {
    macro_rules! repeat {
        ($instruction:literal, $register:literal) => {
            // SAFETY: the `Cpu` proves the instruction. It touches only registers that it declares.
            unsafe {
                core::arch::asm!(
                    "vzeroall",
                    ".p2align 5",
                    "2:",
                    ".irp sum,0,1,2,3,4,5,6,7,8,9,10,11",
                    concat!($instruction, " ", $register, r"\sum, ", $register, "12, ", $register, "13"),
                    ".endr",
                    "dec rax",
                    "jnz 2b",
                    "vzeroupper",
                    inout("rax") rounds.max(1) => _,
                    clobber_abi("sysv64"),
                    options(nomem, nostack),
                )
            }
        };
    }
    match (cpu.isa(), cpu.has(crate::Extension::Vnni)) {
        (Isa::Avx2, false) => repeat!("vpmaddubsw", "ymm"),
        (Isa::Avx2, true) => repeat!("{{vex}} vpdpbusd", "ymm"),
        (Isa::Avx512, false) => repeat!("vpmaddubsw", "zmm"),
        (Isa::Avx512, true) => repeat!("vpdpbusd", "zmm"),
        _ => return None,
    }
    Some(rounds.max(1).saturating_mul(12 * if cpu.isa() == Isa::Avx512 { 64 } else { 32 }))
}

/// Only x86 has such a loop.
#[cfg(not(target_arch = "x86_64"))]
pub fn run_int8_peak(_cpu: Cpu, _rounds: u64) -> Option<u64> {
    None
}

/// Reads the cache lines once and does next to nothing with them, as `streams` equal parts side by
/// side. Some cores keep more loads in flight that way. Returns the XOR of what it read.
pub fn run_read_peak(cpu: Cpu, lines: &[[u64; 8]], streams: usize) -> u64 {
    struct Read<'a>(&'a [[u64; 8]], usize, &'a mut [u64; 8]);
    impl Vectorized for Read<'_> {
        #[inline(always)]
        fn run<V: Lanes>(self) {
            let (Self(lines, streams, result), mut seen) = (self, [0; 8]);
            let len = lines.len() / streams;
            for index in 0..len {
                for stream in 0..streams {
                    let line = &lines[stream * len + index];
                    seen = core::array::from_fn(|lane| seen[lane] ^ line[lane]);
                }
            }
            *result = seen;
        }
    }
    let mut seen = [0; 8];
    cpu.vectorized(Read(lines, streams.max(1), &mut seen));
    seen.into_iter().fold(0, |all, lane| all ^ lane)
}
