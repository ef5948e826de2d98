//! Refusing, before anything changes, what this user may not do to the real tree.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::lower::LowerEntry;
use crate::sys::process::{self, Owner};
use crate::sys::{self, Errno, STICKY, Stat};
use crate::tools::merge::{Action, Item, Merge};
use crate::tools::selection::Take;
use crate::tools::{Context, names_in};

fn refusal(verb: &str, path: &Path, errno: Errno) -> Error {
    Error::io(format!("cannot {verb} {path:?}"), errno)
        .remedy("leave that out with --exclude or PATHs, or export the changes instead")
}

/// Whether we may change the entry's mode.
fn is_ours(real: &LowerEntry) -> sys::Result<bool> {
    let stored = real.lower.with_place(|place| place.stat())?;
    let unmapped = real.lower.layer().stand_in.map(|ids| ids.unmapped);
    let is_mapped = unmapped.is_none_or(|ids| stored.uid != ids.uid);
    Ok(stored.uid == Owner::current().uid || is_mapped && process::may_act_as_owner())
}

/// Whether entries can come and go in `dir`, if need be with its owner's permissions added.
pub fn check_writable(dir: &LowerEntry) -> sys::Result<()> {
    if dir.stat.is_locked {
        return Err(Errno::PERM);
    }
    match dir.lower.dir().ok_or(Errno::NOTDIR)?.top().handle()?.check_writable() {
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
    merge.items.iter().enumerate().try_for_each(|(at, item)| permit.item(at, item, to_flatten))
}

impl Permit<'_> {
    fn item(&mut self, at: usize, item: &Item, to_flatten: &HashSet<PathBuf>) -> Result<()> {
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
            // Its `..` changes.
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
            return Err(Error::new(format!("cannot remove {path:?} from the lower layer"))
                .remedy("it holds a mount, the upper or the workdir; move that out first"));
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
