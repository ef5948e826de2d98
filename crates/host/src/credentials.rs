//! What another process may do, and what our own threads give up.

use std::fs;

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::fs::Result;
use crate::ids::IdKind;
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
    let reaches = |kind: IdKind, id| match kind.map_of(pid) {
        Ok(map) => shares_namespace(pid) || map.iter().any(|range| range.outside.contains(&id)),
        // Unless the kernel has no user namespaces, the process is gone.
        Err(_) => kind.map_of("self").is_err(),
    };
    reaches(IdKind::User, file.uid) && reaches(IdKind::Group, file.gid)
}

fn shares_namespace(pid: u32) -> bool {
    let [ours, theirs] = ["self", &pid.to_string()]
        .map(|process| fs::read_link(format!("/proc/{process}/ns/user")).ok());
    ours.is_some() && ours == theirs
}

/// Makes disk quotas hold for this thread, and for the threads that it starts.
pub fn obey_quotas() -> Result<()> {
    let mut held = capabilities(None)?;
    // A change of the filesystem uid must not bring it back.
    held.effective.remove(CapabilitySet::SYS_RESOURCE);
    held.permitted.remove(CapabilitySet::SYS_RESOURCE);
    set_capabilities(None, held)
}
