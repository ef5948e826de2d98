//! A plain filesystem in memory, with the differences that docs/reference/semantics.md lists.

use std::collections::BTreeMap;
use std::rc::Rc;

use layer::format::names::Namespace;

use super::setup::Setup;
use super::steps::{Name, Op};
use crate::ops::RenameMode;
use crate::options::Feature;
use crate::sys::process::Owner;
use crate::sys::{Errno, FileType, Timespec, XattrFlags};

pub type Id = usize;
pub const ROOT: Id = 0;
pub const LINK_TARGET: &str = "../../target";
pub const SETUID: u32 = 0o4000;
const SETGID: u32 = 0o2000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mtime {
    Exactly(Timespec),
    /// Set by the clock, and not yet seen.
    Recent,
    Any,
}

/// The names of one lower file, each of which becomes a file of its own when it is changed.
#[derive(Clone, Copy, Debug)]
pub struct Family {
    pub id: usize,
    pub nlink: u32,
}

#[derive(Clone, Debug)]
pub struct Inode {
    pub kind: FileType,
    pub perm: u32,
    pub owner: Owner,
    pub mtime: Mtime,
    pub data: Rc<Vec<u8>>,
    pub xattrs: BTreeMap<&'static str, Vec<u8>>,
    pub children: BTreeMap<Name, Id>,
    /// Its `st_ino`, once that has been seen.
    pub number: Option<u64>,
    /// It, or for a directory a part of it, began in a lower layer.
    pub from_lower: bool,
    /// It may have been copied up.
    pub touched: bool,
    pub family: Option<Family>,
    pub indexed: bool,
    /// Names of an indexed file that a higher layer covers. They still count.
    pub covered_names: u32,
    pub metacopy: bool,
    /// Made by O_TMPFILE, and not yet linked.
    pub linkable: bool,
    /// A restore has taken its names, and may have given its number to the restored file.
    pub is_displaced: bool,
}

impl Inode {
    pub fn new(kind: FileType, perm: u32, owner: Owner) -> Self {
        let target = if kind == FileType::Symlink { LINK_TARGET } else { "" };
        Self {
            kind,
            perm: if kind == FileType::Symlink { 0o777 } else { perm },
            owner,
            mtime: Mtime::Recent,
            data: Rc::new(target.into()),
            xattrs: BTreeMap::new(),
            children: BTreeMap::new(),
            number: None,
            from_lower: false,
            touched: false,
            family: None,
            indexed: false,
            covered_names: 0,
            metacopy: false,
            linkable: false,
            is_displaced: false,
        }
    }

    pub fn root() -> Self {
        Self { from_lower: true, ..Self::new(FileType::Directory, 0o755, Owner::current()) }
    }

    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind == FileType::RegularFile
    }

    /// Whether its owner lacks a permission that a daemon needs.
    pub fn is_restricted(&self) -> bool {
        let needed = if self.is_dir() { 0o700 } else { 0o600 };
        self.perm & needed != needed
    }

    pub fn copy_up(&mut self) -> &mut Self {
        self.touched = true;
        if self.family.take().is_some() {
            self.number = None;
        }
        self
    }

    fn edit_data(&mut self, least_size: usize) -> &mut Vec<u8> {
        self.copy_up().mtime = Mtime::Recent;
        let data = Rc::make_mut(&mut self.data);
        data.extend_from_slice(&vec![0; least_size.saturating_sub(data.len())]);
        data
    }
}

/// A name, a node, or both.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub entry: Option<(Id, Name)>,
    pub node: Option<Id>,
}

/// Bytes that differ from place to place, and are never zero.
pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|step| ((seed + step * 7) % 255 + 1) as u8).collect();
    let mut bytes = period.repeat(length.div_ceil(period.len()));
    bytes.truncate(length);
    bytes
}

pub fn time(seconds: i64) -> Timespec {
    Timespec { tv_sec: seconds, tv_nsec: 123_456_789 }
}

/// Fails with each error whose condition holds. The overlay may give any of them.
fn refuse<const N: usize>(reasons: [(bool, Errno); N]) -> Result<(), Vec<Errno>> {
    let errors: Vec<_> = reasons.iter().filter(|reason| reason.0).map(|reason| reason.1).collect();
    if errors.is_empty() { Ok(()) } else { Err(errors) }
}

#[derive(Clone, Debug)]
pub struct Model {
    pub setup: Setup,
    pub inodes: Vec<Inode>,
}

