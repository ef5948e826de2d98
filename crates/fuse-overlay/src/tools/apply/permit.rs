//! Refusing, before anything changes, what this user may not do to the real tree.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::{Error, Result, bail};
use layer::format::names;

use crate::lower::{Lower, LowerEntry};
use crate::node::Node;
use crate::sys::process::{self, Owner};
use crate::sys::{self, Errno, ResultExt, STICKY, Stat};
use crate::tools::merge::{Action, Item, Merge, UpperEntry, Wanted};
use crate::tools::selection::Take;
use crate::tools::{Context, names_in};
use crate::tree::Tree;

fn refusal(verb: &str, path: &Path, errno: Errno) -> Error {
    Error::io(format!("cannot {verb} {path:?}"), errno)
        .remedy("leave that out with --exclude or PATHs, or export the changes instead")
}

/// Whether we may change the entry's mode.
fn is_ours(real: &LowerEntry) -> sys::Result<bool> {
    let stored = real.lower.with_place(|_, place| place.stat())?;
    let unmapped = real.lower.layer().stand_in.map(|ids| ids.unmapped);
    let is_mapped = unmapped.is_none_or(|ids| stored.uid != ids.uid);
    Ok(stored.uid == Owner::current().uid || is_mapped && process::may_act_as_owner())
}

/// Whether entries can come and go in `dir`, if need be with its owner's permissions added.
pub fn check_writable(dir: &LowerEntry) -> sys::Result<()> {
    if dir.stat.is_locked {
        return Err(Errno::PERM);
    }
    match dir.lower.dir().ok_or(Errno::NOTDIR)?.top().check_writable() {
        Err(Errno::ACCESS) if is_ours(dir)? => Ok(()),
        outcome => outcome,
    }
}

struct Permit<'a> {
    merge: &'a Merge<'a>,
    writable: HashSet<usize>,
}

pub fn check(merge: &Merge, to_flatten: &HashSet<PathBuf>) -> Result<()> {
    let mut permit = Permit { merge, writable: HashSet::new() };
    merge.items.iter().enumerate().try_for_each(|(at, item)| permit.item(at, item, to_flatten))?;
    let is_outermost =
        |path: &&PathBuf| !path.ancestors().skip(1).any(|it| to_flatten.contains(it));
    to_flatten.iter().filter(is_outermost).try_for_each(|path| check_copyable(merge.tree, path))
}

/// For a renamed directory of which the upper is going to get a copy.
fn check_copyable(tree: &Tree, path: &Path) -> Result<()> {
    let child = |dir: Option<Arc<Node>>, name| dir.map_or(Ok(None), |dir| tree.child(&dir, name));
    let top = path.iter().skip(1).try_fold(Some(tree.root.clone()), child).doing("read", path)?;
    let mut waiting = Vec::from_iter(top);
    while let Some(node) = waiting.pop() {
        let lower = node.state().lower().cloned();
        let mut read = || {
            if node.is_dir() {
                for name in names_in(&*tree.listing(&node)?) {
                    waiting.extend(tree.child(&node, &name)?);
                }
            } else if let Some(file) = lower.as_ref().and_then(Lower::file) {
                (node.is_file() && file.size() > 0).then(|| file.open_data()).transpose()?;
            }
            Ok(())
        };
        // The copying itself deals with a lower entry that has changed.
        if let Err(errno) = read().unless(&[Errno::NOENT, Errno::STALE]) {
            let real = lower.and_then(|it| it.with_place(|_, place| Ok(place.describe())).ok());
            let problem = format!("cannot copy {:?}", real.as_deref().unwrap_or(path));
            let remedy = format!("make it readable, or take all of the renamed {path:?}");
            return Err(Error::io(problem, errno).remedy(remedy));
        }
    }
    Ok(())
}

/// Refuses an entry whose markers or xattrs the apply needs and cannot have.
fn check_readable(item: &Item) -> Result<()> {
    // A file without data may borrow that of any real file, which has to stay then.
    let matters =
        |it: &&UpperEntry| item.is_taken() || it.stat.is_file() && it.stat.may_have_holes();
    if let Some(errno) = item.upper.as_ref().filter(matters).and_then(|it| it.unreadable) {
        return Err(errno).doing("read", &item.path);
    }
    let is_rebuilt = item.action == Action::MakeDir
        || item.replaced_attributes.is_some()
        || item.action == Action::Write
            && item.is_taken()
            && item.upper_stat().is_some_and(|it| it.nlink > 1);
    let is_unlisted = |it: &Wanted| it.xattrs.contains_key(OsStr::new(names::UNLISTED));
    if is_rebuilt && item.wanted.as_ref().is_some_and(is_unlisted) {
        return Err(Errno::TOOBIG).doing("copy", &item.path);
    }
    Ok(())
}

