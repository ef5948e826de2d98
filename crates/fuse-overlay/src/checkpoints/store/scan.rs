//! Finding how the upper differs from the head, without reading any file's data.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};

use foldhash::{HashMap, HashSet};
use layer::format::index::is_entry_name;
use layer::format::{inode_key, names};
use writeback::FileId;

use super::Store;
use crate::checkpoints::entry::{Content, Entry, Stamp, WHITEOUT, is_whiteout};
use crate::checkpoints::key::{Area, Key};
use crate::checkpoints::manifest::{Changes, Manifest};
use crate::checkpoints::places::Places;
use crate::sys::{self, Errno, FileType, Name, Result, ResultExt, Stat, has_changed_since};

/// Past this many changed names, a directory is listed.
const MOST_NAMES: usize = 4096;
/// From this many entries on, a second thread pays for itself.
const MANY: usize = 4096;
const MOST_THREADS: usize = 4;
/// Longer than a tick of the clock that files get their times from.
const TICK: i64 = 20_000_000;

/// What operations have changed since the head. Only inodes of the head are noted: whatever is new
/// lies below a name in one of those.
#[derive(Default)]
pub struct Marks {
    /// False until a scan, and after changes that no operation has made.
    pub are_complete: bool,
    pub inodes: HashSet<FileId>,
    /// By directory. `None` stands for all of its names.
    names: HashMap<FileId, Option<HashSet<Name>>>,
}

impl Marks {
    pub fn complete() -> Self {
        Self { are_complete: true, ..Self::default() }
    }

    pub fn name(&mut self, dir: FileId, name: Option<&OsStr>) {
        let names = self.names.entry(dir).or_insert_with(|| Some(HashSet::default()));
        match names.as_mut().zip(name).filter(|(names, _)| names.len() < MOST_NAMES) {
            Some((names, name)) => drop(names.insert(name.into())),
            None => *names = None,
        }
    }
}

pub struct Scan<'a> {
    store: &'a Store,
    head: &'a Manifest,
    places: &'a Places<'a>,
    /// The contents that inodes are known to have.
    known: HashMap<FileId, Content>,
    /// In a copied upper: the contents that have been found again.
    claimed: HashSet<Content>,
    last_content: Content,
    began: i64,
    found: Changes,
}

impl<'a> Scan<'a> {
    pub fn new(store: &'a Store, places: &'a Places, known: HashMap<FileId, Content>) -> Self {
        let objects = store.objects.all().into_iter().map(|(content, _)| content);
        let last_content = objects.fold(store.history.last_content.max(WHITEOUT), Content::max);
        let (head, claimed, found) = (&*store.history.head, HashSet::default(), Changes::new());
        Self { store, head, places, known, claimed, last_content, began: sys::now(), found }
    }

    pub fn everything(mut self) -> Result<Changes> {
        self.subtree(&Key::root(Area::Upper))?;
        self.subtree(&Key::root(Area::Index)).map(|()| self.found)
    }

