//! What this process may do, and what the machine offers.

use std::fs;
use std::os::fd::AsFd;

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::process::{Resource, Rlimit, getegid, geteuid, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::OrLog;
use crate::fs::Result;
use crate::ids::IdKind;
pub use crate::sys::processes::use_one_heap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    pub fn current() -> Self {
        Self { uid: geteuid().as_raw(), gid: getegid().as_raw() }
    }

    /// What `stat` shows for an owner that the user namespace cannot map.
    pub fn overflow() -> Self {
        let read = |file| fs::read_to_string(file).ok()?.trim().parse().ok();
        Self {
            uid: read("/proc/sys/kernel/overflowuid").unwrap_or(65534),
            gid: read("/proc/sys/kernel/overflowgid").unwrap_or(65534),
        }
    }

    /// The ids with which the thread `pid` accesses files.
    pub fn of_process(pid: u32) -> Option<Self> {
        // The name of the thread, in the first line, may be any bytes.
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let id = |name| {
            let ids = status.lines().find_map(|line| line.strip_prefix(name))?;
            ids.split_whitespace().nth(3)?.parse().ok()
        };
        Some(Self { uid: id("Uid:")?, gid: id("Gid:")? })
    }

    fn adopt(self) {
        setfsgid(Gid::from_raw(self.gid));
        setfsuid(Uid::from_raw(self.uid));
    }
}

/// Runs `action` so that its new files and blocks are `owner`'s, if this thread may do that.
pub fn act_as<T>(owner: Owner, ours: Owner, action: impl FnOnce() -> Result<T>) -> Result<T> {
    if owner == ours {
        return action();
    }
    let held = capabilities(None)?;
    owner.adopt();
    // Leaving filesystem uid 0 drops capabilities, but the kernel has checked the caller already.
    let outcome = set_capabilities(None, held).and_then(|()| action());
    ours.adopt();
    outcome
}

/// A line of a thread's status, such as `State`.
fn status_field(pid: u32, name: &str) -> Option<String> {
    // The name of the thread, in the first line, may be any bytes.
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let value = |line: &str| Some(line.strip_prefix(name)?.strip_prefix(":\t")?.to_owned());
    String::from_utf8_lossy(&status).lines().find_map(value)
}

pub fn name_of(pid: u32) -> Option<String> {
    status_field(pid, "Name")
}

pub fn parent_of(pid: u32) -> Option<u32> {
    status_field(pid, "PPid")?.parse().ok()
}

/// Whether the first thread has ended, and the process is still there.
pub fn is_zombie(pid: u32) -> bool {
    status_field(pid, "State").is_some_and(|state| state.starts_with('Z'))
}

/// The kernel turns each fatal signal into a SIGKILL for every thread.
pub fn is_being_killed(pid: u32) -> bool {
    let pending = status_field(pid, "SigPnd").and_then(|mask| u128::from_str_radix(&mask, 16).ok());
    pending.is_some_and(|mask| mask >> (libc::SIGKILL - 1) & 1 != 0)
}

/// Whether we have CAP_SYS_ADMIN over the whole machine, not just in a user namespace.
pub fn is_real_admin() -> bool {
    capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::SYS_ADMIN))
        && IdKind::User.has(u32::MAX - 1)
}

pub fn is_in_group(gid: u32) -> bool {
    let others = rustix::process::getgroups();
    gid == getegid().as_raw() || others.is_ok_and(|all| all.iter().any(|it| it.as_raw() == gid))
}

/// Whether this thread may act as the owner of any file whose ids its namespace maps.
pub fn may_act_as_owner() -> bool {
    capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::FOWNER))
}

pub fn may_give_away_files() -> bool {
    capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::CHOWN))
}

/// How many more bytes this process may map. `None` if there is no limit.
pub fn address_space_left() -> Option<u64> {
    let limit = getrlimit(Resource::As).current?;
    let mapped = || fs::read_to_string("/proc/self/statm").ok()?.split(' ').next()?.parse().ok();
    // Without /proc, all of the limit counts as free.
    let pages: u64 = mapped().unwrap_or(0);
    Some(limit.saturating_sub(pages * rustix::param::page_size() as u64))
}

/// Whether /proc numbers processes as this process's own PID namespace does.
pub fn has_own_proc() -> bool {
    let own = std::process::id().to_string();
    fs::read_link("/proc/self").is_ok_and(|shown| shown.as_os_str() == own.as_str())
}

pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
        .or_debug("raise the limit on open files");
}

/// Runs `work` with the limit on open files raised, and then puts that back for the programs to come.
pub fn with_many_descriptors<T>(work: impl FnOnce() -> T) -> T {
    let limit = getrlimit(Resource::Nofile);
    raise_descriptor_limit();
    let outcome = work();
    setrlimit(Resource::Nofile, limit).or_debug("put back the limit on open files");
    outcome
}

/// Lifts the limits that a shell may have set for its own programs, as far as this process may.
/// A hard limit on memory or processes is somebody's policy, and stays.
pub fn lift_limits() {
    use Resource::{As, Cpu, Data, Fsize, Nproc, Stack};
    const USUAL_STACK: u64 = 8 << 20;
    raise_descriptor_limit();
    for resource in [Fsize, Cpu, As, Data, Nproc, Stack] {
        let Rlimit { current: Some(current), maximum } = getrlimit(resource) else { continue };
        let unlimited = Rlimit { current: None, maximum: None };
        if matches!(resource, Fsize | Cpu) && setrlimit(resource, unlimited).is_ok() {
            continue;
        }
        let stack = current.max(USUAL_STACK).min(maximum.unwrap_or(u64::MAX));
        let current = if resource == Stack { Some(stack) } else { maximum };
        setrlimit(resource, Rlimit { current, maximum }).or_debug("lift a limit");
    }
}

/// The size past which this process can write to no file.
pub fn file_size_limit() -> Option<u64> {
    getrlimit(Resource::Fsize).current
}

/// Once there are threads, each doubling of the descriptor table waits for an RCU grace period.
pub fn grow_descriptor_table(any: impl AsFd, size: u64) {
    let highest = size.min(descriptor_limit()).saturating_sub(1);
    rustix::io::fcntl_dupfd_cloexec(any, highest as i32)
        .or_debug("grow the descriptor table ahead of time");
}
