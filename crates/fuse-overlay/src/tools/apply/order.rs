//! The order of the steps, and the renamed directories that no rename can carry out.
//!
//! A directory is renamed after all that happens inside it, so every step finds its entry at the
//! path that the plan saw. Where that cannot be, as for two directories that changed places, the
//! upper first gets a copy of the directory.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::PathBuf;

use layer::Probe;
use layer::format::names;

use crate::sys::{Result, Stat};
use crate::tools::merge::{Action, Item, Merge};
use crate::tools::selection::{Selection, Take};

/// Each names an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Before anything below a directory.
    Enter(usize),
    /// After all below it. For any other item it is the only step.
    Leave(usize),
}

impl Step {
    fn number(self) -> usize {
        match self {
            Self::Enter(at) => 2 * at,
            Self::Leave(at) => 2 * at + 1,
        }
    }
}

impl Merge<'_> {
    /// The nearest directory above an item that the topmost lower has already.
    pub(super) fn container(&self, at: usize) -> (usize, &Stat) {
        let in_top = |at: usize| Some((at, &self.items[at].real_in_top()?.stat));
        self.ancestors(at)
            .find_map(in_top)
            .unwrap_or((0, &self.tree.layers.lowers.roots()[0].layer().root_stat))
    }

    /// Whether the item's name would show if the topmost lower had nothing to say about it.
    pub(super) fn is_deeper(&self, item: &Item) -> Result<bool> {
        let stack = item.parent.and_then(|at| self.items[at].real.as_ref()?.lower.dir());
        let name = item.path.file_name().unwrap_or(OsStr::new(""));
        for dir in stack.iter().flat_map(|stack| stack.dirs()).filter(|dir| dir.depth() > 0) {
            match dir.probe(name, true)? {
                Probe::Found(_) => return Ok(true),
                Probe::Whiteout | Probe::Covered => break,
                Probe::Missing => {}
            }
        }
        Ok(false)
    }

    /// Whether the item's action is carried out as a step of its own.
    pub(super) fn is_due(&self, item: &Item) -> bool {
        let goes_with_parent =
            |at: usize| self.items[at].upper.is_none() && self.items[at].take == Take::Whole;
        match item.action {
            Action::Nothing => false,
            Action::Remove => item.is_taken() && !item.parent.is_some_and(goes_with_parent),
            Action::Write | Action::Link(_) => item.is_taken(),
            Action::MakeDir | Action::RenameDir => true,
        }
    }

    /// `source` is the removal of its old path.
    fn can_rename(&self, at: usize, source: Option<usize>, selection: &Selection) -> Result<bool> {
        let (item, source) = (&self.items[at], source.map(|at| &self.items[at]));
        let is_whole = |item: &Item| item.take == Take::Whole;
        let Some((real, stack)) = item.real_in_top().and_then(|it| Some((it, it.lower.dir()?)))
        else {
            return Ok(false);
        };
        if item.real_home() == item.real_path {
            return Ok(is_whole(item));
        }
        let (Some(source), (_, target)) = (source, self.container(at)) else { return Ok(false) };
        Ok(is_whole(item)
            && is_whole(source)
            && item.replaces.is_none_or(|at| is_whole(&self.items[at]))
            && stack.dirs().len() == 1
            && !real.stat.is_mountpoint
            && (real.stat.mount, real.stat.dev) == (target.mount, target.dev)
            && !item.path.file_name().is_some_and(names::looks_like_whiteout)
            && !self.is_deeper(item)?
            && !self.is_deeper(source)?
            && Merge::excludes_nothing(selection, stack, [&item.path, &source.path])?)
    }
}

/// Returns the steps, and the paths that have to be flattened before they hold.
pub fn schedule(merge: &Merge, selection: &Selection) -> Result<(Vec<Step>, HashSet<PathBuf>)> {
    let (items, steps) = (&merge.items, sort(merge));
    let sources = &merge.sources;
    let (on_the_way, ordered) = (selection.on_the_way(), steps.iter().map(|it| it.number()));
    let ordered: HashSet<_> = ordered.collect();
    let renamed = || items.iter().enumerate().filter(|(_, item)| item.renamed_from.is_some());
    let (mut to_flatten, mut moving) = (HashSet::new(), HashMap::new());
    for (at, item) in renamed() {
        let source = sources.get(&at).copied();
        let is_touched = |it: &Item| it.take != Take::Nothing || on_the_way.contains(&*it.path);
        if !is_touched(item) && !source.is_some_and(|at| is_touched(&items[at])) {
            continue;
        }
        if ordered.contains(&Step::Leave(at).number()) && merge.can_rename(at, source, selection)? {
            moving.insert(item.real_home(), at);
        } else {
            to_flatten.insert(item.path.clone());
        }
    }
    for (at, item) in renamed() {
        // Another program may have written two redirects to one directory, or left it showing.
        let is_left_behind = moving.get(item.real_home()) != Some(&at)
            && item.real_home().ancestors().any(|dir| moving.contains_key(dir));
        let shares_origin = !sources.contains_key(&at) && item.real_home() != item.real_path;
        if is_left_behind || shares_origin && item.real.is_some() {
            to_flatten.insert(item.path.clone());
        }
    }
    let borrows_data = |item: &&Item| {
        item.upper.as_ref().is_some_and(|it| it.marks.metacopy && it.marks.redirect.is_some())
    };
    to_flatten.extend(items.iter().filter(borrows_data).map(|item| item.path.clone()));
    Ok((steps, to_flatten))
}

/// Leaves out the steps that wait for each other.
fn sort(merge: &Merge) -> Vec<Step> {
    let mut followers: Vec<Vec<Step>> = vec![Vec::new(); 2 * merge.items.len()];
    let mut awaited = vec![0_usize; followers.len()];
    let mut order = |first: Step, then: Step| {
        followers[first.number()].push(then);
        awaited[then.number()] += 1;
    };
    for (at, item) in merge.items.iter().enumerate() {
        order(Step::Enter(at), Step::Leave(at));
        if let Some(parent) = item.parent {
            order(Step::Enter(parent), Step::Enter(at));
            order(Step::Leave(at), Step::Leave(parent));
        }
        if let Some(removal) = item.replaces {
            let fills_name = if item.renamed_from.is_some() { Step::Leave } else { Step::Enter };
            order(Step::Leave(removal), fills_name(at));
        }
        if let Some(renamed) =
            item.renamed_to.filter(|&it| merge.items[it].action == Action::RenameDir)
        {
            order(Step::Leave(renamed), Step::Leave(at));
        }
    }
    // Removals come last, so that a kill leaves a renamed file with two names rather than none.
    let (mut ready, mut removals, mut steps) = (vec![Step::Enter(0)], Vec::new(), Vec::new());
    while let Some(step) = ready.pop().or_else(|| removals.pop()) {
        steps.push(step);
        for &next in followers[step.number()].iter().rev() {
            awaited[next.number()] -= 1;
            match next {
                _ if awaited[next.number()] > 0 => {}
                Step::Leave(at) if merge.items[at].action == Action::Remove => removals.push(next),
                _ => ready.push(next),
            }
        }
    }
    steps
}
