//! Entries that were made only to be mounted on: finding those that are still empty, and removing them.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use host::Result;

use super::{Context, find, names_in};
use crate::node::Node;
use crate::ops::{Caller, SetAttr};
use crate::overlay::Overlay;
use crate::sys::process::Owner;
use crate::sys::{self, Errno, ResultExt, VANISHED};
use crate::tree::Tree;

/// The placeholders that [`remove_if_empty`] would remove.
pub fn empty_placeholders(tree: &Tree) -> Result<HashSet<PathBuf>> {
    let mut empty = HashSet::new();
    for path in BTreeSet::from_iter(&tree.options().placeholders).into_iter().rev() {
        let _entered = tree.enter();
        let Some(node) = find(tree, path)? else { continue };
        let is_empty = || match node.is_dir() {
            true => Ok(names_in(&*tree.listing(&node)?).all(|it| empty.contains(&path.join(it)))),
            false => Ok(node.is_file() && tree.getattr(&node)?.size == 0),
        };
        if is_empty().unless(VANISHED).doing("read", path)? == Some(true) {
            empty.insert(path.clone());
        }
    }
    Ok(empty)
}

pub fn remove_if_empty(overlay: &Overlay, paths: &[PathBuf]) -> Result<()> {
    for path in BTreeSet::from_iter(paths).into_iter().rev() {
        let Some((dir, name)) = path.parent().zip(path.file_name()) else { continue };
        if let Some((dir, node)) = find(&overlay.tree, dir)?.zip(find(&overlay.tree, path)?) {
            remove(overlay, &dir, name, &node).doing("remove", path)?;
        }
    }
    Ok(())
}

fn remove(overlay: &Overlay, dir: &Arc<Node>, name: &OsStr, node: &Arc<Node>) -> sys::Result<()> {
    let tree = &overlay.tree;
    let before = tree.getattr(dir)?;
    let removed = match node.is_dir() {
        _ if !node.is_upper() => None,
        true => overlay.rmdir(dir, name).unless(&[Errno::NOTEMPTY])?,
        false if node.is_file() && tree.getattr(node)?.size == 0 => {
            Some(overlay.unlink(dir, name)?)
        }
        false => None,
    };
    if removed.is_some() {
        let times = SetAttr { mtime: Some(before.mtime), ..SetAttr::default() };
        overlay.setattr(dir, &times, &Caller { owner: Some(Owner::current()), pid: 0 })?;
    }
    Ok(())
}
