//! Seeded changes to the fixtures, sealed with a valid checksum. Any error will do, but no panic.

use bitgrad_runtime::internal::{Description, Encoding, Size, read, seal, write};
use fastrand::Rng;

use crate::exercise::{MAX_MEMORY, exercise};
use crate::support::{WRITTEN_FROM_THE_PAGE, capped, cpus, fixture};

const EDGES: [usize; 16] = [0, 0, 1, 1, 2, 3, 4, 7, 31, 32, 33, 64, 65, 257, 1 << 30, 1 << 43];

/// `MUTATIONS` in the environment makes it a longer search.
fn survives(rounds: u64, mutate: fn(Vec<u8>, &mut Rng) -> Vec<u8>) {
    let rounds = std::env::var("MUTATIONS").map_or(rounds, |rounds| rounds.parse().unwrap());
    let mut ran = 0;
    for (seed, name) in (0..rounds).zip(WRITTEN_FROM_THE_PAGE.iter().cycle()) {
        let file = mutate(fixture(&format!("{name}.bnn")), &mut Rng::with_seed(seed));
        // A batch of two, its input, and the model.
        let outcome =
            std::panic::catch_unwind(|| capped(4 * MAX_MEMORY, move || exercise(&file, cpus())));
        ran += u64::from(outcome.unwrap_or_else(|_| panic!("{name}, seed {seed}")).is_ok());
    }
    assert!(ran > rounds / 50 && ran < rounds, "{ran} of {rounds} reached the kernels");
}

#[test]
fn changed_bytes_cause_no_panic() {
    survives(1500, |mut file, random| {
        let description_end = read(&file).unwrap().1;
        for _ in 0..random.usize(1..3) {
            let at = random.usize(24..description_end.min(file.len()));
            match random.u8(..8) {
                0 => drop(file.remove(at)),
                1 => file.insert(at, random.u8(..)),
                2 | 3 => file[at] = random.u8(..8),
                _ => file[at] ^= 1 << random.u8(..8),
            }
        }
        seal(&mut file);
        file
    });
}

fn sizes(description: &mut Description) -> Vec<&mut usize> {
    let Description { inputs, constants, nodes, axes, terms, states, caches, size_values, .. } =
        description;
    let sizes = (nodes.iter_mut().flat_map(|node| &mut node.attributes))
        .chain(inputs.iter_mut().flat_map(|input| &mut input.shape))
        .chain(states.iter_mut().flat_map(|state| &mut state.shape))
        .chain(caches.iter_mut().flat_map(|cache| &mut cache.shape))
        .chain(terms.iter_mut().flat_map(|term| [&mut term.left, &mut term.right]))
        .chain(size_values.iter_mut().map(|value| &mut value.size));
    (constants.iter_mut().flat_map(|constant| &mut constant.shape))
        .chain(axes.iter_mut().flat_map(|axis| [&mut axis.most, &mut axis.example]))
        .chain(sizes.map(|(Size::Fixed(size) | Size::Open(size))| size))
        .collect()
}

/// Changing a size wherever it occurs keeps many models valid, so that kernels meet odd shapes.
#[test]
fn changed_sizes_cause_no_panic() {
    survives(1500, |file, random| {
        let mut description = read(&file).unwrap().0;
        for _ in 0..random.usize(1..4) {
            let mut sizes = sizes(&mut description);
            let (at, new) = (random.usize(..sizes.len()), random.choice(EDGES).unwrap());
            let old = std::mem::replace(sizes[at], new);
            if old > 3 {
                sizes.into_iter().filter(|size| **size == old).for_each(|size| *size = new);
            }
        }
        let mut data = Vec::new();
        for constant in &mut description.constants {
            (constant.encoding, constant.offset) = (Encoding::Plain, data.len());
            let bytes = constant.ty().map_or(0, |ty| Encoding::Plain.bytes(ty).min(1 << 16));
            data.resize((data.len() + bytes).next_multiple_of(4), 0);
        }
        write(&description, &data)
    });
}
