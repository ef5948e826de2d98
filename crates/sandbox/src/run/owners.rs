//! Making chown(2) succeed for a root who has no other id, and recording the owners that it names.
//!
//! The kernel refuses an id that the user namespace lacks before any filesystem hears of it. So the
//! call is held, its file is found from outside, and the overlay is told through an xattr.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Once;

use fuse_overlay::OWNER_XATTR;
use host::fs::errno_of;
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Uid, XattrFlags, chownat, fstat, openat};
use rustix::io::{Errno, Result};
use terminal::output;

use super::filter::{Call, Lacking};
use super::root::change_root;
use crate::sys::Verdict;

/// What becomes of an owner that is given to a file of the overlay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Recorded,
    /// The changes are kept, and this says why their owners are not.
    Lost(&'static str),
    Discarded,
}

pub struct Owners {
    lacking: Lacking,
    /// The overlay's.
    device: u64,
    fate: Fate,
    warned: Once,
}

impl Owners {
    pub fn new(lacking: Lacking, device: u64, fate: Fate) -> Self {
        Self { lacking, device, fate, warned: Once::new() }
    }

    pub fn chown(&self, call: Call, thread: u32, arguments: [u64; 6]) -> Verdict {
        // A sandbox inside has other numbers for the same id.
        let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/user")).ok();
        if namespace(&thread.to_string()) != namespace("self") {
            return Verdict::Continue;
        }
        let [first, second, third, fourth, fifth, _] = arguments;
        let (dir, path, ids, flags) = match call {
            Call::Fchownat => (first as i32, Some(second), [third, fourth], fifth as i32),
            Call::Fchown => (first as i32, None, [second, third], libc::AT_EMPTY_PATH),
            Call::Lchown => {
                (libc::AT_FDCWD, Some(first), [second, third], libc::AT_SYMLINK_NOFOLLOW)
            }
            _ => (libc::AT_FDCWD, Some(first), [second, third], 0),
        };
        let give = || {
            let path = path.map(|address| read_path(thread, address)).transpose()?;
            let file = find(thread, dir, &path.unwrap_or_default(), flags)?;
            file.map_or(Ok(()), |file| self.give(&file, ids.map(|id| id as u32)))
        };
        give().map_or_else(|errno| Verdict::Fail(errno.raw_os_error()), |()| Verdict::Return)
    }

    fn give(&self, file: &OwnedFd, [uid, gid]: [u32; 2]) -> Result<()> {
        let split = |id: u32, is_lacking: bool| match id {
            u32::MAX => (None, String::new()),
            1.. if is_lacking => (None, id.to_string()),
            _ => (Some(id), String::new()),
        };
        let ((uid, user), (gid, group)) =
            (split(uid, self.lacking.users), split(gid, self.lacking.groups));
        // This has all other effects and errors of the call.
        chownat(file, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?;
        if fstat(file)?.st_dev != self.device {
            return Ok(());
        }
        match self.fate {
            Fate::Recorded => {
                let (path, owner) =
                    (format!("/proc/self/fd/{}", file.as_raw_fd()), format!("{user}:{group}"));
                rustix::fs::setxattr(path, OWNER_XATTR, owner.as_bytes(), XattrFlags::empty())?;
            }
            Fate::Lost(reason) => {
                self.warned
                    .call_once(|| output::warn(format!("chown changes no owner, since {reason}")));
            }
            Fate::Discarded => {}
        }
        Ok(())
    }
}

fn read_path(thread: u32, address: u64) -> Result<CString> {
    let memory = File::open(format!("/proc/{thread}/mem")).map_err(|error| errno_of(&error))?;
    let mut bytes = [0; libc::PATH_MAX as usize];
    let length = memory.read_at(&mut bytes, address).map_err(|_| Errno::FAULT)?;
    let unended = if length == bytes.len() { Errno::NAMETOOLONG } else { Errno::FAULT };
    CStr::from_bytes_until_nul(&bytes[..length]).map(Into::into).map_err(|_| unended)
}

fn locate(dir: impl AsFd, path: impl rustix::path::Arg, flags: OFlags) -> Result<OwnedFd> {
    openat(dir, path, OFlags::PATH | OFlags::CLOEXEC | flags, Mode::empty())
}

/// The file that `thread` means. `None` for a symlink that leads nowhere for us, such as to /dev/stdout.
fn find(thread: u32, dir: i32, path: &CStr, flags: i32) -> Result<Option<OwnedFd>> {
    if flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 {
        return Err(Errno::INVAL);
    }
    let end =
        if flags & libc::AT_SYMLINK_NOFOLLOW == 0 { OFlags::empty() } else { OFlags::NOFOLLOW };
    let process = locate(CWD, format!("/proc/{thread}"), OFlags::empty())?;
    // We have no number in the command's /proc.
    let own =
        [&b"/proc/self/"[..], b"/proc/thread-self/"].map(|it| path.to_bytes().strip_prefix(it));
    let descriptor = path.to_bytes().strip_prefix(b"/dev/").filter(|it| it.starts_with(b"fd/"));
    let (start, path) = match own[0].or(own[1]).or(descriptor) {
        Some(rest) => (process.try_clone().map_err(|error| errno_of(&error))?, rest),
        None if dir == libc::AT_FDCWD || path.to_bytes().starts_with(b"/") => {
            (locate(&process, "cwd", OFlags::empty())?, path.to_bytes())
        }
        None => {
            let dir = locate(&process, format!("fd/{dir}"), OFlags::empty());
            (dir.map_err(|_| Errno::BADF)?, path.to_bytes())
        }
    };
    if path.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
        return Ok(Some(start));
    }
    in_root(&locate(&process, "root", OFlags::empty())?, || match locate(&start, path, end) {
        Err(Errno::NOENT) if leads_to_own_descriptor(&start, path) => Ok(None),
        found => found.map(Some),
    })
}

fn leads_to_own_descriptor(dir: &OwnedFd, path: &[u8]) -> bool {
    let target = rustix::fs::readlinkat(dir, path, Vec::new()).unwrap_or_default();
    ["/dev/std", "/dev/fd/", "/proc/self/"]
        .iter()
        .any(|it| target.to_bytes().starts_with(it.as_bytes()))
}

/// Runs `look` with `root` as this thread's root, so that symlinks lead where they do for the command.
fn in_root<T>(root: &OwnedFd, look: impl FnOnce() -> Result<T>) -> Result<T> {
    let unshared = nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS);
    unshared.map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
    let ours = locate(CWD, "/", OFlags::empty())?;
    let found = change_root(root).and_then(|()| look());
    change_root(&ours).and(found)
}