impl Permit<'_> {
    fn item(&mut self, at: usize, item: &Item, to_flatten: &HashSet<PathBuf>) -> Result<()> {
        check_readable(item)?;
        let (merge, real) = (self.merge, item.real_in_top());
        let renamed = item.renamed_to.map(|at| &merge.items[at]);
        let leaves =
            item.take == Take::Whole && !item.is_dir() && (item.is_changed || renamed.is_some());
        let stays_put = item.action == Action::RenameDir && item.real_home() == item.real_path;
        if leaves || merge.is_due(item) && !stays_put {
            let (container, _) = merge.container(at);
            let dir = &merge.items[container];
            if let Some(real) = dir.real.as_ref().filter(|_| self.writable.insert(container)) {
                check_writable(real)
                    .map_err(|errno| refusal("write to", dir.real_home(), errno))?;
            }
            if let Some((dir, real)) = dir.real.as_ref().zip(real).filter(|_| leaves) {
                self.check_removable(dir, real, &item.real_path, item.holds_layers)?;
            }
        }
        match (real, renamed) {
            (Some(real), Some(renamed)) if leaves && to_flatten.contains(&renamed.path) => {
                self.check_tree(real, &item.real_path)?;
            }
            // The moved directory's `..` changes.
            (Some(real), Some(renamed)) if leaves && renamed.parent != item.parent => {
                check_writable(real).map_err(|errno| refusal("move", &item.real_path, errno))?;
            }
            (Some(real), _) if item.replaced_attributes.is_some() => {
                check_attributes(item, real)
                    .map_err(|errno| refusal("set the attributes of", item.real_home(), errno))?;
            }
            _ => {}
        }
        let lacks_data =
            item.upper.as_ref().is_some_and(|it| it.marks.metacopy && it.data.is_none());
        if lacks_data && merge.is_due(item) {
            return Err(refusal("find the data of", &item.path, Errno::NOENT));
        }
        Ok(())
    }

    fn check_removable(
        &self,
        dir: &LowerEntry,
        entry: &LowerEntry,
        path: &Path,
        holds_layers: bool,
    ) -> Result<()> {
        let covered = self.merge.tree.layers.reading.exclusions.mountpoint();
        let is_covered = |stat: &Stat| {
            covered.is_some_and(|it| it.stat().is_ok_and(|it| it.identity() == stat.identity()))
        };
        if holds_layers
            || entry.stat.is_mountpoint
            || entry.stat.is_dir() && is_covered(&entry.stat)
        {
            bail!(InvalidInput, "cannot remove {path:?} from the lower layer";
                "it holds a mount, the upper or the workdir; move that out first");
        }
        let is_protected = || Ok(dir.stat.perm & STICKY != 0 && !is_ours(dir)? && !is_ours(entry)?);
        match entry.stat.is_locked || is_protected().doing("read", path)? {
            true => Err(refusal("replace or remove", path, Errno::PERM)),
            false => Ok(()),
        }
    }

    /// For a renamed directory that is going to be copied, and so has no items for what it holds.
    fn check_tree(&self, top: &LowerEntry, path: &Path) -> Result<()> {
        let mut waiting = vec![(top.clone(), path.to_owned())];
        while let Some((dir, path)) = waiting.pop() {
            let Some(stack) = dir.lower.dir() else { continue };
            let listing = stack.listing().doing("list", &path)?;
            if !listing.is_empty() {
                check_writable(&dir).map_err(|errno| refusal("write to", &path, errno))?;
            }
            for name in names_in(&listing) {
                let path = path.join(&name);
                let entry = stack.lookup(&name.into()).doing("read", &path)?;
                let Some(entry) = entry.filter(|entry| entry.lower.depth() == 0) else { continue };
                self.check_removable(&dir, &entry, &path, false)?;
                waiting.push((entry, path));
            }
        }
        Ok(())
    }
}

fn check_attributes(item: &Item, real: &LowerEntry) -> sys::Result<()> {
    let Some((wanted, now)) = item.wanted.as_ref().zip(item.replaced_attributes.as_ref()) else {
        return Ok(());
    };
    let is_given_away =
        wanted.uid != now.uid || wanted.gid != now.gid && !process::is_in_group(wanted.gid);
    let needs_privilege = is_given_away && real.lower.layer().owner_override.is_none();
    match check_writable(real) {
        Err(errno @ (Errno::ROFS | Errno::PERM)) => Err(errno),
        _ if !is_ours(real)? || needs_privilege && !process::may_give_away_files() => {
            Err(Errno::PERM)
        }
        _ => Ok(()),
    }
}
