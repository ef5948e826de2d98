//! A layer that gives an image this machine's name resolution.
//!
//! As a lower layer, its files are no change, and the command can still edit or replace them.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use host::OrLog;

/// Makes the layer `dir`, unless the image's /etc is something that a directory would hide.
pub fn make_layer(dir: &Path, image: &[PathBuf]) -> io::Result<Option<PathBuf>> {
    let original =
        image.iter().map(|layer| layer.join("etc")).find(|etc| etc.symlink_metadata().is_ok());
    if original.as_ref().is_some_and(|etc| etc.is_symlink() || !etc.is_dir()) {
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
fn imitate(original: &Path, etc: &Path) -> io::Result<()> {
    let found = original.metadata()?;
    let (uid, gid, mode) =
        image_layers::recorded_owner(original).unwrap_or((found.uid(), found.gid(), found.mode()));
    chown(etc, Some(uid), Some(gid)).or_debug("give away /etc");
    File::open(etc)?.set_modified(found.modified()?)?;
    fs::set_permissions(etc, Permissions::from_mode(mode))
}
