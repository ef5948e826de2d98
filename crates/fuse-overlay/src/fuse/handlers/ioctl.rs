//! The ioctls of `lsattr` and `chattr`. All others fail with ENOTTY.

use std::sync::Arc;

use fuser::ReplyIoctl;
use rustix::ioctl::opcode;

use super::{Call, Serving};
use crate::fuse::page_cache::Intent;
use crate::node::Node;
use crate::ops;
use crate::overlay::Overlay;
use crate::sys::{Errno, InodeFlags, Result};

/// A `struct fsxattr`: the flags, and then hints and a project id that we do not have.
type Fsxattr = [u8; 28];

const GETFLAGS: u32 = libc::FS_IOC_GETFLAGS as _;
const SETFLAGS: u32 = libc::FS_IOC_SETFLAGS as _;
const GETVERSION: u32 = libc::FS_IOC_GETVERSION as _;
const FSGETXATTR: u32 = opcode::read::<Fsxattr>(b'X', 31) as _;
const FSSETXATTR: u32 = opcode::write::<Fsxattr>(b'X', 32) as _;

/// The flags that `struct fsxattr` has too, with their bits there.
const XFLAGS: [(InodeFlags, u32); 5] = [
    (InodeFlags::IMMUTABLE, 0x8),
    (InodeFlags::APPEND, 0x10),
    (InodeFlags::SYNC, 0x20),
    (InodeFlags::NOATIME, 0x40),
    (InodeFlags::NODUMP, 0x80),
];

fn to_xflags(flags: InodeFlags) -> u32 {
    XFLAGS.iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, bit)| bit).sum()
}

fn set(overlay: &Overlay, node: &Arc<Node>, command: u32, input: &[u8]) -> Result<()> {
    let (bits, rest) = input.split_first_chunk().ok_or(Errno::INVAL)?;
    let bits = u32::from_ne_bytes(*bits);
    if command == SETFLAGS {
        return overlay.set_inode_flags(node, InodeFlags::from_bits_retain(bits));
    }
    let mut flags = ops::inode_flags(&overlay.tree, node)?;
    XFLAGS.iter().for_each(|&(flag, bit)| flags.set(flag, bits & bit != 0));
    if to_xflags(flags) != bits || rest.iter().any(|&byte| byte != 0) {
        return Err(Errno::OPNOTSUPP);
    }
    overlay.set_inode_flags(node, flags)
}

impl Serving<'_> {
    pub fn ioctl(mut self, mut call: Call<ReplyIoctl>, command: u32, input: &[u8], room: u32) {
        let (tree, node) = (&self.tree, &call.node);
        let word = match command {
            GETFLAGS => ops::inode_flags(tree, node).map(|flags| flags.bits()),
            FSGETXATTR => ops::inode_flags(tree, node).map(to_xflags),
            GETVERSION => Ok(node.state().generation()),
            // Older kernels pass these on without checking the caller.
            SETFLAGS | FSSETXATTR if host::kernel_version() >= [5, 13, 0] => {
                call.pages = self.begin(node, Intent::Protect);
                let input = input.to_vec();
                return self.run(call, true, move |this, call| {
                    let outcome = this.change(|it| set(it, &call.node, command, &input));
                    this.page_cache.expire_attributes(call.node.id);
                    call.answer(outcome, |reply, ()| reply.ioctl(0, &[]));
                });
            }
            _ => Err(Errno::NOTTY),
        };
        call.answer(word, |reply, word| {
            let mut output = word.to_ne_bytes().to_vec();
            output.resize(if command == FSGETXATTR { size_of::<Fsxattr>() } else { 4 }, 0);
            output.truncate(room as usize);
            reply.ioctl(0, &output);
        });
    }
}
