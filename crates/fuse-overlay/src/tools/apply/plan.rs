//! What one apply is going to take, worked out before it changes anything.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use writeback::FileId;

use super::{SharedLower, guard};
use crate::error::{Error, Result};
use crate::layer::StandIn;
use crate::overlay::Overlay;
use crate::tools::changes::{Changed, Requests};
use crate::tools::conflicts::{conflicts, read_record, refuse};
use crate::tools::selection::{Choice, Choices, Selection, Take};
use crate::tools::{Change, Context, no_upper};
use crate::tree::Tree;

/// Whether programs may have the upper's files open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    Mounted,
    Unmounted,
}

/// One apply, as it was asked for.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub selection: &'a Selection,
    pub shared: SharedLower,
    pub usage: Usage,
}

/// The part of the upper that an apply takes, where that is not all of it.
#[derive(Default)]
pub(super) struct Plan {
    takes: HashMap<PathBuf, Take>,
    /// The directories on the way to a named path.
    pub on_the_way: HashSet<PathBuf>,
    /// Upper files that keep a name there. Moved, they would be in both layers.
    pub split: HashSet<FileId>,
}

impl Plan {
    pub fn take(&self, path: &Path) -> Take {
        self.takes.get(path).copied().unwrap_or(Take::Nothing)
    }

    fn new(tree: &Tree, choices: &Choices, request: Request, requests: Requests) -> Result<Self> {
        let _entered = requests.admit(tree);
        let mut plan = Self::default();
        let mut names_left: HashMap<FileId, (u32, &Path)> = HashMap::new();
        for choice in choices.taken() {
            let Changed { change: Change { path, .. }, node, before } = &choice.changed;
            plan.takes.insert(path.clone(), choice.take);
            let stack = before.as_ref().and_then(|it| it.lower.dir());
            if choice.take != Take::Whole
                && choice.changed.removes_directory()
                && stack.is_some_and(|it| it.top().depth() > 0)
            {
                return Err(Error::new(format!(
                    "{path:?} was removed as a whole, and is not in the topmost lower"
                ))
                .remedy("take all of that directory, or none of it"));
            }
            let file = node
                .as_ref()
                .filter(|node| !node.is_dir() && node.is_upper() && choice.take == Take::Whole);
            if let Some(file) = file {
                let read = || Ok((file.upper_id()?, tree.getattr(file)?.nlink));
                let (id, links) = read().doing("read", path)?;
                let (left, _) = names_left.entry(id).or_insert((links, path));
                *left = left.saturating_sub(1);
            }
        }
        names_left.retain(|_, (left, _)| *left > 0);
        if let (Usage::Mounted, Some(path)) =
            (request.usage, names_left.values().map(|it| it.1).min())
        {
            return Err(Error::new(format!("{path:?} has a hard link that would be left behind"))
                .remedy("take all of its names, or unmount first"));
        }
        plan.split = names_left.into_keys().collect();
        plan.on_the_way =
            request.selection.paths().flat_map(Path::ancestors).map(Into::into).collect();
        Ok(plan)
    }
}

impl Request<'_> {
    /// Refuses a lower that is not to be written to.
    pub fn check(self, overlay: &Overlay) -> Result<()> {
        overlay.tree.upper_layer().map_err(|_| no_upper())?;
        let allowed = guard::check(&overlay.tree.layers.lowers, self.shared, self.selection);
        // `--force` would overwrite them too, so they must be heard of first.
        if allowed.is_err()
            && self.shared == SharedLower::Refuse
            && let Ok(found) = find_conflicts(overlay, self.selection)
        {
            refuse(&found)?;
        }
        allowed
    }

    /// `None` stands for all of the upper. It refuses what would lose data.
    pub(super) fn plan(self, overlay: &Overlay, requests: Requests) -> Result<Option<Plan>> {
        let tree = &*overlay.tree;
        let record = match self.shared {
            SharedLower::Refuse => read_record(tree, &overlay.baseline)?,
            SharedLower::Change => None,
        };
        if self.selection.is_everything() && record.is_none() {
            return Ok(None);
        }
        let choices = Choices::make(tree, self.selection, requests)?;
        record.map_or(Ok(()), |record| refuse(&conflicts(tree, &choices, &record, requests)?))?;
        warn_of_lost_groups(&choices);
        (!self.selection.is_everything())
            .then(|| Plan::new(tree, &choices, self, requests))
            .transpose()
    }

    /// Refuses what the apply itself would refuse, and changes nothing.
    pub fn rehearse(self, overlay: &Overlay) -> Result<()> {
        self.check(overlay)?;
        self.plan(overlay, Requests::Running).map(drop)
    }
}

/// A user namespace can give no file a group that it does not map, such as the caller's second.
fn warn_of_lost_groups(choices: &Choices) {
    let loses_group = |choice: &&Choice| {
        let Changed { node, before, .. } = &choice.changed;
        let file = before.as_ref().and_then(|it| it.lower.file()).filter(|_| node.is_some());
        file.is_some_and(|file| {
            let is_unmapped = |ids: StandIn| {
                file.with_place(|place| place.stat()).is_ok_and(|it| it.gid == ids.unmapped.gid)
            };
            file.dir().layer().stand_in.is_some_and(is_unmapped)
        })
    };
    let mut paths = choices.taken().filter(loses_group).map(|choice| &choice.changed.change.path);
    let Some(first) = paths.next() else { return };
    let files = match paths.count() {
        0 => format!("{first:?} gets"),
        more => format!("{first:?} and {more} more get"),
    };
    log::warn!(
        "{files} your own group, as this user namespace lacks the old one; chgrp afterwards"
    );
}

pub fn find_conflicts(overlay: &Overlay, selection: &Selection) -> Result<Vec<PathBuf>> {
    let tree = &*overlay.tree;
    let Some(record) = read_record(tree, &overlay.baseline)? else { return Ok(Vec::new()) };
    conflicts(tree, &Choices::make(tree, selection, Requests::Running)?, &record, Requests::Running)
}