impl Model {
    /// Every name: its directory, itself and its inode. Parents come first.
    pub fn entries(&self) -> Vec<(Id, Name, Id)> {
        let inside = |dir: Id| self.inodes[dir].children.iter().map(move |(n, id)| (dir, *n, *id));
        let mut entries: Vec<_> = inside(ROOT).collect();
        let mut next = 0;
        while let Some(&(.., id)) = entries.get(next) {
            entries.extend(inside(id));
            next += 1;
        }
        entries
    }

    pub fn names(&self, id: Id) -> Vec<(Id, Name)> {
        let entries = self.entries().into_iter();
        entries.filter(|entry| entry.2 == id).map(|(dir, name, _)| (dir, name)).collect()
    }

    pub fn is_removed(&self, id: Id) -> bool {
        id != ROOT && self.names(id).is_empty()
    }

    pub fn target(&self, dir: Id, name: Name) -> Target {
        Target { entry: Some((dir, name)), node: self.inodes[dir].children.get(name).copied() }
    }

    fn contains(&self, outer: Id, inner: Id) -> bool {
        outer == inner || self.inodes[outer].children.values().any(|&id| self.contains(id, inner))
    }

    pub fn can_index(&self, kind: FileType) -> bool {
        let markable =
            kind == FileType::RegularFile || self.setup.namespace() == Namespace::Trusted;
        self.setup.index && markable
    }

    /// Whether an upper file of this type can carry a marker.
    fn can_mark(&self, kind: FileType) -> bool {
        let takes_user_xattrs = matches!(kind, FileType::RegularFile | FileType::Directory)
            || self.setup.owner_override;
        self.setup.has(Feature::UpperXattrs)
            && (takes_user_xattrs || self.setup.namespace() == Namespace::Trusted)
    }

    fn cannot_name(&self, name: Name, kind: FileType) -> bool {
        let possible = self.can_mark(kind) && self.setup.has(Feature::WhiteoutDevices);
        name.starts_with(".wh.") && !possible
    }

    fn cannot_move(&self, id: Id) -> bool {
        let redirects = !self.setup.no_redirects && self.setup.has(Feature::UpperXattrs);
        self.inodes[id].is_dir() && self.inodes[id].from_lower && !redirects
    }

    /// Whether the kernel would send this request.
    pub fn is_sensible(&self, op: Op, at: Target, to: Target) -> bool {
        let inode = |target: Target| target.node.map(|id| &self.inodes[id]);
        let is = |test: fn(&Inode) -> bool| inode(at).is_some_and(test);
        // Without CAP_FSETID the upper filesystem takes the bit away behind the model's back.
        let allowed =
            |perm, is_dir| perm & (SETUID | SETGID) == 0 || is_dir || self.setup.is_privileged();
        match op {
            Op::Create(kind, perm) => at.entry.is_some() && allowed(perm, kind.is_dir()),
            Op::Unlink | Op::Rmdir => at.entry.is_some(),
            Op::Rename(_) => at.entry.is_some() && to.entry.is_some(),
            Op::Link => {
                let exists = |id| !self.is_removed(id) || self.inodes[id].linkable;
                to.entry.is_some() && at.node.is_some_and(exists)
            }
            Op::Tmpfile => is(Inode::is_dir),
            Op::Chmod(perm) => {
                is(|inode| inode.kind != FileType::Symlink) && allowed(perm, is(Inode::is_dir))
            }
            Op::Chown(..) => {
                at.node.is_some() && (self.setup.is_privileged() || self.setup.owner_override)
            }
            Op::SetXattr(..) | Op::RemoveXattr(_) | Op::Fsync => {
                is(Inode::is_file) || is(Inode::is_dir)
            }
            Op::Truncate(_) | Op::Write(..) | Op::Allocate(..) | Op::PunchHole(..) => {
                is(Inode::is_file)
            }
            Op::CopyRange(from, ..) => {
                inode(at).is_some_and(|source| source.is_file() && from < source.data.len())
                    && inode(to).is_some_and(Inode::is_file)
                    && at.node != to.node
            }
            _ => at.node.is_some(),
        }
    }

