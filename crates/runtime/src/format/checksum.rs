//! CRC-32 as in zlib, eight bytes at a time. It is written here to keep the runtime free of
//! dependencies.

const POLYNOMIAL: u32 = 0xedb8_8320;

/// The bytes of one step, each of which needs a table of 1 KiB. Bare metal has no flash to spare.
const STEP: usize = if cfg!(target_os = "none") { 1 } else { 8 };

/// `TABLES[n][byte]` is the effect of `byte` followed by `n` zero bytes.
static TABLES: [[u32; 256]; STEP] = {
    let mut tables = [[0; 256]; STEP];
    let mut byte = 0;
    while byte < 256 {
        let (mut state, mut bit) = (byte as u32, 0);
        while bit < 8 * STEP {
            state = (state >> 1) ^ ((state & 1) * POLYNOMIAL);
            tables[bit / 8][byte] = state;
            bit += 1;
        }
        byte += 1;
    }
    tables
};

pub(crate) fn crc32(bytes: &[u8]) -> u32 {
    let (words, rest) = if STEP == 8 { bytes.as_chunks::<8>() } else { (&[][..], bytes) };
    let mut state = u32::MAX;
    for word in words {
        let mixed = (u64::from_le_bytes(*word) ^ u64::from(state)).to_le_bytes();
        state = mixed
            .iter()
            .zip(TABLES.iter().rev())
            .fold(0, |sum, (&byte, table)| sum ^ table[usize::from(byte)]);
    }
    !rest
        .iter()
        .fold(state, |state, &byte| (state >> 8) ^ TABLES[0][usize::from(state as u8 ^ byte)])
}

#[test]
fn gives_the_published_check_value() {
    assert_eq!(crc32(b"123456789"), 0xcbf4_3926);
}
