//! The arithmetic behind orders and augmentation. Checkpoints resume by recomputing it, so it must
//! never change.

/// Keeps apart the draws of stages that were given the same seed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Shuffle = 1,
    Crop = 2,
    Flip = 3,
    Custom = 4,
    Erase = 5,
    Mixup = 6,
    CutMix = 7,
    Buckets = 8,
}

/// The draws of one stage of a pipeline.
#[derive(Clone, Copy)]
pub(crate) struct Stream {
    pub purpose: Purpose,
    pub seed: u64,
    /// The number of earlier stages with this purpose and seed.
    pub repeat: usize,
}

impl Stream {
    pub fn key(self, epoch: usize) -> Key {
        Key(self.purpose as u64).derive(self.repeat as u64).derive(self.seed).derive(epoch as u64)
    }
}

/// 64 random bits, from which more are derived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Key(pub u64);

impl Key {
    /// Output number `position` of SplitMix64, seeded with this key.
    pub fn derive(self, position: u64) -> Self {
        let x = self.0.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(x ^ (x >> 31))
    }

    /// A number in `0..bound`.
    pub fn below(self, bound: usize) -> usize {
        ((u128::from(self.0) * bound as u128) >> 64) as usize
    }

    /// A number strictly between 0 and 1.
    pub fn unit(self) -> f64 {
        ((self.0 >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }

    /// Where a random permutation of `0..len` sends `index`, found in constant memory: a Feistel
    /// network over a power of four, applied again until it lands in range.
    pub fn permute(self, index: usize, len: usize) -> usize {
        const ROUNDS: u64 = 8;
        // Narrower halves mix poorly.
        const MIN_HALF_BITS: u32 = 4;
        debug_assert!(index < len);
        let half_bits = (usize::BITS - (len - 1).leading_zeros()).div_ceil(2).max(MIN_HALF_BITS);
        let mask = (1 << half_bits) - 1;
        let mut value = index as u64;
        loop {
            let (mut high, mut low) = (value >> half_bits, value & mask);
            for round in 0..ROUNDS {
                (high, low) = (low, high ^ (self.derive(round).derive(low).0 & mask));
            }
            value = high << half_bits | low;
            if value < len as u64 {
                return value as usize;
            }
        }
    }
}
