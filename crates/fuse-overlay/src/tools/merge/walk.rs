//! Pairing the upper's entries with the real ones. A removed directory gets an item for all it holds.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::Result;
use layer::Probe;

use super::base::{Surroundings, birth};
use super::scan::{Scan, Scanned, ScannedDir};
use super::{Action, Base, Item, Merge, UpperEntry};
use crate::base::{History, PathKey, Trust};
use crate::lower::{Lower, LowerEntry, Stack};
use crate::sys::{self, Errno, ResultExt, nanoseconds};
use crate::tools::selection::Take;
use crate::tools::unfollowed::{dangling, lost_markers};
use crate::tools::{Context, names_in};

/// A directory whose entries have yet to get their items.
struct Visit {
    item: usize,
    /// The directory's position in the scan. `None` for a removed directory.
    scanned: Option<usize>,
    /// The upper hides all of the real directory, not just the names that it has.
    hides_all: bool,
    /// The directory is new, and the records below its path are about the directory that it replaces.
    is_fresh: bool,
    hidden_at: Option<i64>,
}

/// One name in a directory that is being visited.
struct Spot<'a> {
    visit: &'a Visit,
    name: &'a OsStr,
    hidden_at: Option<i64>,
}

struct Walk<'m, 'a> {
    merge: &'m mut Merge<'a>,
    dirs: Vec<ScannedDir>,
    origins: HashSet<PathBuf>,
    waiting: Vec<Visit>,
    /// The upper is a copy that may have been made without its xattrs.
    may_lack_markers: bool,
}

impl Item {
    fn new(path: PathBuf, real_path: PathBuf, key: PathKey, real: Option<LowerEntry>) -> Self {
        let in_top = real.as_ref().filter(|real| real.lower.depth() == 0);
        let fingerprint = in_top.map_or(0, |real| real.lower.layer().fingerprint(&real.stat));
        Self {
            path,
            real_path,
            parent: None,
            upper: None,
            real,
            key,
            base: Base::FREE,
            renamed_from: None,
            is_carried: false,
            replaces: None,
            renamed_to: None,
            fingerprint,
            holds_layers: false,
            take: Take::Nothing,
            action: Action::Nothing,
            wanted: None,
            replaced_attributes: None,
            has_new_attributes: false,
            is_outdated: false,
            is_changed: false,
            is_active: false,
            is_conflict: false,
        }
    }

    fn stack(&self) -> Option<&Arc<Stack>> {
        self.real.as_ref()?.lower.dir()
    }
}

impl Merge<'_> {
    pub(super) fn walk(&mut self, Scan { root, dirs, has_markers, .. }: Scan) -> Result<()> {
        let (path, lower) = (PathBuf::from("/"), Lower::Dir(self.tree.layers.lowers.root()));
        let stat = lower.with_place(|layer, place| layer.stat(place)).doing("read", &path)?;
        let item = Item::new(path.clone(), path, PathKey::ROOT, Some(LowerEntry { lower, stat }));
        self.items.push(Item { upper: Some(root), ..item });
        let origins = dirs.iter().filter_map(|dir| dir.origin.clone()).collect();
        let root =
            Visit { item: 0, scanned: Some(0), hides_all: false, is_fresh: false, hidden_at: None };
        let may_lack_markers =
            !has_markers && self.bases.upper_is_copy && self.bases.history() == History::Complete;
        let mut walk = Walk { merge: self, dirs, origins, waiting: vec![root], may_lack_markers };
        while let Some(visit) = walk.waiting.pop() {
            walk.visit(&visit)?;
        }
        self.link_origins();
        self.sum_up_removals();
        Ok(())
    }

    fn link_origins(&mut self) {
        let renamed = self.items.iter().enumerate().filter(|(_, item)| item.real.is_some());
        let by_origin: HashMap<_, _> =
            renamed.filter_map(|(at, item)| Some((item.renamed_from.clone()?, at))).collect();
        let removals = self.items.iter_mut().enumerate().filter(|(_, it)| it.upper.is_none());
        for (at, item) in removals.filter(|(_, item)| item.stack().is_some()) {
            item.renamed_to = by_origin.get(&item.real_path).copied();
            self.sources.extend(item.renamed_to.map(|renamed| (renamed, at)));
        }
    }

    fn sum_up_removals(&mut self) {
        for at in (0..self.items.len()).rev() {
            let Item { parent: Some(parent), renamed_to: None, fingerprint, holds_layers, .. } =
                self.items[at]
            else {
                continue;
            };
            let (item, dir) = (&self.items[at], self.items[parent].real_in_top());
            let name = dir.zip(item.real_in_top()).zip(item.path.file_name()).map_or(
                0,
                |((dir, real), name)| {
                    crate::base::name_fingerprint(real.lower.layer(), &dir.stat, name, &real.stat)
                },
            );
            let parent = &mut self.items[parent];
            if parent.upper.is_none() {
                parent.fingerprint =
                    parent.fingerprint.wrapping_add(fingerprint).wrapping_add(name);
                parent.holds_layers |= holds_layers;
            }
        }
    }
}

