//! Turning the upper into another state, so that a kill or a power cut leaves the old one or the new.
//!
//! The plan goes to the disk first. Every step after that can be repeated, and none destroys data:
//! a file is linked among the objects before it loses a name. So an interrupted plan is carried out
//! by the next writer, and a failed one is turned back by the same steps.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use host::{Error, Result};
use layer::format::inode_key;
use serde::{Deserialize, Serialize};
use writeback::FileId;

use super::scan::Scan;
use super::{Found, Store};
use crate::checkpoints::entry::{Content, Entry, WHITEOUT, unlock};
use crate::checkpoints::history::Event;
use crate::checkpoints::key::{Area, Key};
use crate::checkpoints::manifest::{Changes, Manifest, State};
use crate::checkpoints::objects::name_of;
use crate::checkpoints::places::Places;
use crate::checkpoints::{baseline, log};
use crate::sys::{self, Access, Errno, Handle, ResultExt};
use crate::upper::Index;

const PLAN: &str = "plan";

#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// From the head.
    pub changes: Arc<Changes>,
    /// The checkpoint that this restores, if any.
    pub name: Option<String>,
}

/// Whether `now` must go to make room for `wanted`.
pub fn is_in_the_way(now: &Entry, wanted: Option<&Entry>) -> bool {
    !wanted.is_some_and(|wanted| wanted.is_same_file(now))
}

/// One pass from the state `now` to `wanted`, which differ only at `keys`.
struct Pass<'a> {
    places: &'a Places<'a>,
    now: &'a State,
    wanted: &'a State,
    /// With the directories that hold them.
    keys: &'a BTreeSet<Key>,
}

impl Pass<'_> {
    fn present(&self) -> impl DoubleEndedIterator<Item = (&Key, &Entry)> {
        self.keys.iter().filter_map(|key| Some((key, self.now.get(key)?)))
    }

    fn due(&self) -> impl DoubleEndedIterator<Item = (&Key, &Entry)> {
        self.keys.iter().filter_map(|key| Some((key, self.wanted.get(key)?)))
    }

    fn clear(&self, store: &mut Store) -> sys::Result<()> {
        let (places, layer) = (self.places, self.places.layer);
        for (key, _) in self.present().filter(|(_, entry)| entry.locks != 0) {
            unlock(layer, &places.open(key, Access::Path)?)?;
        }
        let going = || self.present().filter(|(key, now)| is_in_the_way(now, self.wanted.get(key)));
        for (key, entry) in going() {
            if entry.has_data() && !store.objects.has(entry.content) {
                let file = places.open(key, Access::Path)?;
                store.objects.link(entry.content, entry.stamp.id, file.place())?;
            }
        }
        store.order(store.objects.dir()?)?;
        going().rev().try_for_each(|(key, entry)| places.remove(key, entry))
    }

    /// Returns the contents that the inodes at the keys have now.
    fn fill(&self, store: &Store) -> sys::Result<HashMap<FileId, Content>> {
        let places = self.places;
        let stays =
            |key: &Key, wanted: &Entry| self.now.get(key).is_some_and(|it| it.is_same_file(wanted));
        let staying = self.due().filter(|(key, wanted)| stays(key, wanted));
        let mut sources: HashMap<_, _> =
            staying.map(|(key, it)| (it.content, key.clone())).collect();
        let mut contents = HashMap::default();
        for (key, entry) in self.due() {
            if key.area() == Area::Index {
                places.work.ensure_dir(OsStr::new(Index::DIR))?;
            }
            let in_head = || {
                let mut holders = self.now.head.holders(entry.content).map(|it| it.0);
                holders.find(|it| {
                    stays(it, entry) && self.wanted.get(it).is_some_and(|it| it.is_same_file(entry))
                })
            };
            let source =
                sources.get(&entry.content).or_else(in_head).filter(|_| entry.content != 0);
            match source {
                _ if stays(key, entry) => {}
                Some(source) if places.link(source, key, entry)? => {}
                _ if entry.has_data() => {
                    let (objects, object) = (store.objects.dir()?, name_of(entry.content));
                    places.within(key, |dir, name| objects.link(&object, dir, name))?;
                }
                _ => drop(places.create(key, entry)?),
            }
            if entry.content != 0 {
                sources.insert(entry.content, key.clone());
            }
            if entry.content > WHITEOUT {
                let stat = places.stat(key)?.ok_or(Errno::NOENT)?;
                contents.insert(store.tree.numbering.number(&stat), entry.content);
            }
        }
        Ok(contents)
    }

    /// Returns the new inode keys, by those that the wanted entries were recorded with.
    fn dress(&self) -> sys::Result<HashMap<u64, u64>> {
        let (places, layer, mut inodes) = (self.places, self.places.layer, HashMap::default());
        for (key, entry) in self.due().rev().filter(|(_, entry)| entry.content != WHITEOUT) {
            let file = places.open(key, Access::Path)?;
            entry.give_to(layer, &file)?;
            let inode = inode_key(&file.stat()?);
            if ![0, inode].contains(&entry.stamp.inode) {
                inodes.insert(entry.stamp.inode, inode);
            }
        }
        for (key, entry) in self.due().filter(|(_, entry)| entry.locks != 0) {
            entry.lock(layer, &places.open(key, Access::Path)?)?;
        }
        Ok(inodes)
    }
}

