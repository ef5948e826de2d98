//! What another process may do, and what our own threads give up.

use std::fs;

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::fs::Result;
use crate::process::Owner;

/// Whether process `pid` may keep a file of this owner setgid. `None` if we cannot see it.
pub fn keeps_setgid(pid: u32, file: Owner) -> Option<bool> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    let effective = u64::from_str_radix(field("CapEff:")?.trim(), 16).ok()?;
    let member = field("Groups:")?.split_whitespace().any(|group| group.parse() == Ok(file.gid));
    Some(member || effective & CapabilitySet::FSETID.bits() != 0 && has_power_over(pid, file))
}

/// A capability counts only for files whose owner and group exist in its user namespace.
fn has_power_over(pid: u32, file: Owner) -> bool {
    let read = |process: &str, map| fs::read_to_string(format!("/proc/{process}/{map}"));
    [("uid_map", file.uid), ("gid_map", file.gid)].into_iter().all(|(map, id)| {
        match (read("self", map), read(&pid.to_string(), map)) {
            // The kernel has no user namespaces.
            (Err(_), _) => true,
            (Ok(_), Err(_)) => false,
            // The map of another namespace has our ids in its second column.
            (Ok(_), Ok(theirs)) => shares_namespace(pid) || maps_to(&theirs, id),
        }
    })
}

fn shares_namespace(pid: u32) -> bool {
    let [ours, theirs] = ["self", &pid.to_string()]
        .map(|process| fs::read_link(format!("/proc/{process}/ns/user")).ok());
    ours.is_some() && ours == theirs
}

fn maps_to(map: &str, id: u32) -> bool {
    map.lines().any(|line| {
        let numbers: Vec<u64> = line.split_whitespace().filter_map(|n| n.parse().ok()).collect();
        matches!(numbers[..], [_, first, count] if (first..first + count).contains(&id.into()))
    })
}

/// Makes disk quotas hold for this thread, and for the threads that it starts.
pub fn obey_quotas() -> Result<()> {
    let mut held = capabilities(None)?;
    // A change of the filesystem uid must not bring it back.
    held.effective.remove(CapabilitySet::SYS_RESOURCE);
    held.permitted.remove(CapabilitySet::SYS_RESOURCE);
    set_capabilities(None, held)
}