impl Walk<'_, '_> {
    fn visit(&mut self, visit: &Visit) -> Result<()> {
        let dir = &self.merge.items[visit.item];
        let (path, stack, first_child) =
            (dir.path.clone(), dir.stack().cloned(), self.merge.items.len());
        let scanned = visit.scanned.map(|at| std::mem::take(&mut self.dirs[at].entries));
        let mut entries: BTreeMap<_, _> =
            scanned.into_iter().flatten().map(|(name, it)| (name, Some(it))).collect();
        if let Some(stack) = stack.as_ref().filter(|_| visit.hides_all) {
            let listing = stack.listing().unless(&[Errno::ACCESS, Errno::NOENT]);
            let Some(listing) = listing.doing("list", &path)? else {
                // Nothing can be known of what it holds.
                self.merge.items[visit.item].base.is_same = false;
                return Ok(());
            };
            for name in names_in(&listing) {
                entries.entry(name).or_insert(None);
            }
        }
        for (name, scanned) in entries {
            let path = path.join(&name);
            let real = stack.as_ref().map(|stack| stack.lookup(&name.as_os_str().into()));
            let real = real.transpose().found().doing("read", &path)?.flatten().flatten();
            let own_time = match &scanned {
                Some(Scanned::Whiteout(stat)) => stat.as_ref().map(birth),
                Some(Scanned::File(entry) | Scanned::Dir(entry, _)) => Some(birth(&entry.stat)),
                None => None,
            };
            let inherited = visit.hidden_at.filter(|_| visit.hides_all);
            let spot = Spot { visit, name: &name, hidden_at: inherited.or(own_time) };
            match scanned {
                None | Some(Scanned::Whiteout(_)) => self.removal(&spot, real).map(drop),
                Some(Scanned::File(entry)) => self.file(&spot, entry, real),
                Some(Scanned::Dir(entry, scanned)) => self.dir(&spot, entry, scanned, real),
            }
            .doing("read", &path)?;
        }
        if self.may_lack_markers && self.has_lost_marker(visit, first_child).doing("list", &path)? {
            return Err(lost_markers(&path));
        }
        let mut added = self.merge.items[first_child..].iter();
        // The directory's origin has gone from the topmost lower, or else was in a layer that is not named now.
        let was_in_top = |item: &Item| {
            let mut bases = self.merge.bases.records(item.key).filter_map(|record| record.lower);
            bases.any(|it| it.is_in_top_lower) && !self.merge.bases.lower_is_copy
        };
        if let Some(item) = added.find(|item| item.is_dangling() && !was_in_top(item)) {
            return Err(dangling(&item.path));
        }
        match visit.scanned {
            None => self.count_markers(visit.item, first_child).doing("list", &path),
            Some(_) => Ok(()),
        }
    }

    /// Whether the baseline contradicts what the upper says of a directory, whose items start at
    /// `first_child`. The run has recorded each entry that it removed, and none that it only moved.
    fn has_lost_marker(&self, visit: &Visit, first_child: usize) -> sys::Result<bool> {
        let (dir, children) = (&self.merge.items[visit.item], &self.merge.items[first_child..]);
        let Some(stack) = dir.stack() else { return Ok(false) };
        if visit.hides_all {
            let is_unrecorded =
                |it: &Item| it.real.is_some() && it.base.record.is_none() && it.base.is_same;
            return Ok(children.iter().any(is_unrecorded));
        }
        let hidden: HashSet<_> = children.iter().filter_map(|it| it.path.file_name()).collect();
        let listing = stack.listing().unless(&[Errno::ACCESS])?.unwrap_or_default();
        let was_removed =
            |name: &OsStr| self.merge.bases.records(dir.key.child(name)).next().is_some();
        Ok(names_in(&listing).any(|name| !hidden.contains(&*name) && was_removed(&name)))
    }

    /// An item at `spot`, whose real entry is `real` and lies at `origin` or else there.
    fn item(
        &self,
        spot: &Spot<'_>,
        real: Option<LowerEntry>,
        origin: Option<&Path>,
    ) -> sys::Result<Item> {
        let (parent, name) = (&self.merge.items[spot.visit.item], spot.name);
        let key = origin.map_or_else(|| parent.key.child(name), PathKey::of);
        let mut item = Item::new(parent.path.join(name), parent.real_home().join(name), key, real);
        item.parent = Some(spot.visit.item);
        item.is_carried = parent.is_carried || parent.renamed_from.is_some();
        if !spot.visit.is_fresh || origin.is_some() {
            let around = Surroundings {
                is_same: parent.base.is_same || origin.is_some(),
                ctime: parent.real.as_ref().map_or(0, |real| nanoseconds(real.stat.ctime)),
                hidden_at: spot.hidden_at,
            };
            item.base = self.merge.bases.judge(key, item.real.as_ref(), around)?;
        }
        Ok(item)
    }

    fn push(&mut self, item: Item) -> usize {
        self.merge.items.push(item);
        self.merge.items.len() - 1
    }

