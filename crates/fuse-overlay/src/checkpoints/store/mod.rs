//! The checkpoints of one upper, once they are read: recording a state, and freeing what none needs.

mod converge;
mod preserve;
mod scan;

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::sync::Arc;

pub use converge::{Plan, has_plan, is_in_the_way};
use foldhash::HashMap;
use layer::format::inode_key;
pub use preserve::{Copy, write_out};
use scan::{Marks, Scan};
use writeback::{FileId, Writeback};

use crate::checkpoints::absences::Absences;
use crate::checkpoints::baseline;
use crate::checkpoints::entry::{Content, Entry};
use crate::checkpoints::history::{Event, History};
use crate::checkpoints::log::{Log, Unreadable};
use crate::checkpoints::manifest::Changes;
use crate::checkpoints::objects::Objects;
use crate::checkpoints::places::Places;
use crate::durability::Guarantee;
use crate::sys::process::Owner;
use crate::sys::{
    self, Access, Errno, Filesystem, Handle, OrLog, Result, ResultExt, Stat, Timespec, fsync_dir,
};
use crate::tree::Tree;
use crate::upper::{CHECKPOINTS_DIR, CHECKPOINTS_LOG, OBJECTS_DIR, STATE_DIR};

pub struct Store {
    pub history: History,
    pub objects: Objects,
    pub(super) tree: Arc<Tree>,
    pub(super) writeback: Writeback,
    pub(super) work: Arc<Handle>,
    dir: Option<Arc<Handle>>,
    pub(super) log: Log,
    pub(super) absences: Absences,
    pub(super) marks: Marks,
    /// The stamps are those of other inodes, so entries are known by their keys, sizes and mtimes.
    pub(super) is_copy: bool,
    /// The baseline may have begun afresh since the head.
    pub(super) has_new_baseline: bool,
    pub(super) has_unsynced_objects: bool,
    /// The file of a plan that has ended may still be there.
    pub(super) has_stale_plan: bool,
    /// A failure may have left an object that is a file of the upper too.
    pub(super) may_have_aliases: bool,
    /// What the filesystem promises, even if the mount is volatile.
    pub(super) guarantee: Guarantee,
    /// A second daemon moves the atime of the upper's root, and its changes leave no marks here.
    root_atime: Timespec,
}

/// What a scan has found.
pub struct Found {
    pub changes: Arc<Changes>,
    is_of_everything: bool,
}

impl Found {
    pub(super) fn partial(changes: Changes) -> Self {
        Self { changes: changes.into(), is_of_everything: false }
    }
}

impl Store {
    /// Without a log the store is empty, and its first commit makes its directory.
    pub(super) fn open(
        tree: &Arc<Tree>,
        work: &Arc<Handle>,
        writeback: &Writeback,
    ) -> std::result::Result<Self, Unreadable> {
        let upper = tree.upper_layer()?;
        let (root, dir) = (upper.root.stat()?, directory_in(work)?);
        let mut store = Self {
            history: History::new(inode_key(&root)),
            objects: Objects::default(),
            tree: tree.clone(),
            writeback: writeback.clone(),
            work: work.clone(),
            dir: None,
            log: Log::default(),
            absences: Absences::default(),
            marks: Marks::default(),
            is_copy: false,
            has_new_baseline: false,
            has_unsynced_objects: false,
            has_stale_plan: false,
            may_have_aliases: false,
            guarantee: Guarantee::of_upper(tree.options(), upper),
            root_atime: root.atime,
        };
        if let Some((read, dir)) = dir.as_ref().map(Log::read).transpose()?.flatten().zip(dir) {
            (store.log, store.history) = read;
            store.objects = Objects::open(tree, &dir).found()?.ok_or(Unreadable::Damaged)?;
            (store.absences, store.dir) = (Absences::read(&dir)?, Some(dir.into()));
            // A server may renumber its inodes.
            store.is_copy =
                store.history.root != inode_key(&root) || upper.filesystem == Filesystem::Remote;
        }
        Ok(store)
    }

