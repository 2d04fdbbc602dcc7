//! Which ranks share a machine's cores.

use std::fs;

use bitgrad_ir::Result;

use crate::Group;

/// How many ranks, this one included, the launcher has confined to the same cores. It asks all
/// ranks. Where there is no `/proc`, they count as sharing everything.
pub fn ranks_sharing_cores(group: &Group) -> Result<usize> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    // Unlike a host name, it is the same in every container of a machine.
    let machine = read("/proc/sys/kernel/random/boot_id");
    let status = read("/proc/self/status");
    let cores = status.lines().find(|line| line.starts_with("Cpus_allowed_list"));
    let own = [&machine, cores.unwrap_or_default()].concat().into_bytes();
    Ok(group.gather("joining the job", &own)?.iter().filter(|&place| *place == own).count())
}
