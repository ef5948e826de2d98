//! `mount -o remount`, which mount(8) hands to us along with the options that the mount has.

use std::ffi::OsString;
use std::path::Path;

use daemon::client::{self, Found};
use host::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_remount};
use terminal::output;

use crate::sync::{self, Deadline, Progress};
use crate::tune;

/// The names that set and clear each flag, and its bit in `statvfs`.
const FLAGS: [(&str, &str, MountFlags, u64); 6] = [
    ("ro", "rw", MountFlags::RDONLY, 1),
    ("nosuid", "suid", MountFlags::NOSUID, 2),
    ("nodev", "dev", MountFlags::NODEV, 4),
    ("noexec", "exec", MountFlags::NOEXEC, 8),
    ("sync", "async", MountFlags::SYNCHRONOUS, 0x10),
    ("nosymfollow", "symfollow", MountFlags::NOSYMFOLLOW, 0x2000),
];

/// The options, if one of them is `remount`. Those that hold an escaped comma are of no use to one.
pub fn requested(lists: &[OsString]) -> Option<Vec<String>> {
    let lists = lists.iter().map(|list| list.to_string_lossy().replace(r"\,", ""));
    let options: Vec<String> =
        lists.collect::<Vec<_>>().join(",").split(',').map(Into::into).collect();
    options.iter().any(|option| option == "remount").then_some(options)
}

/// mount(8) names all flags that the mount is to have, and so clears `noexec` by leaving it out.
pub fn run(options: &[String], path: &Path, is_from_mount: bool) -> Result<()> {
    let shown = path.display();
    let Found::Live(_, daemon) = client::find(path, client::PATIENCE)? else {
        bail!(NotFound, "cannot remount {shown}: no daemon serves it here";
            "see `tricklefs status`");
    };
    let now = rustix::fs::statvfs(path).with_context(|| format!("cannot examine {shown}"))?;
    let has = |bit| now.f_flag.bits() & bit != 0;
    let before: MountFlags = FLAGS.iter().filter(|it| has(it.3)).map(|it| it.2).collect();
    let mut flags = if is_from_mount { MountFlags::empty() } else { before };
    for option in options {
        if let Some((on, _, flag, _)) = FLAGS.iter().find(|it| it.0 == option || it.1 == option) {
            flags.set(*flag, on == option);
        } else if tune::can_change(option) {
            // The user may hope to change these. mount(8) repeats all others from its tables.
            output::warn(format!("a remount ignores {option:?}; use `tricklefs tune`"));
        }
    }
    let read_only = flags.contains(MountFlags::RDONLY);
    ensure!(read_only || !daemon.report.status.read_only, InvalidInput,
        "{shown} was mounted read-only"; "unmount it, and mount it with an upper and without ro");
    ensure!(!(flags ^ before).contains(MountFlags::SYNCHRONOUS), Unsupported,
        "a remount cannot change the option sync"; "unmount {shown} and mount it again");
    match mount_remount(path, flags, "") {
        Err(Errno::BUSY) => {
            bail!(InUse, "{shown} has files that are open for writing"; "close them first")
        }
        Err(Errno::PERM) => {
            bail!(PermissionDenied,
                "remounting {shown} needs root in the namespace that mounted it"; "run it there")
        }
        other => other.with_context(|| format!("cannot remount {shown}"))?,
    }
    // Shutdown scripts rely on this of any filesystem that they make read-only.
    if read_only && !daemon.report.status.layout.volatile {
        sync::until_durable(&daemon, Deadline::after(None), Progress::Shown)?;
    }
    Ok(())
}
