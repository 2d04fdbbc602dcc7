//! What the processor says of its first-level data cache.

use core::arch::x86_64::{__cpuid, __cpuid_count};
use core::sync::atomic::{AtomicUsize, Ordering};

/// Its size in bytes, or 0 if that is unknown.
pub(super) fn first_level_bytes() -> usize {
    // In a virtual machine, asking takes longer than a small op.
    static KNOWN: AtomicUsize = AtomicUsize::new(usize::MAX);
    if KNOWN.load(Ordering::Relaxed) == usize::MAX {
        KNOWN.store(intel().or_else(amd).unwrap_or(0), Ordering::Relaxed);
    }
    KNOWN.load(Ordering::Relaxed)
}

fn intel() -> Option<usize> {
    const FIRST_LEVEL_DATA: u32 = 0x21;
    let cache = (__cpuid(0).eax >= 4).then(|| __cpuid_count(4, 0))?;
    let [ways, line, sets] =
        [cache.ebx >> 22, cache.ebx & 0xFFF, cache.ecx].map(|n| n as usize + 1);
    (cache.eax & 0xFF == FIRST_LEVEL_DATA).then_some(ways * line * sets)
}

fn amd() -> Option<usize> {
    const LEAF: u32 = 0x8000_0005;
    (__cpuid(0x8000_0000).eax >= LEAF).then(|| (__cpuid(LEAF).ecx >> 24) as usize * 1024)
}
