//! What one apply is going to do, worked out before it changes anything.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use host::{Error, Result, bail, failure};

use super::order::{self, Step};
use super::{SharedLower, guard, permit};
use crate::overlay::Overlay;
use crate::tools::merge::{Item, Merge, REPOSITORY};
use crate::tools::selection::{Selection, Take};
use crate::tools::{Context, Outside, no_upper};

/// Whether programs may have the upper's files open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Mounted,
    Unmounted,
}

/// The mtime that a file gets which the run has written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Times {
    OfTheRun,
    OfTheApply,
}

/// One apply, as it was asked for.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub selection: &'a Selection,
    pub shared: SharedLower,
    pub usage: Usage,
    pub times: Times,
    pub outside: Option<&'a Outside>,
}

pub struct Plan<'a> {
    pub merge: Merge<'a>,
    /// The steps can be taken only if nothing is left to flatten.
    pub(super) steps: Vec<Step>,
    /// The upper's entries that would lose the lower ones that they rely on.
    pub to_flatten: HashSet<PathBuf>,
}

impl<'a> Plan<'a> {
    /// With all conflicts found, and nothing refused.
    pub fn draft(
        overlay: &'a Overlay,
        selection: &Selection,
        outside: Option<&'a Outside>,
    ) -> Result<Self> {
        let (mut merge, root) = (Merge::new(overlay, selection, outside)?, Path::new("/"));
        let (steps, to_flatten) = order::schedule(&merge, selection).doing("read", root)?;
        merge.find_stranded(selection, &to_flatten).doing("read", root)?;
        Ok(Self { merge, steps, to_flatten })
    }
}

impl<'a> Request<'a> {
    /// A request that keeps the run's times, and has no helper.
    pub fn new(selection: &'a Selection, shared: SharedLower, usage: Usage) -> Self {
        Self { selection, shared, usage, times: Times::OfTheRun, outside: None }
    }

    /// Refuses a lower that is not to be written to.
    pub fn check(self, overlay: &Overlay) -> Result<()> {
        overlay.tree.upper_layer().map_err(|_| no_upper())?;
        let allowed = guard::check(overlay, self.shared, self.selection);
        // `--force` would overwrite them too, so they must be heard of first.
        if allowed.is_err()
            && let Ok(plan) = Plan::draft(overlay, self.selection, self.outside)
        {
            self.refuse_conflicts(&plan.merge)?;
        }
        allowed
    }

    fn refuse_conflicts(self, merge: &Merge) -> Result<()> {
        match merge.conflicts() {
            paths if paths.is_empty() || self.shared == SharedLower::Change => Ok(()),
            paths => Err(refusal(&paths)),
        }
    }

    pub(super) fn plan(self, overlay: &'a Overlay) -> Result<Plan<'a>> {
        let plan = Plan::draft(overlay, self.selection, self.outside)?;
        if plan.merge.holds_own_mount {
            return Err(super::mounted_inside());
        }
        self.refuse_conflicts(&plan.merge)?;
        refuse_part_of_deeper_directory(&plan.merge)?;
        if self.usage == Usage::Mounted {
            refuse_split_links(&plan.merge)?;
        }
        permit::check(&plan.merge, &plan.to_flatten).map(|()| plan)
    }

    /// Refuses what the apply itself would refuse, and changes nothing.
    pub fn rehearse(self, overlay: &'a Overlay) -> Result<Merge<'a>> {
        self.check(overlay)?;
        let _entered = overlay.tree.enter();
        self.selection.check(&overlay.tree)?;
        let merge = self.plan(overlay)?.merge;
        super::attributes::Losses::foreseen(&merge).warn();
        Ok(merge)
    }
}

/// Only a whiteout for all of it can hide a directory of a deeper layer.
fn refuse_part_of_deeper_directory(merge: &Merge) -> Result<()> {
    let is_partly_removed = |item: &&Item| {
        item.upper.is_none()
            && item.is_active
            && item.take != Take::Whole
            && item.real_in_top().is_none()
    };
    merge.items.iter().find(is_partly_removed).map_or(Ok(()), |Item { path, .. }| {
        Err(failure!(InvalidInput,
            "{path:?} was removed as a whole, and is not in the topmost lower";
            "take all of that directory, or none of it"))
    })
}

/// The kernel has one inode for all names of an upper file, and cannot be told to part them.
fn refuse_split_links(merge: &Merge) -> Result<()> {
    let mut first_names = HashMap::new();
    for item in &merge.items {
        let Some(stat) = item.upper_stat().filter(|it| !it.is_dir() && it.nlink > 1) else {
            continue;
        };
        let first: &Item = first_names.entry(stat.identity()).or_insert(item);
        if first.take != item.take {
            let path = if item.is_taken() { &item.path } else { &first.path };
            bail!(InvalidInput, "{path:?} has a hard link that would be left behind";
                "take all of its names, or unmount first");
        }
    }
    Ok(())
}

pub(super) fn refusal(conflicts: &[PathBuf]) -> Error {
    // Git's files make sense only together, so neither side can have just some of them.
    if let Some(path) = conflicts.iter().find(|path| path.ends_with(REPOSITORY)) {
        return failure!(Conflict,
            "the repository {path:?} has changed on both sides, so nothing was applied";
            "leave all of it out with --exclude .git, and bring the run's commits over with git \
             itself, such as by `git bundle` inside the overlay");
    }
    let subject = match conflicts {
        [first, others @ ..] if !others.is_empty() => {
            format!("{first:?} and {} more have", others.len())
        }
        _ => format!("{:?} has", conflicts.first().map_or(Path::new("/"), PathBuf::as_path)),
    };
    failure!(Conflict, "{subject} changed in the lower layer meanwhile, so nothing was applied";
        "leave that out with --exclude, or take the run's version with --force, which saves the \
         other")
}
