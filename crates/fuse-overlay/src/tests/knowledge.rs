//! Comparing what the nodes know with the disk.

use std::ffi::OsStr;
use std::sync::Arc;

use layer::Data;
use layer::format::names::{CAPABILITY, DEFAULT_ACL};

use super::check::{Verdict, same, worked};
use crate::node::{Facts, Node};
use crate::sys::{Access, Stat};
use crate::tree::Tree;

pub fn compare_with_disk(tree: &Tree) -> Verdict {
    // Looking at a closed file ends the epoch, so all is recalled first.
    let recall = |node: Arc<Node>| (tree.facts(&node), tree.recall(&node, Facts::empty()), node);
    let known: Vec<_> = tree.table.nodes().into_iter().map(recall).collect();
    let stats =
        known.iter().map(|(facts, stat, node)| (compare_stat(tree, node, *facts, *stat), node));
    let others = known.iter().map(|(facts, _, node)| (compare_others(tree, node, *facts), node));
    stats.chain(others).try_for_each(|(verdict, node)| {
        verdict.map_err(|why| format!("{:?} knows that {why}", node.path()))
    })
}

fn compare_stat(tree: &Tree, node: &Arc<Node>, facts: Facts, known: Option<Stat>) -> Verdict {
    if !facts.contains(Facts::ATTRIBUTES) {
        return Ok(());
    }
    let epoch = tree.epoch();
    let stored = worked("stat", tree.with_place(node, |layer, place| layer.stat(place)))?;
    let mut known = Stat { ino: stored.ino, ..known.ok_or("it has attributes")? };
    if node.state().is_unlinked() {
        known.nlink = stored.nlink;
    }
    if !facts.contains(Facts::TIMES) || tree.epoch() != epoch {
        (known.mtime, known.ctime, known.blocks) = (stored.mtime, stored.ctime, stored.blocks);
    }
    same("its status", known, stored)
}

fn compare_others(tree: &Tree, node: &Arc<Node>, facts: Facts) -> Verdict {
    if node.is_removed() {
        return Ok(());
    }
    for (fact, name) in [(Facts::NO_CAPABILITY, CAPABILITY), (Facts::NO_DEFAULT_ACL, DEFAULT_ACL)] {
        let read = || tree.with_place(node, |layer, place| layer.xattr(place, OsStr::new(name)));
        if facts.contains(fact) {
            same(name, None, worked("getxattr", read())?)?;
        }
    }
    if facts.contains(Facts::NO_GAPS) {
        let file = worked("open", tree.open_upper(node, Access::Read))?;
        let size = worked("stat", file.stat())?.size;
        same("its data", node.state().attributes().unwrap().size, file.data_bytes(size).unwrap())?;
    }
    if facts.contains(Facts::NAMES) {
        let list = tree.upper_dir(node).and_then(|dir| tree.upper_layer()?.list(&*dir));
        let listing = worked("listing", list)?;
        let has_node = |name| node.directory().unwrap().child(name).is_some_and(|it| it.is_upper());
        let unknown = listing.entries.iter().map(|it| &it.name).find(|name| !has_node(name));
        // The flusher may have let go of a node just now.
        same("the name without a node", None, unknown.filter(|_| tree.knows(node, Facts::NAMES)))?;
        // An opaque directory merges with nothing, so its marker file hides nothing.
        if facts.contains(Facts::NO_WHITEOUTS) && node.stack().is_some() {
            same("its whiteouts", Vec::new(), listing.whiteouts)?;
        }
    }
    Ok(())
}
