//! What either actor can do: the user in the real directory, and the run through an overlay.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use layer::format::names::ACCESS_ACL;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::tree::Tree;
use crate::ops::{RenameMode, SetAttr, Writer};
use crate::overlay::Overlay;
use crate::sys::{FileType, Result, XattrFlags};
use crate::tools::tests::world::{Op, caller, find};

#[derive(Clone, Debug)]
pub enum Edit<P = PathBuf> {
    /// In place.
    Write(P),
    /// By the rename of a new file, as editors do.
    Save(P),
    MakeDir(P),
    Remove(P),
    Move(P, P),
    Link(P, P),
    Chmod(P, u32),
    SetAcl(P, u32),
}

/// Stands for a path that makes sense in whatever tree it is used on.
#[derive(Clone, Debug)]
pub enum Pick {
    Entry(Index),
    /// A name in a directory, which may be free.
    Name(Index, &'static str),
}

pub fn edits() -> impl Strategy<Value = Edit<Pick>> {
    let entry = || any::<Index>().prop_map(Pick::Entry);
    let name =
        || (any::<Index>(), select(&["a", "b", "c", "d"])).prop_map(|(at, it)| Pick::Name(at, it));
    prop_oneof![
        3 => prop_oneof![entry(), name()].prop_map(Edit::Write),
        2 => prop_oneof![entry(), name()].prop_map(Edit::Save),
        1 => name().prop_map(Edit::MakeDir),
        2 => entry().prop_map(Edit::Remove),
        3 => (entry(), name()).prop_map(|(from, to)| Edit::Move(from, to)),
        1 => (entry(), name()).prop_map(|(from, to)| Edit::Link(from, to)),
        2 => (entry(), select(&[0o700, 0o555, 0o750])).prop_map(|(it, perm)| Edit::Chmod(it, perm)),
        1 => (entry(), 0..2_u32).prop_map(|(it, user)| Edit::SetAcl(it, user)),
    ]
}

impl Pick {
    pub fn in_tree(&self, tree: &Tree) -> PathBuf {
        let values = tree.values();
        let dirs = values.iter().filter(|(_, value)| value.content == 0).map(|(path, _)| &**path);
        match self {
            Self::Entry(_) if values.is_empty() => "a".into(),
            Self::Entry(at) => at.get(&Vec::from_iter(values.keys())).to_path_buf(),
            Self::Name(at, name) => {
                at.get(&Vec::from_iter([Path::new("")].into_iter().chain(dirs))).join(name)
            }
        }
    }
}

impl Edit<Pick> {
    pub fn in_tree(&self, tree: &Tree) -> Edit {
        let path = |pick: &Pick| pick.in_tree(tree);
        match self {
            Self::Write(it) => Edit::Write(path(it)),
            Self::Save(it) => Edit::Save(path(it)),
            Self::MakeDir(it) => Edit::MakeDir(path(it)),
            Self::Remove(it) => Edit::Remove(path(it)),
            Self::Move(from, to) => Edit::Move(path(from), path(to)),
            Self::Link(from, to) => Edit::Link(path(from), path(to)),
            Self::Chmod(it, perm) => Edit::Chmod(path(it), *perm),
            Self::SetAcl(it, user) => Edit::SetAcl(path(it), *user),
        }
    }
}

/// All writes have one length, so that a size gives none away.
fn text(number: u32) -> String {
    format!("{number:04}")
}

/// One that lets `user` read, and leaves the mode as it is.
fn acl(perm: u32, user: u32) -> Vec<u8> {
    let none = u32::MAX;
    let entries =
        [(1, perm >> 6, none), (2, 4, user), (4, 4, none), (16, perm >> 3, none), (32, perm, none)];
    let words = entries.into_iter().flat_map(|(tag, bits, id)| [tag | (bits & 7) << 16, id]);
    [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect()
}

pub fn read_acl(path: &Path) -> Option<u32> {
    let mut value = [0; 64];
    rustix::fs::getxattr(path, ACCESS_ACL, &mut value).ok()?;
    Some(u32::from_le_bytes(value[16..20].try_into().unwrap()))
}

impl Edit {
    pub fn paths(&self) -> Vec<&Path> {
        match self {
            Self::Move(from, to) | Self::Link(from, to) => vec![from, to],
            Self::Write(it) | Self::Save(it) | Self::MakeDir(it) | Self::Remove(it) => vec![it],
            Self::Chmod(it, _) | Self::SetAcl(it, _) => vec![it],
        }
    }

    pub fn by_user(&self, root: &Path, number: u32) -> std::io::Result<()> {
        let path = root.join(self.paths()[0]);
        let chmod = |path: &Path, perm| fs::set_permissions(path, fs::Permissions::from_mode(perm));
        match self {
            Self::Write(_) => fs::write(path, text(number)),
            Self::Save(_) => {
                let temp = root.with_file_name("draft");
                fs::write(&temp, text(number)).and_then(|()| fs::rename(temp, path))
            }
            Self::MakeDir(_) => fs::create_dir(path),
            Self::Remove(_) if path.is_dir() => fs::remove_dir_all(path),
            Self::Remove(_) => fs::remove_file(path),
            Self::Move(_, to) => fs::rename(path, root.join(to)),
            Self::Link(_, to) => fs::hard_link(path, root.join(to)),
            Self::Chmod(_, perm) => chmod(&path, *perm),
            Self::SetAcl(_, user) => {
                let acl = acl(path.metadata()?.permissions().mode(), *user);
                Ok(rustix::fs::setxattr(&path, ACCESS_ACL, &acl, XattrFlags::empty())?)
            }
        }
    }

    pub fn by_run(&self, overlay: &Overlay, number: u32) -> Result<()> {
        let path = self.paths()[0];
        let write = |path: &Path| {
            let file = match find(overlay, path) {
                Ok(file) => file,
                Err(_) => {
                    Op::Make(path.into(), FileType::RegularFile).run(overlay)?;
                    let (file, perm) = (find(overlay, path)?, Some(0o644));
                    overlay.setattr(&file, &SetAttr { perm, ..SetAttr::default() }, &caller())?;
                    file
                }
            };
            overlay.write(&file, 0, text(number).as_bytes(), Writer::ROOT).map(drop)
        };
        let rename = |from: &Path, to: &Path| {
            Op::Rename(from.into(), to.into(), RenameMode::Replace).run(overlay)
        };
        match self {
            Self::Write(_) => write(path),
            Self::Save(_) => {
                let temp = path.with_file_name("draft");
                write(&temp).and_then(|()| rename(&temp, path))
            }
            Self::MakeDir(_) => Op::Make(path.into(), FileType::Directory).run(overlay),
            Self::Remove(_) => Op::Remove(path.into()).run(overlay),
            Self::Move(_, to) => rename(path, to),
            Self::Link(_, to) => Op::Link(path.into(), to.clone()).run(overlay),
            Self::Chmod(_, perm) => Op::Chmod(path.into(), *perm).run(overlay),
            Self::SetAcl(_, user) => {
                let node = find(overlay, path)?;
                let acl = acl(overlay.tree.getattr(&node)?.perm, *user);
                overlay.set_xattr(
                    &node,
                    OsStr::new(ACCESS_ACL),
                    &acl,
                    XattrFlags::empty(),
                    &caller(),
                )
            }
        }
    }
}
