//! Becoming root of a private mount namespace, by way of a user namespace where privilege is lacking.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use host::{Context, Error, Result, bail};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};

use crate::output;

/// Which ids exist in the namespace that [`enter`] leaves this process in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ids {
    /// Real root.
    All,
    /// Those of a user namespace that we were started in.
    Inherited,
    /// The caller as root, and their subordinate ids from 1 up.
    Subordinate,
    /// Only the caller, as root.
    Single,
}

/// Makes this process root of a private mount namespace. It must have no other thread yet.
///
/// The mapping depends only on the user, so files made in one such namespace keep their owners in the next.
pub fn enter() -> Result<Ids> {
    let ids = match unshare(CloneFlags::CLONE_NEWNS) {
        Ok(()) if in_initial_user_namespace() => Ids::All,
        Ok(()) => Ids::Inherited,
        Err(Errno::EPERM) => {
            let ids = enter_user_namespace()?;
            unshare(CloneFlags::CLONE_NEWNS).map_err(refused)?;
            ids
        }
        Err(errno) => return Err(errno).context("cannot make a mount namespace"),
    };
    match mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE) {
        Ok(()) => Ok(ids),
        Err(rustix::io::Errno::INVAL) => bail!(
            Unsupported,
            "cannot make mounts private, because / is not a mount point; \
             bind-mount the directory onto itself before the chroot"
        ),
        Err(errno) => Err(refused(errno)),
    }
}

pub fn in_initial_user_namespace() -> bool {
    host::maps_every_uid()
}

fn enter_user_namespace() -> Result<Ids> {
    // Only a process outside the namespace may map more than one id, so the mappers start first.
    let mappers = [Kind::User, Kind::Group].map(Mapper::start);
    unshare(CloneFlags::CLONE_NEWUSER).map_err(refused)?;
    let mut ids = Ids::Subordinate;
    for mapper in mappers {
        if mapper.finish()? == Ids::Single {
            ids = Ids::Single;
        }
    }
    Ok(ids)
}

fn refused(cause: impl Into<std::io::Error>) -> Error {
    let setting_is = |name: &str, value: &str| {
        fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|text| text.trim() == value)
    };
    let remedy = if setting_is("user/max_user_namespaces", "0") {
        "allow them with `sysctl user.max_user_namespaces=15000`"
    } else if setting_is("kernel/unprivileged_userns_clone", "0") {
        "allow them with `sysctl kernel.unprivileged_userns_clone=1`"
    } else if setting_is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "give tricklefs an AppArmor profile with the `userns,` rule, or run it as root"
    } else {
        "run as root, or start the container with `--cap-add SYS_ADMIN --security-opt apparmor=unconfined`"
    };
    Error::io("cannot use a user namespace", cause).remedy(remedy)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    User,
    Group,
}

#[derive(Debug, PartialEq, Eq)]
pub struct IdRange {
    pub first: u32,
    pub count: u32,
}

impl IdRange {
    pub fn contains(&self, id: u32) -> bool {
        id.checked_sub(self.first).is_some_and(|offset| offset < self.count)
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::User => "uid",
            Self::Group => "gid",
        }
    }

    /// The ids that exist in this user namespace.
    pub fn mapped(self) -> std::io::Result<Vec<IdRange>> {
        let range = |line: &str| {
            let mut numbers = line.split_whitespace().map(|word| word.parse().ok());
            Some(IdRange { first: numbers.next()??, count: numbers.nth(1)?? })
        };
        let map = fs::read_to_string(format!("/proc/self/{}_map", self.name()))?;
        Ok(map.lines().filter_map(range).collect())
    }

    /// Without /proc, it is left to the kernel to say no.
    pub fn has(self, id: u32) -> bool {
        self.mapped().map_or(true, |ranges| ranges.iter().any(|range| range.contains(id)))
    }

    /// `newuidmap` or `newgidmap`, if it is installed.
    pub fn mapper(self) -> Option<PathBuf> {
        host::find_program(&format!("new{}map", self.name()))
    }

    /// The caller's subordinate ids.
    pub fn ranges(self) -> Vec<IdRange> {
        let uid = geteuid();
        // A static binary cannot load the modules behind getpwuid(3).
        let name = output_of(Command::new("id").arg("-un")).trim().to_owned();
        let table = fs::read_to_string(format!("/etc/sub{}", self.name())).unwrap_or_default();
        let ranges = ranges_in(&table, &name, uid.as_raw());
        if ranges.is_empty() { self.ranges_from_directory_service(&name) } else { ranges }
    }

    fn ranges_from_directory_service(self, user: &str) -> Vec<IdRange> {
        let listing = output_of(
            Command::new("getsubids").args((self == Self::Group).then_some("-g")).arg(user),
        );
        let range = |line: &str| {
            let mut numbers = line.rsplit(' ').map(|word| word.parse().ok());
            Some(IdRange { count: numbers.next()??, first: numbers.next()?? })
        };
        listing.lines().filter_map(range).collect()
    }
}

