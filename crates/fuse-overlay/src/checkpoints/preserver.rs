//! What operations tell the checkpoints. Where there are none, each call reads one flag and returns.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use host::Error;
use writeback::{FileId, Writeback};

use super::absences::Absences;
use super::entry::Content;
use super::log::Unreadable;
use super::objects::name_of;
use super::store::{Copy, Store, directory_in, has_plan, write_out};
use crate::node::Node;
use crate::quota::Quota;
use crate::sync::Mutex;
use crate::sys::{Errno, Handle, OrLog, Result, ResultExt};
use crate::tree::Tree;
use crate::upper::{CHECKPOINTS_LOG, OBJECTS_DIR, STATE_DIR};

pub struct Preserver {
    tree: Arc<Tree>,
    work: Option<Arc<Handle>>,
    writeback: Writeback,
    /// Whether there are checkpoints to keep whole.
    is_on: AtomicBool,
    /// Read at the first change, so that mounting takes no longer. Only the upper's modes, the quota
    /// and the tracker are locked under this.
    store: Mutex<Option<Store>>,
}

/// A file that has become an object, and is about to lose its last name. Dropping this says that it
/// has not.
#[must_use]
pub struct Removal<'a>(Option<(&'a Preserver, &'a Quota, FileId)>);

impl Removal<'_> {
    pub fn commit(mut self) {
        self.0 = None;
    }
}

impl Drop for Removal<'_> {
    fn drop(&mut self) {
        let Some((preserver, quota, id)) = self.0 else { return };
        let withdraw = |store: &mut Store| {
            let Some(content) = store.objects.content_in(id) else { return Ok(()) };
            // A step that has failed may have taken the name all the same.
            if store.objects.stat(content)?.is_some_and(|stat| stat.nlink > 1) {
                recharging(quota, store, content, |store| store.objects.remove(content))?;
            }
            store.order(store.objects.dir()?)
        };
        let withdraw =
            |store: &mut Store| withdraw(store).inspect_err(|_| store.may_have_aliases = true);
        preserver.with_store(withdraw).or_log("withdraw a file from the checkpoints");
    }
}

/// Runs `change`, which makes, replaces or removes the object of `content`.
fn recharging(
    quota: &Quota,
    store: &mut Store,
    content: Content,
    change: impl FnOnce(&mut Store) -> Result<()>,
) -> Result<()> {
    let dir = store.objects.dir()?.clone();
    quota.recharging(dir.entry(&name_of(content)), || change(store))
}

impl Preserver {
    pub fn new(tree: Arc<Tree>, work: Option<Arc<Handle>>, writeback: Writeback) -> Self {
        Self { tree, work, writeback, is_on: false.into(), store: Mutex::default() }
    }

    fn state_dir(&self) -> Result<Handle> {
        self.work.as_ref().ok_or(Errno::NOENT)?.open_dir(OsStr::new(STATE_DIR))
    }

    fn directory(&self) -> Result<Option<Handle>> {
        self.work.as_deref().map_or(Ok(None), directory_in)
    }

    /// Whether the upper is between two states, because a restore was killed.
    pub fn has_plan(&self) -> Result<bool> {
        self.directory()?.map_or(Ok(false), |dir| has_plan(&dir))
    }

    /// Looks for checkpoints. This comes before the first change to a writable upper.
    pub fn look(&self) -> Result<()> {
        self.directory().map(|dir| self.is_on.store(dir.is_some(), Relaxed))
    }

