//! Whether another user could change, or look into, a file or the way to it.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

/// As many as the kernel follows.
const MOST_SYMLINKS: u32 = 40;

/// Who, beside this user and root, does not count as another user.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trusting {
    Nobody,
    /// A umask of 002 is common where each user has a group of their own.
    OwnGroup,
}

/// The owner of a real directory that is closed to everyone else.
pub fn private_to(directory: &Path) -> Option<u32> {
    let found = fs::symlink_metadata(directory).ok()?;
    (found.is_dir() && found.mode() & 0o077 == 0).then(|| found.uid())
}

pub fn is_private(directory: &Path) -> bool {
    private_to(directory) == Some(geteuid().as_raw())
}

/// In a user namespace, root has whatever id the owner of / has.
pub fn is_us_or_root(uid: u32) -> bool {
    let is_root =
        || crate::ids::in_user_namespace() && fs::metadata("/").is_ok_and(|it| it.uid() == uid);
    uid == geteuid().as_raw() || uid == 0 || is_root()
}

pub fn others_may_write(path: &Path, found: &Metadata, trusting: Trusting) -> bool {
    let is_group_trusted = || {
        let acl = rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0_u8; 0]);
        trusting == Trusting::OwnGroup
            && found.gid() == getegid().as_raw()
            && matches!(acl, Err(Errno::NODATA | Errno::NOTSUP))
    };
    found.mode() & 0o002 != 0 || found.mode() & 0o020 != 0 && !is_group_trusted()
}

/// The first thing on the way to `path`, or `path` itself, that another user can change.
pub fn first_open_to_others(path: &Path, trusting: Trusting) -> io::Result<Option<PathBuf>> {
    descend(path, trusting, &mut { MOST_SYMLINKS })
}

/// Going down from the root, what has been passed cannot change any more.
fn descend(
    path: &Path,
    trusting: Trusting,
    symlinks_left: &mut u32,
) -> io::Result<Option<PathBuf>> {
    for step in path.ancestors().collect::<Vec<_>>().into_iter().rev() {
        let found = step.symlink_metadata()?;
        // In a sticky directory, others cannot replace what is ours.
        let is_sticky = found.is_dir() && found.mode() & libc::S_ISVTX != 0;
        let is_writable =
            !is_sticky && !found.is_symlink() && others_may_write(step, &found, trusting);
        if is_writable || !is_us_or_root(found.uid()) {
            return Ok(Some(step.into()));
        }
        if found.is_symlink() {
            *symlinks_left = symlinks_left.checked_sub(1).ok_or(Errno::LOOP)?;
            // With a final slash, lstat would follow a symlink unseen.
            let target: PathBuf = step.with_file_name(step.read_link()?).components().collect();
            if let Some(open) = descend(&target, trusting, symlinks_left)? {
                return Ok(Some(open));
            }
        }
    }
    Ok(None)
}
