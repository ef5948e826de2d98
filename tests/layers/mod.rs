//! Layers in every format and on every filesystem, from other overlays and from strangers.

mod changing;
mod filesystems;
mod formats;
mod interchange;
mod metadata_only;
mod privileges;
mod untrusted;

use std::path::Path;

use crate::harness::*;

fn redirect(path: impl AsRef<Path>, namespace: &str, target: impl AsRef<[u8]>) {
    set_xattr(path, &format!("{namespace}.overlay.redirect"), target);
}

/// A file that holds metadata alone, as the kernel writes it under `metacopy=on`.
fn metacopy(path: impl AsRef<Path>, size: u64, data: Option<&str>) {
    write(&path, "");
    open(&path, rustix::fs::OFlags::WRONLY).set_len(size).unwrap();
    set_xattr(&path, "trusted.overlay.metacopy", "");
    data.into_iter().for_each(|data| redirect(&path, "trusted", data));
}

fn as_root(body: impl FnOnce(&mut Fixture)) {
    Sandbox::new().user(User::Root).run(body);
}