/// Empty if the program is missing.
fn output_of(command: &mut Command) -> String {
    String::from_utf8_lossy(&command.output().map(|output| output.stdout).unwrap_or_default())
        .into_owned()
}

/// The user's ranges in the format of subuid(5). The kernel refuses overlaps, so those are left out.
fn ranges_in(table: &str, name: &str, uid: u32) -> Vec<IdRange> {
    let mut ranges: Vec<IdRange> = Vec::new();
    for line in table.lines() {
        let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else {
            continue;
        };
        let (Ok(first), Ok(count @ 1..)) = (first.parse::<u32>(), count.parse::<u32>()) else {
            continue;
        };
        let Some(end) = first.checked_add(count) else { continue };
        let overlaps =
            ranges.iter().any(|other| other.first < end && first < other.first + other.count);
        if (owner == name || owner.parse() == Ok(uid)) && !overlaps {
            ranges.push(IdRange { first, count });
        }
    }
    ranges
}

/// Writes one of this process's id maps, once it is in the new namespace.
struct Mapper {
    kind: Kind,
    own_id: u32,
    /// Runs `newuidmap` or `newgidmap` after a line of input, and exits if the input ends first.
    waiting: Option<Child>,
}

impl Mapper {
    fn start(kind: Kind) -> Self {
        let own_id = if kind == Kind::User { geteuid().as_raw() } else { getegid().as_raw() };
        let waiting = kind.mapper().and_then(|program| {
            let ranges = Some(kind.ranges()).filter(|ranges| !ranges.is_empty())?;
            let mut numbers = vec![std::process::id(), 0, own_id, 1];
            let mut inside = 1u32;
            for range in ranges {
                numbers.extend([inside, range.first, range.count]);
                inside = inside.saturating_add(range.count);
            }
            let mut shell = Command::new("/bin/sh");
            shell
                .args(["-c", r#"read -r go && exec "$0" "$@""#])
                .arg(program)
                .args(numbers.iter().map(u32::to_string));
            shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().ok()
        });
        Self { kind, own_id, waiting }
    }

    fn finish(self) -> Result<Ids> {
        let name = self.kind.name();
        if let Some(mut child) = self.waiting {
            child.stdin.take().map_or(Ok(()), |mut input| input.write_all(b"\n"))?;
            let output = child.wait_with_output()?;
            if output.status.success() {
                return Ok(Ids::Subordinate);
            }
            let complaint = String::from_utf8_lossy(&output.stderr);
            output::warn(format!("only your own {name} is mapped: {}", complaint.trim()));
        }
        map_own_id(self.kind, 0, self.own_id).map_err(refused)?;
        Ok(Ids::Single)
    }
}

/// In a new user namespace, gives the id that this process had `outside` the number `inside`.
pub fn map_own_id(kind: Kind, inside: u32, outside: u32) -> std::io::Result<()> {
    if kind == Kind::Group {
        fs::write("/proc/self/setgroups", "deny")?;
    }
    fs::write(format!("/proc/self/{}_map", kind.name()), format!("{inside} {outside} 1"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_found_by_name_or_number_and_bad_lines_are_skipped() {
        let table = "other:1:5\nme:100:10\n1000:200:5\nme:105:10\nme:300:0\nme:x:1\nme:4294967295:9\n\nme:400";
        assert_eq!(
            ranges_in(table, "me", 1000),
            [IdRange { first: 100, count: 10 }, IdRange { first: 200, count: 5 }]
        );
    }
}
