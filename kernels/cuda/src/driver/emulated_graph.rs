//! The emulator's CUDA graph. It runs its calls as far out of order as their edges allow, and
//! refuses any two that could race.

use bitgrad_ir::{Error, ErrorKind, Result};

use super::{Call, Driver, Extent, Recording};

/// Like a real one, it keeps the arguments that it was given, however stale.
pub(super) struct EmulatedGraph {
    emulator: &'static dyn Driver,
    calls: Vec<Call>,
    /// Whether each call waits, directly or not, for each earlier one.
    waits: Vec<Vec<bool>>,
    order: Vec<usize>,
    is_checked: bool,
}

impl EmulatedGraph {
    pub fn new(emulator: &'static dyn Driver, calls: &[Call], dependencies: &[Vec<usize>]) -> Self {
        let (waits, order) = (closure(dependencies), last_first(dependencies));
        Self { emulator, calls: calls.to_vec(), waits, order, is_checked: false }
    }
}

impl Recording for EmulatedGraph {
    unsafe fn update(&mut self, position: usize, call: &Call) -> Result<()> {
        (self.calls[position], self.is_checked) = (call.clone(), false);
        Ok(())
    }

    unsafe fn launch(&mut self) -> Result<()> {
        if !self.is_checked {
            check(&self.calls, &self.waits)?;
            self.is_checked = true;
        }
        // SAFETY: the caller vouches for the calls.
        self.order.iter().try_for_each(|&it| unsafe { self.emulator.launch(&self.calls[it]) })
    }
}

fn closure(dependencies: &[Vec<usize>]) -> Vec<Vec<bool>> {
    let mut waits: Vec<Vec<bool>> = Vec::new();
    for earlier in dependencies {
        let mut own = vec![false; waits.len()];
        for &position in earlier {
            own[position] = true;
            own.iter_mut().zip(&waits[position]).for_each(|(own, more)| *own |= more);
        }
        waits.push(own);
    }
    waits
}

/// Always the last call that is free to run.
fn last_first(dependencies: &[Vec<usize>]) -> Vec<usize> {
    let mut has_run = vec![false; dependencies.len()];
    let next = || {
        let is_free = |&it: &usize| !has_run[it] && dependencies[it].iter().all(|&it| has_run[it]);
        (0..dependencies.len()).rfind(is_free).inspect(|&position| has_run[position] = true)
    };
    std::iter::from_fn(next).collect()
}

/// One order shows only some races, so this looks at the addresses of all calls that could run together.
fn check(calls: &[Call], waits: &[Vec<bool>]) -> Result<()> {
    let end = |extent: &Extent| extent.address + extent.bytes as u64;
    let race = |a: &Extent, b: &Extent| {
        (a.writable || b.writable) && a.address.max(b.address) < end(a).min(end(b))
    };
    for (later, waits) in calls.iter().zip(waits) {
        for (earlier, _) in calls.iter().zip(waits).filter(|(_, waits)| !**waits) {
            if later.extents.iter().any(|a| earlier.extents.iter().any(|b| race(a, b))) {
                let message = format!(
                    "emulator: a race in a graph: {} does not wait for {}",
                    later.name, earlier.name
                );
                return Err(Error::new(ErrorKind::Device, message));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::Function;
    use super::*;

    fn call(name: &'static str, reads: u64, writes: u64) -> Call {
        let extent = |address, writable| Extent { address, bytes: 8, writable };
        let extents = vec![extent(reads, false), extent(writes, true)];
        let (function, arguments) = (Function(0), Vec::new());
        Call { name, function, grid: [1; 3], threads: 32, shared_bytes: 0, arguments, extents }
    }

    #[test]
    fn a_graph_runs_last_first_and_is_refused_without_any_one_of_its_edges() {
        // `d` reuses the memory that `b` and `c` read, and `e` writes over the result of `d`.
        let calls =
            [call("a", 0, 8), call("b", 8, 16), call("c", 8, 24), call("d", 0, 8), call("e", 0, 8)];
        let edges = vec![vec![], vec![0], vec![0], vec![1, 2], vec![3]];
        check(&calls, &closure(&edges)).unwrap();
        assert_eq!(last_first(&edges), [0, 2, 1, 3, 4]);
        for (later, earlier) in [(1, 0), (2, 0), (3, 1), (3, 2), (4, 3)] {
            let mut fewer = edges.clone();
            fewer[later].retain(|&it| it != earlier);
            let error = check(&calls, &closure(&fewer)).unwrap_err().to_string();
            assert!(error.contains(&format!("{} does not wait", calls[later].name)), "{error}");
        }
    }
}
