//! Giving up on a test, aloud.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use host::find_program;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};

use super::mount_tmpfs;

#[path = "../summary/log.rs"]
mod log;

/// Where system tools live that an ordinary user's `PATH` leaves out.
pub const SYSTEM_PATH: &str = "/usr/sbin:/sbin";
pub const MISSING_TOOLS: &str = "/run/missing";
/// `newuidmap` is not among them: `run` always looks for it, and must work without it.
const OPTIONAL_TOOLS: &str = "buildah busybox bzip2 fsx fuse-overlayfs fuse2fs fusermount3 git mkfs.btrfs \
    mkfs.erofs mkfs.ext4 mkfs.xfs mksquashfs mount.fuse3 pjdfstest podman runc skopeo squashfuse_ll strace xfs_io xz zstd";

/// The payload with which a test unwinds when it cannot run.
pub enum Skip {
    /// This machine or this user lacks something.
    Machine(String),
    /// This kind of user, storage or mount lacks something.
    Lacks(super::Ability),
}

/// Ends a sandboxed test as skipped. Under `CI=true` that is a failure.
pub fn skip(reason: &str) -> ! {
    std::panic::resume_unwind(Box::new(Skip::Machine(reason.to_owned())))
}

/// Where `.ci/install` puts the tools that it builds.
pub fn built_tools() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("tools/bin")
}

/// Finds a program, or skips the test.
pub fn require_tool(name: &str) -> PathBuf {
    find_program(name).unwrap_or_else(|| skip(&format!("{name} is not installed")))
}

/// Puts a dangling symlink on the sandbox's `PATH` for each optional tool that is missing. To a
/// program that is the same as nothing, but the symlink's atime shows that it was looked for.
pub fn watch_missing_tools() {
    mount_tmpfs(MISSING_TOOLS, "mode=755");
    for tool in OPTIONAL_TOOLS.split_whitespace().filter(|tool| find_program(tool).is_none()) {
        let link = Path::new(MISSING_TOOLS).join(tool);
        std::os::unix::fs::symlink("/nonexistent", &link).unwrap();
        let times =
            Timestamps { last_access: Timespec::default(), last_modification: Timespec::default() };
        utimensat(CWD, &link, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    }
}

/// The reason to skip a failed test, if it or one of its programs has looked for a missing tool.
/// A program with a `PATH` of its own shows that only in the `failure`'s message.
pub fn missed_tool(failure: &str) -> Option<String> {
    let links = std::fs::read_dir(MISSING_TOOLS).ok()?.map(Result::unwrap);
    let missed = links.filter(|link| {
        link.metadata().unwrap().atime() != 0
            || failure.contains(&format!("{} is missing", link.file_name().display()))
    });
    missed.map(|link| format!("{} is not installed", link.file_name().display())).min()
}

pub fn report(test: &str, reason: &str) {
    assert!(
        !std::env::var("CI").is_ok_and(|ci| ci == "true"),
        "cannot run here, which CI forbids: {reason}"
    );
    // `eprintln!` would be captured, and shown only on failure.
    std::io::stderr().write_all(format!("SKIPPED {test}: {reason}\n").as_bytes()).unwrap();
    // Without a writable target directory there is no summary, but each test has spoken.
    if let Ok(mut log) = File::options().create(true).append(true).open(log::path()) {
        log.write_all(format!("{test} {reason}\n").as_bytes()).unwrap();
    }
}