    /// Whether it has a directory.
    pub fn exists(&self) -> bool {
        self.dir.is_some()
    }

    pub(super) fn dir(&self) -> Result<Arc<Handle>> {
        self.dir.clone().ok_or(Errno::NOENT)
    }

    pub(super) fn state_dir(&self) -> Result<Handle> {
        self.work.open_dir(OsStr::new(STATE_DIR))
    }

    /// Makes the directory, if there is none.
    pub(super) fn create(&mut self) -> Result<()> {
        if self.exists() {
            return Ok(());
        }
        let state_dir = self.work.ensure_dir(OsStr::new(STATE_DIR))?;
        state_dir.remove_tree(OsStr::new(CHECKPOINTS_DIR))?;
        let dir =
            self.dir.insert(state_dir.ensure_dir(OsStr::new(CHECKPOINTS_DIR))?.into()).clone();
        dir.mkdir(OsStr::new(OBJECTS_DIR), 0o700)?;
        let Stat { uid, gid, .. } = dir.stat()?;
        (self.history.owner, self.objects) = ((uid, gid), Objects::open(&self.tree, &dir)?);
        [self.objects.dir()?, &state_dir, &self.work].into_iter().try_for_each(|it| self.order(it))
    }

    /// Whether the owners in the entries mean here what they did when they were recorded. What another
    /// user could have written must not decide the owners and modes of files either.
    pub fn is_ours(&self) -> Result<bool> {
        let Some(dir) = &self.dir else { return Ok(true) };
        let Stat { uid, gid, .. } = dir.stat()?;
        let is_remote = self.tree.upper_layer()?.filesystem == Filesystem::Remote;
        Ok((uid, gid) == self.history.owner && (is_remote || uid == Owner::current().uid))
    }

    /// Comes after our last change. Where it is left out, the next writer tidies as after a crash.
    pub(super) fn leave(&mut self) -> Result<()> {
        let dir = self.dir()?;
        if self.may_have_aliases { Ok(()) } else { self.absences.begin(&dir) }
    }

    /// Makes the names in `dir` reach the disk before any later change.
    pub(super) fn order(&self, dir: &Handle) -> Result<()> {
        match self.guarantee {
            Guarantee::Volatile | Guarantee::Journal | Guarantee::OrderedMetadata => Ok(()),
            Guarantee::Transactions | Guarantee::Unordered => fsync_dir(dir),
        }
    }

    /// Comes before anything in the upper changes.
    pub fn begin_changes(&mut self) -> Result<()> {
        if self.has_stale_plan {
            self.end_plan()?;
        }
        if self.is_copy {
            self.record_present()?;
        }
        self.sync_objects()?;
        if self.absences.is_away() {
            self.end_absence()?;
        }
        Ok(())
    }

    pub(super) fn end_absence(&mut self) -> Result<()> {
        let dir = self.dir()?;
        self.absences.end(&dir).and_then(|()| self.order(&dir))
    }

    /// The upper is about to change in ways that no operation tells of.
    pub fn lose_track(&mut self) {
        self.marks.are_complete = false;
    }

    /// Whether the inode that `old` was recorded of still has its content, unless we have preserved that.
    pub(super) fn is_intact(&self, old: &Entry, stat: &Stat) -> bool {
        // A link moves the ctime too, and a draining daemon removes those of its workdir.
        let is_explained = old.stamp.is_of(stat) || old.stamp.links != stat.nlink;
        old.stamp.inode == inode_key(stat)
            && old.fits(stat)
            && old.mtime() == stat.mtime
            && (is_explained || !old.has_data() || !self.absences.saw_change_of(stat))
    }

    /// Runs `work` with the places of the upper, and names the entry at which it fails.
    pub(super) fn with_places<T>(
        &mut self,
        verb: &str,
        work: impl FnOnce(&mut Self, &Places) -> Result<T>,
    ) -> host::Result<T> {
        let (tree, dir) = (self.tree.clone(), self.work.clone());
        let places = Places::new(tree.upper_layer()?, &dir);
        work(self, &places).map_err(|errno| places.failure(verb, errno))
    }

