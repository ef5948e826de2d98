//! Becoming root of a private mount namespace, by way of a user namespace where privilege is lacking.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};

use crate::ids::{IdKind, in_user_namespace};
use crate::{Context, Error, Result, accounts, bail};

/// Which ids exist in the namespace that [`enter`] leaves this process in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Ids {
    /// Real root.
    All,
    /// The ids of a user namespace that we were started in.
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
        Ok(()) if in_user_namespace() => Ids::Inherited,
        Ok(()) => Ids::All,
        Err(Errno::EPERM) => {
            let ids = enter_user_namespace()?;
            unshare(CloneFlags::CLONE_NEWNS).map_err(refused)?;
            ids
        }
        Err(errno) => return Err(errno).context("cannot make a mount namespace"),
    };
    match mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE) {
        Ok(()) => Ok(ids),
        Err(rustix::io::Errno::INVAL) => bail!(Unsupported,
            "cannot make mounts private, because / is not a mount point";
            "bind-mount the directory onto itself before the chroot"),
        Err(errno) => Err(refused(errno)),
    }
}

fn enter_user_namespace() -> Result<Ids> {
    // Only a process outside the namespace may map more than one id, so the mappers start first.
    let mappers = [IdKind::User, IdKind::Group].map(Mapper::start);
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

/// `newuidmap` or `newgidmap`, if it is installed.
pub fn mapping_program(kind: IdKind) -> Option<PathBuf> {
    crate::find_program(&format!("new{}map", kind.name()))
}

/// Writes one of this process's id maps, once it is in the new namespace.
struct Mapper {
    kind: IdKind,
    own_id: u32,
    /// Runs `newuidmap` or `newgidmap` after a line of input, and exits if the input ends first.
    waiting: Option<Child>,
}

impl Mapper {
    fn start(kind: IdKind) -> Self {
        let own_id = if kind == IdKind::User { geteuid().as_raw() } else { getegid().as_raw() };
        let waiting = mapping_program(kind).and_then(|program| {
            let ranges =
                Some(accounts::subordinate_ids(kind)).filter(|ranges| !ranges.is_empty())?;
            let mut numbers = vec![std::process::id(), 0, own_id, 1];
            let mut inside = 1u32;
            for range in ranges {
                numbers.extend([inside, range.start, range.len() as u32]);
                inside = inside.saturating_add(range.len() as u32);
            }
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", r#"read -r go && exec "$0" "$@""#]).arg(program);
            shell.args(numbers.iter().map(u32::to_string));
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
            log::warn!("only your own {name} is mapped: {}", complaint.trim());
        }
        self.kind.map_own(0, self.own_id).map_err(refused)?;
        Ok(Ids::Single)
    }
}
