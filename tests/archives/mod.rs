//! Lower layers that are served from a squashfs or a tar.

mod damage;
mod life;
mod oracles;
pub mod trees;

use crate::harness::*;

pub fn squash(source: &str, archive: &str, flags: &str) {
    require_tool("mksquashfs");
    sh(&format!("mksquashfs {source} {archive} -quiet -no-progress -noappend -mem 32M {flags}"));
}

fn pack(source: &str, archive: &str) {
    sh(&format!(
        "tar --format=posix --sparse --xattrs --xattrs-include='*' -caf {archive} -C {source} ."
    ));
}
