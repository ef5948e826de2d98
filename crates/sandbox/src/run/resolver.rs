//! A layer that gives an image this machine's name resolution.
//!
//! As a lower layer, its files are no change, and the command can still edit or replace them.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use host::OrLog;
use host::fs::{Handle, Stat};

/// Makes the layer `dir`, unless the `original` /etc is something that a directory would hide.
pub fn make_layer(dir: &Path, original: Option<Stat>) -> io::Result<Option<PathBuf>> {
    if original.is_some_and(|etc| !etc.is_dir()) {
        log::warn!("names may not resolve, because the image's /etc is not a directory");
        return Ok(None);
    }
    let etc = dir.join("etc");
    fs::create_dir_all(&etc)?;
    fs::set_permissions(&etc, Permissions::from_mode(0o755))?;
    // Without the file, the C library asks a server on this machine, and so it does with an empty one.
    let servers = fs::read("/etc/resolv.conf").unwrap_or_default();
    for (name, content) in [("resolv.conf", servers), ("hosts", hosts())] {
        fs::write(etc.join(name), content)?;
        fs::set_permissions(etc.join(name), Permissions::from_mode(0o644))?;
    }
    original.map_or(Ok(()), |original| imitate(&original, &etc))?;
    Ok(Some(dir.into()))
}

/// This machine may resolve these names through a module of its C library that the image lacks.
fn hosts() -> Vec<u8> {
    // A machine may do without the file.
    let mut hosts = fs::read("/etc/hosts").unwrap_or_default();
    let machine = rustix::system::uname();
    for name in [b"localhost", machine.nodename().to_bytes()] {
        if !hosts.split(u8::is_ascii_whitespace).any(|word| word == name) {
            let line_end = if hosts.last().is_none_or(|&byte| byte == b'\n') { "" } else { "\n" };
            hosts.extend([line_end.as_bytes(), b"127.0.0.1\t", name, b"\n"].concat());
        }
    }
    hosts
}

/// A merged directory shows the attributes of its topmost layer.
fn imitate(original: &Stat, etc: &Path) -> io::Result<()> {
    chown(etc, Some(original.uid), Some(original.gid)).or_debug("give away /etc");
    Handle::open_root(etc)?.restore_times(original)?;
    fs::set_permissions(etc, Permissions::from_mode(original.perm))
}