pub fn has_plan(dir: &Handle) -> sys::Result<bool> {
    Ok(dir.entry(OsStr::new(PLAN)).stat().found()?.is_some())
}

impl Store {
    /// The keys whose wanted data is neither in `upper` nor among the objects.
    pub fn lost(&self, upper: &Manifest, changes: &Changes) -> sys::Result<Vec<Key>> {
        let mut lost = Vec::new();
        for (key, entry) in changes.iter().filter_map(|(key, it)| Some((key, it.as_ref()?))) {
            let mut in_upper = upper.holders(entry.content);
            if entry.has_data()
                && !in_upper.next().is_some_and(|(_, it)| it.is_same_file(entry))
                && !self.objects.has_data_of(entry)?
            {
                lost.push(key.clone());
            }
        }
        Ok(lost)
    }

    /// Carries out a plan that has nothing [lost](Self::lost). The head must be exact, and no request
    /// may be running. `in_use` are the deleted files that are still open.
    pub fn travel(&mut self, plan: &Plan, in_use: &HashSet<FileId>) -> Result<()> {
        let cannot_write = |errno| {
            Error::io("cannot write to the workdir", errno).remedy("free some space on its disk")
        };
        self.begin_changes().map_err(cannot_write)?;
        self.leave_to_their_users(plan, in_use)?;
        let write = || {
            self.dir()?.unlink(OsStr::new(PLAN)).found()?;
            let file = self.dir()?.create_file(OsStr::new(PLAN), 0o600)?;
            file.write_all_at(&log::encode(plan, 0)?, 0)?;
            file.fsync().and_then(|()| self.order(&*self.dir()?))
        };
        let written = write().map_err(cannot_write);
        self.has_stale_plan = true;
        let done = written.and_then(|()| self.carry_out(plan, Changes::new()));
        let ended = self.end_plan().map_err(cannot_write);
        done.and(ended)
    }

    /// Whoever has a deleted file open must not write to the restored one, so that gets a copy.
    fn leave_to_their_users(&mut self, plan: &Plan, in_use: &HashSet<FileId>) -> Result<()> {
        let wanted: HashSet<_> = plan.changes.values().flatten().map(|it| it.content).collect();
        let is_wanted =
            |id: &FileId| self.objects.content_in(*id).is_some_and(|it| wanted.contains(&it));
        self.preserve_all(Vec::from_iter(in_use.iter().copied().filter(is_wanted)))
    }