    /// Finishes what a killed process has left. No request may be running, and no other daemon.
    pub fn recover(&self) -> host::Result<()> {
        let Some(dir) = self.is_on().then(|| self.directory()).transpose()?.flatten() else {
            return Ok(());
        };
        if dir.entry(OsStr::new(CHECKPOINTS_LOG)).stat().found()?.is_none() {
            return Ok(self.remove_all()?);
        }
        let has_plan = has_plan(&dir)?;
        if !has_plan && (Absences::read(&dir)?.is_away() || !may_have_aliases(&dir)?) {
            return Ok(());
        }
        let mut slot = self.store.lock();
        let Some(store) = self.load(&mut slot)? else { return Ok(()) };
        if has_plan {
            store.resume_plan(&self.deleted_files())?;
        } else {
            store.record_present().or_log("tidy the checkpoints");
        }
        Ok(self.tidy(&mut slot)?)
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// The upper files that have no name, and may still be written to.
    pub fn deleted_files(&self) -> HashSet<FileId> {
        let has_any = self.tree.writable().is_ok_and(|upper| upper.deleted.get() > 0);
        let nodes = has_any.then(|| self.tree.table.nodes()).into_iter().flatten();
        nodes.filter(|node| node.state().is_unlinked()).flat_map(|node| node.upper_id()).collect()
    }

    /// `None` if the checkpoints are of no use any more, which must not stop the mount.
    fn load<'a>(&self, slot: &'a mut Option<Store>) -> Result<Option<&'a mut Store>> {
        match self.reload(slot) {
            Ok(()) => return Ok(slot.as_mut()),
            Err(Unreadable::Failed(errno)) => return Err(errno),
            Err(why) => {
                ::log::warn!("changes no longer spare the checkpoints: {}", Error::from(why))
            }
        }
        self.is_on.store(false, Relaxed);
        Ok(None)
    }

    /// Reads the store, unless what we have of it is known to be right.
    fn reload(&self, slot: &mut Option<Store>) -> std::result::Result<(), Unreadable> {
        if slot.as_ref().is_none_or(|store| store.log.is_doubtful) {
            let work = self.work.as_ref().ok_or(Errno::NOENT)?;
            let mut store = Store::open(&self.tree, work, &self.writeback)?;
            store.has_stale_plan = slot.as_ref().is_some_and(|old| old.has_stale_plan);
            *slot = Some(store);
        }
        Ok(())
    }

    /// A store without checkpoints was only there for one command.
    fn tidy(&self, slot: &mut Option<Store>) -> Result<()> {
        if slot.as_ref().is_some_and(|it| it.history.points.is_empty() && !it.log.is_doubtful) {
            if self.is_on() {
                Store::remove(&self.state_dir()?)?;
            }
            self.is_on.store(false, Relaxed);
            *slot = None;
        }
        Ok(())
    }

    /// Runs `job` with the store, which is empty if there are no checkpoints. A job that writes needs
    /// the pause lock, exclusively.
    pub fn open<T>(
        &self,
        quota: &Quota,
        job: impl FnOnce(&mut Store) -> host::Result<T>,
    ) -> host::Result<T> {
        let mut slot = self.store.lock();
        host::ensure!(self.work.is_some(), InvalidInput, "checkpoints need the upper's workdir";
            "name it with --work");
        self.reload(&mut slot)?;
        let store = slot.as_mut().ok_or(Errno::NOENT)?;
        let before = (store.log.end, store.objects.changes);
        let outcome = job(store);
        match store.objects.changes == before.1 && !store.history.points.is_empty() {
            true => quota.log_resized(before.0, store.log.end),
            false if before != (store.log.end, store.objects.changes) || before.0 > 0 => {
                quota.recount()
            }
            false => {}
        }
        self.is_on.store(store.exists() && !self.tree.is_read_only(), Relaxed);
        let tidied =
            self.tidy(&mut slot).map_err(|errno| Error::io("cannot tidy the workdir", errno));
        outcome.and_then(|value| tidied.map(|()| value))
    }

    /// Removes all checkpoints, however damaged they are.
    pub fn remove_all(&self) -> Result<()> {
        *self.store.lock() = None;
        self.is_on.store(false, Relaxed);
        Store::remove(&self.state_dir()?)
    }

    fn with_store<T: Default>(&self, job: impl FnOnce(&mut Store) -> Result<T>) -> Result<T> {
        if !self.is_on() {
            return Ok(T::default());
        }
        let mut slot = self.store.lock();
        self.load(&mut slot)?;
        self.tidy(&mut slot)?;
        let Some(store) = slot.as_mut().filter(|_| self.is_on()) else { return Ok(T::default()) };
        store.begin_changes().and_then(|()| job(store))
    }

    /// For a tool that changes the upper other than by operations.
    pub fn before_any_change(&self) -> Result<()> {
        self.with_store(|store| {
            store.lose_track();
            Ok(())
        })
    }

    /// Whether [`Self::before_change`] may have to read the store, or to copy the file.
    pub fn may_stall(&self, node: &Node, changes_data: bool) -> bool {
        self.is_on() && {
            let id = node.upper_id().ok().filter(|_| changes_data);
            let is_quick = |it: &Store| id.and_then(|id| it.content_in(id)).is_none();
            !self.store.lock().as_ref().is_some_and(is_quick)
        }
    }

    /// Comes before each change to `node`. One that `changes_data` also covers the mtime. The caller
    /// holds no lock of the node.
    pub fn before_change(&self, quota: &Quota, node: &Node, changes_data: bool) -> Result<()> {
        if !self.is_on() {
            return Ok(());
        }
        let id = node.upper_id().unwrap_or(0);
        // An object must not change at all.
        let needs_copy = |it: &Store| match changes_data {
            true => it.content_in(id).is_some(),
            false => it.objects.content_in(id).is_some(),
        };
        if !self.with_store(|store| Ok(store.is_untouched(id) || needs_copy(store)))? {
            return Ok(());
        }
        let file = self.tree.locate_upper(node)?;
        if self.with_store(|store| store.touch(id, || file.stat()).map(|()| needs_copy(store)))? {
            let _copy_up = node.lock_copy_up();
            self.copy(quota, id, &file)?;
        }
        Ok(())
    }

    /// Other requests go on while the data is copied.
    fn copy(&self, quota: &Quota, id: FileId, file: &Handle) -> Result<()> {
        let wanted =
            self.with_store(|store| Ok(store.content_in(id).map(|it| (it, store.guarantee))))?;
        let Some((content, guarantee)) = wanted else { return Ok(()) };
        let (stat, mut room) = (file.stat()?, quota.begin_new());
        room.reserve_object(&stat)?;
        let (copy, written) = Copy::make(&self.tree, file.place(), &stat)?;
        write_out((&self.tree, &self.writeback, guarantee), &copy, &written)?;
        self.with_store(|store| {
            if store.content_in(id) == Some(content) {
                recharging(quota, store, content, |store| store.adopt(content, copy))?;
            }
            store.sync_objects()
        })
    }

    /// Comes before `file`, the upper file of `node`, loses a name.
    pub fn before_removal<'a>(
        &'a self,
        quota: &'a Quota,
        (id, file): (FileId, &Handle),
        is_last_name: bool,
    ) -> Result<Removal<'a>> {
        let mut removal = Removal(None);
        let has_unknown_names = self.with_store(|store| {
            store.touch(id, || file.stat())?;
            let is_object = store.objects.content_in(id).is_some();
            let Some(content) = store.content_in(id).filter(|_| !is_object) else {
                return Ok(false);
            };
            if !is_last_name {
                // A link outside the upper would keep us from noticing the last name's removal.
                let names = file.stat()?.nlink as usize;
                return Ok(store.history.head.names_of(id).nth(names.max(1) - 1).is_none());
            }
            match recharging(quota, store, content, |it| it.objects.link(content, id, file.place()))
            {
                // The filesystem has no hard links.
                Err(Errno::PERM | Errno::OPNOTSUPP) if !file.stat()?.is_locked => return Ok(true),
                linked => linked?,
            }
            removal = Removal(Some((self, quota, id)));
            store.order(store.objects.dir()?).map(|()| false)
        })?;
        if has_unknown_names {
            self.copy(quota, id, file)?;
        }
        Ok(removal)
    }

    /// Comes before the upper directory of `dir` gains or loses `name`, or any name if that is `None`.
    /// The caller has told of a change before, and holds no state of a node.
    pub fn before_name_change(&self, dir: &Node, name: Option<&OsStr>) {
        if let Some(id) = self.is_on().then(|| dir.upper_id().ok()).flatten()
            && let Some(store) = &mut *self.store.lock()
            && store.history.head.names_of(id).next().is_some()
        {
            store.marks.name(id, name);
        }
    }

    /// No request may run from here on.
    pub fn close(&self) {
        let is_alone = || self.tree.writable().is_ok_and(|upper| !upper.lease.is_shared());
        if let Some(mut store) = self.store.lock().take().filter(|it| it.exists() && is_alone()) {
            store.leave().found().or_debug("note the end of our changes");
        }
    }
}

/// Whether some object has a second name, which may be in the upper.
fn may_have_aliases(store: &Handle) -> Result<bool> {
    let Some(dir) = store.open_dir(OsStr::new(OBJECTS_DIR)).found()? else { return Ok(false) };
    for entry in dir.entries()? {
        if dir.entry(&entry.name).stat().found()?.is_some_and(|stat| stat.nlink > 1) {
            return Ok(true);
        }
    }
    Ok(false)
}