    /// No request may be running. `known` has inodes whose contents the caller has made sure of.
    pub fn scan(&mut self, known: HashMap<FileId, Content>) -> host::Result<Found> {
        self.with_places("read", |store, places| store.scan_at(places, known))
    }

    fn scan_at(&mut self, places: &Places, known: HashMap<FileId, Content>) -> Result<Found> {
        let atime = places.layer.root.stat()?.atime;
        if std::mem::replace(&mut self.root_atime, atime) != atime {
            self.lose_track();
            if let Some(dir) = &self.dir {
                self.objects = Objects::open(&self.tree, dir)?;
            }
        }
        let is_of_everything = !self.marks.are_complete || places.layer.reading().lowers_change;
        let scan = Scan::new(self, places, known);
        let mut changes =
            if is_of_everything { scan.everything() } else { scan.marked(&self.marks) }?;
        let has_only_grown = !is_of_everything && !self.has_new_baseline;
        changes.extend(baseline::scan(&self.work, &self.history.head, has_only_grown)?);
        Ok(Found { changes: changes.into(), is_of_everything })
    }

    /// Makes what was found durable in the upper, but for what the log's own fsync covers.
    pub fn settle(&mut self, changes: &Changes) -> host::Result<()> {
        self.with_places("sync", |store, places| store.settle_at(places, changes))
    }

    pub(super) fn settle_at(&self, places: &Places, changes: &Changes) -> Result<()> {
        let entries = changes.iter().filter_map(|(key, entry)| Some((key, entry.as_ref()?)));
        let mut waiting = Vec::new();
        for (key, entry) in entries.filter(|_| self.guarantee != Guarantee::Volatile) {
            let has_new_data = entry.has_data() && entry.content > self.history.last_content;
            let is_due = has_new_data && self.guarantee != Guarantee::Journal
                || self.guarantee == Guarantee::Unordered
                    && (entry.is_dir() || entry.kind().is_file());
            let is_dirty = has_new_data && {
                let file = places.open(key, Access::Read)?;
                let pages = host::unwritten(&file, &(0..0));
                let is_dirty = !pages.is_ok_and(|it| it.dirty + it.in_flight == 0);
                is_dirty.then(|| file.start_writeback().or_debug("start writing a file")).is_some()
            };
            waiting.extend((is_due || is_dirty).then_some((key, entry)));
        }
        // An fsync before the commit could log a file under the old name of its directory.
        if self.guarantee == Guarantee::Transactions && places.layer.filesystem == Filesystem::Btrfs
        {
            self.tree.writable()?.session.get()?.dir.commit_btrfs_transaction()?;
        }
        for (key, &Entry { stamp, size, .. }) in waiting {
            let file = places.open(key, Access::Read)?;
            let written = match self.guarantee {
                Guarantee::Journal => self.writeback.write_out(stamp.id, file.as_fd(), 0..size),
                _ => self.writeback.fsync(stamp.id, file.as_fd(), false),
            };
            written.map_err(|error| sys::errno_of(&error)).unless(&[Errno::INVAL])?;
        }
        match self.guarantee {
            Guarantee::Unordered => self.tree.index().map_or(Ok(()), |index| fsync_dir(&index.dir)),
            _ => Ok(()),
        }
    }

    /// Makes the events durable, all or none.
    fn commit(&mut self, events: Vec<Event>) -> Result<()> {
        self.create()?;
        let dir = self.dir()?;
        self.log.commit(&dir, &mut self.history, events)?;
        self.free_objects().or_log("free what no checkpoint has");
        Ok(())
    }