    /// Looks only at `keys`, which are in order.
    pub fn exactly<'k>(mut self, keys: impl Iterator<Item = &'k Key>) -> Result<Changes> {
        for key in keys.filter(|key| key.area() != Area::Baseline) {
            let stat = self.places.stat(key)?;
            self.compare(key, stat.as_ref(), self.head.get(key))?;
        }
        Ok(self.found)
    }

    pub fn marked(mut self, marks: &Marks) -> Result<Changes> {
        let mut keys = BTreeSet::new();
        for &id in marks.inodes.iter().chain(marks.names.keys()) {
            for key in self.head.names_of(id) {
                keys.insert(key.clone());
                if self.head.get(key).is_some_and(Entry::is_dir) {
                    let names = self.names_to_look_at(key, marks.names.get(&id))?;
                    keys.extend(names.iter().map(|name| key.child(name)));
                }
            }
        }
        let mut covered = None;
        for key in &keys {
            if covered.as_ref().is_some_and(|end| key < end) {
                continue;
            }
            let (stat, old) = (self.places.stat(key)?, self.head.get(key));
            let is_same_dir = stat.zip(old).is_some_and(|(stat, old)| {
                stat.is_dir() && old.is_dir() && old.stamp.inode == inode_key(&stat)
            });
            if !is_same_dir
                && (stat.is_some_and(|it| it.is_dir()) || old.is_some_and(Entry::is_dir))
            {
                self.subtree(key)?;
                covered = Some(key.subtree().end);
            } else if is_same_dir && key.name().is_some_and(|_| self.needs_opaque_file(key, &keys))
            {
                self.compare(key, stat.as_ref(), old)?;
                let marker = key.child(OsStr::new(names::OPAQUE_FILE));
                self.compare(&marker, self.places.stat(&marker)?.as_ref(), self.head.get(&marker))?;
            } else {
                self.compare(key, stat.as_ref(), old)?;
            }
        }
        if self.store.tree.index().is_some() {
            self.subtree(&Key::root(Area::Index))?;
        }
        Ok(self.found)
    }

    /// Without xattrs, an operation on a directory's name may make it opaque by a file inside it.
    fn needs_opaque_file(&self, dir: &Key, keys: &BTreeSet<Key>) -> bool {
        self.store.tree.writable().is_ok_and(|upper| upper.abilities.markers.is_none())
            && !keys.contains(&dir.child(OsStr::new(names::OPAQUE_FILE)))
    }

    /// An operation on a name may change the `.wh.` file beside it, and the other way round.
    fn names_to_look_at(
        &self,
        dir: &Key,
        marked: Option<&Option<HashSet<Name>>>,
    ) -> Result<Vec<OsString>> {
        let Some(marked) = marked else { return Ok(Vec::new()) };
        let Some(marked) = marked else {
            let old = self.store.history.state(Changes::new());
            let old = old.children(dir).into_iter().filter_map(|(key, _)| key.name());
            let new = self.places.list(dir).unless(sys::GONE)?.into_iter().flatten();
            return Ok(old.map(Into::into).chain(new.map(|entry| entry.name)).collect());
        };
        let with_markers = |name: &Name| {
            let hidden = crate::tree::entry_hidden_by(name);
            [Some((**name).into()), names::whiteout_file(name), hidden.map(Into::into)]
        };
        Ok(marked.iter().flat_map(with_markers).flatten().collect())
    }

    /// All keys at and below `top`, in order.
    fn list(&self, top: &Key) -> Result<Vec<Key>> {
        let (mut keys, mut waiting) = (Vec::new(), vec![(top.clone(), FileType::Unknown)]);
        if top.area() == Area::Index {
            let entries = self.places.list(top).unless(sys::GONE)?.into_iter().flatten();
            keys.extend(entries.filter(|it| is_entry_name(&it.name)).map(|it| top.child(&it.name)));
            keys.sort_unstable();
            return Ok(keys);
        }
        while let Some((key, kind)) = waiting.pop() {
            let may_be_dir = matches!(kind, FileType::Directory | FileType::Unknown);
            let stat = may_be_dir.then(|| self.places.stat(&key)).transpose()?.flatten();
            if let Some(stat) = stat.filter(Stat::is_dir) {
                self.refuse_mount(&key, &stat)?;
                let mut entries = self.places.list(&key)?;
                entries.sort_unstable_by(|a, b| b.name.cmp(&a.name));
                waiting.extend(entries.iter().map(|entry| (key.child(&entry.name), entry.kind)));
            }
            keys.push(key);
        }
        Ok(keys)
    }

    fn refuse_mount(&self, key: &Key, stat: &Stat) -> Result<()> {
        let is_elsewhere =
            stat.is_mountpoint || stat.is_dir() && stat.dev != self.places.layer.root_stat.dev;
        if is_elsewhere && key.name().is_some() { Err(Errno::XDEV) } else { Ok(()) }
    }

    fn subtree(&mut self, top: &Key) -> Result<()> {
        let keys = self.list(top)?;
        let (head, store, places) = (self.head, self.store, self.places);
        let mut old = head.entries().range(top.subtree()).peekable();
        let mut pairs = Vec::with_capacity(keys.len());
        for key in &keys {
            while let Some((gone, _)) = old.next_if(|it| it.0 < key) {
                self.found.insert(gone.clone(), None);
            }
            pairs.push((key, old.next_if(|it| it.0 == key).map(|it| it.1)));
        }
        self.found.extend(old.map(|(gone, _)| (gone.clone(), None)));

        // Most entries are as they were, and threads find that out. Their errors come again below.
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        if pairs.len() >= MANY && threads > 1 {
            let (layer, work) = (places.layer, places.work);
            let sift = |part: &[(&'_ Key, Option<&'_ Entry>)]| {
                let places = Places::new(layer, work);
                let is_as_it_was = |&(key, old): &(&Key, Option<&Entry>)| {
                    old.is_some_and(|old| {
                        matches!(places.stat(key), Ok(Some(stat)) if is_unchanged(store, old, &stat))
                    })
                };
                Vec::from_iter(part.iter().map(is_as_it_was))
            };
            let unchanged = in_parallel(&pairs, threads, sift);
            let mut unchanged = unchanged.into_iter();
            pairs.retain(|_| unchanged.next() != Some(true));
        }
        pairs
            .into_iter()
            .try_for_each(|(key, old)| self.compare(key, places.stat(key)?.as_ref(), old))
    }

    fn compare(&mut self, key: &Key, stat: Option<&Stat>, old: Option<&Entry>) -> Result<()> {
        let new = match stat {
            Some(stat) if old.is_some_and(|old| is_unchanged(self.store, old, stat)) => {
                return Ok(());
            }
            Some(stat) if is_whiteout(stat) => Some(Entry::whiteout()),
            Some(stat) => Some(self.read(key, stat)?),
            None => None,
        };
        if new.as_ref() != old {
            self.found.insert(key.clone(), new);
        }
        Ok(())
    }

    fn read(&mut self, key: &Key, stat: &Stat) -> Result<Entry> {
        self.refuse_mount(key, stat)?;
        let mut entry = self.places.at(key, |place| Entry::read(self.places.layer, place, stat))?;
        let id = self.store.tree.numbering.number(stat);
        let is_racy = has_changed_since(stat.ctime, self.began - TICK);
        let ctime = sys::nanoseconds(stat.ctime);
        entry.stamp = Stamp { id, inode: inode_key(stat), ctime, links: stat.nlink, is_racy };
        if !stat.is_dir() {
            entry.content = self.content_of(key, id, stat);
        }
        Ok(entry)
    }

    fn content_of(&mut self, key: &Key, id: FileId, stat: &Stat) -> Content {
        let Store { objects, is_copy, .. } = self.store;
        if let Some(content) = self.known.get(&id).copied().or_else(|| objects.content_in(id)) {
            return content;
        }
        let recorded = self.head.of_inode(id).filter(|old| self.store.is_intact(old, stat));
        let recorded =
            recorded.or_else(|| self.head.get(key).filter(|it| *is_copy && it.fits(stat)));
        let content = recorded.map(|old| old.content).filter(|&content| !objects.has(content));
        // A copy may have parted the names of one file.
        let content = content.filter(|&content| !is_copy || self.claimed.insert(content));
        let content = content.unwrap_or_else(|| {
            self.last_content += 1;
            self.last_content
        });
        self.known.extend((stat.nlink > 1).then_some((id, content)));
        content
    }
}

fn is_unchanged(store: &Store, old: &Entry, stat: &Stat) -> bool {
    match old.content {
        WHITEOUT => is_whiteout(stat),
        content => {
            !old.stamp.is_racy
                && old.stamp.is_of(stat)
                && old.fits(stat)
                && !store.is_copy
                && !store.objects.has(content)
        }
    }
}

/// The results for all `items`, in order. Where no thread can be had, this one does the work.
fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&[T]) -> Vec<R> + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let work = &work;
        let start =
            |part| (part, std::thread::Builder::new().spawn_scoped(scope, move || work(part)));
        let started = Vec::from_iter(items.chunks(items.len().div_ceil(threads)).map(start));
        let finish =
            |(part, thread): (_, std::io::Result<std::thread::ScopedJoinHandle<'_, _>>)| {
                thread.ok().and_then(|it| it.join().ok()).unwrap_or_else(|| work(part))
            };
        started.into_iter().flat_map(finish).collect()
    })
}