    /// Does a sensible `op`, or lists the errors that it may fail with.
    pub fn apply(&mut self, op: Op, at: Target, to: Target) -> Result<(), Vec<Errno>> {
        match (op, at.entry, at.node) {
            (Op::Create(kind, perm), Some((dir, _)), _) => {
                let id = self.add_inode(dir, kind, perm);
                self.add_name(id, at)
            }
            (_, _, None) => Err(vec![Errno::NOENT]),
            (Op::Tmpfile, _, Some(dir)) => {
                refuse([(self.is_removed(dir), Errno::NOENT)])?;
                let id = self.add_inode(dir, FileType::RegularFile, 0o600);
                self.inodes[id].linkable = true;
                Ok(())
            }
            (Op::Link, _, Some(id)) => {
                refuse([(self.inodes[id].is_dir(), Errno::PERM)])?;
                self.inodes[id].copy_up().linkable = false;
                self.add_name(id, to)
            }
            (Op::Unlink | Op::Rmdir, _, Some(id)) => {
                let inode = &self.inodes[id];
                refuse([
                    (op == Op::Unlink && inode.is_dir(), Errno::ISDIR),
                    (op == Op::Rmdir && !inode.is_dir(), Errno::NOTDIR),
                    (op == Op::Rmdir && !inode.children.is_empty(), Errno::NOTEMPTY),
                ])?;
                self.set_entry(at, None);
                Ok(())
            }
            (Op::Rename(mode), _, Some(id)) => self.rename(id, at, to, mode),
            (Op::CopyRange(from, start, length), _, Some(id)) => {
                refuse([(!self.setup.has(Feature::CopyFileRange), Errno::XDEV)])?;
                let source = self.inodes[id].data.clone();
                let bytes = &source[from..source.len().min(from + length)];
                let data = self.inodes[to.node.unwrap()].edit_data(start + bytes.len());
                data[start..][..bytes.len()].copy_from_slice(bytes);
                Ok(())
            }
            (_, _, Some(id)) => self.change(id, op),
        }
    }

    fn add_inode(&mut self, dir: Id, kind: FileType, perm: u32) -> Id {
        let (parent, mut inode) = (&self.inodes[dir], Inode::new(kind, perm, Owner::current()));
        if inode.is_dir() {
            inode.perm = perm & 0o777 | parent.perm & SETGID;
        }
        if parent.perm & SETGID != 0 {
            inode.owner.gid = parent.owner.gid;
        }
        self.inodes.push(inode);
        self.inodes.len() - 1
    }

    fn add_name(&mut self, id: Id, at: Target) -> Result<(), Vec<Errno>> {
        let (dir, name) = at.entry.unwrap();
        refuse([
            (self.is_removed(dir), Errno::NOENT),
            (at.node.is_some(), Errno::EXIST),
            (self.cannot_name(name, self.inodes[id].kind), Errno::INVAL),
        ])?;
        self.set_entry(at, Some(id));
        Ok(())
    }

    fn set_entry(&mut self, at: Target, id: Option<Id>) {
        let (dir, name) = at.entry.unwrap();
        let dir = &mut self.inodes[dir];
        dir.mtime = Mtime::Recent;
        let old = match id {
            Some(id) => dir.children.insert(name, id),
            None => dir.children.remove(name),
        };
        if let Some(old) = old {
            self.inodes[old].touched = true;
        }
    }

    fn rename(
        &mut self,
        id: Id,
        from: Target,
        to: Target,
        mode: RenameMode,
    ) -> Result<(), Vec<Errno>> {
        let ((from_dir, from_name), (to_dir, to_name)) = (from.entry.unwrap(), to.entry.unwrap());
        let exchange = mode == RenameMode::Exchange;
        if to.node == Some(id) {
            return refuse([(mode == RenameMode::NoReplace, Errno::EXIST)]);
        }
        let source = &self.inodes[id];
        let swapped = to.node.filter(|_| exchange);
        let replaced = to.node.filter(|_| !exchange).map(|id| &self.inodes[id]);
        refuse([
            (self.is_removed(to_dir) || exchange && to.node.is_none(), Errno::NOENT),
            (mode == RenameMode::NoReplace && to.node.is_some(), Errno::EXIST),
            (self.contains(id, to_dir), Errno::INVAL),
            (swapped.is_some_and(|other| self.contains(other, from_dir)), Errno::INVAL),
            (exchange && !self.setup.has(Feature::RenameFlags), Errno::INVAL),
            (replaced.is_some_and(|old| old.is_dir() && !source.is_dir()), Errno::ISDIR),
            (replaced.is_some_and(|old| !old.is_dir() && source.is_dir()), Errno::NOTDIR),
            (replaced.is_some_and(|old| !old.children.is_empty()), Errno::NOTEMPTY),
            (self.cannot_move(id) || swapped.is_some_and(|id| self.cannot_move(id)), Errno::XDEV),
            (self.cannot_name(to_name, source.kind), Errno::INVAL),
            (
                swapped.is_some_and(|id| self.cannot_name(from_name, self.inodes[id].kind)),
                Errno::INVAL,
            ),
        ])?;
        for moved in swapped.into_iter().chain([id]) {
            self.inodes[moved].copy_up();
        }
        self.set_entry(from, swapped);
        self.set_entry(to, Some(id));
        Ok(())
    }

