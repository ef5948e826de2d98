//! Sending one changing operation to the core, as the FUSE adapter would.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::rc::Rc;
use std::sync::Arc;

use super::model::{LINK_TARGET, pattern, time};
use super::steps::{Fault, Op};
use crate::node::Node;
use crate::ops::{Attempt, Attempts, Caller, Location, NewEntry, SetAttr, Writer};
use crate::options::Feature;
use crate::overlay::Overlay;
use crate::saved::Saved;
use crate::sys::process::Owner;
use crate::sys::{Errno, FileType, Result, fault};
use crate::upper::FileSpec;

/// One end of an operation.
pub struct Operand {
    pub entry: Option<(Arc<Node>, OsString)>,
    pub node: Option<Arc<Node>>,
}

impl Operand {
    fn location(&self) -> Location<'_> {
        let (parent, name) = self.entry.as_ref().unwrap();
        Location { parent, name }
    }

    fn node(&self) -> &Arc<Node> {
        self.node.as_ref().unwrap()
    }
}

pub fn caller() -> Caller {
    Caller { owner: Some(Owner::current()), pid: std::process::id() }
}

pub fn new_entry(kind: FileType, perm: u32) -> NewEntry<'static> {
    let (owner, target) = (Owner::current(), OsStr::new(LINK_TARGET));
    let perm = if kind == FileType::Symlink { 0o777 } else { perm };
    NewEntry { spec: FileSpec { kind, perm, owner, rdev: 0, target }, umask: 0 }
}

/// Returns the node that the operation made or named, if it does that.
pub fn execute(core: &Overlay, op: Op, at: &Operand, to: &Operand) -> Result<Option<Arc<Node>>> {
    execute_as(&Attempts::new(&Saved::default(), None).begin(0)?, core, op, [at, to])
}

pub fn execute_as(
    attempt: &Attempt,
    core: &Overlay,
    op: Op,
    [at, to]: [&Operand; 2],
) -> Result<Option<Arc<Node>>> {
    let setattr = |change| core.setattr(at.node(), &change, &caller()).map(drop);
    let unchanged = SetAttr::default();
    match op {
        Op::Create(kind, perm) => {
            return Ok(Some(attempt.create(core, at.location(), &new_entry(kind, perm))?.node));
        }
        Op::Tmpfile => {
            let new = new_entry(FileType::RegularFile, 0o600);
            return Ok(Some(core.tmpfile(at.node(), &new)?.node));
        }
        Op::Link => attempt.link(core, at.node(), to.location()).map(drop),
        Op::Unlink => attempt.unlink(core, at.location()),
        Op::Rmdir => attempt.rmdir(core, at.location()),
        Op::Rename(mode) => attempt.rename(core, at.location(), to.location(), mode),
        Op::Chmod(perm) => setattr(SetAttr { perm: Some(perm), ..unchanged }),
        Op::Chown(uid, gid) => setattr(SetAttr { uid: Some(uid), gid: Some(gid), ..unchanged }),
        Op::SetMtime(seconds) => setattr(SetAttr { mtime: Some(time(seconds)), ..unchanged }),
        Op::Truncate(size) => setattr(SetAttr { size: Some(size as u64), ..unchanged }),
        Op::SetXattr(name, length, flags) => attempt.set_xattr(
            core,
            at.node(),
            (name.as_ref(), &pattern(length, length)),
            flags,
            &caller(),
        ),
        Op::RemoveXattr(name) => attempt.remove_xattr(core, at.node(), name.as_ref()),
        Op::Write(start, length) => core
            .write(at.node(), start as u64, &pattern(start, length), Writer::ROOT)
            .map(|written| assert_eq!(written, length)),
        Op::Allocate(start, length) => {
            core.fallocate(at.node(), 0, start as u64, length as u64, Writer::ROOT)
        }
        Op::PunchHole(start, length) => {
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            core.fallocate(at.node(), mode as u32, start as u64, length as u64, Writer::ROOT)
        }
        Op::CopyRange(from, start, length) => {
            let (from, to) = ((&**at.node(), from as u64), (to.node(), start as u64));
            match core.copy_file_range(from, to, length as u64, Writer::ROOT) {
                // The kernel then reads and writes.
                Err(Errno::XDEV)
                    if core.options.lowers.iter().any(|lower| lower.is_file())
                        && core.options.allows(Feature::CopyFileRange) =>
                {
                    let mut data = vec![0; length];
                    let count = crate::ops::read(&core.tree, from.0, from.1, &mut data)?;
                    core.write(to.0, to.1, &data[..count], Writer::ROOT).map(drop)
                }
                copied => copied.map(drop),
            }
        }
        Op::Fsync => core.fsync(at.node(), false),
        other => panic!("{other:?} is no request"),
    }
    .map(|()| None)
}

/// Runs `body` under `fault`, and returns the system calls that it tried.
pub fn traced<T>(fault: Option<Fault>, body: impl FnOnce() -> T) -> (T, Vec<&'static str>) {
    let calls = Rc::new(RefCell::new(Vec::new()));
    let seen = calls.clone();
    let hook = move |call| {
        let number = seen.borrow().len();
        seen.borrow_mut().push(call);
        match fault {
            Some(Fault::Error(failing, errno)) if number == failing => Err(errno),
            Some(Fault::Kill(first)) if number >= first => Err(Errno::CANCELED),
            _ => Ok(()),
        }
    };
    (fault::with_hook(hook, body), calls.take())
}
