//! Entries that were made only to be mounted on: finding those that are still empty, and removing them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::Result;

use super::merge::Bases;
use super::{Context, find, upper_names};
use crate::node::Node;
use crate::ops::{Caller, SetAttr};
use crate::overlay::Overlay;
use crate::sys::process::Owner;
use crate::sys::{Errno, ResultExt, VANISHED};
use crate::tree::{Beneath, Tree};

/// Those of the `paths` that are an empty file or directory of the upper, or hold only others of them.
pub fn empty_placeholders(
    overlay: &Overlay,
    paths: &[PathBuf],
) -> Result<BTreeMap<PathBuf, Beneath>> {
    let (tree, mut empty, mut bases) = (&overlay.tree, BTreeMap::new(), None);
    let all = BTreeSet::from_iter(paths.iter().map(PathBuf::as_path));
    for &path in all.iter().rev() {
        let _entered = tree.enter();
        let Some((dir, node)) = find_with_dir(tree, path)? else { continue };
        let mut judge = || {
            let stat = tree.getattr(&node)?;
            let is_empty = match node.is_dir() {
                true => {
                    upper_names(tree, &node)?.iter().all(|it| empty.contains_key(&path.join(it)))
                }
                false => node.is_file() && stat.size == 0,
            };
            if !is_empty || !node.is_upper() {
                return Ok(None);
            }
            let real = dir.stack().zip(path.file_name()).map(|(it, name)| it.lookup(&name.into()));
            let Some(real) = real.transpose()?.flatten() else { return Ok(Some(Beneath::Nothing)) };
            let bases = match &mut bases {
                Some(bases) => bases,
                none => none.insert(Bases::read(overlay, tree.upper_layer()?)?),
            };
            // A placeholder that covers a whiteout is opaque, and holds no whiteout itself.
            let is_new = node.stack().is_some() || path.parent().is_some_and(|it| all.contains(it));
            let was_deleted = !is_new && bases.was_deleted(&real, &stat)?;
            Ok(Some(if was_deleted { Beneath::Nothing } else { Beneath::Lower }))
        };
        let beneath = judge().unless(VANISHED).doing("read", path)?.flatten();
        empty.extend(beneath.map(|beneath| (path.to_owned(), beneath)));
    }
    Ok(empty)
}

/// A run that ends meanwhile takes its placeholders away.
fn find_with_dir(tree: &Tree, path: &Path) -> Result<Option<(Arc<Node>, Arc<Node>)>> {
    let Some(dir) = path.parent() else { return Ok(None) };
    let both = || Ok(find(tree, dir)?.zip(find(tree, path)?));
    both().or_else(|_: host::Error| both())
}

pub fn remove_if_empty(overlay: &Overlay, paths: &[PathBuf]) -> Result<()> {
    for (path, beneath) in empty_placeholders(overlay, paths)?.into_iter().rev() {
        let found = find_with_dir(&overlay.tree, &path)?.zip(path.file_name());
        let Some(((dir, node), name)) = found else { continue };
        let remove = || {
            let times =
                SetAttr { mtime: Some(overlay.tree.getattr(&dir)?.mtime), ..SetAttr::default() };
            match beneath {
                Beneath::Lower => overlay.uncover(&dir, name, &node),
                Beneath::Nothing if node.is_dir() => overlay.rmdir(&dir, name),
                Beneath::Nothing => overlay.unlink(&dir, name),
            }?;
            overlay.setattr(&dir, &times, &Caller { owner: Some(Owner::current()), pid: 0 })
        };
        remove().unless(&[Errno::NOTEMPTY]).doing("remove", &path)?;
    }
    Ok(())
}
