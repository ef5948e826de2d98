//! Making init safe to look into, so that `/proc/1/fd/1` can be opened.
//!
//! /proc/1/exe and /proc/1/map_files lead to this program and its libraries, and the memory of a
//! copy of `run` has the caller's environment. So init starts afresh, from read-only mounts.

use std::convert::Infallible;
use std::ffi::{CString, OsString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{env, io};

use host::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::{FdFlags, fcntl_setfd};

use super::root::change_root;

/// The first argument of the new process. The numbers of three descriptors follow.
pub const INIT_ARGUMENT: &str = "--init";

/// Returns only if it cannot, as before Linux 5.12, or if the program has been replaced.
pub fn start_afresh(channel: &UnixStream) -> Result<()> {
    let root = rustix::fs::open("/", OFlags::PATH, Mode::empty())?;
    let Err(error) = exec(channel, &root);
    log::debug!("/proc/1 stays closed: {error}");
    fcntl_setfd(channel, FdFlags::CLOEXEC)?;
    Ok(change_root(&root)?)
}

fn exec(channel: &UnixStream, root: &OwnedFd) -> io::Result<Infallible> {
    let program = env::current_exe()?;
    let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino()));
    if identity(&program)? != identity("/proc/self/exe".as_ref())? {
        return Err(io::ErrorKind::NotFound.into());
    }
    // The copy of the mounts falls apart with its descriptor, so that lasts until the libraries are loaded.
    let copy = host::fs::clone_mount_read_only(root.as_fd(), true)?;
    fcntl_setfd(&copy, FdFlags::empty())?;
    let numbers =
        [channel.as_raw_fd(), root.as_raw_fd(), copy.as_raw_fd()].map(|it| it.to_string());
    let words = ["tricklefs", INIT_ARGUMENT].into_iter().chain(numbers.iter().map(String::as_str));
    let words = words.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let needed = ["LD_LIBRARY_PATH", "NO_COLOR", "TERM"].into_iter().filter_map(|name| {
        CString::new([name.as_bytes(), b"=", &env::var_os(name)?.into_vec()].concat()).ok()
    });
    let (program, needed) =
        (CString::new(program.into_os_string().into_vec())?, Vec::from_iter(needed));
    fcntl_setfd(channel, FdFlags::empty())?;
    change_root(&copy)?;
    Ok(nix::unistd::execve(&program, &words, &needed)?)
}

/// In the new process, given the arguments after the first. Returns the channel.
pub fn arrive(arguments: &[OsString]) -> Result<UnixStream> {
    let take = |at: usize| {
        let number: i32 = arguments.get(at)?.to_str()?.parse().ok()?;
        host::descriptors::take_descriptors(|other, _| other != number).pop()
    };
    let [Some(channel), Some(root), Some(_copy)] = [0, 1, 2].map(take) else {
        return None.context("only `tricklefs run` starts its init");
    };
    change_root(&root)?;
    fcntl_setfd(&channel, FdFlags::CLOEXEC)?;
    Ok(channel.into())
}