    /// Removes checkpoints, and commits `event` in the same step.
    pub fn delete(&mut self, names: Vec<String>, event: Option<Event>) -> Result<()> {
        let events = names.iter().cloned().map(Event::Removed).chain(event);
        if names.len() < self.history.points.len() {
            return self.commit(events.collect());
        }
        // The store is about to be removed, which takes no space.
        events.for_each(|event| self.history.apply(event));
        Ok(())
    }

    /// Makes what was found the head, between the events `before` and `after`, and all in one step.
    pub fn record(&mut self, before: Vec<Event>, found: Found, after: Vec<Event>) -> Result<()> {
        let root = inode_key(&self.tree.upper_layer()?.root_stat);
        let bound = (self.history.root != root).then_some(Event::Bound(root));
        let changes = Some(Arc::unwrap_or_clone(found.changes)).filter(|it| !it.is_empty());
        let events =
            before.into_iter().chain(bound).chain(changes.map(Event::Changed)).chain(after);
        let events = Vec::from_iter(events);
        if !events.is_empty() {
            self.commit(events)?;
        }
        (self.marks, self.is_copy, self.has_new_baseline) = (Marks::complete(), false, false);
        if let Some(dir) = self.dir.as_ref().filter(|_| found.is_of_everything) {
            self.absences.forget(dir).or_log("tidy the checkpoints");
        }
        self.drop_aliases().or_log("tidy the checkpoints");
        Ok(())
    }

    /// Makes the upper's present state the head. A later checkpoint relies on that being durable.
    pub(super) fn record_present(&mut self) -> Result<()> {
        let (tree, work) = (self.tree.clone(), self.work.clone());
        let places = Places::new(tree.upper_layer()?, &work);
        let found = self.scan_at(&places, HashMap::default())?;
        self.settle_at(&places, &found.changes)?;
        self.record(Vec::new(), found, Vec::new())
    }

    /// Removes the objects that are the very inodes which the head has, since their links would show.
    /// The head must be exact.
    pub(super) fn drop_aliases(&mut self) -> Result<()> {
        let head = self.history.head.clone();
        let mut aliases = self.objects.all();
        aliases.retain(|&(content, id)| head.of_inode(id).is_some_and(|it| it.content == content));
        self.may_have_aliases = !aliases.is_empty();
        if aliases.is_empty() {
            return Ok(());
        }
        self.begin_changes()?;
        for (content, _) in aliases {
            if self.objects.stat(content)?.is_some_and(|stat| stat.nlink > 1) {
                self.objects.remove(content)?;
            }
        }
        self.order(self.objects.dir()?).map(|()| self.may_have_aliases = false)
    }

    /// A content of the head leaves a mark, which says that the upper's file has changed.
    fn free_objects(&mut self) -> Result<()> {
        for (content, id) in self.objects.all() {
            let is_in_head = self.history.head.holders(content).next().is_some();
            let is_upper_file =
                self.history.head.of_inode(id).is_some_and(|it| it.content == content);
            if self.history.needs(content) || is_in_head && id == 0 {
                continue;
            }
            if is_upper_file && self.objects.stat(content)?.is_some_and(|stat| stat.nlink > 1) {
                continue;
            }
            self.objects.remove(content)?;
            if is_in_head {
                self.objects.mark_lost(content)?;
            }
        }
        Ok(())
    }

    /// Removes the store, durably. Without its log, the rest means nothing.
    pub(super) fn remove(state_dir: &Handle) -> Result<()> {
        let name = OsStr::new(CHECKPOINTS_DIR);
        let Some(dir) = state_dir.open_dir(name).found()? else { return Ok(()) };
        if dir.unlink(OsStr::new(CHECKPOINTS_LOG)).found()?.is_some() {
            fsync_dir(&dir)?;
        }
        state_dir.remove_tree(name)
    }
}

pub(super) fn directory_in(work: &Handle) -> Result<Option<Handle>> {
    let state_dir = work.open_dir(OsStr::new(STATE_DIR));
    state_dir.and_then(|it| it.open_dir(OsStr::new(CHECKPOINTS_DIR))).found()
}