    /// Finishes the plan that a killed process has left, if there is one.
    pub fn resume_plan(&mut self, in_use: &HashSet<FileId>) -> Result<()> {
        let Some(file) = self.dir()?.entry(OsStr::new(PLAN)).open(Access::Read).found()? else {
            return Ok(());
        };
        // Nothing was changed before the plan was whole.
        if let Some(plan) = log::decode::<Plan>(&file.read_all()?) {
            host::ensure!(self.is_ours()?, PermissionDenied,
                "another user, or user namespace, has begun it"; "run `tricklefs check --repair` there");
            self.end_absence()?;
            self.leave_to_their_users(&plan, in_use)?;
            self.lose_track();
            let found = self.scan(HashMap::default())?.changes;
            match self.carry_out(&plan, Arc::unwrap_or_clone(found)) {
                Err(error) if error.kind() == host::ErrorKind::NotDurable => return Err(error),
                Err(error) => ::log::warn!("an interrupted restore was turned back: {error}"),
                Ok(()) => {}
            }
            self.lose_track();
        }
        Ok(self.end_plan()?)
    }

    /// Until this has succeeded the upper must not change, or a later mount would undo that.
    pub fn end_plan(&mut self) -> sys::Result<()> {
        self.dir()?.unlink(OsStr::new(PLAN)).found()?;
        self.order(&*self.dir()?)?;
        self.has_stale_plan = false;
        Ok(())
    }

    /// `found` is how the upper differs from the head.
    fn carry_out(&mut self, plan: &Plan, found: Changes) -> Result<()> {
        let Err(error) = self.with_places("restore", |store, places| {
            let changes = store.converge(places, plan.changes.clone(), found)?;
            store.conclude(changes, plan.name.clone())
        }) else {
            return Ok(());
        };
        let turned_back = self.with_places("put back", |store, places| {
            let found = Scan::new(store, places, HashMap::default()).everything()?;
            let head = |key: &Key| (key.clone(), store.history.head.get(key).cloned());
            let back = Arc::new(plan.changes.keys().map(head).collect());
            let changes = store.converge(places, back, found)?;
            match store.conclude(changes, None) {
                // The files are those of the head again, which a full disk keeps us from recording.
                Err(_) if !store.log.is_doubtful => store.drop_aliases(),
                concluded => concluded,
            }
        });
        self.lose_track();
        Err(match turned_back {
            Ok(()) => error,
            Err(second) => host::failure!(NotDurable, "{error}, and then {second}";
                "the upper is between the two states; try again once that is mended"),
        })
    }

    /// Gives the upper the head's state with `changes`. Returns how it then differs from the head.
    fn converge(
        &mut self,
        places: &Places,
        changes: Arc<Changes>,
        found: Changes,
    ) -> sys::Result<Changes> {
        let (now, wanted) = (self.history.state(found), self.history.state(changes));
        let mut keys = BTreeSet::new();
        for key in wanted.changes.keys().filter(|key| key.area() != Area::Baseline) {
            keys.insert(key.clone());
            keys.extend(key.parent().filter(|_| key.area() == Area::Upper));
        }
        // After a kill, a directory that is to go may have entries of which the plan knows nothing.
        for key in now.changes.keys() {
            let is_going =
                |dir| keys.contains(&dir) && !wanted.get(&dir).is_some_and(Entry::is_dir);
            if key.parent().is_some_and(is_going) {
                keys.insert(key.clone());
            }
        }
        let pass = Pass { places, now: &now, wanted: &wanted, keys: &keys };
        self.may_have_aliases = true;
        pass.clear(self)?;
        let contents = pass.fill(self)?;
        baseline::write(&self.state_dir()?, wanted.baseline(), &pass.dress()?)?;

        keys.extend(now.changes.keys().cloned());
        let mut changes = Scan::new(self, places, contents).exactly(keys.iter())?;
        self.settle_at(places, &changes)?;
        changes.extend(baseline::scan(&self.work, &self.history.head, false)?);
        Ok(changes)
    }

    fn conclude(&mut self, changes: Changes, restored: Option<String>) -> sys::Result<()> {
        if self.history.points.is_empty() {
            // The store is about to be removed, and the fsync of that covers the changes.
            self.history.apply(Event::Changed(changes));
            return Ok(());
        }
        let restored = Vec::from_iter(restored.map(Event::Restored));
        self.record(Vec::new(), Found::partial(changes), restored)?;
        self.has_new_baseline = true;
        Ok(())
    }
}