    fn change(&mut self, id: Id, op: Op) -> Result<(), Vec<Errno>> {
        let inode = &mut self.inodes[id];
        match op {
            Op::Chmod(perm) => inode.copy_up().perm = perm,
            Op::Chown(uid, gid) => {
                inode.copy_up().owner = Owner { uid, gid };
                if !inode.is_dir() {
                    inode.perm &= !(SETUID | SETGID);
                }
            }
            Op::SetMtime(seconds) => inode.copy_up().mtime = Mtime::Exactly(time(seconds)),
            Op::SetXattr(name, length, flags) => {
                let exists = inode.xattrs.contains_key(name);
                refuse([
                    (!self.setup.has(Feature::UpperXattrs), Errno::OPNOTSUPP),
                    (exists && flags == XattrFlags::CREATE, Errno::EXIST),
                    (!exists && flags == XattrFlags::REPLACE, Errno::NODATA),
                ])?;
                inode.copy_up().xattrs.insert(name, pattern(length, length));
            }
            Op::RemoveXattr(name) => {
                refuse([(inode.xattrs.remove(name).is_none(), Errno::NODATA)])?;
                inode.copy_up();
            }
            Op::Truncate(size) => inode.edit_data(size).truncate(size),
            Op::Write(start, length) => {
                let data = inode.edit_data(start + length);
                data[start..][..length].copy_from_slice(&pattern(start, length));
            }
            Op::Allocate(start, length) => {
                inode.edit_data(start + length);
                inode.mtime = Mtime::Any;
            }
            Op::PunchHole(start, length) => {
                inode.edit_data(0).iter_mut().skip(start).take(length).for_each(|byte| *byte = 0);
                inode.mtime = Mtime::Any;
            }
            _ => {}
        }
        Ok(())
    }

    /// Gives up the numbers that only the last daemon's memory held.
    pub fn reopen(&mut self) {
        for id in 0..self.inodes.len() {
            if self.inodes[id].touched && !self.can_mark(self.inodes[id].kind) {
                self.inodes[id].number = None;
            }
        }
    }

    /// Whether the upper means the same without its index, and its owner can read all of it.
    pub fn can_commit(&self) -> bool {
        let unreadable = |inode: &Inode| {
            let needed = if inode.is_dir() { 0o500 } else { 0o400 };
            inode.perm & needed != needed && !self.setup.is_privileged()
        };
        !self.inodes.iter().any(|inode| inode.indexed && inode.touched || unreadable(inode))
    }

    /// This tree becomes `past`. All that it had stays, without a name.
    pub fn restored(&self, past: &Self) -> Self {
        let (mut model, offset) = (self.clone(), self.inodes.len());
        for inode in &mut model.inodes {
            inode.children.clear();
            (inode.is_displaced, inode.covered_names, inode.family) = (!inode.linkable, 0, None);
        }
        for inode in &past.inodes {
            let children = inode.children.iter().map(|(&name, id)| (name, id + offset)).collect();
            model.inodes.push(Inode { children, number: None, ..inode.clone() });
        }
        model.inodes[ROOT] = model.inodes[offset].clone();
        model.inodes[offset].children.clear();
        model
    }

    /// The upper becomes a lower, under an empty one.
    pub fn commit(&mut self) {
        let children = std::mem::take(&mut self.inodes[ROOT].children);
        self.inodes[ROOT] = Inode { children, ..Inode::root() };
        for id in 1..self.inodes.len() {
            let inode = &mut self.inodes[id];
            (inode.from_lower, inode.touched, inode.number) = (true, false, None);
            let names = self.names(id);
            if names.len() > 1 && !self.inodes[id].indexed {
                self.make_lower_links(id, names.len() as u32);
            }
        }
    }

    /// The lower file `id` has `nlink` names in its layer, not all of which need show.
    pub fn make_lower_links(&mut self, id: Id, nlink: u32) {
        let names = self.names(id);
        if self.can_index(self.inodes[id].kind) {
            let inode = &mut self.inodes[id];
            (inode.indexed, inode.covered_names) = (true, nlink - names.len() as u32);
            return;
        }
        let last = self.inodes.iter().filter_map(|inode| Some(inode.family?.id)).max();
        self.inodes[id].family = Some(Family { id: last.map_or(0, |last| last + 1), nlink });
        for &(dir, name) in &names[1..] {
            let sibling = self.inodes.len();
            self.inodes.push(self.inodes[id].clone());
            self.inodes[dir].children.insert(name, sibling);
        }
    }
}
