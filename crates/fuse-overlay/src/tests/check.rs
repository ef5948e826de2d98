//! Comparing all that an overlay shows with the model.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::sync::Arc;

use super::execute::caller;
use super::model::{Id, Model, Mtime, ROOT};
use super::steps::{NAMES, spelled};
use crate::node::Node;
use crate::overlay::Overlay;
use crate::sys::{self, FileType, Stat};

/// No test sets a time this late.
const RECENT: i64 = 1_500_000_000;

pub type Verdict<T = ()> = Result<T, String>;

pub fn same<T: PartialEq + std::fmt::Debug>(what: &str, seen: T, expected: T) -> Verdict {
    if seen == expected { Ok(()) } else { Err(format!("{what} is {seen:?}, not {expected:?}")) }
}

pub fn worked<T>(what: &str, outcome: sys::Result<T>) -> Verdict<T> {
    outcome.map_err(|errno| format!("{what} failed: {errno}"))
}

pub struct Comparison<'a> {
    core: &'a Overlay,
    /// Learns the numbers and times that it did not know.
    pub model: Model,
    pub nodes: BTreeMap<Id, Arc<Node>>,
    names: Vec<u32>,
    /// Whose each inode number is.
    numbers: HashMap<u64, (Id, bool)>,
    /// A fault has left a link in the workdir or a count in the index.
    spare_links: bool,
}

impl<'a> Comparison<'a> {
    pub fn run(
        core: &'a Overlay,
        model: Model,
        held: &[(Id, Arc<Node>)],
        spare_links: bool,
    ) -> Verdict<Self> {
        let mut names = vec![0; model.inodes.len()];
        model.entries().iter().for_each(|&(.., id)| names[id] += 1);
        let (nodes, numbers) = Default::default();
        let mut this = Self { core, model, nodes, names, numbers, spare_links };
        // These come first, because a lookup could repair a node that has lost its way.
        for (id, node) in held {
            this.compare(*id, node, None).map_err(|why| format!("held node {id}: {why}"))?;
        }
        this.compare(ROOT, &core.tree.root, None)?;
        Ok(this)
    }

    fn compare(&mut self, id: Id, node: &Arc<Node>, looked_up: Option<Stat>) -> Verdict {
        let stat = worked("getattr", self.core.tree.getattr(node))?;
        for stat in looked_up.iter().chain([&stat]) {
            self.compare_attributes(id, stat)?;
            self.compare_identity(id, stat)?;
        }
        if let Some(earlier) = self.nodes.insert(id, node.clone()) {
            return same("the node of another name", node.id, earlier.id);
        }
        self.compare_xattrs(id, node)?;
        let data = self.model.inodes[id].data.clone();
        match stat.kind {
            FileType::Directory => self.compare_entries(id, node),
            FileType::Symlink => {
                let target = worked("readlink", crate::ops::read_link(&self.core.tree, node))?;
                same("the target", target.as_encoded_bytes(), &data)
            }
            FileType::RegularFile => {
                let mut buffer = vec![0xff; data.len() + 1];
                let length =
                    worked("read", crate::ops::read(&self.core.tree, node, 0, &mut buffer))?;
                same("the data is right", buffer[..length] == data[..], true)
            }
            _ => Ok(()),
        }
    }

    fn compare_attributes(&mut self, id: Id, stat: &Stat) -> Verdict {
        let inode = &mut self.model.inodes[id];
        same("the type", stat.kind, inode.kind)?;
        if inode.is_dir() && id != ROOT && self.names[id] == 0 {
            // The reaper may be opening it up to delete its whiteouts.
            return Ok(());
        }
        same("the mode", format!("{:o}", stat.perm), format!("{:o}", inode.perm))?;
        same("the owner", (stat.uid, stat.gid), (inode.owner.uid, inode.owner.gid))?;
        if !inode.is_dir() {
            same("the size", stat.size, inode.data.len() as u64)?;
        }
        match std::mem::replace(&mut inode.mtime, Mtime::Exactly(stat.mtime)) {
            Mtime::Exactly(mtime) => same("the mtime", stat.mtime, mtime),
            Mtime::Recent => same("the mtime is recent", stat.mtime.tv_sec > RECENT, true),
            Mtime::Any => Ok(()),
        }
    }

    fn compare_identity(&mut self, id: Id, stat: &Stat) -> Verdict {
        let inode = &self.model.inodes[id];
        let nlink = match inode.family {
            _ if self.names[id] + inode.covered_names == 0 && id != ROOT => 0,
            Some(family) => family.nlink,
            None if inode.is_dir() && stat.nlink == 1 => 1,
            None if inode.is_dir() => {
                let children = inode.children.values();
                2 + children.filter(|&&child| self.model.inodes[child].is_dir()).count() as u32
            }
            None => self.names[id] + inode.covered_names,
        };
        if !(self.spare_links && !inode.is_dir() && stat.nlink > nlink) {
            same("the link count", stat.nlink, nlink)?;
        }
        if inode.is_displaced {
            return Ok(());
        }
        let owner = inode.family.map_or((id, false), |family| (family.id, true));
        if self.numbers.iter().any(|(&number, &other)| other == owner && number != stat.ino) {
            return Err("two names of one file have different numbers".into());
        }
        same("the owner of the number", *self.numbers.entry(stat.ino).or_insert(owner), owner)?;
        same("the number", stat.ino, *self.model.inodes[id].number.get_or_insert(stat.ino))
    }

    fn compare_xattrs(&self, id: Id, node: &Arc<Node>) -> Verdict {
        let mut seen = BTreeMap::new();
        let names = worked("listxattr", self.core.list_xattrs(node, &caller()))?;
        // A security module may add its own.
        let names = names.iter().map(|name| name.to_str().unwrap());
        for name in names.filter(|name| !name.starts_with("security.")) {
            seen.insert(name, worked("getxattr", self.core.get_xattr(node, name.as_ref()))?);
        }
        same("the xattrs", &seen, &self.model.inodes[id].xattrs)
    }

    fn compare_entries(&mut self, id: Id, dir: &Arc<Node>) -> Verdict {
        let children = self.model.inodes[id].children.clone();
        // Lookups come before the listing, which would answer them otherwise.
        for name in NAMES.iter().filter(|name| !children.contains_key(*name)) {
            let found = worked("lookup", self.core.tree.lookup(dir, &spelled(name)))?;
            same(&format!("{name} exists"), found.is_some(), false)?;
        }
        for (&name, &child) in &children {
            let entry = worked("lookup", self.core.tree.lookup(dir, &spelled(name)))
                .and_then(|entry| entry.ok_or("it is missing".into()));
            entry
                .and_then(|entry| self.compare(child, &entry.node, Some(entry.stat)))
                .map_err(|why| format!("{name}/ {why}"))?;
        }
        let mut listed = Vec::new();
        let read = self.core.tree.read_dir(dir, 0, |entry| {
            listed.push((entry.name.to_owned(), entry.kind));
            ControlFlow::Continue(())
        });
        worked("readdir", read)?;
        let kind = |child: &Id| self.model.inodes[*child].kind;
        let mut expected: Vec<_> = children.iter().map(|(n, id)| (spelled(n), kind(id))).collect();
        for list in [&mut listed, &mut expected] {
            list.sort_by(|a, b| a.0.cmp(&b.0));
        }
        same("the listing", listed, expected)
    }
}