    fn removal(&mut self, spot: &Spot<'_>, real: Option<LowerEntry>) -> sys::Result<usize> {
        let item = self.item(spot, real, None)?;
        let is_emptied = item.stack().is_some() && !self.origins.contains(&item.real_path);
        let (item, hidden_at) = (self.push(item), spot.hidden_at);
        if is_emptied {
            let (hides_all, is_fresh) = (true, false);
            self.waiting.push(Visit { item, scanned: None, hides_all, is_fresh, hidden_at });
        }
        Ok(item)
    }

    /// An item for an entry that cannot be merged with `real`, after one that removes that.
    fn replacement(&mut self, spot: &Spot<'_>, real: LowerEntry) -> sys::Result<Item> {
        let replaces = Some(self.removal(spot, Some(real))?);
        Ok(Item { replaces, base: Base::FREE, ..self.item(spot, None, None)? })
    }

    fn file(
        &mut self,
        spot: &Spot<'_>,
        mut entry: UpperEntry,
        real: Option<LowerEntry>,
    ) -> sys::Result<()> {
        if entry.marks.metacopy {
            let stack = self.merge.items[spot.visit.item].stack();
            entry.data = self.merge.tree.metacopy_data(stack, &spot.name.into(), &entry.marks)?;
        }
        let item = match real {
            Some(real) if real.stat.is_dir() => self.replacement(spot, real)?,
            real => self.item(spot, real, None)?,
        };
        self.push(Item { upper: Some(entry), ..item });
        Ok(())
    }

    fn dir(
        &mut self,
        spot: &Spot<'_>,
        entry: UpperEntry,
        scanned: usize,
        real: Option<LowerEntry>,
    ) -> sys::Result<()> {
        let real_path = self.merge.items[spot.visit.item].real_home().join(spot.name);
        let (origin, has_redirect) =
            (self.dirs[scanned].origin.take(), entry.marks.redirect.is_some());
        let is_dir = |real: &LowerEntry| real.stat.is_dir();
        let item = match (real, origin) {
            (Some(real), Some(origin)) if origin == real_path && is_dir(&real) => {
                Item { renamed_from: Some(origin), ..self.item(spot, Some(real), None)? }
            }
            (real, Some(origin)) => {
                let replaces = real.map(|real| self.removal(spot, Some(real))).transpose()?;
                let names: Vec<OsString> = origin.iter().skip(1).map(Into::into).collect();
                let real = self.merge.tree.layers.lowers.root().walk(&names)?.filter(is_dir);
                let item = self.item(spot, real, Some(&origin))?;
                Item { replaces, renamed_from: Some(origin), ..item }
            }
            (Some(real), None)
                if !is_dir(&real)
                    || self.origins.contains(&real_path)
                        && (entry.marks.opaque || spot.visit.hides_all) =>
            {
                self.replacement(spot, real)?
            }
            (real, None) => self.item(spot, real, None)?,
        };
        let hides_all = !has_redirect && (entry.marks.opaque || spot.visit.hides_all);
        let is_fresh = !has_redirect && (item.replaces.is_some() || spot.visit.is_fresh);
        let item = self.push(Item { upper: Some(entry), ..item });
        let (scanned, hidden_at) = (Some(scanned), spot.hidden_at);
        self.waiting.push(Visit { item, scanned, hides_all, is_fresh, hidden_at });
        Ok(())
    }

    /// Counts what the topmost lower has in a removed directory besides the items from
    /// `first_child` on. That should be nothing but markers.
    fn count_markers(&mut self, at: usize, first_child: usize) -> sys::Result<()> {
        let (dirs, children) = self.merge.items.split_at_mut(first_child);
        let dir = &mut dirs[at];
        let Some(top) = dir.stack().map(|it| it.top().clone()).filter(|top| top.depth() == 0)
        else {
            return Ok(());
        };
        let children = children.iter().filter(|child| child.real_in_top().is_some());
        let known: HashSet<_> = children.filter_map(|child| child.path.file_name()).collect();
        let layer = top.layer();
        for (entry, stat) in top.stored_entries(|name| !known.contains(name))? {
            let name = dir
                .real
                .as_ref()
                .map_or(0, |it| crate::base::name_fingerprint(layer, &it.stat, &entry, &stat));
            dir.fingerprint =
                dir.fingerprint.wrapping_add(layer.fingerprint(&stat)).wrapping_add(name);
            let is_layer = layer.reading().exclusions.hidden().contains(&stat.identity());
            let is_marker = stat.size == 0
                && !stat.is_dir()
                && !matches!(top.probe(&entry, false)?, Probe::Found(_));
            dir.holds_layers |= is_layer;
            if !is_marker && !is_layer {
                dir.base.trust = Trust::Doubtful;
            }
        }
        Ok(())
    }
}

impl Item {
    /// Whether the item was renamed from a directory that the real tree lacks.
    pub fn is_dangling(&self) -> bool {
        let has_redirect = self.upper.as_ref().is_some_and(|it| it.marks.redirect.is_some());
        self.is_dir() && has_redirect && self.real.is_none()
    }
}
